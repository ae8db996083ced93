"""Draft a declaration's ``relations``, ``linkable`` and ``search``."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper

from ..data.collection_options import declare
from ..data.mapping.entities import resolve

_MAX_SEARCH_FIELDS = 4
#: Fields by which people usually look a record up.
_SEARCH_FIELD_NAME = re.compile(
    r"name|title|subject|label|e_?mail|company|headline|sku|^(first|last)$", re.I
)


def draft_relations(model: type[Any], names: Mapping[Any, str]) -> dict[str, str]:
    """Return the relationships whose rows are of a collection, by model."""
    mapper: Mapper[Any] = sa.inspect(model)
    return {
        each.key: names[each.mapper.class_]
        for each in mapper.relationships
        if each.entity is each.mapper and each.mapper.class_ in names
    }


def draft_linkable(model: type[Any], relations: Collection[str]) -> list[str]:
    """Return the many-to-many relations that can be written."""
    return [
        each.key
        for each in sa.inspect(model).relationships
        if each.key in relations
        and each.secondary is not None
        and each.uselist
        and not each.viewonly
    ]


def draft_search(model: type[Any], fields: list[str]) -> list[str]:
    """Return the text fields that look like names, or else the first few."""
    entity = resolve(
        declare("collections", "model", model, access=False, fields=fields)
    )
    texts = [
        name
        for name, field in entity.fields.items()
        if field.kind.name == "text"
        and "contains" in field.operators
        and field.column is not None
        and not field.column.foreign_keys
        and field.column is not entity.mapper.polymorphic_on
    ]
    named = [name for name in texts if _SEARCH_FIELD_NAME.search(name)]
    return (named or texts)[:_MAX_SEARCH_FIELDS]
