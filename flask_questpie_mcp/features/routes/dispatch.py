"""Runs a route's request through the app, inside the call that asked for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from flask import Flask, Request, Response, after_this_request, request
from werkzeug.exceptions import MethodNotAllowed
from werkzeug.routing import RequestRedirect, Rule

from ...auth.callers import enter_inner_request
from ...concurrency import Deadline
from ...context import Context
from ...data.db.sessions import Database
from ...data.db.transaction import has_written, report_commits
from ...errors import ToolError, failure
from ...subrequest import Environ, SkipHooks, Subrequest
from .csrf import pass_csrf_check
from .login_redirects import is_login, on_refusal
from .rejection_warnings import warn_of_login

_ROUTE_KEY = "questpie_mcp.route"

#: Well over any output budget, since indentation and HTML don't count against that.
_MAX_REPLY_BYTES = 16 << 20

Hook = Callable[[Context], object]


class Misrouted(SkipHooks):
    """The path leads to another view than the tool's."""


class Dispatcher:
    def __init__(self, app: Flask, database: Database, hooks: Sequence[Hook]) -> None:
        self.app = app
        self._database = database
        self._hooks = hooks
        on_refusal(app, _record_refusal)

    def send(self, name: str, environ: Environ, rule: Rule, ctx: Context) -> Response:
        """Return the view's response. Raise what it raised and no handler took."""
        route = environ[_ROUTE_KEY] = _RouteCall(self.app, rule, ctx, self._hooks)
        sent = Subrequest(route.before_hooks, route.check_body, route.before_view)
        # The class's method, because middleware has already seen this environ.
        wsgi_app = type(self.app).wsgi_app.__get__(self.app)

        with self._database.set_aside():
            sent.send(self.app, wsgi_app, environ)

        ctx.signal.check()

        if sent.error is not None:
            raise sent.error

        response = Response(bytes(sent.body), sent.status, sent.headers)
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
    rule: Rule
    ctx: Context
    hooks: Sequence[Hook]
    #: Whether Flask-Login refused the request.
    refused: bool = False
    _request: Request = field(init=False)

    def before_hooks(self, request: Request) -> None:
        self._request = request
        error = request.routing_exception

        # With no rule no view runs, and the app answers as its converters decided.
        if request.url_rule is None:
            if isinstance(error, RequestRedirect | MethodNotAllowed):
                raise Misrouted
        elif not _same_route(request.url_rule, self.rule):
            raise Misrouted

        # What a hook commits, such as a "last seen" time, is not the tool's work.
        report_commits(False)
        ctx = enter_inner_request(self.ctx)

        for hook in self.hooks:
            hook(ctx)

        pass_csrf_check()

    def before_view(self) -> None:
        report_commits(True)
        after_this_request(self._after_view)

    def _after_view(self, response: Response) -> Response:
        # The view may have stored data in a way that the commit guard doesn't see.
        if not (
            self._request.method in ("GET", "HEAD")
            or response.status_code >= 400
            or self.needs_login(response)
        ):
            cast(Deadline, self.ctx.signal).allow_commit()

        # Registered now, so that it follows any function that the view registered.
        after_this_request(_ignore_hook_commits)
        return response

    def needs_login(self, response: Response) -> bool:
        return self.refused or (
            300 <= response.status_code < 400
            and is_login(self.app, self._request, response.location or "")
        )

    def check_body(self, body: bytearray) -> None:
        self.ctx.signal.check()

        if len(body) > _MAX_REPLY_BYTES:
            raise ToolError(
                "The route's reply is far over MCP_MAX_OUTPUT_BYTES. Ask for less.",
                "output_too_large",
            )


def _ignore_hook_commits(response: Response) -> Response:
    # A hook may commit what the view wrote, and a streamed body has yet to run.
    if not (has_written() or (response.is_streamed and response.status_code < 400)):
        report_commits(False)

    return response


def _same_route(a: Rule, b: Rule) -> bool:
    # Werkzeug compares only the paths, in which '<id>' equals '<int:id>'.
    return a == b and a.endpoint == b.endpoint and a.defaults == b.defaults


def _record_refusal(app: Flask, **extra: Any) -> None:
    if route := request.environ.get(_ROUTE_KEY):
        route.refused = True
