"""``flask mcp scopes``."""

from __future__ import annotations

import click

from ._options import json_option, load_endpoint
from ._output import echo_err, format_json, format_table, result_writer


@click.command()
@json_option
def scopes(as_json: bool) -> None:
    """List the OAuth scopes and what each one allows."""
    with result_writer() as write:
        uses = load_endpoint().catalog.scopes()

        if as_json:
            write(
                format_json([{"scope": s, "for": names} for s, names in uses.items()])
            )
        elif uses:
            rows = [(scope, ", ".join(names)) for scope, names in uses.items()]
            write(format_table([("SCOPE", "FOR"), *rows]))
        else:
            echo_err("Nothing that the app releases needs a scope.")
