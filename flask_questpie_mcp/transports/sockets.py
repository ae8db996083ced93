"""The client's connection. WSGI hides it, but gunicorn and Werkzeug expose it."""

from __future__ import annotations

import select
from collections.abc import Iterable, Iterator
from contextlib import suppress
from socket import socket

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
    """Whether the client is known to have gone. Otherwise a write finds out later."""
    if _CLOSED is None or (connection := socket_of(environ)) is None:
        return False

    # gevent's own poll knows only reading and writing. This one never waits.
    poll = unpatched("select", "poll")()
    poll.register(connection, _CLOSED)
    return bool(poll.poll(0))


def discard_body_after(chunks: Iterable[bytes], environ: Environ) -> Iterator[bytes]:
    """Send a refusal, then read the request: most clients read only after sending."""
    yield from chunks

    with suppress(OSError, HTTPException):
        body = get_input_stream(environ, max_content_length=_MAX_DISCARDED_BYTES)

        while body.read(1 << 16):
            pass
