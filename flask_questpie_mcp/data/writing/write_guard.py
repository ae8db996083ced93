"""What surrounds every write, so that it is stored whole or fails with a reason."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError, SQLAlchemyError

from ... import compat
from ...errors import ToolError
from ..access.visibility import CallerView
from ..db.app_session import savepoint, use_primary
from ..db.error_codes import duplicated_columns, first_cause, public_failure
from ..db.locks import lock_database
from ..db.transaction import require_writable
from .write_data import assigned_names


@contextmanager
def atomic(view: CallerView) -> Iterator[None]:
    """Undo the block's changes if it raises.

    A handler may catch the error and go on to commit, and a row that its rule refused
    must not be stored then. Nor may a hook commit the row before its rule is checked.
    """
    require_writable()
    use_primary(view.session)

    try:
        # Connect first, or the savepoint would begin the transaction as a
        # 'with session.begin()' does, after which hooks can't load their row.
        lock_database(connection := view.connection())

        with savepoint(view.session), _counting_rows(connection):
            yield
    except SQLAlchemyError as e:
        cause = first_cause(e)

        if public := _duplicate_error(view, cause) or public_failure(cause):
            raise public from e

        raise


def _duplicate_error(view: CallerView, error: BaseException) -> ToolError | None:
    """Name the fields of a violated unique key, but only those the caller may write."""
    # An app's own savepoint or flush may have left the session unusable.
    if not isinstance(error, IntegrityError) or not view.session.is_active:
        return None

    mapper: Any = view.entity.mapper
    taken = {
        (table, name)
        for table in mapper.tables
        for name in duplicated_columns(error, table, view.connection())
    }
    assigned = assigned_names(view)
    paths = [
        f"data.{name}"
        for name, field in view.writable().items()
        if field.column is not None
        and (field.column.table, field.column.name) in taken
        and field.attribute not in assigned
    ]

    if not paths:
        return None

    values = "this value" if len(paths) == 1 else "these values"
    text = f"{', '.join(paths)}: A record with {values} already exists."
    return ToolError(text, "conflict")


@contextmanager
def _counting_rows(connection: sa.Connection) -> Iterator[None]:
    """Fail a flush that changes more rows than it named.

    A model's key need not be unique in its table, as with a ``primary_key`` that only
    the mapper has. A hidden row could then share the key of the one that a caller
    deletes, and SQLAlchemy would only warn.
    """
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
