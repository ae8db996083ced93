"""Records each call that may change data, for ``MCP_AUDIT``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from ..data.db.transaction import unguarded
from ..errors import logger
from ..protocol.replies import InputRequired
from ..tables.definitions import DAY, audit, digest, now
from .call import Call
from .failures import error_code


def record_success(call: Call, result: bytes) -> None:
    """Add the record to the call's transaction, so that both commit or neither."""
    tables = call.state.tables

    if (connection := tables.join_session(audit)) is not None:
        _insert(call, connection, "ok")
    else:
        with unguarded(), tables.begin(audit) as connection:
            _insert(call, connection, "ok")


@contextmanager
def record_failure(call: Call) -> Iterator[None]:
    """Record an exception from the block, once its transaction has been rolled back."""
    try:
        yield
    except InputRequired:
        # The handler will run again, so this run counts only if it stored something.
        if call.signal.may_have_committed:
            _record_separately(call, "input_required")

        raise
    except BaseException as error:
        _record_separately(call, error_code(error))
        raise


def _record_separately(call: Call, outcome: str) -> None:
    try:
        with unguarded(), call.state.tables.begin(audit) as connection:
            # With several binds, the "ok" may have been committed before one failed.
            if call.signal.may_have_committed:
                connection.execute(audit.delete().where(audit.c.id == _record_id(call)))

            _insert(call, connection, outcome)
    except Exception:
        logger.exception(
            "A failed call was not audited (correlation id %s).", call.correlation_id
        )


def _insert(call: Call, connection: sa.Connection, outcome: str) -> None:
    principal, writes = call.principal, dict[str, list[Any]]()
    may_have_committed = outcome != "ok" and call.signal.may_have_committed

    if outcome == "ok" or may_have_committed:
        for name, key in call.writes:
            writes.setdefault(name, []).append(key)

    call.state.tables.insert(
        connection,
        audit,
        id=_record_id(call),
        expires_at=now() + call.state.settings.audit_days * DAY,
        principal_key=principal and digest(principal.id),
        principal_id=principal and principal.id,
        client_id=principal and principal.client_id,
        tool=call.operation,
        outcome=outcome,
        may_have_committed=may_have_committed,
        correlation_id=call.correlation_id,
        writes=writes,
    )


def _record_id(call: Call) -> str:
    """A legacy client's call runs again after each question, with more answers."""
    return f"{call.correlation_id}-{len(call.answers)}"
