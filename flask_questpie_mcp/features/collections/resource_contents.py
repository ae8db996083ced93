"""Describe a collection or a global to one caller."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ...context import Context
from ...data.access.visibility import CallerView
from ...data.mapping.fields import Field
from ...release_operations import COLLECTION_OPERATIONS
from ..wire_format import without_none
from .released import ReleaseIndex
from .tool_definitions import about


def describe_entity(
    releases: ReleaseIndex, kind: str, name: str, usable: Collection[str], ctx: Context
) -> dict[str, Any]:
    """Return a schema resource, for a caller who may use these operations."""
    entity = releases.registry.entities[kind][name]
    released = releases.entities[entity]
    view = releases.view(released, "get", ctx)
    writable = view.writable() if any_takes("data", usable) else {}
    queried = any_takes("where", usable)
    references = view.references()
    return without_none(
        name=name,
        description=about(released),
        key=[field.name for field in entity.key] if kind == "collections" else None,
        fields={
            each: _field(field, each in writable, queried, references.get(each))
            for each, field in view.readable.items()
        },
        search=search_fields(view, usable),
        relations=describe_relations(view),
    )


def any_takes(argument: str, verbs: Collection[str]) -> bool:
    return any(argument in COLLECTION_OPERATIONS[verb].arguments for verb in verbs)


def search_fields(view: CallerView, usable: Collection[str]) -> list[str] | None:
    names = [field.name for field in view.searchable()]
    return names if names and any_takes("search", usable) else None


def describe_relations(view: CallerView) -> dict[str, dict[str, Any]]:
    return {
        name: {"collection": target.entity.name, "many": relation.many}
        for name, (relation, target) in view.relations().items()
    }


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
