"""``flask mcp audit``, ``init-db`` and ``prune``, for the extension's own tables."""

from __future__ import annotations

import click
import msgspec
from sqlalchemy.exc import SQLAlchemyError

from ..db.tables import metadata
from ..server.observability import AuditRecord, has_other_apps, read_audit
from .support import (
    describe_exception,
    echo_err,
    format_json,
    format_table,
    json_option,
    load_endpoint,
    result_writer,
)

_HEADINGS = ("TIME", "USER", "CLIENT", "TOOL", "OUTCOME", "CORRELATION ID", "WROTE")


@click.command()
@click.option("--user", metavar="ID", help="List only this principal's calls.")
@click.option("--tenant", help="List only the calls in this tenant.")
@json_option
def audit(user: str | None, tenant: str | None, as_json: bool) -> None:
    """List the recorded calls that may have changed data."""
    with result_writer() as write:
        endpoint = load_endpoint()

        with endpoint.app.app_context():
            records = read_audit(endpoint.tables, user, tenant=tenant)

            if has_other_apps(endpoint.tables):
                echo_err(
                    f"The records of apps other than {endpoint.settings.app_id!r} are"
                    " left out. If this one had another URL or name, set MCP_APP_ID to"
                    " that."
                )

        if as_json:
            write(format_json(msgspec.to_builtins(records)))
        elif records:
            write(format_table([_HEADINGS, *map(_row, records)]))
        else:
            hint = (
                "" if endpoint.settings.audit else " Set MCP_AUDIT = True to keep them."
            )
            echo_err(f"There are no records.{hint}")


def _row(record: AuditRecord) -> tuple[str, ...]:
    return (
        f"{record.time:%Y-%m-%d %H:%M:%S}Z",
        record.principal_id or "-",
        record.client_id or "-",
        record.tool,
        record.outcome + " (may have committed)" * record.may_have_committed,
        record.correlation_id,
        "; ".join(f"{name} {keys}" for name, keys in record.writes.items()),
    )


@click.command("init-db")
def init_db() -> None:
    """Create the extension's tables, or add what they lack."""
    with result_writer() as write, (endpoint := load_endpoint()).app.app_context():
        added = None

        try:
            for added in endpoint.tables.upgrade():
                write(f"Added {added}.")
        except SQLAlchemyError as error:
            raise click.ClickException(
                f"{describe_exception(error)}\nOnce that is fixed, run this command"
                " again. It continues where it stopped."
            ) from error

        if added is None:
            write("The tables exist.")


@click.command()
def prune() -> None:
    """Delete expired rows from the extension's tables."""
    with result_writer() as write:
        endpoint = load_endpoint()

        with endpoint.app.app_context():
            rows = [
                (name, endpoint.tables.prune(table))
                for name, table in metadata.tables.items()
            ]

        write(format_table([("TABLE", "DELETED"), *rows]))
