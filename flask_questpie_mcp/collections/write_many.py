"""Writes of several rows: update or delete by ``where``, and ``link`` and ``unlink``.

A write by ``where`` locks the matching rows, and checks their number and the rule of
each before it changes any. It then writes them as a set, each as it would by ``id``. A
change to a many-to-many relation is an update of the row that has it. Both go through
the ORM, so that the app's events run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import RelationshipProperty, lazyload, object_mapper, with_parent
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.orm.collections import collection_adapter

from ..db.app_session import note_write
from ..db.drivers import MYSQL
from ..errors import ToolError
from ..schema.values import decode_text
from .access import CallerView, as_conditions, link_verdict, verdict
from .dialects import Condition
from .entities import Entity, Relation, hides
from .errors import invalid, unknown
from .filter_sql import query_filter
from .kinds import INTEGER
from .paging import any_of
from .records import Record, equal_to, id_of, key_record, not_found, read_id
from .statements import count_of, execute
from .where import nesting_errors, read_where
from .write import atomic, change, remove, write_set
from .write_locks import (
    find_keys,
    load_row,
    lock_ahead,
    lock_name,
    lock_row,
    rule_admits,
    stale,
)
from .write_values import Values, read_data, rejected


def update_matching(
    view: CallerView, where: Any, expected_count: Any, data: Any
) -> Record:
    view.require("update")
    conditions, count = _read_target(view, where, expected_count)
    first = [read_data(view, data)]

    def update(row: Any) -> None:
        # Rows must not share a mutable value, or the salt of a hash.
        change(view, row, first.pop() if first else read_data(view, data))

    return _write_matching(view, conditions, count, "update", update)


def delete_matching(view: CallerView, where: Any, expected_count: Any) -> Record:
    view.require("delete")
    conditions, count = _read_target(view, where, expected_count)
    return _write_matching(view, conditions, count, "delete", partial(remove, view))


def _write_matching(
    view: CallerView,
    conditions: Sequence[Condition],
    count: int,
    action: str,
    write: Callable[[Any], object],
) -> Record:
    with atomic(view):
        keys = _lock_keys(view, conditions, count, action)

    def write_all() -> None:
        for key in keys:
            view.writes.join(view, action)

            if found := load_row(view, key, None):
                write(found[0])
            elif action == "update":
                raise stale()
            elif call := view.ctx._call:  # An earlier row's cascade has deleted it.
                id = id_of(view.entity, key_record(view.entity, key))
                note_write(view.session, call.writes, (view.entity.name, id))

    write_set(view, count, write_all, lambda _: lock_ahead(view, keys[1:], None))
    return {"count": count}


def lock_matching(view: CallerView, where: Any, limit: int) -> list[Any]:
    """Lock the rows that a write by ``where`` would find, and return their keys."""
    conditions, _ = _read_target(view, where, 0)

    with atomic(view), nesting_errors(view):
        keys = find_keys(view, conditions, limit, lock=True)

    return [key_record(view.entity, each) for each in keys]


def read_expected_count(given: Any) -> int:
    if given is None:
        raise invalid(
            "expected_count", "Required with 'where'. Give how many records match."
        )

    count: int = INTEGER.read(given, "expected_count")

    if count < 0:
        raise invalid("expected_count", "Must be at least 0.")

    return count


def check_row_count(count: int, limit: int) -> None:
    if count > limit:
        raise ToolError(
            f"This would write {count} records, and the limit is {limit}"
            " (MCP_MAX_WRITE_ROWS). Split it into several calls.",
            "input_too_large",
        )


def _read_target(
    view: CallerView, where: Any, count: Any
) -> tuple[list[Condition], int]:
    view.require("read")

    if view.entity.version is not None:
        raise invalid(
            "where",
            f"Records of {view.entity.name} have versions. Give each one's 'id' and"
            " 'expected_version'.",
        )

    if not (conditions := read_where(view, where)):
        raise invalid("where", "Must have at least one condition.")

    return [*view.conditions("read"), *conditions], read_expected_count(count)


def _lock_keys(
    view: CallerView, conditions: Sequence[Condition], count: int, action: str
) -> list[tuple[Any, ...]]:
    """Lock the matching rows, check them all, and return their keys."""
    entity = view.entity

    with nesting_errors(view):
        rows = find_keys(view, conditions, count + 1, lock=True)

    if (found := len(rows)) != count:
        if found > count:
            total = count_of(view.session, entity).where(*conditions)
            found = max(found, execute(view.session, entity, total).scalar() or 0)

        raise ToolError(
            f"'where' matches {found}, but 'expected_count' is {count}. Check which"
            " records match before you retry.",
            "conflict",
        )

    if view.check_matches is not None:
        view.check_matches(rows)

    if not rule_admits(view, rows, action):
        raise ToolError(
            f"You may not {action} some of the records that match.", "access_denied"
        )

    return rows


def linkable_relations(view: CallerView) -> dict[str, Relation]:
    """Return the relations that the caller may link at least some rows through."""
    return {
        name: relation
        for name in view.entity.declared.linkable
        if (relation := view.exposure.relations.get(name)) is not None
        and not hides(view.entity, view.readable, relation.local)
        and verdict(relation.target, "read", view.ctx) is not False
        and link_verdict(view.entity, name, view.ctx) is not False
    }


def read_ids(given: Any) -> list[Any]:
    ids = decode_text(given)

    if not isinstance(ids, list | tuple | set | frozenset):
        raise invalid("ids", "Must be a list of keys.")

    return list(ids)


def change_links(
    view: CallerView, id: Any, relation: Any, ids: Any, *, add: bool
) -> Record:
    """Link or unlink rows. This is an update of the row that has the relation."""
    view.require("update")
    relations = linkable_relations(view)

    if not isinstance(relation, str) or relation not in relations:
        raise unknown("linkable relation", relation, relations, "relation")

    target = relations[relation].target
    key = read_id(view.entity, id)
    keys = [read_id(target, each, f"ids[{i}]") for i, each in enumerate(read_ids(ids))]

    with atomic(view):
        if (row := lock_row(view, key, "update", None)) is None:
            raise not_found(view.entity)

        with view.session.no_autoflush:
            others = related_rows(view, relation, target, keys)

            try:
                _set_members(view, row, relation, others, add)
            except (ValueError, AssertionError) as e:
                raise rejected("ids", e) from e

        return change(view, row, Values())


def related_rows(
    view: CallerView,
    name: str,
    target: Entity,
    keys: Sequence[Sequence[Any]],
    start: int = 0,
) -> list[Any]:
    """Return the rows with these keys, if all are readable and may be linked.

    :param start: The place of the first key among the caller's ``ids``.
    """
    session, rows = view.session, {}
    run = partial(execute, session, target)
    readable = (
        sa.select(target.model)
        .where(*as_conditions(verdict(target, "read", view.ctx)))
        .where(*query_filter(target.mapper, session))
        .options(lazyload("*"))
        .limit(1)
    )
    # Separate from the read rule, since both may define a CTE of the same name.
    rule = as_conditions(link_verdict(view.entity, name, view.ctx))
    linkable = sa.select(target.key[0].expression).select_from(target.model).limit(1)

    for index, key in enumerate(keys, start):
        has_key = equal_to(target.key, key, view.dialect)

        if (row := run(readable.where(*has_key)).scalar()) is None:
            raise ToolError(f"ids[{index}]: {not_found(target).message}", "not_found")

        if rule and not run(linkable.where(*has_key, *rule)).first():
            raise ToolError(
                f"ids[{index}]: You may not link or unlink this record.",
                "access_denied",
            )

        rows[id(row)] = row

    return list(rows.values())


def _set_members(
    view: CallerView, row: Any, name: str, others: Sequence[Any], add: bool
) -> None:
    """Change the relationship as the app would, so that its ORM events run."""
    relationship = view.entity.mapper.relationships[name]
    far = relationship.mapper
    statement: Any = (
        sa.select(far)
        .where(with_parent(row, getattr(view.entity.model, name)))
        .order_by(*relationship.order_by or ())
        .options(lazyload("*"))
    )
    pairs = [_link_values(relationship, row, other) for other in others]
    far_side = [column for _, column in relationship.secondary_synchronize_pairs or ()]
    links = sa.select(*far_side).where(_has(_link_values(relationship, row)))
    is_large = relationship.lazy in ("dynamic", "write_only")

    if is_large:  # Too large to load, perhaps.
        keys = [sa.inspect(other).identity for other in others]
        statement = statement.where(sa.tuple_(*far.primary_key).in_(keys))
        links = links.where(any_of(map(_has, pairs)))

    # Only one of the two rows is locked, and the table may have no key to stop a link
    # that is made from the other side at the same time.
    for each in sorted(repr(sorted((str(c), v) for c, v in p.items())) for p in pairs):
        lock_name(view.connection(), each)

    # MySQL reads a snapshot, from before the row was locked. Only a locking read is
    # current, but this one would lock related rows that the caller can't see.
    if view.dialect.name in MYSQL:
        now = Counter(view.connection().execute(links.with_for_update(read=True)))

        if now != Counter(view.connection().execute(links)):
            statement = statement.with_for_update(read=True)

    found = view.session.scalars(statement).all()
    linked = set(map(id, found))

    if is_large:
        append, remove = getattr(row, name).add, getattr(row, name).remove
    else:
        set_committed_value(row, name, [*{id(each): each for each in found}.values()])
        adapter = collection_adapter(getattr(row, name))
        append, remove = adapter.append_with_event, adapter.remove_with_event

    for other in others:
        if (id(other) in linked) != add:
            (append if add else remove)(other)


def _link_values(
    relationship: RelationshipProperty[Any], row: Any, other: Any = None
) -> dict[Any, Any]:
    """Return what the association table holds for a row, or for a pair, by column."""
    sides = [(row, relationship.synchronize_pairs)]

    if other is not None:
        sides.append((other, relationship.secondary_synchronize_pairs or ()))

    return {
        column: getattr(each, object_mapper(each).get_property_by_column(key).key)
        for each, columns in sides
        for key, column in columns
    }


def _has(values: Mapping[Any, Any]) -> sa.ColumnElement[bool]:
    return sa.and_(*(column == value for column, value in values.items()))
