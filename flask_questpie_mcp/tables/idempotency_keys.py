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
        self._id = _digest_json([owner, key])
        self._request = _digest_json(request)
        self._is_row = idempotency_keys.c.id == self._id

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
        statement = idempotency_keys.update().where(self._is_row)
        self._connection().execute(statement.values(result=result))

    def _read_result(self) -> dict[str, Any] | None:
        connection = self._connection()
        row = connection.execute(idempotency_keys.select().where(self._is_row)).first()

        if row is None:
            return None

        if row.expires_at <= now():
            expired = idempotency_keys.c.expires_at == row.expires_at
            connection.execute(idempotency_keys.delete().where(self._is_row, expired))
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
