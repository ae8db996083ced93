"""The locks that keep a write safe from concurrent writes.

A write locks only rows that its caller can read. InnoDB locks every row that a locking
read scans, and the gaps between them, whether they match or not. So there the rows are
first found without a lock, and then locked by their keys and checked again.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa

from ..access.visibility import CallerView
from ..reading.record_shapes import Shape
from ..row_keys import equal_to
from .comparisons import Condition
from .drivers import MYSQL
from .error_codes import changed_meanwhile, lock_timeout
from .transaction import sqlite_needs_begin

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
