"""Lists and revokes connections. Each is a user's grant to a client, or a token."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from flask import current_app, has_app_context
from sqlalchemy.orm import SessionTransaction

from ..context import Principal
from ..errors import ConfigurationError
from ..server.state import Endpoint
from ..tables.definitions import as_datetime, connections, digest, now
from .transactions import begin
from .urls import resource_of

#: The kinds of connection. A pending one becomes OAuth when its code is exchanged.
PENDING, OAUTH, PERSONAL = "pending", "oauth", "personal"

#: How many connections one user can make in a browser.
MAX_CONNECTIONS = 200

_ID = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Connection:
    id: str
    #: ``"oauth"`` or ``"personal"``.
    kind: str
    principal_id: str
    client_id: str
    name: str
    #: Where the client's code was sent.
    destination: str | None
    scopes: list[str]
    created_at: datetime
    last_used_at: datetime | None
    expires_at: datetime


def list_connections(endpoint: Endpoint, principal_id: str | None) -> list[Connection]:
    """Return the connections of one user, or of all, newest first."""
    statement = connections.select().where(is_for_this_app(endpoint), _is_active())

    if principal_id is not None:
        statement = statement.where(_belongs_to(principal_id))

    with begin(endpoint, connections) as connection:
        rows = connection.execute(statement.order_by(connections.c.created_at.desc()))
        return [
            Connection(
                row.id,
                row.kind,
                row.principal_id,
                row.client_id,
                row.name,
                row.destination,
                row.scopes.split(),
                as_datetime(row.created_at),
                row.last_used_at and as_datetime(row.last_used_at),
                as_datetime(row.expires_at),
            )
            for row in rows
        ]


def below_connection_limit(endpoint: Endpoint, principal_id: str) -> bool:
    """Whether a user may make another connection. Pending ones count too."""
    statement = sa.select(sa.func.count()).where(
        is_for_this_app(endpoint),
        _belongs_to(principal_id),
        connections.c.expires_at > now(),
    )

    with begin(endpoint, connections) as connection:
        return connection.execute(statement).scalar_one() < MAX_CONNECTIONS


def is_used_elsewhere(endpoint: Endpoint, principal_id: str) -> bool:
    """Whether another app in this database has a connection for the same id."""
    others = sa.select(connections.c.id).where(~is_for_this_app(endpoint)).limit(1)

    with begin(endpoint, connections) as connection:
        return connection.scalar(others.where(_belongs_to(principal_id))) is not None


def revoke_connection(endpoint: Endpoint, id: str, principal_id: str | None) -> bool:
    """Revoke a connection, if it is this user's. ``None`` stands for any user."""
    if not _ID.fullmatch(id):
        return False

    statement = connections.delete().where(
        connections.c.id == id, is_for_this_app(endpoint)
    )

    if principal_id is not None:
        statement = statement.where(_belongs_to(principal_id))

    with begin(endpoint, connections) as connection:
        return bool(connection.execute(statement).rowcount)


def revoke_user(endpoint: Endpoint, user: object) -> int:
    """Revoke all of a user's connections and pending codes, and count the former.

    The app's code calls this, so its session's transaction is left as it is.
    """
    if not (has_app_context() and current_app.extensions is endpoint.app.extensions):
        with endpoint.app.app_context():
            return revoke_user(endpoint, user)

    own = _belongs_to(_principal_id(endpoint, user)) & is_for_this_app(endpoint)

    if (shared := _open_sqlite_transaction(endpoint)) is None:
        return delete_connections(endpoint, own)

    # SQLite has one writer, so a second transaction would wait for the app's. Join that
    # one, and repeat the DELETE when it ends, in case it is rolled back.
    engine, pending = shared.engine, [own]

    @sa.event.listens_for(endpoint.database.session(), "after_transaction_end")
    def repeat(session: Any, transaction: SessionTransaction) -> None:
        if transaction.parent is None and pending:
            with engine.begin() as connection:
                _delete(connection, pending.pop())

    return _delete(shared, own)


def delete_connections(endpoint: Endpoint, own: sa.ColumnElement[bool]) -> int:
    """Delete rows one at a time, so that each is locked before its index entries.

    A refresh locks them in that order, and on MariaDB the other order deadlocks.
    """
    find = sa.select(connections.c.id).where(own).order_by(connections.c.id)

    # Apart, because a transaction may be unable to delete what changed after its read.
    with endpoint.tables.begin(connections) as connection:
        if not (ids := connection.scalars(find).all()):
            return 0

    with endpoint.tables.begin(connections) as connection:
        return sum(_delete(connection, connections.c.id == id) for id in ids)


def _delete(connection: sa.Connection, own: sa.ColumnElement[bool]) -> int:
    count = connection.execute(connections.delete().where(own, _is_active())).rowcount
    connection.execute(connections.delete().where(own))
    return count


def _open_sqlite_transaction(endpoint: Endpoint) -> sa.Connection | None:
    session = endpoint.database.existing_session()

    if session is None or not session.in_transaction():
        return None

    if endpoint.tables.engine.dialect.name != "sqlite":
        return None

    connection = endpoint.tables.join_session(connections)
    driver: Any = connection and connection.connection.driver_connection
    return connection if driver and driver.in_transaction else None


def _principal_id(endpoint: Endpoint, user: Any) -> str:
    if isinstance(user, Principal):
        return user.id

    if isinstance(user, str | int | UUID) and not isinstance(user, bool):
        return str(user)

    loaders = endpoint.declared.loaders

    for id in ids_of(user):
        if loaders.principal is None or loaders.user is None:
            return id

        # A 'principal_loader' chooses its own ids. A wrong guess would revoke nothing.
        if id in ids_of(loaders.user(Principal(id))):
            return id

    raise ConfigurationError(
        f"'revoke_connections' can't tell the principal's id of this"
        f" {type(user).__name__}. Pass that id instead."
    )


def ids_of(user: Any) -> list[str]:
    login_id = user.get_id() if hasattr(user, "get_id") else None
    return [str(id) for id in (login_id, getattr(user, "id", None)) if id is not None]


def is_for_this_app(endpoint: Endpoint) -> sa.ColumnElement[bool]:
    """Another app may share the database, with other users under the same ids."""
    return connections.c.resource_key == digest(resource_of(endpoint.settings))


def _belongs_to(principal_id: str) -> sa.ColumnElement[bool]:
    return connections.c.principal_key == digest(principal_id)


def _is_active() -> sa.ColumnElement[bool]:
    return (connections.c.kind != PENDING) & (connections.c.expires_at > now())
