"""How the revisions differ.

A *modern* request carries its revision and the client's capabilities in ``_meta``. A
*legacy* one comes from a revision that began with ``initialize``; none is needed here.
"""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Callable, Sequence
from typing import Any

from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    HEADER_MISMATCH,
    INVALID_PARAMS,
    PROTOCOL_VERSION_META_KEY,
    SERVER_INFO_META_KEY,
    UNSUPPORTED_PROTOCOL_VERSION,
)
from mcp_types.methods import CACHEABLE_METHODS
from mcp_types.version import (
    KNOWN_PROTOCOL_VERSIONS,
    MODERN_PROTOCOL_VERSIONS,
    is_version_at_least,
)

from ..features.operation import Result
from .messages import Message, RPCError, encode

#: Gives an HTTP header's value, stripped, or ``None``.
Headers = Callable[[str], str | None]

LOCAL_VERSIONS = KNOWN_PROTOCOL_VERSIONS
#: The revision before these had another HTTP transport.
HTTP_VERSIONS = tuple(v for v in LOCAL_VERSIONS if is_version_at_least(v, "2025-03-26"))

_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_BASE64_HEADER = re.compile(r"=\?base64\?(.*)\?=")
_BLOCKS_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


def settle_revision(message: Message, headers: Headers | None) -> None:
    """Note a message's revision on it, and hold it to what that revision demands."""
    in_header = headers("MCP-Protocol-Version") if headers else None
    in_meta = message.meta.get(PROTOCOL_VERSION_META_KEY)

    if message.is_request and (
        in_meta is not None
        or in_header in MODERN_PROTOCOL_VERSIONS
        or message.method == "server/discover"
    ):
        capabilities = message.meta.get(CLIENT_CAPABILITIES_META_KEY)

        if not (isinstance(in_meta, str) and isinstance(capabilities, dict)):
            raise RPCError(
                INVALID_PARAMS,
                f"'params._meta' must have {PROTOCOL_VERSION_META_KEY!r}, a string, and"
                f" {CLIENT_CAPABILITIES_META_KEY!r}, an object.",
                status=400,
            )

        if headers and in_header != in_meta:
            raise _mismatch("MCP-Protocol-Version")

        version: str | None = in_meta
    else:
        # 'initialize' negotiates in its body, whatever a header says.
        version = None if message.method == "initialize" else in_header

    if not version:
        return

    supported = HTTP_VERSIONS if headers else LOCAL_VERSIONS

    if version not in supported:
        raise RPCError(
            UNSUPPORTED_PROTOCOL_VERSION,
            "Unsupported protocol version.",
            status=400,
            data={"supported": supported[::-1], "requested": version[:100]},
        )

    message.version = version
    message.modern = version in MODERN_PROTOCOL_VERSIONS

    if headers and message.modern and message.is_request:
        _check_routing_headers(message, headers)


def negotiate(requested: object, supported: Sequence[str]) -> str:
    """The answer to ``initialize``: what was asked for, or else the newest there is."""
    legacy = [v for v in supported if v not in MODERN_PROTOCOL_VERSIONS]
    return str(requested) if requested in legacy else legacy[-1]


def encode_result(result: Result, message: Message, server_info: Any) -> bytes:
    """Add what the message's revision needs, drop what it can't carry, and encode."""
    if message.modern:
        result = {"resultType": "complete", **result}
        result["_meta"] = {**result.get("_meta", {}), SERVER_INFO_META_KEY: server_info}

        if message.method in CACHEABLE_METHODS and result["resultType"] == "complete":
            # Rules are asked on every request, so no answer is good for later.
            result["ttlMs"] = 0
            result["cacheScope"] = "private"
    elif "content" in result:
        blocks = [_fit(block, message.version) for block in result["content"]]
        result = result | {"content": blocks}
    elif "messages" in result:
        messages = [
            each | {"content": _fit(each["content"], message.version)}
            for each in result["messages"]
        ]
        result = result | {"messages": messages}

    return encode(result)


def _fit(block: dict[str, Any], version: str) -> dict[str, Any]:
    """A content block, or words in its place if the revision has no such block."""
    since = _BLOCKS_SINCE.get(block["type"])

    if since is None or is_version_at_least(version, since):
        return block

    return {"type": "text", "text": block.get("uri", "Audio, which can't be sent.")}


def _check_routing_headers(message: Message, headers: Headers) -> None:
    """A proxy may have routed by these, so they must say what the body says."""
    if headers("Mcp-Method") != message.method:
        raise _mismatch("Mcp-Method")

    if message.method in _NAMED_BY:
        name, sent = message.params.get(_NAMED_BY[message.method]), headers("Mcp-Name")

        if isinstance(name, str) and _decode_header(sent) != name:
            raise _mismatch("Mcp-Name")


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
