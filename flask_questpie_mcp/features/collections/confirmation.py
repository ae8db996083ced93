"""Ask the user before the operations that a collection lists in ``confirm``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...context import Context
from ...data.mapping.entities import Entity
from ...data.writing.bulk_writes import lock_matching
from ...errors import ToolError
from ...schema.json_schema import JSONSchema
from .released import ReleaseIndex
from .step_references import resolve_references
from .steps import Step, step_errors

_NO_FIELDS = JSONSchema({"type": "object", "properties": {}})


def confirm(steps: Sequence[Step], releases: ReleaseIndex, ctx: Context) -> None:
    """Ask one question about all the steps that need it. Raise unless accepted.

    Every write by a tool comes here first. A single tool's call is one step.
    """
    counts: dict[tuple[Entity, str], int] = {}

    for step in steps:
        if step.count and _needs_confirmation(step):
            key = step.entity, step.operation
            counts[key] = counts.get(key, 0) + step.count

    if not counts:
        return

    rows = [_lock_matches(step, releases, ctx) for step in steps]
    # None of the caller's text goes into this, since the user must be able to trust it.
    text = ", and ".join(_describe(*key, count) for key, count in counts.items())
    answer = ctx.ask("confirm", f"{text[0].upper()}{text[1:]}?", _NO_FIELDS, about=rows)

    if answer.action != "accept":
        raise ToolError(
            "The user did not confirm this, so nothing was changed. Don't retry unless"
            " they ask."
        )


def _needs_confirmation(step: Step) -> bool:
    listed = step.entity.declared.confirm
    return step.operation in listed or step.verb in listed


def _lock_matches(step: Step, releases: ReleaseIndex, ctx: Context) -> list[Any] | None:
    """Return the rows that a ``where`` matches, and keep them from changing."""
    if "where" not in step.arguments or not _needs_confirmation(step):
        return None

    view = releases.view(step.released, step.verb, ctx)

    try:
        where = resolve_references(view, {"where": step.arguments["where"]}, {})
    except ToolError:
        return None  # It names a row that an earlier step has yet to create.

    # Earlier steps may change which rows match, so the count is checked later.
    with step_errors(step.index):
        return lock_matching(view, where["where"], releases.settings.max_write_rows)


def _describe(entity: Entity, operation: str, count: int) -> str:
    if entity.declared.kind == "globals":
        return f"{operation} {entity.name}"

    preposition = {"link": "to", "unlink": "from"}.get(operation, "in")
    noun = "record" if count == 1 else "records"
    return f"{operation} {count} {noun} {preposition} {entity.name}"
