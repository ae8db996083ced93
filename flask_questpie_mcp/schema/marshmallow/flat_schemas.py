"""Load arguments that are plain strings, integers and booleans without marshmallow.

This saves more than a twentieth of a small tool's call. It rejects nothing and converts
nothing: whatever it can't accept as it is goes through marshmallow.
"""

from __future__ import annotations

from typing import Any

from marshmallow import Schema, ValidationError, fields, missing, validate

from .introspection import Field, is_plain

_TYPES: dict[type, type] = {
    fields.String: str,
    fields.Integer: int,
    fields.Boolean: bool,
}
#: These have no side effects, so marshmallow may run them a second time.
_VALIDATORS = (validate.Length, validate.Range, validate.OneOf, validate.Regexp)


def is_flat(schema: Schema) -> bool:
    """Whether loading would run none of the app's code, and convert nothing."""
    listed = schema.load_fields.items()
    return not schema.partial and is_plain(schema) and all(_is_flat(*f) for f in listed)


def load_flat(schema: Schema, given: dict[str, Any]) -> dict[str, Any] | None:
    """Return what a flat schema would load, or ``None`` to leave it to marshmallow."""
    loaded = {}

    for name, field in schema.load_fields.items():
        if name in given:
            value = loaded[name] = given[name]

            if type(value) is not _TYPES[type(field)]:
                return None

            if field.validators and not _passes(field, value):
                return None
        elif field.required:
            return None
        elif field.load_default is not missing:
            loaded[name] = field.load_default

    return loaded if given.keys() <= loaded.keys() else None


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
