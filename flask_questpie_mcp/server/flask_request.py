"""One message's way through the Flask app, on any transport.

The whole request runs in the worker: hooks, view and teardown. The app's hooks can
therefore refuse a call, and whatever they set up is there for its handler.
"""

from __future__ import annotations

from collections.abc import Callable
from io import BytesIO
from typing import Any

from flask import Request, Response, has_app_context
from werkzeug.exceptions import HTTPException

from ..auth.callers import Unauthenticated
from ..context import Context, Identity
from ..errors import ToolError, failure, logger
from .methods import Next
from .pipeline import public_error
from .replies import Reply
from .state import State
from .turn import Turn

#: The WSGI environ key of a request's ``Visit``.
VISIT_KEY = "questpie_mcp.visit"

Environ = dict[str, Any]
#: What to do with a message once its caller is known and the hooks have passed it.
Action = Callable[[Turn], Next]
#: Gives the caller before the app's hooks run.
Identify = Callable[[Turn], Identity]


def visit(
    state: State,
    environ: Environ,
    body: bytes,
    identify: Identify | None,
    turn: Turn,
    action: Action,
) -> Next:
    """Make a request of the app.

    :param identify: Without it, the app's own login finds the caller, after the hooks.
    """
    own = Visit(state, identify, turn, action)
    environ = environ | {
        VISIT_KEY: own,
        "wsgi.input": BytesIO(body),
        "CONTENT_LENGTH": str(len(body)),
    }
    environ.pop("HTTP_TRANSFER_ENCODING", None)

    if identify is not None:
        environ.pop("HTTP_COOKIE", None)

    return own.run(environ)


class _TurnedAway(BaseException):
    """Ends a request that has no authority at all. Of the app, only teardown runs."""


class Visit:
    #: An exception that Flask turned into a 500.
    crash: BaseException | None = None
    _next: Next | None = None
    #: Why a caller who was to be known before the hooks is refused, until it is said.
    _rejection: Exception | None = None
    _status = "500"
    _headers: list[tuple[str, str]]

    def __init__(
        self, state: State, identify: Identify | None, turn: Turn, action: Action
    ) -> None:
        self._state = state
        self._identify = identify
        self._turn = turn
        self._action = action
        self._chunks: list[bytes] = []

    def run(self, environ: Environ) -> Next:
        state = self._state

        try:
            # Flask would reuse an outer app context, with its 'g' and so its user.
            if has_app_context():
                with state.app.app_context():
                    self._request(environ)
            else:
                self._request(environ)
        except _TurnedAway:
            pass
        except Exception:
            if self._rejection is None or self._turn.transport != "workload":
                raise

            logger.exception("A teardown function failed, with no hook run before it.")
        finally:
            if not state.settings.inline:
                state.database.release()

        return self._conclude()

    def begin(self, request: Request) -> None:
        """Runs before the app's hooks."""
        if self._identify is None:
            return

        try:
            identity = self._identify(self._turn)
        except Exception as error:
            self._rejection = error

            if self._turn.transport == "workload":
                raise _TurnedAway from None

            # The hooks still run, for nobody, since those after a request count on
            # those before it.
            identity = self._state.runtime.callers.nobody()

        self._admit(identity, request)

    def serve(self, request: Request) -> Response:
        """Runs as the view."""
        if self._rejection is not None:
            rejection, self._rejection = self._rejection, None

            # A loader's own failure is for the app's error handlers, and for the log.
            if not isinstance(rejection, ToolError | HTTPException):
                self.crash = rejection

            raise rejection

        if self._identify is None:
            identity = self._state.runtime.callers.from_request()

            if identity.principal is None and not self._state.settings.allow_anonymous:
                raise Unauthenticated()

            self._admit(identity, request)

        try:
            self._turn.signal.check()
            return self._respond(self._action(self._turn))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Even 'sys.exit()' fails only its own call.
            return self.refuse(error)

    def refuse(self, error: BaseException) -> Response:
        return self._respond(self._turn.fail(public_error(error, self._turn)))

    def _admit(self, identity: Identity, request: Request) -> None:
        turn, principal = self._turn, identity.principal
        turn.context = Context(identity, turn, self._state)

        if turn.transport != "workload":  # Those are counted by workload.
            turn.bucket = (
                f"user:{principal.id}"
                if principal
                else f"address:{request.remote_addr}"
            )

        self._state.runtime.callers.enter(turn.context, request.environ)

    def _respond(self, next: Next) -> Response:
        self._next = next
        reply = next if isinstance(next, Reply) else Reply()
        return self._state.app.response_class(
            reply.body, reply.status, reply.headers, content_type="application/json"
        )

    def _request(self, environ: Environ) -> None:
        chunks = self._state.wsgi_app(environ, self._start_response)

        try:
            self._chunks.extend(chunks)
        finally:
            if hasattr(chunks, "close"):
                chunks.close()

    def _start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if self._identify is not None:
            headers = [each for each in headers if each[0].lower() != "set-cookie"]

        self._status, self._headers = status, headers
        return self._chunks.append

    def _conclude(self) -> Next:
        turn, next, status = self._turn, self._next, int(self._status[:3])

        if self._rejection is not None:  # Whatever a hook made of there being nobody.
            return turn.fail(public_error(self._rejection, turn))

        if self.crash is not None or status == 500:
            crash = self.crash or RuntimeError("The app answered with the status 500.")
            return turn.fail(public_error(crash, turn))

        if next is None:  # A hook answered in the view's place.
            next = turn.fail(self._refusal(status))

        if isinstance(next, Reply):
            next.as_sent = (self._status, self._headers, b"".join(self._chunks))

        return next

    def _refusal(self, status: int) -> ToolError:
        return failure("busy" if status in (429, 503) else "access_denied")
