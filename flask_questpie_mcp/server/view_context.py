"""Lets the app's ordinary views use the same collections and rules."""

from __future__ import annotations

from flask import Response, jsonify, request

from ..context import CONTEXT_KEY, Context
from ..errors import DEFAULT_TEXTS, ToolError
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
    return ctx or Context(endpoint, endpoint.callers.from_request())


def error_response(error: ToolError) -> tuple[Response, int]:
    """The error handler for a ``ToolError`` that a view doesn't catch."""
    text = DEFAULT_TEXTS["internal"] if error.code == "internal" else error.message
    return jsonify(code=error.code, message=text), _STATUSES.get(error.code, 400)
