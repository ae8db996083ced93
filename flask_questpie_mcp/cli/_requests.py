"""In-process MCP requests from a command to the app."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec
from werkzeug.datastructures import Headers

from ..context import Context
from ..errors import ToolError
from ..features.operation import Result
from ..protocol.messages import Message, read_message
from ..protocol.revisions import settle_revision
from ..server.flask_request import Action
from ..server.listing import open_operation
from ..server.methods import Next
from ..server.turn import Turn
from ..settings import BUDGETS
from ..transports.inprocess import LocalConnection, modern_request

T = TypeVar("T")

SKIP_HOOK_FIX = (
    "Skip its login check where request.blueprint == 'mcp': the endpoint does its"
    " own authentication."
)


class RequestFailed(click.ClickException):
    """The request returned an error."""

    def __init__(self, code: str, text: str, rpc_code: int | None = None) -> None:
        super().__init__(f"{code}: {text}")
        self.code = code
        self.rpc_code = rpc_code


class RequestIntercepted(click.ClickException):
    """One of the app's request hooks responded before the endpoint was reached."""

    def __init__(self, status: str, location: str | None) -> None:
        super().__init__(
            f"A request hook returned {status} before the endpoint was reached. If it"
            " should allow this caller, make it check 'current_principal()'."
        )
        self.status = status
        self.location = location


def send(
    connection: LocalConnection,
    method: str,
    params: dict[str, Any] | None = None,
    action: Action | None = None,
) -> dict[str, Any]:
    """Return the result, or raise ``RequestFailed`` or ``RequestIntercepted``."""
    answer = action or connection.state.runtime.server.answer
    reached = False

    def arrive(turn: Turn) -> Next:
        nonlocal reached
        reached = True
        return answer(turn)

    reply = connection.exchange(*request(method, params), arrive).finish()

    if reply.as_sent is not None and not reached:
        status, headers, _ = reply.as_sent
        raise RequestIntercepted(status, Headers(headers).get("Location"))

    body = msgspec.json.decode(reply.body)

    if "error" in body:
        raise RequestFailed(str(reply.code), body["error"]["message"], reply.rpc_code)

    result: dict[str, Any] = body["result"]

    if result.get("isError"):
        texts = (block["text"] for block in result["content"] if "text" in block)
        raise RequestFailed(reply.code or "tool_error", "\n".join(texts))

    return result


def run_in_context(connection: LocalConnection, function: Callable[[Context], T]) -> T:
    """Call ``function`` with the caller's context, inside a tools/list request."""
    results: list[T] = []

    def handler(arguments: object, ctx: Context) -> Result:
        results.append(function(ctx))
        return {}

    def action(turn: Turn) -> Next:
        operation = open_operation("tools/list", handler, lambda *measured: None)
        return turn.reply(connection.state.runtime.pipeline.run(operation, None, turn))

    send(connection, "tools/list", action=action)
    return results[0]


def request(method: str, params: dict[str, Any] | None = None) -> tuple[Message, bytes]:
    """Build a message in the newest revision, and its encoded form."""
    body = msgspec.json.encode(modern_request(1, method, params))

    try:
        message = read_message(body, BUDGETS["max_value_nodes"][1])
    except ToolError as error:
        raise RequestFailed(error.code, error.message) from None

    settle_revision(message, None)
    return message, body
