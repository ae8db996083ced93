"""Runs jobs beside the caller: in greenlets if gevent has patched, else in threads.

Both kinds are reused, since a new one's stack costs more than a small call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import gevent

from .concurrency import Event, PerProcess, is_patched, native_local
from .errors import logger

Job = Callable[[], object]

_IDLE_THREAD_SECONDS = 60


def spawn(job: Job) -> None:
    """Have the job run, while the caller goes on."""
    if is_patched():
        _take_greenlet().give(job)
    else:
        _give_to_thread(job)


def give_way(job: Job) -> None:
    """Like :func:`spawn`, but a greenlet goes on only once the job waits or ends.

    A job that never waits then costs no turn of the loop, and overlaps with no other,
    so a burst of short calls doesn't use up the permits.
    """
    if is_patched():
        _take_greenlet().run(job)
    else:
        _give_to_thread(job)


class _Greenlet:
    _job: Job | None = None
    #: Who gave way to the job, and has not run since.
    _giver: Any = None

    def __init__(self, idle: list[_Greenlet]) -> None:
        self._idle = idle
        self._hub = gevent.get_hub()
        self._greenlet = gevent.Greenlet(self._serve)

    def give(self, job: Job) -> None:
        self._job = job
        self._hub.loop.run_callback(self._greenlet.switch)

    def run(self, job: Job) -> None:
        self._job, self._giver = job, gevent.getcurrent()
        resume = self._hub.loop.run_callback(self._giver.switch)

        try:
            self._greenlet.switch()
        finally:
            self._giver = None
            resume.stop()

    def _serve(self) -> None:
        while True:
            _run_job(self)
            self._idle.append(self)

            try:
                (self._hub if self._giver is None else self._giver).switch()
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

    def give(self, job: Job) -> None:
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
    """Apart from the worker's loop, so that an idle one keeps no hold on its last."""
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


def _give_to_thread(job: Job) -> None:
    idle = _idle_threads.get()

    try:
        thread = idle.pop()
    except IndexError:
        _Thread(idle, job)
    else:
        thread.give(job)
