"""The last word on a message, and the error contract."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mcp_types import INTERNAL_ERROR, INVALID_PARAMS

from ..auth.callers import Unauthenticated
from ..auth.challenge import challenge
from ..errors import DEFAULT_TEXTS, ERROR_KEY, ToolError
from ..protocol.messages import Message, RPCError, encode, response
from ..protocol.revisions import encode_result
from ..settings import Settings
from .diagnostics import Outcome

_CALLERS_FAULT = {"access_denied", "invalid_input", "input_too_large", "not_found"}
# However small the output budget, the extension's own messages arrive whole.
_ERROR_TEXT_BYTES = 4096


@dataclass(slots=True)
class Reply:
    """``body`` is empty for a message that takes no answer."""

    body: bytes = b""
    status: int = 200
    headers: Sequence[tuple[str, str]] = ()
    outcome: Outcome = "ok"
    code: str | None = None
    rpc_code: int | None = None
    #: The HTTP status line, headers and body, as the app's response hooks left them.
    as_sent: tuple[str, list[tuple[str, str]], bytes] | None = None


def server_info(settings: Settings) -> dict[str, str]:
    return {"name": settings.name, "version": settings.version}


def failed(
    error: ToolError,
    message: Message,
    settings: Settings,
    correlation_id: str,
    may_have_committed: bool = False,
) -> Reply:
    """The reply for a failure: an ``isError`` result, or a JSON-RPC error."""
    details: dict[str, Any] = {"code": error.code, "correlationId": correlation_id}
    limit = max(settings.max_output_bytes, _ERROR_TEXT_BYTES)
    text = error.message.encode(errors="replace")[:limit].decode(errors="ignore")

    if error.code == "internal":
        text = f"{DEFAULT_TEXTS['internal']} The correlation id is {correlation_id}."

    if may_have_committed:
        details["mayHaveCommitted"] = True
        text += "" if text.endswith((".", "!", "?", "…")) else "."
        text += " Some changes may have been committed. Check before you try again."

    if isinstance(error, Unauthenticated):
        header = challenge(settings, "invalid_token" if error.bad_token else None)
        error = RPCError(INVALID_PARAMS, text, error.code, status=401, headers=[header])
    elif not isinstance(error, RPCError):
        if message.method == "tools/call" and message.is_request:
            result = {
                "content": [{"type": "text", "text": text}],
                "isError": True,
                "_meta": {ERROR_KEY: details},
            }
            encoded = encode_result(result, message, server_info(settings))
            return Reply(
                response(message.id, encoded), outcome="error", code=error.code
            )

        error = _as_rpc_error(error, message)

    body = {
        "jsonrpc": "2.0",
        "id": message.request_id,
        "error": {
            "code": error.rpc_code,
            "message": text,
            "data": error.data | {ERROR_KEY: details},
        },
    }
    return Reply(
        encode(body), error.status, error.headers, "error", error.code, error.rpc_code
    )


def _as_rpc_error(error: ToolError, message: Message) -> RPCError:
    rpc_code, status = (
        (INVALID_PARAMS, 400) if error.code in _CALLERS_FAULT else (INTERNAL_ERROR, 503)
    )
    # Only a request has a reply to carry its failure; the rest have just the status.
    status = 200 if message.is_request else status
    return RPCError(rpc_code, error.message, error.code, status=status)
