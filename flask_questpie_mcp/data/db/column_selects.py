"""Runs each SELECT that a caller's arguments or a rule have a part in.

Each gets the loader criteria that the app has for any model in it, and is compiled into
the collections' own cache. The engine's is limited by count, so callers could fill it
with large statements, and push out those of the site.

A SELECT of columns skips the ORM's loading, where that changes nothing.
``Session.execute`` takes each row apart and builds it again, which for a page of plain
values costs as much as the query. The session's connection compiles the same SQL, and
is in the same transaction.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ... import compat
from ..access.app_query_filters import with_listeners_criteria
from ..mapping.entities import Entity


def execute(
    session: Session,
    entity: Entity,
    statement: sa.Select[Any],
    parameters: Mapping[str, Any] | None = None,
) -> sa.Result[Any]:
    """Run a statement on the entity's rows through the session."""
    if session.dispatch.do_orm_execute:
        statement = with_listeners_criteria(statement, session)

    return session.execute(
        statement,
        parameters,
        execution_options=_cache_option(session.get_bind(entity.mapper), entity),
        bind_arguments={"mapper": entity.mapper, "clause": statement},
    )


def select_columns(
    session: Session,
    entity: Entity,
    statement: sa.Select[Any],
    parameters: Mapping[str, Any] | None = None,
) -> Sequence[sa.Row[Any]]:
    """Return the rows of a statement that selects no instances, to read by position."""
    if _needs_session(session):
        return execute(session, entity, statement, parameters).all()

    connection = session.connection({"mapper": entity.mapper, "clause": statement})
    options = compat.BY_POSITION | _cache_option(connection, entity)
    return connection.execute(statement, parameters, execution_options=options).all()


def count_of(session: Session, entity: Entity) -> sa.Select[Any]:
    """Return the statement that counts an entity's rows."""
    # A listener finds the model by the selected columns. This test is never NULL.
    has_listeners = bool(session.dispatch.do_orm_execute)
    counted = entity.key[0].expression.is_(None) if has_listeners else None
    return sa.select(sa.func.count(counted)).select_from(entity.model)


def _cache_option(bind: sa.Engine | sa.Connection, entity: Entity) -> dict[str, Any]:
    """An app that turns the cache off may have SQL that differs each time."""
    is_on = compat.compiled_cache(bind) is not None
    return {"compiled_cache": entity.statements if is_on else None}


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
