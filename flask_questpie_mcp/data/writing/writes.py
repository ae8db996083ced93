"""``create``, ``update`` and ``delete``, through the ORM.

Each locks its row while it checks the rule, so that the result is still valid at the
flush. It checks again after the flush, so that no write moves a row outside its rule.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import lazyload

from ...errors import ToolError
from ..access.sql_conditions import defines_names
from ..access.visibility import CallerView
from ..app_faults import assign_faults, fetch_rows, missing_value_faults
from ..db.app_session import after_commit, note_write
from ..db.column_selects import execute
from ..db.comparisons import Condition
from ..db.drivers import MYSQL
from ..db.locks import find_keys, locked
from ..reading.record_shapes import Record, Shape
from ..row_keys import equal_to, id_of, key_record, not_found, read_id
from .foreign_key_checks import check_references, checking_defaults, references_to_check
from .instances import Values, as_operands, build, columns_of, keep_nulls, put
from .perform import perform, perform_save
from .write_data import read_assigned, read_data
from .write_guard import atomic


def create_record(view: CallerView, data: Any) -> Record:
    view.require("create")

    with atomic(view):
        assigned = read_assigned(view)
        return insert(view, read_data(view, data, assigned), assigned, "create")


def update_record(
    view: CallerView, id: Any, data: Any, expected_version: Any = None
) -> Record:
    view.require("update")
    key = equal_to(view.entity.key, read_id(view.entity, id), view.dialect)
    version = read_version(view, expected_version)
    values = read_data(view, data)

    with atomic(view):
        if (row := lock_row(view, key, "update", version)) is None:
            raise not_found(view.entity)

        return change(view, row, values)


def delete_record(view: CallerView, id: Any, expected_version: Any = None) -> Record:
    view.require("delete")
    key = equal_to(view.entity.key, read_id(view.entity, id), view.dialect)
    version = read_version(view, expected_version)

    with atomic(view):
        if (row := lock_row(view, key, "delete", version)) is None:
            raise not_found(view.entity)

        return {"deleted": True, "id": remove(view, row)}


def read_version(view: CallerView, given: Any) -> Any:
    if given is None:
        return None

    if view.entity.version is None:
        raise TypeError(f"{view.entity.model.__name__} has no 'version_id_col'.")

    return view.entity.version.operand(given, "expected_version")


def lock_row(
    view: CallerView, key: Sequence[Condition], action: str, version: Any
) -> Any:
    """Lock and return the row, or ``None`` if it is missing or hidden."""
    entity = view.entity
    rows = view.rows(action)
    check_separately = not isinstance(rows, bool) and defines_names(rows)
    rule = sa.true() if check_separately else _rule_as_column(view, action)
    conditions = [*key, *view.conditions("read")]

    # Even a key would lock a hidden row there, or the gap where a missing one belongs.
    if view.dialect.name in MYSQL:
        if seen := find_keys(view, conditions, 1, lock=False):
            conditions += () if key else equal_to(entity.key, seen[0], view.dialect)
        elif key:  # A global has none, and its row may be newer than the snapshot.
            return None

    if not (found := select_for_write(view, conditions, rule)):
        return None

    row, allowed = found[0]

    if check_separately:
        own_key = equal_to(entity.key, _key_of(view, row), view.dialect)
        allowed = rule_admits(view, own_key, action)

    if not allowed:
        raise ToolError(f"You may not {action} this record.", "access_denied")

    if entity.version is not None and version is not None:
        held = getattr(row, entity.version.attribute)

        if as_operands(view, [entity.version], [held]) != [version]:
            raise stale()

    return row


def select_for_write(
    view: CallerView, conditions: Sequence[Condition], *extra: sa.ColumnElement[Any]
) -> Sequence[Any]:
    """Lock and load the first row that meets the conditions, applying no rule."""
    entity = view.entity
    statement: Any = (
        sa.select(entity.model, *extra)
        .where(*conditions)
        .order_by(*(field.expression for field in entity.key))
        .limit(1)
        .options(lazyload("*"))
        .execution_options(populate_existing=True)
    )
    return fetch_rows(
        lambda each: execute(view.session, entity, each).all(),
        entity,
        locked(view, statement),
        lambda: {each.key: each.class_attribute for each in entity.mapper.column_attrs},
    )


def stale() -> ToolError:
    return ToolError(
        "The record has changed since that version. Get it again, then retry.",
        "conflict",
    )


def insert(
    view: CallerView, values: Values, assigned: Mapping[str, Any], action: str
) -> Record:
    with view.session.no_autoflush:
        row = build(view, values, assigned)
        # A hybrid's setter may have written a foreign key for the caller.
        written = {k for k, v in columns_of(view, row).items() if v is not None}

        if action != "create" or action not in view.entity.declared.perform:
            view.session.add(row)

    with assign_faults(view.entity, assigned):
        identity = _store(view, row, values, written - assigned.keys(), action)

    return _read_back(view, identity)


def change(view: CallerView, row: Any, values: Values) -> Record:
    return _read_back(view, store_changes(view, row, values))


def store_changes(view: CallerView, row: Any, values: Values) -> list[Any]:
    """Update a locked row, and return its key."""
    if values.read_again is not None:
        values = values.read_again(row)

    with view.session.no_autoflush:
        before = columns_of(view, row)
        put(view, row, values)
        written = {k for k, v in columns_of(view, row).items() if v != before[k]}

    # Check hidden foreign keys even if unchanged, or a caller could guess their value.
    seen = {field.attribute for field in view.readable.values()}
    return _store(view, row, values, written | (values.keys() - seen), "update")


def remove(view: CallerView, row: Any) -> Any:
    """Delete a locked row, and return its id."""
    identity = _key_of(view, row)
    _before_write(view, row, "delete")

    try:
        if "delete" in view.entity.declared.perform:
            perform(view, row, "delete")
        else:
            view.session.delete(row)

        view.session.flush()
    except IntegrityError as error:
        # This may be a NOT NULL error: the ORM first clears the children's keys.
        raise ToolError(
            "Other records still refer to this one. Delete or move them first.",
            "conflict",
        ) from error

    _after_commit(view, row, "delete")
    return _record_write(view, identity)


def _store(
    view: CallerView,
    row: Any,
    values: Mapping[str, Any],
    written: Collection[str],
    action: str,
) -> list[Any]:
    session, entity = view.session, view.entity
    is_performed = action in entity.declared.perform

    with session.no_autoflush:
        unchecked = references_to_check(view, values)
        unchecked = check_references(view, row, unchecked, written)
        _before_write(view, row, action)
        unchecked = check_references(view, row, unchecked, written)

        if not is_performed:
            keep_nulls(view, row, values, creating=not sa.inspect(row).has_identity)

    with missing_value_faults(entity, row, values):
        with checking_defaults(view, row, unchecked, written):
            if is_performed:
                row = perform_save(view, row, values, action)

            session.flush()

    identity = _key_of(view, row)
    key = equal_to(entity.key, identity, view.dialect)

    if not rule_admits(view, key, action):
        raise ToolError(
            f"You may not {action} a record with these values.", "access_denied"
        )

    _after_commit(view, row, action)
    _record_write(view, identity)
    return identity


def _read_back(view: CallerView, identity: Sequence[Any]) -> Record:
    """Return the row's key, and its fields that the caller can read, if any."""
    record = key_record(view.entity, identity)
    exposure = view.reach(view.entity, "get", view.ctx)

    if exposure is None or view.rows("read") is False:
        return record

    key = equal_to(view.entity.key, identity, view.dialect)
    shape = Shape(view.entity, tuple(view.readable.values()))
    statement = shape.statement.where(*key, *view.conditions("read"))
    records = shape.records(shape.fetch(view.session, locked(view, statement)))
    return record | records[0] if records else record


def _key_of(view: CallerView, row: Any) -> list[Any]:
    return as_operands(view, view.entity.key, sa.inspect(row).identity)


def rule_admits(view: CallerView, key: Sequence[Condition], action: str) -> bool:
    """Whether the rule admits the row with this key, or all of them if it is shared."""
    if view.rows(action) is True:
        return True

    check = (
        sa.select(_rule_as_column(view, action))
        .select_from(view.entity.model)
        .where(*key)
    )
    return set(execute(view.session, view.entity, locked(view, check)).scalars()) == {1}


def _rule_as_column(view: CallerView, action: str) -> sa.ColumnElement[int]:
    return sa.case((sa.and_(sa.true(), *view.conditions(action)), 1), else_=0)


def _record_write(view: CallerView, identity: Sequence[Any]) -> Any:
    """Note a written row for the audit trail. Return its id as callers give it."""
    id = id_of(view.entity, key_record(view.entity, identity))

    if call := view.ctx._call:
        note_write(view.session, call.writes, (view.entity.declared.name, id))

    return id


def _before_write(view: CallerView, row: Any, operation: str) -> None:
    if (hook := view.entity.declared.before_write) is not None:
        hook(row, operation, view.ctx)


def _after_commit(view: CallerView, row: Any, operation: str) -> None:
    if (hook := view.entity.declared.after_commit) is not None:
        after_commit(view.session, partial(hook, row, operation, view.ctx))
