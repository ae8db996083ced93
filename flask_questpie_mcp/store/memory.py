"""The store of a single process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf
from time import monotonic

from ..concurrency import Permits, PerProcess, native_lock
from ..settings import Settings
from .base import Listener
from .listeners import Listeners

_NO_RECORD: tuple[Mapping[str, str], float] = ({}, inf)
_FEW_RECORDS = 64


class MemoryStore:
    def __init__(self, settings: Settings) -> None:
        self._permits = Permits()
        self._listeners = PerProcess(Listeners)
        self._rate_limit = None

        # Records alone pass through a fork: a tool disabled at start-up stays so. Each
        # is its fields and its expiry, replaced whole so that reading takes no lock.
        self._records: dict[str, tuple[Mapping[str, str], float]] = {}
        self._writing = PerProcess(native_lock)
        self._sweep_at = _FEW_RECORDS

        if settings.rate_limit:
            from .rates import RateLimit

            self._rate_limit = RateLimit(settings.rate_limit)

    def acquire(self, bucket: str, limit: int) -> Callable[[], None] | None:
        return self._permits.acquire(bucket, limit)

    def throttle(self, bucket: str) -> float | None:
        return self._rate_limit.hit(bucket) if self._rate_limit else None

    def read(self, key: str) -> Mapping[str, str]:
        fields, expires = self._records.get(key, _NO_RECORD)
        return fields if expires == inf or monotonic() < expires else {}

    def write(
        self, key: str, fields: Mapping[str, str | None], ttl: float | None = None
    ) -> None:
        with self._writing.get():
            now = monotonic()
            old, expires = self._records.get(key, _NO_RECORD)

            if expires <= now:
                old, expires = _NO_RECORD

            new = {k: v for k, v in {**old, **fields}.items() if v is not None}

            if new:
                self._records[key] = (new, expires if ttl is None else now + ttl)
            else:
                self._records.pop(key, None)

            # Sweeping whenever the count has doubled costs a constant for each write.
            if len(self._records) >= self._sweep_at:
                self._records = {k: v for k, v in self._records.items() if now < v[1]}
                self._sweep_at = max(_FEW_RECORDS, 2 * len(self._records))

    def publish(self, topic: str, message: bytes) -> None:
        self._listeners.get().deliver(topic, message)

    def subscribe(self, topic: str, listener: Listener) -> Callable[[], None]:
        return self._listeners.get().add(topic, listener)
