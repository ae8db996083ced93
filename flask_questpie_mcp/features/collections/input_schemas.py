"""The JSON Schemas of the generated tools' arguments."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from ...data.columns.value_kinds import ARRAY_TESTS, OPERATORS
from ...data.mapping.entities import Entity
from ...data.mapping.fields import Field
from ...data.reading.reads import DEFAULT_PAGE_SIZE, MAX_OFFSET
from ...data.writing.write_data import clearable
from ...release_operations import COLLECTION_OPERATIONS, tool_name
from ...schema.json_values import encode_text
from ...schema.portable_profile import portable_enums
from ...settings import app_zone
from .tool_view import ToolView

# Some hosts strip larger schemas.
_MAX_SCHEMA_BYTES = 4_900

_NAMES = {"type": "array", "items": {"type": "string"}}
_AGGREGATE = {
    "measures": _NAMES
    | {
        "description": "count() count(f) count_distinct(f) sum(f) avg(f) min(f) max(f)."
        " f may be a * b, a + b or a - b. Default count()."
    },
    "having": {
        "type": "object",
        "description": 'Filters groups, like where: {"count()": {"gt": 1}}.',
    },
    "sort": _NAMES | {"description": 'Groups or measures; "-sum(f)" descends.'},
}


def input_schema(shown: ToolView, verb: str) -> dict[str, Any]:
    schema = _input_schema(shown, verb, comments=True)

    if len(msgspec.json.encode(schema, enc_hook=encode_text)) > _MAX_SCHEMA_BYTES:
        return _input_schema(shown, verb, comments=False)

    return schema


def _input_schema(shown: ToolView, verb: str, comments: bool) -> dict[str, Any]:
    entity, takes = shown.entity, COLLECTION_OPERATIONS[verb].arguments
    properties: dict[str, Any] = {}

    if "id" in takes and entity.declared.kind == "collections":
        properties["id"] = _id(entity)

    if "where" in takes:
        properties["where"] = _where(shown, verb)

    if "search" in takes:
        properties |= _search(shown)

    if "measures" in takes:
        properties["group_by"] = _NAMES | {
            "description": "Fields, or year(f) quarter(f) month(f) week(f) day(f) in"
            f" {app_zone()}. Leave out for one total."
        }
        properties |= _AGGREGATE | _paging(shown, shown.released.exposure.page_size)
    elif "sort" in takes:
        properties["sort"] = _NAMES | {"description": 'Fields; "-field" descends.'}

    if "columns" in takes:
        properties["columns"] = _NAMES | {"description": "Only these."}

    if "with" in takes and shown.relations:
        properties["with"] = _choice(shown.relations, "Relations to add.")

    if "cursor" in takes:
        properties |= _paging(shown, DEFAULT_PAGE_SIZE)
        properties["cursor"] = {
            "type": "string",
            "description": "The last nextCursor; keep other arguments.",
        }

    if "data" in takes:
        properties |= _changes(shown, verb, comments)

    if "expected_version" in takes and entity.version is not None:
        properties["expected_version"] = _plain(
            entity.version, description=f"The {entity.version.name} that you last read."
        )

    required = ["id", "expected_version", *(["data"] if verb == "create" else [])]
    return object_schema(properties, [name for name in required if name in properties])


def _where(shown: ToolView, verb: str) -> dict[str, Any]:
    if verb != "list" and "list" in shown.verbs:
        listing = tool_name(shown.entity.name, "list")
        return {"type": "object", "description": f"As in {listing}."}

    arrays = any(ARRAY_TESTS[0] in f.operators for f in shown.readable.values())
    operators = " ".join(o for o in OPERATORS if arrays or o not in ARRAY_TESTS)
    text = (
        "{field: value} or {field: {op: value}}; all must hold. OR: [{..}], NOT: {..}."
        f" Ops: {operators}."
    )
    many = {shown.released.exposure.relations[name].many for name in shown.paths}

    if False in many:
        text += " A field may be rel.field."

    if True in many:
        text += " {rel: {some|none|every: {..}}}"

    return {"type": "object", "description": text}


def _search(shown: ToolView) -> dict[str, Any]:
    names = [name for name in shown.entity.declared.search if name in shown.readable]
    text = f"Words to find in {', '.join(names)}, ignoring case and accents."
    return {"search": {"type": "string", "description": text}} if names else {}


def _paging(shown: ToolView, default: int) -> dict[str, Any]:
    maximum = shown.released.exposure.page_size
    return {
        # No maximum, or a host would reject a value that we only clamp.
        "limit": {
            "type": "integer",
            "description": f"Default {min(default, maximum)}, at most {maximum}.",
        },
        "offset": {"type": "integer", "minimum": 0, "maximum": MAX_OFFSET},
    }


def _changes(shown: ToolView, verb: str, comments: bool) -> dict[str, Any]:
    creating = verb == "create"
    explained = not creating and "create" in shown.verbs
    fields = {
        name: field
        for name, field in shown.writable.items()
        if creating or field not in shown.entity.key
    }
    data = object_schema(
        {
            name: _value(field, creating, comments and not explained)
            for name, field in fields.items()
        },
        [name for name, field in fields.items() if creating and field.required],
    )
    nullable = [name for name, field in fields.items() if clearable(field)]

    if creating or not nullable:
        return {"data": data}

    return {"data": data, "clear": _choice(nullable, "Fields to set to null.")}


def _value(field: Field, creating: bool, comments: bool) -> dict[str, Any]:
    schema = dict(field.json_schema)

    # A host that fills in defaults would overwrite what an update leaves out.
    if not creating:
        schema.pop("default", None)

    if comments and field.description:
        stated = schema.get("description", "").removeprefix(field.description)
        schema["description"] = f"{field.description} {stated.strip()}".strip()

    return portable_enums(schema)


def _id(entity: Entity) -> dict[str, Any]:
    if len(entity.key) > 1:
        parts = {field.name: _plain(field) for field in entity.key}
        return object_schema(parts, list(parts))

    field = entity.key[0]
    named = {} if field.name == "id" else {"description": f"Its {field.name}."}
    return _plain(field, **named)


def _plain(field: Field, **extra: str) -> dict[str, Any]:
    """Return a field's type without its bounds, for a value that is only looked up."""
    schema = field.kind.json_schema
    kept = {key: schema[key] for key in ("type", "format", "enum") if key in schema}
    return portable_enums(kept | extra)


def _choice(names: Collection[str], description: str) -> dict[str, Any]:
    items = {"type": "string", "enum": list(names)}
    return {"type": "array", "items": items, "description": description}


def object_schema(properties: Mapping[str, Any], required: list[str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }
