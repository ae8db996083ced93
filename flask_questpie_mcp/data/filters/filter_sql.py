"""A parsed filter, and the SQL condition that it compiles to.

For a given row, a node is true, false or unknown. The condition holds exactly where the
node is true. Negation is pushed down to the leaves, because ``EXISTS`` has no unknown:
``NOT EXISTS`` around an unknown test would be true.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ..columns.value_kinds import ARRAY_TESTS
from ..db.comparisons import Condition, compare, is_null, matches, one_of
from ..mapping.fields import Field
from .relation_hops import Alias, Hop

_ARRAY_SQL = dict(zip(ARRAY_TESTS, ("@>", "<@", "&&"), strict=True))


@dataclass(frozen=True)
class Constant:
    """The same for every row. ``None`` is unknown."""

    value: bool | None


@dataclass(frozen=True)
class Comparison:
    """A test of one field. Only nodes of this kind hold the filter's values."""

    field: Field
    operator: str
    value: Any = None


@dataclass(frozen=True)
class And:
    members: tuple[Node, ...]


@dataclass(frozen=True)
class Or:
    members: tuple[Node, ...]


@dataclass(frozen=True)
class Not:
    """SQL's ``NOT``: unknown stays unknown."""

    inner: Node


@dataclass(frozen=True)
class NotTrue:
    """SQL's ``IS NOT TRUE``: unknown becomes true."""

    inner: Node


@dataclass(frozen=True)
class Related:
    """``inner``, evaluated on the related rows.

    For a to-one relation it is that row's result, and unknown if there is no row. For a
    to-many relation it is the ``OR`` of their results.
    """

    hop: Hop
    #: Returns the conditions without which a related row counts as absent.
    visible: Callable[[], Sequence[Condition]]
    inner: Node


Node = Constant | Comparison | And | Or | Not | NotTrue | Related
#: What a row must meet: a filter that is not compiled yet, or SQL.
Criterion = Node | Condition


def all_of(nodes: Sequence[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else And(tuple(nodes))


def compile_criteria(
    criteria: Iterable[Criterion], dialect: sa.Dialect
) -> list[Condition]:
    return [
        compile_filter(each, dialect) if isinstance(each, Node) else each
        for each in criteria
    ]


def compile_filter(node: Node, dialect: sa.Dialect) -> Condition:
    """Return the condition that holds for the rows where the node is true."""
    condition = _where(node, True, None, dialect)

    if isinstance(condition, bool):
        return sa.true() if condition else sa.false()

    return condition


def _where(
    node: Node, wanted: bool, alias: Alias | None, dialect: sa.Dialect
) -> Condition | bool:
    """Match the rows where the node has this value. A bool means all rows or none."""
    match node:
        case Comparison():
            return _comparison(node, wanted, alias, dialect)
        case And(members) | Or(members):
            parts = [_where(member, wanted, alias, dialect) for member in members]
            return _join(parts, need_all=isinstance(node, And) is wanted)
        case Constant(value):
            return value is wanted
        case Not(inner):
            return _where(inner, not wanted, alias, dialect)
        case NotTrue(inner):
            true = _where(inner, True, alias, dialect)
            return _complement(true) if wanted else true
        case Related():
            return _related(node, wanted, alias, dialect)


def _related(
    node: Related, wanted: bool, alias: Alias | None, dialect: sa.Dialect
) -> Condition | bool:
    inner = _where(node.inner, wanted, node.hop.target(alias), dialect)

    if wanted or not node.hop.many:
        return _exists(node, alias, inner)

    # If a missing value keeps every related row from passing, then having no related
    # rows must not be a way to pass.
    if inner is False and _has_unknown(node.inner):
        return False

    return _complement(_exists(node, alias, _complement(inner)))


def _exists(
    node: Related, alias: Alias | None, inner: Condition | bool
) -> Condition | bool:
    if isinstance(inner, bool):
        return inner and node.hop.exists(alias, node.visible())

    return node.hop.exists(alias, node.visible(), inner)


def _has_unknown(node: Node) -> bool:
    match node:
        case And(members) | Or(members):
            return any(map(_has_unknown, members))
        case Not(inner) | NotTrue(inner) | Related(inner=inner):
            return _has_unknown(inner)

    return isinstance(node, Constant) and node.value is None


def _join(parts: Iterable[Condition | bool], need_all: bool) -> Condition | bool:
    conditions = []

    for part in parts:
        if not isinstance(part, bool):
            conditions.append(part)
        elif part is not need_all:
            return part

    if len(conditions) > 1:
        return sa.and_(*conditions) if need_all else sa.or_(*conditions)

    return conditions[0] if conditions else need_all


def _complement(condition: Condition | bool) -> Condition | bool:
    """The rows for which the condition is false or unknown."""
    if isinstance(condition, bool):
        return not condition

    # Query planners recognise NOT EXISTS as an anti-join.
    if isinstance(condition, sa.Exists):
        return ~condition

    return sa.Grouping(condition).is_not(sa.true())


def _comparison(
    node: Comparison, wanted: bool, alias: Alias | None, dialect: sa.Dialect
) -> Condition:
    field = node.field

    if alias is not None:
        # A hybrid's SQL may name the model itself, and so escape the alias.
        if field.column is None:
            return alias.matches(_comparison(node, wanted, None, dialect))

        field = field.with_sql(alias.value_of(field))

    condition = _test(field, node.operator, node.value, dialect)
    return condition if wanted else ~condition


def _test(field: Field, name: str, value: Any, dialect: sa.Dialect) -> Condition:
    if name in ("isNull", "isNotNull"):
        return is_null(field) if name == "isNull" else ~is_null(field)

    if name == "in":
        return one_of(field, value, dialect)

    if name in ("like", "ilike"):
        return matches(field, value, name == "ilike", dialect)

    if name in _ARRAY_SQL:
        column: sa.ColumnElement[Any] = field.expression
        return column.bool_op(_ARRAY_SQL[name])(sa.literal(value, column.type))

    return compare(field, name, value, dialect)
