"""A task as its client sees it."""

from __future__ import annotations

from typing import Any

from ..config import Settings
from ..db.tables import as_datetime, now
from ..errors import ERROR_KEY, ToolError
from ..protocol.errors import INTERNAL_ERROR
from ..protocol.messages import MAY_HAVE_COMMITTED, describe_error, error_result
from . import elicitation, rows
from .rows import Task

_POLL_INTERVAL_MS = 1000
#: A task that is queued for longer than this says so.
_SLOW_START_MS = 3000

#: The error of an overdue task, by the status that it had.
_OVERDUE = {
    rows.QUEUED: "No worker started the task in time (MCP_TASK_WAIT_MS).",
    rows.RUNNING: "The task's worker stopped before the task had ended.",
    rows.INPUT_REQUIRED: "The task got no answer in time (MCP_TASK_WAIT_MS).",
}


def summary(task: Task) -> dict[str, Any]:
    is_working = task.status in (rows.QUEUED, rows.RUNNING)
    fields = {"taskId": task.id, "status": "working" if is_working else task.status}

    if task.status == rows.RUNNING and task.progress:
        fields["statusMessage"] = task.progress
    elif task.status == rows.QUEUED and now() - task.updated_at > _SLOW_START_MS:
        fields["statusMessage"] = "Waiting for a worker."
    elif task.status == rows.CANCELLED and task.may_have_committed:
        fields["statusMessage"] = MAY_HAVE_COMMITTED

    return fields


def describe(task: Task, settings: Settings) -> dict[str, Any]:
    """Return the task's fields in the Tasks extension."""
    fields = summary(task) | {
        "createdAt": _timestamp(task.created_at),
        "lastUpdatedAt": _timestamp(task.updated_at),
        "ttlMs": task.expires_at - task.created_at,
        "pollIntervalMs": _POLL_INTERVAL_MS,
    }

    if task.status == rows.INPUT_REQUIRED:
        fields["inputRequests"] = elicitation.open_requests(task)
    elif task.status == rows.COMPLETED:
        fields["result"] = {"resultType": "complete", **task.outcome["result"]}
    elif task.status == rows.FAILED:
        fields["error"] = error = _rpc_error(task, settings)
        fields["statusMessage"] = error["message"]
    elif task.status == rows.CANCELLED and task.may_have_committed:
        details = {"code": "cancelled", "correlationId": task.correlation_id}
        fields["_meta"] = {ERROR_KEY: details | {"mayHaveCommitted": True}}

    return fields


def tool_result(task: Task, settings: Settings) -> dict[str, Any]:
    """Return a completed or failed task as the result of a tool call."""
    if "result" in task.outcome:
        return dict(task.outcome["result"])

    error = _rpc_error(task, settings)
    return error_result(error["message"], error["data"][ERROR_KEY])


def _rpc_error(task: Task, settings: Settings) -> dict[str, Any]:
    if "error" in task.outcome:
        return dict(task.outcome["error"])

    if (result := task.outcome.get("result")) is not None:
        message = result["content"][0]["text"]
        return {"code": INTERNAL_ERROR, "message": message, "data": result["_meta"]}

    overdue = ToolError(_OVERDUE[task.outcome["overdue"]], "timeout")
    return error_of(overdue, task, settings)


def error_of(error: ToolError, task: Task, settings: Settings) -> dict[str, Any]:
    """Return the JSON-RPC error of a task that no run has answered for."""
    text, details = describe_error(
        error, settings, task.correlation_id, task.may_have_committed
    )
    return {"code": INTERNAL_ERROR, "message": text, "data": {ERROR_KEY: details}}


def _timestamp(milliseconds: int) -> str:
    text = as_datetime(milliseconds).isoformat(timespec="milliseconds")
    return text.replace("+00:00", "Z")
