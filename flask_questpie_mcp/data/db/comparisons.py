"""Comparisons that mean the same on SQLite, PostgreSQL and MariaDB."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any

import sqlalchemy as sa

from ..columns.value_checks import is_single, to_single
from ..columns.value_kinds import base_type
from ..mapping.fields import Field
from .drivers import MYSQL

Condition = sa.ColumnElement[bool]
#: A text pattern: literal characters, and these two wildcards.
Pattern = Sequence[str | int]
ANY_TEXT, ANY_CHARACTER = 0, 1


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
}
_SQLITE_CLOCK = re.compile(r"(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d\.\d{6}")


@dataclass(frozen=True)
class Parameter:
    """Stands for a value that is given when the statement runs."""

    name: str


def takes_parameter(how: str, value: Any, dialect: sa.Dialect) -> bool:
    """Whether the comparison has the same SQL for every value of this type."""
    if how != "in" and how not in _OPERATORS:
        return False

    first = value[0] if how == "in" else value
    return dialect.name != "sqlite" or not isinstance(first, datetime | time)


def bound_value(field: Field, how: str, value: Any, dialect: sa.Dialect) -> Any:
    """Return what to give for the :class:`Parameter` that stands for a value."""
    if how == "in":
        return [_as_stored(field, each, dialect) for each in value]

    return _as_stored(field, value, dialect)


def compare(field: Field, how: str, value: Any, dialect: sa.Dialect) -> Condition:
    """``how`` is ``eq``, ``gt``, ``gte``, ``lt`` or ``lte``."""
    if text := _sqlite_clock(field, value, dialect):
        return _compare_clock(field, how, text)

    bound = _bind(field, how, value, dialect)
    condition: Condition = _OPERATORS[how](field.expression, bound)
    return condition


def one_of(
    field: Field, values: list[Any] | Parameter, dialect: sa.Dialect
) -> Condition:
    if isinstance(values, list) and values and _sqlite_clock(field, values[0], dialect):
        return sa.or_(*(compare(field, "eq", value, dialect) for value in values))

    condition: Condition = field.expression.in_(_bind(field, "in", values, dialect))
    return condition


def is_null(field: Field) -> Condition:
    condition: Condition = field.expression.is_(None)

    # SQLAlchemy stores None as JSON's null, and results can't tell the two apart.
    if isinstance(base_type(field.sql_type), sa.JSON):
        return sa.or_(condition, sa.cast(field.expression, sa.Text) == "null")

    return condition


def matches(
    field: Field, pattern: Pattern, ignore_case: bool, dialect: sa.Dialect
) -> Condition:
    text: sa.ColumnElement[str] = sa.type_coerce(field.expression, sa.String)
    like = "".join(map(_like_part, pattern))

    # SQLite's LIKE ignores case for ASCII, and only for ASCII.
    if dialect.name == "sqlite" and not (ignore_case and like.isascii()):
        glob = "".join(_glob_part(part, ignore_case) for part in pattern)
        return _interruptible(text.bool_op("GLOB")(glob), pattern)

    if dialect.name == "sqlite":
        return _interruptible(text.ilike(like, escape="/"), pattern)

    # MariaDB's usual collations ignore both case and accents.
    if dialect.name in MYSQL:
        from sqlalchemy.dialects import mysql

        text = sa.cast(text, mysql.CHAR(charset="utf8mb4")).collate("utf8mb4_bin")
    elif dialect.name == "postgresql":
        text = sa.cast(text, sa.Text)  # What is text elsewhere may be a UUID here.

    return (text.ilike if ignore_case else text.like)(like, escape="/")


def _interruptible(match: Condition, pattern: Pattern) -> Condition:
    """Let SQLite check the deadline between two slow matches on one row.

    It checks only at certain jumps, and each branch of a ``CASE`` ends in one. A
    pattern with no wildcard before its end is fast, and may use an index.
    """
    if ANY_TEXT not in pattern[:-1]:
        return match

    yes, no = (sa.literal_column(each, sa.Integer()) for each in "10")
    return sa.case((yes, yes), (no, no), value=match) == yes


def _like_part(part: str | int) -> str:
    if isinstance(part, int):
        return "%_"[part]

    return f"/{part}" if part in "%_/" else part


def _glob_part(part: str | int, ignore_case: bool) -> str:
    if isinstance(part, int):
        return "*?"[part]

    cases = {part, part.lower(), part.upper()} if ignore_case else {part}
    members = "".join(sorted(case for case in cases if len(case) == 1))
    return f"[{members}]" if len(members) > 1 or part in "*?[" else part


def _bind(field: Field, how: str, value: Any, dialect: sa.Dialect) -> Any:
    type_, expanding = _operand_type(field), how == "in"

    if isinstance(value, Parameter):
        return sa.bindparam(value.name, type_=type_, expanding=expanding)

    value = bound_value(field, how, value, dialect)
    return sa.bindparam(None, value, type_, expanding=expanding, unique=True)


def _operand_type(field: Field) -> Any:
    # PostgreSQL would reject an operand that doesn't fit the column's type.
    own = field.sql_type
    return sa.BigInteger() if isinstance(own, sa.Integer) else own


def _as_stored(field: Field, value: Any, dialect: sa.Dialect) -> Any:
    """Round to a column's single precision, or a stored 0.1 would not equal 0.1."""
    single = field.column is not None and is_single(field.sql_type, dialect)
    return to_single(float(value)) if single else value


def _sqlite_clock(field: Field, value: Any, dialect: sa.Dialect) -> str | None:
    """Return the text that SQLAlchemy stores in SQLite for a time or a datetime."""
    if dialect.name != "sqlite" or not isinstance(value, datetime | time):
        return None

    store = field.sql_type.dialect_impl(dialect).bind_processor(dialect)
    text = store(value) if store else None
    return text if isinstance(text, str) and _SQLITE_CLOCK.fullmatch(text) else None


def _compare_clock(field: Field, how: str, longest: str) -> Condition:
    """Compare with a timestamp, in whichever format it was stored.

    SQLite stores timestamps as text. SQLAlchemy writes six decimals, while SQLite's own
    functions and other programs write three or none, and some add ``T`` and ``Z``. All
    forms of one timestamp sort between its shortest and its longest.
    """
    raw = sa.type_coerce(field.expression, sa.String)
    text = sa.func.rtrim(sa.func.replace(raw, "T", " "), "Z", type_=sa.String)
    shortest = longest.rstrip("0").removesuffix(".")
    day, dated, _ = longest.partition(" ")
    parts: list[Condition] = []

    if dated:
        # A bare date is midnight. The bounds on the day are what an index can use.
        shortest = shortest.removesuffix(" 00:00:00")
        parts += [raw >= day] if how in ("eq", "gt", "gte") else []
        parts += [raw < f"{day}U"] if how in ("eq", "lt", "lte") else []

    if how == "eq":
        return sa.and_(*parts, text.between(shortest, longest))

    edge = shortest if how in ("gte", "lt") else longest
    return sa.and_(*parts, _OPERATORS[how](text, edge))
