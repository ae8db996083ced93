"""The JSON Schema of each marshmallow field that holds no other field."""

from __future__ import annotations

from enum import Flag
from typing import Any

from marshmallow import fields, validate

from ..json_values import to_json
from ..schema_nodes import Direction, Node, one_of
from .introspection import (
    Field,
    counts_whole_units,
    serialize,
    time_format,
    validators,
)

_DECIMAL = r"^-?[0-9]+(\.[0-9]+)?$"
# The format 'time' demands an offset, which a time of day seldom has.
_TIME = r"^([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,6})?)?$"


def describe_scalar(field: Field, direction: Direction) -> Node | None:
    """Return the field's JSON Schema, or ``None`` if it can't be inferred."""
    match field:
        case fields.UUID():
            return {"type": "string", "format": "uuid"}
        case fields.String():
            return {"type": "string"}
        case fields.Number():
            return _number(field, direction)
        case fields.Boolean():
            return _boolean(field, direction)
        case fields.Date() | fields.Time() | fields.DateTime():
            return _temporal(field, direction)
        case fields.TimeDelta():
            kind = "integer" if counts_whole_units(field) else "number"
            return {"type": kind, "description": f"In {field.precision}."}
        case fields.IPv4():
            return {"type": "string", "format": "ipv4"}
        case fields.IPv6():
            return {"type": "string", "format": "ipv6"}
        case fields.IP():
            return {"type": "string", "description": "An IPv4 or IPv6 address."}
        case fields.IPInterface():
            six = isinstance(field, fields.IPv6Interface)
            example = "2001:db8::1/64" if six else "192.0.2.1/24"
            return {"type": "string", "description": f"An interface, as {example}."}
        case fields.Enum():
            return _enum(field, direction)
        case fields.Constant():
            return one_of([to_json(field.constant)])
        case fields.Raw():
            return {}

    # marshmallow 3 has two more names for a field that may be anything.
    anything = (fields.Field, getattr(fields, "Inferred", None))
    return {} if type(field) in anything else None


def _number(field: fields.Number[Any], direction: Direction) -> Node:
    if direction == "dump" and (field.as_string or isinstance(field, fields.Decimal)):
        return {"type": "string"}

    if isinstance(field, fields.Integer):
        return {"type": "integer"}

    # Bounds and choices don't apply to a string, although one is accepted.
    compared = validate.Range | validate.OneOf | validate.NoneOf | validate.Equal

    if isinstance(field, fields.Decimal):
        if not any(isinstance(each, compared) for each in validators(field)):
            return {"type": ["string", "number"], "pattern": _DECIMAL}

    return {"type": "number"}


def _boolean(field: fields.Boolean, direction: Direction) -> Node:
    if direction == "load" and field.truthy:
        if True not in field.truthy or False not in field.falsy:
            return one_of(to_json({*field.truthy, *field.falsy}))

    return {"type": "boolean"}


def _temporal(field: Any, direction: Direction) -> Node:
    match field.OBJ_TYPE, time_format(field):
        case "datetime", "iso":
            return {"type": "string", "format": "date-time"}
        case "date", "iso":
            return {"type": "string", "format": "date"}
        case "time", "iso" if direction == "load":
            return {"type": "string", "pattern": _TIME}
        case "time", "iso":
            return {"type": "string", "description": "A time of day, as HH:MM:SS."}
        case "datetime", "rfc" | "rfc822":
            return {"type": "string", "description": "A date and time by RFC 822."}
        case "datetime", "timestamp" | "timestamp_ms" as name:
            unit = "Seconds" if name == "timestamp" else "Milliseconds"
            node: Node = {"type": "number", "description": f"{unit} since 1970, UTC."}
            return {**node, "minimum": 0} if direction == "load" else node

    return {"type": "string", "description": f"In the format {field.format}."}


def _enum(field: fields.Enum[Any], direction: Direction) -> Node:
    node = one_of(serialize(field, member) for member in field.enum)

    if direction == "load" and field.by_value is True:
        if node.get("enum", []) != [member.value for member in field.enum]:
            raise ValueError("its values are not JSON, so 'by_value' must be a field")

    if issubclass(field.enum, Flag) and field.by_value:
        flags = ", ".join(f"{serialize(field, m)} ({m.name})" for m in field.enum)
        return {"type": node["type"], "description": f"A sum of: {flags}."}

    return node
