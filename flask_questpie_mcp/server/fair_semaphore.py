"""A queue for subscribers, because one change can wake a thousand of them."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic

from ..concurrency import Event, Permits, Release, Signal, watch
from ..errors import failure


class FairSemaphore:
    """Permits that can be waited for, and are handed out in order of arrival."""

    def __init__(self, limit: int) -> None:
        self._acquire = partial(Permits().acquire, "", limit)
        self._waiting: deque[Event] = deque()

    def acquire(self, stop: Signal, seconds: float) -> Release:
        """Wait for a permit. Raise ``ToolError`` after ``seconds``, or at ``stop``."""
        wakeup, until = Event(), monotonic() + seconds
        unwatch = watch(stop, wakeup.set)
        self._waiting.append(wakeup)

        try:
            while not (release := self._waiting[0] is wakeup and self._acquire()):
                stop.check()

                if (left := until - monotonic()) <= 0:
                    raise failure("busy")

                wakeup.wait(left)
        finally:
            unwatch()
            self._waiting.remove(wakeup)
            self._wake_next()

        return partial(self._release, release)

    def _release(self, release: Release) -> None:
        release()
        self._wake_next()

    def _wake_next(self) -> None:
        with suppress(IndexError):
            self._waiting[0].set()
