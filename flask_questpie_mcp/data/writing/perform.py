"""Run a collection's ``perform`` function in place of the plain ORM operation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from ...errors import ConfigurationError
from ..access.visibility import CallerView
from ..db.app_session import deferring_commits
from .instances import keep_nulls


def perform(view: CallerView, row: Any, action: str) -> Any:
    # The write has such a block too, but a rollback must stop it here.
    with deferring_commits(view.session):
        return view.entity.declared.perform[action](row, view.ctx)


def perform_save(
    view: CallerView, row: Any, values: Mapping[str, Any], action: str
) -> Any:
    """Create or update a row through ``perform``. Return the row that it stored."""
    session, creating = view.session, not sa.inspect(row).has_identity

    # Only now, or the app's code would find SQL expressions in place of None.
    def before_flush(*args: object) -> None:
        if row in session:
            keep_nulls(view, row, pending, creating)
            pending.clear()

    pending = dict(values)
    sa.event.listen(session, "before_flush", before_flush)

    try:
        returned = perform(view, row, action)
        session.flush()
    finally:
        sa.event.remove(session, "before_flush", before_flush)

    for each in (row, returned) if creating else (row,):
        if isinstance(each, view.entity.model) and sa.inspect(each).persistent:
            return each

    raise ConfigurationError(
        f"'perform' of {view.entity.declared} did not store the row to {action}. Add"
        " it to the call's session, or for 'create', return the row that was added."
    )
