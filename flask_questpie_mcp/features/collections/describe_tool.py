"""``collections_describe``, which replaces the single tools' definitions."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...context import Context
from ...data.input_errors import unknown
from ...data.mapping.fields import Field
from ...data.name_lists import read_names
from ...data.writing.many_to_many import linkable_relations
from ...data.writing.write_data import clearable
from ...release_operations import COLLECTION_OPERATIONS
from ...settings import Settings
from ..operation import Arguments, MemberDenied, Operation
from ..tool_results import render
from ..tools import Tool
from ..wire_format import without_none
from .calls import check_names
from .members import CallerMembers, Members
from .resource_contents import any_takes, describe_relations, search_fields
from .shared_tools import READS
from .tool_definitions import about

_DEFINITION = {
    "name": "collections_describe",
    "description": (
        "Start here. With no names, list the collections that you can use. With names,"
        " give their fields, relations and operations, for the other collections_"
        " tools."
    ),
    "inputSchema": {
        "type": "object",
        "properties": {"names": {"type": "array", "items": {"type": "string"}}},
        "additionalProperties": False,
    },
    "annotations": COLLECTION_OPERATIONS["get"].annotations,
}


def describe_tool(members: Members, settings: Settings) -> Tool:
    return Tool(
        operation=Operation(
            name="collections_describe",
            access=members.access(COLLECTION_OPERATIONS),
            handler=partial(_run, members, settings),
            render=render,
            read_only=True,
            workload=members.workload(COLLECTION_OPERATIONS),
        ),
        definition=_DEFINITION,
        kind="collection",
        verb="describe",
    )


def _run(
    members: Members, settings: Settings, arguments: Arguments, ctx: Context
) -> dict[str, Any]:
    check_names(arguments, ["names"], ())
    caller = CallerMembers(members, ctx)
    names = read_names(arguments.get("names"), "names")

    if not names:
        index = caller.collections(COLLECTION_OPERATIONS)
        return {"collections": [_summary(caller, name) for name in index]}

    for name in names:
        if not caller.operations(name):
            known = caller.collections(COLLECTION_OPERATIONS)
            raise MemberDenied(unknown("collection", name, known, "names"), ())

    return {"collections": [_describe(caller, name, settings) for name in names]}


def _summary(caller: CallerMembers, name: str) -> dict[str, Any]:
    return without_none(
        name=name,
        description=about(caller.members.released(name)),
        operations=caller.operations(name),
    )


def _describe(caller: CallerMembers, name: str, settings: Settings) -> dict[str, Any]:
    usable = caller.operations(name)
    view = caller.members.view(name, usable[0], caller.ctx)
    entity, reads = view.entity, not set(READS).isdisjoint(usable)
    readable = view.readable if reads else {}
    writable = view.writable() if any_takes("data", usable) else {}
    references = view.references() if reads else {}
    relations = describe_relations(view) if reads else {}

    if settings.batch_writes and "update" in usable:
        for each in linkable_relations(view):
            relations.setdefault(each, {"many": True})["linkable"] = True

    described = _summary(caller, name) | without_none(
        key=[field.name for field in entity.key],
        fields={
            each: _field(field, each in readable, each in writable)
            | without_none(references=references.get(each))
            for each, field in {**readable, **writable}.items()
        },
        relations=relations,
        search=search_fields(view, usable),
    )

    if entity.version is not None and any_takes("expected_version", usable):
        described["version"] = entity.version.name

    return described


def _field(field: Field, readable: bool, writable: bool) -> dict[str, Any]:
    """Describe a field. False values are omitted, to save the model's tokens."""
    has_choices = "enum" in field.json_schema
    is_opaque = readable and "eq" not in field.operators
    return without_none(
        type=field.kind.name,
        description=field.description,
        schema=field.json_schema if writable or has_choices else None,
        operators=list(field.operators) if is_opaque else None,
        nullable=(field.nullable if readable else clearable(field)) or None,
        writable=writable or None,
        required=(writable and field.required) or None,
        writeOnly=not readable or None,
    )
