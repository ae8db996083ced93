"""Reads the audit trail."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from .definitions import as_datetime, audit, digest, now
from .storage import Tables


@dataclass(frozen=True)
class AuditRecord:
    time: datetime
    principal_id: str | None
    client_id: str | None
    tool: str
    outcome: str
    may_have_committed: bool
    correlation_id: str
    writes: dict[str, list[Any]]


def read_audit(
    tables: Tables,
    principal_id: str | None = None,
    limit: int | None = None,
    *,
    only_known: bool = False,
) -> list[AuditRecord]:
    """Return this app's records of one principal, or of all callers, newest first.

    :param only_known: Leave out the records of format 1, which name no app.
    """
    statement = audit.select().where(tables.may_own(audit), audit.c.expires_at > now())

    if only_known:
        statement = statement.where(audit.c.app_key.is_not(None))

    if principal_id is not None:
        statement = statement.where(audit.c.principal_key == digest(principal_id))

    with tables.begin(audit) as connection:
        newest = statement.order_by(audit.c.created_at.desc()).limit(limit)
        return [
            AuditRecord(
                as_datetime(row.created_at),
                row.principal_id,
                row.client_id,
                row.tool,
                row.outcome,
                row.may_have_committed,
                row.correlation_id,
                row.writes,
            )
            for row in connection.execute(newest)
        ]


def has_other_apps(tables: Tables) -> bool:
    """Whether another app has left records."""
    # One at a time, so that each is read from an end of the index.
    ends = [sa.select(end(audit.c.app_key)) for end in (sa.func.min, sa.func.max)]

    with tables.begin(audit) as connection:
        return any(connection.scalar(end) not in (None, tables.app_key) for end in ends)
