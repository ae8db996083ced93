"""Choose the tools for an app's collections and globals, according to its config."""

from __future__ import annotations

from dataclasses import dataclass

from ...release_operations import COLLECTION_OPERATIONS
from ...tables.storage import Tables
from ..tools import Tool
from .collection_tools import single_tool
from .describe_tool import describe_tool
from .members import members_for
from .released import ReleaseIndex
from .shared_tools import read_tools
from .steps import WRITES
from .write_tool import write_tool


@dataclass(frozen=True)
class Toolset:
    listed: list[Tool]
    #: The single tools that shared tools replace, and run as their members.
    replaced: list[Tool]


def build_toolset(releases: ReleaseIndex, tables: Tables) -> Toolset:
    settings = releases.settings
    listed, replaced = list[Tool](), list[Tool]()

    for entity, released in releases.entities.items():
        tools = {
            verb: single_tool(releases, released, verb) for verb in released.access
        }

        if entity.declared.kind == "globals":
            listed += tools.values()
        else:
            releases.tools[entity.name] = tools
            (replaced if settings.shared_tools else listed).extend(tools.values())

    if settings.shared_tools and members_for(releases, COLLECTION_OPERATIONS):
        listed += [describe_tool(releases), *read_tools(releases)]

    if (settings.shared_tools or settings.batch_writes) and members_for(
        releases, WRITES
    ):
        listed.append(write_tool(releases, tables))

    return Toolset(listed, replaced)
