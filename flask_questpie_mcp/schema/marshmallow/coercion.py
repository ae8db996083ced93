"""Build the coercer for a marshmallow schema, from the class of each field.

A ``DateTime`` is converted to the app's zone, or the field's own, and is aware unless
its ``Range`` has naive bounds. A ``NaiveDateTime`` is converted and made naive, and an
``AwareDateTime`` keeps its offset. A route's view gets a datetime as it was sent,
unless its field takes only aware or only naive ones.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Hashable
from functools import partial as bind
from typing import Any

from marshmallow import INCLUDE, Schema, ValidationError, fields, validate

from ... import compat
from ..coercion import (
    FORWARDING,
    UNKNOWN_FIELD,
    Coercer,
    Path,
    Problems,
    array_coercer,
    check_places,
    decoded,
    decoder,
    in_zone,
    is_numeric,
    json_schema_coercer,
    lazy,
    naive_datetime,
    object_coercer,
    one_moment,
    parse_date,
    parse_datetime,
    parse_integer,
    parse_number,
    parse_time,
    parsing,
    spell_date,
    spell_decimal,
    spell_float,
    spell_integer,
    spell_time,
    unchanged,
    without_offset,
)
from ..values import decode_text, to_json
from .export import stated_schema
from .introspection import (
    Field,
    Partial,
    assumed_zone,
    counts_whole_units,
    is_delimited,
    is_file,
    is_many,
    key_of,
    members,
    plucked,
    serialize,
    time_format,
    type_field,
    validators,
    variant_coercer,
    variants,
)

#: Whether the library would take a value, given that our parser doesn't.
Misreads = Callable[[Any], bool]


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
        case _ if is_file(field):
            return decoder(dict)
        case fields.String():
            return unchanged
        case fields.Integer():
            return parsing(parse_integer, spell_integer, is_numeric)
        case fields.Decimal():
            return parsing(
                parse_number, bind(_decimal, field), _loads(fields.Decimal())
            )
        case fields.Number():
            return parsing(parse_number, spell_float, _loads(fields.Float()))
        case fields.Boolean(truthy=fields.Boolean.truthy, falsy=fields.Boolean.falsy):
            return _boolean
        case fields.Boolean() if True in field.truthy or not field.truthy:
            return decoder(bool)
        case fields.TimeDelta():
            return _amount(whole=counts_whole_units(field))
        case fields.Date() | fields.Time() | fields.DateTime() if (
            time_format(field) == "iso"
        ):
            return temporal_coercer(field)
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


def _loads(stock: Field) -> Misreads:
    def loads(value: Any) -> bool:
        try:
            stock.deserialize(value)
        except ValidationError:
            return False
        except (ArithmeticError, ValueError):
            pass  # It must not get the chance to raise this again.

        return True

    return loads


def _boolean(value: Any, path: Path, problems: Problems) -> Any:
    """A view that only tests its input would take ``"no"`` for true."""
    value = decoded(value, bool)

    if FORWARDING.get() and isinstance(value, str | int | float):
        word = value.lower() if isinstance(value, str) else value

        if word in fields.Boolean.truthy or word in fields.Boolean.falsy:
            return word in fields.Boolean.truthy

    return value


def _decimal(field: fields.Decimal, number: Any, given: Any) -> Any:
    # A field that says how to round is meant to.
    if field.places is not None and field.rounding is None:
        check_places(number, -int(field.places.as_tuple().exponent))

    return spell_decimal(number, given)


def _amount(whole: bool) -> Coercer:
    """For periods and timestamps, where marshmallow takes ``true`` or overflows."""

    def spell(number: Any, given: Any) -> Any:
        if not abs(number) < 10**30:
            raise ValueError("Number too large.")

        return parse_integer(given) if whole else spell_float(number, given)

    return parsing(parse_number, spell, lambda value: True)


def temporal_coercer(field: Any, misreads: Misreads | None = None) -> Coercer:
    """Return the coercer for a ``Date``, ``Time`` or ``DateTime`` in ISO 8601.

    :param misreads: For another library, which the field only stands in for.
    """
    if field.OBJ_TYPE == "date":
        return parsing(parse_date, spell_date, misreads or _loads(fields.Date()))

    if field.OBJ_TYPE == "datetime":
        loads = _loads(fields.DateTime())
        return parsing(parse_datetime, _datetime(field, loads), misreads or loads)

    # marshmallow 3 drops an offset without applying it.
    drops = not misreads and fields.Time().deserialize("00:00+01:00").tzinfo is None

    def spell(time: dt.time, given: Any) -> str:
        if drops and time.tzinfo:
            return without_offset(time).isoformat()

        return spell_time(time, given)

    return parsing(parse_time, spell, misreads or _loads(fields.Time()))


def _datetime(field: Any, loads: Misreads) -> Callable[[dt.datetime, Any], str]:
    # Python refuses to compare an aware datetime with a naive bound, or the reverse.
    bounds = {
        bound.tzinfo is None
        for each in validators(field)
        if isinstance(each, validate.Range)
        for bound in (each.min, each.max)
        if isinstance(bound, dt.datetime)
    }
    keeps_offset = isinstance(field, fields.AwareDateTime)
    naive = isinstance(field, fields.NaiveDateTime) or True in bounds
    aware = keeps_offset or False in bounds

    def spell(sent: dt.datetime, given: Any) -> str:
        if FORWARDING.get() and not (naive if sent.tzinfo else aware):
            # marshmallow 3 takes no bare date.
            return spell_time(sent, given) if loads(given) else sent.isoformat()

        if keeps_offset and sent.tzinfo:
            return sent.isoformat()

        if naive:
            return naive_datetime(in_zone(sent, assumed_zone(field))).isoformat()

        return str(to_json(one_moment(sent, assumed_zone(field))))

    return spell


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
