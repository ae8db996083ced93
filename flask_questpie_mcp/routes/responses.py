"""Convert a view's response to a tool's result or error.

Start at :func:`read_response`. JSON becomes structured content, and a file becomes
text, an image or an embedded resource. A form's post gives its redirect and flashed
messages, and not its page, which holds prefilled values. When a view rejects a call
without saying why, the likely cause is logged.
"""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from email.message import EmailMessage
from typing import Any, Literal
from urllib.parse import quote

from flask import Response, current_app
from werkzeug.http import parse_options_header

from ..auth.callers import manager_of
from ..config import Settings
from ..context import Context
from ..errors import STATUS_CODES, ToolError, failure, logger
from ..handlers.tools import render, structured
from ..operation import Result, text_block
from ..schema import Output
from ..schema.values import to_json
from .frameworks import pagination_note

_CODES = STATUS_CODES | {410: "not_found", 412: "conflict"}
_MAX_MESSAGE_LENGTH = 1000

#: The keys that common JSON error formats use for the message.
_MESSAGE_KEYS = ("message", "msg", "error", "description", "detail", "errors")
_FAILURE_CATEGORIES = ("error", "danger", "warning")
#: A refusal that is flashed with no category can't be told from a confirmation.
_NOT_STORED = (
    "No write to the database was seen. The view may have refused, or had nothing to"
    " change. Don't report a change unless its messages or a fresh read confirm it."
)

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


@dataclass(frozen=True)
class _Posted:
    """The result of a form."""

    value: dict[str, Any]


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
        messages = [{"category": c, "text": t} for c, t in response.flashes]
        to = response.location if status >= 300 else None
        return _Posted(
            {"redirect": to, "messages": messages, "stored": response.stored}
        )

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

    if isinstance(value, _Posted):
        result = render(value.value, settings, output)
        notes = [] if value.value["stored"] else [text_block(_NOT_STORED)]
        return result | {"content": [*result["content"], *notes]}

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


#: The types that models can look at. A host may fail a whole turn on any other.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_SUBTYPES = (
    "json",
    "xml",
    "yaml",
    "x-yaml",
    "toml",
    "x-ndjson",
    "javascript",
    "sql",
)


def is_page(response: Response) -> bool:
    """Return whether this is HTML for the browser to show, and not a download."""
    headers = response.headers
    return response.mimetype == "text/html" and "Content-Disposition" not in headers


def _charset(response: Response) -> str:
    """Return the first charset. ``send_file`` adds UTF-8 after the app's own."""
    header = EmailMessage()
    header["Content-Type"] = response.content_type
    return header.get_content_charset("utf-8")


def render_file(response: Response) -> Result:
    if "X-Sendfile" in response.headers or "X-Accel-Redirect" in response.headers:
        raise RuntimeError(
            "The view leaves the file for the web server to send, so result='file' has"
            " nothing to read."
        )

    content, kind = response.get_data(), response.mimetype or "application/octet-stream"

    if response.content_encoding:  # As 'send_file' gives a name that ends in .csv.gz.
        kind = f"application/{response.content_encoding}"

    if kind.startswith("text/") or kind.split("/")[-1].split("+")[-1] in _TEXT_SUBTYPES:
        with suppress(UnicodeError, LookupError):
            text = content.decode(_charset(response))
            return {"content": [text_block(text.removeprefix("\ufeff"))]}

    encoded = b64encode(content).decode()

    if kind in _IMAGES:
        return {"content": [{"type": "image", "data": encoded, "mimeType": kind}]}

    options = parse_options_header(response.headers.get("Content-Disposition"))[1]
    uri = f"attachment:///{quote(options.get('filename', 'file'), safe='')}"
    resource = {"uri": uri, "mimeType": kind, "blob": encoded}
    return {"content": [{"type": "resource", "resource": resource}]}


def warn_of_login(name: str, ctx: Context) -> None:
    fix = (
        "Have '@mcp.before_route' log the caller in as the app does, such as by setting"
        " session['user_id'] or a header."
    )

    if ctx.principal is None:
        fix = "The caller is anonymous. Give the route access=authenticated."
    elif manager_of(current_app) is not None:
        fix += " Flask-Login doesn't need that, but a token's login is never fresh."

    _warn(name, "asked for a login", ctx, fix)


def warn_of_identity(name: str, ctx: Context) -> None:
    fix = (
        "If it needs a permission, give Flask-Principal an 'identity_loader' that"
        " returns the caller's Identity, from 'current_user' or 'current_principal()'."
    )
    _warn(name, "ran with an anonymous Flask-Principal identity", ctx, fix)


def warn_of_bare_400(name: str, ctx: Context, sent: str | None) -> None:
    """:param sent: The option that declares the request's content, if any does."""
    fix = {
        "body": "It got JSON. If it reads 'request.form', give 'form=', not 'body='.",
        "form": "It got a form. Check that 'form=' requires each field it reads.",
        None: "It got no body. Declare what it reads: 'form=', 'body=' or 'query='.",
    }[sent]
    _warn(name, "answered 400 with no JSON message", ctx, fix)


def warn_of_missing_form(name: str, ctx: Context) -> None:
    fix = (
        "Check that 'form=' and 'form_prefix=' are the view's. If another page has the"
        " form, give its endpoint as 'form_page='. If no page has, give prefill=False."
    )
    _warn(name, "answered GET without its form", ctx, fix)


def _warn(name: str, event: str, ctx: Context, fix: str) -> None:
    logger.warning(
        "The view of %r %s (correlation id %s). %s",
        name,
        event,
        ctx.correlation_id,
        fix,
    )
