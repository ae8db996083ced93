"""Check what a row rule returned, so that it admits only the rows that it meant to.

A **filter** goes through :func:`parse_rule_filter`. It sees the whole model, takes
Python values as they are, and follows SQL's logic: a missing value is unknown, and only
true admits a row. Each value must have its column's Python type, since databases
convert a mismatch each in their own way: on MariaDB, ``name = 0`` is true of nearly
every row.

A **SQL condition** goes through :func:`checked_condition`, which isolates it from the
statement that it will be part of. So is the SQL of a hybrid that a filter names, and of
its comparator. Both run as a part of the rule, since they too may look at the caller.

- It can't name another table outside a subquery. That table would be joined to every
  row, and one match would admit them all.
- It can't have an empty ``or_()`` or ``and_()``, which SQLAlchemy leaves out.
- A comparison with a value that turned out to be ``None`` becomes unknown.
- Literal SQL gets parentheses, so that an ``OR`` in it can't reach other conditions.
- The app's loader criteria are applied to its subqueries.
"""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import Mapper, QueryableAttribute, Session
from sqlalchemy.sql import operators, visitors
from sqlalchemy.sql.elements import Grouping

from .. import compat
from ..auth.rules import MissingValueTest, run_rule
from ..context import Context
from ..errors import ConfigurationError, ToolError
from .dialects import COMPARISONS, Condition
from .entities import Entity
from .errors import invalid, unknown
from .fields import Field, bare_sql, expression_field, model_field, uses_only
from .filter_sql import (
    Constant,
    Hop,
    Node,
    Not,
    all_of,
    listener_filter,
    query_filter,
)
from .filters import SUBSTRING_TESTS, FilterParser, Step
from .kinds import (
    ARRAY_TESTS,
    EQUALITY,
    NULL_TESTS,
    RANGES,
    TEXT,
    Kind,
    NotJSON,
    base_type,
)

_ROOT = "filter"
_MIXED = "A filter can't hold a SQL condition. Write the rule in one form."
_SCALARS = frozenset((str, int, bool, UUID))


def parse_rule_filter(filter: Mapping[Any, Any], entity: Entity, ctx: Context) -> Node:
    """Parse a rule's filter. One that is not valid raises ``ToolError``.

    This builds no SQL, so a listing can ask a rule without opening a session.
    """
    try:
        clauses = _RuleParser(entity, entity.mapper, ctx).parse(filter, _ROOT)
    except RecursionError:
        raise invalid(_ROOT, "Is nested too deeply.") from None

    if not clauses:
        raise invalid(_ROOT, "Must not be empty. To admit every row, return True.")

    return all_of(clauses)


#: Parsed filters, by their entity and content.
Parsed = dict[tuple[Entity, Hashable], Node]


def parse_once(filter: Any, entity: Entity, ctx: Context, parsed: Parsed) -> Node:
    """Like :func:`parse_rule_filter`, for a filter that a call gets many times."""
    try:
        key = entity, _content(filter)
    except (TypeError, RecursionError):
        return parse_rule_filter(filter, entity, ctx)

    if (node := parsed.get(key)) is None:
        node = parse_rule_filter(filter, entity, ctx)

        # A hybrid is run anew each time.
        if node == parse_rule_filter(filter, entity, ctx):
            parsed[key] = node

    return node


def _content(value: Any) -> tuple[Any, ...]:
    if (kind := type(value)) is dict:
        return kind, *[(name, _content(each)) for name, each in value.items()]

    if kind is list:
        return kind, *map(_content, value)

    if kind not in _SCALARS and value is not None:
        raise TypeError

    return kind, value


class _RuleParser(FilterParser):
    """Sees every mapped attribute of ``mapper``, whatever is declared for it."""

    def __init__(self, entity: Entity, mapper: Mapper[Any], ctx: Context) -> None:
        self.entity = entity
        self.mapper = mapper
        self.ctx = ctx
        self._known = entity.rule_attributes[mapper]
        self._computed: dict[str, Field] = {}

    def field(self, name: str, path: str) -> Field | None:
        found = self._known.get(name) or self._attribute(name)
        return found if isinstance(found, Field) else None

    def unknown_name(self, name: str, path: str) -> ToolError:
        names = self.mapper.all_orm_descriptors.keys()
        known = [each for each in names if self._is_usable(each)]
        return unknown("attribute", name.partition(".")[0], known, path)

    def not_a_group(self, given: Any) -> str:
        is_sql = isinstance(given, sa.ColumnElement | QueryableAttribute)
        return _MIXED if is_sql else super().not_a_group(given)

    def follow(self, name: str, path: str, depth: int) -> Step | None:
        found = self._attribute(name)

        if isinstance(found, Field):
            raise invalid(path, f"{name!r} is not a relationship.")

        if found is None:
            return None

        parser = _RuleParser(self.entity, found.far, self.ctx)
        return Step(found, parser, parser._app_filter)

    def negate(self, node: Node) -> Node:
        return Not(node)

    def absent(self, group: Any) -> list[Node] | None:
        # False is what another rule returns when there is no user to build a filter of.
        return [Constant(None)] if group is None or group is False else None

    def is_unknown(self, operator: str, operand: Any) -> bool:
        if operator in SUBSTRING_TESTS and isinstance(operand, str):
            return not operand

        if operator in ARRAY_TESTS and _is_collection(operand):
            empty = operator == "arrayContains" and not operand
            return empty or any(each is None for each in operand)

        return operand is None

    def allows_empty_or(self) -> bool:
        return True

    def value(self, field: Field, given: Any, path: str) -> Any:
        return checked_value(field, given, path, self._dialect)

    def values(self, given: Any, path: str) -> list[Any]:
        if not _is_collection(given):
            raise wrong_type(given, "a list", path)

        return list(given)

    def text(self, given: Any, path: str) -> str:
        if not issubclass(type(given), str):
            raise wrong_type(given, "str", path)

        text: str = TEXT.read(str.__str__(given), path)
        return text

    def flag(self, given: Any, path: str) -> bool:
        if given is not True and given is not False:
            raise wrong_type(given, "bool", path)

        return bool(given)

    def _app_filter(self) -> list[Condition]:
        mapper, session = self.mapper, self.ctx.db_session
        return [*query_filter(mapper, session), *listener_filter(mapper, session)]

    def _dialect(self) -> sa.Dialect:
        return self.ctx.db_session.get_bind(self.entity.mapper).dialect

    def _attribute(self, name: str) -> Field | Hop | None:
        if name in self._known or not self._is_usable(name):
            return self._known.get(name)

        mapper = self.mapper
        synonym = mapper.synonyms.get(name)
        own = synonym.name if synonym else name
        is_plain = not (synonym and synonym.comparator_factory)

        if own in (mapper.attrs if is_plain else mapper.relationships):
            return self._known.setdefault(name, self._look_up(own))

        if name not in self._computed:
            self._computed[name] = self._compute(own if is_plain else name, own)

        return self._computed[name]

    def _is_usable(self, name: str) -> bool:
        mapper = self.mapper
        name = mapper.synonyms[name].name if name in mapper.synonyms else name
        return (
            name in mapper.column_attrs
            or name in mapper.relationships
            or isinstance(mapper.all_orm_descriptors.get(name), hybrid_property)
        )

    def _look_up(self, name: str) -> Field | Hop:
        mapper = self.mapper

        if name in mapper.relationships:
            if not (hop := Hop(mapper, mapper.relationships[name])).is_supported:
                message = f"{name!r} joins a polymorphic subquery. Use a SQL condition."
                raise invalid(_ROOT, message)

            return hop

        try:
            return model_field(self.entity.declared, mapper, name)
        except ConfigurationError:  # It has no JSON form, so only rules can test it.
            return expression_field(name, getattr(mapper.class_, name), _OPAQUE)

    def _compute(self, name: str, own: str) -> Field:
        """Return the field of a hybrid, or of a synonym for ``own``."""
        try:
            attribute = run_rule(attrgetter(name), self.mapper.class_)
            sql = self._isolated(bare_sql(attribute))
            field = model_field(self.entity.declared, self.mapper, own, sql)
        except UnsafeCondition as e:
            raise invalid(_ROOT, f"The hybrid {name!r} is {e}.") from None
        except Exception as e:
            message = f"The hybrid {name!r} has no usable SQL expression"
            raise invalid(_ROOT, f"{message} ({type(e).__name__}).") from None

        if not compat.has_own_comparator(attribute):
            return field

        return replace(field, own_test=partial(self._own_test, name, attribute))

    def _own_test(self, name: str, attribute: Any, operator: str, value: Any) -> Any:
        try:
            test = run_rule(partial(COMPARISONS[operator], attribute), value)
            return self._isolated(test)
        except NotImplementedError:
            raise
        except UnsafeCondition as e:
            raise invalid(_ROOT, f"The comparator of {name!r} gave {e}.") from None
        except Exception as e:
            message = f"The comparator of {name!r} gave no usable SQL"
            raise invalid(_ROOT, f"{message} ({type(e).__name__}).") from None

    def _isolated(self, sql: Any) -> Any:
        mapper = self.mapper
        return _isolated(sql, mapper, lambda: self.ctx.db_session, mapper.selectable)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(
        value, str | bytes | bytearray | Mapping
    )


#: By the name of a kind. An ``int`` serves for any number, as it does in Python.
_TYPES: dict[str, tuple[type, ...]] = {
    "text": (str,),
    "integer": (int,),
    "boolean": (bool,),
    "number": (float, int),
    "decimal": (Decimal, int),
    "datetime": (dt.datetime,),
    "date": (dt.date,),
    "time": (dt.time,),
    "seconds": (dt.timedelta,),
    "uuid": (UUID,),
    "base64": (bytes,),
}
#: Subclasses whose meaning differs from their base class's.
_DISTINCT = (bool, dt.datetime)
_OPAQUE = Kind("opaque", {}, None, operators=(*EQUALITY, *RANGES, *NULL_TESTS))


def checked_value(
    field: Field, value: Any, path: str, get_dialect: Callable[[], sa.Dialect]
) -> Any:
    """Return the value to bind, or raise ``ToolError``."""
    sql_type = field.sql_type
    stored = base_type(sql_type)

    if isinstance(stored, sa.ARRAY):
        _check_items(value, _stated_types(stored.item_type), path)
        return field.kind.read(list(value), path)

    types = _types_of(field.kind, sql_type)

    if _is_instance(value, types):
        if isinstance(value, float) and not math.isfinite(value):
            raise invalid(path, "Must be a finite number.")

        if field.kind is _OPAQUE:
            return value

        return field.kind.read(_plain(value, field.kind), path)

    if sql_type is not stored and _round_trips(value, sql_type, get_dialect()):
        return value

    raise wrong_type(value, types[0].__name__, path)


def wrong_type(value: Any, expected: str, path: str) -> ToolError:
    # The value itself may be a secret, so only its type is named.
    return invalid(path, f"Must be {expected}, not {type(value).__name__}.")


@lru_cache(maxsize=1024)
def _types_of(kind: Kind, sql_type: Any) -> tuple[type, ...]:
    stored = base_type(sql_type)

    if isinstance(stored, sa.Uuid) and not stored.as_uuid:
        return (str,)

    # Such a kind takes any object from code, so only its JSON form can be checked.
    if NotJSON in kind.python_only and kind.name not in _TYPES:
        return (int,) if kind.json_schema.get("type") == "integer" else (str,)

    return _TYPES.get(kind.name) or kind.python_only or _stated_types(sql_type)


def _stated_types(sql_type: Any) -> tuple[type, ...]:
    """A type that names no Python type, such as PostgreSQL's ``INET``, takes text."""
    with suppress(NotImplementedError):
        if (stated := sql_type.python_type) is not object:
            return next((t for t in _TYPES.values() if t[0] is stated), (stated,))

    return (str,)


def _is_instance(value: Any, types: tuple[type, ...]) -> bool:
    # Not 'isinstance', which a proxy passes though no driver can bind it.
    own = type(value)

    if own in types:
        return True

    if any(issubclass(own, each) and each not in types for each in _DISTINCT):
        return False

    return issubclass(own, types)


def _check_items(items: Any, types: tuple[type, ...], path: str) -> None:
    if not isinstance(items, list | tuple):
        raise wrong_type(items, "a list", path)

    for item in items:
        if isinstance(item, list | tuple):
            _check_items(item, types, path)
        elif not _is_instance(item, types):
            raise wrong_type(item, f"a list of {types[0].__name__}", path)


def _plain(value: Any, kind: Kind) -> Any:
    """Drivers bind a ``str`` or ``int`` enum by its name, so pass them its value."""
    if isinstance(value, kind.python_only) or isinstance(value, bool):
        return value

    if isinstance(value, str):
        return str.__str__(value)

    return int.__index__(value) if isinstance(value, int) else value


def _round_trips(value: Any, decorator: Any, dialect: sa.Dialect) -> bool:
    """Whether a ``TypeDecorator`` would load the value back as it is.

    That is the only way to learn the Python type of one that doesn't state it.
    """
    try:
        stored = decorator.process_bind_param(value, dialect)
        loaded = decorator.process_result_value(stored, dialect)
        converted = type(stored) is not type(value) or isinstance(value, UUID)
        return converted and type(loaded) is type(value) and bool(loaded == value)
    except Exception:
        return False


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

    checked: sa.ColumnElement[bool] = _isolated(condition, mapper, get_session)
    return checked


def _isolated(
    condition: Any, mapper: Mapper[Any], get_session: Callable[[], Session], *also: Any
) -> Any:
    """:param also: What it may name, besides the model's own tables."""
    elements = _elements(condition)

    if _are_plain(elements, mapper.persist_selectable):
        return condition

    # Another table would be joined to every row, and one match would allow them all.
    if not uses_only(condition, mapper.persist_selectable, *also):
        raise UnsafeCondition(
            "SQL that names another table outside a subquery (use 'has', 'any' or"
            " 'in_')"
        )

    condition = _missing_as_unknown(condition)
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

    return condition


def _missing_as_unknown(sql: Any) -> Any:
    """Make each comparison with a value that turned out to be ``None`` unknown."""
    if not any(isinstance(each, MissingValueTest) for each in _elements(sql)):
        return sql

    def visit_unary(unary: Any) -> None:
        # Not a bare NULL, since a subquery may take its FROM from this column.
        if isinstance(unary, MissingValueTest):
            unary.element = Grouping(unary.element).bool_op("=")(sa.null())

    return visitors.cloned_traverse(sql, {}, {"unary": visit_unary})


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
