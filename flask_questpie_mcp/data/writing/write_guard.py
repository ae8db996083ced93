"""Fail a flush that changes more rows than it named.

A model's key need not be unique in its table, as with a ``primary_key`` that only the
mapper has. A hidden row could then share the key of the one that a caller deletes, and
SQLAlchemy would only warn.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from ... import compat
from ..access.visibility import CallerView


@contextmanager
def row_count_guard(view: CallerView) -> Iterator[None]:
    connection = view.connection()

    # A hook may write through 'ctx.collections' inside another write.
    if sa.event.contains(connection, "after_execute", _check_row_count):
        yield
        return

    sa.event.listen(connection, "after_execute", _check_row_count)

    try:
        yield
    finally:
        sa.event.remove(connection, "after_execute", _check_row_count)


def _check_row_count(
    connection: sa.Connection,
    statement: Any,
    rows: Sequence[Any],
    row: Any,
    options: Mapping[str, Any],
    result: sa.CursorResult[Any],
) -> None:
    named = len(rows) or 1

    if (
        isinstance(statement, sa.Update | sa.Delete)
        and compat.is_flush_statement(connection, options)
        and result.rowcount > named
    ):
        raise RuntimeError(
            f"A write to {named} row(s) of '{statement.table}' matched"
            f" {result.rowcount}, so it is rolled back. The model's primary key is not"
            " unique in that table. Add a unique constraint."
        )
