"""``MCP_TASK_TOOLS``: tasks for clients that don't have the extension."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from marshmallow import fields

from ..auth.rules import Access
from ..context import Context, call_of
from ..errors import ToolError
from ..features.custom_tools import custom_tool
from ..features.operation import Result
from ..features.tool_options import ToolOptions
from ..features.tool_results import structured
from ..features.tools import Tool
from ..features.wire_format import to_wire
from ..policy import Scopes
from ..server.call import Call
from ..server.streams import become_stream, wait_for_turn
from ..settings import Settings
from . import elicitation, lifecycle, rows
from .rows import Task
from .task_state import task_support
from .task_status import summary, tool_result

if TYPE_CHECKING:
    from .methods import TaskService

_WAIT_SECONDS = 5.0
_FIRST_PAUSE, _MAX_PAUSE = 0.025, 0.5

_STARTS_A_TASK = "Runs in the background: returns a taskId to pass to mcp_task_get."
_NOT_FINISHED = "Not finished yet. Call mcp_task_get with this taskId for the result."
_GET: ToolOptions = {
    "description": (
        "Get the result of a background task. Waits a few seconds for it. While the"
        ' status is "working", call this again; don\'t start the task again.'
    ),
    "read_only": True,
}
_CANCEL: ToolOptions = {
    "description": "Cancel a background task, unless it has already ended.",
    "idempotent": True,
}


def build_tools(service: TaskService) -> list[Tool]:
    access = Access(partial(_can_start_a_task, service), Scopes())
    return [
        _tool("mcp_task_get", partial(_get, service), access, _GET),
        _tool("mcp_task_cancel", partial(_cancel, service), access, _CANCEL),
    ]


def definition_for(tool: Tool, ctx: Context) -> Mapping[str, Any]:
    """Return a task tool's definition. A task's id wouldn't fit its output schema."""
    if task_support(call_of(ctx)) != "tools":
        return tool.definition

    definition = {k: v for k, v in tool.definition.items() if k != "outputSchema"}
    description = f"{definition.get('description', '')}\n\n{_STARTS_A_TASK}"
    return definition | {"description": description.lstrip()}


def status_result(task: Task, settings: Settings) -> Result:
    return structured(summary(task), settings, None if task.is_final else _NOT_FINISHED)


def _tool(
    name: str,
    action: Callable[[Call, str], Result],
    access: Access,
    options: ToolOptions,
) -> Tool:
    def handler(args: dict[str, str], ctx: Context) -> Result:
        return action(call_of(ctx), args["taskId"].strip())

    arguments = {"taskId": fields.String(required=True)}
    tool = custom_tool(handler, name, access, arguments, None, options)
    operation = replace(
        tool.operation,
        render=lambda result, settings: result,
        # A task's result was measured when it was stored.
        measure=lambda encoded, settings: None,
        read_only=True,
    )
    return replace(tool, operation=operation)


def _can_start_a_task(service: TaskService, ctx: Context) -> bool:
    # A sign-in page runs this rule too, before there is a call or a client.
    if ctx._call and task_support(ctx._call) != "tools":
        return False

    return any(tool.operation.access.allows(ctx) for tool in service.tools.values())


def _get(service: TaskService, call: Call, task_id: str) -> Result:
    task, pause = lifecycle.find(service, call, task_id), _FIRST_PAUSE
    until = monotonic() + min(_WAIT_SECONDS, (call.signal.remaining or 0) / 2)
    task, waits = _pass_on_questions(service, call, task), False

    # A server that handles one request at a time would make the site wait too.
    if not task.is_final and call.client.can_wait:
        with suppress(ToolError):  # With no stream free, it answers at once.
            stream = become_stream(call, "polls")
            call.permits.append(stream.close)
            waits = True

    while waits and not task.is_final:
        if (left := until - monotonic()) <= 0 or call.signal.wait(min(pause, left)):
            break

        release = wait_for_turn(call, call.signal)

        try:
            task = lifecycle.refresh(service, call, task)
            task = _pass_on_questions(service, call, task)
        finally:
            release()

        pause = min(2 * pause, _MAX_PAUSE)

    if task.status in (rows.COMPLETED, rows.FAILED):
        lifecycle.note_fetched(service, task)
        return tool_result(task, call.endpoint.settings)

    return status_result(task, call.endpoint.settings)


def _pass_on_questions(service: TaskService, call: Call, task: Task) -> Task:
    """Ask the task's questions as this call's own, in the client's revision."""
    if task.status != rows.INPUT_REQUIRED:
        return task

    from mcp_types import CreateMessageRequest, ElicitRequest, ListRootsRequest

    kinds: dict[str, Any] = {
        "elicitation/create": ElicitRequest,
        "sampling/createMessage": CreateMessageRequest,
        "roots/list": ListRootsRequest,
    }
    requests = {
        key: kinds[request["method"]].model_validate(request)
        for key, request in elicitation.open_requests(task).items()
    }
    answers = {
        key: to_wire(each) for key, each in call.context.request_input(requests).items()
    }
    return lifecycle.answer(service, call, task, answers)


def _cancel(service: TaskService, call: Call, task_id: str) -> Result:
    task = lifecycle.cancel(call, lifecycle.find(service, call, task_id))
    return status_result(task, call.endpoint.settings)
