"""The declarations made on an extension, before config is applied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .auth.callers import Loaders
from .context import Context
from .data.collection_options import Declaration
from .features.prompts import Prompt, Provider
from .features.resources import Resource
from .features.routes.route_options import RouteDeclaration
from .features.tools import Tool

if TYPE_CHECKING:
    from .server.diagnostics import Diagnostic
    from .tasks.task_state import TaskTool


@dataclass
class Declarations:
    """Everything declared on one extension, shared by all of its apps."""

    tools: dict[str, Tool] = field(default_factory=dict)
    collections: dict[str, Declaration] = field(default_factory=dict)
    globals: dict[str, Declaration] = field(default_factory=dict)
    routes: list[RouteDeclaration] = field(default_factory=list)
    resources: dict[str, Resource] = field(default_factory=dict)
    prompts: dict[str, Prompt] = field(default_factory=dict)
    providers: dict[str, Provider] = field(default_factory=dict)
    loaders: Loaders = field(default_factory=Loaders)
    before_route: list[Callable[[Context], object]] = field(default_factory=list)
    sinks: list[Callable[[Diagnostic], object]] = field(default_factory=list)
    #: Those of the tools that may run as tasks.
    tasks: dict[str, TaskTool] = field(default_factory=dict)
    task_runner: Callable[[str], object] | None = None
    #: Changes made through tool handles before there was an app. Applied to every app.
    initial_flags: dict[str, str] = field(default_factory=dict)
    in_use: bool = False
