"""The reply to a message, and how each failure is sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import DEFAULT_TEXTS, ERROR_KEY, ToolError, new_correlation_id
from ..settings import Settings
from .messages import Message, encode, response
from .revisions import adapt_result
from .rpc_errors import INTERNAL_ERROR, INVALID_PARAMS, RPCError

MAY_HAVE_COMMITTED = "Some changes may have been committed. Check before you try again."

_CALLER_ERRORS = {"access_denied", "invalid_input", "input_too_large", "not_found"}

# However small the output budget is, the extension's own messages arrive whole.
_MIN_ERROR_BYTES = 4096


@dataclass(slots=True)
class Reply:
    """A response to send. ``body`` is empty if the message needs none."""

    body: bytes = b""
    status: int = 200
    headers: Sequence[tuple[str, str]] = ()
    outcome: Literal["ok", "error", "input_required"] = "ok"
    code: str | None = None
    rpc_code: int | None = None
    #: A failure's ``result`` or ``error`` under that key, before a revision adapts it.
    failure: dict[str, Any] | None = None
    #: The status line, headers and body after the app's response hooks have run.
    http_response: tuple[str, list[tuple[str, str]], bytes] | None = None
    #: An exception that the app let through. The body says only ``internal``.
    crash: Exception | None = None


class InputRequired(BaseException):
    """Stops a handler that needs answers. Its ``except Exception`` can't catch this."""

    def __init__(self, requests: dict[str, Any], answers: dict[str, Any]) -> None:
        self.requests = requests
        #: The answers that the handler has used, and will need again.
        self.answers = answers


def error_reply(
    error: ToolError,
    message: Message,
    settings: Settings,
    correlation_id: str | None = None,
    may_have_committed: bool = False,
) -> Reply:
    """Build the reply for a failure: an ``isError`` result, or a JSON-RPC error."""
    text, details = describe_error(error, settings, correlation_id, may_have_committed)

    if not isinstance(error, RPCError):
        if message.method == "tools/call" and message.is_request:
            result = {
                "content": [{"type": "text", "text": text}],
                "isError": True,
                "_meta": {ERROR_KEY: details},
            }
            info = settings.server_info
            adapted = adapt_result(result, message.method, message.version, info)
            body = response(message.id, encode(adapted))
            return Reply(
                body, outcome="error", code=error.code, failure={"result": result}
            )

        error = _as_rpc_error(error, message)

    data = error.data | {ERROR_KEY: details}
    failure = {"error": {"code": error.rpc_code, "message": text, "data": data}}
    body = encode({"jsonrpc": "2.0", "id": message.request_id, **failure})
    return Reply(
        body, error.status, error.headers, "error", error.code, error.rpc_code, failure
    )


def describe_error(
    error: ToolError,
    settings: Settings,
    correlation_id: str | None,
    may_have_committed: bool,
) -> tuple[str, dict[str, Any]]:
    """Return the text of a failure, and the details that go under ``ERROR_KEY``."""
    correlation_id = correlation_id or new_correlation_id()
    details: dict[str, Any] = {"code": error.code, "correlationId": correlation_id}
    limit = max(settings.max_output_bytes, _MIN_ERROR_BYTES)
    text = error.message.encode(errors="replace")[:limit].decode(errors="ignore")

    if error.code == "internal":
        text = f"{DEFAULT_TEXTS['internal']} The correlation id is {correlation_id}."

    if may_have_committed:
        details["mayHaveCommitted"] = True
        text += "" if text.endswith((".", "!", "?", "…")) else "."
        text += f" {MAY_HAVE_COMMITTED}"

    return text, details


def _as_rpc_error(error: ToolError, message: Message) -> RPCError:
    rpc_code, status = (
        (INVALID_PARAMS, 400) if error.code in _CALLER_ERRORS else (INTERNAL_ERROR, 503)
    )
    # Only a request has a reply to carry its failure. The rest have just the status.
    status = 200 if message.is_request else status
    return RPCError(rpc_code, error.message, error.code, status=status)
