"""Resolve an app's collections and globals against their models, once.

Each declaration becomes an :class:`Entity`, and :func:`link` then finds the
relationships and foreign keys between them. Entities live as long as the app, and are
the same for every caller.
"""

from __future__ import annotations

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import marshmallow
import sqlalchemy as sa
from sqlalchemy.exc import NoReferenceError
from sqlalchemy.orm import MANYTOONE, ONETOMANY, Mapper, RelationshipProperty
from sqlalchemy.sql import operators, visitors

from ..auth.rule_lint import check_rule_source
from ..errors import ConfigurationError, suggest
from .declare import Declaration
from .fields import Field, check_search, declared_fields, model_field, schema_of
from .filter_sql import Hop

_Relationships = Sequence[RelationshipProperty[Any]]


class StatementCache:
    """Holds an app's built and compiled statements, and drops the oldest when full.

    Callers choose a statement's size, so the limits are in bytes, by estimate.
    """

    MAX_BYTES = 32 << 20
    MAX_ENTRY_BYTES = 1 << 20

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}
        self._sizes: deque[tuple[Hashable, int]] = deque()
        self._total = 0
        self._lock = threading.Lock()
        self.get = self._entries.get

    def put(self, key: Hashable, value: Any, size: int) -> None:
        # Never wait: the holder may be a thread of the process that forked this one.
        if size > self.MAX_ENTRY_BYTES or not self._lock.acquire(blocking=False):
            return

        try:
            if self._entries.setdefault(key, value) is value:
                self._sizes.append((key, size))
                self._total += size

            while self._total > self.MAX_BYTES:
                oldest, freed = self._sizes.popleft()
                self._entries.pop(oldest, None)
                self._total -= freed
        finally:
            self._lock.release()

    def __setitem__(self, key: Hashable, compiled: Any) -> None:
        """With ``get``, this is all that SQLAlchemy uses of a ``compiled_cache``."""
        # It holds on to the values that it was first run with, though it reuses none.
        values = [each.value for each in compiled.bind_names]
        values += [v for each in values if isinstance(each, list | tuple) for v in each]
        # Measured: the objects behind each character of SQL, and behind each parameter.
        size = 170 * len(compiled.string) + 2_000 * len(compiled.bind_names)
        self.put(key, compiled, size + sum(map(sys.getsizeof, values)))


@dataclass(frozen=True, eq=False)
class Relation:
    """A relationship whose rows belong to a declared collection."""

    name: str
    target: Entity
    many: bool
    hop: Hop
    #: The attributes that decide which rows are related, of the owner and the target.
    local: frozenset[str]
    remote: frozenset[str]
    #: The target's attributes by which it is ordered, and whether each descends.
    order: tuple[tuple[str, bool], ...]


@dataclass(frozen=True, eq=False)
class Reference:
    """A foreign key that leads to a collection, or that callers can write."""

    attributes: tuple[str, ...]
    table: str
    #: The table's collections, each with its fields for the columns referred to. With
    #: none, nothing says which rows a caller may name.
    targets: tuple[tuple[Entity, tuple[Field, ...]], ...]
    #: The writable fields that set it, by attribute.
    set_by: frozenset[str]
    #: If the key can name a row of several tables, the values that choose this one.
    chosen_by: Mapping[str, Any]

    @property
    def how_to_declare(self) -> str:
        return (
            f"Declare a collection for the table {self.table!r}, released or not, whose"
            " read rule says which rows a caller may name. If anyone may name any row,"
            " give it access={'read': True}."
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Entity:
    """A collection or a global."""

    declared: Declaration
    mapper: Mapper[Any]
    schema: marshmallow.Schema | None
    fields: Mapping[str, Field]
    #: These need not be among ``fields``.
    key: tuple[Field, ...]
    version: Field | None
    #: Filled in once every entity exists, since they may refer to each other.
    relations: dict[str, Relation] = field(default_factory=dict)
    references: list[Reference] = field(default_factory=list)
    #: All entities of an app share one.
    statements: StatementCache = field(default_factory=StatementCache, repr=False)
    #: The columns and hops that its rules' filters have named, by mapper and name.
    rule_attributes: dict[Mapper[Any], dict[str, Field | Hop]] = field(
        default_factory=lambda: defaultdict(dict), repr=False
    )

    @property
    def name(self) -> str:
        return self.declared.name

    @property
    def model(self) -> type[Any]:
        return self.declared.model

    def field_for(self, attribute: str) -> Field:
        """Return the field for any column attribute, declared or not."""
        return _field_for(self.declared, self.mapper, self.fields, attribute)


def resolve(declared: Declaration) -> Entity:
    mapper: Mapper[Any] = sa.inspect(declared.model)
    schema = schema_of(declared)
    fields = declared_fields(declared, mapper, schema)
    check_search(declared, fields)

    def structural(column: sa.ColumnElement[Any], role: str) -> Field:
        attribute = mapper.get_property_by_column(column).key
        found = _field_for(declared, mapper, fields, attribute)

        if found.read_rule is not True:
            raise ConfigurationError(
                f"The field {found.name!r} of {declared} is its {role}, which callers"
                " have to send, so it can't be hidden from them. Remove what hides it."
            )

        return found

    version = mapper.version_id_col
    return Entity(
        declared=declared,
        mapper=mapper,
        schema=schema,
        fields=fields,
        key=tuple(structural(column, "key") for column in mapper.primary_key),
        version=None if version is None else structural(version, "version"),
    )


def attributes_of(mapper: Mapper[Any], columns: Iterable[Any]) -> list[str]:
    """Return the attributes that map these columns. Unmapped columns are skipped."""
    mapped = [(c, prop.key) for prop in mapper.column_attrs for c in prop.columns]
    return [
        key
        for column in columns
        for candidate, key in mapped
        if isinstance(column, sa.Column)
        and isinstance(candidate, sa.Column)
        and (candidate.table, candidate.name) == (column.table, column.name)
    ]


def hides(entity: Entity, shown: Collection[str], attributes: Collection[str]) -> bool:
    """Whether any of the attributes is a declared field that is not among ``shown``."""
    return any(
        field.attribute in attributes and name not in shown
        for name, field in entity.fields.items()
    )


def _field_for(
    declared: Declaration,
    mapper: Mapper[Any],
    fields: Mapping[str, Field],
    attribute: str,
) -> Field:
    found = (field for field in fields.values() if field.attribute == attribute)
    return next(found, None) or model_field(declared, mapper, attribute)


def link(entities: Collection[Entity], collections: Mapping[str, Entity]) -> None:
    """Fill in the relations and references of each entity, and check its rules."""
    registries = {entity.mapper.registry for entity in entities}
    models = {each: [mapper.class_ for mapper in each.mappers] for each in registries}
    to_many = {each: _one_to_many(each.mappers) for each in registries}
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

        mapper = entity.mapper
        _check_rules(entity.declared, models[mapper.registry])
        incoming = to_many[mapper.registry][mapper.base_mapper]
        entity.references.extend(_references(entity, by_table, incoming))


def _check_rules(declared: Declaration, models: Sequence[type]) -> None:
    rules = {f"{action} rule": rule for action, rule in declared.access.items()}

    for name, sides in declared.field_access.items():
        rules |= {f"{side} rule for {name!r}": rule for side, rule in sides.items()}

    rules |= {f"linkable {name!r}": rule for name, rule in declared.linkable.items()}
    checked = set()

    for label, rule in rules.items():
        if id(rule) not in checked:  # One rule often serves for every action.
            checked.add(id(rule))
            check_rule_source(rule, f"The {label} of {declared}", models)


def _one_to_many(
    mappers: Iterable[Mapper[Any]],
) -> Mapping[Mapper[Any], _Relationships]:
    """Return the one-to-many relationships, by the base mapper of their targets."""
    found = defaultdict(list)

    for mapper in mappers:
        for each in mapper.relationships:
            if each.direction is ONETOMANY:
                found[each.mapper.base_mapper].append(each)

    return found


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

    hop, order = Hop(entity.mapper, relationship), _order(relationship)
    # As in "the latest comment", the order is then part of what the relation means.
    choosing = [] if hop.many or hop.is_unique else [name for name, _ in order]
    return Relation(
        name=name,
        target=target,
        many=bool(relationship.uselist),
        hop=hop,
        local=frozenset(attributes_of(entity.mapper, local)),
        remote=frozenset([*attributes_of(target.mapper, remote), *choosing]),
        order=order,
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
    entity: Entity, by_table: Mapping[Any, list[Entity]], incoming: _Relationships
) -> Iterator[Reference]:
    mapper, found = entity.mapper, {}
    writable = [field for field in entity.fields.values() if field.write_rule]
    sets = {field.attribute: _set_through(mapper, field) for field in writable}
    keys = [
        (key, _required_values(mapper, join))
        for key, join in _foreign_keys(mapper, incoming)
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


def _foreign_keys(
    mapper: Mapper[Any], incoming: _Relationships
) -> Iterator[tuple[list[tuple[Any, Any]], Any]]:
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
    for each in incoming:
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
