"""A call's notifications and its reply, as server-sent events."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ..protocol.replies import Reply
from ..server.call import Call
from ..server.supervisor import Events, drain
from ..subrequest import Environ, StartResponse
from .sockets import socket_of

_STREAM_HEADERS = [
    ("Content-Type", "text/event-stream"),
    ("Cache-Control", "no-cache, no-transform"),
    ("X-Accel-Buffering", "no"),
]
_STALL_SECONDS = 10


class EventStream:
    """The WSGI response for a call whose first event has arrived."""

    def __init__(
        self,
        call: Call,
        events: Events[Reply],
        first: bytes | None,
        environ: Environ,
        start_response: StartResponse,
    ) -> None:
        start_response("200 OK", list(_STREAM_HEADERS))
        self._call = call
        self._events = events
        self._first = first
        self._ended = False
        # A subscription has no deadline, so a reader that stalls needs one of its own.
        self._socket = socket_of(environ) if call.subscribed else None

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
        if self._call.message.modern:
            self._call.cancel()
        else:
            self._call.waiting.cancel()

        self._ended = True
        drain(self._events)


def _frame(event: bytes | None) -> bytes:
    return b":\n\n" if event is None else b"event: message\ndata: %b\n\n" % event
