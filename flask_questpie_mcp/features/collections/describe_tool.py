"""Describe a collection or a global to one caller.

``collections_describe``, which replaces the single tools' definitions, and the schema
resources tell the same facts. The tool's reader is a model, so it gets them in brief.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ...data.access.visibility import CallerView
from ...data.input_errors import unknown
from ...data.mapping.fields import Field
from ...data.name_lists import read_names
from ...data.writing.many_to_many import linkable_relations
from ...data.writing.write_data import clearable
from ...release_operations import COLLECTION_OPERATIONS
from ..operation import Arguments, MemberDenied
from ..tools import Tool
from ..wire_format import without_none
from .calls import check_names
from .members import Caller, members_for, shared_tool
from .released import ReleaseIndex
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


def describe_tool(releases: ReleaseIndex) -> Tool:
    members = members_for(releases, COLLECTION_OPERATIONS)
    return shared_tool(
        releases, "describe", members=members, definition=_DEFINITION, handler=_run
    )


def describe(view: CallerView, verbs: Collection[str], brief: bool) -> dict[str, Any]:
    """Return the fields and relations, for a caller who may use these operations."""
    reads, queried = not set(READS).isdisjoint(verbs), _any_takes("where", verbs)
    readable = view.readable if reads else {}
    writable = view.writable() if _any_takes("data", verbs) else {}
    references = view.references() if reads else {}
    relations = view.relations() if reads else {}
    key = [field.name for field in view.entity.key]
    search = [field.name for field in view.searchable()]
    fields = {}

    for name, field in ({**readable, **writable} if brief else readable).items():
        facts = without_none(
            type=field.kind.name,
            description=field.description,
            references=references.get(name),
            schema=field.json_schema,
            nullable=field.nullable if name in readable else clearable(field),
            writable=name in writable,
            required=field.required if name in writable else None,
            operators=list(field.operators) if queried else None,
            sortable=field.sortable if queried else None,
        )
        fields[name] = _in_brief(facts, field, name in readable) if brief else facts

    return without_none(
        key=key if view.entity.declared.kind == "collections" else None,
        fields=fields,
        search=search if search and _any_takes("search", verbs) else None,
        relations={
            name: {"collection": target.entity.name, "many": relation.many}
            for name, (relation, target) in relations.items()
        },
    )


def _in_brief(facts: dict[str, Any], field: Field, readable: bool) -> dict[str, Any]:
    """Leave out what is false, and what the field's type implies."""
    is_opaque = readable and "eq" not in field.operators
    has_schema = facts["writable"] or "enum" in field.json_schema
    facts = facts | {
        "schema": has_schema and field.json_schema,
        "operators": is_opaque and list(field.operators),
        "sortable": False,
        "writeOnly": not readable,
    }
    return {name: value for name, value in facts.items() if value is not False}


def _any_takes(argument: str, verbs: Collection[str]) -> bool:
    return any(argument in COLLECTION_OPERATIONS[verb].arguments for verb in verbs)


def _run(caller: Caller, arguments: Arguments) -> dict[str, Any]:
    check_names(arguments, ["names"], ())
    names = read_names(arguments.get("names"), "names")

    if not names:
        index = caller.collections(COLLECTION_OPERATIONS)
        return {"collections": [_summary(caller, name) for name in index]}

    for name in names:
        if not caller.operations(name):
            known = caller.collections(COLLECTION_OPERATIONS)
            raise MemberDenied(unknown("collection", name, known, "names"), ())

    return {"collections": [_details(caller, name) for name in names]}


def _summary(caller: Caller, name: str) -> dict[str, Any]:
    return without_none(
        name=name,
        description=about(caller.releases.named(name)),
        operations=caller.operations(name),
    )


def _details(caller: Caller, name: str) -> dict[str, Any]:
    releases, verbs = caller.releases, caller.operations(name)
    view = releases.view(releases.named(name), verbs[0], caller.ctx)
    described = _summary(caller, name) | describe(view, verbs, brief=True)

    if releases.settings.batch_writes and "update" in verbs:
        for each in linkable_relations(view):
            described["relations"].setdefault(each, {"many": True})["linkable"] = True

    if view.entity.version is not None and _any_takes("expected_version", verbs):
        described["version"] = view.entity.version.name

    return described
