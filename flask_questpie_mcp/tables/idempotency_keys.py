"""Idempotency keys, each stored in the transaction of the call that used it."""

from __future__ import annotations

from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from ..context import Context
from ..data.db.error_codes import public_failure
from ..data.db.transaction import roll_back
from ..errors import ToolError
from .definitions import DAY, VERSION, digest, idempotency_keys, now
from .storage import Tables


class IdempotencyKey:
    """One caller's key, for a request that is any JSON value."""

    def __init__(self, tables: Tables, ctx: Context, key: str, request: Any) -> None:
        principal = ctx.principal
        owner = principal and [principal.id, principal.client_id]
        self._tables = tables
        self._session = ctx.db_session
        # Format 1 knows only the first id, and a retry may reach it during a deploy. So
        # the second is used only where another app has the first.
        self._ids = [_digest_json([owner, key, *app]) for app in ([], [tables.app_key])]
        self._id = self._ids[0]
        self._request = _digest_json(request)

    def claim(self) -> dict[str, Any] | None:
        """Reserve the key for this call, or return the result that it already has."""
        if (result := self._read_result()) is not None:
            return result

        try:
            # While another call holds the key, this waits for that call to end.
            self._tables.insert(
                self._connection(),
                idempotency_keys,
                id=self._id,
                version=1,
                expires_at=now() + DAY,
                request=self._request,
                result={},
            )
        except DBAPIError as error:
            if (public := public_failure(error)) is None or public.code != "conflict":
                raise

            # Only a new transaction can see the other call's row. It must not go on to
            # write, since it lacks whatever the app's hooks set up in this one.
            roll_back(self._session)

            if (result := self._read_result()) is None:
                raise ToolError(
                    "Another call was using this 'idempotency_key'. Try again.",
                    "conflict",
                ) from error

        return result

    def save(self, result: dict[str, Any]) -> None:
        statement = idempotency_keys.update().where(idempotency_keys.c.id == self._id)
        self._connection().execute(statement.values(result=result))

    def _read_result(self) -> dict[str, Any] | None:
        connection, columns = self._connection(), idempotency_keys.c
        statement = idempotency_keys.select().where(columns.id.in_(self._ids))
        rows = connection.execute(statement).all()
        row = next((r for r in rows if r.app_key in (None, self._tables.app_key)), None)

        if row is None:
            self._id = self._ids[bool(rows)]
            return None

        self._id = row.id

        if row.expires_at <= now():
            expired = (columns.id == row.id) & (columns.expires_at == row.expires_at)
            connection.execute(idempotency_keys.delete().where(expired))
            return None

        if row.version > VERSION or row.request != self._request:
            raise ToolError(
                "This 'idempotency_key' was already used with other steps. Use a new"
                " key for a new change.",
                "conflict",
            )

        return dict(row.result)

    def _connection(self) -> sa.Connection:
        connection = self._tables.join_session(idempotency_keys)
        assert connection is not None
        return connection


def _digest_json(value: Any) -> str:
    return digest(msgspec.json.encode(value, order="sorted").decode())
