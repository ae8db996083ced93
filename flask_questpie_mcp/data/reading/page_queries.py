"""The SELECT behind a page of records: build it once, and run it from a position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import sqlalchemy as sa

from ..access.visibility import CallerView
from ..db.value_sizes import (
    MAX_CURSOR_BYTES,
    MAX_VALUE_BYTES,
    capped_for_cursor,
    may_be_large,
    total_size,
)
from ..filters.caller_filters import nesting_errors
from ..filters.filter_sql import Criterion
from ..mapping.fields import Field
from .cursors import Cursor
from .field_paths import Paths
from .ordering import Sort, Term, any_of, ranges_after, terms_of
from .read_budget import ReadBudget
from .record_shapes import Shape
from .related_records import owner_keys
from .statement_cache import Parameters, cached_plan, can_keep, filtered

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

    if not view.follows_relations:
        return budget.fetch(plan.shape, run, count, limit)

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
