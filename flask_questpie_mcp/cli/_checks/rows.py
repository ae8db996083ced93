"""The parts of ``flask mcp check`` that find rows which are exposed by mistake."""

from __future__ import annotations

from collections.abc import Iterator

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from ...compat import attribute_reads
from ...context import Context
from ...data.access.app_query_filters import query_filter, uncopied_filter
from ...data.access.row_rules import Verdict, verdict
from ...data.mapping.entities import Entity
from ...data.registry import Registry
from ...errors import ConfigurationError
from ...server.state import Endpoint
from .._findings import Finding
from .._output import describe_error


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
                    f" {describe_error(error)}",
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
    first = first.where(*query_filter(entity, session))
    denied = first.where(sa.case((rows, 1), else_=0) == 0)
    return not session.execute(denied).first() and bool(session.execute(first).first())
