"""Facts about database drivers: their dialect names, and when they block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Engine

#: The dialect names of MySQL and MariaDB.
MYSQL = ("mysql", "mariadb")
#: The Python function that SQLite calls for ``search``.
SQLITE_SEARCH = "questpie_mcp_search"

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
