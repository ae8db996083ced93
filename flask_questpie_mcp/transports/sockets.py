"""The client's connection. WSGI hides it, but gunicorn and Werkzeug expose it."""

from __future__ import annotations

import select
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from socket import SHUT_RD, SHUT_RDWR, SO_LINGER, SOL_SOCKET, dup, socket

from werkzeug.exceptions import HTTPException
from werkzeug.wsgi import get_input_stream

from ..concurrency import unpatched
from ..subrequest import Environ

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
