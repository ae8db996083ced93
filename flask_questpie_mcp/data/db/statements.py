"""Stops the statement that a call is running when the call should stop.

A stop must never reach a later request on the same connection. So a connection is
watched only from a call's first statement to the end of that database transaction, and
ending the watch waits for a stop that is already on its way.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from gevent.lock import Semaphore
from sqlalchemy import Connection, Engine
from sqlalchemy.pool import StaticPool

from ...cancellation import Signal, watch
from ...concurrency import Event, is_patched
from ...errors import logger
from ...workers import spawn

_KEY = "questpie_mcp.watch"

#: How many steps SQLite takes between two looks at the clock: about a millisecond.
_SQLITE_STEPS = 50_000

#: A server ignores a stop that overtakes its statement, so it is sent again after these
#: pauses, for as long as the statement runs.
_PAUSES = (0.1, 0.4, 1.5, 5.0, 0.0)
_CANCEL_SECONDS = 5.0


class Watch:
    """One call's hold on one connection."""

    #: Whether the database may be working on a statement.
    running = False
    #: Whether a result is being read through a cursor on the server.
    streams = False

    def __init__(self, connection: Connection, signal: Signal) -> None:
        self._info = connection.info
        self._undo: Callable[[], object] | None = None
        self._info[_KEY] = self
        engine, driver = connection.engine, connection.connection.driver_connection

        if engine.dialect.name == "sqlite":
            self._undo = _poll(engine, driver, signal)
        elif (stop := _stopper(engine, driver)) is not None:
            self._undo = _Stopping(self, stop, signal).end

    @property
    def ended(self) -> bool:
        return self._info.get(_KEY) is not self

    def end(self) -> None:
        self.running = False
        undo, self._undo = self._undo, None

        if not self.ended:
            self._info.pop(_KEY, None)

        if undo is not None:
            undo()


def watch_of(connection: Connection) -> Watch | None:
    if connection.closed or connection.invalidated:
        return None

    found: Watch | None = connection.info.get(_KEY)
    return found


def end_watch(connection: Connection) -> None:
    if (found := watch_of(connection)) is not None:
        found.end()


def end_watch_at_checkin(driver: object, record: Any) -> None:
    if record is not None and (found := record.info.get(_KEY)) is not None:
        found.end()


def begin_before_savepoint(connection: Connection) -> None:
    """Keep SQLite from treating the release of a first savepoint as a commit.

    Its driver begins a transaction before a write, but not before a savepoint.
    """
    if connection.dialect.name != "sqlite":
        return

    driver: Any = connection.connection.driver_connection

    if sqlite_awaits_begin(driver):
        driver.execute(f"BEGIN {driver.isolation_level}")


def sqlite_awaits_begin(driver: Any) -> bool:
    """Whether no transaction is open, and the driver would end one that was begun."""
    autocommits = (
        driver.isolation_level is None or getattr(driver, "autocommit", None) is True
    )
    return not driver.in_transaction and not autocommits


def _poll(engine: Engine, driver: Any, signal: Signal) -> Callable[[], None] | None:
    """Have SQLite ask whether to go on. ``interrupt()`` could outlive the statement."""
    # Threads share a static pool's one connection, where a callback can deadlock them.
    if isinstance(engine.pool, StaticPool) or engine.dialect.is_async:
        return None

    def undo() -> None:
        try:
            driver.set_progress_handler(None, 0)
        except engine.dialect.loaded_dbapi.ProgrammingError:
            pass  # The connection was closed, and the handler went with it.

    driver.set_progress_handler(lambda: signal.cancelled, _SQLITE_STEPS)
    return undo


def _stopper(engine: Engine, driver: Any) -> Callable[[], object] | None:
    """What stops this connection's statement from another thread, if anything does."""
    if engine.dialect.is_async:
        return None

    if engine.dialect.name == "postgresql":
        if hasattr(driver, "cancel_safe"):
            return partial(driver.cancel_safe, timeout=_CANCEL_SECONDS)

        return getattr(driver, "cancel", None)

    if engine.dialect.name in ("mysql", "mariadb") and hasattr(driver, "thread_id"):
        thread = driver.thread_id
        return partial(_kill_query, engine, thread() if callable(thread) else thread)

    return None


def _kill_query(engine: Engine, thread: int) -> None:
    # From a pool of its own, since slow statements may hold all of the app's.
    pool = engine.pool.recreate()

    try:
        connection = pool.connect()

        try:
            connection.cursor().execute(f"KILL QUERY {thread:d}")
        finally:
            connection.close()
    finally:
        pool.dispose()


class _Stopping:
    """Asks a database server to stop a statement, once the signal fires."""

    def __init__(self, held: Watch, stop: Callable[[], object], signal: Signal) -> None:
        self._held = held
        self._stop = stop
        # It is held across I/O, so a greenlet must be able to yield while it waits.
        self._lock = Semaphore() if is_patched() else threading.Lock()
        self._ended = Event()
        self._forget = watch(signal, self._start)

    def end(self) -> None:
        self._forget()

        with self._lock:
            self._ended.set()

    def _start(self) -> None:
        try:
            spawn(self._run)
        except RuntimeError:
            logger.exception("There is no thread with which to stop a statement.")

    def _run(self) -> None:
        for pause in _PAUSES:
            with self._lock:
                if not self._held.running:
                    return

                try:
                    self._stop()
                except Exception:
                    logger.exception("A statement could not be stopped.")
                    return

            self._ended.wait(pause)
