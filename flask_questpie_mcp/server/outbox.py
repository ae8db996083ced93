"""Notifications on their way from a handler to its client."""

from __future__ import annotations

from collections import deque

from ..concurrency import native_lock

_MAX_BYTES = 1 << 20


class Outbox:
    """A handler never waits for a slow client, and never fills memory either.

    Past a mebibyte, the oldest notifications are dropped.
    """

    def __init__(self) -> None:
        self._messages: deque[bytes] = deque()
        self._size = 0
        self._lock = native_lock()

    def put(self, message: bytes) -> None:
        with self._lock:
            self._messages.append(message)
            self._size += len(message)

            while self._size > _MAX_BYTES and len(self._messages) > 1:
                self._size -= len(self._messages.popleft())

    def drain(self) -> deque[bytes]:
        with self._lock:
            messages, self._messages, self._size = self._messages, deque(), 0

        return messages
