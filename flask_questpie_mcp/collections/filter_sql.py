"""Compile a parsed filter to a SQL condition. Start at :func:`compile_filter`.

For a given row, a node is true, false or unknown. The condition holds exactly where the
node is true. Negation is pushed down to the leaves, because ``EXISTS`` has no unknown:
``NOT EXISTS`` around an unknown test would be true.

A :class:`Hop` is one step across a relationship, as an ``EXISTS`` subquery, in which a
hidden row counts as absent. It selects the related model under its own name. On an
alias, a rule's condition would cross-join, and the app's ``with_loader_criteria`` would
be skipped. Where the join needs an alias, that is matched to the model by its key.

The filters that an app adds to its own queries, for tenants or soft deletes, must hold
here too. A query class or a ``before_compile`` listener affects only the legacy
``Query``, and collections use ``select()``. A ``do_orm_execute`` listener often acts
only on the models that a statement selects, which leaves out those that it joins or has
in a subquery, or even only on whole instances. So the app's plain query of the model is
built, but never run, and its filter is copied. That happens on each use, since the
filter may depend on the request.

So the app's listener also sees a ``select(Model)`` that never runs. Each hop nests a
subquery, and SQLite before 3.46 can parse only about eight levels of those.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import and_, eq
from typing import TYPE_CHECKING, Any, cast

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Query, RelationshipProperty, Session, aliased

from .. import compat
from .dialects import Condition, compare, is_null, matches, one_of
from .fields import Field, uses_only
from .kinds import ARRAY_TESTS

if TYPE_CHECKING:
    from .entities import Entity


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
    visible: Callable[[], Sequence[Condition]] = field(compare=False)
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

    if name == "isTrue":
        return cast(Condition, field.expression)

    if name == "in":
        return one_of(field, value, dialect)

    if name in ("like", "ilike"):
        return matches(field, value, name == "ilike", dialect)

    if name in _ARRAY_SQL:
        column: sa.ColumnElement[Any] = field.expression
        return column.bool_op(_ARRAY_SQL[name])(sa.literal(value, column.type))

    return compare(field, name, value, dialect)


_ONE: sa.ColumnElement[Any] = sa.literal_column("1")


@dataclass(frozen=True)
class Alias:
    """An aliased model. Its depth keeps it apart from the aliases around it."""

    entity: Any
    depth: int

    def matches(self, *conditions: Condition) -> Condition:
        """Whether the aliased row meets conditions that name the model itself."""
        return self._same_row(_ONE).where(*conditions).exists()

    def value_of(self, field: Field, to_select: bool = False) -> Any:
        """Return SQL for a field of the aliased row."""
        # A hybrid's SQL may name the model itself, and so escape the alias.
        if field.column is None:
            return self._same_row(field.expression).scalar_subquery()

        column, type_ = getattr(self.entity, field.attribute), field.kind.sql_type

        # A listener that found the model among the columns would filter its table.
        if to_select:
            column = sa.inspect(self.entity).selectable.corresponding_column(
                field.column
            )

        return column if type_ is None else sa.type_coerce(column, type_)

    def _same_row(self, selected: Any) -> sa.Select[Any]:
        mapper = sa.inspect(self.entity).mapper
        model = mapper.class_
        key = [mapper.get_property_by_column(c).key for c in mapper.primary_key]
        same = [getattr(model, name) == getattr(self.entity, name) for name in key]

        # Otherwise a hidden row would pass as a visible one that has the same key.
        if not has_unique_key(mapper):
            same += [
                as_text(model, each.key).is_not_distinct_from(
                    as_text(self.entity, each.key)
                )
                for each in mapper.column_attrs
                if each.key not in key and isinstance(each.expression, sa.Column)
            ]

        rows = sa.select(selected).select_from(model).where(*same)
        return rows.correlate(self.entity)


@dataclass(frozen=True, eq=False)
class Hop:
    """A relationship, followed from ``near``, which may have inherited it."""

    near: Mapper[Any]
    relationship: RelationshipProperty[Any]
    _aliases: dict[int, Alias] = field(default_factory=dict, init=False, repr=False)

    @property
    def far(self) -> Mapper[Any]:
        return self.relationship.mapper

    @property
    def many(self) -> bool:
        return bool(self.relationship.uselist)

    @property
    def is_supported(self) -> bool:
        """SQLAlchemy adapts a polymorphic subquery wrongly inside another subquery."""
        return not any(
            mapper.with_polymorphic and isinstance(mapper.selectable, sa.Subquery)
            for mapper in (self.near, self.far)
        )

    @cached_property
    def is_unique(self) -> bool:
        """Whether the schema guarantees that a row has at most one related row."""
        relationship = self.relationship

        if relationship.secondary is not None:
            return False

        # A join by a range, or by one column or another, can match several keys.
        join: Any = relationship.primaryjoin
        terms = join.clauses if getattr(join, "operator", None) is and_ else [join]
        equal = [each for each in terms if getattr(each, "operator", None) is eq]
        sides = {side for each in equal for side in (each.left, each.right)}
        remote = {column for _, column in relationship.local_remote_pairs or ()} & sides
        keys = [set(self.far.primary_key), *_unique_columns(self.far)]
        return any(key <= remote for key in keys)

    def target(self, source: Alias | None) -> Alias | None:
        """Return the related rows' alias. ``None`` stands for the model itself."""
        if source is None and self._is_direct:
            return None

        depth = source.depth + 1 if source else 0

        if depth not in self._aliases:
            entity = aliased(self.relationship.entity.entity, flat=True)
            self._aliases.setdefault(depth, Alias(entity, depth))

        return self._aliases[depth]

    def exists(
        self, source: Alias | None, visible: Sequence[Condition], *wanted: Condition
    ) -> Condition:
        """Whether a related row meets the conditions. It is never unknown.

        :param visible: Conditions that name the related model.
        :param wanted: Conditions that name :meth:`target`.
        """
        near = source.entity if source else self.near.class_
        far, join = self.far.class_, getattr(near, self.relationship.key)

        if (target := self.target(source)) is not None:
            far, join = target.entity, join.of_type(target.entity)
            visible = [target.matches(*visible)]

        # Not 'any' or 'has'. On SQLAlchemy 2.0 they skip the app's loader criteria, and
        # on an alias they test the wrong row's discriminator.
        rows = sa.select(_ONE).select_from(far).correlate(near)
        return rows.where(join.expression, *visible, *wanted).exists()

    @cached_property
    def _is_direct(self) -> bool:
        """Whether the related model can be joined to without an alias."""
        return (
            not self.relationship.entity.is_aliased_class
            and _is_plain(self.near)
            and _is_plain(self.far)
            and set(self.near.tables).isdisjoint(self.far.tables)
        )


@lru_cache(maxsize=1024)
def has_unique_key(mapper: Mapper[Any]) -> bool:
    """Whether a constraint backs the key, unlike one that only the mapper has."""
    key = set(mapper.primary_key)
    return any(columns <= key for columns in _unique_columns(mapper))


def as_text(entity: Any, attribute: str) -> sa.ColumnElement[str]:
    """Return a column in a form that can be compared, even if its type can't."""
    return sa.cast(getattr(entity, attribute), sa.Text)


def _unique_columns(mapper: Mapper[Any]) -> list[set[Any]]:
    return [
        set(each.columns)
        for table in mapper.tables
        for each in getattr(table, "constraints", ())
        if isinstance(each, sa.PrimaryKeyConstraint | sa.UniqueConstraint)
        and len(each.columns)
    ]


def _is_plain(mapper: Mapper[Any]) -> bool:
    """Whether selecting the model selects its own tables, under their own names."""
    return (
        mapper.selectable is mapper.persist_selectable
        and isinstance(mapper.local_table, sa.Table)
        and not mapper.concrete
    )


def query_filter(mapper: Mapper[Any], session: Session) -> list[Condition]:
    """Return the conditions that the app's own queries of the model have."""
    query = _app_query(mapper.class_, session)
    return [] if query is None else _filter_of(query.statement, mapper)


def listener_filter(mapper: Mapper[Any], session: Session) -> list[Condition]:
    """Return the ``where`` that listeners add, for a model that is not selected."""
    if not session.dispatch.do_orm_execute:
        return []

    return _filter_of(_after_listeners(mapper, session), mapper)


def with_listeners_criteria(
    statement: sa.Select[Any], session: Session
) -> sa.Select[Any]:
    """Add what listeners give each of a statement's models, but wouldn't give it."""
    first = statement.column_descriptions[0]

    for mapper in compat.mappers_in(statement):
        if mapper.class_ is first["type"]:
            continue

        rows = _after_listeners(mapper, session)

        if mapper.class_ is first["entity"]:
            if not _spares_columns(rows, mapper, session):
                continue

            statement = statement.where(*_filter_of(rows, mapper))

        statement = statement.options(*compat.loader_criteria(rows))

    return statement


def _after_listeners(selected: Any, session: Session) -> sa.Select[Any]:
    # The limit is for a listener that runs statements by its own means.
    return compat.as_listeners_leave(session, sa.select(selected).limit(0)).limit(None)


def _spares_columns(
    rows: sa.Select[Any], mapper: Mapper[Any], session: Session
) -> bool:
    """Whether listeners filter a model's ``rows`` more than they do its columns.

    Copying their filter regardless would add it twice, which fails if it names a CTE.
    """

    def count(statement: sa.Select[Any]) -> int:
        filters = *compat.where_of(statement), *compat.loader_criteria(statement)
        return len(filters) + compat.has_joins(statement)

    key = mapper.get_property_by_column(mapper.primary_key[0]).key
    column = getattr(mapper.class_, key)
    return count(rows) > 0 and count(rows) > count(_after_listeners(column, session))


def _filter_of(statement: Any, mapper: Mapper[Any]) -> list[Condition]:
    where = statement.whereclause

    if not compat.has_joins(statement):
        if where is None:
            return []

        if uses_only(where, mapper.persist_selectable):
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
