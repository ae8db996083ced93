"""Stores how a run ended, unless the run's own transaction already has."""

from __future__ import annotations

from typing import Any

from ..protocol.replies import Reply
from ..server.failures import Denied
from . import elicitation, rows
from .task_call import TaskCall


def store_outcome(call: TaskCall, reply: Reply) -> None:
    """Store how the run ended, unless its task has already ended some other way."""
    endpoint, task = call.endpoint, call.task
    committed: dict[str, Any] = {"may_have_committed": call.signal.may_have_committed}

    if call.succeeded and call.completed:
        return

    with rows.begin(endpoint) as connection:
        if call.needed is not None and reply.outcome == "input_required":
            recorded = rows.set_status(
                endpoint,
                connection,
                task,
                rows.INPUT_REQUIRED,
                endpoint.settings.task_wait_ms,
                questions=elicitation.ask(task, call.needed),
                **committed,
            )
        else:
            ending = _final_outcome(call, reply)
            recorded = rows.finish(endpoint, connection, task, *ending, **committed)

    if recorded is not None:
        return

    with rows.begin(endpoint) as connection:
        current = rows.read(endpoint, connection, task.id)

        if current is None or not current.is_final:
            return

        if current.status != rows.COMPLETED:
            # A handler that ran to its end may have had effects outside the database.
            committed["may_have_committed"] |= (
                call.succeeded and task.may_have_committed
            )
            rows.update(connection, current, committed)
        elif call.done and not call.succeeded:
            # With several binds, the result was committed before another one failed.
            rows.finish(
                endpoint, connection, current, *_final_outcome(call, reply), **committed
            )


def _final_outcome(call: TaskCall, reply: Reply) -> tuple[str, Any]:
    """Return the status and the outcome. A tool's own error completes its task."""
    if call.succeeded:
        return rows.COMPLETED, {"result": call.result}

    if call.revoked:
        reply = call.fail(Denied())
    elif reply.code == "cancelled":
        return rows.CANCELLED, None

    assert reply.failure is not None
    refused = call.revoked or not call.admitted or "error" in reply.failure
    failed = refused or reply.code in ("internal", "timeout")
    return rows.FAILED if failed else rows.COMPLETED, reply.failure
