"""Dump a value through a marshmallow schema, as JSON that hosts accept."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate, chain
from typing import Any

from marshmallow import Schema, fields

from ... import compat
from ..coercion import Coercer, array_coercer, lazy, object_coercer, unchanged
from ..json_values import to_json, too_large, too_many
from ..validation import ResultError
from .introspection import (
    Field,
    is_iso_datetime,
    is_many,
    is_plain,
    members,
    plucked,
    serialize,
)
from .one_of_schema import type_field, variant_coercer, variants
from .schema_copies import for_dumping

#: A schema or a field, the values that it will dump, and whether each is a list.
_Batch = tuple[Any, list[Any], bool]


def dumper(schema: Schema) -> Callable[[Any, float], Any]:
    """Return ``dump(value, max_values)`` for a schema that has been exported."""
    long = _may_be_long(schema)
    dumping, convert = for_dumping(schema), _schema_converter(schema, schema.many)
    # marshmallow finds no field on a value of the wrong shape, and dumps empty objects.
    wrong: tuple[type, ...] = (Mapping, str) if schema.many else (list, str, int, float)

    if "pre_dump" in compat.schema_hooks(schema):
        wrong = ()

    def dump(value: Any, max_values: float) -> Any:
        if long and _exceeds(max_values, schema, value):
            raise too_large(too_many(max_values))

        if isinstance(value, wrong):
            raise ResultError(f"Must be {'a list' if schema.many else 'an object'}.")

        value = to_json(dumping.dump(value), max_values)
        return value if convert is None else convert(value, (), [])

    return dump


def _schema_converter(schema: Schema, many: bool = False) -> Coercer | None:
    """Return a coercer for what marshmallow dumps in a form that hosts reject."""
    if type_field(schema):
        by_name = {
            name: lazy(partial(_variant_converter, each))
            for name, each in variants(schema).items()
        }
        select = variant_coercer(schema, by_name)
        return array_coercer(select) if many else select

    converters = {
        member.key: convert
        for member in members(schema, "dump")
        if (convert := _converter(member.field))
    }

    if not converters:
        return None

    convert = object_coercer(converters)
    return array_coercer(convert) if many else convert


def _variant_converter(schema: Schema) -> Coercer:
    return _schema_converter(schema) or unchanged


def _converter(field: Field) -> Coercer | None:
    match field:
        case fields.DateTime() if is_iso_datetime(field):
            return lambda value, path, problems: _with_offset(field, value)
        case fields.Boolean():
            # marshmallow 4 passes on the 0 and 1 of SQLite and MariaDB.
            return lambda value, path, problems: (
                bool(value) if value in (0, 1) else value
            )
        case fields.Nested():
            convert = lazy(lambda: _nested_converter(field) or unchanged)
            return array_coercer(convert) if is_many(field) else convert
        case fields.List() if items := _converter(field.inner):
            return array_coercer(items)
        case fields.Tuple():
            positions = [_converter(each) or unchanged for each in field.tuple_fields]
            return array_coercer(unchanged, positions)
        case fields.Mapping() if field.value_field is not None:
            if values := _converter(field.value_field):
                return object_coercer({}, others=values)

    return None


def _nested_converter(field: fields.Nested) -> Coercer | None:
    if isinstance(field, fields.Pluck):
        return _converter(plucked(field))

    return _schema_converter(field.schema)


def _with_offset(field: Field, value: Any) -> Any:
    try:
        return serialize(field, dt.datetime.fromisoformat(value))
    except (TypeError, ValueError):
        return value


def _may_be_long(schema: Schema) -> bool:
    """Return whether a dump can have more values than the schema has fields."""
    return schema.many or any(
        isinstance(field, fields.List | fields.Nested)
        for field in schema.dump_fields.values()
    )


def _exceeds(limit: float, schema: Schema, value: Any) -> bool:
    """Return whether the dump is sure to have too many values, without dumping.

    Only lists and dicts are counted, since reading an object's attribute may run code.
    """
    return any(total > limit for total in accumulate(_counts(schema, value)))


def _counts(root: Schema, value: Any) -> Iterator[int]:
    """Yield counts field by field, each before the work that it implies is done."""
    batches: list[_Batch] = [(root, [value], root.many)]

    while batches:
        dumper, values, many = batches.pop()

        if isinstance(dumper, Schema) and not is_plain(dumper):
            continue

        if many:
            lists = [each for each in values if type(each) is list]
            yield sum(map(len, lists))
            batches.append((dumper, list(chain.from_iterable(lists)), False))
        elif isinstance(dumper, Schema):
            objects = [each for each in values if type(each) is dict]

            for key, field in _copying_fields(dumper) if objects else ():
                members = [each[key] for each in objects if key in each]
                yield len(members)
                batches.append((field, members, False))
        elif type(dumper) is fields.List:
            batches.append((dumper.inner, values, True))
        elif type(dumper) is fields.Nested:
            batches.append((dumper.schema, values, is_many(dumper)))


def _copying_fields(schema: Schema) -> Iterator[tuple[str, Field]]:
    """The fields that dump a value whenever a dict has their key, with that key."""
    for name, field in schema.dump_fields.items():
        key = field.attribute or name

        if type(field).__module__ == fields.__name__ and "." not in key:
            if not isinstance(field, fields.Method | fields.Function):
                yield key, field
