"""Count a dump's values first, so that an oversized result is rejected before dumping.

Only lists and dicts are counted, since reading an object's attribute may run code.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any

from marshmallow import Schema, fields

from .introspection import Field, is_many, is_plain

#: A schema or a field, the values that it will dump, and whether each is a list.
_Batch = tuple[Any, list[Any], bool]


def may_be_long(schema: Schema) -> bool:
    """Whether a dump can have more values than the schema has fields."""
    return schema.many or any(
        isinstance(field, fields.List | fields.Nested)
        for field in schema.dump_fields.values()
    )


def exceeds(limit: float, schema: Schema, value: Any) -> bool:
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
