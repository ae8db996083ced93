"""MCP on a pair of byte streams, one message to a line."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import gevent

from ..concurrency import Event, is_patched
from ..errors import ToolError, failure
from ..protocol.messages import Message
from ..server.dispatch import Events, Exchange
from ..server.intake import receive, refuse_at_once
from ..server.replies import Reply
from ..settings import MAX_MESSAGE_BYTES
from ..workers import spawn
from .inprocess import Connection

# What follows these on the input counts on their having taken effect.
_IN_ORDER = (
    None,
    "initialize",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
    "subscriptions/listen",
)
_BOM_AND_SPACE = b"\xef\xbb\xbf \t\r\n"


class StdioServer:
    def __init__(self, connection: Connection, output: BinaryIO) -> None:
        self._connection = connection
        self._state = state = connection.state
        self._output = output
        self._writing = threading.Lock()
        self._running: set[Exchange] = set()
        self._ended = Event()
        self._session_stream: Exchange | None = None
        # Replies wait for a client that doesn't read, and so hold no permit.
        self._most = 2 * state.runtime.concurrency.process + state.settings.max_streams
        state.serves_stdio = True

    def serve(self, source: BinaryIO) -> None:
        """Answer every line, and return once the input has ended and all is said."""
        for line in _lines(source):
            self._receive(line)

        for exchange in list(self._running):
            exchange.stop_waiting()

        while self._running:
            self._ended.wait(60)

    def _receive(self, line: bytes) -> None:
        settings = self._state.settings
        error: ToolError | None
        message, error = receive(line, settings)

        if error is None and message.is_request and len(self._running) >= self._most:
            error = failure("busy")

        if error is not None:
            self._write(refuse_at_once(error, settings, message).body)
            return

        if message.id is not None:
            self._start(self._connection.exchange(message, line))
        elif message.method == "notifications/cancelled":
            self._cancel(message.params.get("requestId"))

        if (
            message.method in ("initialize", "resources/subscribe")
            and not message.modern
        ):
            self._open_session_stream(renew=message.method == "initialize")

    def _cancel(self, id: object) -> None:
        for exchange in list(self._running):
            if id is not None and exchange.message.request_id == id:
                exchange.cancel()

    def _open_session_stream(self, *, renew: bool) -> None:
        """A legacy client hears of changes without asking for a stream."""
        if self._session_stream in self._running:
            if not renew:
                return

            self._session_stream.cancel()

        action = self._state.runtime.server.open_session_stream
        message = Message(None, None, {}, {})
        self._session_stream = self._connection.exchange(message, b"", action)
        self._start(self._session_stream)

    def _start(self, exchange: Exchange) -> None:
        events = exchange.events()
        self._running.add(exchange)

        if exchange.message.method not in _IN_ORDER or self._step(exchange, events):
            spawn(partial(self._pump, exchange, events))

    def _pump(self, exchange: Exchange, events: Events[Reply]) -> None:
        while self._step(exchange, events):
            pass

    def _step(self, exchange: Exchange, events: Events[Reply]) -> bool:
        """Pass on one event. Gives whether there are more."""
        more = False

        try:
            try:
                event, more = next(events), True
            except StopIteration as end:
                event = end.value.body if exchange.message.is_request else None

            # A client that cancels has stopped listening for that request.
            if event and not exchange.cancelled:
                self._write(event)
        finally:
            if not more:
                self._running.discard(exchange)
                self._ended.set()

        return more

    def _write(self, message: bytes) -> None:
        try:
            with self._writing:
                self._output.write(message + b"\n")
                self._output.flush()
        except OSError:  # The client has gone.
            for exchange in list(self._running):
                exchange.cancel()


def _lines(source: BinaryIO) -> Iterator[bytes]:
    """Each line that isn't blank. Of one that is too long, just enough to show that."""
    limit = MAX_MESSAGE_BYTES + len(b"\r\n")
    read = partial(source.readline, limit)

    if is_patched():  # A blocking read would stop every greenlet.
        read = partial(gevent.get_hub().threadpool.apply, read)

    while line := read():
        if len(line) == limit and not line.endswith(b"\n"):
            while (rest := read()) and not rest.endswith(b"\n"):
                pass

            yield line
        elif line.strip(_BOM_AND_SPACE):
            yield line.rstrip(b"\r\n")
