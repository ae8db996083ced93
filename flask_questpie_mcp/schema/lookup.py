"""Keeps a dump from taking a dict's method for a key that the dict lacks.

marshmallow tries an attribute where there is no key, so a field named ``items``,
``keys`` or ``values`` would never be absent.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import copy
from functools import cache
from typing import Any, cast

from marshmallow import Schema, fields
from werkzeug.local import LocalProxy

from .structure import Field


def without_methods(schema: Schema) -> Schema:
    """The schema to dump with: a copy if it needs mending, since it is the app's.

    Export it first. That builds the nested schemas, up to where they repeat.
    """
    seen: set[Field] = set()
    pending = list(schema.dump_fields.values())

    while pending:
        if (field := pending.pop()) in seen:
            continue

        if hasattr(dict, (field.attribute or field.name or "").rpartition(".")[2]):
            return _mended(schema)

        seen.add(field)
        pending += _within(field)

    return schema


def _within(field: Field) -> Iterable[Field]:
    match field:
        case fields.Nested() if field._schema is not None:
            return field._schema.dump_fields.values()
        case fields.List():
            return [field.inner]
        case fields.Tuple():
            return field.tuple_fields
        case fields.Mapping() if field.value_field is not None:
            return [field.value_field]

    return ()


def _mended(schema: Schema) -> Schema:
    def get_attribute(obj: Any, attr: str, default: Any) -> Any:
        found = schema.get_attribute(obj, attr, default)
        is_method = isinstance(getattr(found, "__self__", None), Mapping)
        return default if is_method else found

    own = copy(schema)
    own.dump_fields = {name: _copy(each) for name, each in schema.dump_fields.items()}
    own.get_attribute = get_attribute  # type: ignore[method-assign]
    return own


def _copy(field: Field) -> Field:
    own = copy(field)

    match own:
        case fields.Nested():
            # On first use, since a schema may contain itself.
            built = cache(lambda: _mended(cast(fields.Nested, field).schema))
            own._schema = cast(Schema, LocalProxy(built))
        case fields.List():
            own.inner = _copy(own.inner)
        case fields.Tuple():
            own.tuple_fields = [_copy(each) for each in own.tuple_fields]
        case fields.Mapping() if own.value_field is not None:
            own.value_field = _copy(own.value_field)

    return own
