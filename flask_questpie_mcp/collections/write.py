"""``create``, ``update`` and ``delete``, through the ORM.

Start at :func:`update_record`. Every write runs in :func:`atomic`, under a savepoint,
so that it is stored whole or fails with a reason. A handler may catch the error and go
on to commit, and a row that its rule refused must not be stored then. A collection's
``perform`` function replaces only the ORM's operation, and none of these checks:

- The row is locked while its rule is checked, so that the result still holds at the
  flush. The rule is checked again afterwards, so that no write moves a row outside it.
- A write locks only rows that its caller can read. InnoDB locks every row that a
  locking read scans, and the gaps between them, whether they match or not. So there the
  rows are first found without a lock, and then locked by their keys and checked again.
  SQLite has no row locks, so its one write lock is taken before anything is read.
- A foreign key that a caller writes must name a row that the caller can read, by the
  read rule of that table's collection. It is checked before the flush, since the
  database's error would tell a missing row from a hidden one. A key into a table with
  no collection can be left as it is, emptied, or set by the app's code, and no more.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError, SQLAlchemyError
from sqlalchemy.orm import lazyload

from .. import compat
from ..auth.rules import passes
from ..db.app_session import (
    after_commit,
    deferring_commits,
    note_write,
    savepoint,
    use_primary,
)
from ..db.drivers import MYSQL
from ..db.errors import (
    changed_meanwhile,
    duplicated_columns,
    first_cause,
    lock_timeout,
    public_failure,
)
from ..db.transaction import require_writable, sqlite_needs_begin
from ..errors import ConfigurationError, ToolError, logger
from .access import CallerView, as_conditions, verdict
from .dialects import Condition
from .entities import Entity, Reference
from .errors import assign_faults, fetch_rows, invalid, missing_value_faults
from .fields import Field
from .filter_sql import query_filter
from .records import Record, Shape, equal_to, id_of, key_record, not_found, read_id
from .rule_results import defines_names
from .statements import execute
from .write_values import (
    Values,
    as_operands,
    assigned_names,
    build,
    columns_of,
    keep_nulls,
    put,
    read_assigned,
    read_data,
)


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


@contextmanager
def atomic(view: CallerView) -> Iterator[None]:
    """Undo the block's changes if it raises.

    A handler may catch the error and go on to commit, and a row that its rule refused
    must not be stored then. Nor may a hook commit the row before its rule is checked.
    """
    require_writable()
    use_primary(view.session)

    try:
        # Connect first, or the savepoint would begin the transaction as a
        # 'with session.begin()' does, after which hooks can't load their row.
        lock_database(connection := view.connection())

        with savepoint(view.session), _counting_rows(connection):
            yield
    except SQLAlchemyError as e:
        cause = first_cause(e)

        if public := _duplicate_error(view, cause) or public_failure(cause):
            raise public from e

        raise


def _duplicate_error(view: CallerView, error: BaseException) -> ToolError | None:
    """Name the fields of a violated unique key, but only those the caller may write."""
    # An app's own savepoint or flush may have left the session unusable.
    if not isinstance(error, IntegrityError) or not view.session.is_active:
        return None

    mapper: Any = view.entity.mapper
    taken = {
        (table, name)
        for table in mapper.tables
        for name in duplicated_columns(error, table, view.connection())
    }
    assigned = assigned_names(view)
    paths = [
        f"data.{name}"
        for name, field in view.writable().items()
        if field.column is not None
        and (field.column.table, field.column.name) in taken
        and field.attribute not in assigned
    ]

    if not paths:
        return None

    values = "this value" if len(paths) == 1 else "these values"
    text = f"{', '.join(paths)}: A record with {values} already exists."
    return ToolError(text, "conflict")


@contextmanager
def _counting_rows(connection: sa.Connection) -> Iterator[None]:
    """Fail a flush that changes more rows than it named.

    A model's key need not be unique in its table, as with a ``primary_key`` that only
    the mapper has. A hidden row could then share the key of the one that a caller
    deletes, and SQLAlchemy would only warn.
    """
    # A hook may write through 'ctx.collections' inside another write.
    if sa.event.contains(connection, "after_execute", _check_row_count):
        yield
        return

    sa.event.listen(connection, "after_execute", _check_row_count)

    try:
        yield
    finally:
        sa.event.remove(connection, "after_execute", _check_row_count)


def _check_row_count(
    connection: sa.Connection,
    statement: Any,
    rows: Sequence[Any],
    row: Any,
    options: Mapping[str, Any],
    result: sa.CursorResult[Any],
) -> None:
    named = len(rows) or 1

    if (
        isinstance(statement, sa.Update | sa.Delete)
        and compat.is_flush_statement(connection, options)
        and result.rowcount > named
    ):
        raise RuntimeError(
            f"A write to {named} row(s) of '{statement.table}' matched"
            f" {result.rowcount}, so it is rolled back. The model's primary key is not"
            " unique in that table. Add a unique constraint."
        )


S = TypeVar("S", bound=sa.GenerativeSelect)

_WAIT_SECONDS = 10


def lock_database(connection: sa.Connection) -> None:
    """SQLite has no row locks, so take its one write lock before reading anything."""
    if connection.dialect.name == "sqlite":
        if sqlite_needs_begin(connection.connection.driver_connection):
            connection.exec_driver_sql("BEGIN IMMEDIATE")


def locked(view: CallerView, statement: S) -> S:
    """Read rows as they are now, not in a snapshot, and hold them until the commit."""
    mappers = view.entity.mapper.iterate_to_root()
    tables: list[Any] = list(dict.fromkeys(mapper.local_table for mapper in mappers))
    # On PostgreSQL, the weaker lock still lets other rows refer to this one.
    return statement.with_for_update(of=tables, key_share=True)


def find_keys(
    view: CallerView, conditions: Sequence[Condition], limit: int, *, lock: bool
) -> list[tuple[Any, ...]]:
    """Return the keys of the first rows that meet the conditions."""
    key, shape = view.entity.key, Shape(view.entity, view.entity.key)
    matching = shape.statement.where(*conditions)
    # In the order of the key, so that two writers can't deadlock.
    statement = matching.order_by(*(field.expression for field in key)).limit(limit)
    singly = view.dialect.name in MYSQL

    if lock and not singly:
        statement = locked(view, statement)

    found = [tuple(row) for row in shape.fetch(view.session, statement)]

    for values in found if lock and singly else ():
        one = matching.where(*equal_to(key, values, view.dialect))

        if not shape.fetch(view.session, locked(view, one)):
            raise changed_meanwhile()

    return found


def lock_name(connection: sa.Connection, name: str) -> None:
    """On PostgreSQL, lock something that has no row, until the transaction ends."""
    if connection.dialect.name == "postgresql":
        key = sa.literal(_lock_number(connection, name), sa.BigInteger)
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))


def _lock_number(connection: sa.Connection, name: str) -> int:
    return zlib.crc32(f"questpie_mcp:{connection.engine.url.database}:{name}".encode())


@contextmanager
def first_row_lock(view: CallerView) -> Iterator[None]:
    """Let one transaction at a time look for a table's first row, and add it.

    There is no row to lock yet. SQLite needs only :func:`lock_database`.
    """
    table = str(view.entity.mapper.base_mapper.local_table)
    connection = view.connection()
    lock_name(connection, table)

    if view.dialect.name not in MYSQL:
        yield
        return

    # This lock is released before the commit. That is enough: once the row is added,
    # the next transaction waits on the row itself.
    name = f"questpie_mcp_{_lock_number(connection, table)}"

    try:
        if not connection.scalar(sa.select(sa.func.get_lock(name, _WAIT_SECONDS))):
            raise lock_timeout()

        yield
    finally:
        _release(connection, name)


def _release(connection: sa.Connection, name: str) -> None:
    if connection.invalidated:
        return

    # Through the driver, since after the deadline SQLAlchemy's statements are refused,
    # and the lock would go back to the pool with the connection.
    try:
        cursor = connection.connection.cursor()
        cursor.execute(f"DO RELEASE_LOCK('{name}')")
        cursor.close()
    except connection.dialect.loaded_dbapi.Error as error:
        connection.invalidate(error)


def references_to_check(view: CallerView, sent: Collection[str]) -> list[Reference]:
    """:param sent: The attributes that the caller gave values for."""
    return [
        each
        for each in view.entity.references
        if each.targets
        or (view.ctx.access_mode != "system" and not each.set_by.isdisjoint(sent))
    ]


def check_references(
    view: CallerView,
    row: Any,
    references: Iterable[Reference],
    written: Collection[str],
) -> list[Reference]:
    """Check the foreign keys that were written. Return those with a NULL part.

    This runs before the flush. Otherwise the database's error would distinguish a
    missing row from a hidden one.
    """
    incomplete = []

    for reference in references:
        parts = (*reference.attributes, *reference.chosen_by)

        if not any(each in written for each in parts) or _names_another_table(
            view.entity, row, reference
        ):
            continue

        values = [getattr(row, attribute) for attribute in reference.attributes]

        if any(value is None for value in values):
            incomplete.append(reference)
        elif not reference.targets:
            logger.warning(
                "A value for %s of %s was refused (correlation id %s). %s",
                " and ".join(map(repr, reference.attributes)),
                view.entity.declared,
                view.ctx.correlation_id,
                reference.how_to_declare,
            )
            raise _missing_row_error(view, reference, written)
        elif not any(_readable(view, *each, values) for each in reference.targets):
            raise _missing_row_error(view, reference, written)

    return incomplete


def _names_another_table(entity: Entity, row: Any, reference: Reference) -> bool:
    """A key that the row directs to no known table is checked against all of them."""
    values = {name: getattr(row, name) for name in reference.chosen_by}
    return values != reference.chosen_by and any(
        (other.attributes, other.chosen_by) == (reference.attributes, values)
        for other in entity.references
    )


@contextmanager
def checking_defaults(
    view: CallerView,
    row: Any,
    incomplete: Sequence[Reference],
    written: Collection[str],
) -> Iterator[None]:
    """Around a flush: check the composite keys that a column's default completes."""
    partial = [
        reference
        for reference in incomplete
        if len(reference.attributes) > 1
        and any(getattr(row, name) is not None for name in reference.attributes)
    ]
    # Built first, since the session is unusable between a failed flush and rollback.
    error = _missing_row_error(view, partial[0], written) if partial else None

    try:
        yield
    except IntegrityError as e:
        if error is None:
            raise

        raise error from e

    check_references(view, row, partial, written)


def _missing_row_error(
    view: CallerView, reference: Reference, written: Collection[str]
) -> ToolError:
    paths = (
        f"data.{name}"
        for name, field in {**view.readable, **view.writable()}.items()
        if field.attribute in reference.attributes and field.attribute in written
    )
    reason = (
        "Refers to a record that does not exist."
        if reference.targets
        else "The server is not set up to take a value here. Leave it out."
    )
    return invalid(next(paths, "data"), reason)


def _readable(
    view: CallerView, target: Entity, fields: Sequence[Field], values: Sequence[Any]
) -> bool:
    rows = verdict(target, "read", view.ctx)

    # A key into a hidden field would be a way to guess its values.
    if rows is False or not all(passes(f.read_rule, view.ctx) for f in fields):
        return False

    dialect = view.session.get_bind(target.mapper).dialect
    statement = (
        sa.select(target.key[0].expression)
        .select_from(target.model)
        .where(*equal_to(fields, values, dialect), *as_conditions(rows))
        .where(*query_filter(target, view.session))
        .limit(1)
    )
    return execute(view.session, target, statement).first() is not None


def perform(view: CallerView, row: Any, action: str) -> Any:
    # The write has such a block too, but a rollback must stop it here.
    with deferring_commits(view.session):
        return view.entity.declared.perform[action](row, view.ctx)


def perform_save(
    view: CallerView, row: Any, values: Mapping[str, Any], action: str
) -> Any:
    """Create or update a row through ``perform``. Return the row that it stored."""
    session, creating = view.session, not sa.inspect(row).has_identity

    # Only now, or the app's code would find SQL expressions in place of None.
    def before_flush(*args: object) -> None:
        if row in session:
            keep_nulls(view, row, pending, creating)
            pending.clear()

    pending = dict(values)
    sa.event.listen(session, "before_flush", before_flush)

    try:
        returned = perform(view, row, action)
        session.flush()
    finally:
        sa.event.remove(session, "before_flush", before_flush)

    for each in (row, returned) if creating else (row,):
        if isinstance(each, view.entity.model) and sa.inspect(each).persistent:
            return each

    raise ConfigurationError(
        f"'perform' of {view.entity.declared} did not store the row to {action}. Add"
        " it to the call's session, or for 'create', return the row that was added."
    )
