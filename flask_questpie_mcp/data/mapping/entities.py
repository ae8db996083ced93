"""A declaration resolved against its model, once, for the catalog."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import marshmallow
import sqlalchemy as sa
from sqlalchemy.orm import Mapper

from ...auth.rule_source import check_rule_source
from ...errors import ConfigurationError
from ..collection_options import Declaration
from ..filters.relation_hops import Hop
from .declared_fields import check_search, declared_fields
from .fields import Field, model_field
from .schema_fields import schema_of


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
    #: The attributes that the join compares, of the owner and of the target.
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
    models = [each.class_ for each in mapper.registry.mappers]

    for action, rule in declared.access.items():
        check_rule_source(rule, f"The {action} rule of {declared}", models)

    for name, rules in declared.field_access.items():
        for side, rule in rules.items():
            check_rule_source(
                rule, f"The {side} rule for {name!r} of {declared}", models
            )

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
