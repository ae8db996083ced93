"""The interface through which an optional package extends the server."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..features.tools import Tool


@dataclass(frozen=True, kw_only=True)
class ProtocolExtension:
    """One app's support for an MCP extension. Each handler takes the ``Call``."""

    #: Methods of the newest revision, which are added or take a built-in one's place.
    methods: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    #: Tools that are added, or take the place of the declared ones of the same names.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    #: By tool, what answers ``tools/call`` instead of running the tool's operation.
    tool_handlers: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    #: The package's own state for this app.
    state: Any = None
