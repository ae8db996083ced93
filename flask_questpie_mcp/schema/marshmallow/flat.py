"""A fast path for schemas of plain strings, integers and booleans.

It rejects nothing and converts nothing. Any value that it can't accept as it is goes
through marshmallow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from marshmallow import Schema, ValidationError, fields, missing, validate

from ..coercion import Coercer, Path, Problems
from .introspection import Field, is_plain

#: Returns what the schema would load, or ``None`` to fall back to marshmallow.
FlatLoader = Callable[[dict[str, Any]], dict[str, Any] | None]

_TYPES: dict[type, type] = {
    fields.String: str,
    fields.Integer: int,
    fields.Boolean: bool,
}
#: These have no side effects, so marshmallow may run them a second time.
_VALIDATORS = (validate.Length, validate.Range, validate.OneOf, validate.Regexp)


def flat_coercer(schema: Schema, coerce: Coercer) -> Coercer:
    """Return ``coerce``, skipped for arguments that all have their fields' types."""
    listed = schema.load_fields.items()

    if not is_plain(schema) or not all(_is_flat(*f) for f in listed):
        return coerce

    kinds = {name: _TYPES[type(field)] for name, field in listed}

    def coerce_if_needed(given: Any, path: Path, problems: Problems) -> Any:
        if type(given) is not dict:
            return coerce(given, path, problems)

        for name, value in given.items():
            if type(value) is not kinds.get(name):
                return coerce(given, path, problems)

        return given

    return coerce_if_needed


def flat_loader(schema: Schema) -> FlatLoader | None:
    """Return the loader, if the schema has only such fields and no code."""
    listed = schema.load_fields.items()

    if schema.partial or not is_plain(schema) or not all(_is_flat(*f) for f in listed):
        return None

    steps = [(name, _TYPES[type(field)], field) for name, field in listed]

    def load(given: dict[str, Any]) -> dict[str, Any] | None:
        loaded = {}

        for name, kind, field in steps:
            if name in given:
                value = loaded[name] = given[name]

                if type(value) is not kind:
                    return None

                if field.validators and not _passes(field, value):
                    return None
            elif field.required:
                return None
            elif field.load_default is not missing:
                loaded[name] = field.load_default

        return loaded if given.keys() <= loaded.keys() else None

    return load


def flat_test(schema: Schema) -> Callable[[Any], bool] | None:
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
