"""A task's row and every change to it, and the lease of the run that owns it.

Each change names the revision that it read, so of two that race only one is made. A run
therefore owns its task for as long as the row keeps the revision of its :func:`claim`.

A :class:`Heartbeat` renews the run's lease, which is a row of its own. There is no
daemon: whoever reads a task whose lease or time has run out fails it, and it is not run
again. In an app on SQLite, a task's write would block its own heartbeat, so there only
its time counts.

A copy of the database reveals nothing that was sent or returned. The saved request is
encrypted under ``SECRET_KEY``. The questions, answers, progress and result need only
the task's id, which is not stored, so a caller can fetch them after a change of key.
A failed task's error is left plain, for an operator to see, and so are format 1's rows.
"""

from __future__ import annotations

import json
import random
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

import sqlalchemy as sa

from ..concurrency import Signal
from ..db.drivers import without_lock_wait
from ..db.tables import VERSION, as_tool_errors, digest, now, task_leases, tasks
from ..db.transaction import unguarded
from ..errors import ToolError, failure, logger
from ..server.endpoint import Endpoint
from ..server.saved_requests import SavedRequest, seal, unseal

QUEUED, RUNNING, INPUT_REQUIRED = "queued", "running", "input_required"
COMPLETED, FAILED, CANCELLED = FINAL = "completed", "failed", "cancelled"

_INSERT_ATTEMPTS = 8
_MAX_KEYS = 500


@dataclass(frozen=True)
class Task:
    """A row as it was read, without the saved request. See ``db.tables.tasks``."""

    #: The id that the client has. The row has only its digest.
    id: str
    version: int
    created_at: int
    expires_at: int
    updated_at: int
    due_at: int
    owner_key: str | None
    tool: str
    status: str
    revision: int
    lease_id: str | None
    may_have_committed: bool
    correlation_id: str
    questions: Any
    outcome: Any
    fetched_at: int | None = None
    lease_ends_at: int | None = None
    progress: str | None = None

    @property
    def is_final(self) -> bool:
        return self.status in FINAL

    @property
    def is_overdue(self) -> bool:
        ends_at = min(self.due_at, self.lease_ends_at or self.due_at)
        return not self.is_final and ends_at < now()


_COLUMNS = [each.name for each in fields(Task) if each.name in tasks.c][1:]
_JOINED = tasks.outerjoin(task_leases, task_leases.c.id == tasks.c.lease_id)
_READ = (
    sa.select(
        *(tasks.c[name] for name in _COLUMNS),
        task_leases.c.ends_at.label("lease_ends_at"),
        task_leases.c.progress,
    )
    .select_from(_JOINED)
    .where(tasks.c.id == sa.bindparam("key"), tasks.c.version <= VERSION)
    .where(tasks.c.app_key.is_(None) | (tasks.c.app_key == sa.bindparam("app")))
)


@contextmanager
def begin(endpoint: Endpoint) -> Iterator[sa.Connection]:
    """Open a transaction that is separate from the current call's."""
    with (
        as_tool_errors("busy", "conflict"),
        unguarded(),
        endpoint.tables.begin(tasks, task_leases) as connection,
    ):
        yield connection


def read(endpoint: Endpoint, connection: sa.Connection, task_id: str) -> Task | None:
    keys = {"key": digest(task_id), "app": endpoint.tables.app_key}
    row = connection.execute(_READ, keys).mappings().first()

    if row is None or row["expires_at"] < now():
        return None

    documents = {name: _load(row[name], task_id) for name in ("questions", "outcome")}

    if row["version"] > 1 and row["progress"]:
        documents["progress"] = unseal(row["progress"], task_id)

    return Task(task_id, **{**row, **documents})


def reread(endpoint: Endpoint, task_id: str) -> Task | None:
    with begin(endpoint) as connection:
        return read(endpoint, connection, task_id)


def read_request(connection: sa.Connection, task: Task) -> str:
    statement = sa.select(tasks.c.request).where(tasks.c.id == digest(task.id))
    return connection.scalar(statement) or ""


def create(
    endpoint: Endpoint, bucket: str, request: SavedRequest, **columns: Any
) -> Task:
    """Store a queued task in one of the caller's slots, or raise ``busy``."""
    started = now()
    task = Task(
        id=secrets.token_hex(16),
        version=VERSION,
        created_at=started,
        status=QUEUED,
        revision=0,
        lease_id=None,
        may_have_committed=False,
        questions=None,
        outcome=None,
        **_time_columns(endpoint, started, endpoint.settings.task_wait_ms),
        **columns,
    )
    row = {name: getattr(task, name) for name in _COLUMNS}
    row |= {"id": digest(task.id), "limit_key": endpoint.tables.key(bucket)}
    row["request"] = request.seal(endpoint.app, task.id)

    for _ in range(_INSERT_ATTEMPTS):
        try:
            slot = _free_slot(endpoint, row["limit_key"])

            with begin(endpoint) as connection:
                endpoint.tables.insert(connection, tasks, slot=slot, **row)
                _make_room_for_result(endpoint, connection, row["limit_key"])
        except ToolError as error:
            if error.code != "conflict":  # Another request took the slot first.
                raise
        else:
            return task

    raise failure("busy")


def _make_room_for_result(
    endpoint: Endpoint, connection: sa.Connection, limit_key: str
) -> None:
    """Delete a caller's older results that they have had, or raise ``busy``.

    One that they never fetched may be the only word of what its task did.
    """
    settings = endpoint.settings
    kept = max(
        settings.max_task_results_per_principal, settings.max_tasks_per_principal
    )
    is_known = tasks.c.fetched_at.is_not(None) | (tasks.c.status == CANCELLED)
    finished = connection.execute(
        sa.select(tasks.c.id, is_known)
        .where(tasks.c.limit_key == limit_key, tasks.c.slot.is_(None))
        .where(tasks.c.expires_at >= now())
        .order_by(tasks.c.updated_at.desc())
    ).all()

    if sum(not known for _, known in finished) >= kept:
        raise ToolError(
            f"You have not fetched the results of {kept} tasks, which is the limit"
            " (MCP_MAX_TASK_RESULTS_PER_PRINCIPAL). Fetch them, or wait until they"
            " expire.",
            "busy",
        )

    if ids := [id for id, known in finished[kept:] if known][:_MAX_KEYS]:
        connection.execute(tasks.delete().where(tasks.c.id.in_(ids)))


def mark_fetched(endpoint: Endpoint, task_ids: set[str], *, wait: bool) -> None:
    """Store that these tasks' outcomes were fetched, and take them out of the set.

    :param wait: Whether to wait for SQLite's lock, rather than raise ``busy``.
    """
    while some := list(task_ids)[:_MAX_KEYS]:
        statement = tasks.update().where(tasks.c.id.in_(list(map(digest, some))))

        with (
            begin(endpoint) as connection,
            nullcontext() if wait else without_lock_wait(connection),
        ):
            connection.execute(statement.values(fetched_at=now()))

        task_ids.difference_update(some)


def _free_slot(endpoint: Endpoint, limit_key: str) -> int:
    limit = endpoint.settings.max_tasks_per_principal
    unfinished = (tasks.c.limit_key == limit_key) & tasks.c.slot.is_not(None)

    with begin(endpoint) as connection:
        used = set(connection.scalars(sa.select(tasks.c.slot).where(unfinished)))

        if len(used) >= limit:
            overdue = (tasks.c.due_at < now()) | (task_leases.c.ends_at < now())
            found = sa.select(tasks).select_from(_JOINED).where(unfinished, overdue)

            for row in connection.execute(found).all():
                values = _final_columns(
                    endpoint, FAILED, json.dumps({"overdue": row.status})
                )

                if _update_row(connection, row.id, row.revision, values):
                    used.discard(row.slot)

    if len(used) >= limit:
        raise ToolError(
            f"You have {limit} unfinished tasks, which is the limit"
            " (MCP_MAX_TASKS_PER_PRINCIPAL). Wait for one to end, or cancel one.",
            "busy",
        )

    # At random, so that racing requests seldom want the same one.
    return random.choice(
        [n for n in range(min(limit, len(used) + 64)) if n not in used]
    )


def set_status(
    endpoint: Endpoint,
    connection: sa.Connection,
    task: Task,
    status: str,
    due_in_ms: int,
    **columns: Any,
) -> Task | None:
    """Give a task a status that is not final. Return ``None`` if it has changed."""
    times = _time_columns(endpoint, now(), due_in_ms)
    return update(
        connection, task, {"status": status, "lease_id": None, **times, **columns}
    )


def finish(
    endpoint: Endpoint,
    connection: sa.Connection,
    task: Task,
    status: str,
    outcome: Any = None,
    **columns: Any,
) -> Task | None:
    """End a task. Return ``None`` if it has changed since it was read."""
    return update(connection, task, _final_columns(endpoint, status, outcome) | columns)


def update(
    connection: sa.Connection, task: Task, values: dict[str, Any]
) -> Task | None:
    """Return the updated task, or ``None`` if it has changed since it was read."""
    stored = values.copy()

    for name in ("questions", "outcome"):
        if (document := values.get(name)) is not None:
            # Why a task failed is for an operator to see, and format 1 has no key.
            is_plain = task.version == 1 or values.get("status") == FAILED
            stored[name] = json.dumps(document) if is_plain else seal(document, task.id)

    if not _update_row(connection, digest(task.id), task.revision, stored):
        return None

    columns = {name: value for name, value in values.items() if name in _COLUMNS}
    return replace(
        task, revision=task.revision + 1, lease_ends_at=None, progress=None, **columns
    )


def fail_if_overdue(endpoint: Endpoint, task: Task) -> Task | None:
    """Fail a task that is overdue. There is no daemon, so each reader does this."""
    if not task.is_overdue:
        return task

    with begin(endpoint) as connection:
        failed = finish(endpoint, connection, task, FAILED, {"overdue": task.status})

    return failed or reread(endpoint, task.id)


def delete_if_unclaimed(connection: sa.Connection, task: Task) -> bool:
    """Delete a new task, unless a run has claimed it."""
    unchanged = _at_revision(digest(task.id), task.revision)
    return connection.execute(tasks.delete().where(unchanged)).rowcount == 1


def _final_columns(endpoint: Endpoint, status: str, outcome: Any) -> dict[str, Any]:
    cleared = dict.fromkeys(("slot", "lease_id", "request", "questions"))
    return {
        "status": status,
        "outcome": outcome,
        **cleared,
        **_time_columns(endpoint, now(), 0),
    }


def _time_columns(endpoint: Endpoint, time: int, due_in_ms: int) -> dict[str, Any]:
    due_at = time + due_in_ms
    expires_at = due_at + endpoint.settings.task_keep_ms
    return {"updated_at": time, "due_at": due_at, "expires_at": expires_at}


def _update_row(
    connection: sa.Connection, key: str, revision: int, values: dict[str, Any]
) -> bool:
    statement = tasks.update().where(_at_revision(key, revision))
    values = values | {"revision": revision + 1}
    return connection.execute(statement.values(values)).rowcount == 1


def _at_revision(key: str, revision: int) -> sa.ColumnElement[bool]:
    return (tasks.c.id == key) & (tasks.c.revision == revision)


def sealed_progress(task: Task, progress: str | None) -> str | None:
    """Return the progress as a task's lease stores it."""
    return seal(progress, task.id) if progress and task.version > 1 else progress


def _load(text: str | None, task_id: str) -> Any:
    if text is None:
        return None

    return json.loads(text) if text.startswith("{") else unseal(text, task_id)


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

    claimed = set_status(
        endpoint,
        connection,
        task,
        RUNNING,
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
        renew = renew.values(progress=sealed_progress(task, progress))

        if task.lease_ends_at is None:
            current = self._beat_on_sqlite(renew, progress)
        else:
            with begin(endpoint) as connection:
                ends_at = now() + endpoint.settings.task_lease_ms
                connection.execute(renew.values(ends_at=ends_at))
                current = read(endpoint, connection, task.id)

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
                current = read(self._endpoint, connection, self._task.id)

                if progress != self._stored_progress:
                    connection.execute(store)
                    connection.commit()
                    self._stored_progress = progress
            except sa.exc.OperationalError:
                driver.rollback()

        return current
