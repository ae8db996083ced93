"""Every topic of an app, over one Redis channel and one connection for each process.

Listening to a topic then costs no round trip, which matters because each call of a
legacy session listens for its cancellation.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec
import redis

from ..concurrency import Event, native_lock
from ..errors import logger
from ..workers import spawn
from .base import Listener
from .listeners import Listeners
from .redis_client import (
    BACKOFF_SECONDS,
    REDIS_ERRORS,
    TIMEOUT_SECONDS,
    RedisClient,
    unavailable,
)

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
