"""Permits, signals and workers that behave the same on threads and on gevent.

Nothing here patches anything or imports gevent first. Each choice is made when it is
needed, because a server may fork or patch after the app was imported. Locks are the
operating system's own, so nothing may wait or do I/O while it holds one.

**The commit race.** A call's :class:`Deadline` is stopped by one thread while another
may be about to commit. ``cancel()`` and ``allow_commit()`` take the same lock, so one
of them comes first. Either the commit is refused, or ``may_have_committed`` is set
before ``cancel()`` returns. So a call that is reported as stopped without that flag
can't commit later.

**Permits.** :class:`FairSemaphore` limits the calls in a process, and each caller's
share of them. A request takes a permit before anyone knows whose it is, and claims it
once the caller is known. A request that finds an unclaimed permit in its way waits a
moment, since the holder may turn out to have a bad token or to be over its share.
Releasing a permit twice does nothing.

**Workers.** :func:`spawn` runs a job in a greenlet if gevent has patched the process,
and otherwise in a daemon thread. Both kinds are reused, since a new one's stack costs
more than a small call. A worker is never killed: a :class:`Signal` asks it to stop.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from math import inf
from time import monotonic
from typing import Any, Generic, TypeVar

from .errors import ToolError, failure, logger

T = TypeVar("T")

#: Releases a permit. It never raises, and calling it again does nothing.
ReleasePermit = Callable[[], None]


def unpatched(module: str, name: str) -> Any:
    """Return a standard library attribute as it was before gevent patched it."""
    if "gevent.monkey" not in sys.modules:
        return getattr(import_module(module), name)

    import gevent.monkey

    return gevent.monkey.get_original(module, name)


#: Create an operating system lock. It suits threads and greenlets at once, as long as
#: nothing waits or does I/O while holding it.
native_lock: Callable[[], threading.Lock] = unpatched("_thread", "allocate_lock")
#: Create state that is local to an operating system thread, not to a greenlet.
native_local: Callable[[], Any] = unpatched("_thread", "_local")
_native_ident: Callable[[], int] = unpatched("_thread", "get_ident")
#: Patching can't be undone.
_patched = False


def is_patched() -> bool:
    """Whether gevent has made this process's blocking calls cooperative."""
    global _patched

    if not _patched and "gevent.monkey" in sys.modules:
        import gevent.monkey

        _patched = gevent.monkey.is_module_patched("socket")

    return _patched


def in_greenlet() -> bool:
    """Whether the caller is a gevent greenlet. An unpatched process can have them."""
    if "gevent" not in sys.modules:
        return False

    import gevent

    return isinstance(gevent.getcurrent(), gevent.Greenlet)


class PerProcess(Generic[T]):
    """A value that each process creates for itself, on first use.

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


class Permits:
    """Counts the permits in use in this process, by key. Acquiring one never waits."""

    def __init__(self) -> None:
        self._counts: PerProcess[tuple[dict[str, int], threading.Lock]] = PerProcess(
            lambda: ({}, native_lock())
        )

    def acquire(self, key: str, limit: int) -> ReleasePermit | None:
        """Take a permit, or return ``None`` if ``limit`` of them are in use."""
        counts, lock = self._counts.get()

        with lock:
            count = counts.get(key, 0)

            if count >= limit:
                return None

            counts[key] = count + 1

        held = True

        def release() -> None:
            nonlocal held

            with lock:
                if held and (others := counts.pop(key) - 1):
                    counts[key] = others

                held = False

        return release


class FairSemaphore:
    """Permits that callers share, handed out in order of arrival."""

    #: How long a permit may be unclaimed before it counts as taken.
    GRACE_SECONDS = 1.0

    def __init__(self) -> None:
        self._lock = native_lock()
        self._waiting: deque[Event] = deque()
        #: When each was taken, oldest first.
        self._unclaimed: dict[Permit, float] = {}
        #: The caller of each, and how many each caller has.
        self._claimed: dict[Permit, str] = {}
        self._counts: dict[str, int] = {}

    def acquire(
        self,
        limit: int,
        seconds: float = 0,
        stop: Signal | None = None,
        *,
        max_waiting: float = inf,
    ) -> Permit | None:
        """Take a permit, or return ``None`` if ``limit`` of them stay in use.

        :param seconds: How long to wait even if all of them are claimed.
        :param stop: Ends the wait, and raises its error.
        :param max_waiting: Don't wait if this many already do.
        """
        if not self._waiting and (permit := self._take(limit)):
            return permit

        if len(self._waiting) >= max_waiting:
            return self._take(limit)

        wakeup, arrived, stop = Event(), monotonic(), stop or Signal()
        unwatch = watch(stop, wakeup.set)
        self._waiting.append(wakeup)

        try:
            while True:
                is_next = self._waiting[0] is wakeup
                since = min(arrived, self._last_unclaimed()) if is_next else arrived

                if is_next and (permit := self._take(limit)):
                    return permit

                stop.check()
                until = max(arrived + seconds, since + self.GRACE_SECONDS)

                if (left := until - monotonic()) <= 0:
                    return None

                wakeup.wait(left)
        finally:
            unwatch()
            self._waiting.remove(wakeup)
            self._wake_next()

    def _take(self, limit: int) -> Permit | None:
        with self._lock:
            if len(self._unclaimed) + len(self._claimed) >= limit:
                return None

            self._unclaimed[permit := Permit(self)] = monotonic()
            return permit

    def _last_unclaimed(self) -> float:
        with self._lock:
            return next(reversed(self._unclaimed.values()), -inf)

    def _wake_next(self) -> None:
        with suppress(IndexError):
            self._waiting[0].set()


class Permit:
    """One of a :class:`FairSemaphore`'s permits. It is its own ``ReleasePermit``."""

    __slots__ = ("_semaphore",)

    def __init__(self, semaphore: FairSemaphore) -> None:
        self._semaphore = semaphore

    def claim(self, caller: str, share: int) -> bool:
        """Count it as a caller's, once. Return ``False`` if that is over its share."""
        semaphore = self._semaphore

        with semaphore._lock:
            if self not in semaphore._unclaimed:
                return True

            if (held := semaphore._counts.get(caller, 0)) >= share:
                return False

            del semaphore._unclaimed[self]
            semaphore._claimed[self] = caller
            semaphore._counts[caller] = held + 1

        if semaphore._waiting:
            semaphore._wake_next()

        return True

    def __call__(self) -> None:
        semaphore = self._semaphore

        with semaphore._lock:
            if (caller := semaphore._claimed.pop(self, None)) is None:
                semaphore._unclaimed.pop(self, None)
            elif others := semaphore._counts.pop(caller) - 1:
                semaphore._counts[caller] = others

        if semaphore._waiting:
            semaphore._wake_next()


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
        import gevent.event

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


class Signal:
    """A cancellation signal with an optional deadline. Thread and greenlet safe."""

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
            raise self._error()

    def wait(self, seconds: float | None = None) -> bool:
        """Sleep, but wake as soon as the work should stop. Return ``cancelled``.

        :param seconds: The longest time to sleep. The default is no limit.
        """
        until = min(self._expires, inf if seconds is None else monotonic() + seconds)
        wakeup = Event()
        unwatch = watch(self, wakeup.set)

        try:
            while not self.cancelled and (left := until - monotonic()) > 0:
                wakeup.wait(min(left, 3600))
        finally:
            unwatch()

        return self.cancelled

    def _error(self) -> ToolError:
        return failure(self._reason or "cancelled")


def watch(signal: Signal, watcher: Callable[[], object]) -> Callable[[], None]:
    """Call ``watcher`` once when ``signal`` fires, and return a function to undo this.

    The watcher runs in the thread that fires the signal, so it must not block or raise.
    """

    def unwatch() -> None:
        with signal._lock:
            if watcher in signal._watchers:
                signal._watchers.remove(watcher)

    with signal._lock:
        if signal._reason is None:
            signal._watchers.append(watcher)
            return unwatch

    watcher()
    return unwatch


class Deadline(Signal):
    """The signal of one call, which also settles the race between stop and commit.

    Once ``cancel()`` has returned, ``may_have_committed`` never changes.
    """

    __slots__ = ("_seconds", "_setting", "may_have_committed")

    def __init__(self, seconds: float, setting: str = "MCP_TIMEOUT_MS") -> None:
        super().__init__()
        self._seconds = seconds
        self._setting = setting
        self._expires = monotonic() + seconds
        self.may_have_committed = False

    def allow_commit(self) -> bool:
        """Record that a commit begins, unless the call should have stopped."""
        with self._lock:
            if self.cancelled:
                return False

            self.may_have_committed = True
            return True

    def _error(self) -> ToolError:
        if self._reason != "timeout":
            return super()._error()

        return ToolError(
            f"The call ran out of time: the limit is {self._seconds:g} s"
            f" ({self._setting}). Ask for less, or split the work into smaller calls.",
            "timeout",
        )


Job = Callable[[], object]

_IDLE_THREAD_SECONDS = 60


def spawn(job: Job) -> None:
    """Run a job in the background."""
    if is_patched():
        _take_greenlet().schedule(job)
    else:
        _run_in_thread(job)


def switch_to(job: Job) -> bool:
    """Like :func:`spawn`, but a greenlet continues only once the job waits or ends.

    A job that never waits then costs no turn of the event loop and overlaps with no
    other, so a burst of short calls doesn't use up the permits. Return ``False`` if the
    system can't start a thread.
    """
    if is_patched():
        _take_greenlet().run(job)
        return True

    try:
        _run_in_thread(job)
    except RuntimeError:
        logger.exception("Could not start a worker thread.")
        return False

    return True


class _Greenlet:
    _job: Job | None = None
    #: The greenlet that switched to the job, and has not run since.
    _parent: Any = None

    def __init__(self, idle: list[_Greenlet]) -> None:
        import gevent

        self._idle = idle
        self._hub = gevent.get_hub()
        self._current = gevent.getcurrent
        self._greenlet = gevent.Greenlet(self._serve)

    def schedule(self, job: Job) -> None:
        self._job = job
        self._hub.loop.run_callback(self._greenlet.switch)

    def run(self, job: Job) -> None:
        self._job, self._parent = job, self._current()
        resume = self._hub.loop.run_callback(self._parent.switch)

        try:
            self._greenlet.switch()
        finally:
            self._parent = None
            resume.stop()

    def _serve(self) -> None:
        while True:
            _run_job(self)
            self._idle.append(self)

            try:
                (self._hub if self._parent is None else self._parent).switch()
            except BaseException:  # Killed while idle.
                self._idle.remove(self)
                raise


class _Thread:
    """A daemon thread that runs one job after another, and ends when left idle."""

    def __init__(self, idle: list[_Thread], job: Job) -> None:
        self._idle = idle
        self._job: Job | None = job
        self._wakeup = Event()
        threading.Thread(target=self._serve, name="questpie-mcp", daemon=True).start()

    def schedule(self, job: Job) -> None:
        self._job = job
        self._wakeup.set()

    def _serve(self) -> None:
        while True:
            _run_job(self)
            self._idle.append(self)

            while self._job is None:
                self._wakeup.wait(_IDLE_THREAD_SECONDS)

                if self._job is None and self._retire():
                    return

    def _retire(self) -> bool:
        try:
            self._idle.remove(self)
        except ValueError:
            return False  # Just taken: a job is on its way.

        return True


def _run_job(worker: _Greenlet | _Thread) -> None:
    """Run the job in its own frame, so an idle worker keeps no reference to it."""
    job, worker._job = worker._job, None
    assert job is not None

    try:
        job()
    except Exception:
        logger.exception("Background work failed.")


_idle_threads: PerProcess[list[_Thread]] = PerProcess(list)
#: A greenlet can run only in the thread that made it.
_this_thread = PerProcess(native_local)


def _take_greenlet() -> _Greenlet:
    idle: list[_Greenlet] = vars(_this_thread.get()).setdefault("idle", [])
    return idle.pop() if idle else _Greenlet(idle)


def _run_in_thread(job: Job) -> None:
    idle = _idle_threads.get()

    try:
        thread = idle.pop()
    except IndexError:
        _Thread(idle, job)
    else:
        thread.schedule(job)
