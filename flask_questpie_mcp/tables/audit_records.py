"""Reads the audit trail."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from .definitions import as_datetime, audit, connections, digest, now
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
    own = audit.c.app_key == tables.app_key if only_known else tables.may_own(audit)
    statement = audit.select().where(own, audit.c.expires_at > now())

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


def has_other_apps(tables: Tables, resource: str | None = None) -> bool:
    """Whether another app has left records or, given this one's URL, connections."""
    ends = sa.select(sa.func.min(audit.c.app_key), sa.func.max(audit.c.app_key))
    foreign = sa.exists().where(connections.c.resource_key != digest(resource or ""))

    with tables.begin(audit, connections) as connection:
        if set(connection.execute(ends).one()) - {None, tables.app_key}:
            return True

        return resource is not None and bool(connection.scalar(sa.select(foreign)))
