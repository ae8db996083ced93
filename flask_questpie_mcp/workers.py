"""Runs jobs in the background: in greenlets if gevent has patched, else in threads.

Both kinds are reused, since a new one's stack costs more than a small call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from .concurrency import Event, PerProcess, is_patched, native_local
from .errors import logger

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
