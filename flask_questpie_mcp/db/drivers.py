"""Keep a forked process off its parent's connections, and know when a driver blocks.

Two processes that share a socket read each other's results. An app gets there just by
querying at import, under ``gunicorn --preload``, Celery or RQ. So
:func:`watch_connections` notes every connection of every SQLAlchemy pool when it opens,
and a child swaps each one that it has inherited for one that opens on first use.
Engines, sessions and the objects that they have loaded stay as they are, and a process
that never forks pays only when it connects.

What must stay true: the child neither reads, writes nor closes an inherited connection,
since even closing tells the server to end the parent's session. That rules out a
``checkout`` listener, which runs after ``pool_pre_ping`` and ``pool_recycle``, and
``Engine.dispose``, which misses a connection that a session still holds.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, event
from sqlalchemy.pool import ConnectionPoolEntry, Pool

from ..compat import existing_pool_entries, pool_dialect, reopen_on_use
from ..concurrency import native_lock

#: The dialect names of MySQL and MariaDB.
MYSQL = ("mysql", "mariadb")
#: The Python function that SQLite calls for ``search``.
SQLITE_SEARCH = "questpie_mcp_search"

#: SQLite takes up to 50 bytes for each character of a statement that it has prepared.
_LONG_SQL = 2_000
_MAX_PREPARED_SQL = 200_000

BLOCKING_DRIVER = "On gevent, each psycopg2 query blocks the whole worker."
BLOCKING_DRIVER_FIX = (
    "Call 'psycogreen.gevent.patch_psycopg()' before the app connects, or use psycopg 3"
    " ('postgresql+psycopg://')."
)


def blocks_gevent(engines: Iterable[Engine]) -> bool:
    """Whether an engine uses psycopg2 without psycogreen's wait callback."""
    return any(
        engine.driver == "psycopg2"
        and engine.dialect.loaded_dbapi.extensions.get_wait_callback() is None
        for engine in engines
    )


@contextmanager
def without_lock_wait(connection: Connection) -> Iterator[None]:
    """On SQLite, make a statement fail at once if the database is locked."""
    if connection.dialect.name != "sqlite":
        yield
        return

    driver: Any = connection.connection.driver_connection
    (timeout,) = driver.execute("PRAGMA busy_timeout").fetchone()
    driver.execute("PRAGMA busy_timeout = 0").close()

    try:
        yield
    finally:
        driver.execute(f"PRAGMA busy_timeout = {timeout:d}").close()


def limit_prepared(connection: Connection, sql: str) -> None:
    """Have the pool reopen a SQLite connection that has run many long statements.

    The driver keeps 128 of them prepared, whatever their size, until it is closed.
    """
    if len(sql) > _LONG_SQL:
        pooled = connection.connection
        seen = pooled.info.setdefault("questpie_mcp.prepared", set())
        seen.add(sql)

        if sum(map(len, seen)) > _MAX_PREPARED_SQL:
            seen.clear()

            if _has_file(pooled):
                pooled.invalidate(soft=True)


#: The process that opened each connection.
_owners: WeakKeyDictionary[ConnectionPoolEntry, int] = WeakKeyDictionary()
#: The last process to have replaced what it inherited.
_checked_pid = os.getpid()
_lock = native_lock()


@cache
def watch_connections() -> None:
    """Note every connection from now on, and those that are open already."""
    event.listen(Pool, "connect", _note)

    for entry in existing_pool_entries():
        if entry.dbapi_connection is not None:
            _note(entry.dbapi_connection, entry)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_replace_inherited)


def check_process() -> None:
    """Catch up with a fork that ran no Python hooks, as uWSGI's doesn't by default."""
    if _checked_pid != os.getpid():
        with _lock:
            _replace_inherited()


def _note(connection: Any, entry: ConnectionPoolEntry) -> None:
    # A pool that is used without an engine has a dialect with no name.
    kind = getattr(pool_dialect(entry), "name", type(connection).__module__)

    if kind not in ("sqlite", "sqlite3") or _has_file(connection):
        _owners[entry] = os.getpid()


def _has_file(connection: Any) -> bool:
    """An in-memory database is its connection, and each process has its own copy."""
    try:
        with closing(connection.cursor()) as cursor:
            cursor.execute("PRAGMA database_list")
            return bool(cursor.fetchall()[0][2])
    except Exception:  # It is bound to another thread, as those in memory are.
        return False


def _replace_inherited() -> None:
    global _checked_pid
    pid, inherited = os.getpid(), []

    for entry, owner in list(_owners.items()):
        if owner != pid and entry.dbapi_connection is not None:
            inherited.append(entry.dbapi_connection)
            reopen_on_use(entry)

    _checked_pid = pid

    if inherited:
        import ctypes

        # Never freed, even at exit, because some drivers close a connection then.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
