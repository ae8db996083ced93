"""What sign-in's views share: URLs, the logged-in person, CSRF tokens and rendering.

Every URL comes from ``MCP_PUBLIC_URL``, never from a request's headers. The person at
the browser is found by the app's own login, and never by a token or an API key, which
must not be able to grant more. The forms' CSRF tokens work with or without Flask-WTF.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from flask import (
    Flask,
    Response,
    after_this_request,
    current_app,
    make_response,
    redirect,
    render_template,
    request,
    session,
    url_for,
)
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import RequestEntityTooLarge

from ..auth import callers
from ..auth.callers import Unauthenticated
from ..auth.tenants import here
from ..compat import login_package, session_login_id
from ..config import Settings, origin_of
from ..context import CONTEXT_KEY, Context, Identity, Principal, with_tenant
from ..db.tables import as_tool_errors, digest
from ..errors import ConfigurationError, ToolError, logger
from ..pages import _
from ..server.endpoint import Endpoint, endpoint_of

BLUEPRINT = "mcp_pages"

#: The environ key of the logged-in person's name, once a view has looked for them.
_NAME_KEY = "questpie_mcp.person"
#: Holds the page that sent its visitor to the login, then each that was left for it.
_WAITING_COOKIE, _WAITING_SECONDS, _MAX_RETURNS = "mcp_waiting", 900, 3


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
    """Pass the app's ``Endpoint`` to a view, and render its ``PageError``."""

    @wraps(view)
    def wrapper(**values: Any) -> ResponseReturnValue:
        endpoint = endpoint_of(current_app)

        try:
            with if_busy(_("Nothing changed. Try again in a moment."), current_url()):
                if request.method == "POST" and "switch_account" in request.form:
                    return _switch_account(endpoint)

                return view(endpoint, **values)
        except PageError as error:
            failure = error
        except RequestEntityTooLarge:
            failure = start_again(413, _("That was too much to send"), current_url())
        return render(endpoint, "error", failure.status, **failure.shown)

    return wrapper


@contextmanager
def if_busy(message: str, retry_url: str) -> Iterator[None]:
    """Show this message if the database is busy in the block."""
    try:
        with as_tool_errors("busy"):
            yield
    except ToolError as error:
        if error.code != "busy":
            raise

        link = (_("Try again"), retry_url)
        raise PageError(503, _("The server is busy"), message, link=link) from error


def current_url() -> str:
    """Return the request's path and query, as a browser sees them."""
    query = urlencode(list(request.args.items(multi=True)))
    return _current_path() + (query and f"?{query}")


def _current_path() -> str:
    return endpoint_of(current_app).settings.path_prefix + quote(request.path)


def render(
    endpoint: Endpoint, template: str, status: int = 200, **context: Any
) -> Response:
    settings = endpoint.settings
    shared = {
        "app_name": settings.name,
        "app_host": urlsplit(here(settings).public_url or "").netloc,
        "stylesheet_url": public_path(settings, "stylesheet"),
        "connections_url": public_path(settings, "connections"),
    }

    if _NAME_KEY in request.environ:
        shared["user_name"] = request.environ[_NAME_KEY]
        shared["switch_token"] = new_form_token(endpoint, None, "switch")

    html = render_template(f"mcp/{template}.html", **shared | context)
    return make_response(html, status)


def protect_response(app: Flask, response: Response, **extra: Any) -> None:
    """Keep a page from frames, caches and other origins. The app's CSP applies too."""
    if request.blueprint == BLUEPRINT:
        response.headers.add("Content-Security-Policy", "frame-ancestors 'none'")
        response.headers["X-Frame-Options"] = "DENY"
        response.headers["Cache-Control"] = "no-store"
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers.remove("Access-Control-Allow-Origin")


NO_LOGIN = "MCP_SIGN_IN can't tell who is logged in."
NO_LOGIN_FIX = "Set up Flask-Login, or register an '@mcp.principal_loader'."


@dataclass(frozen=True)
class Person:
    identity: Identity
    principal: Principal
    #: What to call them on a page, if their user has a name.
    name: str | None
    #: Whether they logged in recently enough to grant access.
    fresh: bool
    #: The tenants that they may act in at this URL, with their names. In an app with no
    #: tenant loader, that is the one that their principal names, which may be ``None``.
    tenants: Mapping[str | None, str | None]

    def sees(self, tenant: str | None) -> bool:
        """Whether a page may show what they have in this tenant."""
        return tenant is None or tenant in self.tenants or None in self.tenants

    def choose_tenant(self) -> Principal | None:
        """Return their principal in their only tenant, or the one that a form names."""
        sent = request.form.getlist("tenant") if request.method == "POST" else []
        own = list(self.tenants)

        match sent or own:
            case [tenant] if tenant in self.tenants:
                return with_tenant(self.principal, tenant)

        return None


@contextmanager
def acting_as(endpoint: Endpoint, identity: Identity) -> Iterator[Context]:
    """Let rules and queries on a page see what they would in this identity's call.

    The app's filters take the tenant from ``current_principal()``. But the page's
    transaction began, and its objects were loaded, in another tenant or in none. A
    savepoint runs ``after_begin`` listeners again, and undoing it undoes their
    ``SET LOCAL``. A rollback would lose what the app's hooks have set up.
    """
    ctx = Context(endpoint, identity)

    with ExitStack() as stack:
        if ctx.tenant is not None and endpoint.tables.join_session() is not None:
            db_session = endpoint.database.session()
            db_session.flush()
            db_session.expire_all()
            stack.callback(db_session.expire_all)

            if db_session.dispatch.after_begin:
                savepoint = db_session.begin_nested()

                @stack.callback
                def undo() -> None:
                    # A rule that failed may have ended the whole transaction.
                    if db_session.get_nested_transaction() is savepoint:
                        savepoint.rollback()

        request.environ[CONTEXT_KEY] = ctx
        stack.callback(request.environ.pop, CONTEXT_KEY)
        yield ctx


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
        identity = endpoint.callers.from_login()
    except Unauthenticated:
        request.environ[_NAME_KEY] = name_of(user)
        raise PageError(
            403,
            _("Your account is not active"),
            _("It can't be used to connect a client."),
        ) from None

    if (principal := identity.principal) is None or principal.client_id is not None:
        return None

    name = request.environ[_NAME_KEY] = name_of(identity.user)
    tenants: Any = endpoint.callers.tenants_of(identity)

    if tenants is None:
        tenants = {principal.tenant: principal.tenant}
    elif not tenants:
        raise PageError(
            403,
            _("You have no access here"),
            _("This account is not in the organisation, or that doesn't exist."),
        )

    return Person(
        identity, principal, name, user is None or _is_fresh(manager), tenants
    )


def is_logged_in(endpoint: Endpoint) -> bool:
    """Whether the person has no more to do at the app's login."""
    try:
        person = current_person(endpoint)
    except PageError:
        return True

    return person is not None and person.fresh


def send_to_login(endpoint: Endpoint, person: Person | None) -> ResponseReturnValue:
    """Redirect to the app's login, which comes back to the current request's path."""
    manager = callers.manager_of(endpoint.app)
    response: ResponseReturnValue
    after_this_request(partial(_set_waiting, endpoint, [_current_path()]))

    if person is not None:
        response = manager.needs_refresh()
    elif view := endpoint.settings.login_view:
        response = redirect(url_for(view, next=_current_path()), 303)
    elif has_login_page(endpoint):
        response = manager.unauthorized()
    else:
        raise PageError(
            403,
            _("Log in first"),
            _(
                "Log in to %(app)s in another tab, then go on.",
                app=endpoint.settings.name,
            ),
            link=(_("Continue"), current_url()),
        )

    return response


def return_after_login(response: Response) -> Response:
    """Bring a visitor back from a login that ignores ``next``.

    The first of the app's pages that they get once logged in is replaced by a redirect.
    The app may send them back to it, as for a second factor, so none is replaced twice.
    """
    if _WAITING_COOKIE not in request.cookies:
        return response

    endpoint = endpoint_of(current_app)

    if request.blueprint == BLUEPRINT:
        if _NAME_KEY in request.environ and response.status_code == 200:
            response.delete_cookie(_WAITING_COOKIE)

        return response

    signed, left = request.cookies[_WAITING_COOKIE], digest(request.path)[:8]
    waiting = endpoint.signer.read(signed, "waiting", None, _WAITING_SECONDS)

    if (
        waiting
        and left not in waiting
        and len(waiting) <= _MAX_RETURNS
        and (request.method, response.status_code) == ("GET", 200)
        and response.mimetype == "text/html"
        and not response.is_streamed
        and request.headers.get("Sec-Fetch-Dest", "document") == "document"
        and is_logged_in(endpoint)
    ):
        # Changed in place, to keep the cookies that the app has set.
        response.status_code, response.location, response.data = 303, waiting[0], b""
        response.headers["Cache-Control"] = "no-store"
        _set_waiting(endpoint, [*waiting, left], response)

    return response


def _set_waiting(endpoint: Endpoint, paths: list[str], response: Response) -> Response:
    signed = endpoint.signer.sign(paths, "waiting", None)
    set_cookie(endpoint, response, _WAITING_COOKIE, signed, _WAITING_SECONDS)
    return response


def set_cookie(
    endpoint: Endpoint,
    response: Response,
    name: str,
    value: str,
    seconds: int,
    path: str = "/",
) -> None:
    """Keep a value outside the session, which a login may clear."""
    secure = str(endpoint.settings.issuer).startswith("https:")
    response.set_cookie(
        name, value, seconds, path=path, secure=secure, httponly=True, samesite="Lax"
    )


def _switch_account(endpoint: Endpoint) -> ResponseReturnValue:
    """Log out, and open the page again, which then asks for a login."""
    check_form_token(endpoint, None, "switch", current_url())

    if (manager := callers.manager_of(endpoint.app)) and session_login_id() is not None:
        login_package(manager).logout_user()

    # That key tells Flask-Login to delete its "remember me" cookie.
    for key in session.keys() - {"_remember"}:
        del session[key]

    return redirect(current_url(), 303)


def start_again(status: int, title: str, page_url: str) -> PageError:
    """Return the error for a form that can't be taken as it was sent."""
    link = (_("Start again"), page_url)
    return PageError(status, title, _("Nothing changed."), link=link)


def logged_out(page_url: str) -> PageError:
    """Return the error for a form whose sender must log in again."""
    message = _("Your login has expired, so nothing changed.")
    return PageError(403, _("Log in again"), message, link=(_("Log in"), page_url))


def _is_in_session(manager: Any, user: Any) -> bool:
    id = getattr(user, getattr(manager, "id_attribute", "get_id"))()
    return (stored := session_login_id()) is not None and str(stored) == str(id)


def _is_fresh(manager: Any) -> bool:
    can_refresh = manager.refresh_view or manager.needs_refresh_callback
    return not can_refresh or bool(login_package(manager).login_fresh())


def name_of(user: object) -> str | None:
    names = (getattr(user, key, None) for key in ("username", "email", "name"))
    return next((name for name in names if isinstance(name, str) and name), None)


SESSION_KEY = "_mcp_csrf"
#: The session key of what the next page says about a form that was sent.
NOTICE_KEY = "_mcp_notice"
_SECONDS = 3600


def new_form_token(
    endpoint: Endpoint, principal: Principal | None, subject: object
) -> str:
    """Return a unique CSRF token for this user, this browser and the form's subject."""
    nonce = session.setdefault(SESSION_KEY, secrets.token_urlsafe(16))
    bound_to = [principal and principal.id, nonce, subject]
    return endpoint.signer.sign(secrets.token_urlsafe(16), "form", bound_to)


def check_form_token(
    endpoint: Endpoint, principal: Principal | None, subject: object, page_url: str
) -> None:
    bound_to = [principal and principal.id, session.get(SESSION_KEY), subject]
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
            _("That page has expired"),
            _("It was open for too long, or it isn't this site's. Nothing changed."),
            link=(_("Start again"), page_url),
        )


_PATHS = {
    "authorize": "/oauth/authorize",
    "resume": "/oauth/resume",
    "token": "/oauth/token",
    "register": "/oauth/register",
    "revoke": "/oauth/revoke",
    "keys": "/oauth/keys",
    "connections": "/connections",
    "approvals": "/approvals",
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


def issuer_metadata_paths(settings: Settings) -> list[str]:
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
