"""``tools/call`` of a task tool, and the methods of the Tasks extension."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..concurrency import PerProcess
from ..context import Context
from ..features.operation import Result
from ..features.tools import Tool
from ..policy import add_unique
from ..protocol.replies import Reply
from ..protocol.revisions import TASKS_EXTENSION_ID
from ..protocol.rpc_errors import (
    INVALID_PARAMS,
    RPCError,
    missing_capabilities,
)
from ..server import subscription_methods
from ..server.call import Call, Handler, Outcome
from ..server.methods import require_feature
from ..server.pipeline import check_access, run_function, run_operation
from ..server.state import Endpoint
from ..settings import Settings
from . import lifecycle, polling_tools
from .lease import Heartbeat
from .pool import Pool
from .rows import Task
from .task_state import TaskTool, task_support
from .task_status import describe

_Action = Callable[["TaskService", Call, Task], Result]


class TaskService:
    """One app's task tools, and what this process is running: ``endpoint.tasks``."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.tools = endpoint.declared.tasks
        self.pool = PerProcess(Pool)
        #: The heartbeat of each task that this process is running, by the task's id.
        self.heartbeats: PerProcess[dict[str, Heartbeat]] = PerProcess(dict)
        #: The ids of tasks that were fetched here, until their rows say so.
        self.fetched: PerProcess[set[str]] = PerProcess(set)
        #: Methods of the newest revision. They come before the server's own.
        self.methods: dict[str, Handler] = {
            "tasks/get": partial(_serve, _get, self),
            "tasks/update": partial(_serve, _update, self),
            "tasks/cancel": partial(_serve, _cancel, self),
            "subscriptions/listen": _listen,
        }

    def custom_tools(self) -> dict[str, Tool]:
        """Return the app's custom tools for its catalog, with any polling tools."""
        settings, tools = self.endpoint.settings, dict(self.endpoint.declared.tools)

        for name, task in self.tools.items():
            tools[name] = _catalog_entry(tools[name], task, settings)

        for tool in polling_tools.build_tools(self) if settings.task_tools else ():
            add_unique(tools, tool.name, tool, "tools")

        return tools

    def call_tool(self, call: Call) -> Reply:
        """Start a task if the client can follow one, or else make an ordinary call."""
        assert call.tool is not None
        tool, support = self.tools[call.tool.name], task_support(call)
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
        task = lifecycle.start(self, call, call.tool.name)

        if support == "tools":
            return call.reply(polling_tools.status_result(task, call.endpoint.settings))

        return call.reply(
            {"resultType": "task", **describe(task, call.endpoint.settings)}
        )


def _catalog_entry(tool: Tool, task: TaskTool, settings: Settings) -> Tool:
    """Return the tool as it is listed, and as an ordinary call runs it."""
    operation = tool.operation

    if task.timeout_ms < settings.timeout_ms:
        operation = replace(operation, timeout_ms=task.timeout_ms)

    if task.before_task is not None:
        handler = partial(_run_both, task.before_task, operation.handler)
        operation = replace(operation, handler=handler)

    if settings.task_tools:
        tool = replace(tool, definition_for=partial(polling_tools.definition_for, tool))

    return replace(tool, operation=operation)


def _run_both(
    first: Callable[..., object], handler: Callable[..., Any], args: Any, ctx: Context
) -> Any:
    first(args, ctx)
    return handler(args, ctx)


def _serve(action: _Action, service: TaskService, call: Call) -> Reply:
    if task_support(call) != "extension":
        raise _needs_extension(call, "This method")

    task_id = call.message.text("taskId")
    result = run_function(
        call,
        lambda ctx: action(service, call, lifecycle.find(service, call, task_id)),
    )
    return call.reply(result)


def _get(service: TaskService, call: Call, task: Task) -> Result:
    lifecycle.note_fetched(service, task)
    return describe(task, call.endpoint.settings)


def _update(service: TaskService, call: Call, task: Task) -> Result:
    responses = call.message.params.get("inputResponses")

    if not isinstance(responses, dict):
        raise RPCError(INVALID_PARAMS, "'inputResponses' must be an object.")

    lifecycle.answer(service, call, task, responses)
    return {}


def _cancel(service: TaskService, call: Call, task: Task) -> Result:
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
    text = f"{subject} needs a client that declares the extension {TASKS_EXTENSION_ID}."
    required: dict[str, Any] = {"extensions": {TASKS_EXTENSION_ID: {}}}
    return missing_capabilities(text, required, call.message.modern)
