"""The state of one call, shared by the worker that runs it and whoever waits for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from ..cancellation import Deadline
from ..concurrency import Event, native_lock
from ..context import Context, Transport
from ..features.operation import Arguments, Result

_OUTBOX_BYTES = 1 << 20


class Outbox:
    """Notifications on their way to the client.

    A handler never waits for a slow client, and never fills memory either: past a
    mebibyte, the oldest notifications give way.
    """

    def __init__(self) -> None:
        self._messages: deque[bytes] = deque()
        self._size = 0
        self._lock = native_lock()

    def put(self, message: bytes) -> None:
        with self._lock:
            self._messages.append(message)
            self._size += len(message)

            while self._size > _OUTBOX_BYTES and len(self._messages) > 1:
                self._size -= len(self._messages.popleft())

    def drain(self) -> deque[bytes]:
        with self._lock:
            messages, self._messages, self._size = self._messages, deque(), 0

        return messages


class Call:
    """The protocol adds the message and the client to this."""

    #: Set once the caller is known, with the name under which its calls are counted.
    context: Context
    bucket: str
    #: What logs and diagnostics name the call: never text that the caller chose.
    operation = "unknown"
    clearance: Any = None
    outbox: Outbox | None = None
    has_permit = False
    succeeded = False

    def __init__(
        self,
        transport: Transport,
        request_id: str | int | None,
        correlation_id: str,
        signal: Deadline,
    ) -> None:
        self.transport = transport
        self.request_id = request_id
        self.correlation_id = correlation_id
        self.signal = signal
        #: Rung when there is something for the waiting side to see.
        self.wakeup = Event()
        #: Run last first when the work ends, however late. None of them may raise.
        self.cleanups: list[Callable[[], object]] = []

    def notify(self, message: bytes) -> None:
        if self.outbox is None:
            self.outbox = Outbox()

        self.outbox.put(message)
        self.wakeup.set()

    def end(self) -> None:
        """Give back all that the work held."""
        while self.cleanups:
            self.cleanups.pop()()

        # It refers to the call, so the request would wait for the cycle collector.
        if hasattr(self, "context"):
            del self.context

    def is_abandoned(self) -> bool:
        """Whether the client has withdrawn the call by going away."""
        return False

    def vet(self, arguments: Arguments) -> None:
        """Check what may be checked only once the caller is known to have access."""

    def encode(self, result: Result) -> bytes:
        """The whole result, as it will be sent."""
        raise NotImplementedError
