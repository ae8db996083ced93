"""Collects changes from the store's topics, for one subscriber."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..concurrency import Event, native_lock
from ..errors import ToolError
from ..protocol.notifications import Subscription

#: Topics. A message on the second is the URI of the resource that changed.
PROMPTS = "prompts"
RESOURCES = "resources"


class PendingChanges:
    """The changes that a subscriber has not been sent yet.

    Each list or URI is recorded once, however often it changes, so a subscriber that
    doesn't read takes no more memory than one that does.
    """

    def __init__(self, subscription: Subscription) -> None:
        self.wakeup = Event()
        #: Whether the session's subscriptions in the store may differ from these.
        self.stale = False
        self._lock = native_lock()
        self._watched = set(subscription.uris)
        self._lists: set[str] = set()
        self._uris: set[str] = set()

    def on_list(self, topic: str, message: bytes | None) -> None:
        with self._lock:
            self._lists.add(topic)

        self.wakeup.set()

    def on_resource(self, message: bytes | None) -> None:
        with self._lock:
            # After a gap, anything may have changed.
            changed = self._watched & (
                self._watched if message is None else {message.decode()}
            )
            self._uris |= changed

        if changed:
            self.wakeup.set()

    def on_session(self, message: bytes | None) -> None:
        # Watched at once, since its first change may come before the reload.
        with self._lock:
            if message:
                self._watched.add(message.decode())

        self.stale = True
        self.wakeup.set()

    def reload(self, read: Callable[[], set[str]]) -> None:
        with self._lock:
            self.stale, before = False, set(self._watched)

        try:
            current = read()
        except ToolError:
            self.stale = True
            raise

        with self._lock:
            self._watched = (self._watched - before) | current
            self._uris &= self._watched

    @contextmanager
    def take(self) -> Iterator[tuple[list[str], list[str]]]:
        """Take the lists and URIs that changed. They are put back on a failure."""
        with self._lock:
            lists, uris = sorted(self._lists), sorted(self._uris)
            self._lists, self._uris = set(), set()

        try:
            yield lists, uris
        except ToolError:
            with self._lock:
                self._lists.update(lists)
                self._uris.update(uris)

            raise
