"""A declaration resolved against its model, once, for the catalog."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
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
    """A foreign key into a table that collections are declared on."""

    attributes: tuple[str, ...]
    #: Each of those collections, with its fields for the columns referred to.
    targets: tuple[tuple[Entity, tuple[Field, ...]], ...]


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
    #: The fields and hops that its rules' filters have named, by mapper and name.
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
