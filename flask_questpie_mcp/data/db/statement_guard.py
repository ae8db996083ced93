"""Stops a call's SQL statements when the call times out or is cancelled.

The listeners are on every engine, including those that a handler creates. They find the
call through a context variable, so they do nothing for other requests.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, RollbackToSavepointClause, event
from sqlalchemy.pool import Pool

from ...concurrency import Deadline, Signal
from ...workers import spawn
from .interrupts import Watch, end_watch, end_watch_at_checkin, get_watch

A = TypeVar("A")
T = TypeVar("T")

_GRACE_SECONDS = 2.0

_current: ContextVar[StatementGuard | None] = ContextVar("guard", default=None)
_enabled = ContextVar("guard_enabled", default=False)

#: Whether engines need to dispatch events to us. SQLAlchemy asks several times for each
#: statement in the process, so this must not be a Python function.
events_enabled = _enabled.get


class StatementGuard:
    """In this block, ``signal`` interrupts a running statement."""

    _active = False
    _in_grace = False
    #: Whether statements that start after the signal share one grace period instead of
    #: being refused. The app's hooks must be able to record a call that has timed out.
    _lenient = True
    #: Whether any statement other than a ``SELECT`` has run.
    wrote = False

    def __init__(self, signal: Signal) -> None:
        self._signal = signal
        self._watches: list[Watch] = []

    def __enter__(self) -> StatementGuard:
        self._active = True
        self._tokens = _current.set(self), _enabled.set(True)
        return self

    def __exit__(self, *exc_info: object) -> None:
        # A copy of the context, in a thread that the handler started, outlives this.
        self._active = False
        _current.reset(self._tokens[0])
        _enabled.reset(self._tokens[1])

        for watch in self._watches:
            watch.end()

    def run_strict(self, function: Callable[[A], T], argument: A) -> T:
        """Call a function whose statements are refused once the signal has fired."""
        self._lenient = False

        try:
            return function(argument)
        finally:
            self._lenient = True

    def _start(self, connection: Connection, sql: str, parameters: Any) -> None:
        self.wrote = self.wrote or sql[:6].upper() != "SELECT"

        if self._signal.cancelled and self._has_grace:
            self._start_grace_period()

        if (watch := get_watch(connection)) is None:
            watch = Watch(connection, self._signal)
            self._watches = [*(w for w in self._watches if not w.ended), watch]

        # In this order, either the signal sees the statement or the statement sees it.
        watch.start_statement(sql, parameters)

        if self._signal.cancelled:
            watch.end()

            if self._has_grace:  # The signal has only just fired.
                return self._start(connection, sql, parameters)

            self._signal.check()

    @property
    def _has_grace(self) -> bool:
        return self._lenient and not self._in_grace

    def _start_grace_period(self) -> None:
        for watch in self._watches:
            watch.end()

        self._in_grace, self._signal = True, Deadline(_GRACE_SECONDS)
        spawn(partial(_fire_at_deadline, self._signal))


def _fire_at_deadline(signal: Signal) -> None:
    signal.wait()
    signal.cancel()


@contextmanager
def unguarded() -> Iterator[None]:
    token = _current.set(None)

    try:
        yield
    finally:
        _current.reset(token)


def listen() -> None:
    event.listen(Engine, "before_cursor_execute", _before_statement)
    event.listen(Engine, "after_cursor_execute", _after_statement)

    for name in ("commit", "rollback", "prepare_twophase", "commit_twophase"):
        event.listen(Engine, name, _before_transaction_ends)

    event.listen(Pool, "checkin", end_watch_at_checkin)


def _active_guard() -> StatementGuard | None:
    guard = _current.get()
    return guard if guard is not None and guard._active else None


def _before_statement(
    connection: Connection, cursor: Any, sql: str, values: Any, context: Any, many: bool
) -> None:
    if (guard := _active_guard()) is None:
        return

    clause = getattr(getattr(context, "compiled", None), "statement", None)

    if isinstance(clause, RollbackToSavepointClause):
        end_watch(connection)
    else:
        guard._start(connection, sql, values)


def _after_statement(
    connection: Connection, cursor: Any, sql: str, values: Any, context: Any, many: bool
) -> None:
    if _active_guard() is not None and (watch := get_watch(connection)) is not None:
        # A streamed result does its work while it is fetched, until the watch ends.
        options = getattr(context, "execution_options", {})
        watch.streams |= bool(options.get("stream_results") or options.get("yield_per"))
        watch.running = watch.streams


def _before_transaction_ends(connection: Connection, *twophase: object) -> None:
    if _active_guard() is not None:
        end_watch(connection)
