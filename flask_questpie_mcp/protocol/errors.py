"""Failures that are sent as JSON-RPC errors, and their codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import ToolError

if TYPE_CHECKING:
    from .messages import Message

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_REQUIRED_CLIENT_CAPABILITY = -32021
UNSUPPORTED_PROTOCOL_VERSION = -32022
LEGACY_RESOURCE_NOT_FOUND = -32002


class RPCError(ToolError):
    """A failure that is sent as a JSON-RPC error, even for ``tools/call``."""

    #: The id of a message that could not be parsed any further.
    request_id: str | int | None = None

    def __init__(
        self,
        rpc_code: int,
        message: str,
        code: str = "invalid_input",
        *,
        status: int = 200,
        data: dict[str, Any] | None = None,
        headers: Sequence[tuple[str, str]] = (),
    ) -> None:
        super().__init__(message, code)
        self.rpc_code = rpc_code
        self.status = status
        self.data = data or {}
        self.headers = headers


def missing_capabilities(
    text: str, required: dict[str, Any], message: Message
) -> ToolError:
    """Return the error for a client that lacks the ``required`` capabilities.

    A JSON-RPC error ends the whole run in some hosts. So a tool's call fails with a
    result, which the model can read, unless its revision prescribes the error.
    """
    if message.method == "tools/call" and not message.modern:
        return ToolError(text)

    return RPCError(
        MISSING_REQUIRED_CLIENT_CAPABILITY,
        text,
        "tool_error",
        status=400 if message.modern else 200,
        data={"requiredCapabilities": required},
    )
