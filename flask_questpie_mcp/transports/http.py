"""Streamable HTTP: the WSGI middleware that supervises the MCP path, and no other."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from mcp_types import INTERNAL_ERROR, INVALID_REQUEST
from werkzeug.exceptions import NotFound
from werkzeug.wsgi import get_content_length

from ..auth.callers import Callers, Unauthenticated
from ..concurrency import in_greenlet
from ..context import Identity
from ..errors import ToolError
from ..protocol.messages import RPCError, too_large
from ..server.dispatch import Exchange, drain
from ..server.flask_request import Action, Environ, Identify, visit
from ..server.intake import receive, refuse_at_once
from ..server.methods import Next
from ..server.replies import Reply
from ..server.state import State
from ..server.turn import Client, Turn
from ..settings import MAX_MESSAGE_BYTES
from .authority import AUTHORITY_KEY, Authority
from .origins import cors_headers, preflight_headers
from .responses import (
    EventStream,
    StartResponse,
    send,
    send_stream,
    then_discard,
    with_cors,
)
from .sockets import has_hung_up

_ALLOW = [("Allow", "GET, POST, DELETE, OPTIONS")]


class Supervisor:
    def __init__(self, state: State) -> None:
        self._state = state
        self._settings = state.settings
        path = state.settings.url_path.rstrip("/")
        self._paths = (path, f"{path}/")

    def __call__(
        self, environ: Environ, start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        if environ.get("PATH_INFO", "") not in self._paths:
            return self._state.wsgi_app(environ, start_response)

        if not (self._settings.http or _stated_authority(environ)):
            return NotFound()(environ, start_response)

        method = environ["REQUEST_METHOD"]

        try:
            if "HTTP_ORIGIN" in environ:
                start_response = self._for_origin(environ, start_response)

            if method == "OPTIONS":
                return send(Reply(status=204, headers=_ALLOW), start_response)

            body = _read_body(environ) if method not in ("GET", "DELETE") else None
        except RPCError as error:
            chunks = send(refuse_at_once(error, self._settings), start_response)

            if method == "HEAD":
                return []

            return then_discard(chunks, environ) if error.status == 413 else chunks

        return self._serve(environ, body, start_response)

    def _for_origin(self, environ: Environ, start: StartResponse) -> StartResponse:
        """How to start the response to a web page. Raises if it may not call."""
        origin, host = environ["HTTP_ORIGIN"].strip(), environ.get("HTTP_HOST", "")
        cors = cors_headers(origin, host.strip(), self._settings)

        if cors is None:
            raise RPCError(
                INVALID_REQUEST,
                "This origin may not call the server (MCP_ALLOWED_ORIGINS).",
                "access_denied",
                status=403,
            )

        if cors and environ["REQUEST_METHOD"] == "OPTIONS":
            asked = environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "")
            cors += preflight_headers(asked)

        return with_cors(start, cors) if cors else start

    def _serve(
        self, environ: Environ, body: bytes | None, start_response: StartResponse
    ) -> Iterable[bytes]:
        state, runtime = self._state, self._state.runtime
        client = Client(
            "http",
            runtime.signer,
            streams="text/event-stream" in environ.get("HTTP_ACCEPT", "").lower(),
            meets=self._settings.storage_uri is not None,
            waits=bool(environ.get("wsgi.multithread")) or in_greenlet(),
            headers=partial(_header, environ),
            has_gone=partial(has_hung_up, environ),
        )
        message, error = receive(body, self._settings, client.headers)
        action: Action

        if error is not None:  # Whoever is not let in hears that first.
            action = partial(_reject, error)
        elif body is not None:
            action = runtime.server.answer
        elif environ["REQUEST_METHOD"] == "GET":
            action = runtime.server.open_session_stream
        else:
            action = runtime.server.end_session

        identify = self._identifier(environ, runtime.callers)
        enter = partial(visit, state, environ, body or b"", identify)
        exchange = Exchange(state, message, client, enter, action)
        events = exchange.events()

        try:
            first = next(events)
        except StopIteration as end:
            reply = end.value
        else:
            if client.streams:
                stream = EventStream(exchange, events, first, environ)
                return send_stream(stream, start_response)

            reply = drain(events)

        if exchange.crash is not None:
            raise exchange.crash

        return send(reply, start_response)

    def _identifier(self, environ: Environ, callers: Callers) -> Identify | None:
        """How the caller is known before the app's hooks run, if it is."""
        if AUTHORITY_KEY in environ:
            authority = _stated_authority(environ)

            if authority is not None and authority.principal is not None:
                return partial(authority.identify, self._state)

        scheme, *token = environ.get("HTTP_AUTHORIZATION", "").split(None, 1) or [""]

        if scheme.lower() == "bearer" and callers.checks_tokens:
            return partial(_from_token, callers, "".join(token).strip())

        return None


def _from_token(callers: Callers, token: str, turn: Turn) -> Identity:
    try:
        return callers.from_token(token)
    except ToolError as error:
        if error.code != "busy":
            raise Unauthenticated(bad_token=True) from error

        # The token may be good, so the client must not throw it away.
        raise RPCError(
            INTERNAL_ERROR,
            error.message,
            "busy",
            status=503,
            headers=[("Retry-After", "5")],
        ) from error


def _stated_authority(environ: Environ) -> Authority | None:
    authority = environ.get(AUTHORITY_KEY)
    return authority if isinstance(authority, Authority) else None


def _header(environ: Environ, name: str) -> str | None:
    value: str | None = environ.get("HTTP_" + name.upper().replace("-", "_"))
    return value and value.strip(" \t")


def _reject(error: RPCError, turn: Turn) -> Next:
    return turn.fail(error)


def _read_body(environ: Environ) -> bytes:
    if environ["REQUEST_METHOD"] != "POST":
        raise RPCError(
            INVALID_REQUEST, "Send MCP messages with POST.", status=405, headers=_ALLOW
        )

    # This is also what keeps another site's form from spending a visitor's cookie.
    media_type = environ.get("CONTENT_TYPE", "").partition(";")[0]

    if media_type.strip().lower() != "application/json":
        raise RPCError(
            INVALID_REQUEST, "The Content-Type must be application/json.", status=415
        )

    length = get_content_length(environ)

    if length is None:
        length = MAX_MESSAGE_BYTES + 1 if "wsgi.input_terminated" in environ else 0
    elif length > MAX_MESSAGE_BYTES:
        raise too_large()

    try:
        body: bytes = environ["wsgi.input"].read(length)
    except OSError:
        raise RPCError(INVALID_REQUEST, "The body broke off.", status=400) from None

    if len(body) > MAX_MESSAGE_BYTES:
        raise too_large()

    return body
