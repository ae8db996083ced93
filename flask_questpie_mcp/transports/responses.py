"""Replies as WSGI responses: whole, or as a stream of server-sent events."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from http import HTTPStatus

from werkzeug.exceptions import HTTPException
from werkzeug.wsgi import get_input_stream

from ..server.dispatch import Events, Exchange, drain
from ..server.flask_request import Environ
from ..server.replies import Reply
from .sockets import socket_of

Headers = list[tuple[str, str]]
StartResponse = Callable[[str, Headers], object]

_STREAM_HEADERS = [
    ("Content-Type", "text/event-stream"),
    ("Cache-Control", "no-cache, no-transform"),
    ("X-Accel-Buffering", "no"),
]
_STALL_SECONDS = 10
_MAX_DISCARDED = 32 << 20


def send(reply: Reply, start_response: StartResponse) -> list[bytes]:
    status, headers, body = reply.as_sent or _bare(reply)
    start_response(status, headers)
    return [body]


def send_stream(stream: EventStream, start_response: StartResponse) -> EventStream:
    start_response("200 OK", list(_STREAM_HEADERS))
    return stream


def with_cors(start_response: StartResponse, cors: Headers) -> StartResponse:
    def start(status: str, headers: Headers) -> object:
        # A browser refuses two answers, and the app may have given its own.
        own = [h for h in headers if not h[0].lower().startswith("access-cont")]
        return start_response(status, own + cors)

    return start


def _bare(reply: Reply) -> tuple[str, Headers, bytes]:
    headers = [*reply.headers, ("Content-Type", "application/json")]

    if reply.status != 204:
        headers.append(("Content-Length", str(len(reply.body))))

    return f"{reply.status} {HTTPStatus(reply.status).phrase}", headers, reply.body


class EventStream:
    """The rest of an exchange whose first event has come."""

    def __init__(
        self,
        exchange: Exchange,
        events: Events[Reply],
        first: bytes | None,
        environ: Environ,
    ) -> None:
        self._exchange = exchange
        self._events = events
        self._first = first
        self._ended = False
        # A subscription has no deadline, so a reader that stalls needs one of its own.
        self._socket = socket_of(environ) if exchange.subscribed else None

        if self._socket is not None:
            self._timeout = self._socket.gettimeout()
            self._socket.settimeout(_STALL_SECONDS)

    def __iter__(self) -> Iterator[bytes]:
        yield _frame(self._first)

        while True:
            try:
                event = next(self._events)
            except StopIteration as end:
                self._ended = True
                last = end.value.body
                break

            yield _frame(event)

        if last:
            yield _frame(last)

    def close(self) -> None:
        if self._socket is not None:
            with suppress(OSError):
                self._socket.settimeout(self._timeout)

        if self._ended:
            return

        # For older revisions, a lost connection is not a cancellation.
        if self._exchange.message.modern:
            self._exchange.cancel()
        else:
            self._exchange.stop_waiting()

        self._ended = True
        drain(self._events)


def _frame(event: bytes | None) -> bytes:
    return b":\n\n" if event is None else b"event: message\ndata: %b\n\n" % event


def then_discard(chunks: Iterable[bytes], environ: Environ) -> Iterator[bytes]:
    """Send a refusal, then read on: most clients hear nothing until they have sent."""
    yield from chunks

    with suppress(OSError, HTTPException):
        body = get_input_stream(environ, max_content_length=_MAX_DISCARDED)

        while body.read(1 << 16):
            pass
