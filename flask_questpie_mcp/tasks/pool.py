"""The embedded runner: a few workers, and the ids of the tasks that wait for them."""

from __future__ import annotations

from contextvars import Context

from ..concurrency import native_lock
from ..errors import failure, logger
from ..workers import Job, spawn

_MAX_WAITING = 10_000


class Pool:
    """Callers take turns, so one's backlog doesn't keep another's task waiting."""

    def __init__(self) -> None:
        self._lock = native_lock()
        #: Each caller's jobs by task id, with the next caller first.
        self._waiting: dict[str, dict[str, Job]] = {}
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
            spawn(self._work)
        except BaseException:
            with self._lock:
                self._workers -= 1

            raise

    def _work(self) -> None:
        while (job := self._take()) is not None:
            try:
                Context().run(job)
            except Exception:
                logger.exception("A task could not be run.")

    def _take(self) -> Job | None:
        with self._lock:
            if not self._waiting:
                self._workers -= 1
                return None

            jobs = self._waiting.pop(caller := next(iter(self._waiting)))
            job = jobs.pop(next(iter(jobs)))

            if jobs:
                self._waiting[caller] = jobs

            return job
