"""One app's task tools, and what this process is running."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..concurrency import PerProcess
from ..context import Context
from ..errors import ConfigurationError
from ..features.operation import Operation
from ..server.call import Call
from ..server.state import Endpoint
from .lease import Heartbeat
from .pool import Pool

EXTENSION_ID = "io.modelcontextprotocol/tasks"


@dataclass(frozen=True)
class TaskTool:
    #: What the task runs.
    operation: Operation
    required: bool
    timeout_ms: int
    before_task: Callable[[Any, Context], object] | None


@dataclass(frozen=True)
class TaskState:
    endpoint: Endpoint
    tools: Mapping[str, TaskTool]
    pool: PerProcess[Pool] = field(default_factory=lambda: PerProcess(Pool))
    #: The heartbeat of each task that this process is running, by the task's id.
    heartbeats: PerProcess[dict[str, Heartbeat]] = field(
        default_factory=lambda: PerProcess(dict)
    )
    #: The ids of tasks that were fetched here, until their rows say so.
    fetched: PerProcess[set[str]] = field(default_factory=lambda: PerProcess(set))


def task_state_of(endpoint: Endpoint) -> TaskState:
    if (extension := endpoint.extensions.get(EXTENSION_ID)) is None:
        raise ConfigurationError(
            "This app declares no tool with 'task=True'. A worker must create the same"
            " app as the web process does."
        )

    task_state: TaskState = extension.state
    return task_state


def task_support(call: Call) -> Literal["extension", "tools"] | None:
    """Return how this call's client can follow a task, if it can."""
    if "extensions" not in call.client.features:
        return None

    declared = call.client_capabilities.get("extensions")

    if call.message.modern and isinstance(declared, dict) and EXTENSION_ID in declared:
        return "extension"

    return "tools" if call.endpoint.settings.task_tools else None
