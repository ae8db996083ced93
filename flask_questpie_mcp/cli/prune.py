"""``flask mcp prune``."""

from __future__ import annotations

import click

from ..tables.definitions import metadata
from ._options import load_endpoint
from ._output import format_table, result_writer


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
