"""WSGI bodies that a client may be slow to read: event streams and large replies.

Writing one holds a server's thread, so the call keeps its permits meanwhile. They are
released just before the last bytes: a caller who awaits each reply is never ``busy``.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from math import inf
from time import monotonic
from typing import cast

from ..protocol.replies import Reply
from ..server.call import Call
from ..server.supervisor import Events, drain
from ..subrequest import Environ
from .watchdog import OpenResponse, watch_response

STREAM_HEADERS = (
    ("Content-Type", "text/event-stream"),
    ("Cache-Control", "no-cache, no-transform"),
    ("X-Accel-Buffering", "no"),
)

#: A reply of up to this size fits a new socket's buffer, so writing it doesn't block.
SMALL_REPLY_BYTES = 32 << 10

#: A client is dropped only if it stalls on one chunk, so a slow one can still finish.
_CHUNK_BYTES = 64 << 10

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
                yield from _write(response, _frame(event))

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
        yield from _write(response, data[:-_TAIL_BYTES])
        data = data[-_TAIL_BYTES:]

    call.end_response()
    yield from _write(response, data)


def _write(response: OpenResponse, data: bytes) -> Iterator[bytes]:
    if response.socket is None:  # Code that uses Flask's test client gets whole events.
        yield data
        return

    for start in range(0, len(data), _CHUNK_BYTES):
        response.write_started = monotonic()
        yield data[start : start + _CHUNK_BYTES]

    response.write_started = inf
