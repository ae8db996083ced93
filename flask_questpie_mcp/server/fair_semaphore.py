"""A queue for subscribers, since one change can wake a thousand of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from ..cancellation import Signal, watch
from ..concurrency import Event, native_lock
from ..errors import failure


@dataclass(eq=False)
class _Place:
    wakeup: Event = field(default_factory=Event)
    admitted: bool = False


class FairSemaphore:
    """Lets a few through at a time, in the order that they came."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._queue: deque[_Place] = deque()
        self._lock = native_lock()

    def enter(self, stop: Signal, seconds: float) -> Callable[[], None]:
        """Wait for a turn, and give the function that ends it."""
        with self._lock:
            if self._free:
                self._free -= 1
                return self._leave

            self._queue.append(place := _Place())

        forget, until = watch(stop, place.wakeup.set), monotonic() + seconds

        try:
            while not place.admitted:
                stop.check()

                if (left := until - monotonic()) <= 0:
                    raise failure("busy")

                place.wakeup.wait(left)
        except BaseException:
            self._give_up(place)
            raise
        finally:
            forget()

        return self._leave

    def _give_up(self, place: _Place) -> None:
        with self._lock:
            if not place.admitted:
                self._queue.remove(place)
                return

        self._leave()

    def _leave(self) -> None:
        with self._lock:
            if not self._queue:
                self._free += 1
                return

            place = self._queue.popleft()
            place.admitted = True

        place.wakeup.set()
