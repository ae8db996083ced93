"""Transactions on sign-in's tables, for its own views."""

from __future__ import annotations

from contextlib import AbstractContextManager

import sqlalchemy as sa

from ..server.state import State


def begin(state: State, *tables: sa.Table) -> AbstractContextManager[sa.Connection]:
    """Begin a transaction, after the app's session has given back its connection.

    The user loader took that one. Requests that each held it while waiting for a second
    could drain the pool.
    """
    state.database.return_connection()
    return state.tables.begin(*tables)
