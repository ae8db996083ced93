"""``create``, ``update`` and ``delete``, through the ORM.

Each locks its row while it asks the rule, so that the answer still holds at the flush,
and asks again after the flush, so that no write takes a row out of its rule.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import lazyload

from ..errors import ToolError
from .app_faults import blaming_columns
from .db.commit_callbacks import after_commit
from .db.comparisons import Condition
from .db.locks import atomic, locked
from .instances import Values, as_operands, build, columns_of, keep_nulls, put
from .payloads import read_assigned, read_data
from .records import Record, Shape, equal_to, key_record, not_found, read_id
from .references import check_references, flush_checking
from .visibility import View


def create_record(view: View, data: Any) -> Record:
    view.require("create")

    with atomic(view):
        assigned = read_assigned(view)
        return insert(view, read_data(view, data, assigned), assigned, "create")


def update_record(
    view: View, id: Any, data: Any, expected_version: Any = None
) -> Record:
    view.require("update")
    key = equal_to(view.entity.key, read_id(view.entity, id), view.dialect)
    version = read_version(view, expected_version)
    values = read_data(view, data)

    with atomic(view):
        if (row := lock_row(view, key, "update", version)) is None:
            raise not_found(view.entity)

        return change(view, row, values)


def delete_record(view: View, id: Any, expected_version: Any = None) -> Record:
    view.require("delete")
    key = equal_to(view.entity.key, read_id(view.entity, id), view.dialect)
    version = read_version(view, expected_version)

    with atomic(view):
        if (row := lock_row(view, key, "delete", version)) is None:
            raise not_found(view.entity)

        named = key_record(view.entity, _key_of(view, row))
        _before_write(view, row, "delete")
        view.session.delete(row)

        try:
            view.session.flush()
        except IntegrityError as error:
            # Whichever constraint says so: the ORM first tries to null their keys.
            raise ToolError(
                "Other records still refer to this one. Delete or move them first.",
                "conflict",
            ) from error

        _after_commit(view, row, "delete")

    return {"deleted": True, "id": named if len(named) > 1 else named.popitem()[1]}


def read_version(view: View, given: Any) -> Any:
    if given is None:
        return None

    if view.entity.version is None:
        raise TypeError(f"{view.entity.model.__name__} has no 'version_id_col'.")

    return view.entity.version.operand(given, "expected_version")


def lock_row(view: View, key: Sequence[Condition], action: str, version: Any) -> Any:
    """The row to act on, or ``None`` if there is none that the caller can read."""
    entity = view.entity
    statement = (
        sa.select(entity.model, _holds(view, action))
        .where(*key, *view.conditions("read"))
        .order_by(*(field.expression for field in entity.key))
        .limit(1)
        .options(lazyload("*"))
        .execution_options(populate_existing=True)
    )
    found = view.session.execute(locked(view, statement)).first()

    if found is None:
        return None

    row, allowed = found

    if not allowed:
        raise ToolError(f"You may not {action} this record.", "access_denied")

    if entity.version is not None and version is not None:
        held = getattr(row, entity.version.attribute)

        if as_operands(view, [entity.version], [held]) != [version]:
            raise stale()

    return row


def stale() -> ToolError:
    return ToolError(
        "The record has changed since that version. Get it again, then retry.",
        "conflict",
    )


def insert(
    view: View, values: Values, assigned: Mapping[str, Any], action: str
) -> Record:
    with view.session.no_autoflush:
        row = build(view, values, assigned)
        # A hybrid's setter may have written a foreign key for the caller.
        written = {k for k, v in columns_of(view, row).items() if v is not None}
        view.session.add(row)

    return _store(view, row, values, written - assigned.keys(), action)


def change(view: View, row: Any, values: Values) -> Record:
    with view.session.no_autoflush:
        before = columns_of(view, row)
        put(view, row, values)
        written = {k for k, v in columns_of(view, row).items() if v != before[k]}

    # To let an unchanged key pass would tell a caller who can't read it what it is.
    seen = {field.attribute for field in view.readable.values()}
    return _store(view, row, values, written | (values.keys() - seen), "update")


def _store(
    view: View,
    row: Any,
    values: Mapping[str, Any],
    written: Collection[str],
    action: str,
) -> Record:
    session, entity = view.session, view.entity

    with session.no_autoflush:
        unchecked = check_references(view, row, entity.references, written)
        _before_write(view, row, action)
        unchecked = check_references(view, row, unchecked, written)
        keep_nulls(view, row, values, creating=not sa.inspect(row).has_identity)

    with blaming_columns(entity, row, values):
        flush_checking(view, row, unchecked, written)

    identity = _key_of(view, row)
    key = equal_to(entity.key, identity, view.dialect)

    if view.rows(action) is not True:
        check = sa.select(_holds(view, action)).select_from(entity.model).where(*key)

        if not session.scalar(locked(view, check)):
            raise ToolError(
                f"You may not {action} a record with these values.", "access_denied"
            )

    _after_commit(view, row, action)
    return key_record(entity, identity) | _read_back(view, key)


def _read_back(view: View, key: Sequence[Condition]) -> Record:
    """What the caller could get of the row by reading it, which may be nothing."""
    exposure = view.reach(view.entity, "get", view.ctx)

    if exposure is None or view.rows("read") is False:
        return {}

    shape = Shape(view.entity, tuple(view.readable.values()))
    statement = shape.statement.where(*key, *view.conditions("read"))
    records = shape.records(view.session.execute(locked(view, statement)))
    return records[0] if records else {}


def _key_of(view: View, row: Any) -> list[Any]:
    return as_operands(view, view.entity.key, sa.inspect(row).identity)


def _holds(view: View, action: str) -> sa.ColumnElement[int]:
    return sa.case((sa.and_(sa.true(), *view.conditions(action)), 1), else_=0)


def _before_write(view: View, row: Any, operation: str) -> None:
    if (hook := view.entity.declared.before_write) is not None:
        hook(row, operation, view.ctx)


def _after_commit(view: View, row: Any, operation: str) -> None:
    if (hook := view.entity.declared.after_commit) is not None:
        after_commit(view.session, partial(hook, row, operation, view.ctx))
