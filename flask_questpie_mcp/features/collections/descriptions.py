"""Describe a collection or a global for the schema resources."""

from __future__ import annotations

from typing import Any

from ...context import Context
from ...data.fields import Field
from ..tools import without_none
from .definitions import about
from .released import Releases


def describe_entity(
    releases: Releases, kind: str, name: str, ctx: Context
) -> dict[str, Any]:
    """Return the fields, types, operators and relations that this caller sees."""
    entity = releases.registry.entities[kind][name]
    released = releases.entities[entity]
    view = releases.view(released, "get", ctx)
    usable = {verb for verb, access in released.access.items() if access.allows(ctx)}
    writable = view.writable() if usable & {"create", "update"} else {}
    queried = bool(usable & {"list", "count"})
    references = view.references()
    return without_none(
        name=name,
        description=about(released),
        key=[field.name for field in entity.key] if kind == "collections" else None,
        fields={
            each: _field(field, each in writable, queried, references.get(each))
            for each, field in view.readable.items()
        },
        search=[f.name for f in view.searchable() if queried] or None,
        relations={
            each: {"collection": target.entity.name, "many": relation.many}
            for each, (relation, target) in view.relations().items()
        },
    )


def _field(
    field: Field, writable: bool, queried: bool, references: str | None
) -> dict[str, Any]:
    return without_none(
        type=field.kind.name,
        description=field.description,
        references=references,
        schema=field.json_schema,
        nullable=field.nullable,
        writable=writable,
        required=field.required if writable else None,
        operators=list(field.operators) if queried else None,
        sortable=field.sortable if queried else None,
    )
