"""Keeps a collection's statements, so that SQLAlchemy need not build and hash them.

A statement is built from the *shape* of its filters: their fields, operators and logic.
The values are bound when it runs, and rules still run for every request.

Nothing that is kept may depend on a caller or on the time. So a statement is built anew
if it holds any SQL that the app's code made: a rule's condition, a query's filter, a
hybrid, or a comparator's test.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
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
from ..mapping.fields import Field

T = TypeVar("T")

#: A node's class, followed by what it takes to build the node without its values.
_Shape = tuple[Any, ...]
Parameters = dict[str, Any]

#: A larger filter is unlikely to be sent again.
_MAX_NODES = 64
#: The memory that a statement takes for each of its columns, and nodes of its filters.
_PART_BYTES = 4 << 10
_COMPUTE = attrgetter("compute")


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
) -> tuple[sa.Select[Any], Parameters]:
    """Return ``build(*conditions)``, and the parameters to run it with.

    :param key: Identifies all that ``build`` adds to the conditions. ``None`` if that
        depends on the request.
    :param width: How many columns ``build`` selects.
    """
    dialect = view.dialect
    split = None if key is None else _split(view, criteria)

    if split is None:
        return build(*compile_criteria(criteria, dialect)), {}

    shapes, splitter = split

    def build_from_shapes() -> sa.Select[Any]:
        return build(*compile_criteria(map(_node, shapes), dialect))

    statement = cached_plan(
        view, (key, shapes), splitter.count + width, build_from_shapes
    )
    return statement, splitter.parameters


def _split(
    view: CallerView, criteria: Sequence[Criterion]
) -> tuple[tuple[_Shape, ...], _Splitter] | None:
    """Return the filters' shapes and values, if their statement may be kept."""
    for each in criteria:
        if isinstance(each, sa.ColumnElement):
            return None

    # A listener may read the values off the statement, to cache or route by them.
    if view.session.dispatch.do_orm_execute:
        return None

    splitter = _Splitter(view.dialect)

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
