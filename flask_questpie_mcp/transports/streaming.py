"""Write the bodies that a client may be slow to read: event streams and large replies.

Writing one holds a server's thread, so the call keeps its permits meanwhile. They are
released just before the last bytes: a caller who awaits each reply is never ``busy``.

A WSGI server blocks in a write for as long as the client doesn't read, and a gunicorn
worker that is retiring waits for every open stream before it is replaced. So each
process has one background job that checks its open responses. It drops a client that
has stalled, and ends a stream's wait if the client has gone or the worker is retiring.

That takes the client's socket. WSGI hides it, but gunicorn and Werkzeug expose it. On
other servers :func:`watch_response` does nothing.
"""

from __future__ import annotations

import select
import struct
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from socket import SHUT_RD, SHUT_RDWR, SO_LINGER, SOL_SOCKET, dup, socket
from time import monotonic
from typing import cast

from werkzeug.exceptions import HTTPException
from werkzeug.wsgi import get_input_stream

from ..compat import GunicornWorker, gunicorn_worker
from ..concurrency import Event, PerProcess, Signal, native_lock, spawn, unpatched
from ..protocol.messages import Reply
from ..server.call import Call
from ..server.supervisor import Events, drain
from ..subrequest import Environ

STREAM_HEADERS = (
    ("Content-Type", "text/event-stream"),
    ("Cache-Control", "no-cache, no-transform"),
    ("X-Accel-Buffering", "no"),
)

#: A reply of up to this size fits a new socket's buffer, so writing it doesn't block.
SMALL_REPLY_BYTES = 32 << 10

#: A client is dropped only if it stalls on one chunk, so a slow one can still finish.
CHUNK_BYTES = 64 << 10

#: Written after the permits are released: an event's last byte and its two newlines.
_TAIL_BYTES = 3

Body = Generator[bytes, None, None]


def large_reply(call: Call, body: bytes, environ: Environ) -> Body:
    return _started(_write_reply(call, body, environ))


def event_stream(
    call: Call, first: bytes | None, events: Events[Reply], environ: Environ
) -> Body:
    """Return the server-sent events of a call whose first event has arrived."""
    return _started(_write_events(call, first, events, environ))


def _started(body: Body) -> Body:
    """Enter the generator, so that it cleans up even if it is closed unread."""
    next(body)
    return body


def _write_reply(call: Call, body: bytes, environ: Environ) -> Body:
    try:
        with watch_response(environ, call.waiting) as response:
            yield b""
            yield from _write_last(call, response, body)
    finally:
        call.end_response()


def _write_events(
    call: Call, event: bytes | None, events: Events[Reply], environ: Environ
) -> Body:
    reply = None

    try:
        with watch_response(environ, call.waiting) as response:
            yield b""

            while reply is None:
                yield from write_watched(response, _frame(event))

                try:
                    event = next(events)
                except StopIteration as end:
                    reply = cast(Reply, end.value)

            if reply.body and not call.cancelled:
                yield from _write_last(call, response, _frame(reply.body))
    finally:
        try:
            if reply is None:
                _abandon(call, events)
        finally:
            call.end_response()


def _abandon(call: Call, events: Events[Reply]) -> None:
    # For older revisions, a lost connection is not a cancellation.
    if call.message.modern:
        call.cancel()
    else:
        call.waiting.cancel()

    drain(events)


def _frame(event: bytes | None) -> bytes:
    return b":\n\n" if event is None else b"event: message\ndata: %b\n\n" % event


def _write_last(call: Call, response: OpenResponse, data: bytes) -> Iterator[bytes]:
    if response.socket is not None or len(data) > SMALL_REPLY_BYTES:
        yield from write_watched(response, data[:-_TAIL_BYTES])
        data = data[-_TAIL_BYTES:]

    call.end_response()
    yield from write_watched(response, data)


def write_watched(response: OpenResponse, data: bytes) -> Iterator[bytes]:
    if response.socket is None:  # Code that uses Flask's test client gets whole events.
        yield data
        return

    for start in range(0, len(data), CHUNK_BYTES):
        response.write_started = monotonic()
        yield data[start : start + CHUNK_BYTES]

    response.write_started = inf


#: Only Linux can tell that a peer has closed without reading what it sent.
_CLOSED: int | None = getattr(select, "POLLRDHUP", None)

_MAX_DISCARDED_BYTES = 32 << 20


def socket_of(environ: Environ) -> socket | None:
    found: socket | None = environ.get(
        "gunicorn.socket", environ.get("werkzeug.socket")
    )
    return found


def is_disconnected(environ: Environ) -> bool:
    """Return whether the client is known to have closed the connection."""
    connection = socket_of(environ)
    return connection is not None and bool(disconnected([connection]))


def disconnected(connections: Iterable[socket]) -> set[socket]:
    """Return the connections that their clients are known to have closed."""
    if _CLOSED is None:
        return set()

    # gevent's own poll knows only reading and writing. This one never waits.
    poll = unpatched("select", "poll")()
    by_number = {each.fileno(): each for each in connections if each.fileno() >= 0}

    for number in by_number:
        poll.register(number, _CLOSED)

    return {by_number[number] for number, _ in poll.poll(0)}


def abort(connection: socket) -> None:
    """Fail the write that is blocked on a connection, and discard what is unsent."""
    with suppress(OSError), _duplicate(connection) as duplicate:
        duplicate.shutdown(SHUT_RDWR)
        duplicate.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))


def shut_down_reading(connection: socket) -> None:
    """Make the server see the end of the client's input, and close the connection."""
    with suppress(OSError), _duplicate(connection) as duplicate:
        duplicate.shutdown(SHUT_RD)


def _duplicate(connection: socket) -> socket:
    # 'shutdown' on the server's own object would also reset its TLS or gevent state.
    duplicate: socket = unpatched("socket", "socket")(fileno=dup(connection.fileno()))
    return duplicate


def discard_body_after(chunks: Iterable[bytes], environ: Environ) -> Iterator[bytes]:
    """Send an error, then read the request: most clients read only after sending."""
    yield from chunks

    with suppress(OSError, HTTPException):
        body = get_input_stream(environ, max_content_length=_MAX_DISCARDED_BYTES)

        while body.read(1 << 16):
            pass


#: How long one write may block, usually and once the worker is retiring.
_STALL_SECONDS = 10
_RETIRING_STALL_SECONDS = 1

_CHECK_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class OpenResponse:
    socket: socket | None
    worker: GunicornWorker | None
    #: Ends the subscription or the question that the response is waiting on.
    waiting: Signal
    #: False for HTTP/2, where other requests share the socket.
    owns_socket: bool
    #: When the write in progress began.
    write_started: float = inf

    @property
    def retiring(self) -> bool:
        return self.worker is not None and self.worker.retiring


@contextmanager
def watch_response(environ: Environ, waiting: Signal) -> Iterator[OpenResponse]:
    """Watch a response during the block, if the server exposes its socket."""
    is_http1 = environ.get("SERVER_PROTOCOL", "").startswith("HTTP/1")
    response = OpenResponse(socket_of(environ), gunicorn_worker(), waiting, is_http1)

    if response.socket is None:
        yield response
        return

    watchdog = _watchdog.get()

    try:
        watchdog.add(response, response.socket)
        yield response
    finally:
        watchdog.remove(response)

        # Otherwise gunicorn waits for the client to close, or to send another request.
        if response.retiring and response.owns_socket:
            shut_down_reading(response.socket)


class _Watchdog:
    def __init__(self) -> None:
        # Held during a check, so that the server can't close a socket meanwhile.
        self._lock = native_lock()
        self._responses: dict[OpenResponse, socket] = {}
        self._running = False

    def add(self, response: OpenResponse, connection: socket) -> None:
        with self._lock:
            self._responses[response] = connection
            start, self._running = not self._running, True

        if start:
            try:
                spawn(self._run)
            except RuntimeError:  # No thread can be started. The next response retries.
                self._running = False

    def remove(self, response: OpenResponse) -> None:
        with self._lock:
            self._responses.pop(response, None)

    def _run(self) -> None:
        while True:
            Event().wait(_CHECK_SECONDS)

            with self._lock:
                self._running = False

                if not self._responses:
                    return

                self._check()
                self._running = True

    def _check(self) -> None:
        now, gone = monotonic(), disconnected(self._responses.values())

        for response, connection in self._responses.items():
            retiring = response.retiring
            limit = _RETIRING_STALL_SECONDS if retiring else _STALL_SECONDS

            if retiring or connection in gone:
                response.waiting.cancel()

            if response.owns_socket and now - response.write_started > limit:
                abort(connection)


_watchdog = PerProcess(_Watchdog)
