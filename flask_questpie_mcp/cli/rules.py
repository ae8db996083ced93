"""``flask mcp rules``."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click
import sqlalchemy as sa
from sqlalchemy.exc import CompileError, SQLAlchemyError

from ..auth.rules import collect_faults
from ..context import Context
from ..data.access.app_query_filters import query_filter
from ..data.access.row_rules import Verdict, link_verdict, verdict
from ..data.mapping.entities import Entity
from ..errors import suggest
from ._options import CallerOptions, caller_options, json_option, load_endpoint
from ._output import (
    describe_error,
    describe_fault,
    echo_err,
    format_json,
    pluralize,
    result_writer,
)
from ._requests import run_in_context


@click.command()
@click.argument("name", required=False)
@json_option
@caller_options
def rules(caller: CallerOptions, name: str | None, as_json: bool) -> None:
    """Show each row rule's SQL for a caller, and how many rows it admits.

    NAME is a collection or a global. Without it, all of them are shown.
    """
    with result_writer() as write:
        client = caller.connect(load_endpoint(), can_stream=False)
        entities = client.endpoint.catalog.registry.all_entities()
        names = [entity.name for entity in entities]

        if name is not None and name not in names:
            raise click.UsageError(
                f"No collection or global is named {name!r}.{suggest(name, names)}"
            )

        chosen = [entity for entity in entities if name in (None, entity.name)]
        reports = run_in_context(client, partial(_reports, chosen))

        if as_json:
            write(format_json(reports))
        elif reports:
            write("\n".join(map(_format, reports)))
        else:
            echo_err("The app declares no collections or globals.")

    if any(report["error"] for report in reports):
        click.get_current_context().exit(1)


def _reports(entities: Sequence[Entity], ctx: Context) -> list[dict[str, Any]]:
    reports = []

    for entity in entities:
        for action in entity.declared.access:
            rule = partial(verdict, entity, action)
            reports.append(_report(entity, action, rule, entity, ctx))

        for name in entity.declared.linkable:
            rule = partial(link_verdict, entity, name)
            target = entity.relations[name].target
            reports.append(_report(entity, f"link {name}", rule, target, ctx))

    return reports


def _report(
    owner: Entity,
    action: str,
    rule: Callable[[Context], Verdict],
    entity: Entity,
    ctx: Context,
) -> dict[str, Any]:
    """Run one of ``owner``'s rules, and count the rows of ``entity`` that it admits."""
    with collect_faults() as faults:
        rows = rule(ctx)

    session = ctx.db_session
    errors = [describe_fault(fault) for fault in faults if rows is False]
    sql = admitted = total = None

    try:
        # After a failed statement, PostgreSQL would fail the next one too.
        if errors:
            session.rollback()

        count = sa.select(sa.func.count()).select_from(entity.model)
        count = count.where(*query_filter(entity, session))

        if isinstance(rows, bool):
            total = session.scalar(count)
            admitted = total if rows else 0
        else:
            keys = sa.select(*(getattr(entity.model, f.attribute) for f in entity.key))
            sql = _sql(keys.where(rows), session.get_bind(entity.mapper).dialect)
            total = session.scalar(count)
            admitted = session.scalar(count.where(rows))
    except SQLAlchemyError as error:
        session.rollback()
        errors.append(f"The rows could not be counted. {describe_error(error)}")

    return {
        "kind": owner.declared.kind.removesuffix("s"),
        "name": owner.name,
        "action": action,
        "result": rows if isinstance(rows, bool) else None,
        "sql": sql,
        "admitted": admitted,
        "total": total,
        "error": " ".join(errors) or None,
    }


def _sql(statement: sa.Select[Any], dialect: sa.Dialect) -> str:
    """Return the statement on one line, with its values written in if possible."""
    compile = partial(statement.compile, dialect=dialect)

    try:
        text, values = str(compile(compile_kwargs={"literal_binds": True})), ""
    except CompileError:  # A type with no literal form, such as JSON.
        text, values = str(compile()), f" -- {compile().params!r}"

    if dialect.paramstyle in ("format", "pyformat"):
        text = text.replace("%%", "%")

    return text.replace(" \n", " ").replace("\n ", " ") + values


def _format(report: dict[str, Any]) -> str:
    head = f"{report['name']} {report['action']}"

    if report["admitted"] is not None:
        head += f": {report['admitted']:,} of {pluralize(report['total'], 'row')}"

    details = [report["sql"] or str(report["result"]), report["error"]]
    return f"{head}\n" + textwrap.indent("\n".join(filter(None, details)), "  ")
