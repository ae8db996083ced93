"""The read tools of ``MCP_SHARED_TOOLS``, which take the collection as an argument.

Their definitions name no collection, so their size doesn't grow with the app.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ...release_operations import COLLECTION_OPERATIONS, shared_tool_name
from ..operation import Arguments
from ..tools import Tool
from .calls import normalize
from .input_schemas import input_schema
from .members import Caller, members_for, shared_tool
from .released import ReleaseIndex
from .tool_view import ToolView
from .write_tool import KEY_SCHEMA

READS = tuple(name for name, each in COLLECTION_OPERATIONS.items() if each.read_only)

_PATHS = (
    'A field may be a path through relations to one record, as "album.artist.name". In'
    " where, a relation to many takes {rel: {some|none|every: {..}}}."
)
#: The arguments whose schemas depend on the collection. The rest are the single tool's.
_GENERIC: Mapping[str, Mapping[str, Any]] = {
    "id": KEY_SCHEMA | {"description": "The record's key; an object if it has parts."},
    "with": {
        "type": "array",
        "items": {"type": "string"},
        "description": "Relations whose records to add.",
    },
    "search": {
        "type": "string",
        "description": "Words to find, if the collection has search fields.",
    },
}


def read_tools(releases: ReleaseIndex) -> Iterator[Tool]:
    for verb in READS:
        if members := members_for(releases, [verb]):
            yield shared_tool(
                releases,
                verb,
                members=members,
                definition=_define(releases, members, verb),
                handler=partial(_run, verb),
                normalize=normalize,
            )


def _run(verb: str, caller: Caller, given: Arguments) -> Any:
    arguments = dict(given)
    tool = caller.require(arguments.pop("collection", None), verb)
    loaded = tool.operation.load(arguments, caller.ctx)
    return caller.invoke(tool, tool.operation.handler, loaded)


def _define(releases: ReleaseIndex, tools: list[Tool], verb: str) -> dict[str, Any]:
    declared = COLLECTION_OPERATIONS[verb]
    # Any member will do: with no fields or relations, nothing of its own is left.
    blank = ToolView(releases.named(str(tools[0].entity)), {}, {}, (), [verb])
    schema = input_schema(blank, verb)
    used = {name for t in tools for name in t.definition["inputSchema"]["properties"]}
    known = {**schema["properties"], **_GENERIC}
    properties = {name: known[name] for name in declared.arguments if name in used}
    summary = declared.summary.format(name="records", record="a record")

    if "where" in properties:
        summary += f" {_PATHS}"

    return {
        "name": shared_tool_name(verb),
        "description": f"{summary} collections_describe has the names to use.",
        "inputSchema": schema
        | {
            "properties": {"collection": {"type": "string"}, **properties},
            "required": ["collection", *schema.get("required", ())],
        },
        "annotations": declared.annotations,
    }
