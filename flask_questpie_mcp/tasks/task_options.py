"""Validates the task options of ``mcp.tool``."""

from __future__ import annotations

from typing import Any

from ..errors import ConfigurationError
from ..features.handlers import check_handler
from ..features.tools import Tool
from ..tables.definitions import DAY
from .task_state import TaskTool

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
