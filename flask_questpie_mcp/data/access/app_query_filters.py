"""The filter that an app adds to every ``Query``, usually for soft deletes.

A query class or a ``before_compile`` listener affects only the legacy ``Query``, and
collections use ``select()``. So the app's query is built, and its filter is copied.
"""

from __future__ import annotations

import inspect
from functools import lru_cache
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Query, Session

from ... import compat
from ..mapping.entities import Entity
from .sql_conditions import uses_only_own_table


def query_filter(entity: Entity, session: Session) -> list[sa.ColumnElement[bool]]:
    """Return the conditions that the app's own queries of the entity's model have."""
    return model_filter(entity.mapper, session)


def model_filter(mapper: Mapper[Any], session: Session) -> list[sa.ColumnElement[bool]]:
    """Like :func:`query_filter`, for any model, declared or not."""
    if (query := _app_query(mapper.class_, session)) is None:
        return []

    statement: Any = query.statement
    where = statement.whereclause

    if not compat.has_joins(statement):
        if where is None:
            return []

        if uses_only_own_table(where, mapper):
            return [sa.sql.elements.Grouping(where)]

    names = (mapper.get_property_by_column(column).key for column in mapper.primary_key)
    key = [getattr(mapper.class_, name) for name in names]
    visible = statement.with_only_columns(*key).order_by(None).correlate(None)
    return [(key[0] if len(key) == 1 else sa.tuple_(*key)).in_(visible)]


def uncopied_filter(entity: Entity, session: Session) -> str | None:
    """Describe how the app's queries may filter in a way that can't be copied."""
    if (query := _app_query(entity.model, session)) is None:
        return None

    if compat.has_loader_criteria(query.statement):
        return "get 'with_loader_criteria' from a query class or 'before_compile'"

    for name in compat.QUERY_FETCH_METHODS:
        if getattr(type(query), name) is not getattr(Query, name):
            return f"use the class {type(query).__name__}, which overrides {name!r}"

    return None


def _app_query(model: Any, session: Session) -> Query[Any] | None:
    """Return the query that the app starts from, unless it is known to be plain."""
    query = model.query if _has_own_query(model) else None

    if isinstance(query, Query):
        return query

    query_class = compat.query_class(session)

    if _is_stock(query_class) and not compat.has_compile_listeners(query_class):
        return None

    return cast("Query[Any]", session.query(model))


@lru_cache(maxsize=1024)
def _has_own_query(model: type[Any]) -> bool:
    """Whether ``Model.query`` exists and could differ from ``session.query(Model)``."""
    descriptor = type(inspect.getattr_static(model, "query", None))

    if descriptor.__module__.startswith("flask_sqlalchemy."):
        return not _is_stock(model.query_class)

    return hasattr(descriptor, "__get__")


def _is_stock(query_class: Any) -> bool:
    return query_class is Query or (
        getattr(query_class, "__module__", None) == "flask_sqlalchemy.query"
    )
