"""The part of ``flask mcp check`` that runs every rule as one caller."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...auth.rules import allows, collect_faults, passes
from ...context import Context
from ...data.access.row_rules import link_verdict, verdict
from ...errors import ConfigurationError
from ...server.state import Endpoint
from ...transports.inprocess import LocalClient
from .._findings import Finding
from .._output import describe_fault
from .._requests import RequestFailed, RequestIntercepted, run_in_context
from .rows import (
    rules_that_admit_all,
    unfiltered_queries,
    unfiltered_without_caller,
)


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
