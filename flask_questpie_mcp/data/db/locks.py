"""Savepoints and locks that make a write atomic and safe from concurrent writes."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from ..access.visibility import CallerView
from .app_commits import deferring_commits
from .drivers import MYSQL
from .error_codes import lock_timeout, public_failure
from .transaction import require_writable, sqlite_needs_begin

S = TypeVar("S", bound=sa.GenerativeSelect)

_WAIT_SECONDS = 10


@contextmanager
def atomic(view: CallerView) -> Iterator[None]:
    """Undo the block's changes if it raises.

    A handler may catch the error and go on to commit, and a row that its rule refused
    must not be stored then. Nor may a hook commit the row before its rule is checked.
    """
    require_writable()

    try:
        # Connect first, or the savepoint would begin the transaction as a
        # 'with session.begin()' does, after which hooks can't load their row.
        connection = view.connection()

        if view.dialect.name == "sqlite":
            _lock_sqlite(connection)

        with view.session.begin_nested(), deferring_commits(view.session):
            yield
    except SQLAlchemyError as e:
        if (public := public_failure(_first_cause(e))) is not None:
            raise public from e

        raise


def locked(view: CallerView, statement: S) -> S:
    """Read rows as they are now, not in a snapshot, and hold them until the commit."""
    mappers = view.entity.mapper.iterate_to_root()
    tables: list[Any] = list(dict.fromkeys(mapper.local_table for mapper in mappers))
    # On PostgreSQL, the weaker lock still lets other rows refer to this one.
    return statement.with_for_update(of=tables, key_share=True)


@contextmanager
def first_row_lock(view: CallerView) -> Iterator[None]:
    """Let one transaction at a time look for a table's first row, and add it.

    There is no row to lock yet. SQLite needs nothing more than :func:`atomic`.
    """
    table = view.entity.mapper.base_mapper.local_table
    connection = view.connection()
    number = zlib.crc32(
        f"questpie_mcp:{connection.engine.url.database}:{table}".encode()
    )

    if view.dialect.name == "postgresql":
        key = sa.literal(number, sa.BigInteger)
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))

    if view.dialect.name not in MYSQL:
        yield
        return

    # This lock is released before the commit. That is enough: once the row is added,
    # the next transaction waits on the row itself.
    name = f"questpie_mcp_{number}"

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


def _lock_sqlite(connection: sa.Connection) -> None:
    """SQLite has no row locks, so take its one write lock before reading anything."""
    if sqlite_needs_begin(connection.connection.driver_connection):
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _first_cause(error: BaseException) -> BaseException:
    """MariaDB ends a deadlock by dropping the savepoints, so rolling back fails too."""
    cause = error.__context__

    while cause is not None and not isinstance(cause, SQLAlchemyError):
        cause = cause.__context__

    return cause if cause is not None and public_failure(cause) else error
