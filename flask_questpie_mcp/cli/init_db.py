"""``flask mcp init-db``."""

from __future__ import annotations

import click

from ..tables.definitions import metadata
from ._options import load_state
from ._output import result_writer


@click.command("init-db")
def init_db() -> None:
    """Create the extension's tables, where they don't exist."""
    with result_writer() as write:
        state = load_state()

        with state.app.app_context():
            missing = state.tables.missing()
            metadata.create_all(state.tables.engine)
            columns = state.tables.missing_columns()

        if missing:
            write(f"Created {', '.join(missing)}.")

        if columns:
            raise click.ClickException(
                f"The extension's tables lack {', '.join(columns)}, and this command"
                f" alters no table. {state.tables.how_to_add_columns()}"
            )

        if not missing:
            write("The tables exist.")
