"""Detect a response that asks the user to log in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import unquote, urljoin, urlsplit

from flask import Flask, Request
from werkzeug.exceptions import HTTPException

from ...auth.login import manager_of

#: Common endings of a login view's endpoint or path, for apps without Flask-Login.
_USUAL_NAMES = frozenset({"login", "log_in", "log-in", "signin", "sign_in", "sign-in"})
#: After a form, a redirect that is not recognised would be reported as a success.
_NAMES_AFTER_FORM = _USUAL_NAMES | {"authenticate"}


def on_unauthorized(app: Flask, receiver: Callable[..., object]) -> None:
    """Call ``receiver`` whenever Flask-Login rejects a request."""
    if manager_of(app) is not None:
        from flask_login import user_needs_refresh, user_unauthorized

        user_unauthorized.connect(receiver, app)
        user_needs_refresh.connect(receiver, app)


def is_login_redirect(
    app: Flask, request: Request, location: str, after_form: bool, stored: bool
) -> bool:
    """Whether a redirect from ``request`` leads to a login view.

    A view is known by the names that its developer gave it. The rest of a URL may be a
    user's data, as in ``/wiki/login``.

    :param stored: Whether the request is known to have stored something.
    """
    target = urlsplit(urljoin(request.url, location))
    path = unquote(target.path).removeprefix(request.root_path)
    manager = manager_of(app)
    named = {
        getattr(manager, "login_view", None),
        getattr(manager, "refresh_view", None),
        *getattr(manager, "blueprint_login_views", {}).values(),
    }
    usual = _NAMES_AFTER_FORM if after_form else _USUAL_NAMES

    if path in named or f"{target.scheme}://{target.netloc}{target.path}" in named:
        return True

    if target.netloc == request.host and (adapter := app.create_url_adapter(request)):
        with suppress(HTTPException):
            rule = adapter.match(path, "GET", return_rule=True)[0]
            endings = {_last_segment(rule.rule), rule.endpoint.rpartition(".")[2]}

            if rule.endpoint in named or not usual.isdisjoint(endings):
                return True

            if not rule.rule.startswith("/<"):
                return False

    # Another site or a catch-all view may have the login, but a request that did its
    # work didn't ask for one.
    return not stored and _last_segment(path) in usual


def _last_segment(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
