"""Find the relationships and foreign keys between collections, for the catalog."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import NoReferenceError
from sqlalchemy.orm import MANYTOONE, ONETOMANY, Mapper, RelationshipProperty
from sqlalchemy.sql import operators, visitors

from ...auth.rule_source import check_rule_source
from ...errors import ConfigurationError, suggest
from ..filters.relation_hops import Hop
from .entities import Entity, Reference, Relation, attributes_of
from .fields import Field


def link(entities: Iterable[Entity], collections: Mapping[str, Entity]) -> None:
    """Fill in the relations and references of each entity."""
    by_table: dict[Any, list[Entity]] = {}

    for each in collections.values():
        columns = [c for prop in each.mapper.column_attrs for c in prop.columns]

        for table in {c.table for c in columns if isinstance(c, sa.Column)}:
            by_table.setdefault(table, []).append(each)

    for entity in entities:
        for name, target in entity.declared.relations.items():
            entity.relations[name] = _relation(entity, name, target, collections)

        for name in entity.declared.linkable:
            _check_linkable(entity, name)

        entity.references.extend(_references(entity, by_table))


def _relation(
    entity: Entity, name: str, target_name: str, collections: Mapping[str, Entity]
) -> Relation:
    where = f"The relation {name!r} of {entity.declared}"
    relationships = entity.mapper.relationships

    if name not in relationships:
        raise ConfigurationError(
            f"{where} is not a relationship of {entity.model.__name__}."
            f"{suggest(name, relationships.keys())}"
        )

    if name in entity.fields:
        raise ConfigurationError(f"{where} has the name of a field. Rename the field.")

    if target_name not in collections:
        raise ConfigurationError(
            f"{where} maps to {target_name!r}, which is not a declared collection."
            f"{suggest(target_name, collections)}"
        )

    relationship, target = relationships[name], collections[target_name]

    if relationship.entity is not target.mapper:
        raise ConfigurationError(
            f"{where} holds {relationship.entity} rows, but {target_name!r} is a"
            f" collection of {target.model.__name__}. Name a collection of the former."
        )

    joins = (relationship.primaryjoin, relationship.secondaryjoin)
    compared = [e for join in joins if join is not None for e in visitors.iterate(join)]
    local, remote = compared, compared

    # In a join of a table to itself, only the mapper knows which side a column is on.
    if relationship.mapper.common_parent(entity.mapper):
        local = [*relationship.local_columns]
        remote = [c for c in compared if c not in relationship.local_columns]
        remote += relationship.remote_side

    return Relation(
        name=name,
        target=target,
        many=bool(relationship.uselist),
        hop=Hop(entity.mapper, relationship),
        local=frozenset(attributes_of(entity.mapper, local)),
        remote=frozenset(attributes_of(target.mapper, remote)),
        order=_order(relationship),
    )


def _check_linkable(entity: Entity, name: str) -> None:
    where = f"The linkable {name!r} of {entity.declared}"

    if name not in entity.relations:
        raise ConfigurationError(
            f"{where} must be in 'relations' too, which names its collection."
            f"{suggest(name, entity.relations)}"
        )

    relationship = entity.mapper.relationships[name]

    if (
        relationship.secondary is None
        or relationship.viewonly
        or not relationship.uselist
    ):
        raise ConfigurationError(
            f"{where} must be a many-to-many relationship that is not 'viewonly'. To"
            " change any other, make its foreign key writable."
        )

    models = [each.class_ for each in entity.mapper.registry.mappers]
    check_rule_source(entity.declared.linkable[name], where, models)


def _order(relationship: RelationshipProperty[Any]) -> tuple[tuple[str, bool], ...]:
    """Return the relationship's ``order_by``, if it is plain columns of its target."""
    order = []

    for clause in relationship.order_by or ():
        modifier = getattr(clause, "modifier", None)
        directed = modifier in (operators.asc_op, operators.desc_op)
        found = attributes_of(
            relationship.mapper, [clause.element if directed else clause]
        )

        if not found:
            return ()

        order.append((found[0], modifier is operators.desc_op))

    return tuple(order)


def _references(
    entity: Entity, by_table: Mapping[Any, list[Entity]]
) -> Iterator[Reference]:
    mapper, found = entity.mapper, {}
    writable = [field for field in entity.fields.values() if field.write_rule]
    sets = {field.attribute: _set_through(mapper, field) for field in writable}
    keys = [
        (key, _required_values(mapper, join)) for key, join in _foreign_keys(mapper)
    ]

    for pairs, values in keys:
        attributes = tuple(attributes_of(mapper, (local for local, _ in pairs)))
        referred = [remote for _, remote in pairs]

        # The key that joins a subclass's table to its parent's names the row itself.
        if attributes == tuple(attributes_of(mapper, referred)):
            continue

        table = getattr(referred[0], "table", None)
        # A generic key has several joins, which ask different values of one column.
        is_generic = any(
            other.keys() == values.keys() and other != values
            for key, other in keys
            if dict(key).keys() == dict(pairs).keys()
        )
        chosen_by = values if is_generic else {}
        parts = {*attributes, *chosen_by}
        set_by = frozenset(key for key, own in sets.items() if own & parts)
        targets = tuple(
            (target, tuple(map(target.field_for, names)))
            for target in by_table.get(table, ())
            if len(names := attributes_of(target.mapper, referred)) == len(pairs)
        )

        if (targets or set_by) and len(attributes) == len(pairs):
            name = str(getattr(table, "description", referred[0]))
            reference = Reference(attributes, name, targets, set_by, chosen_by)
            found[attributes, table, repr(chosen_by)] = reference

    # A second relationship over one key, as to a view, needs no collection of its own.
    checked = {each.attributes for each in found.values() if each.targets}
    return (
        each
        for each in found.values()
        if each.targets or each.chosen_by or each.attributes not in checked
    )


def _set_through(mapper: Mapper[Any], field: Field) -> set[str]:
    """Return the columns that a field stands for. A hybrid sets those that it reads."""
    if field.compute is None:
        return {field.attribute}

    try:
        return {*attributes_of(mapper, visitors.iterate(field.compute()))}
    except Exception:  # A hybrid that needs a request may read any.
        return {*mapper.column_attrs.keys()}


def _foreign_keys(mapper: Mapper[Any]) -> Iterator[tuple[list[tuple[Any, Any]], Any]]:
    """Yield the tables' foreign keys, and those that only a relationship defines.

    Each is pairs of a column and the one that it refers to, with any join condition.
    """
    for ancestor in mapper.iterate_to_root():
        if isinstance(table := ancestor.local_table, sa.Table):
            for constraint in table.foreign_key_constraints:
                # No collection can be on a table that the app doesn't know.
                with suppress(NoReferenceError):
                    keys = constraint.elements
                    yield [(key.parent, key.column) for key in keys], None

    for each in mapper.relationships:
        if each.direction is MANYTOONE:
            yield list(each.local_remote_pairs or ()), each.primaryjoin

    # A one-to-many relationship writes a key too, and may have no backref.
    for parent in mapper.registry.mappers:
        for each in parent.relationships:
            if each.direction is ONETOMANY and mapper.common_parent(each.mapper):
                if pairs := [(own, key) for key, own in each.synchronize_pairs]:
                    yield pairs, each.primaryjoin


def _required_values(mapper: Mapper[Any], join: Any) -> dict[str, Any]:
    """Return the values that a join asks of the row, as ``Comment.kind == "post"``."""
    is_and = getattr(join, "operator", None) is operators.and_
    return {
        attribute: term.right.value
        for term in (join.clauses if is_and else ())
        if getattr(term, "operator", None) is operators.eq
        and isinstance(term.right, sa.BindParameter)
        and term.right.callable is None
        for attribute in attributes_of(mapper, [term.left])
    }
