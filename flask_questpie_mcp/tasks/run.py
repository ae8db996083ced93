"""One run of a task: claim it, take it through the pipeline, and store the outcome."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import sqlalchemy as sa

from ..concurrency import Event, ReleasePermit
from ..errors import ToolError, failure, logger
from ..server import audit
from ..server.supervisor import drain, supervise
from ..tables.definitions import digest, now, tasks
from ..workers import spawn
from . import lease, rows
from .outcome import store_outcome
from .rows import Task
from .task_call import TaskCall
from .task_client import open_client
from .task_status import error_of

if TYPE_CHECKING:
    from .methods import TaskService

T = TypeVar("T")

_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.1, 5.0
_REFUSED = (
    "A task of %r was refused when it started (correlation id %s). Its caller has lost"
    " access, their token has expired, or this worker lacks the tool."
)
_UNREADABLE = (
    "A task of %r can't be decrypted (correlation id %s). This worker needs the"
    " SECRET_KEY that it was started under, as its own or in SECRET_KEY_FALLBACKS."
)


def run_task(service: TaskService, task_id: str) -> None:
    """Run a task if it is still queued. Needs an app context."""
    until = now() + service.endpoint.settings.task_wait_ms
    caller = _retry(partial(_caller_of, service, task_id), until)
    release = _wait_for_permit(service, caller)

    try:
        if call := _retry(partial(_claim, service, task_id), until):
            _supervise(call, release)
    finally:
        release()


def cancel_topic(task: Task) -> str:
    return f"task:{digest(task.id)}"


def _wait_for_permit(service: TaskService, caller: str) -> ReleasePermit:
    """Take a call's permit, since those are what is sized to the database pool.

    It is part of the caller's share, of which tasks leave one for asking about them.
    """
    endpoint = service.endpoint
    limits, calls = endpoint.concurrency, endpoint.calls.get()

    while True:
        with ExitStack() as held:
            if turn := endpoint.permits.acquire(f"tasks:{caller}", limits.share - 1):
                held.callback(turn)

                if permit := calls.acquire(limits.process):
                    held.callback(permit)

                    if permit.claim(caller, limits.share):
                        return held.pop_all().close

        Event().wait(_RETRY_SECONDS)


def _caller_of(service: TaskService, task_id: str) -> str:
    """Return the digest of the bucket that a task's caller is counted under."""
    statement = sa.select(tasks.c.limit_key).where(tasks.c.id == digest(task_id))

    with rows.begin(service.endpoint) as connection:
        return connection.scalar(statement) or ""


def _retry(function: Callable[[], T], until: int) -> T:
    """Retry while the database is locked or out of reach, as across a restart.

    A worker has no client to retry for it, and its queue won't deliver the task again.
    """
    pause = _RETRY_SECONDS

    while True:
        try:
            return function()
        except ToolError:
            if now() > until:
                raise
        except sa.exc.DBAPIError as error:
            # With no statement, it is connecting that failed.
            refused = isinstance(error, sa.exc.OperationalError) and not error.statement

            if now() > until or not (refused or error.connection_invalidated):
                raise

            logger.warning("A task waits for the database: %r", error.orig)
            pause = min(2 * pause, _MAX_RETRY_SECONDS)

        Event().wait(pause)


def _claim(service: TaskService, task_id: str) -> TaskCall | None:
    endpoint = service.endpoint

    if (task := rows.reread(endpoint, task_id)) is None:
        logger.warning(
            "A queued task was not found. Either it has been deleted, or this worker"
            " has a different database or MCP_APP_ID than the web process."
        )
        return None

    if (
        task := rows.fail_if_overdue(endpoint, task)
    ) is None or task.status != rows.QUEUED:
        return None

    tool = service.tools.get(task.tool)
    timeout_ms = tool.timeout_ms if tool else endpoint.settings.timeout_ms
    may_write = tool is not None and not tool.operation.read_only

    with rows.begin(endpoint) as connection:
        running = lease.claim(endpoint, connection, task, timeout_ms, may_write)

        if running is None:
            return None

        client = open_client(endpoint, task, rows.read_request(connection, running))

        if client is None:
            logger.error(_UNREADABLE, task.tool, task.correlation_id)
            outcome = {"error": error_of(failure("internal"), task, endpoint.settings)}
            unchanged = {"may_have_committed": task.may_have_committed}
            rows.finish(
                endpoint, connection, running, rows.FAILED, outcome, **unchanged
            )
            return None

        call = TaskCall(service, client, running, timeout_ms, may_write)
        call.signal.may_have_committed = task.may_have_committed

        if call.audit_id:
            audit.record_start(call, connection)

    return call


def _supervise(call: TaskCall, release: ReleasePermit) -> None:
    service, task = call.service, call.task
    service.heartbeats.get()[task.id] = call.heartbeat

    try:
        _listen_for_cancel(call)
        spawn(call.heartbeat.run)
        reply = drain(supervise(call, release))

        if reply.code == "access_denied" and not call.admitted:
            logger.warning(_REFUSED, task.tool, call.correlation_id)

        _retry(partial(store_outcome, call, reply), task.due_at)
    except BaseException:
        call.signal.cancel()
        raise
    finally:
        call.heartbeat.stopped.cancel()
        service.heartbeats.get().pop(task.id, None)

    # A handler can't be killed, so it keeps its place in the pool until it returns.
    while not call.done:
        call.wakeup.wait(60)

    _clean_up(call)


def _clean_up(call: TaskCall) -> None:
    """Delete what was stored in case the run died. If this fails, it expires later."""
    with (
        suppress(ToolError, sa.exc.OperationalError),
        rows.begin(call.endpoint) as connection,
    ):
        lease.release(connection, call.task)

        if call.audit_id and not (call.admitted and call.signal.may_have_committed):
            audit.discard_start(call, connection)


def _listen_for_cancel(call: TaskCall) -> None:
    def cancel(published: bytes | None) -> None:
        if published is not None and call.result is None:
            call.signal.cancel()

    try:
        call.cleanups.append(
            call.endpoint.store.subscribe(cancel_topic(call.task), cancel)
        )
    except ToolError:
        logger.warning("The store is down, so a task may be slow to cancel.")
