"""The store that processes share, which fails fast whatever state Redis is in.

:class:`RedisClient` uses only redis-py's connections. Its pool takes locks that are
wrong for a process that forks or is patched after it was created, and its client
retries for many seconds. A command that fails raises ``busy``. For a moment afterwards
others fail without being sent, and then one caller finds out whether Redis is back. A
command may be sent twice, if Redis has closed an idle connection.

:class:`Leases` are permits that hold across processes, and expire when their process
dies. A bucket is a sorted set of lease ids, scored by expiry. Only Redis's clock is
read, so the workers' clocks needn't agree. A native thread renews them even on gevent,
where a handler that never yields would stop a greenlet from doing so.

:class:`Channel` carries every topic of an app, over one Redis channel and one
connection for each process. Listening to a topic then costs no round trip, which
matters because each call of a legacy session listens for its cancellation. After a
reconnect, listeners are told that messages may have been lost.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from math import ceil
from time import monotonic
from typing import Any

import msgspec
import redis
from redis.connection import parse_url

from ..concurrency import (
    Event,
    PerProcess,
    is_patched,
    native_local,
    native_lock,
    spawn,
    unpatched,
)
from ..config import Settings
from ..errors import ConfigurationError, ToolError, logger
from .memory import Listener, Listeners, Rate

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
    """The store of ``MCP_STORAGE_URI``.

    Its keys and its channel start with ``questpie-mcp:v1:`` and a hash of the app's
    name and public URL. A tool call makes three round trips, and one more each for a
    rate limit and for a session. Looking up the host is bounded only by the call's
    deadline. ``?ssl_cert_reqs=none`` turns off the checks of the certificate and its
    host name.
    """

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


#: For connecting, and for each reply. A call that waits out both is still ``busy``
#: within two seconds.
TIMEOUT_SECONDS = 0.75

#: After a failure, commands fail for this long without being sent.
BACKOFF_SECONDS = 0.5

#: What a command can raise.
REDIS_ERRORS = (redis.RedisError, OSError)


def unavailable() -> ToolError:
    return ToolError("The server can't reach its store. Try again shortly.", "busy")


class RedisClient:
    def __init__(self, uri: str) -> None:
        self._idle: PerProcess[_Pool] = PerProcess(_Pool)
        self._idle_by_thread = PerProcess(native_local)
        self._retry_at: float | None = None

        try:
            options = parse_url(uri)  # type: ignore[no-untyped-call]
            self._class = options.pop("connection_class", redis.Connection)
            self._options = {
                "socket_timeout": TIMEOUT_SECONDS,
                "socket_connect_timeout": TIMEOUT_SECONDS,
                **(_tls_defaults(options) if uri.startswith("rediss") else {}),
                **options,
                "protocol": 2,
                "decode_responses": False,
                "encoding_errors": "surrogatepass",
            }
            self.database = int(self.new_connection().db)
        except (TypeError, ValueError, redis.RedisError):
            # The cause may quote the password.
            raise ConfigurationError(
                "MCP_STORAGE_URI has a port or an option that redis-py's connections"
                " don't take. Write it as 'redis://:password@host:6379/0', with the"
                " password percent-encoded."
            ) from None

    def new_connection(self) -> Any:
        """Return an unpooled connection. It connects when it is first used."""
        return self._class(**self._options)

    @property
    def backing_off(self) -> bool:
        """Whether a command would fail now without being sent."""
        until = self._retry_at
        return until is not None and monotonic() < until

    def execute(self, *command: str | bytes | int) -> Any:
        """Return a command's reply, or raise ``busy``. It may be sent twice."""
        if self._retry_at is not None:
            if self.backing_off:
                raise unavailable()

            # One caller finds out whether Redis is back. The others don't wait for it.
            self._retry_at = monotonic() + 2 * TIMEOUT_SECONDS

        try:
            reply = self._send(command)
        except redis.ResponseError as error:
            # Such as a write when memory is full. Other commands may still work.
            logger.error("Redis refused a command, so the call is busy: %s", error)
            self._retry_at = None
            raise unavailable() from None
        except REDIS_ERRORS as error:
            if self._retry_at is None:
                logger.error("Redis failed, so calls are busy: %s", error)

            self._retry_at = monotonic() + BACKOFF_SECONDS
            raise unavailable() from None

        if self._retry_at is not None:
            self._retry_at = None
            logger.warning("Redis is reachable again.")

        return reply

    def _send(self, command: tuple[str | bytes | int, ...]) -> Any:
        idle = self._idle_connections()

        try:
            connection = idle.pop()
        except IndexError:
            return _round_trip(self.new_connection(), command, idle)

        try:
            return _round_trip(connection, command, idle)
        except redis.ConnectionError:
            # Redis may have closed the connection while it was idle. Reconnect.
            return _round_trip(connection, command, idle)

    def _idle_connections(self) -> list[Any]:
        if not is_patched():
            return self._idle.get().connections

        # A gevent socket works only in the thread that opened it.
        own: list[Any] = self._idle_by_thread.get().__dict__.setdefault("idle", [])
        return own


def _tls_defaults(options: dict[str, Any]) -> dict[str, Any]:
    # redis-py 5 doesn't check the host name by default, and if asked to, it fails
    # where the URI turns off certificate checks.
    return {"ssl_check_hostname": options.get("ssl_cert_reqs") != "none"}


class _Pool:
    """Idle connections. They are closed when the app is garbage collected."""

    def __init__(self) -> None:
        self.connections: list[Any] = []
        weakref.finalize(self, _disconnect, self.connections).atexit = False


def _disconnect(connections: list[Any]) -> None:
    for connection in connections:
        connection.disconnect()


def _round_trip(connection: Any, command: tuple[object, ...], idle: list[Any]) -> Any:
    try:
        connection.send_command(*command)

        try:
            reply = connection.read_response(disconnect_on_error=False)
        except redis.TimeoutError:
            # On gevent, time also runs out when another greenlet held the process.
            if not connection.can_read(0):
                raise

            reply = connection.read_response()
    except BaseException:
        connection.disconnect()
        raise

    idle.append(connection)
    return reply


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


#: Ping after this much silence, and reconnect after as much again.
_PING_SECONDS = 2.0

#: How long the connection outlives its last listener.
_LINGER_SECONDS = 30.0

_decode = msgspec.msgpack.Decoder(tuple[str, bytes]).decode


class Channel:
    """The listeners of one process."""

    def __init__(self, client: RedisClient, name: str) -> None:
        self._client = client
        self._name = name
        self._listeners = Listeners()
        self._lock = native_lock()
        self._reading = False
        self._connected = False
        self._subscribed_at = 0.0
        #: Subscribers who wait for the outcome of the next attempt to connect.
        self._waiting: set[Event] = set()

    def publish(self, topic: str, message: bytes) -> None:
        self._client.execute(
            "PUBLISH", self._name, msgspec.msgpack.encode((topic, message))
        )

    def subscribe(self, topic: str, listener: Listener) -> Callable[[], None]:
        wakeup = Event()

        with self._lock:
            self._subscribed_at = monotonic()
            connected, start, self._reading = self._connected, not self._reading, True

            if not connected:
                self._waiting.add(wakeup)

        if start:
            try:
                spawn(self._read)
            except RuntimeError:  # No new thread can be started.
                self._reading = False
                raise

        if not connected:
            wakeup.wait(2 * TIMEOUT_SECONDS)

            if not self._connected:
                raise unavailable()

        return self._listeners.add(topic, listener)

    def _read(self) -> None:
        while True:
            connection = self._client.new_connection()

            try:
                connection.send_command("SUBSCRIBE", self._name)
                connection.read_response()
                # After subscribing, so that what a listener reloads can't go stale.
                self._listeners.report_gap()
                self._set_connected(connected=True)
                return self._receive(connection)
            except REDIS_ERRORS as error:
                if isinstance(error, redis.ResponseError):
                    # Commands may still work, so nothing else would report this.
                    logger.error("Redis refused the channel %s: %s", self._name, error)
                elif self._connected and self._listeners:
                    logger.error("Lost the messages from Redis: %s", error)

                self._set_connected(connected=False)
            finally:
                connection.disconnect()

            if self._stop_if_unused(after=2 * TIMEOUT_SECONDS):
                return

            Event().wait(BACKOFF_SECONDS)

    def _receive(self, connection: Any) -> None:
        """Deliver messages until there has been no listener for a while."""
        pinged = False

        while not self._stop_if_unused(after=_LINGER_SECONDS):
            # Check twice: on gevent, another greenlet may have used up the time.
            if connection.can_read(_PING_SECONDS) or connection.can_read(0):
                kind, *_, payload = connection.read_response()
                pinged = False

                if kind == b"message":
                    self._deliver(payload)
            elif pinged:
                raise redis.TimeoutError("No reply to a ping.")
            else:
                connection.send_command("PING", check_health=False)
                pinged = True

    def _deliver(self, payload: bytes) -> None:
        try:
            topic, message = _decode(payload)
        except (ValueError, msgspec.DecodeError):
            logger.warning("Ignored a foreign message on the channel %s.", self._name)
        else:
            self._listeners.deliver(topic, message)

    def _set_connected(self, *, connected: bool) -> None:
        with self._lock:
            self._connected = connected
            waiting, self._waiting = self._waiting, set()

        for wakeup in waiting:
            wakeup.set()

    def _stop_if_unused(self, *, after: float) -> bool:
        with self._lock:
            if self._listeners or monotonic() < self._subscribed_at + after:
                return False

            self._reading = self._connected = False
            return True
