"""List tools with the official client, using the modern and legacy protocols."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from .._findings import Finding
from .._output import pluralize
from .target import Target

#: For each check, the client's mode and the headers that it depends on.
_CLIENT_MODES = {
    "modern": (MODERN_PROTOCOL_VERSIONS[-1], "MCP-Protocol-Version and Mcp-Method"),
    "legacy": ("legacy", "MCP-Protocol-Version and Mcp-Session-Id"),
}


async def check_clients(target: Target) -> AsyncIterator[Finding]:
    for check, (mode, headers) in _CLIENT_MODES.items():
        try:
            version, count = await asyncio.wait_for(_list(target, mode), target.timeout)
        except Exception as error:
            yield Finding(
                "error",
                check,
                f"The client could not list the tools: {target.explain(error)}",
                "If the cause is unclear, run 'flask mcp check', and make the proxy"
                f" forward {headers}.",
            )
            continue

        message = f"The client lists {pluralize(count, 'tool')} in revision {version}."

        if count:
            yield Finding("ok", check, message)
        else:
            fix = "'flask mcp tools --all' says why each is hidden."
            yield Finding("warning", check, message, fix)


async def _list(target: Target, mode: str) -> tuple[str, int]:
    async with target.client(with_token=True) as http:
        transport = streamable_http_client(target.url, http_client=http)

        async with Client(transport, mode=mode) as client:
            listed = await client.list_tools()
            return target.quote(client.protocol_version), len(listed.tools)
