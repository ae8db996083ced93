"""``flask mcp check``."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Any

import click

from ..errors import ConfigurationError, logger
from ..protocol.revisions import encode_result
from ..server.replies import server_info
from ..server.state import State
from ..server.tool_methods import listing
from ..settings import BUDGETS
from .callers import AuthorityFlags, authority_options, load_state
from .inspections import INSPECTIONS
from .output import (
    Finding,
    conclude,
    counted,
    dumped,
    json_option,
    report,
    results,
    strict_option,
    table,
)
from .probes import PROBES
from .requests import request
from .rules import broken_rules

_LARGEST = 5


@click.command()
@strict_option
@json_option
@authority_options
def check(flags: AuthorityFlags, strict: bool, as_json: bool) -> None:
    """Report what would go wrong, and the effective limits.

    Name a caller to have every rule run as that caller too.
    """
    with results() as write:
        limits = catalog = None

        try:
            state = _resolved()
        except ConfigurationError as error:
            findings = [Finding("error", "setup", str(error))]
        else:
            limits, catalog = _limits(state), _catalog(state)
            findings = [
                each for find in (*INSPECTIONS, *PROBES) for each in find(state)
            ]
            findings += _oversized(catalog, state.settings.max_catalog_bytes)

            if flags.arguments():
                findings += broken_rules(flags.connect(state, streams=False))

            findings.sort(key=lambda finding: finding.level != "error")

        if as_json:
            found = [asdict(finding) for finding in findings]
            write(dumped({"limits": limits, "catalog": catalog, "findings": found}))
        else:
            if limits and catalog:
                write(_summary(limits, catalog))

            write(report(findings))

    conclude(findings, strict)


def _resolved() -> State:
    """The state, without its first use logging what the findings will say."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    state = load_state()
    logger.addFilter(is_error)

    try:
        _ = state.runtime
    finally:
        logger.removeFilter(is_error)

    return state


def _limits(state: State) -> dict[str, Any]:
    concurrency = state.runtime.concurrency
    limits = {name: getattr(state.settings, name) for name in (*BUDGETS, "rate_limit")}
    limits["max_concurrency"] = concurrency.process
    limits["max_concurrency_per_principal"] = concurrency.per_principal
    named = {f"MCP_{name.upper()}": value for name, value in limits.items()}
    return named | {"database_pool": concurrency.pool}


def _catalog(state: State) -> dict[str, Any]:
    """The catalog as a caller would have it from whom nothing is hidden."""
    catalog = state.runtime.catalog
    tools = [t for t in catalog.tools.values() if t.operation.access.rule is not False]
    message, _ = request("tools/list")
    result = listing(tool.encoded for tool in tools)
    tools.sort(key=lambda tool: -len(tool.encoded))
    return {
        "tools": len(tools),
        "resources": len(catalog.resources),
        "prompts": len(catalog.prompts),
        "bytes": len(encode_result(result, message, server_info(state.settings))),
        "largest": {tool.name: len(tool.encoded) for tool in tools[:_LARGEST]},
    }


def _oversized(catalog: dict[str, Any], limit: int) -> list[Finding]:
    if catalog["bytes"] < limit:
        return []

    message = (
        f"The list of all tools takes {catalog['bytes']:,} bytes, and must be under"
        f" {limit:,} (MCP_MAX_CATALOG_BYTES). A caller who may use them all gets none."
    )
    fix = f"Release fewer, or shorten the largest: {', '.join(catalog['largest'])}."
    return [Finding("error", "catalog", message, fix)]


def _summary(limits: dict[str, Any], catalog: dict[str, Any]) -> str:
    rows = [(key, "none" if value is None else value) for key, value in limits.items()]
    counts = (counted(catalog[f"{n}s"], n) for n in ("tool", "resource", "prompt"))
    parts = [
        table([("LIMIT", "VALUE"), *rows]),
        f"{', '.join(counts)}. The list of tools takes {catalog['bytes']:,} bytes.",
    ]

    if catalog["largest"]:
        parts.insert(
            1, table([("LARGEST TOOLS", "BYTES"), *catalog["largest"].items()])
        )

    return "\n\n".join(parts) + "\n"
