"""Run ``collections_write``: all of its steps are stored, or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...context import Context
from ...data.db.app_session import deferring_commits, use_primary
from ...data.input_errors import invalid
from ...data.mapping.entities import Entity
from ...data.reading.record_shapes import Record
from ...data.row_keys import id_of
from ...data.writing.bulk_writes import check_row_count
from ...errors import ToolError
from ...schema.json_values import decode_text
from ...tables.idempotency_keys import IdempotencyKey
from ...tables.storage import Tables
from ..operation import Arguments
from ..wire_format import without_none
from .calls import NotedResult, check_names, run_tool
from .confirmation import confirm
from .members import Caller
from .step_references import resolve_references
from .steps import Step, normalize_step, read_steps, step_errors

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


def run_batch(tables: Tables, caller: Caller, arguments: Arguments) -> Record:
    ctx, settings = caller.ctx, caller.releases.settings
    known = ["steps", "idempotency_key"] if settings.batch_writes else ["steps"]
    check_names(arguments, known, ["steps"])
    steps = read_steps(arguments["steps"], caller)
    check_row_count(sum(max(step.count, 1) for step in steps), settings.max_write_rows)
    use_primary(ctx.db_session)
    key = _read_key(arguments.get("idempotency_key"), steps, tables, ctx)

    if key is not None and (first := key.claim()) is not None:
        return first | {"replayed": True}

    confirm(steps, caller.releases, ctx)
    result = _run_steps(steps, caller)

    if key is not None:
        key.save(result)

    return result


def _read_key(
    given: Any, steps: Sequence[Step], tables: Tables, ctx: Context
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

        if bind.engine is not tables.engine:
            raise invalid(
                path,
                f"It can't be used with {step.entity.name}, which is in another"
                " database. Leave it out.",
            )

    request = [[s.entity.name, s.operation, s.arguments] for s in steps]
    return IdempotencyKey(tables, ctx, str(given), request)


def _run_steps(steps: Sequence[Step], caller: Caller) -> Record:
    session = caller.ctx.db_session
    created: dict[int, tuple[Entity, Record]] = {}
    results, notes = [], []

    for step in steps:
        # A hook that commits must not store the steps so far.
        with step_errors(step.index), deferring_commits(session):
            record = _run_step(step, caller, created)

        if step.operation == "create":
            created[step.index] = step.entity, record

        if record.note:
            notes.append(f"Step {step.index}: {record.note}")

        results.append(_summarize(step, record))
        # As in a call of its own, the next step's hooks must see what this one wrote.
        session.flush()
        session.expire_all()

    return NotedResult({"results": results}, "\n".join(notes))


def _run_step(
    step: Step, caller: Caller, created: dict[int, tuple[Entity, Record]]
) -> NotedResult:
    releases, records = caller.releases, list[NotedResult]()

    def handler(given: Arguments, ctx: Context) -> Record:
        view = releases.view(step.released, step.verb, ctx)
        arguments = resolve_references(view, given, created)
        records.append(run_tool(view, step.operation, arguments, releases.settings))
        return records[0]

    caller.invoke(releases.tools[step.entity.name][step.verb], handler, step.arguments)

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
