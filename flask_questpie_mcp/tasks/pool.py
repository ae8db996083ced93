"""The embedded runner: a few workers, and the ids of the tasks that wait for them."""

from __future__ import annotations

from contextvars import Context

from ..concurrency import native_lock
from ..errors import failure, logger
from ..workers import Job, spawn

_MAX_WAITING = 10_000


class Pool:
    def __init__(self) -> None:
        self._lock = native_lock()
        self._waiting: dict[str, Job] = {}
        self._workers = 0

    def submit(self, task_id: str, job: Job, max_workers: int) -> None:
        """Run a job in its turn, unless the same task is already waiting here."""
        with self._lock:
            if len(self._waiting) >= _MAX_WAITING:
                raise failure("busy")

            self._waiting.setdefault(task_id, job)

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
            if self._waiting:
                return self._waiting.pop(next(iter(self._waiting)))

            self._workers -= 1
            return None
