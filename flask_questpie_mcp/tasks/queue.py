"""Start a task, and let its caller find, answer and cancel it.

A task's id goes to the app's ``task_runner``, or else to the :class:`Pool` in this
process. It may be queued twice, since only one run can claim it. A task that is
another caller's, or whose tool the caller may no longer use, looks like an unknown one.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ..concurrency import Job, native_lock, spawn
from ..context import Context, owner_of
from ..db.tables import digest, task_leases, tasks
from ..db.transaction import unguarded
from ..errors import ToolError, failure, logger
from ..operation import Operation
from ..protocol.messages import encode
from ..protocol.revisions import TASKS_EXTENSION_ID
from ..server.call import Call, Denied
from ..server.endpoint import most_of
from ..server.pipeline import check_access
from ..server.saved_requests import SavedRequest
from . import elicitation, rows
from .rows import Task
from .worker import cancel_topic, renew_token, run_task

if TYPE_CHECKING:
    from .methods import TaskService


#: A cancelled task frees its slot, but its job stays in the pool until its turn.
_MAX_STALE_JOBS = 100


def start(service: TaskService, call: Call, name: str) -> Task:
    """Store a task for a valid call, and queue it. If that fails, none is left."""
    data = {"answers": dict(call.answers), "approval": call.approval}
    endpoint, request = call.endpoint, SavedRequest.of(call, data)
    endpoint.database.return_connection()
    call.signal.check()
    rows.mark_fetched(endpoint, service.fetched.get(), wait=True)
    task = rows.create(
        endpoint,
        call.bucket,
        request,
        owner_key=_owner_key(call.context),
        tool=name,
        correlation_id=call.correlation_id,
    )

    try:
        # From here on the task may run, even if the call then times out.
        if not call.signal.allow_commit():
            call.signal.check()

        _enqueue(service, call, task)
        call.signal.check()  # Or else the client would never learn the id.
    except Exception:
        with rows.begin(endpoint) as connection:
            deleted = rows.delete_if_unclaimed(connection, task)

        if deleted:
            call.signal.may_have_committed = False
            raise

        # The broker delivered the message after all.
        if call.signal.cancelled:
            cancel(call, task)
            raise

    return task


def find(service: TaskService, call: Call, task_id: str) -> Task:
    """Return a task that the caller may see. Afterwards no connection is held."""
    endpoint = call.endpoint

    # The rule shares the session's transaction, with whatever the hooks set in it.
    with endpoint.tables.join_or_begin(tasks, task_leases) as connection:
        task = rows.read(endpoint, connection, task_id)

    tool = task and service.tools.get(task.tool)

    if not task or not tool or task.owner_key not in (None, _owner_key(call.context)):
        raise _unknown()

    try:
        check_access(call, tool.operation)
    except Denied:
        raise _unknown() from None

    endpoint.database.return_connection()
    task = _current(service, call, task)

    # The process that queued it may have exited. If not, only one of the two runs it.
    if task.status == rows.QUEUED and endpoint.declared.task_runner is None:
        with suppress(ToolError):
            _enqueue(service, call, task)

    return task


def refresh(service: TaskService, call: Call, task: Task) -> Task:
    return _current(service, call, rows.reread(call.endpoint, task.id))


def note_fetched(service: TaskService, task: Task) -> None:
    """Note that a task's caller is being given its outcome, if it has one."""
    if task.is_final and task.fetched_at is None:
        (fetched := service.fetched.get()).add(task.id)

        # A running task may hold SQLite's lock. The next fetch or start tries again.
        with suppress(ToolError):
            rows.mark_fetched(service.endpoint, fetched, wait=False)


def answer(
    service: TaskService, call: Call, task: Task, responses: Mapping[str, Any]
) -> Task:
    """Store answers, and queue the task again once it has them all."""
    endpoint, wait_ms = call.endpoint, call.endpoint.settings.task_wait_ms

    while task.status == rows.INPUT_REQUIRED:
        if (asked := elicitation.answer(task, responses, endpoint.settings)) is None:
            break

        status = rows.INPUT_REQUIRED if asked["open"] else rows.QUEUED

        with rows.begin(endpoint) as connection:
            updated = rows.set_status(
                endpoint, connection, task, status, wait_ms, questions=asked
            )

            if updated is not None and updated.status == rows.QUEUED:
                request = renew_token(call, task, rows.read_request(connection, task))
                updated = rows.update(connection, updated, {"request": request})

        if updated is None:
            task = refresh(service, call, task)
            continue

        try:
            if updated.status == rows.QUEUED:
                _enqueue(service, call, updated)
        except Exception:
            # Reopen the questions, so that the client can send its answers again.
            with rows.begin(endpoint) as connection:
                before = {"status": task.status, "questions": task.questions}
                rows.update(connection, updated, before)

            raise

        return updated

    return task


def cancel(call: Call, task: Task) -> Task:
    """End a task, unless it has ended. Its run can then no longer store a result."""
    endpoint = call.endpoint

    while not task.is_final:
        if task.status == rows.RUNNING:
            # First, because on SQLite the run may hold the lock that is needed next.
            with suppress(ToolError):
                endpoint.store.publish(cancel_topic(task), b"")

        with rows.begin(endpoint) as connection:
            cancelled = rows.finish(endpoint, connection, task, rows.CANCELLED)

        if (current := cancelled or rows.reread(endpoint, task.id)) is None:
            raise _unknown()

        task = current

    return task


def _current(service: TaskService, call: Call, task: Task | None) -> Task:
    if (task := task and rows.fail_if_overdue(call.endpoint, task)) is None:
        raise _unknown()

    # On SQLite, a task that has written can't store its progress.
    heartbeat = task.status == rows.RUNNING and service.heartbeats.get().get(task.id)
    return replace(task, progress=heartbeat.progress) if heartbeat else task


def _enqueue(service: TaskService, call: Call, task: Task) -> None:
    endpoint = call.endpoint

    if (runner := endpoint.declared.task_runner) is None:
        job = partial(_run_embedded, service, task.id)
        # The other permits stay free for polls and ordinary calls.
        half = call.endpoint.concurrency.process // 2
        workers = min(endpoint.settings.max_task_workers, half) or 1
        jobs = endpoint.settings.max_tasks_per_principal + _MAX_STALE_JOBS
        return service.pool.get().submit(
            call.bucket, task.id, job, max_workers=workers, max_jobs=jobs
        )

    try:
        with unguarded():
            runner(task.id)
    except Exception as error:
        logger.exception(
            "The task runner failed (correlation id %s).", call.correlation_id
        )
        raise ToolError(
            "The task could not be queued. Try again shortly.", "busy"
        ) from error


def _run_embedded(service: TaskService, task_id: str) -> None:
    with service.endpoint.app.app_context():
        run_task(service, task_id)


def _owner_key(ctx: Context) -> str | None:
    if (principal := ctx.principal) is None:
        return digest("system") if ctx.access_mode == "system" else None

    return digest(encode(owner_of(principal)).decode())


def _unknown() -> ToolError:
    return ToolError("The task is unknown, has expired, or is not yours.", "not_found")


@dataclass(frozen=True)
class TaskTool:
    #: What the task runs.
    operation: Operation
    required: bool
    timeout_ms: int
    before_task: Callable[[Any, Context], object] | None


def task_support(call: Call) -> Literal["extension", "tools"] | None:
    """Return how this call's client can follow a task, if it can."""
    if "extensions" not in call.client.features:
        return None

    declared = call.client_capabilities.get("extensions")

    if (
        call.message.modern
        and isinstance(declared, dict)
        and TASKS_EXTENSION_ID in declared
    ):
        return "extension"

    return "tools" if call.endpoint.settings.task_tools else None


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
