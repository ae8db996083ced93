"""Update or delete all the rows that match a ``where``, one row at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...errors import ToolError
from ..access.visibility import CallerView
from ..columns.value_kinds import INTEGER
from ..db.column_selects import count_of, execute
from ..db.comparisons import Condition
from ..db.locks import find_keys
from ..filters.caller_filters import nesting_errors, read_where
from ..input_errors import invalid
from ..reading.record_shapes import Record
from ..row_keys import equal_to, key_record
from .write_data import read_data
from .write_guard import atomic
from .writes import remove, rule_admits, select_for_write, stale, store_changes


def update_matching(
    view: CallerView, where: Any, expected_count: Any, data: Any
) -> Record:
    view.require("update")
    conditions, count = _read_target(view, where, expected_count)
    values = read_data(view, data)

    with atomic(view):
        for index, key in enumerate(_lock_keys(view, conditions, count, "update")):
            if (row := _load(view, key)) is None:
                raise stale()

            # Rows must not share a mutable value, or the salt of a hash.
            store_changes(view, row, read_data(view, data) if index else values)

    return {"count": count}


def delete_matching(view: CallerView, where: Any, expected_count: Any) -> Record:
    view.require("delete")
    conditions, count = _read_target(view, where, expected_count)

    with atomic(view):
        for key in _lock_keys(view, conditions, count, "delete"):
            # The deletion of an earlier row may have cascaded to this one.
            if (row := _load(view, key)) is not None:
                remove(view, row)

    return {"count": count}


def lock_matching(view: CallerView, where: Any, limit: int) -> list[Any]:
    """Lock the rows that a write by ``where`` would find, and return their keys."""
    conditions, _ = _read_target(view, where, 0)

    with atomic(view), nesting_errors(view):
        keys = find_keys(view, conditions, limit, lock=True)

    return [key_record(view.entity, each) for each in keys]


def read_expected_count(given: Any) -> int:
    if given is None:
        raise invalid(
            "expected_count", "Required with 'where'. Give how many records match."
        )

    count: int = INTEGER.read(given, "expected_count")

    if count < 0:
        raise invalid("expected_count", "Must be at least 0.")

    return count


def check_row_count(count: int, limit: int) -> None:
    if count > limit:
        raise ToolError(
            f"This would write {count} records, and the limit is {limit}"
            " (MCP_MAX_WRITE_ROWS). Split it into several calls.",
            "input_too_large",
        )


def _read_target(
    view: CallerView, where: Any, count: Any
) -> tuple[list[Condition], int]:
    view.require("read")

    if view.entity.version is not None:
        raise invalid(
            "where",
            f"Records of {view.entity.name} have versions. Give each one's 'id' and"
            " 'expected_version'.",
        )

    if not (conditions := read_where(view, where)):
        raise invalid("where", "Must have at least one condition.")

    return [*view.conditions("read"), *conditions], read_expected_count(count)


def _lock_keys(
    view: CallerView, conditions: Sequence[Condition], count: int, action: str
) -> list[list[Condition]]:
    """Lock the matching rows, check them all, and return a condition for each."""
    entity = view.entity

    with nesting_errors(view):
        rows = find_keys(view, conditions, count + 1, lock=True)

    if (found := len(rows)) != count:
        if found > count:
            total = count_of(view.session, entity).where(*conditions)
            found = max(found, execute(view.session, entity, total).scalar() or 0)

        raise ToolError(
            f"'where' matches {found}, but 'expected_count' is {count}. Check which"
            " records match before you retry.",
            "conflict",
        )

    keys = [equal_to(entity.key, row, view.dialect) for row in rows]

    if not all(rule_admits(view, key, action) for key in keys):
        raise ToolError(
            f"You may not {action} some of the records that match.", "access_denied"
        )

    return keys


def _load(view: CallerView, key: Sequence[Condition]) -> Any:
    """Load one row at a time, since a row may be large."""
    return next((row[0] for row in select_for_write(view, key)), None)
