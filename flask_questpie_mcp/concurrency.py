"""Waiting and state that are right on threads and on gevent alike.

Nothing here patches anything. Each choice is made when it is needed, since a server
may fork, or patch, after the app was imported.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import gevent
import gevent.event
from gevent.monkey import get_original, is_module_patched

T = TypeVar("T")

#: Makes a lock of the operating system, patched or not. It suits threads and greenlets
#: at once, provided that nothing waits or does I/O while holding it.
native_lock: Callable[[], threading.Lock] = get_original("_thread", "allocate_lock")
_native_ident: Callable[[], int] = get_original("_thread", "get_ident")
#: Makes state that belongs to a thread of the operating system, not to a greenlet.
native_local: Callable[[], Any] = get_original("_thread", "_local")


def is_patched() -> bool:
    """Whether gevent has made this process's blocking calls cooperative."""
    return is_module_patched("socket")


def in_greenlet() -> bool:
    """Whether the caller is a gevent greenlet, which a process has even unpatched."""
    return isinstance(gevent.getcurrent(), gevent.Greenlet)


class Event:
    """Wakes one waiter from any thread or greenlet.

    Unlike ``threading.Event`` it is cleared by each wait, so the waiter must check
    again what it is waiting for.
    """

    __slots__ = ("_is_set", "_wake")

    def __init__(self) -> None:
        self._is_set = False
        self._wake: Callable[[], None] | None = None

    def set(self) -> None:
        self._is_set = True
        wake = self._wake

        if wake is not None:
            wake()

    def wait(self, seconds: float) -> None:
        """Return once the event is set, or after ``seconds``, and clear it."""
        if not self._is_set and seconds > 0:
            on_gevent = is_patched() or in_greenlet()
            sleeper = _GreenletSleeper() if on_gevent else _ThreadSleeper()
            self._wake = sleeper.wake

            if not self._is_set:
                sleeper.sleep(seconds)

            self._wake = None

        self._is_set = False


class _ThreadSleeper:
    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = native_lock()
        self._lock.acquire()

    def sleep(self, seconds: float) -> None:
        self._lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))

    def wake(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:
            pass  # Woken twice.


class _GreenletSleeper:
    __slots__ = ("_event", "_loop", "_thread")

    def __init__(self) -> None:
        self._event = gevent.event.Event()
        self._loop = gevent.get_hub().loop
        self._thread = _native_ident()

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)

    def wake(self) -> None:
        if _native_ident() == self._thread:
            self._event.set()
        else:
            self._loop.run_callback_threadsafe(self._event.set)


class PerProcess(Generic[T]):
    """A value that each process makes for itself, on first use.

    Threads, sockets and counts must not be inherited through ``fork``. Racing callers
    may each run the factory, but all get the same value, so it must start nothing.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()

        try:
            return self._values[pid]
        except KeyError:
            return self._values.setdefault(pid, self._factory())
