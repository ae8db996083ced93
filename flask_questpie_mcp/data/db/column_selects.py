"""Runs a SELECT of columns without the ORM's loading, where that changes nothing.

``Session.execute`` takes each row apart and builds it again, which for a page of plain
values costs as much as the query. The session's connection compiles the same SQL, and
is in the same transaction.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Session

from ...compat import BY_POSITION


def select_columns(
    session: Session,
    mapper: Mapper[Any],
    statement: sa.Select[Any],
    parameters: Mapping[str, Any] | None,
) -> Sequence[sa.Row[Any]]:
    """Return the rows of a statement that selects no instances, to read by position."""
    bind = {"mapper": mapper, "clause": statement}

    if _needs_session(session):
        return session.execute(statement, parameters, bind_arguments=bind).all()

    connection = session.connection(bind)
    return connection.execute(
        statement, parameters, execution_options=BY_POSITION
    ).all()


def _needs_session(session: Session) -> bool:
    """Whether the app has a say in how statements run, or has changes to flush."""
    return bool(
        session.dispatch.do_orm_execute
        or not _is_stock(session.execute)
        or getattr(session, "execution_options", None)  # New in SQLAlchemy 2.1.
        or session.new
        or session.deleted
        or session.identity_map.check_modified()
    )


def _is_stock(execute: Any) -> bool:
    """Whether it is SQLAlchemy's own method. A wrapper copies names, not globals."""
    return (
        type(execute) is MethodType
        and getattr(execute, "__globals__", {}).get("__name__") == Session.__module__
    )
