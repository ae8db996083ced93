"""Connections: what one user has granted to one client, in one tenant.

A connection has a row for each time that the user signed in. Each row keeps its own
login and tokens, so a second laptop changes nothing that the first one's calls see, and
a replayed token ends only the sign-in that it came from. All that people do applies to
every row: the rows are listed, given permissions and revoked as one. A personal token
is a client of its own, and so has one row.

A connection is tied to one user, and not just to an id that another may get. Two things
end it, and each covers what the other can't see:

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
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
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
from flask import current_app, g, has_app_context
from sqlalchemy.orm import (
    InstanceState,
    Mapper,
    SessionTransaction,
    object_mapper,
    object_session,
)

from ..config import EXTENSION_KEY
from ..context import Context, Identity, Principal
from ..db.app_session import after_commit
from ..db.tables import (
    as_datetime,
    as_tool_errors,
    audit,
    connections,
    digest,
    now,
    tokens,
)
from ..errors import ConfigurationError
from ..server.endpoint import Endpoint
from ..server.saved_requests import SavedRequest
from ..subrequest import call_in_context
from .pages import resource_of

#: The kinds of connection. A pending one becomes OAuth when its code is exchanged.
PENDING, OAUTH, PERSONAL = "pending", "oauth", "personal"

#: How many connections one user can make in a browser.
MAX_CONNECTIONS = 200

_ID = re.compile(r"[0-9a-f]{32}")


#: How many sign-ins a connection keeps. A new one ends the least recently used.
MAX_SIGN_INS = 50

_Rows = list[sa.Row[Any]]


@dataclass(frozen=True)
class Connection:
    id: str
    #: ``"oauth"`` or ``"personal"``.
    kind: str
    principal_id: str
    tenant: str | None
    client_id: str
    name: str
    #: Where the client's latest code was sent.
    destination: str | None
    scopes: list[str]
    created_at: datetime
    last_used_at: datetime | None
    expires_at: datetime


def list_connections(
    endpoint: Endpoint, principal_id: str | None, tenant: str | None = None
) -> list[Connection]:
    """Return the connections that match what is given, newest first."""
    groups: dict[object, _Rows] = {}

    for row in _find(endpoint, principal_id, tenant):
        if row.kind != PENDING:
            groups.setdefault(_owner(row), []).append(row)

    return [_as_connection(group) for group in reversed(groups.values())]


def _as_connection(rows: _Rows) -> Connection:
    first, last = rows[0], rows[-1]
    used_at = max(row.last_used_at or 0 for row in rows)
    return Connection(
        first.shared_id or first.id,
        first.kind,
        first.principal_id,
        first.tenant,
        first.client_id,
        last.name,
        last.destination,
        sorted({scope for row in rows for scope in row.scopes.split()}),
        as_datetime(first.created_at),
        as_datetime(used_at) if used_at else None,
        as_datetime(max(row.expires_at for row in rows)),
    )


def _read(
    endpoint: Endpoint, connection: sa.Connection, *where: sa.ColumnElement[bool]
) -> _Rows:
    """Return this app's unexpired rows, oldest first."""
    columns = connections.c
    statement = sa.select(*(each for each in columns if each is not columns.login))
    statement = statement.where(is_for_this_app(endpoint), *where)
    rows = connection.execute(statement.order_by(columns.created_at, columns.id))
    return [row for row in rows if row.expires_at > now()]


def _find(
    endpoint: Endpoint,
    principal_id: str | None,
    tenant: str | None,
    *where: sa.ColumnElement[bool],
) -> _Rows:
    """Return the rows that match what is given.

    A row from before the app had tenants takes one on its next use. Until then it is in
    each that its user is in.
    """
    key, logins = connections.c.tenant_key, {}

    if principal_id is not None:
        where += (_belongs_to(principal_id),)

    with _begin_beside_app(endpoint) as connection:
        if tenant is None:
            return _read(endpoint, connection, *where)

        if endpoint.declared.loaders.tenants is not None:
            older = sa.select(connections.c.id, connections.c.login)
            older = older.where(is_for_this_app(endpoint), key.is_(None), *where)
            logins = {id: login for id, login in connection.execute(older)}

        is_in = key == digest(tenant)
        rows = _read(
            endpoint, connection, is_in | key.is_(None) if logins else is_in, *where
        )

    return [
        row
        for row in rows
        if row.tenant or tenant in _tenants_of(endpoint, row, logins.get(row.id))
    ]


def _tenants_of(endpoint: Endpoint, row: sa.Row[Any], sealed: str | None) -> list[str]:
    """Run the loaders as its next use would. An inactive user may come back, so counts.

    They share the app's database session, so they need no second connection. What they
    put in ``g`` is taken out again.
    """
    login = sealed and SavedRequest.open(endpoint.app, row.id, sealed)
    saved = login or SavedRequest(principal=None)
    principal = saved.principal or Principal(row.principal_id)
    database, load_user = endpoint.database, endpoint.callers.load_user
    shared, kept = database.default_engine() and database.session(), vars(g).copy()

    def load() -> list[str]:
        saved.restore_session()
        identity = Identity(principal, load_user and partial(load_user, principal))

        try:
            if load_user and Context(endpoint, identity).user in (None, False):
                return []

            return list(endpoint.callers.tenants_of(identity) or ())
        finally:
            # From Flask 3.2, a request has its own app context, and so its own session.
            if (own := database.existing_session()) not in (None, shared):
                own.close()

    try:
        url = endpoint.settings.public_url or ""
        return call_in_context(endpoint.app.test_request_context(url), load)
    finally:
        vars(g).clear()
        vars(g).update(kept)


def _owner(row: sa.Row[Any]) -> tuple[str, str, str | None]:
    return row.principal_id, row.client_id, row.tenant


def sign_ins_of(endpoint: Endpoint, principal_id: str, client_id: str) -> _Rows:
    """Return a user's rows for one client, in any tenant. Pending ones count too."""
    with begin(endpoint, connections) as connection:
        rows = _read(endpoint, connection, _belongs_to(principal_id))

    # Compared here, since MySQL ignores case.
    return [row for row in rows if row.client_id == client_id]


def shared_id_of(rows: _Rows, tenant: str | None) -> str | None:
    """Return the id of the connection that some of these sign-ins have in a tenant."""
    own = sorted(
        (row for row in rows if row.tenant == tenant), key=lambda r: r.kind == PENDING
    )
    return own[0].shared_id or own[0].id if own else None


def set_permissions(
    endpoint: Endpoint,
    caller: Principal,
    offered: Iterable[str],
    *,
    widen: bool = False,
) -> None:
    """Limit all tokens of the caller's connection to the caller's scopes.

    :param offered: What the user chose from. The rest of it is noted as withheld.
    :param widen: Also give each token any of these scopes that it lacks.
    """
    assert caller.client_id is not None and caller.scopes is not False
    rows = sign_ins_of(endpoint, caller.id, caller.client_id)
    # A row from before the app had tenants may yet turn out to be in this one.
    tenants = [caller.tenant] if widen else [caller.tenant, None]
    rows = [row for row in rows if row.tenant in tenants]
    earlier = [scope for row in rows for scope in (row.withheld_scopes or "").split()]
    scopes = join_scopes(caller.scopes)
    withheld = join_scopes({*earlier, *offered} - caller.scopes)
    rows.sort(key=lambda row: -max(row.created_at, row.last_used_at or 0))
    surplus = set() if widen else {row.id for row in rows[MAX_SIGN_INS:]}

    with begin(endpoint, connections, tokens) as connection:
        for id in (ids := sorted(row.id for row in rows)):
            change = connections.update().values(
                scopes=scopes, withheld_scopes=withheld
            )
            statement = connections.delete() if id in surplus else change
            connection.execute(statement.where(connections.c.id == id))

        # After the rows are locked, so that no refresh adds a token meanwhile.
        if widen:
            own = tokens.c.connection_id.in_(ids)
            connection.execute(tokens.update().where(own).values(scopes=scopes))


def join_scopes(scopes: Iterable[str]) -> str:
    return " ".join(sorted(set(scopes)))


def below_connection_limit(endpoint: Endpoint, caller: Principal) -> bool:
    """Whether a user may make this connection, or has it already."""
    with begin(endpoint, connections) as connection:
        owners = set(map(_owner, _read(endpoint, connection, _belongs_to(caller.id))))

    is_known = (caller.id, caller.client_id, caller.tenant) in owners
    return is_known or len(owners) < MAX_CONNECTIONS


def is_used_elsewhere(endpoint: Endpoint, principal_id: str) -> bool:
    """Whether another app in this database has a connection for the same id."""
    others = sa.select(connections.c.id).where(~is_for_this_app(endpoint)).limit(1)

    with begin(endpoint, connections) as connection:
        return connection.scalar(others.where(_belongs_to(principal_id))) is not None


def revoke(
    endpoint: Endpoint,
    principal_id: str | None = None,
    tenant: str | None = None,
    id: str | None = None,
) -> int:
    """End the connections that match all that is given, and their pending codes.

    The app's code calls this, so its session's transaction is left as it is.

    :param id: A connection's, or that of any of its rows.
    :return: The number of connections.
    """
    # Apart, because a transaction may be unable to delete what changed after its read.
    if id is None:
        rows = _find(endpoint, principal_id, tenant)
    else:
        named = (connections.c.id == id) | (connections.c.shared_id == id)
        found = _ID.fullmatch(id) and _find(endpoint, principal_id, tenant, named)

        if not found:
            return 0

        rows = _find(endpoint, found[0].principal_id, None)
        rows = [row for row in rows if _owner(row) in map(_owner, found)]

    def delete(connection: sa.Connection) -> int:
        """Go by key, as a refresh locks a row. On MariaDB another order deadlocks."""
        ordered = sorted(rows, key=lambda row: row.id)
        return len({_owner(r) for r in ordered if _delete(connection, r.id)})

    if (shared := _open_sqlite_transaction(endpoint)) is None:
        with endpoint.tables.begin(connections) as connection:
            return delete(connection)

    # Repeat the DELETE when the app's transaction ends, in case it is rolled back.
    engines = [shared.engine]

    @sa.event.listens_for(endpoint.database.session(), "after_transaction_end")
    def repeat(session: Any, transaction: SessionTransaction) -> None:
        if transaction.parent is None and engines:
            with engines.pop().begin() as connection:
                delete(connection)

    return delete(shared)


def delete_rows(endpoint: Endpoint, own: sa.ColumnElement[bool]) -> None:
    """End some sign-ins, in the way and the order of :func:`revoke`."""
    find = sa.select(connections.c.id).where(own).order_by(connections.c.id)

    with endpoint.tables.begin(connections) as connection:
        if not (ids := connection.scalars(find).all()):
            return

    with endpoint.tables.begin(connections) as connection:
        for id in ids:
            _delete(connection, id)


def _delete(connection: sa.Connection, id: str) -> bool:
    """Delete a row, and return whether it was in use."""
    statement = connections.delete().where(connections.c.id == id)
    count = connection.execute(statement.where(connections.c.kind != PENDING)).rowcount
    connection.execute(statement)
    return bool(count)


def _begin_beside_app(endpoint: Endpoint) -> AbstractContextManager[sa.Connection]:
    """SQLite has one writer, so a second transaction could wait for the app's own."""
    shared = _open_sqlite_transaction(endpoint)
    return endpoint.tables.begin(connections) if shared is None else nullcontext(shared)


def _open_sqlite_transaction(endpoint: Endpoint) -> sa.Connection | None:
    session = endpoint.database.existing_session()

    if session is None or not session.in_transaction():
        return None

    if endpoint.tables.engine.dialect.name != "sqlite":
        return None

    connection = endpoint.tables.join_session(connections)
    driver: Any = connection and connection.connection.driver_connection
    return connection if driver and driver.in_transaction else None


def principal_id_of(endpoint: Endpoint, user: Any) -> str:
    """Return the id of a user that the app names by an object, or by that id."""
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
        f"Can't tell the principal's id of this {type(user).__name__}. Pass that id"
        " instead."
    )


def ids_of(user: Any) -> list[str]:
    login_id = user.get_id() if hasattr(user, "get_id") else None
    return [str(id) for id in (login_id, getattr(user, "id", None)) if id is not None]


def is_for_this_app(endpoint: Endpoint) -> sa.ColumnElement[bool]:
    """Another app may share the database, with other users under the same ids."""
    return connections.c.resource_key == digest(resource_of(endpoint.settings))


def _belongs_to(principal_id: str) -> sa.ColumnElement[bool]:
    return connections.c.principal_key == digest(principal_id)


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
    is_new: bool
    has_get_id: bool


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
    stored = sa.inspect(target).identity
    key = stored or mapper.primary_key_from_instance(target)

    with suppress(Exception):  # 'get_id' may fail for a user that isn't complete yet.
        ids = ids_of(target)

    # One batch for each transaction or savepoint, which is dropped if that is undone.
    owner = endpoint, session.get_nested_transaction() or session.get_transaction()

    if session.info.get(_BATCH_KEY, [None])[0] != owner:
        session.info[_BATCH_KEY] = owner, (batch := list[_Row]())
        end = partial(_end_connections, endpoint, batch)
        after_commit(session, partial(call_in_context, endpoint.app.app_context(), end))

    flags = _is_login_user(mapper), not stored, hasattr(target, "get_id")
    row = _Row(table, _key_of(table, key), ids, *flags)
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
            delete_rows(endpoint, (by_row | by_id) & is_for_this_app(endpoint))
            # With users in several tables, the id may still be another one's.
            new = [
                row
                for row in users
                if row.is_new and (known == {row.table} if known else row.has_get_id)
            ]

            if new and endpoint.settings.audit:
                _disown_records(endpoint, [id for row in new for id in row.ids[:1]])


def _disown_records(endpoint: Endpoint, ids: list[str]) -> None:
    """Keep the audit records of these ids' earlier users from their new ones."""
    is_this_apps = audit.c.app_key == endpoint.tables.app_key
    theirs = is_this_apps & audit.c.principal_key.in_([*map(digest, ids)])

    with endpoint.tables.begin(audit) as connection:
        found = connection.scalar(sa.select(audit.c.id).where(theirs).limit(1))

    if found is not None:  # Nearly never, so a new user takes no lock.
        with endpoint.tables.begin(audit) as connection:
            connection.execute(audit.update().where(theirs).values(principal_key=None))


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
