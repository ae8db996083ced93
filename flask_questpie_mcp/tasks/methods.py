"""``tools/call`` of a task tool, and the methods of the Tasks extension."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..features.operation import Result
from ..protocol.replies import Reply
from ..protocol.rpc_errors import (
    INVALID_PARAMS,
    RPCError,
    missing_capabilities,
)
from ..server import subscription_methods
from ..server.call import Call, Handler, Outcome
from ..server.methods import require_feature
from ..server.pipeline import check_access, run_function, run_operation
from . import lifecycle, polling_tools
from .rows import Task
from .task_state import EXTENSION_ID, TaskState, task_support
from .task_status import describe

_Action = Callable[[TaskState, Call, Task], Result]


def call_tool(task_state: TaskState, call: Call) -> Reply:
    """Start a task if the client can follow one. Otherwise make an ordinary call."""
    assert call.tool is not None
    tool, support = task_state.tools[call.tool.name], task_support(call)
    arguments = call.message.params.get("arguments")

    if support is None:
        if tool.required:
            check_access(call, tool.operation)
            raise _needs_extension(call, "This tool runs only as a task, so it")

        return call.reply(run_operation(call, call.tool.operation, arguments))

    # Run every check that could refuse the call now, but not the handler.
    dry_run = replace(
        tool.operation,
        handler=tool.before_task or (lambda arguments, ctx: None),
        render=lambda value, settings: {},
        read_only=True,
    )
    run_operation(call, dry_run, arguments)
    task = lifecycle.start(task_state, call, call.tool.name)

    if support == "tools":
        return call.reply(polling_tools.status_result(task, call.endpoint.settings))

    return call.reply({"resultType": "task", **describe(task, call.endpoint.settings)})


def build_methods(task_state: TaskState) -> dict[str, Handler]:
    return {
        "tasks/get": partial(_serve, _get, task_state),
        "tasks/update": partial(_serve, _update, task_state),
        "tasks/cancel": partial(_serve, _cancel, task_state),
        "subscriptions/listen": _listen,
    }


def _serve(action: _Action, task_state: TaskState, call: Call) -> Reply:
    if task_support(call) != "extension":
        raise _needs_extension(call, "This method")

    task_id = call.message.text("taskId")
    result = run_function(
        call,
        lambda ctx: action(task_state, call, lifecycle.find(task_state, call, task_id)),
    )
    return call.reply(result)


def _get(task_state: TaskState, call: Call, task: Task) -> Result:
    lifecycle.note_fetched(task_state, task)
    return describe(task, call.endpoint.settings)


def _update(task_state: TaskState, call: Call, task: Task) -> Result:
    responses = call.message.params.get("inputResponses")

    if not isinstance(responses, dict):
        raise RPCError(INVALID_PARAMS, "'inputResponses' must be an object.")

    lifecycle.answer(task_state, call, task, responses)
    return {}


def _cancel(task_state: TaskState, call: Call, task: Task) -> Result:
    lifecycle.cancel(call, task)
    return {}


def _listen(call: Call) -> Outcome:
    """Tasks send no notifications, so the acknowledgement lists none of them."""
    wanted = call.message.params.get("notifications")

    if isinstance(wanted, dict) and wanted.get("taskIds"):
        if task_support(call) != "extension":
            raise _needs_extension(call, "Listening to tasks")

    require_feature(call, "subscriptions")
    return subscription_methods.listen(call)


def _needs_extension(call: Call, subject: str) -> RPCError:
    text = f"{subject} needs a client that declares the extension {EXTENSION_ID}."
    required: dict[str, Any] = {"extensions": {EXTENSION_ID: {}}}
    return missing_capabilities(text, required, call.message.modern)
