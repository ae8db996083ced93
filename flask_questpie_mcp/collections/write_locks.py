"""Lock the rows of a write by their keys, and ask its rule about them as they are now.

Start at :func:`lock_row`. A write locks only rows that its caller can read. InnoDB
locks every row that a locking read scans, and the gaps between them, whether they match
or not. So there the rows are first found without a lock, and then locked by their keys
and checked again. SQLite has no row locks, so its one write lock is taken before
anything is read.

What has no row yet, such as a link or a global's first row, is locked by a name.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import lazyload

from ..db.drivers import MYSQL
from ..db.errors import changed_meanwhile, lock_timeout
from ..db.transaction import sqlite_needs_begin
from ..errors import ToolError
from .access import CallerView, Decision
from .dialects import Condition, may_be_large, takes_parameter, total_size
from .entities import Entity
from .errors import fetch_rows
from .fields import Field
from .filter_sql import Comparison, Constant, Criterion, Node, Or, all_of
from .records import Shape
from .rule_results import defines_names
from .statements import Parameters, execute, filtered, is_own_sql, select_columns
from .write_values import as_operands

T = TypeVar("T")
S = TypeVar("S", bound=sa.GenerativeSelect)
#: The values of a key's or a foreign key's columns.
Key = Sequence[Any]

#: How much of their large values the rows that are loaded ahead may hold together.
_AHEAD_BYTES = 16 << 20
_WAIT_SECONDS = 10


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
        view.writes.locked.setdefault(tuple(key_of(view, found[0])), found)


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
            seen = find_values(view, entity, entity.key, keys, view.read_criteria())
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

    for statement, parameters in locking(view, purpose, select, keys, where, rule):  # noqa: B007
        found += fetch_rows(run, entity, statement, columns)

    if action is not None and check_separately:
        return [(r, rule_admits(view, [key_of(view, r)], action)) for r, _ in found]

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


def key_of(view: CallerView, row: Any) -> list[Any]:
    return as_operands(view, view.entity.key, sa.inspect(row).identity)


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
        for each in locking(view, "admits", select, keys, (), rule)
        for row in select_columns(view.session, entity, *each)
    }
    return len(rows) >= len({*map(tuple, keys)}) and all(row[0] for row in rows)


def locking(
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


def find_values(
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
        again = locking(view, None, lambda _: shape.statement, found, conditions)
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
