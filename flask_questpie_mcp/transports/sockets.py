"""The client's socket, which WSGI hides but gunicorn and Werkzeug's server lend."""

from __future__ import annotations

import select
from socket import socket

from gevent.monkey import get_original

from ..server.flask_request import Environ

#: Linux alone can tell that a peer has closed without reading what it sent.
_CLOSED: int | None = getattr(select, "POLLRDHUP", None)


def socket_of(environ: Environ) -> socket | None:
    lent: socket | None = environ.get("gunicorn.socket", environ.get("werkzeug.socket"))
    return lent


def has_hung_up(environ: Environ) -> bool:
    """Whether the client is known to have gone. Otherwise a write finds out, late."""
    if _CLOSED is None or (connection := socket_of(environ)) is None:
        return False

    # gevent's own poll knows only reading and writing. This one never waits.
    poll = get_original("select", "poll")()
    poll.register(connection, _CLOSED)
    return bool(poll.poll(0))
