"""Run a task once: claim it, take it through the pipeline, and store the outcome.

Start at :func:`run_task`. A :class:`TaskCall` goes through the same supervisor, hooks
and rules as any call, with a client that is rebuilt from the request that started it.

A tool that may write completes its task in the call's own transaction, so that both
commit or neither. If the task was cancelled meanwhile, that update fails, and the work
is rolled back. Any other ending is stored afterwards, by :func:`store_outcome`.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import sqlalchemy as sa
from flask.json.tag import TaggedJSONSerializer
from werkzeug.local import LocalProxy

from ..auth import callers
from ..compat import set_login_user
from ..concurrency import Deadline, Event, ReleasePermit, spawn
from ..context import Identity, Principal, identity_of
from ..db.app_session import recording_flushes
from ..db.tables import digest, now, tasks
from ..errors import ToolError, failure, logger
from ..operation import Result
from ..protocol.messages import InputRequired, Reply, encode
from ..server import observability
from ..server.call import Approved, Call, Denied
from ..server.endpoint import Endpoint
from ..server.flask_request import entry_environ
from ..server.pipeline import run_operation
from ..server.saved_requests import SavedClient, SavedRequest, tool_call
from ..server.supervisor import drain, supervise
from . import elicitation, rows
from .rows import Heartbeat, Task
from .status import error_of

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

    task = rows.fail_if_overdue(endpoint, task)

    if task is None or task.status != rows.QUEUED:
        return None

    tool = service.tools.get(task.tool)
    timeout_ms = tool.timeout_ms if tool else endpoint.settings.timeout_ms
    may_write = tool is not None and not tool.operation.read_only

    with rows.begin(endpoint) as connection:
        running = rows.claim(endpoint, connection, task, timeout_ms, may_write)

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
            observability.record_now(call, connection, observability.UNFINISHED)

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
        rows.release(connection, call.task)

        if call.audit_id and not (call.admitted and call.signal.may_have_committed):
            observability.discard_start(call, connection)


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


_MAX_PROGRESS_LENGTH = 500


class TaskCall(Call):
    client: SavedClient
    #: The tool's result, from when it is about to be committed.
    result: dict[str, Any] | None = None
    #: The completed task, if the call's own transaction has written it.
    completed: Task | None = None
    needed: InputRequired | None = None
    #: Whether the app's hooks and the tool's rule have let the call through.
    admitted = False
    revoked = False

    def __init__(
        self,
        service: TaskService,
        client: SavedClient,
        task: Task,
        timeout_ms: int,
        may_write: bool,
    ) -> None:
        saved = client.saved.data
        message = tool_call(task.tool, saved)
        super().__init__(client, message, _call_tool, task.correlation_id)
        self.service = service
        self.task = task
        self.principal = client.saved.principal
        self.operation = task.tool
        self.signal = Deadline(timeout_ms / 1000, "this tool's timeout_ms")
        self.answers = saved["answers"] | elicitation.answers_of(task)
        self.approval = Approved(*saved["approval"]) if saved.get("approval") else None
        self.heartbeat = Heartbeat(self.endpoint, task, self._check)
        # Its slot replaces the caller's permit, which they need in order to poll.
        self.has_permit = self.counted = True

        # A run may commit in stages and then be killed, so it is recorded first.
        if may_write and self.endpoint.settings.audit:
            self.audit_id = task.lease_id

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        if isfinite(done):
            count = f"{done:.12g}" + ("" if total is None else f" of {total:.12g}")
            text = count if message is None else f"{message!s} ({count})"
            printable = (
                c if c.isprintable() else " " for c in text[:_MAX_PROGRESS_LENGTH]
            )
            self.heartbeat.progress = "".join(printable)

    def _check(self, owns_task: bool) -> None:
        if self.result is None and owns_task:
            self.revoked = self.is_revoked()

        if self.result is None and (self.revoked or not owns_task):
            self.signal.cancel()


def _call_tool(call: Call) -> Reply:
    assert isinstance(call, TaskCall)
    client, name = call.client, call.task.tool
    tool, arguments = call.service.tools.get(name), client.saved.data["arguments"]

    if tool is None or not call.endpoint.flags.read().offers(name):
        raise Denied

    client.admit(call, tool.operation.access)
    call.admitted = True
    call.outlast_request()
    call.before_commit.append(_store_result)

    try:
        return call.reply(run_operation(call, tool.operation, arguments))
    except Denied:
        call.admitted = False
        raise
    except InputRequired as needed:
        elicitation.check(call, call.task, needed)
        call.needed = needed
        return Reply(outcome="input_required")


def _store_result(call: Call, result: Result) -> None:
    """Complete the task in the call's transaction, so that both commit or neither."""
    assert isinstance(call, TaskCall) and call.tool is not None
    endpoint = call.endpoint
    call.signal.check()

    if (db_session := endpoint.database.existing_session()) is not None:
        with recording_flushes(db_session):
            db_session.flush()

    # Its structured content is already encoded, and the row holds plain values.
    call.result = msgspec.json.decode(encode(result))

    if call.tool.operation.read_only:
        return

    if (connection := endpoint.tables.join_session(tasks)) is not None:
        outcome = {"result": call.result}
        call.completed = rows.finish(
            endpoint, connection, call.task, rows.COMPLETED, outcome
        )

        if call.completed is None:
            raise failure("cancelled")


def renew_token(call: Call, task: Task, stored: str) -> str:
    """Return a task's request with this call's token, if it needs one to run again.

    The first may have expired while the user was answering.
    """
    app = call.endpoint.app
    saved = SavedRequest.open(app, task.id, stored) if task.version > 1 else None

    if not (
        saved and saved.found_by == "token" and identity_of(call.context).verify_again
    ):
        return stored

    token = {"HTTP_AUTHORIZATION": entry_environ()["HTTP_AUTHORIZATION"]}
    renewed = replace(saved, environ=dict(saved.environ.items()) | token)
    return renewed.seal(app, task.id)


def open_client(endpoint: Endpoint, task: Task, stored: str) -> SavedClient | None:
    """Return a task's client, or ``None`` if its request can't be decrypted."""
    if task.version == 1:
        return _Format1Client(endpoint, json.loads(stored))

    saved = SavedRequest.open(endpoint.app, task.id, stored)
    return None if saved is None else SavedClient(endpoint, saved)


class _Format1Client(SavedClient):
    """Format 1 kept no credential, so the app's login can't find its caller again."""

    def __init__(self, endpoint: Endpoint, stored: dict[str, Any]) -> None:
        post = {"REQUEST_METHOD": "POST", "CONTENT_TYPE": "application/json"}
        saved = SavedRequest(
            principal=stored["principal"] and Principal(**stored["principal"]),
            session=TaggedJSONSerializer().loads(stored["session"]),
            environ=stored["environ"] | post,
            transport=stored["transport"],
            found_by="login" if stored["by_login"] else None,
            system=stored["system"],
            has_user=stored["has_user"],
            data=stored,
        )
        super().__init__(endpoint, saved)

    def authenticate(self, call: Call) -> Identity:
        if self.saved.found_by and callers.manager_of(self.endpoint.app) is not None:
            set_login_user(LocalProxy(partial(_login_user, call)))

        return super().authenticate(call)

    def _find_caller(self) -> Identity:
        return self._resume()


def _login_user(call: Call) -> Any:
    return callers.as_login_user(call.context.user)


def store_outcome(call: TaskCall, reply: Reply) -> None:
    """Store how the run ended, unless its task has already ended some other way."""
    endpoint, task = call.endpoint, call.task
    committed: dict[str, Any] = {"may_have_committed": call.signal.may_have_committed}

    if call.succeeded and call.completed:
        return

    with rows.begin(endpoint) as connection:
        if call.needed is not None and reply.outcome == "input_required":
            recorded = rows.set_status(
                endpoint,
                connection,
                task,
                rows.INPUT_REQUIRED,
                endpoint.settings.task_wait_ms,
                questions=elicitation.ask(task, call.needed),
                **committed,
            )
        else:
            ending = _final_outcome(call, reply)
            recorded = rows.finish(endpoint, connection, task, *ending, **committed)

    if recorded is not None:
        return

    with rows.begin(endpoint) as connection:
        current = rows.read(endpoint, connection, task.id)

        if current is None or not current.is_final:
            return

        if current.status != rows.COMPLETED:
            # A handler that ran to its end may have had effects outside the database.
            committed["may_have_committed"] |= (
                call.succeeded and task.may_have_committed
            )
            rows.update(connection, current, committed)
        elif call.done and not call.succeeded:
            # With several binds, the result was committed before another one failed.
            rows.finish(
                endpoint, connection, current, *_final_outcome(call, reply), **committed
            )


def _final_outcome(call: TaskCall, reply: Reply) -> tuple[str, Any]:
    """Return the status and the outcome. A tool's own error completes its task."""
    if call.succeeded:
        return rows.COMPLETED, {"result": call.result}

    if call.revoked:
        reply = call.fail(Denied())
    elif reply.code == "cancelled":
        return rows.CANCELLED, None

    assert reply.failure is not None
    refused = call.revoked or not call.admitted or "error" in reply.failure
    failed = refused or reply.code in ("internal", "timeout")
    return rows.FAILED if failed else rows.COMPLETED, reply.failure
