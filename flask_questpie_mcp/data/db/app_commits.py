"""Keep the app's own ``commit()`` and ``rollback()`` from ending a transaction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.orm import Session

from .transaction import forbid_commit, rolled_back_error


@contextmanager
def deferring_commits(session: Session) -> Iterator[None]:
    """In the block, ``commit()`` only flushes, and ``rollback()`` fails the call.

    The error waits for the block's end, so that the usual ``except: rollback()``
    followed by ``raise`` or ``abort()`` keeps its own. Catching it doesn't save the
    call, since the app meant to undo all of its work so far.
    """
    rolled_back = False

    def rollback() -> None:
        nonlocal rolled_back
        rolled_back = True
        forbid_commit(session)

    # 'close()' and 'scoped_session.remove()' roll back too.
    replaced = {"commit": session.flush, "rollback": rollback, "close": rollback}
    attributes = vars(session)
    outer = {name: attributes[name] for name in replaced if name in attributes}
    attributes.update(replaced)

    try:
        yield
    except InvalidRequestError:  # After a failed flush, the session is unusable.
        if not rolled_back:
            raise
    finally:
        for name in replaced:
            del attributes[name]

        attributes.update(outer)

    if rolled_back:
        raise rolled_back_error()
