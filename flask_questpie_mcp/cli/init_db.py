"""``flask mcp init-db``."""

from __future__ import annotations

import click
from sqlalchemy.exc import SQLAlchemyError

from ._options import load_endpoint
from ._output import describe_error, result_writer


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
                f"{describe_error(error)}\nOnce that is fixed, run this command again."
                " It continues where it stopped."
            ) from error

        if added is None:
            write("The tables exist.")
