"""``list``, ``count`` and ``get``.

Columns are selected in the app's session, so that its own filters apply, and no
instance is loaded, so that nothing comes from the identity map unchecked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from ..access.visibility import CallerView
from ..app_faults import unreadable
from ..columns.value_kinds import INTEGER
from ..db.column_selects import count_of, select_columns
from ..db.comparisons import Condition
from ..db.error_codes import is_stored_data_error
from ..filters.caller_filters import nesting_errors, parse_where
from ..filters.filter_sql import Comparison, Criterion
from ..filters.word_search import read_search
from ..input_errors import invalid
from ..mapping.fields import Field
from ..name_lists import read_names
from ..row_keys import not_found, read_id
from .cursors import Cursor, fingerprint, read_cursor, write_cursor
from .field_paths import Paths
from .ordering import Sort, read_directions
from .page_queries import Plan, fetch_page, plan_for, position_of
from .read_budget import ReadBudget
from .record_shapes import Record
from .related_records import Followed, attach, read_with
from .statement_cache import filtered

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
    criteria = _criteria(view, where, search)
    paths = Paths(view)
    order = () if sort is None else _read_sort(sort, paths)
    followed = read_with(view, with_)
    plan = plan_for(view, paths.columns(columns), order, bool(followed), paths)
    size = read_limit(view, limit)
    start = Cursor(skip=_read_offset(offset))
    # A position ends in the key, so it is only for callers who may read that.
    keyed = all(view.readable.get(field.name) is field for field in view.entity.key)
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
    criteria = _criteria(view, where, search)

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


def _criteria(view: CallerView, where: Any, search: Any) -> list[Criterion]:
    return [
        *view.read_criteria(),
        *parse_where(view, where),
        *read_search(view, search),
    ]


def _read_sort(given: Any, paths: Paths) -> Sort:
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


def _read_offset(given: Any) -> int:
    offset: int = 0 if given is None else INTEGER.read(given, "offset")

    if not 0 <= offset <= MAX_OFFSET:
        raise invalid(
            "offset", f"Must be from 0 to {MAX_OFFSET}. Use 'cursor' to go further."
        )

    return offset
