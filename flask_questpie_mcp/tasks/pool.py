"""The embedded runner: a few workers, and the ids of the tasks that wait for them."""

from __future__ import annotations

import contextvars
from functools import partial

from ..concurrency import native_lock
from ..errors import failure, logger
from ..server.limits import most_of
from ..workers import Job, spawn

_MAX_WAITING = 10_000


class Pool:
    """Callers take turns, and none has all the workers, so one can't delay the rest."""

    def __init__(self) -> None:
        self._lock = native_lock()
        #: Each caller's jobs by task id, with the next caller first.
        self._waiting: dict[str, dict[str, Job]] = {}
        #: The caller of each job that is running.
        self._running: list[str] = []
        self._workers = 0

    def submit(
        self, caller: str, task_id: str, job: Job, *, max_workers: int, max_jobs: int
    ) -> None:
        """Run a job in its turn, unless the same task is already waiting here.

        :param max_jobs: How many of this caller's jobs may wait.
        """
        with self._lock:
            total = sum(map(len, self._waiting.values()))

            if total >= _MAX_WAITING or len(self._waiting.get(caller, ())) >= max_jobs:
                raise failure("busy")

            self._waiting.setdefault(caller, {}).setdefault(task_id, job)

            if self._workers >= max_workers:
                return

            self._workers += 1

        try:
            spawn(partial(self._work, most_of(max_workers)))
        except BaseException:
            with self._lock:
                self._workers -= 1

            raise

    def _work(self, share: int) -> None:
        while (taken := self._take(share)) is not None:
            caller, job = taken

            try:
                contextvars.Context().run(job)
            except Exception:
                logger.exception("A task could not be run.")
            finally:
                with self._lock:
                    self._running.remove(caller)

    def _take(self, share: int) -> tuple[str, Job] | None:
        """Return the next job of a caller who is under its share, or end the worker."""
        with self._lock:
            for caller in self._waiting:
                if self._running.count(caller) < share:
                    break
            else:
                self._workers -= 1
                return None

            jobs = self._waiting.pop(caller)
            job = jobs.pop(next(iter(jobs)))
            self._running.append(caller)

            if jobs:
                self._waiting[caller] = jobs

            return caller, job
