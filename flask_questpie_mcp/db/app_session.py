"""Make a collection's writes part of the app's session, as if the app had made them.

A write flushes at once, so that its rule can be checked against what is stored, and
:func:`savepoint` can undo it. The app must not be able to tell:

- Its ``before_commit`` and ``after_commit`` listeners run for a real commit, and not
  for our savepoint. The former find the rows in ``session.new``, ``dirty`` and
  ``deleted``, where they would still be if nothing had flushed them.
- Its ``commit()`` and ``rollback()`` can't end the transaction during a write.
- From the first write on, the transaction reads from the database that it writes to.

Whatever waits for a write, such as a callback, shares the fate of the savepoint or the
transaction that it was made in. All of this holds in an ordinary view too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy import event
from sqlalchemy.exc import DBAPIError, InvalidRequestError
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin
from sqlalchemy.util import IdentitySet

from .. import compat
from ..errors import ConfigurationError, ToolError
from .errors import first_cause
from .session import Database
from .transaction import Phase, active_guard, lost_error, run_callbacks

Callback = Callable[[], object]

_KEY = "questpie_mcp.ledger"
_CHANGES = ("new", "dirty", "deleted")


@dataclass
class _Work:
    """What waits for one savepoint or transaction to end."""

    on_commit: list[Callback] = field(default_factory=list)
    on_undo: list[Callback] = field(default_factory=list)
    #: The rows that we flushed, each after the session's name for its change.
    flushed: list[tuple[str, Any]] = field(default_factory=list)


@dataclass
class _Ledger:
    #: By savepoint. ``None`` is the session's transaction, or its next one.
    work: dict[SessionTransaction | None, _Work] = field(default_factory=dict)
    own_savepoints: set[SessionTransaction] = field(default_factory=set)
    #: The callbacks of a transaction that has been committed, until it has ended.
    due: list[Callback] = field(default_factory=list)
    #: Whether a flush is one of ours.
    recording: bool = False
    #: The error with which the database dropped the transaction under a write.
    lost: BaseException | None = None
    #: The session's own ``get_bind``, while :func:`use_primary` has replaced it.
    route: Callable[..., Any] | None = None


@contextmanager
def savepoint(session: Session) -> Iterator[None]:
    """Flush the block's changes, or undo them if it raises."""
    ledger = _ledger(session)

    with recording_flushes(session):
        nested = session.begin_nested()
        ledger.own_savepoints.add(nested)

        try:
            with nested, deferring_commits(session):
                yield
        except DBAPIError as error:
            # A call's guard knows this, and more exactly. A view has none.
            if "SAVEPOINT " in (error.statement or "")[:24] and not active_guard():
                ledger.lost = first_cause(error)

            raise
        finally:
            ledger.own_savepoints.remove(nested)


@contextmanager
def without_savepoint(session: Session) -> Iterator[None]:
    """Like :func:`savepoint`, for a block whose error ends the whole transaction."""
    with recording_flushes(session):
        session.flush()

        try:
            with deferring_commits(session):
                yield

            session.flush()
        except DBAPIError:
            # Now, since explaining the error may take a query.
            if (transaction := session.get_transaction()) is not None:
                transaction.rollback()

            raise


@contextmanager
def recording_flushes(session: Session) -> Iterator[None]:
    """Keep what the block flushes for the app's ``before_commit`` listeners."""
    ledger = _ledger(session)
    outer, ledger.recording = ledger.recording, True

    try:
        yield
    finally:
        ledger.recording = outer


@contextmanager
def deferring_commits(session: Session) -> Iterator[None]:
    """In the block, ``commit()`` only flushes, and ``rollback()`` fails the call.

    The error waits for the block's end, so that the usual ``except: rollback()``
    followed by ``raise`` or ``abort()`` keeps its own. Catching it doesn't save the
    call, since the app meant to undo all of its work so far.
    """
    error: ToolError | None = None

    def rollback() -> None:
        nonlocal error
        error = ToolError("The app rolled this change back.")

        if (guard := active_guard()) is not None:
            guard.forbid_commit(session, error)

    # 'close()' and 'scoped_session.remove()' roll back too.
    replaced = {"commit": session.flush, "rollback": rollback, "close": rollback}
    attributes = vars(session)
    outer = {name: attributes[name] for name in replaced if name in attributes}
    attributes.update(replaced)

    try:
        yield
    except InvalidRequestError:  # After a failed flush, the session is unusable.
        if error is None:
            raise
    finally:
        for name in replaced:
            del attributes[name]

        attributes.update(outer)

    if error is not None:
        raise error


def use_primary(session: Session) -> None:
    """Until the transaction ends, send every statement where a flush would go.

    A replica has neither the transaction's rows nor its locks.
    """
    if (ledger := _ledger(session)).route is None:
        ledger.route = session.get_bind
        vars(session)["get_bind"] = partial(_bind_of_flush, session, ledger.route)


def _bind_of_flush(
    session: Session,
    route: Callable[..., Any],
    mapper: Any = None,
    clause: Any = None,
    **options: Any,
) -> Any:
    # Routers tell a write by the flag, or by its not being a SELECT.
    if mapper is None:
        options["clause"] = clause

    with compat.as_if_flushing(session):
        return route(mapper, **options)


def after_commit(session: Session, callback: Callback) -> None:
    """Run ``callback`` once the session's current work is committed, by any code."""
    if (guard := active_guard()) is None or guard.phase is not Phase.PREFILL:
        _current_work(session).on_commit.append(callback)


def after_call(database: Database, callback: Callback) -> None:
    """Run ``callback`` once the whole call is committed, or at a view's commit."""
    if (guard := active_guard()) is None:
        after_commit(database.session(), callback)
    elif guard.phase is not Phase.PREFILL:
        with suppress(ConfigurationError):  # The app has no database.
            undo = partial(guard.callbacks.remove, callback)
            _current_work(database.session()).on_undo.append(undo)

        guard.callbacks.append(callback)


def note_write(session: Session, writes: list[Any], *entries: Any) -> None:
    """Add entries to ``writes``, and take them out again if the write is undone."""
    guard, index = active_guard(), len(writes)

    def undo() -> None:
        # A commit that failed may have stored it all the same.
        if guard is None or not guard.committing:
            del writes[index:]

    writes.extend(entries)
    _current_work(session).on_undo.append(undo)


def _ledger(session: Session) -> _Ledger:
    if _KEY not in session.info:
        session.info[_KEY] = _Ledger()
        event.listen(session, "after_flush", _after_flush)
        event.listen(session, "after_transaction_end", _after_end)
        compat.wrap_session_event(session, "before_commit", _around_before_commit)
        compat.wrap_session_event(session, "after_commit", _around_after_commit)

    ledger: _Ledger = session.info[_KEY]
    return ledger


def _current_work(session: Session) -> _Work:
    return _ledger(session).work.setdefault(session.get_nested_transaction(), _Work())


def _after_flush(session: Session, context: object) -> None:
    # Rows may be large, so they are held only if somebody will ask for them.
    if _ledger(session).recording and session.dispatch.before_commit:
        _current_work(session).flushed.extend(
            (change, row) for change in _CHANGES for row in getattr(session, change)
        )


def _around_before_commit(session: Session, fire: Callback) -> None:
    ledger, nested = _ledger(session), session.get_nested_transaction()

    if nested in ledger.own_savepoints:
        return

    if ledger.lost is not None:
        raise lost_error(ledger.lost) from ledger.lost

    if nested is not None or not (flushed := _current_work(session).flushed):
        fire()
        return

    changes = _net_changes(session, flushed)
    compat.forget_tracked_inserts(session, changes["new"])

    with compat.showing_changes(session, changes):
        fire()


def _net_changes(
    session: Session, flushed: list[tuple[str, Any]]
) -> dict[str, IdentitySet]:
    """Return the rows by change, as if they had all waited for one flush."""
    new, dirty, deleted = (
        IdentitySet(row for kind, row in flushed if kind == change)
        for change in _CHANGES
    )
    kept = IdentitySet(row for row in new | dirty if _reload(session, row))
    return {"new": new & kept, "dirty": kept - new, "deleted": deleted - new}


def _reload(session: Session, row: Any) -> bool:
    """Load what has expired, as no listener can after the commit. False if deleted."""
    state = sa.inspect(row)

    if not state.persistent or row in session.deleted:
        return False

    try:
        for name in state.expired_attributes & set(state.mapper.column_attrs.keys()):
            getattr(row, name)
    except sa.orm.exc.ObjectDeletedError:  # By a cascade in the database.
        return False

    return True


def _around_after_commit(session: Session, fire: Callback) -> None:
    ledger, nested = _ledger(session), session.get_nested_transaction()
    work = ledger.work.pop(nested, None) or _Work()

    if nested is None:
        ledger.due += work.on_commit
    else:
        parent = nested.parent

        while parent is not None and not parent.nested:
            parent = parent.parent

        outer = ledger.work.setdefault(parent, _Work())
        outer.on_commit += work.on_commit
        outer.on_undo += work.on_undo
        outer.flushed += work.flushed

    if nested not in ledger.own_savepoints:
        fire()

    # Inside 'with session.begin()' nothing can be loaded after the commit, so this is
    # the last moment at which the rows are readable.
    if nested is None and (root := session.get_transaction()) is not None:
        if root.origin is SessionTransactionOrigin.BEGIN:
            _run_due(session)


def _after_end(session: Session, ended: SessionTransaction) -> None:
    ledger, is_root = _ledger(session), ended.parent is None

    if (work := ledger.work.pop(None if is_root else ended, None)) is not None:
        for undo in reversed(work.on_undo):
            undo()

    if is_root:
        ledger.lost = None
        _run_due(session)

        if ledger.route is not None:
            route, ledger.route = ledger.route, None
            del vars(session)["get_bind"]

            if session.get_bind != route:  # The app had set it on this instance.
                vars(session)["get_bind"] = route


def _run_due(session: Session) -> None:
    ledger = _ledger(session)
    callbacks, ledger.due = ledger.due, []

    if callbacks:
        run_callbacks(callbacks, None if session.in_transaction() else session)
