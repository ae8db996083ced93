"""How work learns that it should stop. Work is told, never killed."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from time import monotonic

from .concurrency import Event, native_lock
from .errors import failure


class Signal:
    """Says whether work should stop. Any thread or greenlet may use it."""

    __slots__ = ("_expires", "_lock", "_reason", "_watchers")

    def __init__(self) -> None:
        self._expires = inf
        self._reason: str | None = None
        self._lock = native_lock()
        self._watchers: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        """Whether the work was cancelled, or its deadline has passed."""
        return self._reason is not None or monotonic() >= self._expires

    @property
    def remaining(self) -> float | None:
        """Seconds until the deadline, or ``None`` if there is none."""
        if self._reason is not None:
            return 0.0

        return None if self._expires == inf else max(0.0, self._expires - monotonic())

    def cancel(self) -> None:
        """Ask the work to stop."""
        with self._lock:
            if self._reason is None:
                self._reason = "timeout" if self.cancelled else "cancelled"

            watchers, self._watchers = self._watchers, []

        for watcher in watchers:
            watcher()

    def check(self) -> None:
        """Raise ``ToolError`` (``timeout`` or ``cancelled``) if work should stop."""
        if self._reason is not None or monotonic() >= self._expires:
            self.cancel()
            raise failure(self._reason or "cancelled")

    def wait(self, seconds: float | None = None) -> bool:
        """Sleep, but wake as soon as the work should stop. Gives ``cancelled``."""
        until = min(self._expires, inf if seconds is None else monotonic() + seconds)
        wakeup = Event()
        forget = watch(self, wakeup.set)

        try:
            while not self.cancelled and (left := until - monotonic()) > 0:
                wakeup.wait(min(left, 3600))
        finally:
            forget()

        return self.cancelled


def watch(signal: Signal, watcher: Callable[[], object]) -> Callable[[], None]:
    """Call ``watcher`` once when ``signal`` fires, and give a function to undo this.

    The watcher runs in whoever fires the signal, so it must not block or raise.
    """

    def forget() -> None:
        with signal._lock:
            if watcher in signal._watchers:
                signal._watchers.remove(watcher)

    with signal._lock:
        if signal._reason is None:
            signal._watchers.append(watcher)
            return forget

    watcher()
    return forget


class Deadline(Signal):
    """The signal of one call, which also settles the race between stop and commit.

    Once ``cancel()`` has returned, ``may_have_committed`` never changes.
    """

    __slots__ = ("may_have_committed",)

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._expires = monotonic() + seconds
        self.may_have_committed = False

    def allow_commit(self) -> bool:
        """Record that a commit begins, unless the call should have stopped."""
        with self._lock:
            if self.cancelled:
                return False

            self.may_have_committed = True
            return True
