"""Callbacks that run once a session's work has been committed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from .database import Database
from .transaction import active_transaction, run_callbacks
from .write_watch import discards_commits

_CALLBACKS = "questpie_mcp.after_commit"


def after_commit(session: Session, callback: Callable[[], object]) -> None:
    """Run ``callback`` once the session's current work is committed, by any code."""
    if discards_commits():
        return

    if _CALLBACKS not in session.info:
        session.info[_CALLBACKS] = {}
        event.listen(session, "after_commit", _promote_callbacks)
        event.listen(session, "after_transaction_end", _finish_transaction)

    session.info[_CALLBACKS].setdefault(_innermost(session), []).append(callback)


def after_call(database: Database, callback: Callable[[], object]) -> None:
    """Run ``callback`` once the whole call is committed, or at a view's commit."""
    if discards_commits():
        return

    transaction, session = active_transaction(), database.existing_session()

    if transaction is None:
        after_commit(database.session(), callback)
    elif session is not None and session.in_nested_transaction():
        # It belongs to one write, which may be undone while the call goes on.
        after_commit(session, partial(transaction.callbacks.append, callback))
    else:
        transaction.callbacks.append(callback)


def _innermost(session: Session) -> SessionTransaction:
    return (
        session.get_nested_transaction() or session.get_transaction() or session.begin()
    )


def _promote_callbacks(session: Session) -> None:
    """Move a committed savepoint's callbacks to its parent, and the root's to None."""
    waiting, committed = session.info[_CALLBACKS], _innermost(session)
    parent = committed.parent

    while parent is not None and parent.parent is not None and not parent.nested:
        parent = parent.parent

    waiting.setdefault(parent, []).extend(waiting.pop(committed, ()))

    # Inside 'with session.begin()' nothing can be loaded after the commit, so this is
    # the last moment at which the rows are readable.
    if committed.origin is SessionTransactionOrigin.BEGIN:
        _run_callbacks(session)


def _finish_transaction(session: Session, ended: SessionTransaction) -> None:
    session.info[_CALLBACKS].pop(ended, None)

    if ended.parent is None:
        _run_callbacks(session)


def _run_callbacks(session: Session) -> None:
    callbacks = session.info[_CALLBACKS].pop(None, ())
    run_callbacks(callbacks, None if session.in_transaction() else session)
