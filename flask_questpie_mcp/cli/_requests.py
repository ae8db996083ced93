"""In-process MCP requests from a command to the app."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec
from werkzeug.datastructures import Headers

from ..context import Context
from ..errors import logger
from ..protocol.messages import Message, modern_request, parse_message
from ..server.call import Call, Client, Handler, Outcome
from ..server.methods import dispatch
from ..server.pipeline import run_function
from ..server.state import Endpoint
from ..server.supervisor import drain, supervise
from ..settings import BUDGETS
from ..transports.inprocess import base_url

T = TypeVar("T")

SKIP_HOOK_FIX = (
    "Skip its login check where request.blueprint == 'mcp': the endpoint does its"
    " own authentication."
)


class RequestFailed(click.ClickException):
    """The request returned an error."""

    def __init__(
        self, code: str, text: str, rpc_error: dict[str, Any] | None = None
    ) -> None:
        super().__init__(f"{code}: {text}")
        self.code = code
        #: The JSON-RPC error object, unless it was a tool's result.
        self.rpc_error = rpc_error or {}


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
    client: Client,
    method: str,
    params: dict[str, Any] | None = None,
    handler: Handler = dispatch,
) -> dict[str, Any]:
    """Return the result, or raise ``RequestFailed`` or ``RequestIntercepted``."""
    reached = False

    def handle(call: Call) -> Outcome:
        nonlocal reached
        reached = True
        return handler(call)

    reply = drain(supervise(Call(client, request(method, params), handle)))

    if reply.http_response is not None and not reached:
        status, headers, _ = reply.http_response
        raise RequestIntercepted(status, Headers(headers).get("Location"))

    body = msgspec.json.decode(reply.body)

    if "error" in body:
        raise RequestFailed(str(reply.code), body["error"]["message"], body["error"])

    result: dict[str, Any] = body["result"]

    if result.get("isError"):
        texts = (block["text"] for block in result["content"] if "text" in block)
        raise RequestFailed(reply.code or "tool_error", "\n".join(texts))

    return result


def run_in_context(client: Client, function: Callable[[Context], T]) -> T:
    """Call ``function`` with the caller's context, inside a tools/list request."""
    results: list[T] = []

    def handler(call: Call) -> Outcome:
        results.append(run_function(call, function))
        return call.reply({})

    send(client, "tools/list", handler=handler)
    return results[0]


def request(method: str, params: dict[str, Any] | None = None) -> Message:
    """Build a message in the newest revision."""
    body = msgspec.json.encode(modern_request(1, method, params))
    message = parse_message(body, BUDGETS["max_value_nodes"][1])

    if message.error is not None:
        raise RequestFailed(message.error.code, message.error.message)

    return message


def http_request(endpoint: Endpoint, method: str, path: str) -> tuple[int, Any]:
    """Make an ordinary request of the app. Return its status and its JSON, if any."""
    client = endpoint.app.test_client()

    try:
        response = client.open(path, base_url(endpoint), method=method, buffered=True)
    except Exception:  # An app in debug mode propagates exceptions.
        logger.exception("The request for %s failed.", path)
        return 500, None

    return response.status_code, response.get_json(silent=True)
