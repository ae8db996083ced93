"""The generated tools as ``tools/list`` shows them.

Every word here is sent with every request that a model makes, for each collection, so
what one tool of a collection explains, the others point to.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ...data.entities import Entity
from ...data.fields import Field
from ...data.kinds import ARRAY_TESTS, OPERATORS
from ...data.payloads import clearable
from ...data.reads import DEFAULT_PAGE_SIZE, MAX_OFFSET
from ...release import COLLECTION_OPERATIONS, tool_name
from ...schema.profile import portable_enums
from ...schema.values import encode_text
from ..tools import docstring
from .released import Released

# Some hosts truncate longer descriptions, and strip larger schemas.
_MAX_DESCRIPTION = 2_000
_MAX_SCHEMA_BYTES = 4_900

_NAMES = {"type": "array", "items": {"type": "string"}}
#: The first of these that is released describes the fields. Tools with records lead.
_DESCRIBING = sorted(
    COLLECTION_OPERATIONS,
    key=lambda verb: "columns" not in COLLECTION_OPERATIONS[verb].arguments,
)


@dataclass(frozen=True)
class ToolView:
    """The fields, relations and operations to show: all, or one caller's."""

    released: Released
    readable: Mapping[str, Field]
    writable: Mapping[str, Field]
    relations: Collection[str]
    verbs: Collection[str]

    @property
    def entity(self) -> Entity:
        return self.released.exposure.entity


def about(released: Released) -> str | None:
    """Return the description from the config, the declaration or the model."""
    entity = released.exposure.entity
    written = docstring(entity.model) or ""

    # A dataclass is given its signature as a docstring, hidden fields and all.
    if written.startswith(f"{entity.model.__name__}("):
        written = ""

    summary = " ".join(written.partition("\n\n")[0].split())
    return released.entry.description or entity.declared.description or summary or None


def define(shown: ToolView, verb: str) -> dict[str, Any]:
    return {
        "name": tool_name(shown.entity.name, verb),
        "description": _description(shown, verb),
        "inputSchema": input_schema(shown, verb),
        "annotations": COLLECTION_OPERATIONS[verb].annotations,
    }


def input_schema(shown: ToolView, verb: str) -> dict[str, Any]:
    schema = _input_schema(shown, verb, comments=True)

    if len(msgspec.json.encode(schema, enc_hook=encode_text)) > _MAX_SCHEMA_BYTES:
        return _input_schema(shown, verb, comments=False)

    return schema


def _description(shown: ToolView, verb: str) -> str:
    entity = shown.entity
    name, single = entity.name, entity.declared.kind == "globals"
    record = name if single else f"a record of {name}"
    declared = COLLECTION_OPERATIONS[verb]
    text = declared.summary.format(name=name, record=record)
    first = next((each for each in _DESCRIBING if each in shown.verbs), verb)

    if verb in (first, "create") and (summary := about(shown.released)):
        text = f"{text} {summary}"

    if verb == first and declared.read_only and shown.readable:
        listed = f"{text}\nFields: {_fields(shown, comments=True)}"
        brief = f"{text}\nFields: {_fields(shown, comments=False)}"
        text = listed if len(listed) <= _MAX_DESCRIPTION else brief

    return text if len(text) <= _MAX_DESCRIPTION else f"{text[:_MAX_DESCRIPTION]}..."


def _fields(shown: ToolView, comments: bool) -> str:
    entries = []

    for name, field in shown.readable.items():
        entry = f"{name} ({_type_name(field)})"

        if comments and field.description:
            entry += f" {field.description.rstrip('.')}"

        entries.append(entry)

    return "; ".join(entries) + "."


def _type_name(field: Field) -> str:
    kind, stated = field.kind, field.json_schema.get("enum")

    if field.parser is not None and stated:
        return "|".join(str(choice) for choice in stated if choice is not None)

    return kind.name.replace("enum", "|".join(kind.choices))


def _input_schema(shown: ToolView, verb: str, comments: bool) -> dict[str, Any]:
    entity, takes = shown.entity, COLLECTION_OPERATIONS[verb].arguments
    properties: dict[str, Any] = {}

    if "id" in takes and entity.declared.kind == "collections":
        properties["id"] = _id(entity)

    if "where" in takes:
        properties["where"] = _where(shown, verb)

    if "sort" in takes:
        properties["sort"] = _NAMES | {"description": 'Fields; "-field" descends.'}

    if "columns" in takes:
        properties["columns"] = _NAMES | {"description": "Only these fields."}

    if "with" in takes and shown.relations:
        properties["with"] = _choice(shown.relations, "Related records to add.")

    if "cursor" in takes:
        properties |= _paging(shown)

    if "data" in takes:
        properties |= _changes(shown, verb, comments)

    if "expected_version" in takes and entity.version is not None:
        properties["expected_version"] = _plain(
            entity.version, description=f"The {entity.version.name} that you last read."
        )

    required = ["id", "expected_version", *(["data"] if verb == "create" else [])]
    return _object(properties, [name for name in required if name in properties])


def _where(shown: ToolView, verb: str) -> dict[str, Any]:
    if verb == "count" and "list" in shown.verbs:
        listing = tool_name(shown.entity.name, "list")
        return {"type": "object", "description": f"As in {listing}."}

    arrays = any(ARRAY_TESTS[0] in f.operators for f in shown.readable.values())
    operators = " ".join(o for o in OPERATORS if arrays or o not in ARRAY_TESTS)
    return {
        "type": "object",
        "description": (
            "{field: value} or {field: {operator: value}}; all must hold. Group with"
            f" OR: [{{..}}] and NOT: {{..}}. Operators: {operators}."
        ),
    }


def _paging(shown: ToolView) -> dict[str, Any]:
    maximum = shown.released.exposure.page_size
    default = min(maximum, DEFAULT_PAGE_SIZE)
    return {
        # No maximum, or a host would refuse what is only clamped.
        "limit": {
            "type": "integer",
            "description": f"Default {default}, at most {maximum}.",
        },
        "offset": {"type": "integer", "minimum": 0, "maximum": MAX_OFFSET},
        "cursor": {
            "type": "string",
            "description": "The last nextCursor; keep where and sort the same.",
        },
    }


def _changes(shown: ToolView, verb: str, comments: bool) -> dict[str, Any]:
    creating = verb == "create"
    explained = not creating and "create" in shown.verbs
    fields = {
        name: field
        for name, field in shown.writable.items()
        if creating or field not in shown.entity.key
    }
    data = _object(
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
        return _object(parts, list(parts))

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


def _object(properties: Mapping[str, Any], required: list[str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }
