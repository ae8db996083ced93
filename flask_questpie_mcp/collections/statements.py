"""Keep a collection's statements, so that SQLAlchemy need not build and hash them.

Start at :func:`filtered`. A statement is built from the *shape* of its filters: their
fields, operators and logic. The values are bound when it runs, and rules still run for
every request.

Nothing that is kept may depend on a caller or on the time. So a statement is built anew
if it holds any SQL that the app's code made: a rule's condition, a query's filter, a
hybrid, or a comparator's test. The same goes for a session with a ``do_orm_execute``
listener, which may read the values off the statement.

Each SELECT that a caller's arguments or a rule have a part in runs through
:func:`execute` or :func:`select_columns`. It gets the loader criteria that the app has
for any model in it, and is compiled into the collections' own cache, which is limited
in bytes. The engine's is limited by count, so callers could fill it with large
statements, and push out those of the site.

A SELECT of columns skips the ORM's loading, where that changes nothing.
``Session.execute`` takes each row apart and builds it again, which for a page of plain
values costs as much as the query. The session's connection compiles the same SQL, and
is in the same transaction.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from types import MethodType
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session

from .. import compat
from .access import CallerView
from .dialects import Parameter, bound_value, takes_parameter
from .entities import Entity
from .fields import Field
from .filter_sql import (
    And,
    Comparison,
    Constant,
    Criterion,
    Node,
    Not,
    NotTrue,
    Or,
    Related,
    compile_criteria,
    with_listeners_criteria,
)
from .kinds import NULL_TESTS

T = TypeVar("T")

#: A node's class, followed by what it takes to build the node without its values.
_Shape = tuple[Any, ...]
Parameters = dict[str, Any]

#: A larger filter is unlikely to be sent again.
_MAX_NODES = 64
#: The memory that a statement takes for each of its columns, and nodes of its filters.
_PART_BYTES = 4 << 10
_COMPUTE = attrgetter("compute")


class OuterSelect(sa.Select[Any]):
    """Selects from a subquery that has all of the conditions, the app's among them.

    A listener that goes by ``bind_mapper`` would add its own here too. That would join
    the model's table to every row, and repeat it.
    """

    inherit_cache = True

    def where(self, *conditions: Any, **values: Any) -> Any:
        return self

    filter = filter_by = where


class _Uncacheable(Exception):
    """The SQL depends on more than the filter's shape, or is too large to keep."""


def can_keep(fields: Iterable[Field]) -> bool:
    """Whether SQL that selects or sorts by these fields serves other requests."""
    return not any(map(_COMPUTE, fields))


def cached_plan(
    view: CallerView, key: Hashable, parts: int, build: Callable[[], T]
) -> T:
    """Return the exposure's prebuilt SQL for ``key``, building it on first use.

    :param parts: How many columns and conditions it has.
    """
    statements, key = view.entity.statements, (view.exposure, view.dialect.name, key)
    plan: T | None = statements.get(key)

    if plan is None:
        plan = build()
        statements.put(key, plan, (parts + 1) * _PART_BYTES)

    return plan


def filtered(
    view: CallerView,
    key: Hashable | None,
    criteria: Sequence[Criterion],
    build: Callable[..., sa.Select[Any]],
    width: int = 1,
    dialect: sa.Dialect | None = None,
) -> tuple[sa.Select[Any], Parameters]:
    """Return ``build(*conditions)``, and the parameters to run it with.

    :param key: Identifies all that ``build`` adds to the conditions. ``None`` if that
        depends on the request.
    :param width: How many columns ``build`` selects.
    :param dialect: For a statement on another collection, that of its database.
    """
    dialect = dialect or view.dialect
    split = None if key is None else _split(view, criteria, dialect)

    if split is None:
        return build(*compile_criteria(criteria, dialect)), {}

    shapes, splitter = split

    def build_from_shapes() -> sa.Select[Any]:
        return build(*compile_criteria(map(_node, shapes), dialect))

    statement = cached_plan(
        view, (key, shapes), splitter.count + width, build_from_shapes
    )
    return statement, splitter.parameters


def is_own_sql(view: CallerView, criterion: Criterion) -> bool:
    """Whether it is known to hold no SQL that the app's code made."""
    return _split(view, [criterion], view.dialect) is not None


def _split(
    view: CallerView, criteria: Sequence[Criterion], dialect: sa.Dialect
) -> tuple[tuple[_Shape, ...], _Splitter] | None:
    """Return the filters' shapes and values, if their statement may be kept."""
    for each in criteria:
        if isinstance(each, sa.ColumnElement):
            return None

    # A listener may read the values off the statement, to cache or route by them.
    if view.session.dispatch.do_orm_execute:
        return None

    splitter = _Splitter(dialect)

    try:
        return tuple(map(splitter.shape, criteria)), splitter
    except _Uncacheable:
        return None


class _Splitter:
    """Separates filters into their shapes and their values."""

    def __init__(self, dialect: sa.Dialect) -> None:
        self.parameters: Parameters = {}
        self.count = 0
        self._dialect = dialect

    def shape(self, node: Criterion) -> _Shape:
        self.count += 1

        if self.count > _MAX_NODES:
            raise _Uncacheable

        match node:
            case Comparison() if node.field.is_plain:
                return Comparison, node.field, node.operator, self._parameter(node)
            case And() | Or():
                return type(node), *map(self.shape, node.members)
            case Not() | NotTrue():
                return type(node), self.shape(node.inner)
            case Constant():
                return Constant, node.value
            case Related() if not node.visible():
                return Related, node.hop, self.shape(node.inner)

        raise _Uncacheable

    def _parameter(self, node: Comparison) -> str | None:
        field, operator, value = node.field, node.operator, node.value

        if operator in NULL_TESTS:
            return None

        if not takes_parameter(operator, value, self._dialect):
            raise _Uncacheable

        # 'is_stored_data_error' knows an operand by SQLAlchemy's prefix, 'param_'.
        name = f"param_questpie_mcp_{len(self.parameters)}"
        self.parameters[name] = bound_value(field, operator, value, self._dialect)
        return name


def _node(shape: _Shape) -> Node:
    """Return the filter of this shape, with a parameter in place of each value."""
    kind, *parts = shape
    node: Node

    if kind is Comparison:
        field, operator, name = parts
        node = Comparison(field, operator, name and Parameter(name))
    elif kind in (And, Or):
        node = kind(tuple(map(_node, parts)))
    elif kind is Related:
        node = Related(parts[0], tuple, _node(parts[1]))
    elif kind is Constant:
        node = Constant(parts[0])
    else:
        node = kind(_node(parts[0]))

    return node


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
