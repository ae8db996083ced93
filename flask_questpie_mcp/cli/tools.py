"""``flask mcp tools``."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import click
import msgspec

from ..catalog import Catalog
from ._hidden_tools import hidden_tools
from ._options import CallerOptions, caller_options, json_option, load_endpoint
from ._output import echo_err, format_json, format_table, pluralize, result_writer
from ._requests import send


@click.command()
@click.option(
    "--all", "show_all", is_flag=True, help="Also list hidden tools, and why."
)
@json_option
@caller_options
def tools(caller: CallerOptions, show_all: bool, as_json: bool) -> None:
    """List the tools that a caller can see."""
    with result_writer() as write:
        client = caller.connect(load_endpoint(), can_stream=False)
        catalog = client.endpoint.catalog
        seen = {tool["name"]: tool for tool in send(client, "tools/list")["tools"]}
        hidden = hidden_tools(client) if show_all else {}
        rows = [
            _row(catalog, name, seen.get(name), hidden.get(name))
            for name in seen | hidden
        ]

        if as_json:
            write(format_json(rows))
            return

        if rows:
            write(_table(rows))

        size = sum(row["bytes"] or 0 for row in rows)
        hint = "" if seen or show_all else " Add --all to see what is hidden, and why."
        echo_err(
            f"This caller sees {pluralize(len(seen), 'tool')}, {size:,} bytes.{hint}"
        )


def _row(
    catalog: Catalog,
    name: str,
    definition: Mapping[str, Any] | None,
    reason: str | None,
) -> dict[str, Any]:
    tool = catalog.tools.get(name)
    return {
        "name": name,
        "scopes": list(tool.operation.access.scopes.needed) if tool else [],
        "bytes": len(msgspec.json.encode(definition)) if definition else None,
        "hidden": None if definition else reason,
        "definition": definition,
    }


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [
        (row["name"], " ".join(row["scopes"]) or "-", row["bytes"] or "-", _about(row))
        for row in rows
    ]
    return format_table([("TOOL", "SCOPES", "BYTES", "ABOUT"), *cells])


def _about(row: Mapping[str, Any]) -> str:
    if row["hidden"]:
        return f"hidden: {row['hidden']}"

    description = row["definition"].get("description") or ""
    return textwrap.shorten(description, 48, placeholder="...")
