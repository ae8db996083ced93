"""Stop a running SQL statement when its call times out or is cancelled.

Start at :class:`Watch`. SQLite polls the call's signal from a progress handler.
PostgreSQL gets a cancel request. MySQL gets ``KILL QUERY`` on a connection from a
separate pool, since slow statements may hold all of the app's. A server ignores a
request that overtakes its statement, so it is repeated while the statement runs.

An interrupt must never reach a later request on the same connection. So a connection
is watched only from a call's first statement to the end of that database transaction,
and ending the watch waits for an interrupt that is already on its way.

Nothing interrupts PostgreSQL's JIT compiler, nor on SQLite one match of a pattern or a
wait for a lock, which lasts the driver's ``timeout``. The one connection of a
``StaticPool`` is shared, so it is not watched.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.pool import StaticPool

from ..concurrency import Event, Signal, is_patched, spawn, watch
from ..errors import logger
from .drivers import MYSQL, SQLITE_SEARCH, limit_prepared

_KEY = "questpie_mcp.watch"

#: Steps of SQLite's virtual machine between two checks of the signal: usually about a
#: millisecond. Each check takes the GIL, so they can't be frequent for every statement.
_SQLITE_STEPS = 50_000
#: Matching a pattern is one step, whose worst case is the pattern's length times the
#: text's. A statement that has one gets this many steps, divided by that length.
_SQLITE_PATTERN_STEPS = 10_000
_MIN_SQLITE_STEPS = 10

#: A server ignores a cancel request that overtakes its statement, so the request is
#: repeated after these pauses, for as long as the statement runs.
_PAUSES = (0.1, 0.4, 1.5, 5.0, 0.0)
_CANCEL_SECONDS = 5.0


class Watch:
    """Interrupts the statements of one connection when a signal fires."""

    #: Whether the database may be working on a statement.
    running = False
    #: Whether a result is being read through a server-side cursor.
    streams = False
    _progress: _ProgressHandler | None = None

    def __init__(self, connection: Connection, signal: Signal) -> None:
        self._connection, self._info = connection, connection.info
        self._undo: Callable[[], object] | None = None
        self._info[_KEY] = self
        engine, driver = connection.engine, connection.connection.driver_connection

        if engine.dialect.is_async:
            return

        if engine.dialect.name != "sqlite":
            if (cancel := _cancel_function(engine, driver)) is not None:
                self._undo = _Canceller(self, cancel, signal).end
        # Threads share a static pool's connection, where a callback can deadlock them.
        elif not isinstance(engine.pool, StaticPool):
            self._progress = _ProgressHandler(engine, driver, signal)
            self._undo = self._progress.remove

    @property
    def ended(self) -> bool:
        return self._info.get(_KEY) is not self

    def start_statement(self, sql: str, parameters: Any) -> None:
        self.running = True

        if self._progress is not None:
            limit_prepared(self._connection, sql)
            self._progress.install(_sqlite_steps(sql, parameters))

    def end(self) -> None:
        self.running = False
        undo, self._undo = self._undo, None

        if not self.ended:
            self._info.pop(_KEY, None)

        if undo is not None:
            undo()


def get_watch(connection: Connection) -> Watch | None:
    if connection.closed or connection.invalidated:
        return None

    found: Watch | None = connection.info.get(_KEY)
    return found


def end_watch(connection: Connection) -> None:
    if (found := get_watch(connection)) is not None:
        found.end()


def end_watch_at_checkin(driver: object, record: Any) -> None:
    if record is not None and (found := record.info.get(_KEY)) is not None:
        found.end()


class _ProgressHandler:
    """Has SQLite poll the signal.

    ``interrupt()`` could outlive its statement, and on gevent nothing else runs that
    could call it.
    """

    _steps = 0

    def __init__(self, engine: Engine, driver: Any, signal: Signal) -> None:
        self._engine = engine
        self._driver = driver
        self._signal = signal

    def install(self, steps: int) -> None:
        if steps != self._steps:
            self._steps = steps
            self._driver.set_progress_handler(lambda: self._signal.cancelled, steps)

    def remove(self) -> None:
        try:
            self._driver.set_progress_handler(None, 0)
        except self._engine.dialect.loaded_dbapi.ProgrammingError:
            pass  # The connection was closed, and the handler went with it.


def _sqlite_steps(sql: str, parameters: Any) -> int:
    # It is linear, but a text can be long, and each call takes the GIL anyway.
    if SQLITE_SEARCH in sql:
        return _MIN_SQLITE_STEPS

    sql = sql.upper()

    if " LIKE " not in sql and " GLOB " not in sql and " REGEXP " not in sql:
        return _SQLITE_STEPS

    values = parameters.values() if isinstance(parameters, Mapping) else parameters
    longest = max((len(each) for each in values if isinstance(each, str)), default=0)
    return max(_SQLITE_PATTERN_STEPS // (longest or 1), _MIN_SQLITE_STEPS)


def _cancel_function(engine: Engine, driver: Any) -> Callable[[], object] | None:
    """Return a function that cancels the connection's statement from another thread."""
    if engine.dialect.name == "postgresql":
        if hasattr(driver, "cancel_safe"):
            return partial(driver.cancel_safe, timeout=_CANCEL_SECONDS)

        return getattr(driver, "cancel", None)

    if engine.dialect.name in MYSQL and hasattr(driver, "thread_id"):
        thread = driver.thread_id
        return partial(_kill_query, engine, thread() if callable(thread) else thread)

    return None


def _kill_query(engine: Engine, thread: int) -> None:
    # From a separate pool, since slow statements may hold all of the app's connections.
    pool = engine.pool.recreate()

    try:
        connection = pool.connect()

        try:
            connection.cursor().execute(f"KILL QUERY {thread:d}")
        finally:
            connection.close()
    finally:
        pool.dispose()


def _cooperative_lock() -> Any:
    """Return a lock that may be held across I/O: a greenlet yields while it waits."""
    if not is_patched():
        return threading.Lock()

    from gevent.lock import Semaphore

    return Semaphore()


class _Canceller:
    """Asks a database server to cancel a statement once the signal fires."""

    def __init__(
        self, watched: Watch, cancel: Callable[[], object], signal: Signal
    ) -> None:
        self._watched = watched
        self._cancel = cancel
        self._lock = _cooperative_lock()
        self._ended = Event()
        self._unwatch = watch(signal, self._start)

    def end(self) -> None:
        self._unwatch()

        with self._lock:
            self._ended.set()

    def _start(self) -> None:
        try:
            spawn(self._run)
        except RuntimeError:
            logger.exception("Could not start a thread to cancel a statement.")

    def _run(self) -> None:
        for pause in _PAUSES:
            with self._lock:
                if not self._watched.running:
                    return

                try:
                    self._cancel()
                except Exception:
                    logger.exception("A statement could not be stopped.")
                    return

            self._ended.wait(pause)
