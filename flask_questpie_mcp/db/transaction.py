"""One call is one transaction. A :class:`Guard` follows its SQL to keep that true.

- A statement stops at the call's deadline, and a call that has stopped can't commit.
- A commit of the call's work sets ``may_have_committed`` before it begins.
- A success was stored. Some errors make the database drop the whole transaction while
  SQLAlchemy carries on, so that a commit would store only what came afterwards. If that
  cost the call a write, the commit is refused, unless the app has rolled back itself.

Start at :meth:`Guard.run_transaction`. The app's code may commit at any point, so
every commit passes ``_admit_commit``, and the :class:`Phase` says whose it is. A
refused one is rolled back in the driver, or the connection's next user would commit its
rows. The app's hooks get a short grace period after the deadline, so that they can
record a call that has timed out.

The listeners are on every engine, not on a session, because a session's events miss
``engine.begin()`` and fire for savepoints. They find the guard through a context
variable, so they do nothing for other requests.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import Connection, Engine, ExceptionContext, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session
from sqlalchemy.pool import Pool

from ..compat import conditional_engine_events
from ..concurrency import Deadline, Signal, spawn
from ..errors import ConfigurationError, logger
from .drivers import MYSQL
from .errors import public_failure
from .interrupts import Watch, end_watch, end_watch_at_checkin, get_watch

if TYPE_CHECKING:
    from .session import Database


A = TypeVar("A")
T = TypeVar("T")

_GRACE_SECONDS = 2.0

#: libpq's status for a transaction in which a statement has failed.
_POSTGRESQL_ABORTED = 3
#: InnoDB drops the transaction on a changed snapshot, a full lock table or a deadlock,
#: and on a lock timeout if it is set up to.
_MYSQL_ROLLED_BACK = (1020, 1206, 1213)
_MYSQL_LOCK_TIMEOUT = 1205

_WRITE = re.compile(
    r"(\s|--.*\n|/\*(?s:.*?)\*/)*"
    r"(WITH\b(?s:.*)\)\s*|WITH\b(?s:.*)\(\s*)?"
    r"((?P<counted>INSERT|UPDATE|DELETE|REPLACE(?!\s*\()|MERGE|CREATE|DROP|ALTER)"
    r"|TRUNCATE|CALL|EXEC|EXECUTE|DO|COPY|LOAD)\b",
    re.I,
)

_current: ContextVar[Guard | None] = ContextVar("guard", default=None)
#: Whether engines need to dispatch events to us. SQLAlchemy asks several times for each
#: statement in the process, so the answer must not take a Python function.
_enabled = ContextVar("guard_enabled", default=False)


class Phase(Enum):
    """Whose code is running, which decides what becomes of a commit."""

    #: The app's hooks around the call. They commit as in any request.
    OUTSIDE = auto()
    #: A handler or a route's view. Its commits are the call's.
    WORK = auto()
    #: The hooks around a route's view. They must commit in time, but what they store,
    #: such as a "last seen" time, is not the call's.
    ROUTE_HOOKS = auto()
    #: A view that is only asked for its form. Its commits become rollbacks.
    PREFILL = auto()


@dataclass
class _Level:
    """What the call has done in a connection's transaction, or in one savepoint."""

    wrote: bool = False
    #: The error with which the database dropped those writes.
    lost: BaseException | None = None


class Guard:
    """Follows the SQL of the Flask request that serves a call, inside its block."""

    phase = Phase.OUTSIDE
    #: How many commits have stored a write of the call's.
    stores = 0
    #: Whether the call's own, last commit has begun.
    committing = False

    _active = False
    #: Whether statements that start after the signal share one grace period instead of
    #: being refused. The app's hooks must be able to record a call that has timed out.
    _lenient = True
    _read_only = _succeeded = False
    #: The session that may not commit whatever the handler does, and the reason.
    _forbidden: tuple[Session, Exception] | None = None
    #: The connection whose commit was last counted in ``stores``, while it may fail.
    _storing: Connection | None = None
    _database: Database

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        #: Stops statements: the deadline, and after it the grace period.
        self._signal: Signal = deadline
        self._watches: list[Watch] = []
        self._levels: dict[Connection, list[_Level]] = {}
        #: Run at the end of the transaction, if the call has been stored.
        self.callbacks: list[Callable[[], object]] = []

    def __enter__(self) -> Guard:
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

    def run_transaction(
        self, database: Database, read_only: bool, work: Callable[[], T]
    ) -> T:
        """Run a handler's work, and then commit. Roll back if either fails."""
        self._database, self._read_only, self.phase = database, read_only, Phase.WORK
        self._succeeded = self.committing = False
        self._forbidden, self.callbacks = None, []

        try:
            try:
                result = work()
                self._commit()
                return result
            finally:
                self._end_transaction()
        except Exception as error:
            if isinstance(error, SQLAlchemyError):
                # Each driver reports an interrupted statement differently.
                self._deadline.check()

            if (public := public_failure(error)) is not None:
                raise public from error

            raise

    def _commit(self) -> None:
        """Store the call's work, or raise if it is too late or part of it is lost."""
        self._check()
        session = None if self._read_only else self._database.existing_session()

        if session is not None and session.in_transaction():
            # Before any of them commits, since a session may have several databases.
            for levels in self._levels.values():
                if cause := next((each.lost for each in levels if each.lost), None):
                    raise lost_error(cause) from cause

            self.committing = True
            session.commit()

        self._succeeded = True

    @property
    def read_only(self) -> bool:
        """Whether the transaction under way is rolled back even if it succeeds."""
        return self._read_only

    def forbid_commit(self, session: Session, reason: Exception) -> None:
        """Fail the call, whatever its handler does from now on."""
        self._forbidden = session, reason

    @contextmanager
    def around_view(self) -> Iterator[None]:
        """Run a route's request, in which only the view's commits are the call's."""
        self.phase = Phase.ROUTE_HOOKS

        try:
            yield
        finally:
            self.phase = Phase.ROUTE_HOOKS

    def begin_view(self, prefill: bool) -> None:
        self.phase = Phase.PREFILL if prefill else Phase.WORK

    def end_view(self) -> None:
        """Go on to the hooks, unless one of them might commit what the view wrote."""
        session = self._database.existing_session()
        pending = session and (session.new or session.dirty or session.deleted)
        flushed = any(each.wrote for levels in self._levels.values() for each in levels)

        if not (pending or flushed):
            self.phase = Phase.ROUTE_HOOKS

    def _check(self) -> None:
        self._deadline.check()

        if self._forbidden is not None:
            raise self._forbidden[1]

    def _end_transaction(self) -> None:
        self.phase = Phase.OUTSIDE
        # Taken first, since the rollback of a 'read_only' call would withdraw them.
        callbacks = self.callbacks.copy() if self._succeeded else ()

        if self._read_only or not self._succeeded:
            self._database.return_connection()

        # After 'scoped_session.remove()', this is another session.
        if self._forbidden is not None:
            roll_back(self._forbidden[0])

        if callbacks:
            run_callbacks(callbacks, self._database.existing_session())

    def _levels_of(self, connection: Connection) -> list[_Level]:
        return self._levels.setdefault(connection, [_Level()])

    def _before_statement(
        self,
        connection: Connection,
        cursor: Any,
        sql: str,
        values: Any,
        context: Any,
        many: bool,
    ) -> None:
        self._storing = None

        if isinstance(_clause_of(context), sa.RollbackToSavepointClause):
            end_watch(connection)
        else:
            self._watch(connection, sql, values)

    def _watch(self, connection: Connection, sql: str, values: Any) -> None:
        if self._signal.cancelled and self._has_grace:
            self._start_grace_period()

        if (watch := get_watch(connection)) is None:
            watch = Watch(connection, self._signal)
            self._watches = [*(w for w in self._watches if not w.ended), watch]

        # In this order, either the signal sees the statement or the statement sees it.
        watch.start_statement(sql, values)

        if self._signal.cancelled:
            watch.end()

            if self._has_grace:  # The signal has only just fired.
                return self._watch(connection, sql, values)

            self._signal.check()

    @property
    def _has_grace(self) -> bool:
        return self._lenient and self._signal is self._deadline

    def _start_grace_period(self) -> None:
        for watch in self._watches:
            watch.end()

        self._signal = Deadline(_GRACE_SECONDS)
        spawn(partial(_fire_at_deadline, self._signal))

    def _after_statement(
        self,
        connection: Connection,
        cursor: Any,
        sql: str,
        values: Any,
        context: Any,
        many: bool,
    ) -> None:
        if (watch := get_watch(connection)) is not None:
            # A streamed result does its work while it is fetched, until the watch ends.
            option = getattr(context, "execution_options", {}).get
            watch.streams |= bool(option("stream_results") or option("yield_per"))
            watch.running = watch.streams

        if (write := _WRITE.match(sql)) and self.phase in (Phase.WORK, Phase.PREFILL):
            # With RETURNING, SQLite counts the rows only as they are fetched.
            if not write["counted"] or cursor.rowcount or cursor.description:
                if autocommits(connection):
                    self.stores += 1
                else:
                    self._levels_of(connection)[-1].wrote = True

    def _after_error(self, context: ExceptionContext) -> None:
        if (connection := context.connection) is None:
            return

        if connection is self._storing:
            self.stores, self._storing = self.stores - 1, None

        # SQLAlchemy itself refuses to commit after a lost connection.
        levels = [] if context.is_disconnect else self._levels.get(connection, [])
        is_at_stake = len(levels) > 1 or any(each.wrote for each in levels)

        if is_at_stake and _drops_transaction(connection, context):
            _restart(connection)

            for level in levels:
                if level.wrote and level.lost is None:
                    level.lost = context.sqlalchemy_exception

    def _before_savepoint(self, connection: Connection, name: str | None) -> None:
        self._levels_of(connection).append(_Level())

        # SQLite's driver begins a transaction before a write, but not before a
        # savepoint, whose release would then be a commit.
        if self.phase is not Phase.OUTSIDE and connection.dialect.name == "sqlite":
            driver: Any = connection.connection.driver_connection

            if sqlite_needs_begin(driver):
                driver.execute(f"BEGIN {driver.isolation_level}")

    def _before_release(self, connection: Connection, *args: object) -> None:
        if len(levels := self._levels_of(connection)) > 1:
            released = levels.pop()
            levels[-1].wrote |= released.wrote
            levels[-1].lost = levels[-1].lost or released.lost

    def _before_rollback_to(self, connection: Connection, *args: object) -> None:
        if len(levels := self._levels_of(connection)) > 1:
            levels.pop()

    def _before_rollback(self, connection: Connection, *args: object) -> None:
        end_watch(connection)
        self._levels.pop(connection, None)

    def _before_commit(self, connection: Connection) -> None:
        self._admit_commit(connection, _discard)

    def _before_twophase(
        self, connection: Connection, xid: Any, is_prepared: bool = False
    ) -> None:
        # A prepared transaction must be completed, or it outlives its connection.
        if is_prepared:
            return

        self._admit_commit(connection, Connection.invalidate)

        if self.phase is Phase.PREFILL:
            raise RuntimeError("A view can't commit while its form is being prefilled.")

    def _admit_commit(
        self, connection: Connection, discard: Callable[[Connection], None]
    ) -> None:
        end_watch(connection)
        levels = self._levels.pop(connection, ())

        if self.phase is Phase.OUTSIDE or connection.invalidated:
            return

        if self.phase is Phase.PREFILL:
            return discard(connection)

        wrote = any(each.wrote for each in levels)
        cause = next((each.lost for each in levels if each.lost), None)

        # A function that a SELECT calls may have written too.
        if cause or ((wrote or self.committing) and _is_aborted(connection)):
            discard(connection)
            raise lost_error(cause) from cause

        if self._forbidden is not None or (
            not self._deadline.allow_commit()
            if self.phase is Phase.WORK
            else self._deadline.cancelled
        ):
            discard(connection)
            self._check()

        if wrote:
            self.stores, self._storing = self.stores + 1, connection


def active_guard() -> Guard | None:
    """Return the current call's guard, if its transaction is under way."""
    guard = _current.get()
    return guard if guard is not None and guard.phase is not Phase.OUTSIDE else None


def detach() -> None:
    """Drop the outer call's guard, in a context that was copied from it."""
    _current.set(None)


@contextmanager
def unguarded() -> Iterator[None]:
    """Let the block's statements and commits run regardless of the current call."""
    token = _current.set(None)

    try:
        yield
    finally:
        _current.reset(token)


def run_callbacks(
    callbacks: Iterable[Callable[[], object]], session: Session | None
) -> None:
    """Run functions after a commit. Log a failure, and roll back ``session``."""
    # The rows are stored, so their callbacks must run even after the deadline.
    with unguarded():
        for callback in callbacks:
            try:
                callback()
            except Exception:
                logger.exception("An 'after_commit' hook failed.")

                if session is not None:
                    roll_back(session)


def require_writable() -> None:
    """Raise if the current call is ``read_only``, as the write would be lost."""
    if (guard := active_guard()) is not None and guard._read_only:
        raise ConfigurationError(
            "A 'read_only' call tried to write. Remove 'read_only' from the tool, or"
            " the write from its handler."
        )


def lost_error(cause: BaseException | None) -> Exception:
    """Return the error for a commit of a transaction that the database has dropped."""
    text = (
        "The app caught a database error and continued, but the database had dropped"
        " the whole transaction. Roll back after such an error, and start again. On"
        " PostgreSQL, use 'session.begin_nested()' around a statement that may fail."
    )

    if cause is None or (public := public_failure(cause)) is None:
        return RuntimeError(text)

    logger.warning(text)
    return public


def roll_back(session: Session) -> None:
    """Roll back the session. If that fails, discard its connections."""
    try:
        session.rollback()
    except Exception:
        logger.warning("A rollback failed; the connection is dropped.", exc_info=True)
        session.invalidate()


def sqlite_needs_begin(driver: Any) -> bool:
    """Whether a SQLite connection is neither in a transaction nor autocommitting."""
    autocommits = (
        driver.isolation_level is None or getattr(driver, "autocommit", None) is True
    )
    return not driver.in_transaction and not autocommits


@cache
def listen() -> None:
    """Have all engines, present and future, report to the current guard."""
    listeners: dict[str, Callable[..., None]] = {
        "before_cursor_execute": Guard._before_statement,
        "after_cursor_execute": Guard._after_statement,
        "handle_error": Guard._after_error,
        "savepoint": Guard._before_savepoint,
        "release_savepoint": Guard._before_release,
        "rollback_savepoint": Guard._before_rollback_to,
        "rollback": Guard._before_rollback,
        "rollback_twophase": Guard._before_rollback,
        "commit": Guard._before_commit,
        "prepare_twophase": Guard._before_twophase,
        "commit_twophase": Guard._before_twophase,
    }

    with conditional_engine_events(_enabled.get):
        for name, method in listeners.items():
            event.listen(Engine, name, _on_current_guard(method))

        event.listen(Pool, "checkin", end_watch_at_checkin)


def _on_current_guard(method: Callable[..., None]) -> Callable[..., None]:
    def listener(*args: Any) -> None:
        if (guard := _current.get()) is not None and guard._active:
            method(guard, *args)

    return listener


def _fire_at_deadline(signal: Signal) -> None:
    signal.wait()
    signal.cancel()


def _clause_of(context: Any) -> Any:
    return getattr(getattr(context, "compiled", None), "statement", None)


def autocommits(connection: Connection) -> bool:
    """Whether a write is stored at once. On SQLite, ask after it, or after BEGIN."""
    driver: Any = connection.connection.driver_connection

    if connection.dialect.name == "sqlite":
        return not getattr(driver, "in_transaction", True)

    if hasattr(driver, "get_autocommit"):
        return bool(driver.get_autocommit())

    return getattr(driver, "autocommit", None) is True


def _is_aborted(connection: Connection) -> bool:
    """Whether PostgreSQL would silently turn a commit into a rollback."""
    if connection.dialect.name != "postgresql":
        return False

    info = getattr(connection.connection.driver_connection, "info", None)
    return getattr(info, "transaction_status", None) == _POSTGRESQL_ABORTED


def _drops_transaction(connection: Connection, context: ExceptionContext) -> bool:
    """Whether an error has ended the transaction, and the next statement would run.

    PostgreSQL instead refuses statements until a rollback, which may be to a savepoint.
    """
    name, driver = connection.dialect.name, connection.connection.driver_connection

    if name != "sqlite" and name not in MYSQL:
        return False

    # What was written since that savepoint can't be undone by itself any more.
    if isinstance(
        _clause_of(context.execution_context),
        sa.RollbackToSavepointClause | sa.ReleaseSavepointClause,
    ) and isinstance(context.sqlalchemy_exception, sa.exc.DBAPIError):
        return True

    if name == "sqlite":
        return not getattr(driver, "in_transaction", True)

    number = next(iter(context.original_exception.args), None)

    if number != _MYSQL_LOCK_TIMEOUT:
        return number in _MYSQL_ROLLED_BACK

    cursor = connection.connection.cursor()
    cursor.execute("SELECT @@innodb_rollback_on_timeout")
    return bool(cursor.fetchall()[0][0])


def _restart(connection: Connection) -> None:
    """Leave an empty transaction, so that no later statement is stored by itself."""
    with suppress(connection.dialect.loaded_dbapi.Error):
        connection.dialect.do_rollback(connection.connection)

    driver: Any = connection.connection.driver_connection

    # For an app that begins SQLite's transactions itself, the driver doesn't.
    if connection.dialect.name == "sqlite" and not driver.in_transaction:
        if not sqlite_needs_begin(driver):
            driver.execute("BEGIN")


def _discard(connection: Connection) -> None:
    """Roll back the driver's connection.

    After a commit that raised, SQLAlchemy considers the transaction over, and would
    leave its rows for the connection's next user to commit.
    """
    try:
        connection.dialect.do_rollback(connection.connection)
    except Exception as error:
        connection.invalidate(error)
