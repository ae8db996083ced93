"""Choose the tools for an app's collections and globals, according to its config."""

from __future__ import annotations

from dataclasses import dataclass

from ...release_operations import COLLECTION_OPERATIONS
from ...settings import Settings
from ...tables.storage import Tables
from ..tool_flags import ToolFlags
from ..tools import Tool
from .collection_tools import crud_tools
from .confirmation import with_confirmation
from .describe_tool import describe_tool
from .members import Members
from .released import ReleaseIndex
from .shared_tools import shared_read_tools
from .steps import WRITES
from .write_tool import write_tool


@dataclass(frozen=True)
class Toolset:
    listed: list[Tool]
    #: The single tools that shared tools replace, and run as their members.
    replaced: list[Tool]


def build_toolset(
    releases: ReleaseIndex, settings: Settings, flags: ToolFlags, tables: Tables
) -> Toolset:
    by_collection: dict[str, dict[str, Tool]] = {}
    listed, replaced = [], []

    for tool in crud_tools(releases, settings):
        name = str(tool.entity)

        if tool.kind == "collection":
            by_collection.setdefault(name, {})[tool.verb] = tool

        if tool.kind == "collection" and settings.shared_tools:
            replaced.append(tool)
        else:
            entity = releases.registry.entities[f"{tool.kind}s"][name]
            listed.append(with_confirmation(tool, entity))

    members = Members(releases, flags, by_collection)

    if settings.shared_tools and members.select(COLLECTION_OPERATIONS):
        listed += [describe_tool(members, settings), *shared_read_tools(members)]

    if (settings.shared_tools or settings.batch_writes) and members.select(WRITES):
        listed.append(write_tool(members, settings, tables))

    return Toolset(listed, replaced)
