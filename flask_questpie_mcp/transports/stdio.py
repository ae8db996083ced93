"""Serve MCP on a pair of byte streams, one message per line.

:func:`claim_stdin` and :func:`claim_stdout` reserve the standard streams for the
protocol, whatever the app prints or runs.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from io import BufferedReader
from typing import BinaryIO

from ..concurrency import Event, is_patched, spawn
from ..config import MAX_MESSAGE_BYTES
from ..errors import ToolError
from ..protocol.messages import (
    Message,
    Reply,
    error_reply,
    parse_message,
    recover_message,
    too_large,
)
from ..server.call import Call, Client
from ..server.methods import dispatch, open_session_stream
from ..server.supervisor import Events, supervise

# These must take effect before the next line is read.
_IN_ORDER = (
    None,
    "initialize",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
    "subscriptions/listen",
)
_MAX_LINE_BYTES = MAX_MESSAGE_BYTES + len(b"\r\n")
_BOM_AND_SPACE = b"\xef\xbb\xbf \t\r\n"


class StdioServer:
    def __init__(self, client: Client, output: BinaryIO) -> None:
        self._client = client
        self._endpoint = endpoint = client.endpoint
        self._output = output
        self._writing = threading.Lock()
        self._running: set[Call] = set()
        self._ended = Event()
        self._session_stream: Call | None = None
        # Replies wait for a client that doesn't read, and so hold no permit.
        self._max_calls = (
            2 * endpoint.concurrency.process + client.stream_limits().process
        )
        endpoint.serves_stdio = True

    def serve(self, source: BinaryIO) -> None:
        """Answer every line, and return when the input and all calls have ended."""
        for message in _read_messages(source, self._endpoint.settings.max_value_nodes):
            self._receive(message)

        for call in list(self._running):
            call.waiting.cancel()

        while self._running:
            self._ended.wait(60)

    def _receive(self, message: Message) -> None:
        settings = self._endpoint.settings
        error: ToolError | None = message.error

        if (
            error is None
            and message.is_request
            and len(self._running) >= self._max_calls
        ):
            error = ToolError(
                f"You have {self._max_calls} requests open, which is the limit. Read"
                " their replies before you send more.",
                "busy",
            )

        if error is not None:
            self._write(error_reply(error, message, settings).body)
            return

        if message.id is not None:
            self._start(Call(self._client, message, dispatch))
        elif message.method == "notifications/cancelled":
            self._cancel(message.params.get("requestId"))

        if (
            message.method in ("initialize", "resources/subscribe")
            and not message.modern
        ):
            self._open_session_stream(renew=message.method == "initialize")

    def _cancel(self, id: object) -> None:
        for call in list(self._running):
            if id is not None and call.message.request_id == id:
                call.cancel()

    def _open_session_stream(self, *, renew: bool) -> None:
        """A legacy client is notified of changes without asking for a stream."""
        if self._session_stream in self._running:
            if not renew:
                return

            self._session_stream.cancel()

        # With no method it is one of '_IN_ORDER', so it misses no change.
        message = Message(method=None)
        self._session_stream = Call(self._client, message, open_session_stream)
        self._start(self._session_stream)

    def _start(self, call: Call) -> None:
        events = supervise(call)
        self._running.add(call)

        if call.message.method not in _IN_ORDER or self._step(call, events):
            spawn(partial(self._pump, call, events))

    def _pump(self, call: Call, events: Events[Reply]) -> None:
        while self._step(call, events):
            pass

    def _step(self, call: Call, events: Events[Reply]) -> bool:
        """Send one event. Return whether there are more."""
        more = False

        try:
            try:
                event, more = next(events), True
            except StopIteration as end:
                event = end.value.body if call.message.is_request else None

            # A client that cancels has stopped listening for that request.
            if event and not call.cancelled:
                self._write(event)
        finally:
            if not more:
                self._running.discard(call)
                self._ended.set()

        return more

    def _write(self, message: bytes) -> None:
        try:
            with self._writing:
                self._output.write(message + b"\n")
                self._output.flush()
        except OSError:  # The client has gone.
            for call in list(self._running):
                call.cancel()


def _read_messages(source: BinaryIO, max_value_nodes: int) -> Iterator[Message]:
    """Yield a message for each line that isn't blank."""
    read = partial(source.readline, _MAX_LINE_BYTES)

    if is_patched():  # A blocking read would stop every greenlet.
        import gevent

        read = partial(gevent.get_hub().threadpool.apply, read)

    while line := read():
        if len(line) == _MAX_LINE_BYTES and not line.endswith(b"\n"):
            yield recover_message(_long_line(line, read), too_large())
        elif line.strip(_BOM_AND_SPACE):
            message = parse_message(line.rstrip(b"\r\n"), max_value_nodes)

            # Only the id tells the client which of its requests has failed.
            if message.error and message.id is None and not message.method:
                message = recover_message([line], message.error)

            yield message


def _long_line(piece: bytes, read: Callable[[], bytes]) -> Iterator[bytes]:
    yield piece

    while not piece.endswith(b"\n") and (piece := read()):
        yield piece


@contextmanager
def claim_stdout() -> Iterator[BinaryIO]:
    """Yield the real stdout, and redirect all other output to stderr."""
    stdout = sys.stdout
    stdout.flush()

    with redirect_stdout(sys.stderr):
        if stdout is not sys.__stdout__:  # Captured, as by Click's test runner.
            yield stdout.buffer
            return

        # Descriptor 1 itself moves, for C libraries and for child processes. It never
        # moves back, since work that outlives its deadline may still print.
        output = open(os.dup(1), "wb")
        os.dup2(2, 1)

        try:
            yield output
        finally:
            with suppress(BrokenPipeError):
                output.close()


@contextmanager
def claim_stdin() -> Iterator[BinaryIO]:
    """Yield the real stdin, and keep child processes from reading it."""
    if sys.stdin is not sys.__stdin__:
        yield sys.stdin.buffer
        return

    # Only the raw file is closed: a buffer would first wait for a read in progress.
    with open(os.dup(0), "rb", buffering=0) as source:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

        yield BufferedReader(source)
