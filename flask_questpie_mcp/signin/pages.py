"""What the pages share: rendering, error pages and security headers."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from flask import (
    Flask,
    Response,
    current_app,
    make_response,
    render_template,
    request,
    send_file,
)
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import RequestEntityTooLarge

from ..errors import ToolError
from ..server.state import Endpoint, endpoint_of
from .urls import public_path

BLUEPRINT = "mcp_pages"


class PageError(Exception):
    """Ends a request with the error page.

    :param detail: The technical cause, for the client's developer.
    :param link: The label and URL of the way forward.
    """

    def __init__(
        self,
        status: int,
        title: str,
        message: str,
        *,
        detail: str | None = None,
        link: tuple[str, str] | None = None,
    ) -> None:
        self.status = status
        self.shown = {
            "title": title,
            "message": message,
            "detail": detail,
            "link": link,
        }


def page(
    view: Callable[..., ResponseReturnValue],
) -> Callable[..., ResponseReturnValue]:
    """Pass the state to a view, and render its ``PageError``."""

    @wraps(view)
    def wrapper(**values: Any) -> ResponseReturnValue:
        endpoint = endpoint_of(current_app)

        try:
            return view(endpoint, **values)
        except PageError as error:
            failure = error
        except RequestEntityTooLarge:
            failure = PageError(413, "That was too much to send", "Nothing changed.")
        except ToolError as error:
            if error.code != "busy":
                raise

            failure = PageError(503, "The server is busy", "Try again in a moment.")

        return render(endpoint, "error", failure.status, **failure.shown)

    return wrapper


def render(
    endpoint: Endpoint, template: str, status: int = 200, **context: Any
) -> Response:
    settings = endpoint.settings
    html = render_template(
        f"mcp/{template}.html",
        app_name=settings.name,
        app_host=urlsplit(settings.public_url or "").netloc,
        stylesheet_url=public_path(settings, "stylesheet"),
        connections_url=public_path(settings, "connections"),
        **context,
    )
    return make_response(html, status)


def stylesheet() -> Response:
    return send_file(Path(__file__).with_name("sign-in.css"), "text/css")


def protect_response(app: Flask, response: Response, **extra: Any) -> None:
    """Keep a page from frames, caches and other origins. The app's CSP applies too."""
    if request.blueprint == BLUEPRINT:
        response.headers.add("Content-Security-Policy", "frame-ancestors 'none'")
        response.headers["X-Frame-Options"] = "DENY"
        response.headers["Cache-Control"] = "no-store"
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers.remove("Access-Control-Allow-Origin")
