"""Make a request of a Flask app from inside the process.

This is the only way that a call enters Flask: for an MCP message on any transport, and
for the view behind a route tool. Each request gets an app context of its own, so it
shares no ``g`` with a request around it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flask import Flask, Request, got_request_exception, has_app_context, session
from flask.sessions import NullSession
from werkzeug.exceptions import HTTPException
from werkzeug.local import LocalProxy

from .compat import current_request, set_session, unproxied, wrap_request_hooks

T = TypeVar("T")

Environ = dict[str, Any]
Headers = list[tuple[str, str]]
StartResponse = Callable[..., Any]
WSGIApp = Callable[[Environ, StartResponse], Iterable[bytes]]

_KEY = "questpie_mcp.subrequest"


class SkipHooks(BaseException):
    """Raised in ``before_hooks`` to end the request. Only the teardown still runs.

    No error handler can catch it, and it comes out of :meth:`Subrequest.send`.
    """


@dataclass(slots=True)
class Subrequest:
    """A request to make with :meth:`send`, and then its response."""

    #: Called in the request context, before any of the app's hooks.
    before_hooks: Callable[[Request], object]
    #: Called with the body so far, after each chunk. It raises to stop reading.
    check_body: Callable[[bytearray], object] | None = None
    #: Called after the app's ``before_request`` hooks, unless one of them raised.
    after_hooks: Callable[[], object] | None = None
    status: str = "500 Internal Server Error"
    headers: Headers = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    #: The unhandled exception, which Flask turned into a 500.
    error: BaseException | None = None

    def send(self, app: Flask, wsgi_app: WSGIApp, environ: Environ) -> None:
        environ[_KEY] = self

        if not has_app_context():
            return self._run(wsgi_app, environ)

        # Flask would reuse the outer app context, with its 'g', user and session.
        app_context = app.app_context()
        app_context.push()
        error = None

        try:
            self._run(wsgi_app, environ)
        except BaseException as e:
            error = e
            raise
        finally:
            app_context.pop(error or self.error)

    def _run(self, wsgi_app: WSGIApp, environ: Environ) -> None:
        chunks = wsgi_app(environ, self._start_response)

        try:
            for chunk in chunks:
                self.body += chunk

                if self.check_body is not None:
                    self.check_body(self.body)
        finally:
            if hasattr(chunks, "close"):
                chunks.close()

    def _start_response(
        self, status: str, headers: Headers, exc_info: Any = None
    ) -> Callable[[bytes], None]:
        self.status, self.headers = status, headers
        return self.body.extend


class UnsavedSession(LocalProxy[Any]):
    """Stands for a session that the app opened, and keeps Flask from saving it.

    It passes for a null session, which Flask never saves. All else is the app's own
    object, whose class may have attributes that the app relies on.
    """

    __class__ = NullSession

    @classmethod
    def install(cls) -> Any:
        """Put one in the place of the current request's session."""
        opened = unproxied(session)
        set_session(unsaved := cls(lambda: opened))
        return unsaved


def call_in_context(context: Any, function: Callable[[], T]) -> T:
    """Call a function in a Flask app or request context, and skip the teardown.

    This is for set-up, where no hook has run. Teardown functions may rely on the hooks,
    or remove a thread-local session that the calling code is still using. The context
    is pushed in a copy of the context variables, and discarded with it.
    """
    variables = copy_context()
    variables.run(context.push)
    return variables.run(function)


def init_subrequests(app: Flask) -> None:
    """Prepare an app for :class:`Subrequest`."""
    wrap_request_hooks(app, _KEY, _around_hooks)
    got_request_exception.connect(_record_error, app)


def _around_hooks(request: Request, run_hooks: Callable[[], Any]) -> Any:
    subrequest = request.environ[_KEY]
    subrequest.before_hooks(request)
    response = run_hooks()

    if subrequest.after_hooks is not None:
        subrequest.after_hooks()

    return response


def _record_error(app: Flask, exception: BaseException, **extra: Any) -> None:
    # Flask-RESTX and Flask-RESTful also send this signal for an abort that they handle.
    if isinstance(exception, HTTPException) and (exception.code or 0) < 500:
        return

    if subrequest := current_request().environ.get(_KEY):
        subrequest.error = exception
