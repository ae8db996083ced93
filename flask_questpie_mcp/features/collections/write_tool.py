"""``collections_write`` as ``tools/list`` shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...context import Context
from ...data.writing.many_to_many import linkable_relations
from ...settings import Settings
from ...tables.storage import Tables
from ..tools import Tool
from .batches import normalize_batch, run_batch
from .input_schemas import object_schema
from .members import Caller, members_for, shared_tool
from .released import ReleaseIndex
from .steps import LINKS, WRITES

NAME = "collections_write"
KEY_SCHEMA = {"anyOf": [{"type": "integer"}, {"type": "string"}, {"type": "object"}]}

# Past these, the names would make some hosts cut the description or strip the schema.
_MAX_NAMES_LENGTH = 2_000
_MAX_LINKS_LENGTH = 800


def write_tool(releases: ReleaseIndex, tables: Tables) -> Tool:
    everything = {
        name: list(releases.named(name).exposure.entity.declared.linkable)
        for name, tools in releases.tools.items()
        if tools.keys() & set(WRITES)
    }
    tool = shared_tool(
        releases,
        "write",
        members=members_for(releases, WRITES),
        definition=_define(releases.settings, everything),
        handler=partial(run_batch, tables),
        normalize=normalize_batch,
    )

    if releases.settings.shared_tools:
        return tool

    return replace(tool, definition_for=partial(_definition_for, releases))


def _definition_for(releases: ReleaseIndex, ctx: Context) -> Mapping[str, Any]:
    caller = Caller(releases, ctx)
    links = {
        name: list(
            linkable_relations(releases.view(releases.named(name), "update", ctx))
        )
        if caller.can_use(releases.tools[name].get("update"))
        else []
        for name in caller.collections(WRITES)
    }
    return _define(releases.settings, links)


def _define(settings: Settings, links: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """:param links: The collections that can be written, with linkable relations."""
    is_batch, is_shared = settings.batch_writes, settings.shared_tools
    relations = [f"{each} of {name}" for name in links for each in links[name]]
    has_links = is_batch and (is_shared or bool(relations))
    fields = "collections_describe" if is_shared else "the collection's own tools"
    operations = WRITES + LINKS if has_links else WRITES
    step: dict[str, Any] = {
        "collection": {"type": "string"},
        "operation": {"type": "string", "enum": list(operations)},
        "id": KEY_SCHEMA | {"description": "The record's key. Not for create."},
        "data": {
            "type": "object",
            "description": f"For create and update: values, not formulas, for the"
            f" fields in {fields}. Those left out or null stay as they are.",
        },
        "clear": _array({"type": "string"}, "For update: fields to set to null."),
        "expected_version": {
            "anyOf": KEY_SCHEMA["anyOf"][:2],
            "description": "If the collection has versions: the one you last read.",
        },
    }
    steps = {"type": "array", "items": object_schema(step, ["collection", "operation"])}
    properties: dict[str, Any] = {"steps": steps}

    if not is_shared and links and len('","'.join(links)) <= _MAX_NAMES_LENGTH:
        step["collection"]["enum"] = list(links)

    if has_links:
        step["relation"] = {"type": "string", "description": "For link and unlink."}
        step["ids"] = _array(KEY_SCHEMA, "For link and unlink: the related keys.")

    if is_batch:
        description = _batch_description(settings, has_links, relations)
        step["where"] = {
            "type": "object",
            "description": "For update and delete, in place of id: every record that"
            " matches, with a filter as for listing.",
        }
        step["expected_count"] = {
            "type": "integer",
            "description": "Required with where: how many match. Count them first.",
        }
        properties["idempotency_key"] = {
            "type": "string",
            "description": "A new, unique text. Retrying the same steps with it within"
            " a day returns the first result and writes nothing.",
        }
    else:
        description = "Create, update or delete one record. Give exactly one step."
        properties["steps"] = steps | {"maxItems": 1}

    return {
        "name": NAME,
        "description": description,
        "inputSchema": object_schema(properties, ["steps"]),
        "annotations": {
            "readOnlyHint": False,
            "destructiveHint": True,
            "openWorldHint": False,
        },
    }


def _batch_description(
    settings: Settings, has_links: bool, relations: Sequence[str]
) -> str:
    text = (
        "Create, update and delete records in one transaction: all steps are stored,"
        f" or none. At most {settings.max_write_rows} records in a call. In place of a"
        ' key or foreign key, {"step": 0} is the key of the record that the first step'
        ' created: {"collection": "lines", "operation": "create", "data": {"order_id":'
        ' {"step": 0}}}. Returns each step\'s id, or its count for where.'
    )

    if not has_links:
        return text

    text += " link and unlink add and remove the records in ids, in a relation of id"

    if settings.shared_tools:
        return f"{text}. collections_describe marks such relations linkable."

    listed = ", ".join(relations)

    if len(listed) > _MAX_LINKS_LENGTH:
        return f"{text}."

    return f"{text}. The relations are: {listed}."


def _array(items: Mapping[str, Any], description: str) -> dict[str, Any]:
    return {"type": "array", "items": items, "description": description}
