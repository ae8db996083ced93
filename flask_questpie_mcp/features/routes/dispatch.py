"""Runs a route's request through the app, inside the call that asked for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

from flask import (
    Flask,
    Response,
    got_request_exception,
    request,
    request_finished,
    request_started,
)
from werkzeug.exceptions import MethodNotAllowed
from werkzeug.routing import RequestRedirect, Rule
from werkzeug.test import run_wsgi_app
from werkzeug.wsgi import ClosingIterator

from ...auth.callers import enter_inner_request
from ...cancellation import Deadline
from ...context import Context
from ...data.db.sessions import Database
from ...errors import ToolError, failure
from .csrf import vouch_for_request
from .hints import warn_of_login
from .logins import is_login, on_refusal

_VISIT_KEY = "questpie_mcp.route"

#: Well over any output budget, since indentation and HTML don't count against that.
_MAX_REPLY_BYTES = 16 << 20

Hook = Callable[[Context], object]


class Misrouted(BaseException):
    """The path leads somewhere else. No error handler of the app's may catch this."""


@dataclass
class _Visit:
    rule: Rule
    ctx: Context
    hooks: Sequence[Hook]
    #: What the view raised, if no error handler took it.
    error: Exception | None = None
    needs_login: bool = False


class Dispatcher:
    def __init__(self, app: Flask, database: Database, hooks: Sequence[Hook]) -> None:
        self.app = app
        self._database = database
        self._hooks = hooks
        # Signals, because the app has served by now and can be given no more hooks.
        request_started.connect(_enter, app)
        request_finished.connect(_note_reply, app)
        got_request_exception.connect(_note_error, app)
        on_refusal(app, _note_refusal)

    def send(
        self, name: str, environ: dict[str, Any], rule: Rule, ctx: Context
    ) -> Response:
        """The view's whole reply. Raises what the view raised and nothing handled."""
        visit = environ[_VISIT_KEY] = _Visit(rule, ctx, self._hooks)
        error: BaseException | None = None

        with self._database.set_aside():
            # Flask would otherwise share the outer request's 'g', and its session.
            app_context = self.app.app_context()
            app_context.push()

            try:
                response = self._run(environ, ctx)
            except BaseException as e:
                error = e
                raise
            finally:
                app_context.pop(error or visit.error)

        ctx.signal.check()

        if visit.error is not None:
            raise visit.error

        if visit.needs_login or response.status_code == 401:
            warn_of_login(name, ctx)

        if visit.needs_login:
            raise failure("access_denied")

        return response

    def _run(self, environ: dict[str, Any], ctx: Context) -> Response:
        # The class's method, since middleware has done its work on this environ.
        wsgi_app = type(self.app).wsgi_app.__get__(self.app)
        chunks, status, headers = run_wsgi_app(wsgi_app, environ)
        body = bytearray()

        with closing(ClosingIterator(chunks)):
            for chunk in chunks:
                ctx.signal.check()
                body += chunk

                if len(body) > _MAX_REPLY_BYTES:
                    raise ToolError(
                        "The route's reply is far over MCP_MAX_OUTPUT_BYTES. Ask for"
                        " less.",
                        "output_too_large",
                    )

        headers.remove("Set-Cookie")
        return Response(bytes(body), status, headers)


def _visit() -> _Visit | None:
    visit: _Visit | None = request.environ.get(_VISIT_KEY)
    return visit


def _enter(app: Flask, **extra: Any) -> None:
    if (visit := _visit()) is None:
        return

    # With no rule no view runs, and the app answers as its converters decided.
    if request.url_rule is None:
        if isinstance(request.routing_exception, RequestRedirect | MethodNotAllowed):
            raise Misrouted
    elif not _same_route(request.url_rule, visit.rule):
        raise Misrouted

    ctx = enter_inner_request(visit.ctx)

    for hook in visit.hooks:
        hook(ctx)

    vouch_for_request()


def _same_route(a: Rule, b: Rule) -> bool:
    # Werkzeug compares only the paths, in which '<id>' equals '<int:id>'.
    return a == b and a.endpoint == b.endpoint and a.defaults == b.defaults


def _note_error(app: Flask, exception: Exception, **extra: Any) -> None:
    if (visit := _visit()) is not None:
        visit.error = exception


def _note_reply(app: Flask, response: Response, **extra: Any) -> None:
    if (visit := _visit()) is None or response.status_code >= 400:
        return

    if response.status_code >= 300:
        visit.needs_login |= is_login(app, response.location or "")

    # The view may have stored things by a way that the commit guard doesn't see.
    if request.method not in ("GET", "HEAD") and not visit.needs_login:
        cast(Deadline, visit.ctx.signal).allow_commit()


def _note_refusal(app: Flask, **extra: Any) -> None:
    if (visit := _visit()) is not None:
        visit.needs_login = True
