"""Callbacks that run once a session's work has been committed."""

from __future__ import annotations

from collections.abc import Callable

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from ...errors import logger
from .transaction import roll_back, unguarded

_CALLBACKS = "questpie_mcp.after_commit"


def after_commit(session: Session, callback: Callable[[], object]) -> None:
    """Run ``callback`` once the session's work so far is stored, whoever commits it."""
    if _CALLBACKS not in session.info:
        session.info[_CALLBACKS] = {}
        event.listen(session, "after_commit", _promote_callbacks)
        event.listen(session, "after_transaction_end", _finish_transaction)

    session.info[_CALLBACKS].setdefault(_innermost(session), []).append(callback)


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
    can_roll_back = not session.in_transaction()

    # The rows are stored, so their callbacks must run even after the deadline.
    with unguarded():
        for callback in session.info[_CALLBACKS].pop(None, ()):
            try:
                callback()
            except Exception:
                logger.exception("An 'after_commit' hook failed.")

                if can_roll_back:
                    roll_back(session)
