"""``flask mcp check``."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Any

import click

from ..errors import LOGGER_NAME, ConfigurationError
from ..protocol.messages import encode
from ..protocol.revisions import MODERN_VERSIONS, adapt_result
from ..server.limits import StreamLimits
from ..server.listings import tool_list
from ..server.state import Endpoint
from ..settings import BUDGETS
from ._checks.requests import REQUEST_CHECKS
from ._checks.rules import check_rules
from ._checks.static import STATIC_CHECKS
from ._findings import Finding, exit_on_findings, format_findings
from ._options import (
    CallerOptions,
    caller_options,
    json_option,
    load_endpoint,
    strict_option,
)
from ._output import format_json, format_table, pluralize, result_writer

_LARGEST_TOOLS_SHOWN = 5
_RULES_NOT_RUN = "The rules were not run. Pass --user ID to run them as that user.\n"


@click.command()
@strict_option
@json_option
@caller_options
def check(caller: CallerOptions, strict: bool, as_json: bool) -> None:
    """Check the setup and show the effective limits.

    Specify a caller to also run every rule as that caller.
    """
    with result_writer() as write:
        limits = catalog = None

        try:
            endpoint = _load_quietly()
        except ConfigurationError as error:
            findings = [Finding("error", "setup", str(error))]
        else:
            limits, catalog = _limits(endpoint), _catalog(endpoint)
            findings = [
                each
                for find in (*STATIC_CHECKS, *REQUEST_CHECKS)
                for each in find(endpoint)
            ]
            findings += _oversized(catalog, endpoint.settings.max_catalog_bytes)

            if caller.arguments():
                findings += check_rules(caller.connect(endpoint, can_stream=False))

            findings.sort(key=lambda finding: finding.level != "error")

        if as_json:
            found = [asdict(finding) for finding in findings]
            write(
                format_json({"limits": limits, "catalog": catalog, "findings": found})
            )
        else:
            if limits and catalog:
                write(_summary(limits, catalog))

                if not caller.arguments():
                    write(_RULES_NOT_RUN)

            write(format_findings(findings))

    exit_on_findings(findings, strict)


def _load_quietly() -> Endpoint:
    """Build the catalog, without logging the warnings that become findings."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    endpoint = load_endpoint()
    logger = logging.getLogger(LOGGER_NAME)
    logger.addFilter(is_error)

    try:
        endpoint.resolve()
    finally:
        logger.removeFilter(is_error)

    return endpoint


def _limits(endpoint: Endpoint) -> dict[str, Any]:
    concurrency = endpoint.concurrency
    limits = {
        name: getattr(endpoint.settings, name) for name in (*BUDGETS, "rate_limit")
    }
    limits["max_concurrency"] = concurrency.process
    limits["max_concurrency_per_principal"] = concurrency.per_principal
    streams = StreamLimits.resolve(endpoint.settings)
    limits["max_streams"] = streams.process
    limits["max_streams_per_principal"] = streams.per_principal
    named = {f"MCP_{name.upper()}": value for name, value in limits.items()}
    return named | {"database_pool": concurrency.pool}


def _catalog(endpoint: Endpoint) -> dict[str, Any]:
    """Measure the catalog for a caller who can see every tool."""
    catalog = endpoint.catalog
    tools = [t for t in catalog.tools.values() if t.operation.access.rule is not False]
    result = tool_list(tool.encoded for tool in tools)
    info = endpoint.settings.server_info
    tools.sort(key=lambda tool: -len(tool.encoded))
    return {
        "tools": len(tools),
        "resources": len(catalog.resources),
        "prompts": len(catalog.prompts),
        "bytes": len(
            encode(adapt_result(result, "tools/list", MODERN_VERSIONS[-1], info))
        ),
        "largest": {
            tool.name: len(tool.encoded) for tool in tools[:_LARGEST_TOOLS_SHOWN]
        },
    }


def _oversized(catalog: dict[str, Any], limit: int) -> list[Finding]:
    if catalog["bytes"] < limit:
        return []

    message = (
        f"The list of all tools takes {catalog['bytes']:,} bytes, and must be under"
        f" {limit:,} (MCP_MAX_CATALOG_BYTES). Listing them all would fail."
    )
    fix = f"Release fewer, or shorten the largest: {', '.join(catalog['largest'])}."
    return [Finding("error", "catalog", message, fix)]


def _summary(limits: dict[str, Any], catalog: dict[str, Any]) -> str:
    rows = [(key, "none" if value is None else value) for key, value in limits.items()]
    counts = (pluralize(catalog[f"{n}s"], n) for n in ("tool", "resource", "prompt"))
    parts = [
        format_table([("LIMIT", "VALUE"), *rows]),
        f"{', '.join(counts)}. The list of tools takes {catalog['bytes']:,} bytes.",
    ]

    if catalog["largest"]:
        parts.insert(
            1, format_table([("LARGEST TOOLS", "BYTES"), *catalog["largest"].items()])
        )

    return "\n\n".join(parts) + "\n"
