"""Records each call that may change data, for ``MCP_AUDIT``."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import sqlalchemy as sa

from ..data.db.transaction import unguarded
from ..errors import logger
from ..protocol.replies import InputRequired
from ..tables.definitions import DAY, audit, digest, now
from .call import Call
from .failures import error_code

UNFINISHED = "unfinished"


@contextmanager
def record(call: Call, *, dry_run: bool) -> Iterator[None]:
    """Record a success in the block's transaction, or a failure after its rollback.

    :param dry_run: Record only a failure. The real run follows, with its own record.
    """
    record_id = call.audit_id or secrets.token_hex(16)

    if not dry_run:
        call.before_commit.append(partial(_record_success, record_id))

    try:
        yield
    except InputRequired:
        # The handler will run again, so this run counts only if it stored something.
        if call.signal.may_have_committed:
            _record_failure(record_id, call, "input_required")

        raise
    except BaseException as error:
        _record_failure(record_id, call, error_code(error))
        raise


def record_start(call: Call, connection: sa.Connection) -> None:
    """Add a record that stays if the process dies. :func:`record` replaces it."""
    assert call.audit_id is not None
    _insert(call.audit_id, call, connection, UNFINISHED)


def discard_start(call: Call, connection: sa.Connection) -> None:
    """Delete the record of :func:`record_start`, unless it has been replaced."""
    unfinished = (audit.c.id == call.audit_id) & (audit.c.outcome == UNFINISHED)
    connection.execute(audit.delete().where(unfinished))


def _record_success(record_id: str, call: Call, result: object) -> None:
    tables = call.endpoint.tables

    if (connection := tables.join_session(audit)) is not None:
        _insert(record_id, call, connection, "ok")
    else:
        with unguarded(), tables.begin(audit) as connection:
            _insert(record_id, call, connection, "ok")


def _record_failure(record_id: str, call: Call, outcome: str) -> None:
    try:
        with unguarded(), call.endpoint.tables.begin(audit) as connection:
            _insert(record_id, call, connection, outcome)
    except Exception:
        logger.exception(
            "A failed call was not audited (correlation id %s).", call.correlation_id
        )


def _insert(
    record_id: str, call: Call, connection: sa.Connection, outcome: str
) -> None:
    principal, writes = call.principal, dict[str, list[Any]]()
    may_have_committed = outcome != "ok" and call.signal.may_have_committed

    if outcome == "ok" or may_have_committed:
        for name, key in call.writes:
            writes.setdefault(name, []).append(key)

    # With several binds, an "ok" may have been committed before one of them failed.
    if outcome != UNFINISHED and (call.audit_id or may_have_committed):
        is_own = audit.c.id == record_id

        # Read first. Deleting a missing row locks its gap on MySQL, and two calls that
        # each then insert into that gap deadlock.
        if connection.scalar(sa.select(audit.c.id).where(is_own)):
            connection.execute(audit.delete().where(is_own))

    call.endpoint.tables.insert(
        connection,
        audit,
        id=record_id,
        expires_at=now() + call.endpoint.settings.audit_days * DAY,
        principal_key=principal and digest(principal.id),
        principal_id=principal and principal.id,
        client_id=principal and principal.client_id,
        tool=call.operation,
        outcome=outcome,
        may_have_committed=may_have_committed or outcome == UNFINISHED,
        correlation_id=call.correlation_id,
        writes=writes,
    )
