"""Run a route's request through the app, inside the call that asked for it.

Start at :meth:`Dispatcher.send`. The environ is a copy of the MCP request's, with the
view's method, path and body. The app's hooks run, but not its WSGI middleware, which
has seen that environ already. What must stay true:

- Only the tool's own view runs. A path that resolves to another one ends the request
  before any hook.
- The view's commits are the call's. Those of the hooks around it, such as a "last seen"
  time, are not.
- A response that asks the user to log in is ``access_denied``, never a success.
- The request passes Flask-WTF's CSRF check, since the MCP endpoint has already ruled
  out a forged request by its content type and origin. The view stays protected for
  every other request.
- A link's download is passed on piece by piece, but never a login page or a failure.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from secrets import token_hex
from typing import IO, TYPE_CHECKING, Any, cast
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit

from flask import (
    Flask,
    Request,
    Response,
    after_this_request,
    current_app,
    g,
    message_flashed,
    request,
    session,
)
from werkzeug.datastructures import FileStorage, Headers, ImmutableMultiDict, MultiDict
from werkzeug.exceptions import HTTPException, MethodNotAllowed
from werkzeug.routing import RequestRedirect, Rule
from werkzeug.test import stream_encode_multipart

from ..auth.callers import enter_inner_request, manager_of
from ..compat import (
    extension_of,
    login_package,
    mark_csrf_valid,
    pass_session_protection,
)
from ..concurrency import Deadline
from ..context import Context, call_of
from ..db.session import Database
from ..db.transaction import Guard, active_guard
from ..errors import ToolError, failure
from ..schema.values import plain_text
from ..subrequest import SkipHooks, Subrequest
from .responses import (
    Flash,
    RouteResponse,
    failure_text,
    warn_of_identity,
    warn_of_login,
)

if TYPE_CHECKING:
    from .forms.submit import FormWatch


_ROUTE_KEY = "questpie_mcp.route"

#: Well over any output budget, since indentation and HTML don't count against that.
_MAX_RESPONSE_BYTES = 16 << 20

Hook = Callable[[Context], object]
Send = Callable[[Headers, bytes | bytearray], None]


class Misrouted(SkipHooks):
    """The path resolves to a different view than the tool's."""


class Dispatcher:
    def __init__(self, app: Flask, database: Database, hooks: Sequence[Hook]) -> None:
        self.app = app
        self.database = database
        self._hooks = hooks
        on_unauthorized(app, _record_unauthorized)
        message_flashed.connect(_record_flash, app)

    def send(
        self, name: str, sent: RouteRequest, ctx: Context, form: FormWatch | None = None
    ) -> RouteResponse:
        """Return the view's response, or raise its unhandled exception."""
        guard = active_guard()
        assert guard is not None
        route = _RouteCall(self.app, self.database, guard, sent, ctx, self._hooks, form)
        environ = inner_environ(self.app, sent) | {_ROUTE_KEY: route, FORM_KEY: form}
        inner = route.subrequest
        # The class's method, because middleware has already seen this environ.
        wsgi_app = type(self.app).wsgi_app.__get__(self.app)

        try:
            with self.database.suspend_session(), guard.around_view():
                inner.send(self.app, wsgi_app, environ)
        finally:
            succeeded = inner.status.startswith("2") or route.stored

            if route.lacks_identity and not succeeded:
                warn_of_identity(name, ctx)

        ctx.signal.check()

        if inner.error is not None:
            raise inner.error

        response = RouteResponse(bytes(inner.body), inner.status, inner.headers)
        response.flashes, response.stored = route.flashes, route.stored

        if form is not None:
            cookies = response.headers.getlist("Set-Cookie")
            form.cookies = dict(
                c.partition(";")[0].partition("=")[::2] for c in cookies
            )

        response.headers.remove("Set-Cookie")
        needs_login = route.needs_login(response)

        if needs_login or response.status_code == 401:
            warn_of_login(name, ctx)

        if needs_login:
            raise failure("access_denied")

        return response


@dataclass
class _RouteCall:
    """One request to a route tool's view.

    The view may have stored something once it has committed, or has answered a method
    other than GET or HEAD with a success or with a redirect that is not to the login
    view. A hook's commit counts only if the view had written or left changes in the
    session.
    """

    app: Flask
    database: Database
    guard: Guard
    sent: RouteRequest
    ctx: Context
    hooks: Sequence[Hook]
    form: FormWatch | None
    #: Whether Flask-Login refused the request.
    unauthorized: bool = False
    #: Whether Flask-Principal took a known caller for an anonymous one.
    lacks_identity: bool = False
    flashes: list[Flash] = field(default_factory=list)
    _request: Request = field(init=False)

    def __post_init__(self) -> None:
        self.subrequest = Subrequest(
            self.before_hooks, self.check_body, self.before_view
        )
        self._earlier_stores = self.guard.stores

    @property
    def stored(self) -> bool:
        """Whether the view has committed a write."""
        return self.guard.stores > self._earlier_stores

    def before_hooks(self, request: Request) -> None:
        self._request = request
        error = request.routing_exception

        # With no rule no view runs, and the app answers as its converters decided.
        if request.url_rule is None:
            if isinstance(error, RequestRedirect | MethodNotAllowed):
                raise Misrouted
        elif not _same_route(request.url_rule, self.sent.rule):
            raise Misrouted

        ctx = enter_inner_request(self.ctx)

        for hook in self.hooks:
            hook(ctx)

        pass_csrf_check()

    def before_view(self) -> None:
        if self.ctx.principal and (library := sys.modules.get("flask_principal")):
            identity = g.get("identity")
            self.lacks_identity = isinstance(identity, library.AnonymousIdentity)

        self.guard.begin_view(prefill=self.form is not None and self.form.is_prefill)
        after_this_request(self._after_view)

    def _after_view(self, response: Response) -> Response:
        if self.form is not None:
            self.form.read()

        # The view may have stored data in a way that the commit guard doesn't see.
        if not (
            self._request.method in ("GET", "HEAD")
            or response.status_code >= 400
            or self.needs_login(response)
            or self._rejected_form()
        ):
            cast(Deadline, self.ctx.signal).allow_commit()

        # Registered now, so that it follows any function that the view registered.
        after_this_request(self._ignore_hook_commits)
        return response

    def _rejected_form(self) -> bool:
        if self.form is None:
            return False

        # A flash may only be a warning, and without an engine no write would be seen.
        return bool(
            self.form.errors or (failure_text(self.flashes) and self.database.engines())
        )

    def _ignore_hook_commits(self, response: Response) -> Response:
        # A streamed body has yet to run.
        if not (response.is_streamed and response.status_code < 400):
            self.guard.end_view()

        return response

    def needs_login(self, response: Response) -> bool:
        return self.unauthorized or (
            300 <= response.status_code < 400
            and is_login_redirect(
                self.app,
                self._request,
                response.location or "",
                after_form=self.form is not None,
                stored=self.stored,
            )
        )

    @cached_property
    def _headers(self) -> Headers:
        return Headers(self.subrequest.headers)

    def check_body(self, body: bytearray) -> None:
        self.ctx.signal.check()

        limit, is_ok = self.sent.max_file_bytes, self.subrequest.status.startswith("2")

        # A login page or a flashed failure may come with a 200, and is read whole.
        if (
            self.sent.send
            and is_ok
            and not (self.unauthorized or failure_text(self.flashes))
        ):
            self.sent.send(self._headers, body)
            body.clear()
        elif limit is not None and is_ok:
            stated = dict(self.subrequest.headers).get("Content-Length", "")

            if max(len(body), int(stated) if stated.isdigit() else 0) > limit:
                raise ToolError(
                    f"The file is over the limit of {limit} bytes"
                    " (MCP_MAX_OUTPUT_BYTES). Ask for less. The app can offer a"
                    " larger file with result='link'.",
                    "output_too_large",
                )
        elif len(body) > _MAX_RESPONSE_BYTES:
            raise ToolError(
                "The route's reply is far over MCP_MAX_OUTPUT_BYTES. Ask for less.",
                "output_too_large",
            )


def _same_route(a: Rule, b: Rule) -> bool:
    # Werkzeug compares only the paths, in which '<id>' equals '<int:id>'.
    return a == b and a.endpoint == b.endpoint and a.defaults == b.defaults


def _record_unauthorized(app: Flask, **extra: Any) -> None:
    if route := request.environ.get(_ROUTE_KEY):
        route.unauthorized = True


def _record_flash(app: Flask, message: object, category: object, **extra: Any) -> None:
    if route := request.environ.get(_ROUTE_KEY):
        route.flashes.append((plain_text(category), plain_text(message)))


#: Keys about the MCP request itself or its handling. Caching, range and compression
#: headers are dropped too, because the response must be complete and uncompressed.
_NOT_FORWARDED = (
    "questpie_mcp.",
    "flask.",
    "werkzeug.request",
    "werkzeug.debug.",
    "werkzeug.socket",
    "gunicorn.socket",
    "wsgi.file_wrapper",
    "wsgi.input_terminated",
    "CONTENT_",
    "HTTP_CONTENT_",
    "HTTP_TRANSFER_ENCODING",
    "HTTP_EXPECT",
    "HTTP_UPGRADE",
    "HTTP_ACCEPT_ENCODING",
    "HTTP_IF_",
    "HTTP_RANGE",
    "HTTP_MCP_",
    "HTTP_X_HTTP_METHOD",
)

JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
PREFER_JSON = f"{JSON}, */*;q=0.1"
PREFER_HTML = "text/html, */*;q=0.1"

#: The environ's key for the ``FormWatch`` of a request that has one.
FORM_KEY = "questpie_mcp.form"


#: The type of a request's body, and its bytes or a file that holds them.
Content = tuple[str, bytes | IO[bytes]]


@dataclass(frozen=True)
class RouteRequest:
    #: The rule that the path must match.
    rule: Rule
    method: str
    domain: str
    path: str
    query: str
    content: Content | None = None
    accept: str = PREFER_JSON
    #: Values as they were set, which replace the caller's cookies of those names.
    cookies: Mapping[str, str] = field(default_factory=dict)
    #: How much of a 2xx response to read, if it is to be the result as it is.
    max_file_bytes: int | None = None
    #: Takes the headers of a 2xx response, and its body piece by piece.
    send: Send | None = None


def inner_environ(app: Flask, sent: RouteRequest) -> dict[str, Any]:
    domain, path, query, content = sent.domain, sent.path, sent.query, sent.content
    environ = request.environ.copy()  # Of the same class: a saved one checks reads.

    for key in request.environ:
        if key.startswith(_NOT_FORWARDED):
            del environ[key]

    data = b"" if content is None else content[1]
    body = BytesIO(data) if isinstance(data, bytes) else data
    length = body.seek(0, 2)
    body.seek(0)
    uri = quote(request.root_path + path) + (f"?{query}" if query else "")
    environ.update(
        {
            "REQUEST_METHOD": sent.method,
            # WSGI carries the path decoded, as Latin-1.
            "PATH_INFO": path.encode().decode("latin-1"),
            "QUERY_STRING": query,
            "RAW_URI": uri,
            "REQUEST_URI": uri,
            "HTTP_ACCEPT": sent.accept,
            "CONTENT_LENGTH": str(length),
            "wsgi.input": body,
        }
    )

    if content is not None:
        environ["CONTENT_TYPE"] = content[0]

    if sent.cookies:
        own = (each.strip() for each in environ.get("HTTP_COOKIE", "").split(";"))
        cookies = dict(each.partition("=")[::2] for each in own if each)
        pairs = (cookies | dict(sent.cookies)).items()
        environ["HTTP_COOKIE"] = "; ".join(map("=".join, pairs))

    if app.url_map.host_matching:
        environ["HTTP_HOST"] = domain
    elif app.subdomain_matching and (server := app.config["SERVER_NAME"]):
        environ["HTTP_HOST"] = f"{domain}.{server}" if domain else server

    return environ


def url_encoded(values: Mapping[str, Any]) -> str:
    """Encode a query string or a form. Lists repeat their key; non-text is JSON."""
    return urlencode(_pairs(values), errors="replace")


def form_content(values: Mapping[str, Any], ctx: Context) -> Content:
    """Encode a form. A large one with files is kept on disk until the call ends."""
    pairs = _pairs(values)

    if all(isinstance(value, str) for _, value in pairs):
        return FORM, urlencode(pairs, errors="replace").encode()

    parts = MultiDict((key, _as_part(value)) for key, value in pairs)
    body, _, boundary = stream_encode_multipart(parts)
    call_of(ctx).cleanups.append(body.close)
    return f"multipart/form-data; boundary={boundary}", body


def _pairs(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [
        (key, item if isinstance(item, str | FileStorage) else json.dumps(item))
        for key, value in values.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]


def _as_part(value: str | FileStorage) -> str | FileStorage:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()

    # As browsers escape it, and Werkzeug reads it back.
    value.filename = (value.filename or "").replace('"', "%22")
    return value


def _environ_key(header: str) -> str:
    return f"HTTP_{header.upper().replace('-', '_')}"


def pass_csrf_check() -> None:
    seasurf = extension_of(current_app, "flask_seasurf")

    if not seasurf and "flask_wtf" not in sys.modules:
        return

    # Flask-Login trusts an empty session, and the token must not change that.
    if not session and (manager := manager_of(current_app)) is not None:
        pass_session_protection(manager)

    # A token among the form's fields would fail a schema that rejects unknown ones.
    mark_csrf_valid()
    config = current_app.config

    if seasurf:
        name = config.get("CSRF_COOKIE_NAME", "_csrf_token")
        header = _environ_key(config.get("CSRF_HEADER_NAME", "X-CSRFToken"))
        request.environ[header] = session.setdefault(name, token_hex())
        request.environ["HTTP_REFERER"] = request.origin or request.host_url

    if "csrf" not in current_app.extensions or not config.get("WTF_CSRF_ENABLED"):
        return

    from flask_wtf.csrf import generate_csrf

    request.environ["HTTP_REFERER"] = request.host_url

    if headers := config["WTF_CSRF_HEADERS"]:
        request.environ[_environ_key(headers[0])] = generate_csrf()
    else:
        token = (config["WTF_CSRF_FIELD_NAME"], generate_csrf())
        request.form = ImmutableMultiDict([*request.form.items(multi=True), token])


#: Common endings of a login view's endpoint or path, for apps without Flask-Login.
_USUAL_NAMES = frozenset({"login", "log_in", "log-in", "signin", "sign_in", "sign-in"})
#: After a form, a redirect that is not recognised would be reported as a success.
_NAMES_AFTER_FORM = _USUAL_NAMES | {"authenticate"}


def on_unauthorized(app: Flask, receiver: Callable[..., object]) -> None:
    """Call ``receiver`` whenever Flask-Login rejects a request."""
    if (manager := manager_of(app)) is not None:
        login = login_package(manager)
        login.user_unauthorized.connect(receiver, app)
        login.user_needs_refresh.connect(receiver, app)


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
