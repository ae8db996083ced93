"""Detect a response that asks the user to log in."""

from __future__ import annotations

from collections.abc import Callable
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
    app: Flask, request: Request, location: str, after_form: bool
) -> bool:
    """Whether a redirect from ``request`` leads to a login view."""
    target = urlsplit(urljoin(request.url, location))
    path = unquote(target.path).removeprefix(request.root_path)
    manager = manager_of(app)
    named = {
        getattr(manager, "login_view", None),
        getattr(manager, "refresh_view", None),
        *getattr(manager, "blueprint_login_views", {}).values(),
    }
    names = [path, f"{target.scheme}://{target.netloc}{target.path}"]

    if target.netloc == request.host and (adapter := app.create_url_adapter(request)):
        try:
            names.append(adapter.match(path, "GET")[0])
        except HTTPException:
            pass

    endings = {path.rstrip("/").rpartition("/")[2], names[-1].rpartition(".")[2]}
    usual = _NAMES_AFTER_FORM if after_form else _USUAL_NAMES
    return not (named.isdisjoint(names) and usual.isdisjoint(endings))
