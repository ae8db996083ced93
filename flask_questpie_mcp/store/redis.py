"""The Redis store, shared between processes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from math import ceil

import msgspec

from ..concurrency import PerProcess
from ..settings import Settings
from .base import Listener
from .channel import Channel
from .leases import Leases
from .rates import Rate
from .redis_client import RedisClient

# Each key is a window; the arguments are each window's calls and milliseconds.
_THROTTLE = """
for i, key in ipairs(KEYS) do
    local count = redis.call('INCR', key)
    if count == 1 then redis.call('PEXPIRE', key, ARGV[2 * i]) end
    if count > tonumber(ARGV[2 * i - 1]) then return redis.call('PTTL', key) end
end
"""

# The arguments are the milliseconds to live or '', then triples: verb, field, value.
_WRITE = """
for i = 2, #ARGV, 3 do
    if ARGV[i] == 'set' then
        redis.call('HSET', KEYS[1], ARGV[i + 1], ARGV[i + 2])
    else
        redis.call('HDEL', KEYS[1], ARGV[i + 1])
    end
end
if ARGV[1] ~= '' then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
"""


class RedisStore:
    def __init__(self, uri: str, settings: Settings) -> None:
        client = self._client = RedisClient(uri)
        app = sha256(msgspec.json.encode([settings.name, settings.public_url]))
        prefix = self._prefix = f"questpie-mcp:v1:{app.hexdigest()[:16]}"
        self._leases = PerProcess(lambda: Leases(client))
        # Channels, unlike keys, are shared by all of a server's databases.
        self._channel = PerProcess(
            lambda: Channel(client, f"{prefix}:{client.database}")
        )

    def acquire(self, bucket: str, limit: int) -> Callable[[], None] | None:
        return self._leases.get().acquire(f"{self._prefix}:permits:{bucket}", limit)

    def throttle(self, bucket: str, rates: Sequence[Rate]) -> float | None:
        keys = [f"{self._prefix}:{rate.key(bucket)}" for rate in rates]
        sizes = [n for rate in rates for n in (rate.amount, rate.seconds * 1000)]
        left = self._client.execute("EVAL", _THROTTLE, len(keys), *keys, *sizes)
        return None if left is None else float(left / 1000)

    def read(self, key: str) -> Mapping[str, str]:
        reply = self._client.execute("HGETALL", f"{self._prefix}:record:{key}")
        texts = [each.decode(errors="surrogatepass") for each in reply]
        return dict(zip(texts[::2], texts[1::2], strict=True))

    def write(
        self, key: str, fields: Mapping[str, str | None], ttl: float | None = None
    ) -> None:
        arguments = ["" if ttl is None else str(ceil(ttl * 1000))]

        for name, value in fields.items():
            arguments += ("delete", name, "") if value is None else ("set", name, value)

        self._client.execute(
            "EVAL", _WRITE, 1, f"{self._prefix}:record:{key}", *arguments
        )

    def publish(self, topic: str, message: bytes) -> None:
        self._channel.get().publish(topic, message)

    def subscribe(self, topic: str, listener: Listener) -> Callable[[], None]:
        return self._channel.get().subscribe(topic, listener)
