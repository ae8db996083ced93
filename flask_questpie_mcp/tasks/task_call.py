"""The ``Call`` that takes one run of a task through the pipeline."""

from __future__ import annotations

from math import isfinite
from typing import TYPE_CHECKING, Any

import msgspec

from ..concurrency import Deadline
from ..data.db.app_session import recording_flushes
from ..errors import failure
from ..features.operation import Result
from ..protocol.messages import Message, encode, modern_request
from ..protocol.replies import InputRequired, Reply
from ..protocol.revisions import MODERN_VERSIONS
from ..server.call import Call
from ..server.failures import Denied
from ..server.pipeline import run_operation
from ..server.saved_requests import SavedClient
from ..tables.definitions import tasks
from . import elicitation, rows
from .lease import Heartbeat
from .rows import Task

if TYPE_CHECKING:
    from .methods import TaskService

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
        # The app's hooks may read the request's body, so the run has the call's.
        saved = client.saved.data
        params = {"name": task.tool, "arguments": saved["arguments"]}
        sent = modern_request(
            saved["request_id"], "tools/call", params, saved["capabilities"]
        )
        message = Message(
            saved["request_id"],
            "tools/call",
            sent["params"],
            sent["params"]["_meta"],
            encode(sent),
            version=MODERN_VERSIONS[-1],
            modern=True,
        )
        super().__init__(client, message, _call_tool, task.correlation_id)
        self.service = service
        self.task = task
        self.principal = client.saved.principal
        self.operation = task.tool
        self.signal = Deadline(timeout_ms / 1000, "this tool's timeout_ms")
        self.answers = saved["answers"] | elicitation.answers_of(task)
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
            self.revoked = self.endpoint.callers.is_revoked(self.client.saved.principal)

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
