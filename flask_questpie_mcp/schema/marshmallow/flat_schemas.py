"""A fast path for schemas of plain strings, integers and booleans.

It rejects nothing and converts nothing. Any value that it can't accept as it is goes
through marshmallow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from marshmallow import Schema, ValidationError, fields, missing, validate

from ..adapter import Load, Normalize
from .introspection import Field, is_plain

_TYPES: dict[type, type] = {
    fields.String: str,
    fields.Integer: int,
    fields.Boolean: bool,
}
#: These have no side effects, so marshmallow may run them a second time.
_VALIDATORS = (validate.Length, validate.Range, validate.OneOf, validate.Regexp)


def flat_input(
    schema: Schema, normalize: Normalize, load: Load
) -> tuple[Normalize, Load]:
    """Return both functions with a fast path, if the schema has no code to run."""
    listed = schema.load_fields.items()

    if schema.partial or not is_plain(schema) or not all(_is_flat(*f) for f in listed):
        return normalize, load

    kinds = {name: _TYPES[type(field)] for name, field in listed}
    steps = [(name, kinds[name], field) for name, field in listed]

    def normalize_flat(given: dict[str, Any]) -> dict[str, Any]:
        if type(given) is not dict:
            return normalize(given)

        for name, value in given.items():
            if type(value) is not kinds.get(name):
                return normalize(given)

        return given

    def load_flat(given: dict[str, Any], ctx: object = None) -> Any:
        loaded = {}

        if type(given) is not dict:  # A subclass carries the problems of normalizing.
            return load(given)

        for name, kind, field in steps:
            if name in given:
                value = loaded[name] = given[name]

                if type(value) is not kind:
                    return load(given)

                if field.validators and not _passes(field, value):
                    return load(given)
            elif field.required:
                return load(given)
            elif field.load_default is not missing:
                loaded[name] = field.load_default

        return loaded if given.keys() <= loaded.keys() else load(given)

    return normalize_flat, load_flat


def flat_dump_check(schema: Schema) -> Callable[[Any], bool] | None:
    """Return a test for whether a value already equals its dump."""
    listed = schema.dump_fields.items()

    if schema.many or not is_plain(schema) or not all(_is_flat(*f) for f in listed):
        return None

    names = [name for name, _ in listed]
    kinds = [_TYPES[type(field)] for _, field in listed]
    return lambda value: (
        type(value) is dict
        and [*value] == names
        and [*map(type, value.values())] == kinds
    )


def _is_flat(name: str, field: Field) -> bool:
    return (
        type(field) in _TYPES
        and "." not in name
        and field.data_key is None
        and field.attribute is None
        and not callable(field.load_default)
        and all(type(each) in _VALIDATORS for each in field.validators)
        and not any(map(vars(field).get, ("as_string", "pre_load", "post_load")))
        and vars(field).keys().isdisjoint(("truthy", "falsy"))
    )


def _passes(field: Field, value: Any) -> bool:
    try:
        for validator in field.validators:
            validator(value)
    except ValidationError:
        return False

    return True
