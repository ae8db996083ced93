"""Finds the person at the browser, or sends them to the app's own login."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flask import redirect, request, url_for
from flask.typing import ResponseReturnValue

from ..auth import login
from ..auth.callers import Unauthenticated
from ..compat import session_login_id
from ..context import Principal
from ..errors import ConfigurationError
from ..server.state import Endpoint
from .pages import PageError

NO_LOGIN = "MCP_SIGN_IN can't tell who is logged in."
NO_LOGIN_FIX = "Set up Flask-Login, or register an '@mcp.principal_loader'."


@dataclass(frozen=True)
class Person:
    principal: Principal
    #: What to call them on a page, if their user has a name.
    name: str | None
    #: Whether they logged in recently enough to grant access.
    fresh: bool


def has_login(endpoint: Endpoint) -> bool:
    return bool(endpoint.declared.loaders.principal or login.manager_of(endpoint.app))


def has_login_page(endpoint: Endpoint) -> bool:
    manager = login.manager_of(endpoint.app)
    return bool(
        endpoint.settings.login_view
        or (manager and (manager.login_view or manager.unauthorized_callback))
    )


def current_person(endpoint: Endpoint) -> Person | None:
    """Return who is logged in. A token or an API key must not be able to grant more."""
    if not has_login(endpoint):
        raise ConfigurationError(f"{NO_LOGIN} {NO_LOGIN_FIX}")

    manager = login.manager_of(endpoint.app)
    user = login.logged_in_user() if manager else None

    # Then it was Flask-Login's 'request_loader' that found the user.
    if user is not None and not _is_in_session(manager, user):
        return None

    # A 'principal_loader' may read the header, and doesn't say whether it did.
    scheme = request.headers.get("Authorization", "").lstrip()[:6].lower()

    if endpoint.declared.loaders.principal is not None and scheme == "bearer":
        return None

    try:
        identity = endpoint.callers.from_request()
    except Unauthenticated:
        raise PageError(
            403, "Your account is not active", "It can't be used to connect a client."
        ) from None

    if identity.principal is None or identity.principal.client_id is not None:
        return None

    fresh = user is None or _is_fresh(manager)
    return Person(identity.principal, _name_of(identity.user), fresh)


def send_to_login(endpoint: Endpoint, person: Person | None) -> ResponseReturnValue:
    """Redirect to the app's login, which comes back to the current request's path."""
    manager = login.manager_of(endpoint.app)
    response: ResponseReturnValue

    if person is not None:
        response = manager.needs_refresh()
    elif view := endpoint.settings.login_view:
        next_path = endpoint.settings.path_prefix + request.path
        response = redirect(url_for(view, next=next_path), 303)
    elif has_login_page(endpoint):
        response = manager.unauthorized()
    else:
        raise PageError(
            403,
            "Log in first",
            f"Log in to {endpoint.settings.name} in another tab, then reload this"
            " page.",
        )

    return response


def logged_out(page_url: str) -> PageError:
    """Return the error for a form whose sender must log in again."""
    message = "Your login has expired, so nothing changed."
    return PageError(403, "Log in again", message, link=("Log in", page_url))


def _is_in_session(manager: Any, user: Any) -> bool:
    id = getattr(user, getattr(manager, "id_attribute", "get_id"))()
    return (stored := session_login_id()) is not None and str(stored) == str(id)


def _is_fresh(manager: Any) -> bool:
    from flask_login import login_fresh

    can_refresh = manager.refresh_view or manager.needs_refresh_callback
    return not can_refresh or bool(login_fresh())


def _name_of(user: object) -> str | None:
    names = (getattr(user, key, None) for key in ("username", "email", "name"))
    return next((name for name in names if isinstance(name, str) and name), None)
