"""Related rows for a page of records, in one query for each relation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from ..errors import ToolError
from .entities import Relation
from .ordering import Sort, stored, terms_of
from .records import Record, Shape, read_names
from .visibility import View, unknown

Followed = list[tuple[Relation, View]]


def read_with(view: View, given: Any) -> Followed:
    followed = []

    for name in read_names(given, "with"):
        if (found := view.follow(name)) is None:
            raise unknown("relation", name, view.relations(), "with")

        followed.append(found)

    return followed


def owner_keys(view: View) -> list[Any]:
    """What to select of each record, for :func:`attach` to find its related rows."""
    return [stored(field.expression, view.dialect) for field in view.entity.key]


def attach(
    view: View,
    followed: Followed,
    records: Sequence[Record],
    keys: Sequence[tuple[Any, ...]],
) -> None:
    for relation, target in followed:
        most = view.exposure.page_size if relation.many else 1
        groups = _fetch(view, relation, target, keys, most + 1) if keys else {}

        for record, key in zip(records, keys, strict=True):
            related = groups.get(key, [])[:most]
            record[relation.name] = (
                related if relation.many else next(iter(related), None)
            )

        if relation.many and any(len(group) > most for group in groups.values()):
            view.notes.append(
                f"{relation.name!r} was cut to the first {most} for a record. List"
                f" {target.entity.name} with a filter to get the rest."
            )


def _fetch(
    view: View,
    relation: Relation,
    target: View,
    keys: Sequence[tuple[Any, ...]],
    most: int,
) -> dict[tuple[Any, ...], list[Record]]:
    """The related records by their owner's key, at most ``most`` for each."""
    # The owner is the one to be aliased, since the target's rule names its own model.
    owner = aliased(view.entity.model, flat=True)
    owned_by = [
        stored(getattr(owner, field.attribute), view.dialect)
        for field in view.entity.key
    ]
    shape = Shape(target.entity, tuple(target.readable.values()), owned_by)
    terms = terms_of(target.entity, _sort(relation, target), view.dialect)
    rank = sa.func.row_number().over(
        partition_by=owned_by, order_by=[term.clause for term in terms]
    )

    if len(owned_by) == 1:
        wanted = owned_by[0].in_([key[0] for key in keys])
    else:
        wanted = sa.tuple_(*owned_by).in_(keys)

    ranked = (
        sa.select(*shape.columns, rank.label("place"))
        .select_from(owner)
        .join(getattr(owner, relation.name))
        .where(wanted, *target.conditions("read"))
        .subquery()
    )
    budget = view.exposure.max_values + len(keys)
    statement = (
        sa.select(ranked)
        .where(ranked.c.place <= most)
        .order_by(ranked.c.place)
        .limit(budget + 1)
    )
    rows = view.session.execute(statement).all()

    if len(rows) > budget:
        raise ToolError(
            f"{relation.name!r} has over {view.exposure.max_values} rows for this page"
            " (MCP_MAX_VALUE_NODES). Ask for fewer records.",
            "output_too_large",
        )

    groups: dict[tuple[Any, ...], list[Record]] = {}

    for row, record in zip(rows, shape.records(rows), strict=True):
        groups.setdefault(tuple(row[i] for i in shape.extra), []).append(record)

    return groups


def _sort(relation: Relation, target: View) -> Sort:
    """The relationship's own order, unless that would show how hidden values rank."""
    sortable = {f.attribute: f for f in target.readable.values() if f.sortable}

    if any(attribute not in sortable for attribute, _ in relation.order):
        return ()

    return tuple((sortable[attribute], down) for attribute, down in relation.order)
