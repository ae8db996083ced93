"""The checks of ``flask mcp check`` that send requests, query rows or run rules.

No handler runs. Given a caller, :func:`check_rules` runs every rule as that caller. A
broken rule only denies access, so the check collects the faults that a real call would
log.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from ..auth.callers import metadata_paths
from ..auth.rules import allows, collect_faults, passes
from ..auth.tenants import SAMPLE_TENANT
from ..collections.access import Verdict, link_verdict, verdict
from ..collections.api import Registry
from ..collections.entities import Entity
from ..collections.filter_sql import query_filter, uncopied_filter
from ..compat import attribute_reads
from ..context import Context
from ..errors import ConfigurationError
from ..server.endpoint import Endpoint
from ..transports.inprocess import Authority, LocalClient
from .support import (
    SKIP_HOOK_FIX,
    Finding,
    RequestFailed,
    RequestIntercepted,
    describe_exception,
    describe_fault,
    http_request,
    run_in_context,
)

if TYPE_CHECKING:
    from .check import Check


def anonymous_request(endpoint: Endpoint) -> Iterator[Finding]:
    """Check how the app's hooks and rules treat an unauthenticated request."""

    def open_writes(ctx: Context) -> list[str]:
        if not (endpoint.settings.http and endpoint.settings.allow_anonymous):
            return []

        tools = endpoint.flags.read().select(endpoint.catalog.tools.values())
        writes = [tool for tool in tools if not tool.operation.read_only]
        return [tool.name for tool in writes if tool.operation.access.allows(ctx)]

    try:
        names = run_in_context(
            LocalClient(endpoint, Authority(), can_stream=False), open_writes
        )
    except RequestIntercepted as response:
        yield _intercepted(response, endpoint)
    except RequestFailed as error:
        yield Finding(
            "error",
            "request",
            f"An unauthenticated request failed with {error.message}",
            "Fix the hook or store named in the log on stderr.",
        )
    else:
        for name in names:
            yield Finding(
                "warning",
                "anonymous",
                f"Anyone on the network may call {name!r}, which can write.",
                "Give it access=authenticated, or read_only=True if it only reads.",
            )


def oauth_metadata(endpoint: Endpoint) -> Iterator[Finding]:
    if not (endpoint.settings.issuer and endpoint.settings.http):
        return

    path = metadata_paths(endpoint.settings.at(SAMPLE_TENANT))[0]
    status, _ = http_request(endpoint, "GET", path)

    if status != 200:
        yield Finding(
            "error",
            "hook",
            f"The app returns {status} for {path}, so clients can't discover where to"
            " sign in.",
            f"A request hook blocks it. {SKIP_HOOK_FIX}",
        )


def database(endpoint: Endpoint) -> Iterator[Finding]:
    if not (endpoint.declared.collections or endpoint.declared.globals):
        return

    try:
        with endpoint.app.app_context():
            endpoint.database.session()
    except ConfigurationError as error:
        yield Finding("error", "database", str(error))


def tables(endpoint: Endpoint) -> Iterator[Finding]:
    if not endpoint.tables.enabled:
        return

    try:
        with endpoint.app.app_context():
            missing = endpoint.tables.missing()
    except (ConfigurationError, SQLAlchemyError) as error:
        text = f"The extension's tables can't be reached. {describe_exception(error)}"
        yield Finding("error", "tables", text)
    else:
        if missing:
            text = f"The database lacks {', '.join(missing)}."
            yield Finding("error", "tables", text, endpoint.tables.how_to_add(missing))


def sign_in(endpoint: Endpoint) -> Iterator[Finding]:
    if endpoint.settings.sign_in:
        from .check_sign_in import check_sign_in

        yield from check_sign_in(endpoint)


def _intercepted(response: RequestIntercepted, endpoint: Endpoint) -> Finding:
    if response.location is None:
        # Only a warning: the hook may accept tokens and rightly refuse other callers.
        return Finding(
            "warning",
            "hook",
            f"A request hook returns {response.status} to unauthenticated requests"
            " before they reach the endpoint.",
            SKIP_HOOK_FIX,
        )

    target = urlsplit(response.location)
    fix = SKIP_HOOK_FIX

    if target.path.rstrip("/").endswith(endpoint.settings.at(SAMPLE_TENANT).url_path):
        fix = f"Set MCP_PUBLIC_URL to the redirect target, {response.location!r}."

    page = target._replace(query="").geturl()
    message = f"A request hook redirects the endpoint to {page}, so clients fail."
    return Finding("error", "hook", message, fix)


REQUEST_CHECKS: Sequence[Check] = (
    anonymous_request,
    oauth_metadata,
    database,
    tables,
    sign_in,
)


def unfiltered_without_caller(endpoint: Endpoint) -> Iterator[Finding]:
    try:
        with endpoint.app.app_context():
            registry = endpoint.catalog.registry
            findings = list(unfiltered_queries(registry, endpoint.database.session()))
    except ConfigurationError:  # A missing database has its own check.
        return

    yield from findings


def unfiltered_queries(registry: Registry, session: Session) -> Iterator[Finding]:
    """Report models whose queries hide rows in a way that collections can't follow."""
    for entity in registry.all_entities():
        try:
            how = uncopied_filter(entity, session)
        except Exception:  # The app's query needs a caller, so '--user' checks it.
            continue

        if how is not None:
            yield Finding(
                # With such a listener, the app may have applied the fix already.
                "warning" if session.dispatch.do_orm_execute else "error",
                "soft-delete",
                f"The app's queries of {entity.model.__name__} {how}. Rows that this"
                f" hides are not hidden in {entity.declared}.",
                "Add the filter with 'with_loader_criteria' in a 'do_orm_execute'"
                " event, which applies to every query.",
            )


def rules_that_admit_all(registry: Registry, ctx: Context) -> Iterator[Finding]:
    for entity in registry.all_entities():
        actions = []

        for action in entity.declared.access:
            rows, used_columns = _run_rule(entity, action, ctx)

            try:
                if used_columns if rows is True else _admits_all(entity, rows, ctx):
                    actions.append(action)
            except SQLAlchemyError as error:
                ctx.db_session.rollback()
                yield Finding(
                    "error",
                    "rule",
                    f"{entity.name}: The {action} rule's SQL failed."
                    f" {describe_exception(error)}",
                    f"See its SQL with 'flask mcp rules {entity.name}'.",
                )
                break

        if actions:
            yield Finding(
                "warning",
                "every-row",
                f"{entity.name}: The rule for {', '.join(actions)} looks at columns,"
                " yet admits every row for this caller.",
                "If this caller should not reach them all, see what the rule does with"
                f" 'flask mcp rules {entity.name}'.",
            )


def _run_rule(entity: Entity, action: str, ctx: Context) -> tuple[Verdict, bool]:
    """Return the rule's result, and whether it used an attribute of the model class."""
    with attribute_reads(entity.model) as modules:
        rows = verdict(entity, action, ctx)

    libraries = ("sqlalchemy.", "flask_questpie_mcp.")
    return rows, any(not each.startswith(libraries) for each in modules)


def _admits_all(entity: Entity, rows: Verdict, ctx: Context) -> bool:
    """Whether there are rows, and the condition admits all. Stops at a denied row."""
    if isinstance(rows, bool):
        return False

    session = ctx.db_session
    first = sa.select(entity.key[0].expression).select_from(entity.model).limit(1)
    first = first.where(*query_filter(entity.mapper, session))
    denied = first.where(sa.case((rows, 1), else_=0) == 0)
    return not session.execute(denied).first() and bool(session.execute(first).first())


def check_rules(client: LocalClient) -> list[Finding]:
    try:
        findings = run_in_context(client, partial(_findings, client.endpoint))
    except (RequestFailed, RequestIntercepted) as error:
        return [Finding("error", "rule", f"No rule could be run. {error.message}")]

    reported = list(unfiltered_without_caller(client.endpoint))
    return [finding for finding in findings if finding not in reported]


def _findings(endpoint: Endpoint, ctx: Context) -> list[Finding]:
    registry = endpoint.catalog.registry
    findings = _errors(endpoint, ctx)

    # Broken rules are reported above, and a missing database by its own check.
    with collect_faults(), suppress(ConfigurationError):
        findings += rules_that_admit_all(registry, ctx)
        findings += unfiltered_queries(registry, ctx.db_session)

    return findings


def _errors(endpoint: Endpoint, ctx: Context) -> list[Finding]:
    """Return an error for each cause, at the first place where it occurs."""
    errors: dict[str, Finding] = {}

    for where, run in _rules(endpoint):
        with collect_faults() as faults:
            run(ctx)

        for fault in faults:
            error = Finding(
                "error", "rule", f"{where}: {describe_fault(fault)}", fault.fix
            )
            # Actions that share a row rule share its fault.
            errors.setdefault(describe_fault(replace(fault, action="")), error)

        # After a failed statement, PostgreSQL would fail the next rule's too.
        if faults and (session := endpoint.database.existing_session()):
            session.rollback()

    return list(errors.values())


def _rules(endpoint: Endpoint) -> Iterator[tuple[str, Callable[[Context], object]]]:
    catalog = endpoint.catalog

    # Include unreleased ones: handlers reach them through 'ctx.collections'.
    for entity in catalog.registry.all_entities():
        name = entity.name

        for action in entity.declared.access:
            yield name, partial(verdict, entity, action)

        for relation in entity.declared.linkable:
            yield f"{name}.{relation}", partial(link_verdict, entity, relation)

        for field, rules in entity.declared.field_access.items():
            for rule in rules.values():
                yield f"{name}.{field}", partial(passes, rule)

    for entries in (
        catalog.single_tools(),
        catalog.prompts.values(),
        catalog.resources,
    ):
        for entry in entries:
            name, access = entry.operation.name, entry.operation.access
            yield name, partial(passes, access.release_rule)
            yield name, partial(allows, access.rule)

    for name, provider in endpoint.declared.providers.items():
        yield name, partial(allows, provider.access.rule)
