"""``aggregate``: groups of the readable rows, and measures of each, in one statement.

A subquery computes each row's values, under the rules and filters. The outer query
groups by its columns, so no expression with parameters has to be repeated there.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import OperationalError

from ...errors import ToolError
from ...schema.parsers import parse_period
from ..access.visibility import CallerView
from ..columns.value_kinds import INTEGER, TEXT_OR_DIGITS, Kind
from ..db.aggregate_functions import (
    PERIODS,
    exact_key,
    measure,
    number_of,
    period,
    period_name,
    too_large_for_sqlite,
)
from ..db.comparisons import is_null
from ..db.value_sizes import MAX_VALUE_BYTES, allow_null
from ..filters.caller_filters import WhereParser, nesting_errors, read_where
from ..filters.filter_parser import Step
from ..filters.word_search import read_search
from ..input_errors import invalid
from ..mapping.fields import Field, expression_field
from ..name_lists import read_names
from .aggregate_terms import (
    GROUP_HELP,
    MEASURE_HELP,
    AggregateTerm,
    bad_term,
    parse_term,
)
from .field_paths import Paths
from .ordering import read_directions, term_of
from .read_budget import ReadBudget
from .reads import MAX_OFFSET, read_limit
from .record_shapes import Record, Shape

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
    skip: int = 0 if offset is None else INTEGER.read(offset, "offset")

    if not 0 <= skip <= MAX_OFFSET:
        raise invalid(
            "offset", f"Must be from 0 to {MAX_OFFSET}. Narrow 'where' to go further."
        )

    rows = query.rows().where(
        *view.conditions("read"),
        *view.listener_conditions(),
        *read_where(view, where),
        *read_search(view, search),
    )
    shape = Shape(view.entity, shown, (), view.dialect)
    statement = (
        sa.select(*shape.columns)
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
            bind = {"mapper": self.view.entity.mapper}
            name = period(
                field, function, dialect, partial(self.view.session.connection, bind)
            )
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

    def has_field(self, name: str) -> bool:
        return name not in ("and", "or", "not")

    def field(self, name: str, path: str) -> Field:
        return self._query.group_or_measure(name, path)

    def follow(self, name: str, path: str, depth: int) -> Step | None:
        return None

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
