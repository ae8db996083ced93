"""Keeps a collection's statements, so that SQLAlchemy need not build and hash them.

A statement is built from the *shape* of its filters: their fields, operators and logic.
The values are bound when it runs. So nothing that is kept depends on a caller, and
rules still run for every request.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from ..access.visibility import CallerView
from ..columns.value_kinds import NULL_TESTS
from ..db.comparisons import Parameter, bound_value, takes_parameter
from ..filters.filter_sql import (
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
)

T = TypeVar("T")

#: A node's class, followed by what it takes to build the node without its values.
_Shape = tuple[Any, ...]
Parameters = dict[str, Any]

#: Callers choose the columns, the sort and the filter, so the choices are unbounded.
_MAX_PLANS = 128
#: With the limit above, this bounds the memory that callers can make a process keep.
_MAX_NODES = 64


class _Uncacheable(Exception):
    """The SQL depends on more than the filter's shape, or is too large to keep."""


def cached_plan(view: CallerView, key: Hashable, build: Callable[[], T]) -> T:
    """Return the exposure's prebuilt SQL for ``key``, building it on first use."""
    plans = view.exposure.plans
    plan: T | None = plans.get(key)

    if plan is None:
        if len(plans) >= _MAX_PLANS:
            plans.clear()

        plan = plans[key] = build()

    return plan


def filtered(
    view: CallerView,
    key: Hashable | None,
    criteria: Sequence[Criterion],
    build: Callable[..., sa.Select[Any]],
) -> tuple[sa.Select[Any], Parameters]:
    """Return ``build(*conditions)``, and the parameters to run it with.

    :param key: Identifies all that ``build`` adds to the conditions. ``None`` if that
        depends on the caller.
    """
    dialect = view.dialect
    split = None if key is None else _split(view, criteria)

    if split is None:
        return build(*compile_criteria(criteria, dialect)), {}

    shapes, parameters = split

    def build_from_shapes() -> sa.Select[Any]:
        return build(*compile_criteria(map(_node, shapes), dialect))

    statement = cached_plan(view, (dialect.name, key, shapes), build_from_shapes)
    return statement, parameters


def _split(
    view: CallerView, criteria: Sequence[Criterion]
) -> tuple[tuple[_Shape, ...], Parameters] | None:
    """Return the filters' shapes and values, if their statement may be kept."""
    for each in criteria:
        if isinstance(each, sa.ColumnElement):
            return None

    # A listener may read the values off the statement, to cache or route by them.
    if criteria and view.session.dispatch.do_orm_execute:
        return None

    splitter = _Splitter(view.dialect)

    try:
        return tuple(map(splitter.shape, criteria)), splitter.parameters
    except _Uncacheable:
        return None


class _Splitter:
    """Separates filters into their shapes and their values."""

    def __init__(self, dialect: sa.Dialect) -> None:
        self.parameters: Parameters = {}
        self._dialect = dialect
        self._count = 0

    def shape(self, node: Criterion) -> _Shape:
        self._count += 1

        if self._count > _MAX_NODES:
            raise _Uncacheable

        match node:
            case Comparison():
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

        if not takes_parameter(field, operator, value, self._dialect):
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
