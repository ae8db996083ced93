"""Reads the audit trail."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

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
    tables: Tables, principal_id: str | None = None, limit: int | None = None
) -> list[AuditRecord]:
    """Return the records of one principal, or of all callers, newest first."""
    statement = audit.select().where(audit.c.expires_at > now(), tables.may_own(audit))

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
