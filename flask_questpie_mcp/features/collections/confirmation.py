"""Ask the user before the operations that a collection lists in ``confirm``."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...context import Context
from ...data.mapping.entities import Entity
from ...errors import ToolError
from ...schema.json_schema import JSONSchema
from ..operation import Arguments
from ..tools import Tool

_NO_FIELDS = JSONSchema({"type": "object", "properties": {}})


@dataclass(frozen=True)
class Change:
    entity: Entity
    operation: str
    count: int = 1


def confirm(changes: Iterable[Change], ctx: Context, rows: object = None) -> None:
    """Ask one question about all the changes that need it. Raise unless accepted.

    :param rows: Identifies the rows that the call's arguments don't name themselves.
    """
    counts: dict[tuple[Entity, str], int] = {}

    for change in changes:
        if change.count and needs_confirmation(change.entity, change.operation):
            key = change.entity, change.operation
            counts[key] = counts.get(key, 0) + change.count

    if not counts:
        return

    # None of the caller's text goes into this, since the user must be able to trust it.
    text = ", and ".join(_describe(*key, count) for key, count in counts.items())
    answer = ctx.ask("confirm", f"{text[0].upper()}{text[1:]}?", _NO_FIELDS, about=rows)

    if answer.action != "accept":
        raise ToolError(
            "The user did not confirm this, so nothing was changed. Don't retry unless"
            " they ask."
        )


def needs_confirmation(entity: Entity, operation: str) -> bool:
    listed = entity.declared.confirm
    is_update = operation in ("link", "unlink")
    return operation in listed or (is_update and "update" in listed)


def with_confirmation(tool: Tool, entity: Entity) -> Tool:
    """Return a single tool that asks first, if its operation needs that."""
    if not needs_confirmation(entity, tool.verb):
        return tool

    def load(arguments: Arguments, ctx: Context) -> object:
        loaded = tool.operation.load(arguments, ctx)
        confirm([Change(entity, tool.verb)], ctx)
        return loaded

    return replace(tool, operation=replace(tool.operation, load=load))


def _describe(entity: Entity, operation: str, count: int) -> str:
    if entity.declared.kind == "globals":
        return f"{operation} {entity.name}"

    preposition = {"link": "to", "unlink": "from"}.get(operation, "in")
    noun = "record" if count == 1 else "records"
    return f"{operation} {count} {noun} {preposition} {entity.name}"
