"""Convert a view's response to a tool result or a tool error."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from flask import Response

from ...errors import STATUS_CODES, ToolError, failure
from ...schema.json_values import to_json
from ...schema.output import Output
from ...settings import Settings
from ..operation import Result
from ..tool_results import render, structured
from .file_results import is_page, render_file
from .smorest import pagination_note

_CODES = STATUS_CODES | {410: "not_found", 412: "conflict"}
_MAX_MESSAGE_LENGTH = 1000

#: The keys that common JSON error formats use for the message.
_MESSAGE_KEYS = ("message", "msg", "error", "description", "detail", "errors")
_FAILURE_CATEGORIES = ("error", "danger", "warning")

#: A flashed message's category and text.
Flash = tuple[str, str]


class RouteResponse(Response):
    """The response of the view behind a route tool."""

    #: What this request flashed, as ``get_flashed_messages`` gives with categories.
    flashes: list[Flash]
    #: Whether the view committed a write through SQLAlchemy.
    stored: bool


@dataclass(frozen=True)
class _File:
    response: Response


@dataclass(frozen=True)
class _Data:
    """A view's JSON, which is structured content even if it is a string or null."""

    value: Any
    note: str | None


def failure_text(flashes: Iterable[Flash]) -> str:
    """Return the text of the flashed messages that report a failure."""
    return " ".join(
        text for kind, text in flashes if kind.lower() in _FAILURE_CATEGORIES
    )


def raise_for_status(
    response: Response, on_bare_400: Callable[[], object] = lambda: None
) -> None:
    if 400 <= response.status_code < 500:
        raise _client_error(response, on_bare_400)

    if response.status_code >= 500:
        raise RuntimeError(f"The view answered {response.status_code}.")


def read_response(
    response: RouteResponse,
    result: Callable[[Any], Any] | Literal["file"] | None,
    on_bare_400: Callable[[], object],
    method: str,
    has_form: bool,
) -> Any:
    """:param has_form: Whether the route posts a form as a browser does."""
    is_form = has_form and method != "GET"
    raise_for_status(response, on_bare_400)
    status = response.status_code
    flashed_failure = "" if response.stored else failure_text(response.flashes)

    if is_form and flashed_failure:
        raise ToolError(flashed_failure)

    if callable(result):
        return result(response)

    if status == 204:
        return None

    # A form's page holds its prefilled values, which must not reach the caller.
    if status < 300 and result == "file":
        if not (is_page(response) and (is_form or flashed_failure)):
            return _File(response)

    if status < 300 and response.is_json:
        return _Data(_parse(response), pagination_note(response))

    if is_form:
        return {
            "redirect": response.location if status >= 300 else None,
            "messages": [{"category": c, "text": t} for c, t in response.flashes],
            "stored": response.stored,
        }

    if flashed_failure:
        raise ToolError(flashed_failure)

    if result == "file":
        texts = [text for _, text in response.flashes]
        raise ToolError(" ".join(["The view redirected, and sent no file.", *texts]))

    kind = response.mimetype if status < 300 else "a redirect"
    fix = (
        "Pass 'mcp.expose'"
        if method == "GET"
        else "If it takes a form, pass 'mcp.expose' its fields as 'form='. If not, pass"
    )
    raise RuntimeError(
        f"The view answered {status} with {kind}, not JSON. {fix} a 'result' function"
        " that converts this response."
    )


def render_response(value: Any, settings: Settings, output: Output | None) -> Result:
    if isinstance(value, _File):
        return render_file(value.response)

    if not isinstance(value, _Data):
        return render(value, settings, output)

    plain = to_json(value.value, settings.max_value_nodes)

    # The view has already serialized it.
    if output is not None:
        output.check(plain)

    return structured(plain, settings, value.note)


def _parse(response: Response) -> Any:
    try:
        return json.loads(response.get_data())
    except RecursionError:
        raise ToolError(
            "The route's reply is nested deeper than MCP_MAX_OUTPUT_DEPTH.",
            "output_too_large",
        ) from None


def _client_error(response: Response, on_bare_400: Callable[[], object]) -> ToolError:
    code = _CODES.get(response.status_code, "tool_error")

    try:
        body = json.loads(response.get_data()) if response.is_json else None
    except (ValueError, RecursionError):
        body = None

    if isinstance(body, dict):
        # A ToolError raised in the view has this shape. No status maps to this code.
        if body.keys() == {"code", "message"} and body["code"] == "tool_error":
            code = "tool_error"

        parts = [body[key] for key in _MESSAGE_KEYS if body.get(key)] or [body]
    else:
        parts = [body]

    text = " ".join(
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
        for part in parts
        if part
    )

    if not text:
        if response.status_code == 400:
            on_bare_400()

        return failure(code)

    if len(text) > _MAX_MESSAGE_LENGTH:
        text = text[: _MAX_MESSAGE_LENGTH - 1] + "…"

    return ToolError(to_json(text), code)
