"""Replace ``{"step": n}`` with the key of the row that an earlier step created."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...data.access.visibility import CallerView
from ...data.columns.value_kinds import JSON
from ...data.filters.filter_parser import LOGIC
from ...data.input_errors import invalid
from ...data.mapping.entities import Entity
from ...data.mapping.fields import Field
from ...data.reading.record_shapes import Record
from ...data.writing.many_to_many import linkable_relations
from ...schema.json_values import decode_text
from ..operation import Arguments

#: The collection and the record of each row created so far, by step.
Created = Mapping[int, tuple[Entity, Record]]


def resolve_references(
    view: CallerView, given: Arguments, created: Created
) -> Arguments:
    entity, arguments = view.entity, dict(given)

    if "id" in given:
        arguments["id"] = _id(entity, given["id"], "id", created)

    if "ids" in given:
        if relation := linkable_relations(view).get(str(given["relation"])):
            arguments["ids"] = [
                _id(relation.target, each, f"ids[{index}]", created)
                for index, each in enumerate(given["ids"])
            ]

    if isinstance(data := given.get("data"), Mapping):
        fields = {**view.readable, **view.writable()}
        arguments["data"] = {
            name: _value(entity, fields.get(name), value, f"data.{name}", created)
            for name, value in data.items()
        }

    if "where" in given:
        arguments["where"] = _where(view, None, given["where"], created)

    return arguments


def _id(entity: Entity, given: Any, path: str, created: Created) -> Any:
    key = {field.name: field for field in entity.key}

    if len(key) == 1:
        return _value(entity, entity.key[0], given, path, created)

    if not isinstance(parts := decode_text(given), Mapping):
        return given

    if _step_number(parts) is not None:
        parts = dict.fromkeys(key, parts)

    return {
        name: _value(entity, key.get(name), part, path, created)
        for name, part in parts.items()
    }


def _where(view: CallerView, field: Field | None, given: Any, created: Created) -> Any:
    """Walk a filter. ``field`` is set below a field's name, among its operands."""
    if field is not None and _step_number(given) is not None:
        return _value(view.entity, field, given, f"where.{field.name}", created)

    if isinstance(given, list):
        return [_where(view, field, each, created) for each in given]

    if not isinstance(given, Mapping):
        return given

    return {
        name: _where(view, field or view.readable.get(name), each, created)
        if field or name in view.readable or name in LOGIC
        else each
        for name, each in given.items()
    }


def _value(
    entity: Entity, field: Field | None, given: Any, path: str, created: Created
) -> Any:
    if field is None or (number := _step_number(given)) is None:
        return given

    sources = _referred_fields(entity, field)

    # In a JSON or a text column, it is an ordinary value.
    if not sources and (field.kind.name == JSON.name or isinstance(given, str)):
        return given

    if number not in created:
        earlier = ", ".join(map(str, list(created)[:20]))
        raise invalid(
            path,
            f"Step {number} is not an earlier 'create'. Steps count from 0."
            + (f" Use one of: {earlier}." if earlier else ""),
        )

    origin, record = created[number]

    for target, referred in sources:
        if origin.mapper.isa(target.mapper) or (
            target.mapper.isa(origin.mapper) and referred in target.key
        ):
            if (name := origin.field_for(referred.attribute).name) in record:
                return record[name]

    raise invalid(
        path, f"Step {number} creates a record of {origin.name}, whose key doesn't fit."
    )


def _referred_fields(entity: Entity, field: Field) -> list[tuple[Entity, Field]]:
    """Return the fields whose values this key or foreign key can hold."""
    own = [(entity, field)] if field in entity.key else []
    return own + [
        (target, fields[reference.attributes.index(field.attribute)])
        for reference in entity.references
        if field.attribute in reference.attributes
        for target, fields in reference.targets
    ]


def _step_number(given: Any) -> int | None:
    if isinstance(given, str) and given.lstrip()[:1] == "{":
        given = decode_text(given)

    if not isinstance(given, Mapping) or given.keys() != {"step"}:
        return None

    number = decode_text(given["step"])
    return number if type(number) is int else None
