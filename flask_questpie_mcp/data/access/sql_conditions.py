"""Check the SQL condition that a rule returned, and isolate it from its statement."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, QueryableAttribute, Session
from sqlalchemy.sql import operators, visitors
from sqlalchemy.sql.elements import Grouping

from ... import compat
from ...auth.truth_tests import MissingValueTest

_EMPTY = (
    "SQL with an empty 'or_()', 'and_()' or 'text()', which SQLAlchemy leaves out (for"
    " a list that may be empty, use 'in_' or 'or_(false(), *conditions)')"
)


class UnsafeCondition(Exception):
    """A rule's result could admit rows that its author did not mean to.

    The message completes "The rule returned ...".
    """


def checked_condition(
    condition: Any, mapper: Mapper[Any], get_session: Callable[[], Session]
) -> sa.ColumnElement[bool]:
    """Return a condition that is safe to use, or raise :class:`UnsafeCondition`."""
    if isinstance(condition, QueryableAttribute):
        condition = condition.__clause_element__()

    if not isinstance(condition, sa.BinaryExpression) and not isinstance(
        condition.type, (sa.Boolean, sa.types.NullType)
    ):
        raise UnsafeCondition("SQL that is a value, not a condition")

    elements = _elements(condition)

    if _are_plain(elements, mapper.persist_selectable):
        plain: sa.ColumnElement[bool] = condition
        return plain

    # Another table would be joined to every row, and one match would allow them all.
    if not uses_only_own_table(condition, mapper):
        raise UnsafeCondition(
            "SQL that names another table outside a subquery (use 'has', 'any' or"
            " 'in_')"
        )

    condition = missing_as_unknown(condition)
    has_text, subqueries = False, []

    for element in elements:
        kind = element.__visit_name__

        if kind == "column":
            has_text = has_text or (element.is_literal and _is_text(element))
        elif kind == "select":
            subqueries.append(element)
        elif kind == "expression_clauselist" and not element.clauses:
            raise UnsafeCondition(_EMPTY)
        elif kind == "textclause":
            if not element.text.strip():
                raise UnsafeCondition(_EMPTY)

            has_text = has_text or _is_text(element)

    if has_text:
        condition = _parenthesise(condition)

    # Loader criteria come from this event, so without a listener there are none.
    if subqueries and get_session().dispatch.do_orm_execute:
        if any(_unfiltered_sources(select, mapper) for select in subqueries):
            visit = partial(_apply_loader_criteria, mapper)
            condition = visitors.cloned_traverse(condition, {}, {"select": visit})

    checked: sa.ColumnElement[bool] = condition
    return checked


def missing_as_unknown(sql: Any) -> Any:
    """Make each comparison with a value that turned out to be ``None`` unknown."""
    if not any(isinstance(each, MissingValueTest) for each in _elements(sql)):
        return sql

    def visit_unary(unary: Any) -> None:
        # Not a bare NULL, since a subquery may take its FROM from this column.
        if isinstance(unary, MissingValueTest):
            unary.element = Grouping(unary.element).bool_op("=")(sa.null())

    return visitors.cloned_traverse(sql, {}, {"unary": visit_unary})


def uses_only_own_table(condition: sa.ColumnElement[Any], mapper: Mapper[Any]) -> bool:
    own = mapper.persist_selectable

    for source in compat.from_objects(condition):
        if source is not own and not own.is_derived_from(source):
            return False

    return True


def defines_names(condition: sa.ColumnElement[Any]) -> bool:
    """Whether it names a CTE or a parameter, as another rule's condition might too.

    Two such conditions can't share a statement: SQLAlchemy refuses two CTEs of one
    name, and gives two parameters of one name the same value.
    """
    return any(
        isinstance(element, sa.CTE)
        or (isinstance(element, sa.BindParameter) and not element.unique)
        for element in _elements(condition)
    )


def with_own_names(condition: Any, suffix: str) -> Any:
    """Add a suffix to the names that it defines, so that it can share a statement."""
    if not defines_names(condition):
        return condition

    def visit_parameter(parameter: Any) -> None:
        # One without a value gets it by name, from a listener of the app's.
        if not parameter.unique and not parameter.required:
            parameter.key += suffix

    def visit_cte(cte: Any) -> None:
        cte.name += suffix

    visit = {"bindparam": visit_parameter, "cte": visit_cte}
    return visitors.cloned_traverse(condition, {}, visit)


def _are_plain(elements: list[Any], table: Any) -> bool:
    """Whether they are only operators, values and the table's columns, as most are."""
    for element in elements:
        kind = element.__visit_name__

        if kind == "column":
            if element.table is not table or element.is_literal:
                return False
        elif kind == "expression_clauselist":
            if not element.clauses:
                return False
        elif kind not in ("binary", "bindparam"):
            return False

    return True


def _elements(condition: Any) -> list[Any]:
    """Like ``visitors.iterate``, but several times faster on a typical rule."""
    found = [condition]

    for element in found:
        kind = element.__visit_name__

        if kind == "binary":
            found += element.left, element.right
        elif kind == "expression_clauselist":
            found += element.clauses
        elif kind not in ("column", "bindparam", "table"):
            found += element.get_children()

    return found


def _is_text(element: Any) -> bool:
    if isinstance(element, sa.ColumnClause):
        return element.is_literal and element.name not in ("*", "1")

    return isinstance(element, sa.TextClause)


def _parenthesise(condition: Any) -> Any:
    """Keep an ``OR`` in literal SQL from reaching the conditions around it."""

    def group(element: Any) -> Any:
        return Grouping(element) if any(map(_is_text, _elements(element))) else element

    def visit_list(clauses: Any) -> None:
        if isinstance(clauses, sa.BooleanClauseList):
            clauses.clauses = tuple(map(group, clauses.clauses))

    def visit_unary(unary: Any) -> None:
        if unary.operator is operators.inv:
            unary.element = group(unary.element)

    def visit_select(select: sa.Select[Any]) -> None:
        compat.set_where(select, [group(each) for each in compat.where_of(select)])

    visit: dict[str, Callable[[Any], None]] = {
        "expression_clauselist": visit_list,
        "unary": visit_unary,
        "select": visit_select,
    }
    return Grouping(visitors.cloned_traverse(condition, {}, visit))


def _apply_loader_criteria(own: Mapper[Any], select: sa.Select[Any]) -> None:
    """Require each row of a subquery to be among those that the ORM would select."""
    conditions = list(compat.where_of(select))

    for source, mapper in _unfiltered_sources(select, own):
        columns = list(mapper.local_table.primary_key) or mapper.primary_key
        inner = [mapper.get_property_by_column(c).key for c in columns]
        visible = sa.select(*(getattr(mapper.class_, key) for key in inner))
        key: list[Any] = [source.corresponding_column(c) for c in columns]  # type: ignore[arg-type]
        outer = key[0] if len(key) == 1 else sa.tuple_(*key)
        conditions.append(outer.in_(visible.correlate(None)))

    compat.set_where(select, conditions)


def _unfiltered_sources(
    select: sa.Select[Any], own: Mapper[Any]
) -> list[tuple[sa.FromClause, Mapper[Any]]]:
    """Return the mapped tables of a subquery to which loader criteria may not apply.

    SQLAlchemy applies them to the models that a statement selects. That leaves out one
    that is only in WHERE, and the plain tables and aliases of ``has()`` and ``any()``.
    """
    found = []

    for source in compat.sources_without_entity(select):
        table = source.element if isinstance(source, sa.Alias) else source

        if source in own.tables:
            continue

        mappers = [m for m in own.registry.mappers if m.local_table is table]
        # With single-table inheritance, the condition says which class is meant.
        named = [m for m in compat.mappers_in_where(select) if m in mappers]

        if mapper := next(iter(named or [m for m in mappers if not m.single]), None):
            found.append((source, mapper))

    return found
