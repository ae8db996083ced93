"""Lets the app's ordinary views use the same collections and rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from flask import Response, jsonify, request

from ..concurrency import Signal
from ..context import CONTEXT_KEY, Context, Transport
from ..errors import DEFAULT_TEXTS, ConfigurationError, ToolError, new_correlation_id
from .state import Endpoint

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


def view_context(endpoint: Endpoint) -> Context:
    """Return the running call's context, or else one for the logged-in user."""
    ctx: Context | None = request.environ.get(CONTEXT_KEY)
    return ctx or Context(endpoint.callers.from_request(), _ViewPeer(), endpoint)


def error_response(error: ToolError) -> tuple[Response, int]:
    """The error handler for a ``ToolError`` that a view doesn't catch."""
    text = DEFAULT_TEXTS["internal"] if error.code == "internal" else error.message
    return jsonify(code=error.code, message=text), _STATUSES.get(error.code, 400)


class _ViewPeer:
    """Stands in for a call. It drops progress and logs, and can't ask questions."""

    transport: Transport = "http"
    request_id = None

    def __init__(self) -> None:
        self.correlation_id = new_correlation_id()
        self.client_capabilities: Mapping[str, Any] = {}
        self.signal = Signal()
        self.writes: list[tuple[str, Any]] = []

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        pass

    def log(self, level: str, data: Any) -> None:
        pass

    def ask(self, key: str, message: str, schema: Any, about: Any) -> NoReturn:
        self.request_input({})

    def request_input(self, requests: Mapping[str, Any]) -> NoReturn:
        raise ConfigurationError("Only an MCP call has a client that can be asked.")
