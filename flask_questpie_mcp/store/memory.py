"""The in-memory store, for a single process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import inf
from time import monotonic

from ..concurrency import Permits, PerProcess, native_lock
from .base import Listener
from .listeners import Listeners
from .rates import Rate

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
