"""Dotted names, as values: each follows to-one relations and ends in a field.

A relation is an outer join to an alias. The join admits a row only if the unaliased
model has it among the caller's rows, so a hidden row gives NULL, like a missing one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from ...errors import ToolError, suggest
from ..access.visibility import CallerView
from ..db.comparisons import Condition
from ..db.jit import limit_jit
from ..db.value_sizes import allow_null
from ..filters.relation_hops import Alias, has_unique_key
from ..input_errors import invalid, unknown
from ..mapping.entities import Relation
from ..mapping.fields import Field
from ..name_lists import read_names
from .ordering import relation_order, term_of, total_order

MAX_PATH_RELATIONS = 4
MAX_JOINS = 12


@dataclass(frozen=True, eq=False)
class _Join:
    alias: Alias
    condition: Condition


class Paths:
    """Resolves the names of one statement, and collects the joins that they need.

    :param in_terms: For an aggregate, where case and spaces don't matter, and a field
        that its schema masks is unknown.
    """

    def __init__(self, view: CallerView, in_terms: bool = False) -> None:
        self.view = view
        self.joins: dict[tuple[str, ...], _Join] = {}
        self._in_terms = in_terms
        self._fields: dict[tuple[str, ...], Field] = {}

    def field(self, name: str, path: str, term: str | None = None) -> Field:
        """Return the field that a name ends in. Equal paths give the same object.

        :param term: The term that the name is part of, for errors.
        """
        view, names = self.view, tuple[str, ...]()

        if term or "." in name:
            path = f"{path}: in {(term or name)[:100]!r}"

        while (found := self._match(name, self._usable(view))) is None:
            head, dot, rest = name.partition(".")
            head = self._match(head, view.exposure.relations) or head

            if (followed := follow_path(view, head, path)) is None:
                raise unknown_name(view, name, self._usable(view), path)

            _check_step(followed[0], len(names), bool(dot), path)
            names = (*names, head)
            self._join(names, *followed, path)
            view, name = followed[1], rest

        if not names:
            return view.readable[found]

        if (key := (*names, found)) not in self._fields:
            field = view.readable[found]
            self._fields[key] = field.with_sql(
                allow_null(self.joins[names].alias.value_of(field, to_select=True)),
                name=".".join(key),
                column=None,
                nullable=True,
            )

        return self._fields[key]

    def columns(self, given: Any) -> tuple[Field, ...]:
        if not (names := read_names(given, "columns")):
            return tuple(self.view.readable.values())

        return tuple(self.field(name, "columns") for name in names)

    def join_to(self, statement: sa.Select[Any]) -> sa.Select[Any]:
        """Add the joins to a statement that selects from the view's model."""
        for join in self.joins.values():
            # Not the entity: SQLAlchemy may put its loader criteria in ON unadapted.
            table = sa.inspect(join.alias.entity).selectable
            statement = statement.outerjoin(table, join.condition)

        return statement

    def _usable(self, view: CallerView) -> Mapping[str, Field]:
        return _unmasked(view) if self._in_terms else view.readable

    def _match(self, name: str, known: Collection[str]) -> str | None:
        if name in known:
            return name

        if not self._in_terms:
            return None

        wanted = name.strip().casefold()
        found = [each for each in known if each.casefold() == wanted]
        return found[0] if len(found) == 1 else None

    def _join(
        self, names: tuple[str, ...], relation: Relation, target: CallerView, path: str
    ) -> None:
        if names in self.joins:
            return

        if len(self.joins) == MAX_JOINS:
            raise invalid(path, f"Follow at most {MAX_JOINS} different relations.")

        parent = self.joins.get(names[:-1])
        near = parent.alias.entity if parent else self.view.entity.model
        alias = Alias(aliased(target.entity.model, flat=True), 0)
        join = _visible_join if relation.hop.is_unique else _first_row_join
        self.joins[names] = _Join(alias, join(near, relation, target, alias))
        limit_jit(self.view, len(self.joins))


def follow_path(
    view: CallerView, name: str, path: str
) -> tuple[Relation, CallerView] | None:
    """Return the relation of this name and its target, if the caller can see it."""
    followed = view.follow(name, "list")

    if followed is not None and followed[0].hop.is_supported:
        return followed

    if view.follow(name) is not None:
        raise invalid(path, f"The relation {name!r} can be used only in 'with'.")

    return None


def unknown_name(
    view: CallerView, name: str, fields: Collection[str], path: str
) -> ToolError:
    """Return the error for a name that is neither a field nor starts a path."""
    error = unknown("field", name, fields, path)

    if "(" in name:
        return _with_hint(
            error,
            "Only an aggregate's group_by, measures, having and sort take functions. To"
            " filter by a period, use gte and lt.",
        )

    if not (relations := view.relations("list")):
        return error

    head, dot, _ = name.partition(".")

    for step, (relation, far) in relations.items():
        known = far.relations("list") if dot else _unmasked(far)

        if not relation.many and head in known:
            return _with_hint(error, f"Or follow a relation: '{step}.{name[:100]}'.")

    if dot or (suggest(head, relations) and not suggest(head, fields)):
        return unknown("relation", head, relations, path)

    return _with_hint(error, f"Relations: {', '.join(list(relations)[:40])}.")


def _with_hint(error: ToolError, hint: str) -> ToolError:
    return ToolError(f"{error.message} {hint}", error.code)


def _unmasked(view: CallerView) -> dict[str, Field]:
    return {name: field for name, field in view.readable.items() if not field.masked}


def check_path_length(relations: int, path: str) -> None:
    if relations > MAX_PATH_RELATIONS:
        raise invalid(path, f"A path follows at most {MAX_PATH_RELATIONS} relations.")


def _check_step(relation: Relation, depth: int, continues: bool, path: str) -> None:
    name, target = relation.name, relation.target.name

    if relation.many:
        raise invalid(
            path,
            f"{name!r} has many rows, and a path follows only relations to one. Query"
            f" {target} instead, or filter with some, none or every in 'where'.",
        )

    if not continues:
        raise invalid(path, f"Name a field of the related row, as '{name}.<field>'.")

    check_path_length(depth + 1, path)


def _visible_join(
    near: Any, relation: Relation, target: CallerView, alias: Alias
) -> Condition:
    join = getattr(near, relation.name).of_type(alias.entity).expression
    return sa.and_(join, alias.matches(*target.nested_conditions))


def _first_row_join(
    near: Any, relation: Relation, target: CallerView, alias: Alias
) -> Condition:
    """Join to the row that ``with`` shows. A second one would repeat the near row."""
    entity, inner = target.entity, Alias(aliased(target.entity.model, flat=True), 0)
    order = [
        term_of(field.with_sql(inner.value_of(field)), down, target.dialect)
        for field, down in total_order(entity, relation_order(relation, target))
    ]
    rows = (
        sa.select()
        .select_from(inner.entity)
        .where(_visible_join(near, relation, target, inner))
        .order_by(*(term.clause for term in order))
        .limit(1)
        .correlate(near)
    )
    same = [
        alias.value_of(key) == rows.add_columns(inner.value_of(key)).scalar_subquery()
        for key in entity.key
    ]

    if not has_unique_key(entity.mapper):
        same.append(_visible_join(near, relation, target, alias))

    return sa.and_(*same)
