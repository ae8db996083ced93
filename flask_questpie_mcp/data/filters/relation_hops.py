"""One step of a filter across a relationship, as an ``EXISTS`` subquery.

Each hop selects the related model under its own name. On an alias, a rule's condition
would cross-join, and the app's ``with_loader_criteria`` would be skipped. Where the
join needs an alias, that alias is matched to the model by its key.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, RelationshipProperty, aliased

from ..db.comparisons import Condition
from ..mapping.fields import Field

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

        pairs = relationship.local_remote_pairs or ()
        remote = {column for _, column in pairs}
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
