"""Loads the related rows that ``with`` asks for, in one query for each relation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from ...errors import ToolError
from ..access.visibility import CallerView
from ..db.comparisons import Condition
from ..db.value_sizes import MAX_VALUE_BYTES
from ..filters.relation_hops import as_text, has_unique_key
from ..input_errors import invalid, unknown
from ..mapping.entities import Entity, Relation
from ..mapping.fields import Field
from ..name_lists import read_names
from .ordering import relation_order, stored, terms_of
from .read_budget import ReadBudget
from .record_shapes import Record, Shape
from .statement_cache import cached_plan, can_keep, filtered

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

    return (
        sa.select(*columns).where(place <= limit + 1).order_by(place).limit(_MAX_ROWS)
    )
