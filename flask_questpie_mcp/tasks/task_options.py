"""The task options of ``mcp.tool``, and the protocol extension that serves them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..context import Context
from ..declared import Declarations
from ..errors import ConfigurationError
from ..features.handlers import check_handler
from ..features.tools import Tool
from ..policy import add_unique
from ..server.protocol_extensions import ProtocolExtension
from ..server.state import State
from ..tables.definitions import DAY
from . import methods, polling_tools
from .task_state import EXTENSION_ID, TaskState, TaskTool

_DEFAULT_TIMEOUT_MS = 600_000


@dataclass
class TaskDeclarations:
    tools: dict[str, TaskTool] = field(default_factory=dict)

    def __call__(self, state: State) -> ProtocolExtension:
        task_state = TaskState(state, self.tools)
        tools = {
            name: _catalog_entry(state, state.declared.tools[name], tool)
            for name, tool in self.tools.items()
        }

        if state.settings.task_tools:
            taken = dict(state.declared.tools)

            for name, tool in polling_tools.build_tools(task_state).items():
                add_unique(taken, name, tool, "tools")
                tools[name] = tool

        return ProtocolExtension(
            methods=methods.build_methods(task_state),
            tools=tools,
            tool_handlers=dict.fromkeys(
                self.tools, partial(methods.call_tool, task_state)
            ),
            state=task_state,
        )


def declare_task(
    declared: Declarations,
    tool: Tool,
    task: object,
    timeout_ms: object,
    before_task: Any,
) -> None:
    """Validate a tool's task options, and declare it."""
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

    add_unique(declared.tools, name, tool, "tools")
    extension = declared.extensions.setdefault(EXTENSION_ID, TaskDeclarations())
    assert isinstance(extension, TaskDeclarations)
    extension.tools[name] = TaskTool(tool.operation, required, timeout_ms, before_task)


def _catalog_entry(state: State, tool: Tool, task: TaskTool) -> Tool:
    """Return the tool as it is listed, and as an ordinary call runs it."""
    operation = tool.operation

    if task.timeout_ms < state.settings.timeout_ms:
        operation = replace(operation, timeout_ms=task.timeout_ms)

    if task.before_task is not None:
        handler = partial(_run_both, task.before_task, operation.handler)
        operation = replace(operation, handler=handler)

    if state.settings.task_tools:
        tool = replace(tool, definition_for=partial(polling_tools.definition_for, tool))

    return replace(tool, operation=operation)


def _run_both(
    first: Callable[..., object], handler: Callable[..., Any], args: Any, ctx: Context
) -> Any:
    first(args, ctx)
    return handler(args, ctx)
