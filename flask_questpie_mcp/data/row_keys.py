"""A row's primary key: parse it from ``id``, show it, and select by it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from ..errors import ToolError
from ..schema.json_values import decode_text
from .db.comparisons import Condition, compare
from .input_errors import invalid
from .mapping.entities import Entity
from .mapping.fields import Field
from .reading.record_shapes import Record


def read_id(entity: Entity, given: Any, path: str = "id") -> list[Any]:
    """Parse ``id`` into the key's values."""
    if given is None:
        raise invalid(path, "Missing data for required field.")

    if len(entity.key) == 1:
        return [entity.key[0].operand(given, path)]

    given, names = decode_text(given), [field.name for field in entity.key]

    if not isinstance(given, Mapping) or given.keys() != set(names):
        raise invalid(path, f"Must be an object with exactly: {', '.join(names)}.")

    return [
        field.operand(given[field.name], f"{path}.{field.name}") for field in entity.key
    ]


def key_record(entity: Entity, values: Sequence[Any]) -> Record:
    return {
        field.name: field.show(value) if field.show else value
        for field, value in zip(entity.key, values, strict=True)
    }


def id_of(entity: Entity, record: Record) -> Any:
    """Return a record's key in the form that callers give as ``id``."""
    key = {field.name: record[field.name] for field in entity.key}
    return key if len(key) > 1 else key.popitem()[1]


def equal_to(
    fields: Sequence[Field], values: Sequence[Any], dialect: sa.Dialect
) -> list[Condition]:
    pairs = zip(fields, values, strict=True)
    return [compare(field, "eq", value, dialect) for field, value in pairs]


def not_found(entity: Entity) -> ToolError:
    """Return the error for a missing row. A hidden row gets the same one."""
    return ToolError(f"No such record in {entity.name}.", "not_found")
