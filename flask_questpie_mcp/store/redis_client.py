"""A Redis client whose commands fail fast, whatever state Redis is in.

redis-py's pool takes locks that are wrong for a process that forks or is patched after
it was created, and its client retries for many seconds. So only its connections are
used.
"""

from __future__ import annotations

import weakref
from time import monotonic
from typing import Any

import redis
from redis.connection import parse_url

from ..concurrency import PerProcess, is_patched, native_local
from ..errors import ConfigurationError, ToolError, logger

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
