"""Transactions on sign-in's tables, for its own views."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from ..server.state import Endpoint
from ..tables.storage import as_tool_errors


@contextmanager
def begin(endpoint: Endpoint, *tables: sa.Table) -> Iterator[sa.Connection]:
    """Begin a transaction, after the app's session has given back its connection.

    The user loader took that one. Requests that each held it while waiting for a second
    could drain the pool.
    """
    endpoint.database.return_connection()

    with as_tool_errors("busy"), endpoint.tables.begin(*tables) as connection:
        yield connection
