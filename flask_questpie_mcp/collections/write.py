"""``create``, ``update`` and ``delete``, through the ORM.

Start at :func:`update_record`. Every write runs in :func:`atomic`, so that it is
stored whole or fails with a reason. The app may catch the error and go on to commit,
and a row that its rule refused must not be stored then. So there is a savepoint, unless
the error ends the call. A collection's ``perform`` function replaces only the ORM's
operation, and none of these checks:

- The row is locked while its rule is checked, so that the result still holds at the
  flush. The rule is checked again afterwards, so that no write moves a row outside it.
- A write locks only rows that its caller can read (:mod:`.write_locks`), and its
  foreign keys name only such rows (:mod:`.write_references`).

Rows are locked, flushed and checked in sets, and a single write is a set of one. Which
writes may share a set is decided in :mod:`.write_set`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError, SQLAlchemyError

from .. import compat
from ..db.app_session import (
    after_commit,
    deferring_commits,
    note_write,
    savepoint,
    use_primary,
    without_savepoint,
)
from ..db.errors import duplicated_columns, first_cause, is_refusal, public_failure
from ..db.transaction import autocommits, require_writable
from ..errors import ConfigurationError, ToolError
from .access import CallerView
from .entities import Reference
from .errors import assign_faults, missing_value_faults
from .records import Record, Shape, id_of, key_record, not_found, read_id
from .statements import cached_plan, can_keep
from .write_locks import (
    Key,
    key_of,
    lock_database,
    lock_row,
    locking,
    refused_values,
    rule_admits,
)
from .write_references import check_references, checking_defaults, references_to_check
from .write_set import Undo, WriteSet
from .write_values import (
    Values,
    assigned_names,
    build,
    columns_of,
    keep_nulls,
    put,
    read_assigned,
    read_data,
)

T = TypeVar("T")


@dataclass
class Write:
    """A row that has its values and has been through its hook, up to its flush."""

    view: CallerView
    row: Any
    action: str
    values: Mapping[str, Any] = field(default_factory=dict)
    assigned: Mapping[str, Any] = field(default_factory=dict)
    #: The foreign keys' attributes that the caller has set.
    written: Collection[str] = ()
    #: The composite foreign keys that a column's default may complete.
    incomplete: Sequence[Reference] = ()
    #: The result. It is empty until the row is stored.
    record: Record = field(default_factory=dict)

    @property
    def is_alone(self) -> bool:
        """Whether it needs a flush of its own."""
        return bool(self.incomplete) or self.action in self.view.entity.declared.perform


def create_record(view: CallerView, data: Any) -> Record:
    view.require("create")

    with atomic(view):
        assigned = read_assigned(view)
        return insert(view, read_data(view, data, assigned), assigned, "create")


def update_record(
    view: CallerView, id: Any, data: Any, expected_version: Any = None
) -> Record:
    view.require("update")
    key = read_id(view.entity, id)
    version = read_version(view, expected_version)
    values = read_data(view, data)

    with atomic(view):
        if (row := lock_row(view, key, "update", version)) is None:
            raise not_found(view.entity)

        return change(view, row, values)


def delete_record(view: CallerView, id: Any, expected_version: Any = None) -> Record:
    view.require("delete")
    key = read_id(view.entity, id)
    version = read_version(view, expected_version)

    with atomic(view):
        if (row := lock_row(view, key, "delete", version)) is None:
            raise not_found(view.entity)

        return remove(view, row)


def write_set(
    view: CallerView,
    count: int,
    write_all: Callable[[], T],
    look_ahead: Callable[[CallerView], None],
    *,
    read_back: bool = False,
) -> T:
    """Return ``write_all()``, whose writes share flushes and checks where they can.

    :param count: How many writes it makes. Each calls ``view.writes.join`` first.
    :param look_ahead: Calls ``lock_ahead`` and ``check_ahead`` for all of the
        writes but the first.
    :param read_back: Whether results have the rows' fields, or only their keys.
    """
    # The first write is stored alone, so two have nothing to share.
    if count <= 2:
        with atomic(view, read_back):
            return write_all()

    try:
        with atomic(view, read_back, is_trial=True), _unless_contended():
            with view.writes.watch(view, _store, look_ahead):
                with deferring_commits(view.session):
                    return write_all()
    except Undo:
        view.session.expire_all()

    # Only to find the write that fails. The hooks run again, so nothing may be stored.
    with atomic(view, read_back):
        write_all()
        raise ToolError(
            "These writes depend on each other. Make them in separate calls.",
            "conflict",
        )


@contextmanager
def _unless_contended() -> Iterator[None]:
    """Don't try a set again after a deadlock, a timeout or a lost connection."""
    try:
        yield
    except Undo as undo:
        error = undo.__cause__

        if isinstance(error, DBAPIError) and not is_refusal(error):
            raise error from error.__cause__

        raise


def read_version(view: CallerView, given: Any) -> Any:
    if given is None:
        return None

    if view.entity.version is None:
        raise TypeError(f"{view.entity.model.__name__} has no 'version_id_col'.")

    return view.entity.version.operand(given, "expected_version")


def insert(
    view: CallerView, values: Values, assigned: Mapping[str, Any], action: str
) -> Record:
    with view.session.no_autoflush:
        row = build(view, values, assigned)
        # A hybrid's setter may have written a foreign key for the caller.
        written = {k for k, v in columns_of(view, row).items() if v is not None}

        if action != "create" or action not in view.entity.declared.perform:
            view.session.add(row)

        write = Write(view, row, action, values, assigned, written - assigned.keys())

        with assign_faults(view.entity, assigned):
            _prepare(write, creating=True)

    return _submit(write)


def change(view: CallerView, row: Any, values: Values) -> Record:
    """Update a locked row."""
    if values.read_again is not None:
        values = values.read_again(row)

    with view.session.no_autoflush:
        before = columns_of(view, row)
        put(view, row, values)
        written = {k for k, v in columns_of(view, row).items() if v != before[k]}
        # Check hidden foreign keys even if unchanged, or a caller could guess them.
        written |= values.keys() - {field.attribute for field in view.readable.values()}
        _prepare(write := Write(view, row, "update", values, {}, written))

    return _submit(write)


def remove(view: CallerView, row: Any) -> Record:
    """Delete a locked row."""
    _before_write(view, row, "delete")

    if "delete" not in view.entity.declared.perform:
        with _still_referred_to():
            view.session.delete(row)

    return _submit(Write(view, row, "delete"))


def _prepare(write: Write, creating: bool = False) -> None:
    """Check a row's foreign keys and run its hook."""
    view, row, written = write.view, write.row, write.written
    unchecked = references_to_check(view, write.values) if written else []
    unchecked = check_references(view, row, unchecked, written)
    _before_write(view, row, write.action)
    write.incomplete = [
        reference
        for reference in check_references(view, row, unchecked, written)
        if len(reference.attributes) > 1
        and any(getattr(row, name) is not None for name in reference.attributes)
    ]

    if write.action not in view.entity.declared.perform:
        keep_nulls(view, row, write.values, creating)


def _submit(write: Write) -> Record:
    if not write.view.writes.defer(write):
        _store([write], write.view.session.flush)

    return write.record


def _store(writes: Sequence[Write], flush: Callable[[], None]) -> None:
    """Flush the writes, check their rule, and fill in their results.

    Only the error of a set of one is reported, so it is explained by the last write.
    """
    last = writes[-1]
    view, action, entity = last.view, last.action, last.view.entity
    is_performed = action in entity.declared.perform

    if action == "delete":
        keys = [key_of(view, write.row) for write in writes]

        with _still_referred_to():
            if is_performed:
                perform(view, last.row, action)

            view.writes.flush(flush)

        records = [{"deleted": True, "id": _id_of(view, key)} for key in keys]
    else:
        with assign_faults(entity, last.assigned):
            with missing_value_faults(entity, last.row, last.values):
                with checking_defaults(last):
                    if is_performed:
                        last.row = perform_save(view, last.row, last.values, action)

                    view.writes.flush(flush)

        keys = [key_of(view, write.row) for write in writes]

        if not rule_admits(view, keys, action):
            raise refused_values(action)

        records = _read_back(view, keys)

    for write, record in zip(writes, records, strict=True):
        write.record.update(record)

        if (hook := entity.declared.after_commit) is not None:
            after_commit(view.session, partial(hook, write.row, action, view.ctx))

    if call := view.ctx._call:
        entries = [(entity.name, _id_of(view, key)) for key in keys]
        note_write(view.session, call.writes, *entries)


@contextmanager
def _still_referred_to() -> Iterator[None]:
    try:
        yield
    except IntegrityError as error:
        # This may be a NOT NULL error: the ORM first clears the children's keys.
        raise ToolError(
            "Other records still refer to this one. Delete or move them first.",
            "conflict",
        ) from error


def _read_back(view: CallerView, keys: Sequence[Key]) -> list[Record]:
    """Return each row's key, and its fields that the caller can read, if any."""
    entity = view.entity
    records = [key_record(entity, key) for key in keys]

    if not view.writes.read_back or view.reach(entity, "get", view.ctx) is None:
        return records

    if view.decision("read") is False:
        return records

    fields = tuple(view.readable.values())
    make = partial(Shape, entity, fields, [field.expression for field in entity.key])
    purpose = ("read back", fields) if can_keep(fields) else None
    shape = cached_plan(view, purpose, len(fields), make) if purpose else make()
    statements = locking(
        view, purpose, lambda _: shape.statement, keys, view.read_criteria()
    )
    rows = [row for each in statements for row in shape.fetch(view.session, *each)]
    # The database may return a key in another form than it was given in.
    found = {
        tuple(keys[0] if len(keys) == 1 else (row[i] for i in shape.extra)): record
        for row, record in zip(rows[::-1], shape.records(rows[::-1]), strict=True)
    }

    if len(found.keys() - map(tuple, keys)):
        return [record for key in keys for record in _read_back(view, [key])]

    return [
        record | found.get(tuple(key), {})
        for key, record in zip(keys, records, strict=True)
    ]


def _id_of(view: CallerView, key: Key) -> Any:
    return id_of(view.entity, key_record(view.entity, key))


def _before_write(view: CallerView, row: Any, operation: str) -> None:
    if (hook := view.entity.declared.before_write) is not None:
        hook(row, operation, view.ctx)


@contextmanager
def atomic(
    view: CallerView, read_back: bool = True, is_trial: bool = False
) -> Iterator[None]:
    """Begin a set of writes, unless the view is in one. Undo it if the block raises.

    No hook can commit a row in it before the row's rule is checked.

    :param is_trial: Whether we go on ourselves if the block raises.
    """
    if view.writes.is_open:
        yield
        return

    require_writable()
    use_primary(view.session)
    view.writes = WriteSet(read_back, is_open=True)

    try:
        # Connect first, or the savepoint would begin the transaction as a
        # 'with session.begin()' does, after which hooks can't load their row.
        lock_database(connection := view.connection())
        # A workload's handoff is around the tool, and may catch its error too.
        ends_call = view.exposure.is_tool and view.ctx.transport != "workload"
        undoing = without_savepoint if ends_call and not is_trial else savepoint

        if autocommits(connection):
            # Outside a transaction, MySQL takes a savepoint but can't go back to it.
            connection.begin_nested().commit()
            undoing = savepoint

        with undoing(view.session), _counting_rows(view, connection):
            yield
    except SQLAlchemyError as e:
        cause = first_cause(e)

        if public := _duplicate_error(view, cause) or public_failure(cause):
            raise public from e

        raise
    finally:
        view.writes.is_open = False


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
def _counting_rows(view: CallerView, connection: sa.Connection) -> Iterator[None]:
    """Handle a flush that changes more rows than it named.

    A model's key need not be unique in its table, as with a ``primary_key`` that only
    the mapper has. A hidden row could then share the key of the one that a caller
    deletes, and SQLAlchemy would only warn. So that fails. A link that is stored twice
    is rightly removed twice, but SQLAlchemy would report a concurrent change.
    """

    def check(
        connection: sa.Connection,
        statement: Any,
        rows: Sequence[Any],
        row: Any,
        options: Mapping[str, Any],
        result: sa.CursorResult[Any],
    ) -> None:
        named = len(rows) or 1

        if not isinstance(statement, sa.Update | sa.Delete) or result.rowcount <= named:
            return

        if compat.is_flush_statement(connection, options):
            raise RuntimeError(
                f"A write to {named} row(s) of '{statement.table}' matched"
                f" {result.rowcount}, so it is rolled back. The model's primary key is"
                " not unique in that table. Add a unique constraint."
            )

        if (rows or row) and compat.is_flushing(view.session):
            if any(
                each.secondary is statement.table
                for mapper in view.entity.mapper.registry.mappers
                for each in mapper.relationships
            ):
                compat.set_row_count(result, named)

    with compat.listening(connection, "after_execute", check):
        yield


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
