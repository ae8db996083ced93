"""Group the readable rows and measure each group, in one statement.

Start at :func:`aggregate_records`. A term such as ``sum(price * quantity)`` is parsed
into fields, and a function from a fixed list. None of its text reaches SQL.

A subquery computes each row's values, under the rules and filters. The outer query
groups by its columns, so no expression with parameters has to be repeated there.

Arithmetic and calendar periods must give the same answer on SQLite, PostgreSQL and
MariaDB. SQLite has no decimals, so there they are summed as whole units of their last
place (see :class:`Number`). A period is a day, a week or longer in the app's time zone.

There is no division, since its errors could reveal values. An average is a float, or a
decimal with four more places. NULL sorts last and the groups break ties, so pages hold
each group once while the rows don't change.
"""

from __future__ import annotations

import datetime as dt
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial, reduce
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import OperationalError

from ..config import app_zone
from ..db.drivers import MYSQL
from ..errors import ToolError, suggest
from ..schema.coercion import parse_period
from ..schema.values import to_json
from .access import CallerView
from .custom_types import overrides
from .dialects import MAX_VALUE_BYTES, UTCTimestamp, allow_null, is_null, utc_to_zone
from .errors import invalid, read_names
from .fields import Field, expression_field
from .kinds import (
    BY_CLASS,
    INTEGER,
    TEXT_OR_DIGITS,
    Kind,
    base_type,
    from_single,
    is_single,
    show_integer,
)
from .paging import read_directions, term_of
from .read import read_limit, read_offset
from .records import ReadBudget, Record, Shape
from .relations import Paths
from .statements import OuterSelect
from .types import declared_places
from .where import WhereParser, nesting_errors, read_search, read_where

MEASURES = ("count", "count_distinct", "sum", "avg", "min", "max")
MAX_TERM_LENGTH = 300

_CALL = re.compile(r"(\w+)\s*\((.*)\)", re.DOTALL)
_DISTINCT = re.compile(r"distinct\s+(\S.*)", re.IGNORECASE | re.DOTALL)
_OPERATOR = re.compile(r"([*+-])")

MEASURE_HELP = (
    "A measure is count(), count(f), count_distinct(f), sum(f), avg(f), min(f) or"
    " max(f), where f is a field, or two numeric fields joined by *, + or -."
)
GROUP_HELP = (
    "A group is a field, or year(f), quarter(f), month(f), week(f) or day(f) of a date."
)


@dataclass(frozen=True)
class AggregateTerm:
    """A parsed term. Two spellings of one term compare equal."""

    #: ``None`` for a bare field.
    function: str | None
    fields: tuple[Field, ...]
    operator: str | None = None

    @property
    def is_measure(self) -> bool:
        return self.function in MEASURES


def bad_term(text: str, path: str, reason: str) -> ToolError:
    return invalid(path, f"Can't use {text[:100]!r}. {reason}")


def parse_term(paths: Paths, text: str, path: str, help: str) -> AggregateTerm:
    """:param help: Lists what is allowed here, for the error about an invalid term."""
    if len(text) > MAX_TERM_LENGTH:
        raise bad_term(text, path, f"A term has at most {MAX_TERM_LENGTH} characters.")

    text = text.strip()

    if _is_field(paths, text) or not re.search(r"[()*+/]", text):
        term = AggregateTerm(None, (paths.field(text, path),))
    elif call := _CALL.fullmatch(text):
        term = _call(paths, call[1].lower(), call[2].strip(), text, path, help)
    else:
        raise bad_term(text, path, help)

    if reason := _type_problem(term):
        raise bad_term(text, path, reason)

    return term


def _call(
    paths: Paths, function: str, argument: str, text: str, path: str, help: str
) -> AggregateTerm:
    if function not in (known := (*MEASURES, *PERIODS)):
        reason = f"Unknown function.{suggest(function, known)} {help}"
        raise bad_term(text, path, reason)

    # Models also write these two as in SQL.
    if function == "count" and argument in ("", "*"):
        return AggregateTerm("count", ())

    if function == "count" and (distinct := _DISTINCT.fullmatch(argument)):
        function, argument = "count_distinct", distinct[1]

    parts = [argument]

    if not _is_field(paths, argument):
        parts = [part.strip() for part in _OPERATOR.split(argument)]

        if "/" in argument:
            raise bad_term(text, path, "There is no division. Ask for both parts.")

        if len(parts) > (1 if function in PERIODS else 3) or any(
            not part or re.search(r"[(),]|^[\d.]+$", part) for part in parts
        ):
            raise bad_term(text, path, help)

    fields = tuple(paths.field(name, path, text) for name in parts[::2])
    return AggregateTerm(function, fields, parts[1] if len(parts) > 1 else None)


def _is_field(paths: Paths, text: str) -> bool:
    """Whether it is a field's own name, which a schema may spell with any character."""
    return text in paths.view.readable and not paths.view.readable[text].masked


def _type_problem(term: AggregateTerm) -> str | None:
    for field in term.fields:
        name = repr(field.name)

        if term.operator or term.function in ("sum", "avg"):
            if not is_number(field):
                return f"{name} is not stored as a plain number."
        elif term.function in PERIODS:
            if not can_bucket(field):
                return f"{name} is not stored as a date or a datetime."
        elif term.function in ("min", "max"):
            if not can_compare(field):
                return f"{name} is not a number, a text, a date or a time."
        elif term.function != "count" and "eq" not in field.operators:
            return f"The values of {name} can't be compared."

    return None


MAX_GROUPS = 8
MAX_MEASURES = 16

_TERM_HELP = f"Write out a measure, or a term of 'group_by'. {MEASURE_HELP}"


def aggregate_records(
    view: CallerView,
    where: Any = None,
    search: Any = None,
    group_by: Any = None,
    measures: Any = None,
    having: Any = None,
    sort: Any = None,
    limit: Any = None,
    offset: Any = None,
) -> Record:
    view.require("read")
    query = _Query(view)
    groups = _read_terms(group_by, "group_by", MAX_GROUPS)
    measures = _read_terms(measures, "measures", MAX_MEASURES) or ("count()",)
    shown = [
        replace(exact_key(query.group(text), view.dialect), name=text)
        for text in groups
    ]
    shown += [replace(query.measure(text), name=text) for text in measures]
    kept = _HavingParser(query).conditions(having, "having")
    order = _order(query, read_names(sort, "sort"))
    size = view.exposure.page_size if limit is None else read_limit(view, limit)
    skip = read_offset(offset, "Narrow 'where'")
    rows = query.rows().where(
        *view.conditions("read"),
        *view.listener_conditions(),
        *read_where(view, where),
        *read_search(view, search),
    )
    shape = Shape(view.entity, shown, (), view.dialect)
    statement = (
        OuterSelect(*shape.columns)
        .select_from(rows.subquery())
        .group_by(*(field.expression for field in query.groups))
        .having(*kept)
        .order_by(*order)
        .limit(size + 1)
        .offset(skip or None)
    )

    def fetch(cap: int) -> list[sa.Row[Any]]:
        return [*shape.fetch(view.session, statement, {MAX_VALUE_BYTES.key: cap})]

    try:
        with nesting_errors(view):
            found = ReadBudget(view).fetch(shape, fetch, size, size + 1)
    except OperationalError as e:
        if str(e.orig) == "integer overflow":
            raise too_large_for_sqlite() from e

        raise

    return {"groups": shape.records(found[:size]), "more": len(found) > size}


class _Query:
    """Turns terms into fields of the outer query, and collects what those need."""

    def __init__(self, view: CallerView) -> None:
        self.view = view
        self.groups: list[Field] = []
        #: The unit of each group that is a period.
        self.periods: dict[Field, str] = {}
        self._paths = Paths(view, in_terms=True)
        self._values: list[Any] = []
        self._fields: dict[AggregateTerm, Field] = {}

    def group(self, text: str) -> Field:
        term = parse_term(self._paths, text, "group_by", GROUP_HELP)

        if term.is_measure:
            raise bad_term(text, "group_by", f"Put it in 'measures'. {GROUP_HELP}")

        if term not in self._fields:
            self.groups.append(self._field(term))

        return self._field(term)

    def measure(self, text: str) -> Field:
        if "(" not in text:
            raise bad_term(text, "measures", MEASURE_HELP)

        term = parse_term(self._paths, text, "measures", MEASURE_HELP)

        if not term.is_measure:
            raise bad_term(text, "measures", f"Put it in 'group_by'. {MEASURE_HELP}")

        return self._field(term)

    def group_or_measure(self, text: str, path: str) -> Field:
        """Return one of the groups, or any measure, whether it is shown or not."""
        try:
            term = parse_term(self._paths, text, path, _TERM_HELP)
        except ToolError:
            if "(" in text:
                raise

            term = None  # Probably an alias, such as 'revenue'.

        if term is None or not (term.is_measure or term in self._fields):
            raise bad_term(text, path, _TERM_HELP)

        if len(self._fields) > MAX_GROUPS + 2 * MAX_MEASURES:
            raise bad_term(text, path, "There are too many different terms.")

        return self._field(term)

    def rows(self) -> sa.Select[Any]:
        values = self._values or [sa.literal_column("1")]
        return self._paths.join_to(
            sa.select(*values).select_from(self.view.entity.model)
        )

    def _field(self, term: AggregateTerm) -> Field:
        if term not in self._fields:
            self._fields[term] = self._build(term)

        return self._fields[term]

    def _build(self, term: AggregateTerm) -> Field:
        function, dialect = term.function, self.view.dialect

        if not term.fields:
            return _computed(sa.func.count(), INTEGER)

        field = term.fields[0]

        if function in PERIODS:
            name = period(field, function, dialect, self.view.connection)
            group = _computed(self._carry(name), TEXT_OR_DIGITS)
            self.periods[group] = function
            return group

        if term.operator or function in ("sum", "avg"):
            number = number_of(term.fields, term.operator, dialect)
            value = self._carry(number.expression)

            if function in ("sum", "avg", "min", "max"):
                number = replace(number, expression=value)
                return _computed(*measure(function, number, dialect))
        elif function == "count":
            value = self._carry(sa.case((~is_null(field), sa.literal_column("1"))))
        elif field.kind.name == "integer" and _is_bit(field):
            # Once grouped, it comes as bytes from MariaDB and as a number from MySQL.
            whole = sa.type_coerce(field.expression, sa.BigInteger())
            value = self._carry(whole + sa.literal_column("0", sa.Integer))
        else:
            value = self._carry(allow_null(field.expression))

        if function in ("count", "count_distinct"):
            counted = value if function == "count" else value.distinct()
            return _computed(sa.func.count(counted), INTEGER)

        if function is not None:
            value = getattr(sa.func, function)(value, type_=value.type)

        return field.with_sql(value, nullable=True)

    def _carry(self, expression: Any) -> Any:
        """Select a value in the subquery, and return its column in the outer query."""
        name = f"v{len(self._values)}"
        self._values.append(expression.label(name))
        return sa.column(name, expression.type)


class _HavingParser(WhereParser):
    """The grammar of ``where``, with terms in place of fields."""

    example = '{"count()": {"gt": 1}}'

    def __init__(self, query: _Query) -> None:
        super().__init__(query.view)
        self._query = query

    def field(self, name: str, path: str) -> Field | None:
        if name in ("and", "or", "not"):
            return None

        query = self._query
        field = query.group_or_measure(name, path)

        if query.view.dialect.name not in MYSQL or field not in query.groups:
            return field

        # MySQL's HAVING sees a group's column only if it is selected as it is.
        value = field.expression
        seen = field.with_sql(sa.func.min(value, type_=value.type))

        if field in query.periods:
            query.periods[seen] = query.periods[field]

        return seen

    def period(
        self, field: Field, given: Any, path: str
    ) -> tuple[dt.date, dt.date] | None:
        if field not in self._query.periods:
            return super().period(field, given, path)

        if (days := parse_period(given)) is None:
            raise self._not_whole(field, path)

        return days

    def day_start(self, field: Field, day: dt.date, path: str) -> Any:
        if field not in self._query.periods:
            return super().day_start(field, day, path)

        name = period_name(self._query.periods[field], day)

        # A group can't be kept in part.
        if (days := parse_period(name)) is None or days[0] != day:
            raise self._not_whole(field, path)

        return name

    def _not_whole(self, field: Field, path: str) -> ToolError:
        unit = self._query.periods[field]
        example = period_name(unit, dt.date(2025, 3, 1))
        return invalid(
            path,
            f"Compare with whole {unit}s, such as {example!r}. To count part of one,"
            " use 'where'.",
        )


def _read_terms(given: Any, path: str, maximum: int) -> tuple[str, ...]:
    try:
        terms = read_names(given, path)
    except ToolError:
        help = GROUP_HELP if path == "group_by" else MEASURE_HELP
        raise invalid(path, f"Must be a list of strings. {help}") from None

    if len(terms) > maximum:
        raise invalid(path, f"Give at most {maximum} terms.")

    return terms


def _order(query: _Query, names: Sequence[str]) -> list[Any]:
    """Return a total order, in which the groups break ties and NULL comes last."""
    directions = read_directions(names, query.group_or_measure)
    clauses = []

    for field in query.groups:
        directions.setdefault(field, False)

    for field, descending in directions.items() if query.groups else ():
        term = term_of(field, descending, query.view.dialect)
        clauses += [field.expression.is_(None), term.clause]

    return clauses


def _computed(expression: Any, kind: Kind) -> Field:
    return expression_field("term", expression, kind)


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


def _is_bit(field: Field) -> bool:
    return type(base_type(field.sql_type)).__name__ == "BIT"


def _converts(decorator: Any) -> bool:
    # The package's own decorators wrap a result only to let NULL through.
    return not type(decorator).__module__.startswith(__package__) and any(
        overrides(decorator, name)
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
    message = "A result is beyond the database's 64-bit integers."
    return invalid("measures", f"{message} Use avg, or fewer rows.")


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
