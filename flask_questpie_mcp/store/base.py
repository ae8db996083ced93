"""The store interface. Any method may raise ``ToolError`` with the code ``busy``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from .rates import Rate

#: Called with each message of a topic, or ``None`` if messages may have been lost. It
#: runs in the delivering thread, so it must not block.
Listener = Callable[[bytes | None], None]


class Store(Protocol):
    def acquire(self, bucket: str, limit: int, /) -> Callable[[], None] | None:
        """Take one of a bucket's permits, without waiting.

        Return a function that releases it and never raises, or ``None`` if ``limit``
        permits are in use.
        """

    def throttle(self, bucket: str, rates: Sequence[Rate]) -> float | None:
        """Count a call against each rate in turn, stopping at one that it exceeds.

        Return the seconds until that rate's window ends, or ``None`` if it passes all.
        """

    def read(self, key: str) -> Mapping[str, str]:
        """Return the fields of a record. A missing or expired record has none."""

    def write(
        self, key: str, fields: Mapping[str, str | None], ttl: float | None = None
    ) -> None:
        """Set fields of a record atomically. ``None`` deletes a field.

        With ``ttl``, the whole record expires that many seconds from now.
        """

    def publish(self, topic: str, message: bytes) -> None:
        """Send a message to a topic's listeners, in every process."""

    def subscribe(self, topic: str, listener: Listener) -> Callable[[], None]:
        """Listen to a topic from now on. Return a function that unsubscribes."""
