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
from ...release import tool_name
from ..tools import docstring
from .released import Released

# What hosts are known to cut or strip beyond.
_MAX_DESCRIPTION = 2_000
_MAX_SCHEMA_BYTES = 4_900

_READS = {"readOnlyHint": True, "openWorldHint": False}
_ANNOTATIONS = {
    "list": _READS,
    "count": _READS,
    "get": _READS,
    "create": {"readOnlyHint": False, "destructiveHint": False, "openWorldHint": False},
    "update": {
        "readOnlyHint": False,
        "destructiveHint": True,
        "idempotentHint": True,
        "openWorldHint": False,
    },
}
_ANNOTATIONS["delete"] = _ANNOTATIONS["update"]
_NAMES = {"type": "array", "items": {"type": "string"}}


@dataclass(frozen=True)
class Offer:
    """What a definition is to show: all that is released, or one caller's part."""

    released: Released
    readable: Mapping[str, Field]
    writable: Mapping[str, Field]
    relations: Collection[str]
    verbs: Collection[str]

    @property
    def entity(self) -> Entity:
        return self.released.exposure.entity


def about(released: Released) -> str | None:
    """What the entity is, in the words of the release, the declaration or the model."""
    entity = released.exposure.entity
    written = docstring(entity.model) or ""

    # A dataclass is given its signature as a docstring, hidden fields and all.
    if written.startswith(f"{entity.model.__name__}("):
        written = ""

    summary = " ".join(written.partition("\n\n")[0].split())
    return released.entry.description or entity.declared.description or summary or None


def define(offer: Offer, verb: str) -> dict[str, Any]:
    return {
        "name": tool_name(offer.entity.name, verb),
        "description": _description(offer, verb),
        "inputSchema": input_schema(offer, verb),
        "annotations": _ANNOTATIONS[verb],
    }


def input_schema(offer: Offer, verb: str) -> dict[str, Any]:
    schema = _input_schema(offer, verb, comments=True)

    if len(msgspec.json.encode(schema)) > _MAX_SCHEMA_BYTES:
        return _input_schema(offer, verb, comments=False)

    return schema


def _description(offer: Offer, verb: str) -> str:
    entity = offer.entity
    name, single = entity.name, entity.declared.kind == "globals"
    record = name if single else f"a record of {name}"
    text = {
        "list": f"List {name}, a page at a time.",
        "count": f"Count {name}.",
        "get": f"Get {record}.",
        "create": f"Create {record}.",
        "update": f"Update {record}. Fields left out or null stay as they are.",
        "delete": f"Delete {record}.",
    }[verb]
    order = ("list", "get", "count", "create", "update", "delete")
    first = next((each for each in order if each in offer.verbs), verb)

    if verb in (first, "create") and (summary := about(offer.released)):
        text = f"{text} {summary}"

    if verb == first and verb in order[:3] and offer.readable:
        listed = f"{text}\nFields: {_fields(offer, comments=True)}"
        brief = f"{text}\nFields: {_fields(offer, comments=False)}"
        text = listed if len(listed) <= _MAX_DESCRIPTION else brief

    return text if len(text) <= _MAX_DESCRIPTION else f"{text[:_MAX_DESCRIPTION]}..."


def _fields(offer: Offer, comments: bool) -> str:
    entries = []

    for name, field in offer.readable.items():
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


def _input_schema(offer: Offer, verb: str, comments: bool) -> dict[str, Any]:
    entity = offer.entity
    properties: dict[str, Any] = {}

    if verb in ("get", "update", "delete") and entity.declared.kind == "collections":
        properties["id"] = _id(entity)

    if verb in ("list", "count"):
        properties["where"] = _where(offer, verb)

    if verb == "list":
        properties["sort"] = _NAMES | {"description": 'Fields; "-field" descends.'}

    if verb in ("list", "get"):
        properties["columns"] = _NAMES | {"description": "Only these fields."}

        if offer.relations:
            properties["with"] = _choice(offer.relations, "Related records to add.")

    if verb == "list":
        properties |= _paging(offer)

    if verb in ("create", "update"):
        properties |= _changes(offer, verb, comments)

    if verb in ("update", "delete") and entity.version is not None:
        properties["expected_version"] = {
            **_plain(entity.version),
            "description": f"The {entity.version.name} that you last read.",
        }

    required = ["id", "expected_version", *(["data"] if verb == "create" else [])]
    return _object(properties, [name for name in required if name in properties])


def _where(offer: Offer, verb: str) -> dict[str, Any]:
    if verb == "count" and "list" in offer.verbs:
        listing = tool_name(offer.entity.name, "list")
        return {"type": "object", "description": f"As in {listing}."}

    arrays = any(ARRAY_TESTS[0] in f.operators for f in offer.readable.values())
    operators = " ".join(o for o in OPERATORS if arrays or o not in ARRAY_TESTS)
    return {
        "type": "object",
        "description": (
            "{field: value} or {field: {operator: value}}; all must hold. Group with"
            f" OR: [{{..}}] and NOT: {{..}}. Operators: {operators}."
        ),
    }


def _paging(offer: Offer) -> dict[str, Any]:
    most = offer.released.exposure.page_size
    return {
        # No maximum, or a host would refuse what is only clamped.
        "limit": {
            "type": "integer",
            "description": f"Default {min(most, DEFAULT_PAGE_SIZE)}, at most {most}.",
        },
        "offset": {"type": "integer", "minimum": 0, "maximum": MAX_OFFSET},
        "cursor": {
            "type": "string",
            "description": "The last nextCursor; keep where and sort the same.",
        },
    }


def _changes(offer: Offer, verb: str, comments: bool) -> dict[str, Any]:
    creating = verb == "create"
    explained = not creating and "create" in offer.verbs
    fields = {
        name: field
        for name, field in offer.writable.items()
        if creating or field not in offer.entity.key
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

    return schema


def _id(entity: Entity) -> dict[str, Any]:
    if len(entity.key) > 1:
        parts = {field.name: _plain(field) for field in entity.key}
        return _object(parts, list(parts))

    field = entity.key[0]
    named = {} if field.name == "id" else {"description": f"Its {field.name}."}
    return _plain(field) | named


def _plain(field: Field) -> dict[str, Any]:
    """A field's type without its bounds, for a value that is only looked up."""
    schema = field.kind.json_schema
    return {key: schema[key] for key in ("type", "format", "enum") if key in schema}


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
