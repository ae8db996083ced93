"""Every topic of an app, over one Redis channel and one connection for each process.

Listening to a topic then costs no round trip, which matters since each call of a legacy
session listens for its cancellation.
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
from .link import FAILURES, REST_SECONDS, TIMEOUT_SECONDS, Link, unavailable
from .listeners import Listeners

#: After this much silence Redis is pinged, and after as much again it is given up.
_QUIET_SECONDS = 2.0

#: How long the connection outlives its last listener.
_LINGER_SECONDS = 30.0

_decode = msgspec.msgpack.Decoder(tuple[str, bytes]).decode


class Channel:
    """The listeners of one process."""

    def __init__(self, link: Link, name: str) -> None:
        self._link = link
        self._name = name
        self._listeners = Listeners()
        self._lock = native_lock()
        self._reading = False
        self._live = False
        self._wanted_at = 0.0
        #: Subscribers who wait for the outcome of the next attempt to connect.
        self._waiting: set[Event] = set()

    def publish(self, topic: str, message: bytes) -> None:
        self._link.run("PUBLISH", self._name, msgspec.msgpack.encode((topic, message)))

    def subscribe(self, topic: str, listener: Listener) -> Callable[[], None]:
        wakeup = Event()

        with self._lock:
            self._wanted_at = monotonic()
            live, start, self._reading = self._live, not self._reading, True

            if not live:
                self._waiting.add(wakeup)

        if start:
            try:
                spawn(self._read)
            except RuntimeError:  # The system has no thread to give.
                self._reading = False
                raise

        if not live:
            wakeup.wait(2 * TIMEOUT_SECONDS)

            if not self._live:
                raise unavailable()

        return self._listeners.add(topic, listener)

    def _read(self) -> None:
        while True:
            connection = self._link.new_connection()

            try:
                connection.send_command("SUBSCRIBE", self._name)
                connection.read_response()
                # Only now, so that whatever a listener reads afresh can't go stale.
                self._listeners.report_gap()
                self._announce(live=True)
                return self._relay(connection)
            except FAILURES as error:
                if isinstance(error, redis.ResponseError):
                    # Commands may well work, so nothing else would tell of this.
                    logger.error("Redis refused the channel %s: %s", self._name, error)
                elif self._live and self._listeners:
                    logger.error("Lost the messages from Redis: %s", error)

                self._announce(live=False)
            finally:
                connection.disconnect()

            if self._retire(after=2 * TIMEOUT_SECONDS):
                return

            Event().wait(REST_SECONDS)

    def _relay(self, connection: Any) -> None:
        """Deliver messages until nobody wants them."""
        pinged = False

        while not self._retire(after=_LINGER_SECONDS):
            # The second look is for gevent, where another greenlet may use up the time.
            if connection.can_read(_QUIET_SECONDS) or connection.can_read(0):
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

    def _announce(self, *, live: bool) -> None:
        with self._lock:
            self._live = live
            waiting, self._waiting = self._waiting, set()

        for wakeup in waiting:
            wakeup.set()

    def _retire(self, *, after: float) -> bool:
        with self._lock:
            if self._listeners or monotonic() < self._wanted_at + after:
                return False

            self._reading = self._live = False
            return True
