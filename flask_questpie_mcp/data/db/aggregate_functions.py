"""Arithmetic and calendar periods that behave the same on all three databases."""

from __future__ import annotations

import datetime as dt
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial, reduce
from typing import Any

import sqlalchemy as sa

from ...errors import ToolError
from ...schema.json_values import to_json
from ...settings import app_zone
from ..columns.column_types import declared_places
from ..columns.value_checks import from_single, is_single
from ..columns.value_kinds import BY_CLASS, Kind, base_type, show_integer
from ..mapping.fields import Field
from .drivers import MYSQL
from .timestamps import UTCTimestamp, utc_to_zone

#: Each period's format, for PostgreSQL's ``to_char`` and MySQL's ``date_format``.
PERIODS = {
    "year": ("YYYY", "%Y"),
    "quarter": ('YYYY-"Q"Q', "%Y-Q"),
    "month": ("YYYY-MM", "%Y-%m"),
    "week": ('IYYY-"W"IW', "%x-W%v"),
    "day": ("YYYY-MM-DD", "%Y-%m-%d"),
}

_NUMBERS = ("integer", "decimal", "number")
_NUMERIC = (sa.Integer, sa.Numeric, sa.Float, sa.types.NullType)
_OPERATORS: dict[str | None, Callable[[Any, Any], Any]] = {
    "*": operator.mul,
    "+": operator.add,
    "-": operator.sub,
}
#: An average has this many more places than its values.
_AVERAGE_PLACES = 4


def is_number(field: Field) -> bool:
    """Return whether the field is a number that can be summed as it is stored."""
    own = field.sql_type

    while isinstance(own, sa.TypeDecorator) and not _converts(own):
        own = own.impl_instance

    return isinstance(own, _NUMERIC) and field.kind.name in _NUMBERS


def can_bucket(field: Field) -> bool:
    stored = base_type(field.sql_type)
    plain = isinstance(stored, sa.Date | sa.DateTime | sa.types.NullType)
    return plain and field.kind.name in ("date", "datetime")


def can_compare(field: Field) -> bool:
    """Whether every database has ``min`` and ``max`` for it."""
    name = field.kind.name

    # MySQL's BIT is shown as a number, but its 'max' is not one.
    if name in _NUMBERS and not isinstance(base_type(field.sql_type), _NUMERIC):
        return False

    names = (*_NUMBERS, "text", "date", "datetime", "time", "seconds")
    return name in names and "gt" in field.operators


def _converts(decorator: Any) -> bool:
    own = type(decorator)
    # The package's own decorators wrap a result only to let NULL through.
    return not own.__module__.startswith(__package__) and any(
        getattr(own, name) is not getattr(sa.TypeDecorator, name)
        for name in ("process_result_value", "result_processor", "column_expression")
    )


def period(
    field: Field, name: str, dialect: sa.Dialect, connect: Callable[[], sa.Connection]
) -> Any:
    """Return SQL for the name of the period that a value is in, in the app's zone."""
    moment, (to_char, format) = field.expression, PERIODS[name]
    func, own, in_utc = sa.func, moment.type, field.kind.in_utc
    is_zoned = getattr(base_type(own, dialect), "timezone", False)

    if isinstance(field.kind.sql_type, UTCTimestamp):
        moment = field.kind.sql_type.column_expression(moment)
    elif dialect.name == "postgresql" and is_zoned:
        moment, in_utc = func.timezone("UTC", moment), True
    elif dialect.name == "postgresql":
        # Without a type, there is no telling whether it has a zone.
        moment = sa.cast(moment, sa.DateTime)
        in_utc = in_utc and not isinstance(own, sa.types.NullType)

    if in_utc and (zone := app_zone()) is not dt.timezone.utc:
        moment = utc_to_zone(moment, zone, connect())

    if dialect.name == "postgresql":
        return func.to_char(moment, to_char, type_=sa.String)

    if dialect.name in MYSQL:
        text = func.date_format(moment, format, type_=sa.String)
        return text.concat(func.quarter(moment)) if name == "quarter" else text

    def number(format: str, day: Any) -> Any:
        return sa.cast(func.strftime(format, day), sa.Integer)

    # Without its fraction, which SQLite would round up to the next day.
    day = func.date(func.substr(moment, 1, 19))

    if name == "week":
        # An ISO week belongs to the year of its Thursday.
        day = func.date(day, "-3 days", "weekday 4")
        week = func.printf("%02d", (number("%j", day) + 6) // 7)
        return func.strftime("%Y-W", day, type_=sa.String).concat(week)

    text = func.strftime(format, day, type_=sa.String)
    quarter = func.printf("%d", (number("%m", day) + 2) // 3)
    return text.concat(quarter) if name == "quarter" else text


def period_name(name: str, day: dt.date) -> str:
    """Return what :func:`period` gives for a day."""
    year, week, _ = day.isocalendar()
    return {
        "year": f"{day.year:04}",
        "quarter": f"{day.year:04}-Q{(day.month + 2) // 3}",
        "month": day.isoformat()[:7],
        "week": f"{year:04}-W{week:02}",
        "day": day.isoformat(),
    }[name]


def exact_key(field: Field, dialect: sa.Dialect) -> Field:
    """Return a group's field, shown with all the digits that tell its groups apart."""
    own, value = field.sql_type, field.expression

    if dialect.name in MYSQL and is_single(own, dialect):
        return field.with_sql(
            _as_double(value, dialect), show=lambda n: from_single(float(n))
        )

    if (
        dialect.name == "sqlite"
        and isinstance(own, sa.Numeric)
        and field.kind.name == "decimal"
    ):
        show = partial(_show_stored, declared_places(own))
        return field.with_sql(sa.type_coerce(value, sa.Float()), show=show)

    return field


@dataclass(frozen=True)
class Number:
    """A numeric value of each row.

    SQLite has no decimals, so there ``expression`` counts units of the last decimal
    place. Whole numbers add up exactly in floating point, to 15 digits.
    """

    expression: Any
    kind: str
    scale: int = 0


def number_of(fields: Sequence[Field], how: str | None, dialect: sa.Dialect) -> Number:
    """Return one numeric field, or two that ``how`` joins."""
    kind = max((field.kind.name for field in fields), key=_NUMBERS.index)
    scales = [_scale(field) if kind == "decimal" else 0 for field in fields]
    scale = sum(scales) if how == "*" else max(scales)
    values: list[Any] = [sa.type_coerce(f.expression, sa.Numeric()) for f in fields]

    if dialect.name == "sqlite":
        if kind == "decimal":
            values = [
                sa.func.round(value * 10.0**own, type_=sa.Float)
                * (1.0 if how == "*" else 10.0 ** (scale - own))
                for value, own in zip(values, scales, strict=True)
            ]
    elif kind == "number":
        values = [_as_double(value, dialect) for value in values]
    elif kind == "integer" and how is not None:
        # The result may not fit the columns' type, or be negative when that can't.
        wide = dialect.name in MYSQL or any(
            not isinstance(own, sa.Integer) or isinstance(own, sa.BigInteger)
            for own in (base_type(field.sql_type) for field in fields)
        )
        type_ = sa.Numeric(20, 0) if wide else sa.BigInteger()
        values = [sa.cast(value, type_) for value in values]

    return Number(reduce(_OPERATORS.get(how, operator.add), values), kind, scale)


def measure(function: str, number: Number, dialect: sa.Dialect) -> tuple[Any, Kind]:
    """Return SQL for the ``sum``, ``avg``, ``min`` or ``max``, and its kind."""
    value, scale = number.expression, number.scale
    apply = getattr(sa.func, function)

    if number.kind == "number" or (number.kind, function) == ("integer", "avg"):
        result = apply(_as_double(value, dialect), type_=sa.Double())
        return result, replace(BY_CLASS[float], show=lambda n: to_json(float(n)))

    if number.kind == "integer":
        result = apply(value, type_=sa.BigInteger())
        return result, replace(BY_CLASS[int], show=_show_whole)

    scale += _AVERAGE_PLACES if function == "avg" else 0

    if dialect.name != "sqlite":
        result = apply(value, type_=sa.Numeric())

        if function == "avg":
            places: Any = sa.literal_column(str(scale))
            result = sa.func.round(result, places, type_=sa.Numeric())

        return result, replace(BY_CLASS[Decimal], show="{:f}".format)

    if function == "avg":
        total = sa.func.sum(value, type_=sa.Float) * 10.0**_AVERAGE_PLACES
        result = sa.func.round(total / sa.func.count(value), type_=sa.Float)
    else:
        result = apply(value, type_=sa.Float)

    result = sa.type_coerce(result / 10.0**scale, sa.Numeric(asdecimal=False))
    return result, replace(BY_CLASS[Decimal], show=partial(_show_places, scale))


def too_large_for_sqlite() -> ToolError:
    message = "measures: A result is beyond the database's 64-bit integers."
    return ToolError(f"{message} Use avg, or fewer rows.", "invalid_input")


def _scale(field: Field) -> int:
    return 0 if field.kind.name == "integer" else declared_places(field.expression.type)


def _as_double(value: Any, dialect: sa.Dialect) -> Any:
    if dialect.name == "postgresql":
        return sa.cast(value, sa.Double())

    return sa.type_coerce(value, sa.Double()) + sa.literal_column("0e0")


def _show_whole(value: Any) -> Any:
    # SQLite turns to floating point when a product overflows.
    if isinstance(value, float) and abs(value) >= 2**63:
        raise too_large_for_sqlite()

    return show_integer(int(value)) if value == int(value) else float(value)


def _show_stored(scale: int, value: float) -> str:
    shown = _show_places(scale, value)
    return shown if float(shown) == value else f"{Decimal(repr(value)):f}"


def _show_places(scale: int, value: float) -> str:
    return f"{Decimal(repr(value + 0.0)):.{scale}f}"
