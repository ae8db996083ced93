"""What the pages share: rendering, error pages, CSRF tokens and security headers."""

from __future__ import annotations

import secrets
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
    session,
)
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import RequestEntityTooLarge

from ..config_readers import origin_of
from ..context import Principal
from ..errors import ToolError
from ..server.state import State, state_of
from .urls import public_path

BLUEPRINT = "mcp_pages"

_CSRF_SESSION_KEY = "_mcp_csrf"
_CSRF_SECONDS = 3600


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
        state = state_of(current_app)

        try:
            return view(state, **values)
        except PageError as error:
            failure = error
        except RequestEntityTooLarge:
            failure = PageError(413, "That was too much to send", "Nothing changed.")
        except ToolError as error:
            if error.code != "busy":
                raise

            failure = PageError(503, "The server is busy", "Try again in a moment.")

        return render(state, "error", failure.status, **failure.shown)

    return wrapper


def render(state: State, template: str, status: int = 200, **context: Any) -> Response:
    settings = state.settings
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


def new_form_token(state: State, principal: Principal, subject: object) -> str:
    """Return a CSRF token for this user, this browser and what the form is about."""
    nonce = session.setdefault(_CSRF_SESSION_KEY, secrets.token_urlsafe(16))
    return state.runtime.signer.sign(True, "form", [principal.id, nonce, subject])


def check_form_token(
    state: State, principal: Principal, subject: object, page_url: str
) -> None:
    bound_to = [principal.id, session.get(_CSRF_SESSION_KEY), subject]
    token = request.form.get("csrf_token")
    # The origin is "null" under a proxy's 'Referrer-Policy: no-referrer'.
    origins = (None, "null", origin_of(state.settings.public_url or ""))

    if not (
        request.origin in origins
        and request.headers.get("Sec-Fetch-Site") in (None, "same-origin")
        and state.runtime.signer.read(token, "form", bound_to, _CSRF_SECONDS)
    ):
        raise PageError(
            403,
            "That form can't be accepted",
            "It has expired, or it didn't come from this site. Nothing changed.",
            link=("Start again", page_url),
        )
