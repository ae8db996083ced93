"""``list``, ``count`` and ``get``. Start at :func:`list_records`.

Columns are selected in the app's session, so that its own filters apply. No instance is
loaded, so that nothing comes from the identity map unchecked. A :class:`Plan` is a
page's SELECT without its conditions, built once where it can be.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from ..db.errors import is_stored_data_error
from .access import CallerView
from .dialects import (
    MAX_CURSOR_BYTES,
    MAX_VALUE_BYTES,
    Condition,
    capped_for_cursor,
    may_be_large,
    total_size,
)
from .errors import invalid, read_names, unreadable
from .fields import Field
from .filter_sql import Comparison, Criterion
from .kinds import INTEGER
from .paging import (
    Cursor,
    Sort,
    Term,
    any_of,
    fingerprint,
    ranges_after,
    read_cursor,
    read_directions,
    terms_of,
    write_cursor,
)
from .records import ReadBudget, Record, Shape, not_found, read_id
from .relations import Followed, Paths, attach, owner_keys, read_with
from .statements import (
    Parameters,
    cached_plan,
    can_keep,
    count_of,
    filtered,
    select_columns,
)
from .where import nesting_errors, parse_where, read_search

DEFAULT_PAGE_SIZE = 20
MAX_OFFSET = 10_000


def list_records(
    view: CallerView,
    where: Any = None,
    sort: Any = None,
    columns: Any = None,
    with_: Any = None,
    limit: Any = None,
    offset: Any = None,
    cursor: Any = None,
    search: Any = None,
) -> Record:
    view.require("read")
    criteria = read_criteria(view, where, search)
    paths = Paths(view)
    order = () if sort is None else read_sort(sort, paths)
    followed = read_with(view, with_)
    plan = plan_for(view, paths.columns(columns), order, bool(followed), paths)
    size = read_limit(view, limit)
    start = Cursor(skip=read_offset(offset, "Use 'cursor'"))
    # A position ends in the key, so it is only for callers who may read that.
    keyed = all(
        view.readable.get(f.name) is f and not f.masked for f in view.entity.key
    )
    listing = fingerprint(
        view.entity.name, plan.terms, [where or None, search] if search else where
    )

    if cursor is not None and cursor != "":
        if start.skip:
            raise invalid("offset", "Give 'offset' or 'cursor', not both.")

        start = read_cursor(cursor, plan.terms, listing, keyed)

    budget = ReadBudget(view)
    rows = fetch_page(budget, view, plan, criteria, start, size, look_ahead=True)
    following = None

    if len(rows) > size:
        del rows[size:]

        if keyed and (position := position_of(plan, rows[-1])) is not None:
            following = write_cursor(Cursor(position), plan.terms, listing)

        following = following or write_cursor(
            Cursor(start.position, start.skip + size), plan.terms, listing
        )

    records = _records(budget, view, plan, followed, rows)
    return {"docs": records, "nextCursor": following}


def count_records(view: CallerView, where: Any = None, search: Any = None) -> Record:
    view.require("read")
    criteria = read_criteria(view, where, search)

    def build(*conditions: Condition) -> sa.Select[Any]:
        return count_of(view.session, view.entity).where(*conditions)

    statement, parameters = filtered(view, "count", criteria, build)

    try:
        with nesting_errors(view):
            rows = select_columns(view.session, view.entity, statement, parameters)
            return {"count": rows[0][0]}
    except DBAPIError as e:
        if not is_stored_data_error(e):
            raise

        computed = [name for name, f in view.entity.fields.items() if f.column is None]
        raise unreadable(view.entity, computed or view.entity.fields) from e


def get_record(
    view: CallerView, id: Any = None, columns: Any = None, with_: Any = None
) -> Record:
    view.require("read")
    pairs = zip(view.entity.key, read_id(view.entity, id), strict=True)
    key = [Comparison(field, "eq", value) for field, value in pairs]
    paths = Paths(view)
    record = first_record(
        view, key, paths.columns(columns), read_with(view, with_), paths
    )

    if record is None:
        raise not_found(view.entity)

    return record


def first_record(
    view: CallerView,
    criteria: Sequence[Criterion],
    fields: tuple[Field, ...],
    followed: Followed,
    paths: Paths,
) -> Record | None:
    """Return the first readable record that meets the criteria."""
    plan = plan_for(view, fields, (), bool(followed), paths)
    criteria, budget = [*criteria, *view.read_criteria()], ReadBudget(view)
    rows = fetch_page(budget, view, plan, criteria, Cursor(), 1)
    return next(iter(_records(budget, view, plan, followed, rows)), None)


def read_criteria(view: CallerView, where: Any, search: Any) -> list[Criterion]:
    return [
        *view.read_criteria(),
        *parse_where(view, where),
        *read_search(view, search),
    ]


def read_sort(given: Any, paths: Paths) -> Sort:
    return tuple(read_directions(read_names(given, "sort"), paths.field).items())


def _records(
    budget: ReadBudget,
    view: CallerView,
    plan: Plan,
    followed: Followed,
    rows: Sequence[sa.Row[Any]],
) -> list[Record]:
    records = plan.shape.records(rows)

    if followed:
        keys = [tuple(row[index] for index in plan.owner_key) for row in rows]
        attach(budget, view, followed, records, keys)

    return records


def read_limit(view: CallerView, given: Any) -> int:
    limit: int = DEFAULT_PAGE_SIZE if given is None else INTEGER.read(given, "limit")

    if limit < 1:
        raise invalid("limit", "Must be at least 1.")

    return min(limit, view.exposure.page_size)


def read_offset(given: Any, advice: str) -> int:
    offset: int = 0 if given is None else INTEGER.read(given, "offset")

    if not 0 <= offset <= MAX_OFFSET:
        raise invalid(
            "offset", f"Must be from 0 to {MAX_OFFSET}. {advice} to go further."
        )

    return offset


_LIMIT = sa.bindparam("questpie_mcp_limit", type_=sa.Integer())


@dataclass(frozen=True)
class Plan:
    """A statement without its conditions, and how to read its rows."""

    shape: Shape
    terms: tuple[Term, ...]
    statement: sa.Select[Any]
    #: Where in a row its sort values are, their size if they are capped, and its key.
    position: Sequence[int]
    position_size: int | None
    owner_key: Sequence[int]
    #: Whether the statement serves other requests too.
    is_shared: bool = True


def plan_for(
    view: CallerView, fields: tuple[Field, ...], sort: Sort, related: bool, paths: Paths
) -> Plan:
    """:param related: Whether to select the key by which related rows are found."""
    # A join holds the caller's conditions, so it can't be kept.
    if paths.joins or not can_keep(chain(fields, dict(sort))):
        plan = _build_plan(view, fields, sort, related)
        return replace(plan, statement=paths.join_to(plan.statement), is_shared=False)

    build = partial(_build_plan, view, fields, sort, related)
    return cached_plan(view, (fields, sort, related), len(fields) + len(sort), build)


def _build_plan(
    view: CallerView, fields: tuple[Field, ...], sort: Sort, related: bool
) -> Plan:
    dialect, terms = view.dialect, terms_of(view.entity, sort, view.dialect)
    position, large = [], []

    # A sort value that is not in the result doesn't count against the budget.
    for term in terms:
        is_shown = any(term.selected is field.sql for field in fields)

        if is_shown or not may_be_large(term.field.sql, dialect):
            position.append(term.selected)
        else:
            position.append(capped_for_cursor(term.selected))
            large.append(term.selected)

    key = owner_keys(view) if related else []
    size = [total_size(large)] if large else []
    shape = Shape(view.entity, fields, [*position, *key, *size], dialect)
    return Plan(
        shape,
        terms,
        shape.statement.order_by(*(term.clause for term in terms)).limit(_LIMIT),
        position=shape.extra[: len(terms)],
        position_size=shape.extra[-1] if large else None,
        owner_key=shape.extra[len(terms) : len(terms) + len(key)],
    )


def position_of(plan: Plan, row: sa.Row[Any]) -> list[Any] | None:
    """Return a row's sort values, unless they are too large for a cursor."""
    if plan.position_size is not None and row[plan.position_size] > MAX_CURSOR_BYTES:
        return None

    return [row[index] for index in plan.position]


def fetch_page(
    budget: ReadBudget,
    view: CallerView,
    plan: Plan,
    criteria: list[Criterion],
    start: Cursor,
    count: int,
    look_ahead: bool = False,
) -> list[sa.Row[Any]]:
    """Fetch up to ``count`` complete rows.

    :param look_ahead: Fetch one more row, which only shows that there is a next page.
    """
    limit = count + look_ahead

    # Its columns, which listeners go by, may be of no model.
    if not plan.is_shared:
        criteria = [*criteria, *view.listener_conditions()]

    key, width = plan.statement if plan.is_shared else None, len(plan.shape.columns)
    statement, parameters = filtered(view, key, criteria, plan.statement.where, width)
    run = partial(_fetch, view, plan, statement, parameters, start, limit)

    with nesting_errors(view):
        return budget.fetch(plan.shape, run, count, limit)


def _fetch(
    view: CallerView,
    plan: Plan,
    statement: sa.Select[Any],
    parameters: Parameters,
    start: Cursor,
    limit: int,
    cap: int,
) -> list[sa.Row[Any]]:
    statements = [statement]

    if start.position is not None:
        ranges = ranges_after(plan.terms, start.position, view.dialect)
        ranges = [any_of(ranges)] if start.skip else ranges
        statements = [statement.where(each) for each in ranges]

    rows: list[sa.Row[Any]] = []

    for statement in statements:
        if start.skip:
            statement = statement.offset(start.skip)

        values = {_LIMIT.key: limit - len(rows), MAX_VALUE_BYTES.key: cap}
        rows += plan.shape.fetch(view.session, statement, parameters | values)

        if len(rows) == limit:
            break

    return rows
