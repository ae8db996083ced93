"""What sign-in's views share: URLs, the logged-in person, CSRF tokens and rendering.

Every URL comes from ``MCP_PUBLIC_URL``, never from a request's headers. The person at
the browser is found by the app's own login, and never by a token or an API key, which
must not be able to grant more. The forms' CSRF tokens work with or without Flask-WTF.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any
from urllib.parse import quote, urlsplit

from flask import (
    Flask,
    Response,
    current_app,
    redirect,
    request,
    session,
    url_for,
)
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import RequestEntityTooLarge

from .. import pages
from ..auth import callers
from ..auth.callers import Unauthenticated
from ..auth.tenants import here
from ..compat import login_package, session_login_id
from ..config import Settings, origin_of
from ..context import Principal
from ..errors import ConfigurationError, ToolError, logger
from ..server.endpoint import Endpoint, endpoint_of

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
    return pages.render(
        endpoint,
        template,
        status,
        app_host=urlsplit(here(settings).public_url or "").netloc,
        stylesheet_url=public_path(settings, "stylesheet"),
        connections_url=public_path(settings, "connections"),
        **context,
    )


def protect_response(app: Flask, response: Response, **extra: Any) -> None:
    if request.blueprint == BLUEPRINT:
        pages.protect(response)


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
    return bool(endpoint.declared.loaders.principal or callers.manager_of(endpoint.app))


def has_login_page(endpoint: Endpoint) -> bool:
    manager = callers.manager_of(endpoint.app)
    return bool(
        endpoint.settings.login_view
        or (manager and (manager.login_view or manager.unauthorized_callback))
    )


def current_person(endpoint: Endpoint) -> Person | None:
    """Return who is logged in. A token or an API key must not be able to grant more."""
    if not has_login(endpoint):
        raise ConfigurationError(f"{NO_LOGIN} {NO_LOGIN_FIX}")

    manager = callers.manager_of(endpoint.app)
    user = callers.logged_in_user() if manager else None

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
    manager = callers.manager_of(endpoint.app)
    response: ResponseReturnValue

    if person is not None:
        response = manager.needs_refresh()
    elif view := endpoint.settings.login_view:
        next_path = endpoint.settings.path_prefix + quote(request.path)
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
    can_refresh = manager.refresh_view or manager.needs_refresh_callback
    return not can_refresh or bool(login_package(manager).login_fresh())


def _name_of(user: object) -> str | None:
    names = (getattr(user, key, None) for key in ("username", "email", "name"))
    return next((name for name in names if isinstance(name, str) and name), None)


SESSION_KEY = "_mcp_csrf"
_SECONDS = 3600


def new_form_token(endpoint: Endpoint, principal: Principal, subject: object) -> str:
    """Return a CSRF token for this user, this browser and what the form is about."""
    nonce = session.setdefault(SESSION_KEY, secrets.token_urlsafe(16))
    return endpoint.signer.sign(True, "form", [principal.id, nonce, subject])


def check_form_token(
    endpoint: Endpoint, principal: Principal, subject: object, page_url: str
) -> None:
    bound_to = [principal.id, session.get(SESSION_KEY), subject]
    token = request.form.get("csrf_token")
    # The origin is "null" under a proxy's 'Referrer-Policy: no-referrer'.
    origins = (None, "null", origin_of(here(endpoint.settings).public_url or ""))

    if not (
        request.origin in origins
        and request.headers.get("Sec-Fetch-Site") in (None, "same-origin")
        and endpoint.signer.read(token, "form", bound_to, _SECONDS)
    ):
        raise PageError(
            403,
            "That form can't be accepted",
            "It has expired, or it didn't come from this site. Nothing changed.",
            link=("Start again", page_url),
        )


_PATHS = {
    "authorize": "/oauth/authorize",
    "resume": "/oauth/resume",
    "token": "/oauth/token",
    "register": "/oauth/register",
    "revoke": "/oauth/revoke",
    "keys": "/oauth/keys",
    "connections": "/connections",
    "stylesheet": "/sign-in.css",
}
_OAUTH_METADATA = "/.well-known/oauth-authorization-server"
OPENID_METADATA = "/.well-known/openid-configuration"


def rule_path(settings: Settings, name: str) -> str:
    """Return a path as the app routes it."""
    return settings.url_path.rstrip("/") + _PATHS[name]


def public_path(settings: Settings, name: str) -> str:
    """Return a path as a browser sees it, with the prefix that the app is under."""
    return settings.path_prefix + rule_path(here(settings), name)


def public_url(settings: Settings, name: str) -> str:
    settings = here(settings)
    return settings.root_url + rule_path(settings, name)


def metadata_paths(settings: Settings) -> list[str]:
    """Return the paths of the authorization server's metadata (RFC 8414)."""
    prefix, own = settings.path_prefix, settings.tenant_path

    if not prefix:
        return [_OAUTH_METADATA + own]

    # Of the URLs that clients try, only OpenID's lies under the prefix.
    return [
        _OAUTH_METADATA + own,
        _OAUTH_METADATA + prefix + own,
        own + OPENID_METADATA,
    ]


def resource_of(settings: Settings) -> str:
    """Return the resource that this app's tokens are bound to, in every tenant."""
    return canonical_resource(settings.public_url or "")


def canonical_resource(url: str) -> str:
    """Return a URL without its query or final slash, or ``""`` if it is invalid."""
    try:
        return "" if "#" in url else origin_of(url) + urlsplit(url).path.rstrip("/")
    except ValueError:
        return ""


def check_public_host(settings: Settings) -> bool:
    """Return whether the request is for the public host, and log it if not.

    The port is ignored, since proxies change it.
    """
    try:
        hostname = urlsplit(f"//{request.host}").hostname
    except ValueError:
        hostname = None

    own = here(settings)

    if hostname == urlsplit(own.public_url or "").hostname and not own.has_tenant:
        return True

    logger.warning(
        "Refused a sign-in request or token for the host %r, which is not the host of"
        " MCP_PUBLIC_URL. A proxy must forward the Host header.",
        request.host,
    )
    return False
