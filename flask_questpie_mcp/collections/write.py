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

Rows are locked, flushed and checked in sets, and a single write is a set of one. Which
writes may share a set is decided in :mod:`.write_set`.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError, SQLAlchemyError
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
    is_refusal,
    lock_timeout,
    public_failure,
)
from ..db.transaction import require_writable, sqlite_needs_begin
from ..errors import ConfigurationError, ToolError, logger
from .access import CallerView, Decision, as_conditions, decide
from .dialects import Condition, may_be_large, takes_parameter, total_size
from .entities import Entity, Reference
from .errors import assign_faults, fetch_rows, invalid, missing_value_faults
from .fields import Field
from .filter_sql import Comparison, Constant, Criterion, Node, Or, all_of, query_filter
from .records import Record, Shape, id_of, key_record, not_found, read_id
from .rule_results import defines_names
from .statements import (
    Parameters,
    cached_plan,
    can_keep,
    execute,
    filtered,
    is_own_sql,
    select_columns,
)
from .write_set import Undo, WriteSet, same_decision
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

T = TypeVar("T")
#: The values of a key's or a foreign key's columns.
Key = Sequence[Any]

#: How much of their large values the rows that are loaded ahead may hold together.
_AHEAD_BYTES = 16 << 20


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
    :param look_ahead: Calls :func:`lock_ahead` and :func:`check_ahead` for all of the
        writes but the first.
    :param read_back: Whether results have the rows' fields, or only their keys.
    """
    # The first write is stored alone, so two have nothing to share.
    if count > 2:
        try:
            with atomic(view, read_back), _unless_contended():
                with view.writes.watch(view, _store, look_ahead):
                    with deferring_commits(view.session):
                        return write_all()
        except Undo:
            view.session.expire_all()

    with atomic(view, read_back):
        return write_all()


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


def lock_row(view: CallerView, key: Key, action: str, version: Any) -> Any:
    """Lock and return the row, or ``None`` if it is missing or hidden.

    :param key: Empty for a global.
    """
    entity = view.entity

    if (found := load_row(view, key, action)) is None:
        return None

    row, allowed = found

    if not allowed:
        raise ToolError(f"You may not {action} this record.", "access_denied")

    if entity.version is not None and version is not None:
        held = getattr(row, entity.version.attribute)

        if as_operands(view, [entity.version], [held]) != [version]:
            raise stale()

    return row


def load_row(view: CallerView, key: Key, action: str | None) -> Any:
    """Lock a readable row. Return it, and whether the action's rule admits it.

    :param action: ``None`` for a row that is locked and checked already.
    """
    # Taken out, so that a second write to the row finds what the first one stored.
    if view.writes.may_wait and (found := view.writes.locked.pop(tuple(key), None)):
        return found

    return next(iter(_load(view, [key], action)), None)


def lock_ahead(view: CallerView, keys: Sequence[Key], action: str | None) -> None:
    """Do :func:`load_row` for many rows at once. Large ones are left for their turn."""
    columns = [each.class_attribute for each in view.entity.mapper.column_attrs]
    large = [each for each in columns if may_be_large(each, view.dialect)]
    small = [total_size(large) <= _AHEAD_BYTES // max(len(keys), 1)] if large else []

    for found in _load(view, keys, action, *small):
        view.writes.locked.setdefault(tuple(_key_of(view, found[0])), found)


def _load(
    view: CallerView, keys: Sequence[Key], action: str | None, *conditions: Condition
) -> Sequence[Any]:
    entity, found = view.entity, list[Any]()
    rule: Decision = True
    where: list[Criterion] = [*conditions]
    check_separately = False

    if action is not None:
        check_separately = _defines_names(view, action)
        rule = check_separately or view.decision(action)
        where += view.read_criteria()

        # Even a key would lock a hidden row there, or the gap of a missing one.
        if view.dialect.name in MYSQL:
            seen = _find(view, entity, entity.key, keys, view.read_criteria())
            # A global has no key, and its row may be newer than the snapshot.
            keys = [*seen] or [() for key in keys if not key]

    def select(admitted: Any) -> sa.Select[Any]:
        statement: sa.Select[Any] = (
            sa.select(entity.model, admitted)
            .order_by(*(field.expression for field in entity.key))
            .options(lazyload("*"))
            .execution_options(populate_existing=True)
        )
        return statement.limit(1) if len(keys) == 1 else statement

    def columns() -> dict[str, Any]:
        return {each.key: each.class_attribute for each in entity.mapper.column_attrs}

    def run(statement: sa.Select[Any]) -> Sequence[Any]:
        return execute(view.session, entity, statement, parameters).all()

    purpose = "load", len(keys) == 1

    for statement, parameters in _locking(view, purpose, select, keys, where, rule):  # noqa: B007
        found += fetch_rows(run, entity, statement, columns)

    if action is not None and check_separately:
        return [(r, rule_admits(view, [_key_of(view, r)], action)) for r, _ in found]

    return found


def _defines_names(view: CallerView, action: str) -> bool:
    if isinstance(rule := view.decision(action), bool) or is_own_sql(view, rule):
        return False

    return not isinstance(rows := view.rows(action), bool) and defines_names(rows)


def stale() -> ToolError:
    return ToolError(
        "The record has changed since that version. Get it again, then retry.",
        "conflict",
    )


def refused_values(action: str) -> ToolError:
    text = f"You may not {action} a record with these values."
    return ToolError(text, "access_denied")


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
        keys = [_key_of(view, write.row) for write in writes]

        with _still_referred_to():
            if is_performed:
                perform(view, last.row, action)

            view.writes.flush(flush)

        records = [{"deleted": True, "id": _id_of(view, key)} for key in keys]
    else:
        with assign_faults(entity, last.assigned):
            with missing_value_faults(entity, last.row, last.values):
                with _checking_defaults(last):
                    if is_performed:
                        last.row = perform_save(view, last.row, last.values, action)

                    view.writes.flush(flush)

        keys = [_key_of(view, write.row) for write in writes]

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
    statements = _locking(
        view, purpose, lambda _: shape.statement, keys, view.read_criteria()
    )
    rows = [row for each in statements for row in shape.fetch(view.session, *each)]
    # The database may return a key in another form than it was given in.
    found = {
        tuple(keys[0] if len(keys) == 1 else (row[i] for i in shape.extra)): record
        for row, record in zip(rows[::-1], shape.records(rows[::-1]), strict=True)
    }

    if len(found.keys() - map(tuple, keys)):
        raise Undo

    return [
        record | found.get(tuple(key), {})
        for key, record in zip(keys, records, strict=True)
    ]


def _key_of(view: CallerView, row: Any) -> list[Any]:
    return as_operands(view, view.entity.key, sa.inspect(row).identity)


def _id_of(view: CallerView, key: Key) -> Any:
    return id_of(view.entity, key_record(view.entity, key))


def rule_admits(view: CallerView, keys: Sequence[Key], action: str) -> bool:
    """Whether the rule admits a row for each of these keys, and all that share one."""
    if (rule := view.decision(action)) is True:
        return True

    entity = view.entity

    def select(admitted: Any) -> sa.Select[Any]:
        key = (field.expression for field in entity.key)
        return sa.select(admitted, *key).select_from(entity.model)

    rows = {
        tuple(row)
        for each in _locking(view, "admits", select, keys, (), rule)
        for row in select_columns(view.session, entity, *each)
    }
    return len(rows) >= len({*map(tuple, keys)}) and all(row[0] for row in rows)


def _locking(
    view: CallerView,
    purpose: Any,
    select: Callable[[Any], sa.Select[Any]],
    keys: Sequence[Key],
    where: Sequence[Criterion],
    rule: Decision = True,
) -> Iterator[tuple[sa.Select[Any], Parameters]]:
    """Yield the statements that lock the rows with these keys, to be run in turn.

    :param purpose: Identifies ``select``, or is ``None`` if its SQL can't be kept.
    :param select: Takes a column that says whether ``rule`` admits the row.
    """
    entity = view.entity
    # InnoDB locks all that it scans, so it must have no choice but to go by the keys.
    force_index = view.dialect.name in MYSQL and len(keys) > 1
    admits = Constant(rule) if isinstance(rule, bool) else rule

    def as_column(*conditions: Condition) -> sa.ColumnElement[int]:
        return sa.case((sa.and_(sa.true(), *conditions), 1), else_=0)

    def build(key: Condition, admitted: Condition, *rest: Condition) -> sa.Select[Any]:
        statement = locked(view, select(as_column(admitted))).where(key)

        if not force_index:
            return statement.where(*rest)

        statement = statement.with_hint(entity.model, "FORCE INDEX (PRIMARY)")
        return statement.where(as_column(*rest) == 1)

    with view.writes.selecting(entity):
        if singly := force_index and not _has_primary_index(view):
            force_index = False

        for among in _among(view.dialect, entity.key, keys, singly):
            name = purpose and (purpose, force_index)
            yield filtered(view, name, [among, admits, *where], build)


def _has_primary_index(view: CallerView) -> bool:
    """Whether the model's key is that of its table in the database too."""
    mapper, writes = view.entity.mapper, view.writes
    table = mapper.selectable

    if writes.has_primary_index is None and isinstance(table, sa.Table):
        connection = view.connection()
        schema = connection.schema_for_object(table)
        found = sa.inspect(connection).get_pk_constraint(table.name, schema)
        names = {column.name for column in mapper.primary_key}
        writes.has_primary_index = {*found["constrained_columns"]} == names

    return bool(writes.has_primary_index)


def _among(
    dialect: sa.Dialect,
    fields: Sequence[Field],
    keys: Sequence[Key],
    singly: bool = False,
) -> Iterator[Node]:
    """Yield filters that together match these keys, within a statement's limits."""
    is_list = len(keys) > 1 and len(fields) == 1 and not singly
    is_list = is_list and takes_parameter("eq", keys[0][0], dialect)
    tests: list[Node] = []

    # MariaDB makes a join of 1,000 values, and SQLite nests at most that many tests.
    if is_list:
        lists = _chunks([key[0] for key in keys], 900)
        tests += (Comparison(fields[0], "in", values) for values in lists)
    else:
        pairs = (zip(fields, key, strict=False) for key in keys)
        tests += (all_of([Comparison(f, "eq", v) for f, v in each]) for each in pairs)

    for each in _chunks(tests, 1 if singly else 6 if is_list else 900):
        yield each[0] if len(each) == 1 else Or(tuple(each))


def _chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _find(
    view: CallerView,
    entity: Entity,
    fields: Sequence[Field],
    keys: Sequence[Key],
    where: Sequence[Criterion],
) -> list[tuple[Any, ...]]:
    """Return those of these values that some row has, without a lock."""
    dialect = view.session.get_bind(entity.mapper).dialect
    purpose = ("find", entity, tuple(fields), len(keys) == 1)
    found: list[tuple[Any, ...]] = []

    def build(*conditions: Condition) -> sa.Select[Any]:
        columns = [field.expression for field in fields]
        statement = sa.select(*columns).select_from(entity.model).where(*conditions)
        statement = statement.order_by(*columns)
        return statement.limit(1) if len(keys) == 1 else statement.distinct()

    with view.writes.selecting(entity):
        for among in _among(dialect, fields, keys):
            query = filtered(view, purpose, [among, *where], build, dialect=dialect)
            found += map(tuple, select_columns(view.session, entity, *query))

    return found


def _before_write(view: CallerView, row: Any, operation: str) -> None:
    if (hook := view.entity.declared.before_write) is not None:
        hook(row, operation, view.ctx)


@contextmanager
def atomic(view: CallerView, read_back: bool = True) -> Iterator[None]:
    """Begin a set of writes, unless the view is in one. Undo it if the block raises.

    No hook can commit a row in it before the row's rule is checked.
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

        with savepoint(view.session), _counting_rows(view, connection):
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
    by_keys = view.dialect.name in MYSQL

    if lock and not by_keys:
        statement = locked(view, statement)

    found = [tuple(row) for row in shape.fetch(view.session, statement)]

    if lock and by_keys:
        again = _locking(view, None, lambda _: shape.statement, found, conditions)
        rows = [row for each in again for row in shape.fetch(view.session, *each)]

        if len({*rows}) < len({*found}):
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

        if not any(each in written for each in parts):
            continue

        if reference.chosen_by and _names_another_table(view.entity, row, reference):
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
        elif not any(_readable(view, *each, [values]) for each in reference.targets):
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
def _checking_defaults(write: Write) -> Iterator[None]:
    """Around a flush: check the composite keys that a column's default completes."""
    view, row, incomplete = write.view, write.row, write.incomplete
    # Built first, since the session is unusable between a failed flush and rollback.
    errors = [_missing_row_error(view, each, write.written) for each in incomplete]

    try:
        yield
    except IntegrityError as e:
        if not errors:
            raise

        raise errors[0] from e

    check_references(view, row, incomplete, write.written)


def check_ahead(view: CallerView, reference: Reference, keys: Sequence[Key]) -> None:
    """Learn at once which of these values of a foreign key name readable rows."""
    for target, fields in reference.targets:
        _readable(view, target, fields, keys)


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
    view: CallerView, target: Entity, fields: Sequence[Field], keys: Sequence[Key]
) -> bool:
    """Whether the caller can read a row that has one of these values."""
    writes, rows = view.writes, decide(target, "read", view.ctx, view.parsed)

    # A key into a hidden field would be a way to guess its values.
    if rows is False or not all(passes(f.read_rule, view.ctx) for f in fields):
        return False

    earlier, known = writes.readable.get((target, fields), (False, set()))

    if not same_decision(rows, earlier):
        known = set()
    elif len(keys) == 1 and tuple(keys[0]) in known:
        return True

    where = [*as_conditions(rows), *query_filter(target.mapper, view.session)]
    found = _find(view, target, fields, keys, where)

    # An update may hide a row of its own table from the next write.
    if writes.may_wait and (target is not view.entity or writes.action == "create"):
        known.update(found)
        writes.readable[target, fields] = rows, known

    return bool(found)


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
