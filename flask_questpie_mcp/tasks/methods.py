"""How a call starts a task, and how its client follows it.

Start at :class:`TaskService`. A client with the Tasks extension uses its ``tasks/*``
methods. Under ``MCP_TASK_TOOLS``, any other gets two ordinary tools that do the same.
Every check that could refuse a call runs before its task is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from marshmallow import fields

from ..auth.rules import Access
from ..concurrency import PerProcess
from ..config import Settings
from ..context import Context, call_of
from ..db.tables import DAY
from ..errors import ConfigurationError, ToolError
from ..handlers.signatures import check_handler
from ..handlers.tools import ToolOptions, custom_tool, structured
from ..operation import Result, Tool, to_wire
from ..protocol.errors import INVALID_PARAMS, RPCError, missing_capabilities
from ..protocol.messages import Reply
from ..protocol.revisions import TASKS_EXTENSION_ID
from ..release import Scopes, add_unique
from ..server import subscriptions
from ..server.call import Call, Handler, Outcome
from ..server.endpoint import Endpoint
from ..server.methods import require_feature
from ..server.pipeline import check_access, run_function, run_operation
from ..server.streams import become_stream, wait_for_turn
from . import elicitation, queue, rows
from .queue import Pool, TaskTool, task_support
from .rows import Heartbeat, Task
from .status import describe, summary, tool_result

_Action = Callable[["TaskService", Call, Task], Result]


class TaskService:
    """One app's task tools, and what this process is running: ``endpoint.tasks``.

    ``mcp_task_get`` holds no database connection while it waits, and doesn't wait on a
    server that handles one request at a time. It asks the user a waiting task's
    questions. Starting, polling, answering and cancelling each count against the rate
    limit, and the run does not. Only a run whose handler could start is audited.
    """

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

        for tool in build_tools(self) if settings.task_tools else ():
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
        task = queue.start(self, call, call.tool.name)

        if support == "tools":
            return call.reply(status_result(task, call.endpoint.settings))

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
        tool = replace(tool, definition_for=partial(definition_for, tool))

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
        lambda ctx: action(service, call, queue.find(service, call, task_id)),
    )
    return call.reply(result)


def _get(service: TaskService, call: Call, task: Task) -> Result:
    queue.note_fetched(service, task)
    return describe(task, call.endpoint.settings)


def _update(service: TaskService, call: Call, task: Task) -> Result:
    responses = call.message.params.get("inputResponses")

    if not isinstance(responses, dict):
        raise RPCError(INVALID_PARAMS, "'inputResponses' must be an object.")

    queue.answer(service, call, task, responses)
    return {}


def _cancel(service: TaskService, call: Call, task: Task) -> Result:
    queue.cancel(call, task)
    return {}


def _listen(call: Call) -> Outcome:
    """Tasks send no notifications, so the acknowledgement lists none of them."""
    wanted = call.message.params.get("notifications")

    if isinstance(wanted, dict) and wanted.get("taskIds"):
        if task_support(call) != "extension":
            raise _needs_extension(call, "Listening to tasks")

    require_feature(call, "subscriptions")
    return subscriptions.listen(call)


def _needs_extension(call: Call, subject: str) -> ToolError:
    text = f"{subject} needs a client that declares the extension {TASKS_EXTENSION_ID}."
    required: dict[str, Any] = {"extensions": {TASKS_EXTENSION_ID: {}}}
    return missing_capabilities(text, required, call.message)


_WAIT_SECONDS = 5.0
_FIRST_PAUSE, _MAX_PAUSE = 0.025, 0.5

_STARTS_A_TASK = "Runs in the background: returns a taskId to pass to mcp_task_get."
_NOT_FINISHED = "Not finished yet. Call mcp_task_get with this taskId for the result."
_GET: ToolOptions = {
    "title": "Get a task's result",
    "description": (
        "Get the result of a background task. Waits a few seconds for it. While the"
        ' status is "working", call this again; don\'t start the task again.'
    ),
    "read_only": True,
    "destructive": False,
    "open_world": False,
}
_CANCEL: ToolOptions = {
    "title": "Cancel a task",
    "description": "Cancel a background task, unless it has already ended.",
    "read_only": False,
    "destructive": True,
    "idempotent": True,
    "open_world": False,
}


def build_tools(service: TaskService) -> list[Tool]:
    access = Access(partial(_can_start_a_task, service), Scopes())
    return [
        _tool("mcp_task_get", partial(_get_tool, service), access, _GET),
        _tool("mcp_task_cancel", partial(_cancel_tool, service), access, _CANCEL),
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


def _get_tool(service: TaskService, call: Call, task_id: str) -> Result:
    task, pause = queue.find(service, call, task_id), _FIRST_PAUSE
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
            task = queue.refresh(service, call, task)
            task = _pass_on_questions(service, call, task)
        finally:
            release()

        pause = min(2 * pause, _MAX_PAUSE)

    if task.status in (rows.COMPLETED, rows.FAILED):
        queue.note_fetched(service, task)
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
    return queue.answer(service, call, task, answers)


def _cancel_tool(service: TaskService, call: Call, task_id: str) -> Result:
    task = queue.cancel(call, queue.find(service, call, task_id))
    return status_result(task, call.endpoint.settings)


_DEFAULT_TIMEOUT_MS = 600_000


def task_tool(
    tool: Tool, task: object, timeout_ms: object, before_task: Any
) -> TaskTool:
    name, required = tool.name, task == "required"

    if task is False:
        raise ConfigurationError(f"'before_task' of {name!r} needs 'task=True'.")

    if task is not True and not required:
        raise ConfigurationError(
            f"'task' of {name!r} must be True, False or 'required', not {task!r}."
        )

    if required and tool.operation.workload is not None:
        raise ConfigurationError(
            f"Workloads get no tasks, so {name!r} can't have both 'workload' and"
            " task='required'. Use 'task=True'."
        )

    if timeout_ms is None:
        timeout_ms = _DEFAULT_TIMEOUT_MS

    if type(timeout_ms) is not int or not 1 <= timeout_ms <= DAY:
        raise ConfigurationError(
            f"'timeout_ms' of {name!r} must be an integer from 1 to {DAY:,}, not"
            f" {timeout_ms!r}."
        )

    if before_task is not None:
        check_handler(before_task, f"{name} (before_task)", "args", "ctx")

    return TaskTool(tool.operation, required, timeout_ms, before_task)
