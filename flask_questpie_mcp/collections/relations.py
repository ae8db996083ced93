"""Read across relations, by dotted names and by ``with``.

A dotted name follows to-one relations and ends in a field. :class:`Paths` makes each
relation an outer join to an alias. The join admits a row only if the unaliased model
has it among the caller's rows, so a hidden row gives NULL, like a missing one.

:func:`attach` loads the rows that ``with`` asks for, in one query for each relation and
not for each record. The query ranks each record's related rows and keeps a page of
them, under the target's own read rule. They count against the same budget of bytes as
the records, and the query runs again if it withheld a value that fits.

Related rows come in the relationship's ``order_by`` if the caller can read those
columns, and otherwise by key. If a to-one relation has several rows, its order chooses
the one that ``with`` and a path show, so it is hidden with those columns as it is with
the join's. ``where`` tests whether any matches.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from ..errors import ToolError, suggest
from .access import CallerView
from .dialects import MAX_VALUE_BYTES, Condition, allow_null, limit_jit
from .entities import Entity, Relation
from .errors import invalid, read_names, unknown
from .fields import Field
from .filter_sql import Alias, as_text, has_unique_key
from .paging import relation_order, stored, term_of, terms_of, total_order
from .records import ReadBudget, Record, Shape
from .statements import OuterSelect, cached_plan, can_keep, filtered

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


Followed = list[tuple[Relation, CallerView]]
Key = tuple[Any, ...]

#: Ranking sorts all related rows, and SQLite's sorter holds many of them at once. So
#: larger values join in only once they are known to be needed.
_FIRST_CAP = 64 << 10
_SHARE = sa.bindparam("questpie_mcp_share", type_=sa.BigInteger())
_MAX_ROWS = sa.bindparam("questpie_mcp_max_rows", type_=sa.Integer())
_KEYS = "questpie_mcp_keys"


@dataclass(frozen=True)
class _Plan:
    shape: Shape
    owner_key: Sequence[Any]
    #: Selects the shape's columns, and each row's place among its owner's rows.
    ranked: sa.Select[Any]
    #: Whether owners may share a key, and so each bring the same related rows.
    may_repeat: bool


def read_with(view: CallerView, given: Any) -> Followed:
    followed = []

    for name in read_names(given, "with"):
        if (found := view.follow(name)) is None:
            if "." in name:
                raise invalid(
                    "with",
                    f"{name[:64]!r} is a path, and 'with' doesn't nest. List the"
                    " related collection, with paths in its 'columns'.",
                )

            raise unknown("relation", name, view.relations(), "with")

        followed.append(found)

    return followed


def owner_keys(view: CallerView) -> list[Any]:
    """Return the columns by which :func:`attach` finds a record's related rows."""
    key = [stored(field.expression, view.dialect) for field in view.entity.key]
    return key + _join_values(view.entity, view.entity.model)


def _join_values(entity: Entity, owner: Any) -> list[Any]:
    """Return the values that distinguish the relations of rows that share a key."""
    if has_unique_key(entity.mapper):
        return []

    names = {name for relation in entity.relations.values() for name in relation.local}
    return [as_text(owner, name) for name in sorted(names)]


def attach(
    budget: ReadBudget,
    view: CallerView,
    followed: Followed,
    records: Sequence[Record],
    keys: Sequence[Key],
) -> None:
    """Add each followed relation's rows to the records, whose keys are ``keys``."""
    for relation, target in followed:
        limit = view.exposure.page_size if relation.many else 1
        groups: dict[Key, list[Record]] = {}
        truncated: set[Key] = set()

        if keys:
            groups, truncated = _load(budget, view, relation, target, keys, limit)

        for record, key in zip(records, keys, strict=True):
            related = groups.get(key, [])[:]
            record[relation.name] = (
                related if relation.many else next(iter(related), None)
            )

            if relation.many and key in truncated:
                record.setdefault("_truncated", []).append(relation.name)

        if relation.many and truncated:
            view.notes.append(
                f"{relation.name!r} was cut to the first {limit} for a record. List"
                f" {target.entity.name} with a filter to get the rest."
            )


def _load(
    budget: ReadBudget,
    view: CallerView,
    relation: Relation,
    target: CallerView,
    keys: Sequence[Key],
    limit: int,
) -> tuple[dict[Key, list[Record]], set[Key]]:
    """Return up to ``limit`` records for each key, and the keys that have more."""
    fields = tuple(target.readable.values())
    build_plan = partial(_build_plan, view, relation, target, fields)
    # The statement selects each column twice, in a subquery and from it.
    parts, is_shared = 2 * len(fields), can_keep(fields)
    plan = (
        cached_plan(view, (relation, fields), parts, build_plan)
        if is_shared
        else build_plan()
    )

    def key_of(row: Any) -> Key:
        return tuple(row[index] for index in plan.shape.extra)

    build = partial(_statement, plan, limit)
    shared = plan.ranked if is_shared else None
    criteria = [*target.read_criteria(), *target.listener_conditions()]
    statement, values = filtered(view, shared, criteria, build, parts)
    width = len(plan.owner_key)
    values[_KEYS] = [key[0] if width == 1 else key[:width] for key in keys]
    values[_MAX_ROWS.key] = view.exposure.max_values + len(keys) + 1
    # How many rows each owner has is not known yet. So its nth row may take 1/n of a
    # share: that adds up to a few shares, and admits any evenly sized result that fits.
    share = budget.remaining // (4 * len(keys))
    cap = min(share, _FIRST_CAP)

    while True:
        values |= {MAX_VALUE_BYTES.key: cap, _SHARE.key: share}
        found: Sequence[Any] = plan.shape.fetch(view.session, statement, values)

        if len(found) > view.exposure.max_values + len(keys):
            raise ToolError(
                f"{relation.name!r} has over {view.exposure.max_values} rows for this"
                " page (MCP_MAX_VALUE_NODES). Ask for fewer records.",
                "output_too_large",
            )

        # A row ends with its size, if it has capped values, and then its place.
        rows = [row for row in found if row[-1] <= limit]

        if plan.may_repeat:
            rows = list({(key_of(row), row[-1]): row for row in rows}.values())

        sizes = [row[-2] for row in rows] if plan.shape.capped else []
        budget.require(total := sum(sizes))
        needed = max((size * row[-1] for size, row in zip(sizes, rows)), default=0)  # noqa: B905

        if needed <= share and max(sizes, default=0) <= cap:
            break

        share, cap = max(share, needed), max(cap, *sizes)

    budget.spend(total)
    groups: dict[Key, list[Record]] = {}

    for row, record in zip(rows, plan.shape.records(rows), strict=True):
        groups.setdefault(key_of(row), []).append(record)

    return groups, {key_of(row) for row in found if row[-1] > limit}


def _build_plan(
    view: CallerView, relation: Relation, target: CallerView, fields: tuple[Field, ...]
) -> _Plan:
    # The owner is aliased, not the target, since the target's rule names its own model.
    owner = aliased(view.entity.model, flat=True)
    owner_key = [
        stored(getattr(owner, field.attribute), view.dialect)
        for field in view.entity.key
    ]
    group = owner_key + _join_values(view.entity, owner)
    may_repeat = not has_unique_key(view.entity.mapper)
    shape = Shape(target.entity, fields, group, view.dialect)
    terms = terms_of(target.entity, relation_order(relation, target), view.dialect)
    rank = (sa.func.dense_rank() if may_repeat else sa.func.row_number()).over(
        partition_by=group, order_by=[term.clause for term in terms]
    )
    ranked = (
        sa.select(*shape.columns, rank.label("place"))
        .select_from(owner)
        .join(getattr(owner, relation.name))
    )
    return _Plan(shape, owner_key, ranked, may_repeat)


def _statement(plan: _Plan, limit: int, *conditions: Condition) -> sa.Select[Any]:
    """Select each key's first ``limit`` rows, and one more to show that it has more."""
    key = plan.owner_key[0] if len(plan.owner_key) == 1 else sa.tuple_(*plan.owner_key)
    wanted = key.in_(sa.bindparam(_KEYS, type_=key.type, expanding=True))
    ranked = plan.ranked.where(wanted, *conditions).subquery()
    columns: list[Any] = list(ranked.c)
    place = ranked.c.place

    if plan.shape.capped:
        fits = (place <= limit) & (columns[-2] * place <= _SHARE)

        for index in plan.shape.capped:
            columns[index] = sa.case((fits, columns[index]))

    page = OuterSelect(*columns).order_by(place).limit(_MAX_ROWS)
    return sa.Select.where(page, place <= limit + 1)
