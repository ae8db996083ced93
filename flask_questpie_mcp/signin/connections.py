"""List and revoke users' grants to clients, and end them when their user changes.

A connection is one such grant, or one personal token. It belongs to one user, and not
just to an id that another may get. Two things end it, and each covers what the other
can't see:

- It holds a digest of the user's credential, which every request compares. That sees a
  change by any means, and a new user under the same id, but needs a password.
- It names the user's row. When the ORM deletes that row, inserts another with its key,
  or changes its password, the connection is deleted after the commit. That needs no
  password, and also stops open streams and running tasks. See :func:`watch_users`.

The second follows the app's own writes, so it must never fail them or lock anything
inside their transaction, and must cost nothing for a model that isn't a user.
"""

from __future__ import annotations

import hmac
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from itertools import product
from operator import getitem
from time import monotonic
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from flask import current_app, has_app_context
from sqlalchemy.orm import (
    InstanceState,
    Mapper,
    SessionTransaction,
    object_mapper,
    object_session,
)

from ..config import EXTENSION_KEY
from ..context import Identity, Principal
from ..db.app_session import after_commit
from ..db.tables import as_datetime, as_tool_errors, connections, digest, now
from ..errors import ConfigurationError
from ..server.endpoint import Endpoint
from ..subrequest import call_in_context
from .pages import resource_of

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


PASSWORD_NAMES = ("password_hash", "hashed_password", "password", "_password")

_BATCH_KEY = "questpie_mcp.ended_users"
_MAX_KEYS = 400


@dataclass
class _UserTables:
    """The tables that an app's user loader has returned rows of, in any process."""

    names: set[str] = field(default_factory=set)
    #: When to look for more in the stored connections.
    stale_at: float = 0


@dataclass(frozen=True)
class _Row:
    table: str
    key: str
    #: What may be its principal's id. A connection of format 1 names nothing else.
    ids: list[str]
    is_login_user: bool


_apps: WeakKeyDictionary[Endpoint, _UserTables] = WeakKeyDictionary()


def credential_digest(endpoint: Endpoint, identity: Identity, key: str) -> str | None:
    """Return a keyed digest of the user's credential, or ``None`` if none is known."""
    user = identity.user if identity.load_user else identity.principal

    if (load := endpoint.declared.loaders.credential) is not None:
        if not isinstance(credential := load(user), str | bytes | None):
            raise ConfigurationError(
                "The 'credential_loader' must return a string, not"
                f" {type(credential).__name__}."
            )

        values = [credential]
    elif not (values := passwords_of(user)):
        return None

    texts = [
        each.encode(errors="surrogatepass") if isinstance(each, str) else each
        for each in values
    ]
    message = b"\0".join(each for each in texts if isinstance(each, bytes))
    return hmac.digest(key.encode(), message, "sha256").hex()


def passwords_of(user: Any) -> list[Any]:
    """Return the value of each password that a user has a place for."""
    if isinstance(instance := sa.inspect(user, raiseerr=False), InstanceState):
        values = [getattr(user, key) for key in password_columns(instance.mapper)]
    else:
        readers: list[Any] = [getattr, getitem]
        values = []

        # An object, a dict or a driver's row. A property may be write-only.
        for name, read in product(PASSWORD_NAMES, readers):
            with suppress(Exception):
                values.append(read(user, name))

    # SQLAlchemy-Utils wraps the hash in an object.
    return [getattr(each, "hash", each) for each in values]


@lru_cache(maxsize=256)
def password_columns(mapper: Mapper[Any]) -> list[str]:
    """Return the attributes that map a model's password, by their name or its."""
    return sorted(
        key
        for key, column in mapper.columns.items()
        if key in PASSWORD_NAMES or getattr(column, "name", None) in PASSWORD_NAMES
    )


def user_columns(endpoint: Endpoint, identity: Identity) -> dict[str, str]:
    """Return the columns that name a connection's user, if the ORM maps them."""
    instance = sa.inspect(identity.user, raiseerr=False)

    if not isinstance(instance, InstanceState) or instance.identity is None:
        return {}

    _apps[endpoint].names.add(table := _table_of(instance.mapper))
    return {"user_table": table, "user_key": _key_of(table, instance.identity)}


def watch_users(endpoint: Endpoint) -> None:
    """End this app's connections when the ORM ends their users."""
    _apps[endpoint] = _UserTables()

    if not sa.event.contains(Mapper, "before_delete", _on_delete):
        sa.event.listen(Mapper, "before_delete", _on_delete)
        sa.event.listen(Mapper, "after_insert", _on_insert)
        sa.event.listen(Mapper, "before_update", _on_update)


def _on_delete(mapper: Mapper[Any], connection: sa.Connection, target: Any) -> None:
    for endpoint in _current_apps():
        if _may_be_user(endpoint, mapper) or _is_stale(endpoint):
            _end_after_commit(endpoint, connection, target)


def _on_insert(mapper: Mapper[Any], connection: sa.Connection, target: Any) -> None:
    """The key's last user may have gone unseen, in a cascade or a bulk delete."""
    for endpoint in _current_apps():
        if _may_be_user(endpoint, mapper):
            _end_after_commit(endpoint, connection, target)


def _on_update(mapper: Mapper[Any], connection: sa.Connection, target: Any) -> None:
    keys = password_columns(mapper)

    if keys and any(sa.inspect(target).attrs[k].history.has_changes() for k in keys):
        for endpoint in _current_apps():
            if endpoint.declared.loaders.credential is None:
                _end_after_commit(endpoint, connection, target)


def _current_apps() -> list[Endpoint]:
    if not has_app_context():
        return list(_apps)

    endpoint: Any = current_app.extensions.get(EXTENSION_KEY)
    return [endpoint] if endpoint in _apps else []


def _may_be_user(endpoint: Endpoint, mapper: Mapper[Any]) -> bool:
    return (
        _is_login_user(mapper)
        or _table_of(mapper) in _apps[endpoint].names
        or bool(password_columns(mapper))
    )


def _is_login_user(mapper: Mapper[Any]) -> bool:
    return hasattr(mapper.class_, "is_authenticated")


def _is_stale(endpoint: Endpoint) -> bool:
    """An app's own loader may return any model, and only another process may know."""
    return (
        bool(endpoint.declared.loaders.user) and monotonic() >= _apps[endpoint].stale_at
    )


def _end_after_commit(
    endpoint: Endpoint, connection: sa.Connection, target: Any
) -> None:
    if not has_app_context():  # Then only its database says whose user it is.
        engines = call_in_context(endpoint.app.app_context(), endpoint.database.engines)

        if not any(engine.pool is connection.engine.pool for engine in engines):
            return

    mapper = object_mapper(target)
    session, table, ids = object_session(target), _table_of(mapper), []
    assert session is not None
    key = sa.inspect(target).identity or mapper.primary_key_from_instance(target)

    with suppress(Exception):  # 'get_id' may fail for a user that isn't complete yet.
        ids = ids_of(target)

    # One batch for each transaction or savepoint, which is dropped if that is undone.
    owner = endpoint, session.get_nested_transaction() or session.get_transaction()

    if session.info.get(_BATCH_KEY, [None])[0] != owner:
        session.info[_BATCH_KEY] = owner, (batch := list[_Row]())
        end = partial(_end_connections, endpoint, batch)
        after_commit(session, partial(call_in_context, endpoint.app.app_context(), end))

    row = _Row(table, _key_of(table, key), ids, _is_login_user(mapper))
    session.info[_BATCH_KEY][1].append(row)


def _end_connections(endpoint: Endpoint, rows: list[_Row]) -> None:
    # Until the tables are created or upgraded, the app's own writes go on.
    with suppress(ConfigurationError):
        known = (
            _stored_tables(endpoint) if _is_stale(endpoint) else _apps[endpoint].names
        )

        while batch := rows[-_MAX_KEYS:]:
            del rows[-_MAX_KEYS:]
            users = [row for row in batch if row.is_login_user or row.table in known]
            ids = [digest(id) for row in users for id in row.ids]
            by_row = connections.c.user_key.in_([row.key for row in batch])
            by_id = connections.c.principal_key.in_(ids) & connections.c.login.is_(None)
            delete_connections(endpoint, (by_row | by_id) & is_for_this_app(endpoint))


def _stored_tables(endpoint: Endpoint) -> set[str]:
    tables, column = _apps[endpoint], connections.c.user_table
    find = sa.select(column).where(is_for_this_app(endpoint), column.is_not(None))

    with endpoint.tables.begin(connections) as connection:
        tables.names.update(connection.scalars(find.distinct()))

    tables.stale_at = monotonic() + (60 if tables.names else 0)
    return tables.names


def _table_of(mapper: Mapper[Any]) -> str:
    base = mapper.base_mapper
    return str(getattr(base.local_table, "fullname", base.class_.__name__))


def _key_of(table: str, primary_key: Any) -> str:
    return digest(json.dumps([table, *map(str, primary_key)]))


@contextmanager
def begin(endpoint: Endpoint, *tables: sa.Table) -> Iterator[sa.Connection]:
    """Begin a transaction, after the app's session has given back its connection.

    The user loader took that one. Requests that each held it while waiting for a second
    could drain the pool.
    """
    endpoint.database.return_connection()

    with as_tool_errors("busy"), endpoint.tables.begin(*tables) as connection:
        yield connection
