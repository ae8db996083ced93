"""A run's lease on its task, and the heartbeat that renews it."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from ..concurrency import Signal
from ..data.db.drivers import without_lock_wait
from ..errors import logger
from ..server.state import Endpoint
from ..tables.definitions import now, task_leases
from . import rows
from .rows import Task

_MAX_BEAT_SECONDS = 1.0


def claim(
    endpoint: Endpoint,
    connection: sa.Connection,
    task: Task,
    timeout_ms: int,
    may_write: bool,
) -> Task | None:
    """Mark a task as running. Return ``None`` if another run claimed it first."""
    lease_id, lease_ms = secrets.token_hex(16), endpoint.settings.task_lease_ms

    claimed = rows.set_status(
        endpoint,
        connection,
        task,
        rows.RUNNING,
        timeout_ms + lease_ms,
        lease_id=lease_id,
        # A run that dies can't report whether it committed. One that ends resets this.
        may_have_committed=task.may_have_committed or may_write,
    )

    if claimed is None:
        return None

    ends_at = now() + lease_ms if _can_renew(endpoint) else None
    endpoint.tables.insert(
        connection,
        task_leases,
        id=lease_id,
        expires_at=claimed.due_at,
        ends_at=ends_at,
    )
    return replace(claimed, lease_ends_at=ends_at)


def release(connection: sa.Connection, task: Task) -> None:
    connection.execute(task_leases.delete().where(task_leases.c.id == task.lease_id))


def _can_renew(endpoint: Endpoint) -> bool:
    """On SQLite, a task's write would block its own heartbeat."""
    engine = endpoint.database.default_engine()
    return engine is None or engine.dialect.name != "sqlite"


class Heartbeat:
    """Runs beside a claimed task until ``stopped`` is cancelled.

    :param check: Called at each beat, with whether the run still owns its task.
    """

    progress: str | None = None
    _stored_progress: str | None = None

    def __init__(
        self, endpoint: Endpoint, task: Task, check: Callable[[bool], None]
    ) -> None:
        self._endpoint = endpoint
        self._task = task
        self._check = check
        self.stopped = Signal()

    def run(self) -> None:
        seconds = min(_MAX_BEAT_SECONDS, self._endpoint.settings.task_lease_ms / 4000)

        while not self.stopped.wait(seconds):
            try:
                with self._endpoint.app.app_context():
                    self._beat()
            except Exception:
                logger.warning(
                    "A task missed a heartbeat (correlation id %s).",
                    self._task.correlation_id,
                    exc_info=True,
                )

    def _beat(self) -> None:
        endpoint, task, progress = self._endpoint, self._task, self.progress
        renew = task_leases.update().where(task_leases.c.id == task.lease_id)
        renew = renew.values(progress=rows.sealed_progress(task, progress))

        if task.lease_ends_at is None:
            current = self._beat_on_sqlite(renew, progress)
        else:
            with rows.begin(endpoint) as connection:
                ends_at = now() + endpoint.settings.task_lease_ms
                connection.execute(renew.values(ends_at=ends_at))
                current = rows.read(endpoint, connection, task.id)

        self._check(current is not None and current.revision == task.revision)

    def _beat_on_sqlite(self, store: sa.Update, progress: str | None) -> Task | None:
        """Never wait for a lock. The task may hold it, and gevent would block."""
        current: Task | None = self._task

        with (
            self._endpoint.tables.engine.connect() as connection,
            without_lock_wait(connection),
        ):
            driver: Any = connection.connection.driver_connection

            try:
                current = rows.read(self._endpoint, connection, self._task.id)

                if progress != self._stored_progress:
                    connection.execute(store)
                    connection.commit()
                    self._stored_progress = progress
            except sa.exc.OperationalError:
                driver.rollback()

        return current
