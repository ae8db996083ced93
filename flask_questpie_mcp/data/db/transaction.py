"""One call is one transaction, and a call that should have stopped cannot commit.

The commit guard listens to every engine, not to a session, because a session's events
miss ``engine.begin()`` and fire for savepoints. It finds its call through a context
variable, so it does nothing for other requests, or for the app's hooks around a call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import TracebackType
from typing import Any, Protocol

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from ...compat import conditional_engine_events
from ...concurrency import Deadline
from ...errors import ConfigurationError, ToolError, logger
from . import statement_guard, write_watch
from .error_codes import public_failure

_current: ContextVar[Transaction | None] = ContextVar("transaction", default=None)

#: libpq's status for a transaction in which a statement has failed.
_POSTGRESQL_ABORTED = 3


class Sessions(Protocol):
    def existing_session(self) -> Session | None: ...


class Transaction:
    """Guards a handler's database work. Rolls back unless :meth:`commit` is called.

    :param statements: The guard of the request, which must be active.
    """

    _active = False
    _committing = False
    _committed = False
    _succeeded = False
    _reports_commits = True
    #: The session that the app rolled back inside a write. Nothing may commit then.
    _abandoned: Session | None = None

    def __init__(
        self,
        database: Sessions,
        deadline: Deadline,
        statements: statement_guard.StatementGuard,
        read_only: bool,
    ) -> None:
        self._database = database
        self._deadline = deadline
        self._read_only = read_only
        self._statements = statements
        #: Run at the end, if the call has been stored.
        self.callbacks: list[Callable[[], object]] = []

    def __enter__(self) -> Transaction:
        self._active = True
        self._token = _current.set(self)
        self._statements.wrote = False
        return self

    def commit(self) -> None:
        """Store the call's work, or raise ``ToolError`` if it is too late for that."""
        self._check()

        if self._read_only:
            self._succeeded = True
            return

        session = self._database.existing_session()

        if session is not None and session.in_transaction():
            self._committing = True
            session.commit()

        self._committed = self._succeeded = True

    def _check(self) -> None:
        self._deadline.check()

        if self._abandoned is not None:
            raise rolled_back_error()

    def _allow_commit(self) -> bool:
        if self._abandoned is not None:
            return False

        if self._reports_commits:
            return self._deadline.allow_commit()

        return not self._deadline.cancelled

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A copy of the context, in a thread that the handler started, outlives this.
        self._active = False
        _current.reset(self._token)
        session = None if self._committed else self._database.existing_session()

        # After 'scoped_session.remove()', these are two sessions.
        for each in filter(None, {session, self._abandoned}):
            roll_back(each)

        if self._succeeded and self.callbacks:
            run_callbacks(self.callbacks, self._database.existing_session())

        if isinstance(error, SQLAlchemyError):
            # Each driver reports an interrupted statement differently.
            self._deadline.check()

        if error is not None and (public := public_failure(error)) is not None:
            raise public from error


def detach() -> None:
    """Drop the outer call's transaction, in a context that was copied from it."""
    _current.set(None)


@contextmanager
def unguarded() -> Iterator[None]:
    """Let the block's statements and commits run regardless of the current call."""
    token = _current.set(None)

    try:
        with statement_guard.unguarded():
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


def report_commits(report: bool) -> None:
    """Choose whether commits from now on set the call's ``may_have_committed``."""
    if (transaction := active_transaction()) is not None:
        transaction._reports_commits = report
        transaction._statements.wrote = False


def has_written() -> bool:
    """Whether SQL may have written since :func:`report_commits`, or a flush would."""
    if (transaction := active_transaction()) is None:
        return False

    session = transaction._database.existing_session()
    pending = session is not None and (session.new or session.dirty or session.deleted)
    return transaction._statements.wrote or bool(pending)


def require_writable() -> None:
    """Raise if the current call is ``read_only``, as the write would be lost."""
    if (transaction := active_transaction()) is not None and transaction._read_only:
        raise ConfigurationError(
            "A 'read_only' call tried to write. Remove 'read_only' from the tool, or"
            " the write from its handler."
        )


def forbid_commit(session: Session) -> None:
    """Fail the current call, if there is one, whatever its handler does from now on."""
    if (transaction := active_transaction()) is not None:
        transaction._abandoned = session


def rolled_back_error() -> ToolError:
    return ToolError("The app rolled this change back.")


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
    """Install the statement and commit guards on all engines, present and future."""
    with conditional_engine_events(statement_guard.events_enabled):
        # First, so that a watch has ended before its commit is allowed or rolled back.
        statement_guard.listen()
        event.listen(Engine, "savepoint", _before_savepoint)
        event.listen(Engine, "commit", _before_commit)
        event.listen(Engine, "prepare_twophase", _before_twophase)
        event.listen(Engine, "commit_twophase", _before_twophase)
        write_watch.listen()


def active_transaction() -> Transaction | None:
    transaction = _current.get()
    return transaction if transaction is not None and transaction._active else None


def _before_savepoint(connection: Connection, name: str | None) -> None:
    """Keep SQLite from treating the release of a first savepoint as a commit.

    Its driver begins a transaction before a write, but not before a savepoint.
    """
    if active_transaction() is None or connection.dialect.name != "sqlite":
        return

    driver: Any = connection.connection.driver_connection

    if sqlite_needs_begin(driver):
        driver.execute(f"BEGIN {driver.isolation_level}")


def _before_commit(connection: Connection) -> None:
    if (transaction := active_transaction()) is None or connection.invalidated:
        return

    if write_watch.discards_commits():
        return _discard(connection)

    if transaction._committing and _is_aborted(connection):
        _discard(connection)
        raise RuntimeError(
            "The handler caught a database error and continued, but PostgreSQL had"
            " aborted the whole transaction. Use 'session.begin_nested()' around a"
            " statement that may fail, or roll back after it."
        )

    if not transaction._allow_commit():
        _discard(connection)
        transaction._check()


def _before_twophase(
    connection: Connection, xid: Any, is_prepared: bool = False
) -> None:
    # A prepared transaction must be completed, or it outlives its connection.
    if (transaction := active_transaction()) is None or is_prepared:
        return

    if write_watch.discards_commits():
        connection.invalidate()
        raise RuntimeError("A view can't commit while its form is being prefilled.")

    if not transaction._allow_commit():
        connection.invalidate()
        transaction._check()


def _is_aborted(connection: Connection) -> bool:
    """Whether PostgreSQL would silently turn a commit into a rollback."""
    if connection.dialect.name != "postgresql":
        return False

    info = getattr(connection.connection.driver_connection, "info", None)
    return getattr(info, "transaction_status", None) == _POSTGRESQL_ABORTED


def _discard(connection: Connection) -> None:
    """Roll back the driver's connection.

    After a commit that raised, SQLAlchemy considers the transaction over, and would
    leave its rows for the connection's next user to commit.
    """
    try:
        connection.dialect.do_rollback(connection.connection)
    except Exception as error:
        connection.invalidate(error)
