"""``list``, ``count`` and ``get``.

Columns are selected through the session, so that the app's own filters apply, and no
instance is loaded, so that nothing comes from the identity map unchecked.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from .cursors import Cursor, fingerprint, read_cursor, write_cursor
from .db.comparisons import Condition
from .fields import Field
from .filters import read_where
from .kinds import INTEGER
from .ordering import Sort, Term, any_of, ranges_after, read_sort, terms_of
from .records import (
    Record,
    Shape,
    equal_to,
    not_found,
    read_columns,
    read_id,
    read_names,
)
from .relations import Followed, attach, owner_keys, read_with
from .visibility import View, invalid

DEFAULT_PAGE_SIZE = 20
MAX_OFFSET = 10_000

#: Callers choose the columns and the sort, so there is no end to the possible plans.
_MAX_PLANS = 64
_LIMIT = sa.bindparam("questpie_mcp_limit", type_=sa.Integer())


@dataclass(frozen=True)
class _Plan:
    """A statement that waits for its conditions, and how to read its rows."""

    shape: Shape
    terms: tuple[Term, ...]
    statement: sa.Select[Any]


def list_records(
    view: View,
    where: Any = None,
    sort: Any = None,
    columns: Any = None,
    with_: Any = None,
    limit: Any = None,
    offset: Any = None,
    cursor: Any = None,
) -> Record:
    view.require("read")
    conditions = [*view.conditions("read"), *read_where(view, where)]
    order = read_sort(view, read_names(sort, "sort"))
    followed = read_with(view, with_)
    plan = _plan(view, read_columns(view, columns), order, bool(followed))
    size = _read_limit(view, limit)
    start = Cursor(skip=_read_offset(offset))
    # A position ends in the key, so it is only for callers who may read that.
    keyed = all(view.readable.get(field.name) is field for field in view.entity.key)
    listing = fingerprint(view.entity.name, plan.terms, where)

    if cursor is not None and cursor != "":
        if start.skip:
            raise invalid("offset", "Give 'offset' or 'cursor', not both.")

        start = read_cursor(cursor, plan.terms, listing, keyed)

    rows = _fetch(view, plan, conditions, start, size + 1)
    following = None

    if len(rows) > size:
        del rows[size:]

        if keyed:
            position = [rows[-1][i] for i in plan.shape.extra[: len(plan.terms)]]
            following = write_cursor(Cursor(position), plan.terms, listing)

        following = following or write_cursor(
            Cursor(start.position, start.skip + size), plan.terms, listing
        )

    return {"docs": _records(view, plan, followed, rows), "nextCursor": following}


def count_records(view: View, where: Any = None) -> Record:
    view.require("read")
    statement = (
        sa.select(sa.func.count())
        .select_from(view.entity.model)
        .where(*view.conditions("read"), *read_where(view, where))
    )
    return {"count": view.session.scalar(statement)}


def get_record(
    view: View, id: Any = None, columns: Any = None, with_: Any = None
) -> Record:
    view.require("read")
    key = equal_to(view.entity.key, read_id(view.entity, id), view.dialect)
    record = first_record(
        view, key, read_columns(view, columns), read_with(view, with_)
    )

    if record is None:
        raise not_found(view.entity)

    return record


def first_record(
    view: View,
    conditions: Sequence[Condition],
    fields: tuple[Field, ...],
    followed: Followed,
) -> Record | None:
    """The first readable record that meets the conditions."""
    plan = _plan(view, fields, (), bool(followed))
    rows = _fetch(view, plan, [*conditions, *view.conditions("read")], Cursor(), 1)
    return next(iter(_records(view, plan, followed, rows)), None)


def _plan(view: View, fields: tuple[Field, ...], sort: Sort, related: bool) -> _Plan:
    plans, choice = view.exposure.plans, (view.dialect.name, fields, sort, related)
    plan: _Plan | None = plans.get(choice)

    if plan is None:
        terms = terms_of(view.entity, sort, view.dialect)
        extra = [term.selected for term in terms]
        shape = Shape(
            view.entity, fields, extra + (owner_keys(view) if related else [])
        )
        ordered = shape.statement.order_by(*(term.clause for term in terms))

        if len(plans) >= _MAX_PLANS:
            plans.clear()

        plan = plans[choice] = _Plan(shape, terms, ordered.limit(_LIMIT))

    return plan


def _fetch(
    view: View, plan: _Plan, conditions: list[Condition], start: Cursor, most: int
) -> list[sa.Row[Any]]:
    statements = [plan.statement.where(*conditions)]

    if start.position is not None:
        ranges = ranges_after(plan.terms, start.position, view.dialect)
        ranges = [any_of(ranges)] if start.skip else ranges
        statements = [statements[0].where(each) for each in ranges]

    rows: list[sa.Row[Any]] = []

    for statement in statements:
        if start.skip:
            statement = statement.offset(start.skip)

        rows += view.session.execute(statement, {_LIMIT.key: most - len(rows)}).all()

        if len(rows) == most:
            break

    return rows


def _records(
    view: View, plan: _Plan, followed: Followed, rows: Sequence[sa.Row[Any]]
) -> list[Record]:
    records = plan.shape.records(rows)

    if followed:
        places = plan.shape.extra[len(plan.terms) :]
        attach(view, followed, records, [tuple(row[i] for i in places) for row in rows])

    return records


def _read_limit(view: View, given: Any) -> int:
    limit: int = DEFAULT_PAGE_SIZE if given is None else INTEGER.read(given, "limit")

    if limit < 1:
        raise invalid("limit", "Must be at least 1.")

    return min(limit, view.exposure.page_size)


def _read_offset(given: Any) -> int:
    offset: int = 0 if given is None else INTEGER.read(given, "offset")

    if not 0 <= offset <= MAX_OFFSET:
        raise invalid(
            "offset", f"Must be from 0 to {MAX_OFFSET}. Use 'cursor' to go further."
        )

    return offset
