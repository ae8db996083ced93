"""Build the generated tools' descriptions and input schemas, for ``tools/list``.

Some hosts look tools up one at a time, so each definition is enough to use its tool.
But others send all of them with every request that a model makes, so every word counts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ..config import app_zone
from ..handlers.signatures import docstring
from ..operation import ASKS_FIRST
from ..release import COLLECTION_OPERATIONS, tool_name
from ..schema.nodes import object_schema, open_objects, portable_enums
from ..schema.values import encode_text
from .entities import Entity
from .fields import Field
from .kinds import ARRAY_TESTS, OPERATORS
from .read import DEFAULT_PAGE_SIZE, MAX_OFFSET
from .released import ReleasedEntity
from .write_values import clearable, settable

READS = tuple(name for name, each in COLLECTION_OPERATIONS.items() if each.read_only)

# Some hosts truncate longer descriptions.
_MAX_DESCRIPTION = 2_000

#: The first of these that is released describes the fields in full. Tools that return
#: records come first.
_DESCRIBING = sorted(
    COLLECTION_OPERATIONS,
    key=lambda verb: "columns" not in COLLECTION_OPERATIONS[verb].arguments,
)


def about(released: ReleasedEntity) -> str | None:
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
        "title": title(shown.entity.name, verb),
        "description": _description(shown, verb),
        "inputSchema": input_schema(shown, verb),
        "annotations": COLLECTION_OPERATIONS[verb].annotations,
    }


def title(name: str, verb: str) -> str:
    return f"{name.replace('_', ' ').capitalize()}: {verb}"


def describes_fields(shown: ToolView, verb: str) -> bool:
    return verb == _first_verb(shown, verb) and COLLECTION_OPERATIONS[verb].read_only


def _first_verb(shown: ToolView, default: str) -> str:
    return next((each for each in _DESCRIBING if each in shown.verbs), default)


def _description(shown: ToolView, verb: str) -> str:
    entity = shown.entity
    name, single = entity.name, entity.declared.kind == "globals"
    record = name if single else f"a record of {name}"
    declared = COLLECTION_OPERATIONS[verb]
    text = declared.summary.format(name=name, record=record)

    if verb in entity.declared.confirm:
        text = f"{text} {ASKS_FIRST}"

    if verb in (_first_verb(shown, verb), "create") and (
        summary := about(shown.released)
    ):
        text = f"{text} {summary}"

    if shown.paths and "with" not in declared.arguments:
        text += _relations(shown)

    in_full = describes_fields(shown, verb)

    if shown.readable and (in_full or "where" in declared.arguments):
        listed = f"{text}\nFields: {_fields(shown, comments=in_full)}"
        brief = f"{text}\nFields: {_fields(shown, comments=False)}"
        text = listed if len(listed) <= _MAX_DESCRIPTION else brief

    return text if len(text) <= _MAX_DESCRIPTION else f"{text[:_MAX_DESCRIPTION]}..."


def _relations(shown: ToolView) -> str:
    """Name the relations, for a tool that has no ``with`` to list them."""
    relations = shown.released.exposure.relations
    named = [
        f"{name} ({'many ' if relations[name].many else ''}{far})"
        for name, far in shown.paths.items()
    ]
    return f"\nRelations: {', '.join(named)}."


def _fields(shown: ToolView, comments: bool) -> str:
    entries = []

    for name, field in shown.readable.items():
        entry = f"{name} ({_type_and_target(field, shown.references.get(name))})"

        if comments and field.description:
            entry += f" {field.description.rstrip('.')}"

        entries.append(entry)

    return "; ".join(entries) + "."


def _type_and_target(field: Field, target: str | None) -> str:
    name = _type_name(field)

    if target is None:
        return name

    # A key is an integer unless it says otherwise.
    return target if name == "integer" else f"{name}, {target}"


def _type_name(field: Field) -> str:
    kind, stated = field.kind, field.json_schema.get("enum")

    if field.parser is not None and stated:
        return "|".join(str(choice) for choice in stated if choice is not None)

    return kind.name.replace("enum", "|".join(kind.choices))


@dataclass(frozen=True)
class ToolView:
    """The fields, relations and operations to show: all, or one caller's."""

    released: ReleasedEntity
    readable: Mapping[str, Field]
    writable: Mapping[str, Field]
    relations: Collection[str]
    verbs: Collection[str]
    #: The collection that each relation leads to, for those that a path may follow.
    paths: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: What each foreign key points to.
    references: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def entity(self) -> Entity:
        return self.released.exposure.entity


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
        "additionalProperties": True,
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
        properties["where"] = _where(shown)

    if "search" in takes:
        properties |= _search(shown)

    if "measures" in takes:
        properties["group_by"] = _NAMES | {
            "description": "Fields, rel.field, or year(f) quarter(f) month(f) week(f)"
            f" day(f) in {app_zone()}. Leave out for one total."
        }
        properties |= _AGGREGATE | _paging(shown, shown.released.exposure.page_size)
    elif "sort" in takes:
        properties["sort"] = _NAMES | {"description": 'Fields; "-field" descends.'}

    if "columns" in takes:
        properties["columns"] = _NAMES | {"description": "Only these."}

    if "format" in takes:
        properties["format"] = {"type": "string", "enum": ["csv", "jsonl"]}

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


def filter_syntax(arrays: bool = False) -> str:
    operators = " ".join(o for o in OPERATORS if arrays or o not in ARRAY_TESTS)
    return (
        "{field: value} or {field: {op: value}}; all must hold. OR: [{..}], NOT: {..}."
        f" Ops: {operators}."
    )


def _where(shown: ToolView) -> dict[str, Any]:
    arrays = any(ARRAY_TESTS[0] in f.operators for f in shown.readable.values())
    text = filter_syntax(arrays)
    many = {shown.released.exposure.relations[name].many for name in shown.paths}

    if False in many:
        text += " A field may be rel.field."

    if True in many:
        text += " {rel: {some|none|every: {..}}}"

    return {"type": "object", "additionalProperties": True, "description": text}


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
    fields = settable(shown.entity, shown.writable, creating)
    data = object_schema(
        {name: _value(field, creating, comments) for name, field in fields.items()},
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

    return open_objects(portable_enums(schema))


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
    return array_of({"type": "string", "enum": list(names)}, description)


def array_of(items: Mapping[str, Any], description: str) -> dict[str, Any]:
    return {"type": "array", "items": items, "description": description}
