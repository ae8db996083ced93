"""The coercer for each kind of marshmallow field."""

from __future__ import annotations

import datetime as dt
from collections.abc import Hashable
from decimal import Decimal, InvalidOperation
from functools import partial as bind
from typing import Any

from marshmallow import INCLUDE, Schema, ValidationError, fields, validate

from ... import compat
from ..coercion import (
    Coercer,
    Path,
    Problems,
    array_coercer,
    decoded,
    decoder,
    json_schema_coercer,
    lazy,
    object_coercer,
    unchanged,
)
from ..input_problems import UNKNOWN_FIELD
from ..json_values import MAX_EXPONENT, MAX_SAFE_INTEGER, decode_text, to_json
from .introspection import (
    Field,
    Partial,
    assumed_zone,
    counts_whole_units,
    is_delimited,
    is_iso_datetime,
    is_many,
    key_of,
    members,
    plucked,
    serialize,
    time_format,
    validators,
)
from .one_of_schema import type_field, variant_coercer, variants
from .schema_export import stated_schema

_ISO = fields.DateTime()


def schema_coercer(
    schema: Schema, partial: Partial = None, unknown: str | None = None
) -> Coercer:
    if type_field(schema):
        partial = schema.partial if partial is None else partial
        by_name = {
            name: lazy(bind(schema_coercer, each, partial, unknown or schema.unknown))
            for name, each in variants(schema).items()
        }
        return variant_coercer(schema, by_name)

    listed = list(members(schema, "load", partial))
    coercers = {m.key: field_coercer(m.field, m.partial) for m in listed}

    # marshmallow would pass these on unchecked, as if a field had loaded them.
    if (unknown or schema.unknown) == INCLUDE:
        for name, field in schema.declared_fields.items():
            for key in (key_of(name, field), (field.attribute or name).split(".")[0]):
                coercers.setdefault(key, _reserved)

    return object_coercer(
        coercers, {m.key for m in listed if not m.required and not m.field.allow_none}
    )


def field_coercer(field: Field, partial: Partial = None) -> Coercer:
    if "json_schema" in field.metadata and _has_custom_load(field):
        if (stated := stated_schema(field)) is not None:
            return json_schema_coercer(stated)

    match field:
        case fields.String():
            return unchanged
        case fields.Integer():
            return _integer
        case fields.Decimal():
            return _decimal
        case fields.Number():
            return decoder(int, float)
        case fields.Boolean() if True in field.truthy or not field.truthy:
            return decoder(bool)
        case fields.TimeDelta():
            return _amount(whole=counts_whole_units(field))
        case fields.DateTime() if is_iso_datetime(field):
            return _datetime(field)
        case fields.DateTime() if time_format(field).startswith("timestamp"):
            return _amount(whole=False)
        case fields.Enum():
            return _enum(field)
        case _ if is_delimited(field):
            return unchanged
        case fields.Nested():
            coerce = lazy(lambda: _nested(field, partial))
            return array_coercer(coerce) if is_many(field) else coerce
        case fields.List():
            return array_coercer(field_coercer(field.inner, partial))
        case fields.Tuple():
            positions = [field_coercer(each, partial) for each in field.tuple_fields]
            return array_coercer(unchanged, positions)
        case fields.Mapping():
            values = field.value_field and field_coercer(field.value_field, partial)
            return object_coercer({}, others=values or unchanged)

    return unchanged


def _has_custom_load(field: Field) -> bool:
    opaque = fields.Raw | fields.Method | fields.Function
    return isinstance(field, opaque) or compat.overrides_deserialize(field)


def _nested(field: fields.Nested, partial: Partial) -> Coercer:
    if isinstance(field, fields.Pluck):
        return field_coercer(plucked(field), partial)

    return schema_coercer(field.schema, partial, field.unknown)


def _reserved(value: Any, path: Path, problems: Problems) -> Any:
    problems.append((path, UNKNOWN_FIELD))
    return value


def _integer(value: Any, path: Path, problems: Problems) -> Any:
    if type(value) is int:
        return value

    number = decoded(value, int, float)

    if not isinstance(number, float):
        return number

    # marshmallow would read 1.9 as 1, and a rounded id names some other row.
    if not number.is_integer():
        problems.append((path, "Not a valid integer."))
    elif abs(number) >= MAX_SAFE_INTEGER:
        problems.append((path, "Too large to be exact. Send its digits as a string."))
    else:
        return int(number)

    return value


def _decimal(value: Any, path: Path, problems: Problems) -> Any:
    """A string stays a string, or it would lose digits."""
    if not isinstance(value, str):
        return value

    try:
        # Cheap to send, but arithmetic on it would exhaust memory.
        if abs(Decimal(value).adjusted()) > MAX_EXPONENT:
            problems.append((path, "Number too large or too small."))
    except InvalidOperation:
        return decoded(value)

    return value


def _amount(whole: bool) -> Coercer:
    """For periods and timestamps, where marshmallow takes ``true`` or overflows."""

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        number = decoded(value, int, float)

        if number is None:
            return None

        if type(number) not in (int, float):
            problems.append((path, "Not a valid number."))
        elif not abs(number) < 1e30:
            problems.append((path, "Number too large."))
        elif whole:
            return _integer(number, path, problems)

        return number

    return coerce


def _datetime(field: Field) -> Coercer:
    zone = assumed_zone(field)
    # Python refuses to compare an aware datetime with a naive bound.
    naive = isinstance(field, fields.NaiveDateTime) or any(
        isinstance(bound, dt.datetime) and bound.tzinfo is None
        for each in validators(field)
        if isinstance(each, validate.Range)
        for bound in (each.min, each.max)
    )

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        if not isinstance(value, str):
            return value

        try:
            text = value.strip().upper()
            # A bare date is midnight, which only marshmallow 4 accepts.
            moment = _ISO.deserialize(f"{text}T00:00" if len(text) == 10 else text)
            moment = moment.replace(tzinfo=moment.tzinfo or zone)

            if not isinstance(field, fields.AwareDateTime):
                moment = moment.astimezone(zone)
        except ValidationError:
            return decoded(value)
        except (OverflowError, ValueError):
            problems.append((path, "Not a valid datetime."))
            return value

        text = (moment.replace(tzinfo=None) if naive else moment).isoformat()
        return value if text == value else text

    return coerce


def _enum(field: fields.Enum[Any]) -> Coercer:
    named = field.enum.__members__
    choices = {name: serialize(field, member) for name, member in named.items()}
    # A result without a schema holds the value, even if the field wants the name.
    spellings = {
        to_json(member.value): choices[name]
        for name, member in named.items()
        if isinstance(member.value, str | int | float)
    }
    spellings.update(choices)
    spellings.update({c: c for c in choices.values() if isinstance(c, Hashable)})
    takes_booleans = any(isinstance(each, bool) for each in spellings)

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        known = isinstance(value, str) and value in spellings
        parsed = value if known else decode_text(value)

        if parsed is None:
            return None

        # As a dict key, True equals 1.
        if isinstance(parsed, bool) and not takes_booleans:
            problems.append((path, f"Must be one of: {field.choices_text}."))
        elif isinstance(parsed, Hashable) and parsed in spellings:
            choice = spellings[parsed]
            return value if type(value) is type(choice) and value == choice else choice
        # By value, the enum decides: it may combine flags, or ignore case.
        elif not field.by_value or isinstance(value, float):
            problems.append((path, f"Must be one of: {field.choices_text}."))

        return value

    return coerce
