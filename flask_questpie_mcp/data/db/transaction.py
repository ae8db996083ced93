"""One call is one transaction, and a call that should have stopped cannot commit.

The guard listens to every engine, not to a session, because a session's events miss
``engine.begin()`` and fire for savepoints. It finds its call through a context
variable, so it does nothing for other requests, or for the app's hooks around a call.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from types import TracebackType
from typing import Any, Protocol

from sqlalchemy import Connection, Engine, RollbackToSavepointClause, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin
from sqlalchemy.pool import Pool

from ...cancellation import Deadline
from ...errors import ConfigurationError, logger
from . import statements
from .failures import public_failure

_current: ContextVar[Transaction | None] = ContextVar("transaction", default=None)

_CALLBACKS = "questpie_mcp.after_commit"

#: libpq's status for a transaction in which a statement has failed.
_POSTGRESQL_ABORTED = 3


class Sessions(Protocol):
    def existing_session(self) -> Session | None: ...


class Transaction:
    """Guards a handler's database work. What :meth:`commit` doesn't keep is undone."""

    _armed = False
    _committing = False
    _committed = False

    def __init__(self, database: Sessions, deadline: Deadline, read_only: bool) -> None:
        self._database = database
        self._deadline = deadline
        self._read_only = read_only
        self._watches: list[statements.Watch] = []

    def __enter__(self) -> Transaction:
        self._armed = True
        self._token = _current.set(self)
        return self

    def commit(self) -> None:
        """Store the call's work, or raise ``ToolError`` if it is too late for that."""
        self._deadline.check()

        if self._read_only:
            return

        session = self._database.existing_session()

        if session is not None and session.in_transaction():
            self._committing = True
            session.commit()

        self._committed = True

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A copy of the context, in a thread that the handler started, outlives this.
        self._armed = False
        _current.reset(self._token)

        for watch in self._watches:
            watch.end()

        session = None if self._committed else self._database.existing_session()

        if session is not None:
            roll_back(session)

        if isinstance(error, SQLAlchemyError):
            # A stopped statement fails in each driver's own way.
            self._deadline.check()

        if error is not None and (public := public_failure(error)) is not None:
            raise public from error


def detach() -> None:
    """Forget the outer call's transaction, in a context that was copied from it."""
    _current.set(None)


def require_writable() -> None:
    """Raise if the current call is ``read_only``, as the write would be lost."""
    if (work := _guard()) is not None and work._read_only:
        raise ConfigurationError(
            "A 'read_only' call tried to write. Remove 'read_only' from the tool, or"
            " the write from its handler."
        )


def roll_back(session: Session) -> None:
    """Undo the session's work, even if that means giving up its connections."""
    try:
        session.rollback()
    except Exception:
        logger.warning("A rollback failed; the connection is dropped.", exc_info=True)
        session.invalidate()


def after_commit(session: Session, callback: Callable[[], object]) -> None:
    """Run ``callback`` once the session's work so far is stored, whoever commits it."""
    if _CALLBACKS not in session.info:
        session.info[_CALLBACKS] = {}
        event.listen(session, "after_commit", _promote_callbacks)
        event.listen(session, "after_transaction_end", _settle_callbacks)

    session.info[_CALLBACKS].setdefault(_innermost(session), []).append(callback)


def _innermost(session: Session) -> SessionTransaction:
    return (
        session.get_nested_transaction() or session.get_transaction() or session.begin()
    )


def _promote_callbacks(session: Session) -> None:
    """Hand a committed savepoint's callbacks to its parent, and the root's to None."""
    waiting, committed = session.info[_CALLBACKS], _innermost(session)
    heir = committed.parent

    while heir is not None and heir.parent is not None and not heir.nested:
        heir = heir.parent

    waiting.setdefault(heir, []).extend(waiting.pop(committed, ()))

    # Inside 'with session.begin()' nothing can be loaded after the commit, so this is
    # the last moment at which the rows are readable.
    if committed.origin is SessionTransactionOrigin.BEGIN:
        _run_callbacks(session)


def _settle_callbacks(session: Session, ended: SessionTransaction) -> None:
    session.info[_CALLBACKS].pop(ended, None)

    if ended.parent is None:
        _run_callbacks(session)


def _run_callbacks(session: Session) -> None:
    can_roll_back = not session.in_transaction()
    # The rows are stored, so what follows from them is owed however late it is.
    token = _current.set(None)

    try:
        for callback in session.info[_CALLBACKS].pop(None, ()):
            try:
                callback()
            except Exception:
                logger.exception("An 'after_commit' hook failed.")

                if can_roll_back:
                    roll_back(session)
    finally:
        _current.reset(token)


@cache
def listen() -> None:
    """Put the guard on all engines, present and future."""
    event.listen(Engine, "before_cursor_execute", _before_statement)
    event.listen(Engine, "after_cursor_execute", _after_statement)
    event.listen(Engine, "savepoint", _before_savepoint)
    event.listen(Engine, "commit", _before_commit)
    event.listen(Engine, "prepare_twophase", _before_two_phases)
    event.listen(Engine, "commit_twophase", _before_two_phases)
    event.listen(Engine, "rollback", _before_rollback)
    event.listen(Pool, "checkin", statements.end_watch_at_checkin)


def _guard() -> Transaction | None:
    work = _current.get()
    return work if work is not None and work._armed else None


def _before_statement(
    connection: Connection, cursor: Any, sql: str, values: Any, context: Any, many: bool
) -> None:
    if (work := _guard()) is None:
        return

    clause = getattr(getattr(context, "compiled", None), "statement", None)

    if isinstance(clause, RollbackToSavepointClause):
        statements.end_watch(connection)
        return

    if (watch := statements.watch_of(connection)) is None:
        watch = statements.Watch(connection, work._deadline)
        work._watches = [*(w for w in work._watches if not w.ended), watch]

    # In this order, a signal either sees the statement or is seen by it.
    watch.running = True

    if work._deadline.cancelled:
        watch.end()
        work._deadline.check()


def _after_statement(
    connection: Connection, cursor: Any, sql: str, values: Any, context: Any, many: bool
) -> None:
    if _guard() is not None and (watch := statements.watch_of(connection)) is not None:
        # A streamed result does its work while it is fetched, until the watch ends.
        options = getattr(context, "execution_options", {})
        watch.streams |= bool(options.get("stream_results") or options.get("yield_per"))
        watch.running = watch.streams


def _before_savepoint(connection: Connection, name: str | None) -> None:
    if _guard() is not None:
        statements.begin_before_savepoint(connection)


def _before_rollback(connection: Connection) -> None:
    if _guard() is not None:
        statements.end_watch(connection)


def _before_commit(connection: Connection) -> None:
    if (work := _guard()) is None or connection.invalidated:
        return

    statements.end_watch(connection)

    if work._committing and _is_aborted(connection):
        _discard(connection)
        raise RuntimeError(
            "The handler caught a database error and went on, but PostgreSQL had given"
            " up the whole transaction. Use 'session.begin_nested()' around a statement"
            " that may fail, or roll back after it."
        )

    if not work._deadline.allow_commit():
        _discard(connection)
        work._deadline.check()


def _before_two_phases(
    connection: Connection, xid: Any, is_prepared: bool = False
) -> None:
    # Once prepared, a transaction must be seen through, or it outlives its connection.
    if (work := _guard()) is None or is_prepared:
        return

    statements.end_watch(connection)

    if not work._deadline.allow_commit():
        connection.invalidate()
        work._deadline.check()


def _is_aborted(connection: Connection) -> bool:
    """Whether a commit would be a rollback, of which PostgreSQL would say nothing."""
    if connection.dialect.name != "postgresql":
        return False

    info = getattr(connection.connection.driver_connection, "info", None)
    return getattr(info, "transaction_status", None) == _POSTGRESQL_ABORTED


def _discard(connection: Connection) -> None:
    """Roll back the driver's connection.

    After a commit that raised, SQLAlchemy takes the transaction to be over, and would
    leave its rows for the connection's next user to commit.
    """
    try:
        connection.dialect.do_rollback(connection.connection)
    except Exception as error:
        connection.invalidate(error)
