"""Builds the protocol extension that serves an app's task tools."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..context import Context
from ..features.tools import Tool
from ..policy import add_unique
from ..server.protocol_extensions import ProtocolExtension
from ..server.state import Endpoint
from . import methods, polling_tools
from .task_state import TaskState, TaskTool


@dataclass
class TaskDeclarations:
    """The declared task tools. It is called once for each app."""

    tools: dict[str, TaskTool] = field(default_factory=dict)

    def __call__(self, endpoint: Endpoint) -> ProtocolExtension:
        task_state = TaskState(endpoint, self.tools)
        tools = {
            name: _catalog_entry(endpoint, endpoint.declared.tools[name], tool)
            for name, tool in self.tools.items()
        }

        if endpoint.settings.task_tools:
            taken = dict(endpoint.declared.tools)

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


def _catalog_entry(endpoint: Endpoint, tool: Tool, task: TaskTool) -> Tool:
    """Return the tool as it is listed, and as an ordinary call runs it."""
    operation = tool.operation

    if task.timeout_ms < endpoint.settings.timeout_ms:
        operation = replace(operation, timeout_ms=task.timeout_ms)

    if task.before_task is not None:
        handler = partial(_run_both, task.before_task, operation.handler)
        operation = replace(operation, handler=handler)

    if endpoint.settings.task_tools:
        tool = replace(tool, definition_for=partial(polling_tools.definition_for, tool))

    return replace(tool, operation=operation)


def _run_both(
    first: Callable[..., object], handler: Callable[..., Any], args: Any, ctx: Context
) -> Any:
    first(args, ctx)
    return handler(args, ctx)
