"""Run ``collections_write``: all of its steps are stored, or none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...context import Context
from ...data.db.app_session import deferring_commits, use_primary
from ...data.input_errors import invalid
from ...data.mapping.entities import Entity
from ...data.reading.record_shapes import Record
from ...data.row_keys import id_of
from ...data.writing.bulk_writes import check_row_count, lock_matching
from ...data.writing.many_to_many import change_links
from ...errors import ToolError
from ...schema.json_values import decode_text
from ...settings import Settings
from ...tables.idempotency_keys import IdempotencyKey
from ...tables.storage import Tables
from ..operation import Arguments
from ..wire_format import without_none
from .calls import check_names
from .collection_tools import NotedResult
from .confirmation import Change, confirm, needs_confirmation
from .members import CallerMembers, Members
from .step_references import resolve_references
from .steps import LINKS, Step, normalize_step, read_steps, step_errors

MAX_KEY_LENGTH = 255


def normalize_batch(given: Arguments) -> Arguments:
    """Decode steps that were sent as text or alone, and drop empty arguments."""
    arguments = {name: each for name, each in given.items() if each not in (None, "")}

    if "steps" not in arguments and "operation" in arguments:
        key = arguments.pop("idempotency_key", None)
        arguments = without_none(steps=arguments, idempotency_key=key)

    steps = decode_text(arguments.get("steps"))

    if isinstance(steps, dict | list):
        steps = [steps] if isinstance(steps, dict) else steps
        arguments["steps"] = list(map(normalize_step, steps))

    return given if arguments == given else arguments


@dataclass(frozen=True)
class Batches:
    members: Members
    settings: Settings
    tables: Tables

    def run(self, arguments: Arguments, ctx: Context) -> Record:
        is_batch = self.settings.batch_writes
        known = ["steps", "idempotency_key"] if is_batch else ["steps"]
        check_names(arguments, known, ["steps"])
        caller = CallerMembers(self.members, ctx)
        steps = read_steps(arguments["steps"], caller, is_batch)
        rows = sum(max(step.count, 1) for step in steps)
        check_row_count(rows, self.settings.max_write_rows)
        use_primary(ctx.db_session)
        key = self._read_key(arguments.get("idempotency_key"), steps, ctx)

        if key is not None and (first := key.claim()) is not None:
            return first | {"replayed": True}

        changes = [Change(s.entity, s.operation, s.count) for s in steps]
        confirm(changes, ctx, [self._rows_to_confirm(step, ctx) for step in steps])
        result = _run_steps(steps, caller)

        if key is not None:
            key.save(result)

        return result

    def _rows_to_confirm(self, step: Step, ctx: Context) -> list[Any] | None:
        """Return the rows that a ``where`` matches, and keep them from changing."""
        if "where" not in step.arguments:
            return None

        if not needs_confirmation(step.entity, step.operation):
            return None

        view = self.members.view(step.entity.name, step.tool.verb, ctx)

        try:
            where = resolve_references(view, {"where": step.arguments["where"]}, {})
        except ToolError:
            return None  # It names a row that an earlier step has yet to create.

        # Earlier steps may change which rows match, so the count is checked later.
        with step_errors(step.index):
            return lock_matching(view, where["where"], self.settings.max_write_rows)

    def _read_key(
        self, given: Any, steps: Sequence[Step], ctx: Context
    ) -> IdempotencyKey | None:
        path = "idempotency_key"

        if given is None:
            return None

        if type(given) not in (str, int) or len(str(given)) > MAX_KEY_LENGTH:
            raise invalid(path, f"Must be text of up to {MAX_KEY_LENGTH} characters.")

        if ctx.principal is None and ctx.access_mode != "system":
            raise invalid(path, "Only a signed-in caller can use one. Leave it out.")

        for step in steps:
            bind = ctx.db_session.get_bind(step.entity.mapper)

            if bind.engine is not self.tables.engine:
                raise invalid(
                    path,
                    f"It can't be used with {step.entity.name}, which is in another"
                    " database. Leave it out.",
                )

        request = [[s.entity.name, s.operation, s.arguments] for s in steps]
        return IdempotencyKey(self.tables, ctx, str(given), request)


def _run_steps(steps: Sequence[Step], caller: CallerMembers) -> Record:
    session = caller.ctx.db_session
    created: dict[int, tuple[Entity, Record]] = {}
    results, notes = [], []

    for step in steps:
        # A hook that commits must not store the steps so far.
        with step_errors(step.index), deferring_commits(session):
            record = _run_step(step, caller, created)

        if step.operation == "create":
            created[step.index] = step.entity, record

        if isinstance(record, NotedResult) and record.note:
            notes.append(f"Step {step.index}: {record.note}")

        results.append(_summarize(step, record))
        # As in a call of its own, the next step's hooks must see what this one wrote.
        session.flush()
        session.expire_all()

    return NotedResult({"results": results}, "\n".join(notes))


def _run_step(
    step: Step, caller: CallerMembers, created: dict[int, tuple[Entity, Record]]
) -> Record:
    ctx, records = caller.ctx, list[Record]()

    def handler() -> Record:
        view = caller.members.view(step.entity.name, step.tool.verb, ctx)
        arguments = resolve_references(view, step.arguments, created)

        if step.operation in LINKS:
            id, relation, ids = (arguments[n] for n in ("id", "relation", "ids"))
            record = change_links(view, id, relation, ids, add=step.operation == "link")
        else:
            record = step.tool.operation.handler(arguments, ctx)

        records.append(record)
        return record

    caller.invoke(step.tool, handler)

    # A workload's handoff may return without running it.
    if not records:
        raise ToolError("The step was not run.")

    return records[0]


def _summarize(step: Step, record: Record) -> Record:
    if "where" in step.arguments:
        return {"count": record["count"]}

    if step.operation == "delete":
        return {"id": record["id"]}

    return {"id": id_of(step.entity, record)}
