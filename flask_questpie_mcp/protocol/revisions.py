"""Find which MCP revision a message uses, and adapt a result to it.

A *modern* request carries its revision and the client's capabilities in ``_meta``. A
*legacy* one is from a revision that began with ``initialize``, which is optional here.
Revisions are named by their dates, so they compare as strings.
"""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .errors import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    UNSUPPORTED_PROTOCOL_VERSION,
    RPCError,
)

#: Return an HTTP header's stripped value, or ``None``.
GetHeader = Callable[[str], str | None]

MODERN_VERSIONS = ("2026-07-28",)
HTTP_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25", *MODERN_VERSIONS)
#: The first revision had a different HTTP transport, so only local clients get it.
ALL_VERSIONS = ("2024-11-05", *HTTP_VERSIONS)
#: What the specification says to assume of a message that names no revision.
DEFAULT_VERSION = "2025-03-26"

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
TASKS_EXTENSION_ID = "io.modelcontextprotocol/tasks"
SESSION_HEADER = "Mcp-Session-Id"

#: The methods that run a handler of the app, each with the parameter that names it.
#: Only these can ask the client for input.
HANDLER_METHODS = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
#: The methods that repeat a parameter in the Mcp-Name header.
NAMED_METHODS = HANDLER_METHODS | dict.fromkeys(
    ("tasks/get", "tasks/update", "tasks/cancel"), "taskId"
)
CACHEABLE_METHODS = frozenset(
    {
        "server/discover",
        "tools/list",
        "prompts/list",
        "resources/list",
        "resources/templates/list",
        "resources/read",
    }
)
#: Every method that a client can request, in any revision.
CLIENT_METHODS = frozenset(
    {
        *NAMED_METHODS,
        *CACHEABLE_METHODS,
        "initialize",
        "ping",
        "logging/setLevel",
        "completion/complete",
        "resources/subscribe",
        "resources/unsubscribe",
        "subscriptions/listen",
    }
)

_BASE64_HEADER = re.compile(r"=\?base64\?(.*)\?=")
_BLOCKS_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


def find_version(
    method: str | None,
    meta: Mapping[str, Any],
    is_request: bool,
    header: GetHeader | None,
) -> str:
    """Return the revision that a message uses. Raise if it is not supported."""
    in_header = header("MCP-Protocol-Version") if header else None
    in_meta = meta.get(VERSION_KEY)

    if is_request and (
        in_meta is not None
        or in_header in MODERN_VERSIONS
        or method == "server/discover"
    ):
        capabilities = meta.get(CAPABILITIES_KEY)

        if not (isinstance(in_meta, str) and isinstance(capabilities, dict)):
            raise RPCError(
                INVALID_PARAMS,
                f"'params._meta' must have {VERSION_KEY!r}, a string, and"
                f" {CAPABILITIES_KEY!r}, an object.",
                status=400,
            )

        if header and in_header != in_meta:
            raise _mismatch("MCP-Protocol-Version")

        version: str | None = in_meta
    else:
        # 'initialize' negotiates in its body, whatever a header says.
        version = None if method == "initialize" else in_header

    supported = HTTP_VERSIONS if header else ALL_VERSIONS

    if version and version not in supported:
        raise RPCError(
            UNSUPPORTED_PROTOCOL_VERSION,
            "Unsupported protocol version.",
            status=400,
            data={"supported": supported[::-1], "requested": version[:100]},
        )

    return version or DEFAULT_VERSION


def check_routing_headers(
    method: str, params: Mapping[str, Any], header: GetHeader
) -> None:
    """A proxy may have routed by these headers, so they must match the body."""
    if header("Mcp-Method") != method:
        raise _mismatch("Mcp-Method")

    if method in NAMED_METHODS:
        name = params.get(NAMED_METHODS[method])

        if isinstance(name, str) and _decode_header(header("Mcp-Name")) != name:
            raise _mismatch("Mcp-Name")


def negotiate(requested: object, supported: Sequence[str]) -> str:
    """Return the revision for ``initialize``: the requested one, or else the newest."""
    legacy = [v for v in supported if v not in MODERN_VERSIONS]
    return str(requested) if requested in legacy else legacy[-1]


def adapt_result(
    result: dict[str, Any], method: str | None, version: str, server_info: Any
) -> dict[str, Any]:
    """Add what a revision requires to a result, and replace what it can't carry."""
    if version in MODERN_VERSIONS:
        result = {"resultType": "complete", **result}
        result["_meta"] = {**result.get("_meta", {}), SERVER_INFO_KEY: server_info}

        if method in CACHEABLE_METHODS and result["resultType"] == "complete":
            # Rules run on every request, so no result may be cached.
            result["ttlMs"] = 0
            result["cacheScope"] = "private"
    elif "content" in result:
        blocks = [_adapt_block(block, version) for block in result["content"]]
        result = result | {"content": blocks}
    elif "messages" in result:
        messages = [
            each | {"content": _adapt_block(each["content"], version)}
            for each in result["messages"]
        ]
        result = result | {"messages": messages}

    return result


def _adapt_block(block: dict[str, Any], version: str) -> dict[str, Any]:
    if version >= _BLOCKS_SINCE.get(block["type"], ""):
        return block

    return {"type": "text", "text": block.get("uri", "Audio, which can't be sent.")}


def _decode_header(value: str | None) -> str | None:
    wrapped = value and _BASE64_HEADER.fullmatch(value)

    try:
        return b64decode(wrapped[1], validate=True).decode() if wrapped else value
    except ValueError:
        return None


def _mismatch(header: str) -> RPCError:
    return RPCError(
        HEADER_MISMATCH,
        f"The {header} header is missing, or differs from the body.",
        status=400,
    )
