"""Detects a database driver that would block a gevent worker."""

from __future__ import annotations

from collections.abc import Iterable

from sqlalchemy import Engine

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
