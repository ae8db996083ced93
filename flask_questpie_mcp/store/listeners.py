"""The listeners of each topic, within one process."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..concurrency import native_lock
from ..errors import logger
from .base import Listener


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
