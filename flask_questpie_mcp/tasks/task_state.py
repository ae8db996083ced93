"""A tool that runs as a task, and the clients that can follow one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..context import Context
from ..features.operation import Operation
from ..protocol.revisions import TASKS_EXTENSION_ID
from ..server.call import Call


@dataclass(frozen=True)
class TaskTool:
    #: What the task runs.
    operation: Operation
    required: bool
    timeout_ms: int
    before_task: Callable[[Any, Context], object] | None


def task_support(call: Call) -> Literal["extension", "tools"] | None:
    """Return how this call's client can follow a task, if it can."""
    if "extensions" not in call.client.features:
        return None

    declared = call.client_capabilities.get("extensions")

    if (
        call.message.modern
        and isinstance(declared, dict)
        and TASKS_EXTENSION_ID in declared
    ):
        return "extension"

    return "tools" if call.endpoint.settings.task_tools else None
