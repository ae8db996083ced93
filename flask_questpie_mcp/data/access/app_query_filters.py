"""The filters that an app adds to its queries of a model, for tenants or soft deletes.

A query class or a ``before_compile`` listener affects only the legacy ``Query``, and
collections use ``select()``. A ``do_orm_execute`` listener often acts only on the
models that a statement selects, which leaves out those that it joins or has in a
subquery. So the app's plain query of the model is built, but never run, and its filter
is copied. That happens on each use, since the filter may depend on the request.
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
    query = _app_query(mapper.class_, session)
    return [] if query is None else _filter_of(query.statement, mapper)


def listener_filter(
    mapper: Mapper[Any], session: Session
) -> list[sa.ColumnElement[bool]]:
    """Return the ``where`` that listeners add, for a model that is not selected."""
    if not session.dispatch.do_orm_execute:
        return []

    return _filter_of(_after_listeners(mapper, session), mapper)


def with_listeners_criteria(
    statement: sa.Select[Any], session: Session
) -> sa.Select[Any]:
    """Add the loader criteria of each model that a statement doesn't begin with."""
    selected = statement.column_descriptions[0]["entity"]

    for mapper in compat.mappers_in(statement):
        if mapper.class_ is not selected:
            criteria = compat.loader_criteria(_after_listeners(mapper, session))
            statement = statement.options(*criteria)

    return statement


def _after_listeners(mapper: Mapper[Any], session: Session) -> sa.Select[Any]:
    # The limit is for a listener that runs statements by its own means.
    return compat.as_listeners_leave(session, sa.select(mapper).limit(0)).limit(None)


def _filter_of(statement: Any, mapper: Mapper[Any]) -> list[sa.ColumnElement[bool]]:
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

    if compat.loader_criteria(query.statement):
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
