"""The app's ordinary views, as callers of the same collections and rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from flask import Response, jsonify, request

from ..cancellation import Signal
from ..context import CONTEXT_KEY, Context, Transport
from ..errors import DEFAULT_TEXTS, ConfigurationError, ToolError, new_correlation_id
from .state import State

_STATUSES = {
    "access_denied": 403,
    "not_found": 404,
    "conflict": 409,
    "input_too_large": 413,
    "busy": 429,
    "internal": 500,
    "output_too_large": 500,
    "cancelled": 503,
    "timeout": 504,
}


def view_context(state: State) -> Context:
    """The running call's context; or else one for whoever the app's login finds."""
    ctx: Context | None = request.environ.get(CONTEXT_KEY)
    return ctx or Context(state.runtime.callers.from_request(), _Browser(), state)


def error_response(error: ToolError) -> tuple[Response, int]:
    """What a ``ToolError`` becomes in a view that doesn't catch it."""
    text = DEFAULT_TEXTS["internal"] if error.code == "internal" else error.message
    return jsonify(code=error.code, message=text), _STATUSES.get(error.code, 400)


class _Browser:
    """A peer that speaks no MCP: it hears no reports, and can't be asked."""

    transport: Transport = "http"
    request_id = None

    def __init__(self) -> None:
        self.correlation_id = new_correlation_id()
        self.client_capabilities: Mapping[str, Any] = {}
        self.signal = Signal()

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        pass

    def log(self, level: str, data: Any) -> None:
        pass

    def ask(self, key: str, message: str, schema: Any) -> NoReturn:
        self.request_input({})

    def request_input(self, requests: Mapping[str, Any]) -> NoReturn:
        raise ConfigurationError("Only an MCP call has a client that can be asked.")
