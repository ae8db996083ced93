"""Arguments marked ``x-mcp-header``, which a modern client repeats in headers."""

from __future__ import annotations

from typing import Any

from ..features.operation import Arguments
from ..features.tools import Tool
from ..protocol.revisions import GetHeader
from ..protocol.rpc_errors import RPCError
from ..schema.json_values import decode_text


def check_param_headers(
    tool: Tool, given: Any, normalized: Arguments, header: GetHeader
) -> None:
    """Raise unless each such argument has the same value in its header."""
    from mcp.shared import inbound

    schema = tool.definition["inputSchema"]
    sent = {
        name: value
        for name in tool.mirrored_headers
        if (value := header(name)) is not None
    }
    expected = inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), normalized)
    # A value inside an object that came as text must not slip past a proxy unseen.
    complete = expected.keys() <= sent.keys()
    arguments = (decode_text(given) or {}) if complete else normalized
    rejection = inbound.validate_mcp_param_headers(schema, arguments, sent)

    if rejection is not None:
        raise RPCError(rejection.code, rejection.message, status=400)
