"""Run a route's request through the app, inside the call that asked for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from flask import Flask, Request, Response, after_this_request, message_flashed, request
from werkzeug.exceptions import MethodNotAllowed
from werkzeug.routing import RequestRedirect, Rule

from ...auth.callers import enter_inner_request
from ...concurrency import Deadline
from ...context import Context
from ...data.db.database import Database
from ...data.db.transaction import Guard, active_guard
from ...errors import ToolError, failure
from ...schema.json_values import plain_text
from ...subrequest import SkipHooks, Subrequest
from .csrf import pass_csrf_check
from .login_redirects import is_login_redirect, on_unauthorized
from .rejection_warnings import warn_of_login
from .route_environ import FORM_KEY, RouteRequest, inner_environ
from .route_responses import Flash, RouteResponse, failure_text

if TYPE_CHECKING:
    from .form_watch import FormWatch

_ROUTE_KEY = "questpie_mcp.route"

#: Well over any output budget, since indentation and HTML don't count against that.
_MAX_RESPONSE_BYTES = 16 << 20

Hook = Callable[[Context], object]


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

        with self.database.suspend_session(), guard.around_view():
            inner.send(self.app, wsgi_app, environ)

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
    app: Flask
    database: Database
    guard: Guard
    sent: RouteRequest
    ctx: Context
    hooks: Sequence[Hook]
    form: FormWatch | None
    #: Whether Flask-Login refused the request.
    unauthorized: bool = False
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

    def check_body(self, body: bytearray) -> None:
        self.ctx.signal.check()

        limit = self.sent.max_file_bytes

        if limit is not None and self.subrequest.status.startswith("2"):
            stated = dict(self.subrequest.headers).get("Content-Length", "")

            if max(len(body), int(stated) if stated.isdigit() else 0) > limit:
                raise ToolError(
                    f"The file is over the limit of {limit} bytes"
                    " (MCP_MAX_OUTPUT_BYTES). Ask for less.",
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
