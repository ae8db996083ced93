"""The :class:`Store` interface, and the store that serves a single process.

Any method of a store may raise ``ToolError`` with the code ``busy``. Rate limits are
counted in fixed windows, which open at a bucket's first call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Protocol

from ..concurrency import Permits, PerProcess, native_lock
from ..errors import ConfigurationError, logger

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


_Record = tuple[Mapping[str, str], float]

_NO_RECORD: _Record = ({}, inf)
_MIN_SWEEP_SIZE = 64


class MemoryStore(Permits):
    def __init__(self) -> None:
        super().__init__()
        self._listeners = PerProcess(Listeners)

        # Only records survive a fork, so a tool disabled at start-up stays so. Each
        # is its fields and its expiry, replaced whole so that reading takes no lock.
        self._records: dict[str, _Record] = {}
        self._writing = PerProcess(native_lock)
        self._sweep_at = _MIN_SWEEP_SIZE

    def throttle(self, bucket: str, rates: Sequence[Rate]) -> float | None:
        with self._writing.get():
            now = monotonic()

            for rate in rates:
                fields, expires = self._get(key := rate.key(bucket))
                count = int(fields.get("count", 0))

                if count >= rate.amount:
                    return expires - now

                expires = min(expires, now + rate.seconds)
                self._set(key, {"count": str(count + 1)}, expires)

        return None

    def read(self, key: str) -> Mapping[str, str]:
        return self._get(key)[0] if key in self._records else {}

    def write(
        self, key: str, fields: Mapping[str, str | None], ttl: float | None = None
    ) -> None:
        with self._writing.get():
            old, expires = self._get(key)
            new = {k: v for k, v in {**old, **fields}.items() if v is not None}
            self._set(key, new, expires if ttl is None else monotonic() + ttl)

    def publish(self, topic: str, message: bytes) -> None:
        self._listeners.get().deliver(topic, message)

    def subscribe(self, topic: str, listener: Listener) -> Callable[[], None]:
        return self._listeners.get().add(topic, listener)

    def _get(self, key: str) -> _Record:
        record = self._records.get(key, _NO_RECORD)
        return record if monotonic() < record[1] else _NO_RECORD

    def _set(self, key: str, fields: Mapping[str, str], expires: float) -> None:
        if fields:
            self._records[key] = (fields, expires)
        else:
            self._records.pop(key, None)

        # Sweeping whenever the count has doubled costs a constant for each write.
        if len(self._records) >= self._sweep_at:
            now = monotonic()
            self._records = {k: v for k, v in self._records.items() if now < v[1]}
            self._sweep_at = max(_MIN_SWEEP_SIZE, 2 * len(self._records))


class Listeners:
    def __init__(self) -> None:
        self._lock = native_lock()
        self._topics: dict[str, dict[object, Listener]] = {}

    def __bool__(self) -> bool:
        return bool(self._topics)

    def add(self, topic: str, listener: Listener) -> Callable[[], None]:
        """Add a listener, and return a function that removes it."""
        key = object()

        def remove() -> None:
            with self._lock:
                listeners = self._topics.get(topic, {})

                if listeners.pop(key, None) is not None and not listeners:
                    del self._topics[topic]

        with self._lock:
            self._topics.setdefault(topic, {})[key] = listener

        return remove

    def deliver(self, topic: str, message: bytes) -> None:
        with self._lock:
            listeners = list(self._topics.get(topic, {}).values())

        _notify(listeners, message)

    def report_gap(self) -> None:
        """Notify every listener that messages may have been lost."""
        with self._lock:
            listeners = [
                each for topic in self._topics.values() for each in topic.values()
            ]

        _notify(listeners, None)


def _notify(listeners: Iterable[Listener], message: bytes | None) -> None:
    for listener in listeners:
        try:
            listener(message)
        except Exception:
            logger.exception("A listener failed.")


@dataclass(frozen=True)
class Rate:
    amount: int
    seconds: int

    def key(self, bucket: str) -> str:
        """Return the name of a bucket's counter."""
        return f"rate:{self.amount}/{self.seconds * 1000}:{bucket}"


def parse_rates(text: str | None) -> list[Rate]:
    """Parse ``MCP_RATE_LIMIT``."""
    if not text:
        return []

    from limits import parse_many

    try:
        rates = {Rate(item.amount, item.get_expiry()) for item in parse_many(text)}
    except ValueError:
        rates = set()

    if not rates or not all(rate.amount for rate in rates):
        raise ConfigurationError(
            "MCP_RATE_LIMIT must be a rate above zero, such as '120/minute' or"
            f" '5/second; 1000/day', not {text!r}."
        )

    # Shortest first, so that a refused burst doesn't use up the day's calls.
    return sorted(rates, key=lambda rate: (rate.seconds, rate.amount))
