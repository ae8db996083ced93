"""Permits that hold across processes, and expire when their process dies.

A bucket is a sorted set of lease ids, scored by expiry. Only Redis's clock is read, so
the workers' clocks needn't agree.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from ..concurrency import native_lock, unpatched
from ..errors import ToolError
from .redis_client import RedisClient

LEASE_SECONDS = 10
RENEW_SECONDS = 2

_CLOCK = f"""
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local ttl = {LEASE_SECONDS * 1000}
"""

# Idempotent, because a command may be sent twice.
_ACQUIRE = f"""{_CLOCK}
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
redis.call('ZREM', KEYS[1], ARGV[1])
if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[2]) then return 0 end
redis.call('ZADD', KEYS[1], now + ttl, ARGV[1])
redis.call('PEXPIRE', KEYS[1], ttl)
return 1
"""

# Returns the ids that Redis doesn't have. They may have just been released, so this
# must not add them.
_RENEW = f"""{_CLOCK}
local missing = {{}}
for i, key in ipairs(KEYS) do
    if redis.call('ZSCORE', key, ARGV[i]) then
        redis.call('ZADD', key, now + ttl, ARGV[i])
        redis.call('PEXPIRE', key, ttl)
    else
        table.insert(missing, ARGV[i])
    end
end
return missing
"""

_NO_LIMIT = 1 << 31

_start_native_thread = unpatched("_thread", "start_new_thread")
_native_sleep = unpatched("time", "sleep")


class Leases:
    """The leases of one process."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._started = native_lock()
        #: The bucket of each lease that is held, by id.
        self._held: dict[str, str] = {}
        #: Leases whose release failed, by id: the bucket, and when it expires.
        self._unreleased: dict[str, tuple[str, float]] = {}

    def acquire(self, key: str, limit: int) -> Callable[[], None] | None:
        self._start_renewing()
        id = secrets.token_hex(12)
        backing_off = self._client.backing_off

        try:
            acquired = self._client.execute("EVAL", _ACQUIRE, 1, key, id, limit)
        except ToolError:
            # A frozen Redis still runs the command when it resumes.
            if not backing_off:
                self._release_later(key, id)

            raise

        if not acquired:
            return None

        self._held[id] = key
        return partial(self._release, key, id)

    def renew(self) -> None:
        """Renew the held leases, and retry the releases that failed."""
        for id, (key, expires) in self._unreleased.copy().items():
            with suppress(ToolError):
                if monotonic() < expires:
                    self._client.execute("ZREM", key, id)

                del self._unreleased[id]

        if held := self._held.copy():
            with suppress(ToolError):
                keys = held.values()

                for id in self._client.execute("EVAL", _RENEW, len(keys), *keys, *held):
                    self._restore(id.decode())

    def _restore(self, id: str) -> None:
        """Count running work again, after Redis has lost its lease."""
        if key := self._held.get(id):
            self._client.execute("EVAL", _ACQUIRE, 1, key, id, _NO_LIMIT)

            if id not in self._held:
                self._release(key, id)

    def _release(self, key: str, id: str) -> None:
        self._held.pop(id, None)

        try:
            self._client.execute("ZREM", key, id)
        except ToolError:
            self._release_later(key, id)

    def _release_later(self, key: str, id: str) -> None:
        self._unreleased[id] = (key, monotonic() + LEASE_SECONDS)

    def _start_renewing(self) -> None:
        # A native thread even on gevent, where a handler that never yields would stop
        # a greenlet from renewing its lease.
        if self._started.acquire(blocking=False):
            try:
                _start_native_thread(_renew_forever, (weakref.ref(self),))
            except RuntimeError:
                self._started.release()
                raise


def _renew_forever(reference: weakref.ref[Leases]) -> None:
    while True:
        _native_sleep(RENEW_SECONDS)

        if (leases := reference()) is None:
            return

        leases.renew()
        del leases
