"""Ends responses that would otherwise hold a server thread indefinitely.

A WSGI server blocks in a write for as long as the client doesn't read, and a gunicorn
worker that is retiring waits for every open stream before it is replaced. So each
process has one background job that checks its streams and large replies.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from socket import socket
from time import monotonic

from ..compat import GunicornWorker, gunicorn_worker
from ..concurrency import Event, PerProcess, Signal, native_lock
from ..subrequest import Environ
from ..workers import spawn
from .sockets import abort, disconnected, shut_down_reading, socket_of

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
