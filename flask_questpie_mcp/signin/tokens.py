"""Issue codes and tokens, and find the caller behind one.

A token is random, and only its hash is stored. It is valid only while its connection's
row exists. So revoking is one DELETE, and no token survives it, even one that is being
issued at that moment.

:func:`exchange` spends a code or a refresh token and stores its successors, in one
transaction that locks the connection. If a code is used again, or a refresh token after
its grace period, one of the two who have it may be a thief, so their sign-in ends.

A connection is the login that granted it, narrowed by its scopes. Whatever uses one (a
request, a refresh or a task) goes through :func:`identify`. That restores the login's
session before the user loader runs, since a loader that needs it would otherwise find
the user missing, which ends the connection.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn
from uuid import UUID

import sqlalchemy as sa
from flask import session

from ..auth.callers import (
    TenantLeft,
    TenantRefused,
    TokenVerifier,
    Unauthenticated,
    UserMissing,
)
from ..auth.rules import umbrella
from ..auth.tenants import NO_TENANT_KEY, SAMPLE_TENANT
from ..config import origin_of
from ..context import Identity, Principal, copy_with
from ..db.drivers import without_lock_wait
from ..db.tables import (
    DAY,
    VERSION,
    as_tool_errors,
    clients,
    connections,
    digest,
    now,
    tokens,
)
from ..errors import ConfigurationError, ToolError, logger, suggest
from ..server.call import CONNECTION_ID_CLAIM
from ..server.endpoint import Endpoint
from ..server.saved_requests import SavedRequest, with_claims
from ..subrequest import call_in_context
from .clients import OAuthClient, clean_name, destination
from .connections import (
    OAUTH,
    PENDING,
    PERSONAL,
    begin,
    credential_digest,
    join_scopes,
    shared_id_of,
    sign_ins_of,
    user_columns,
)
from .pages import (
    NOTICE_KEY,
    SESSION_KEY,
    check_public_host,
    current_person,
    resource_of,
)

#: The kinds of token. Each is also the token's prefix, for secret scanners.
CODE, ACCESS, REFRESH = "code", "access", "refresh"

CODE_LIFETIME = 300_000
ACCESS_LIFETIME = 3_600_000
#: A connection ends when it has not been refreshed for this long.
REFRESH_LIFETIME = 90 * DAY
MAX_PERSONAL_DAYS = 365

#: What a login's session says of one browser at one moment. Flask has the flashes,
#: Flask-Login and Flask-Security freshness, and the rest are about CSRF tokens.
_NOT_KEPT = {
    "_flashes",
    "_fresh",
    "fs_paa",
    "fs_gexp",
    "fs_cc",
    SESSION_KEY,
    NOTICE_KEY,
}
#: The config keys that name Flask-WTF's and Flask-SeaSurf's, with their defaults.
_CSRF_KEYS = {"WTF_CSRF_FIELD_NAME": "csrf_token", "CSRF_COOKIE_NAME": "_csrf_token"}

_FORMAT = re.compile(r"qmcp_(code|access|refresh)_[A-Za-z0-9_-]{43}")
_FIND = (
    sa.select(
        tokens.c.id,
        tokens.c.version,
        tokens.c.kind,
        tokens.c.expires_at,
        tokens.c.used_at,
        tokens.c.scopes.label("issued"),
        tokens.c.code_challenge,
        tokens.c.redirect_uri,
        tokens.c.connection_id,
        connections.c.principal_id,
        connections.c.client_id,
        connections.c.tenant,
        connections.c.shared_id,
        connections.c.scopes.label("granted"),
        connections.c.last_used_at,
        connections.c.login,
    )
    .join_from(tokens, connections, tokens.c.connection_id == connections.c.id)
    .where(
        tokens.c.id == sa.bindparam("token"),
        tokens.c.version <= VERSION,
        tokens.c.expires_at > sa.bindparam("now"),
        connections.c.resource_key == sa.bindparam("resource"),
    )
)


@dataclass(frozen=True)
class Token:
    """An unexpired code or token, with its connection."""

    id: str
    version: int
    kind: str
    expires_at: int
    used_at: int | None
    #: The scopes that it was issued with, separated by spaces.
    issued: str
    code_challenge: str | None
    redirect_uri: str | None
    #: The id of its sign-in's row.
    connection_id: str
    principal_id: str
    client_id: str
    tenant: str | None
    shared_id: str | None
    #: The scopes that its connection has now.
    granted: str
    last_used_at: int | None
    login: str | None

    @property
    def scopes(self) -> str:
        if self.issued == self.granted:
            return self.issued

        return join_scopes(_common_scopes(self.issued.split(), self.granted.split()))


def _common_scopes(first: Collection[str], second: Collection[str]) -> set[str]:
    """Return what both allow. A broad scope of one allows the other's narrow ones."""
    both = set(first), set(second)
    return {
        scope
        for scope in (*first, *second)
        if all(scope in held or umbrella(scope) in held for held in both)
    }


def new_token(kind: str) -> str:
    return f"qmcp_{kind}_{secrets.token_urlsafe(32)}"


def is_own(token: str) -> bool:
    return _FORMAT.fullmatch(token) is not None


def find_token(connection: sa.Connection, resource: str, token: str) -> Token | None:
    """Look a token up, with one read by primary key."""
    parameters = {"token": digest(token), "now": now(), "resource": digest(resource)}
    row = connection.execute(_FIND, parameters).first()
    return None if row is None else Token(**row._mapping)


def is_past_grace(endpoint: Endpoint, token: Token) -> bool:
    """Whether a refresh token was rotated too long ago to be used again."""
    grace = endpoint.settings.refresh_grace_seconds * 1000
    return token.used_at is not None and token.used_at <= now() - grace


def save_code(
    endpoint: Endpoint,
    code: str,
    *,
    principal: Principal,
    client: OAuthClient,
    scopes: Iterable[str],
    code_challenge: str,
    redirect_uri: str | None,
) -> None:
    """Record a user's consent. ``redirect_uri`` is ``None`` if the client sent none."""
    keep_client = clients.update().where(
        clients.c.id == digest(client.id), clients.c.expires_at.is_not(None)
    )
    granted = _new_connection(endpoint, current_login(endpoint, principal))
    earlier = sign_ins_of(endpoint, principal.id, client.id)
    granted["shared_id"] = shared_id_of(earlier, granted["tenant"]) or granted["id"]

    with begin(endpoint, clients, connections, tokens) as connection:
        connection.execute(keep_client.values(expires_at=None))
        shared = {"expires_at": now() + CODE_LIFETIME, "scopes": join_scopes(scopes)}
        endpoint.tables.insert(
            connection,
            connections,
            **granted,
            kind=PENDING,
            client_id=client.id,
            name=client.name,
            destination=destination(redirect_uri or client.redirect_uris[0]),
            **shared,
        )
        _add_token(
            endpoint,
            connection,
            code,
            kind=CODE,
            connection_id=granted["id"],
            code_challenge=code_challenge,
            redirect_uri=redirect_uri,
            **shared,
        )


def exchange(
    endpoint: Endpoint, spent: Token, access: str, refresh: str, scopes: Iterable[str]
) -> bool:
    """Spend a code or a refresh token, and store its successors, in one transaction.

    Return ``False`` if it was spent or revoked. One of two who have it may be a thief,
    so its sign-in then ends. ``scopes`` are the access token's.
    """
    own = connections.c.id == spent.connection_id
    expires_at = now() + REFRESH_LIFETIME
    # This locks the connection, so racing exchanges run one after another.
    renew = (
        connections.update()
        .where(own, connections.c.kind == (PENDING if spent.kind == CODE else OAUTH))
        .values(kind=OAUTH, expires_at=expires_at)
    )

    with begin(endpoint, connections, tokens) as connection:
        if not connection.execute(renew).rowcount or (
            spent.kind == REFRESH and not _rotate(endpoint, connection, spent)
        ):
            connection.execute(connections.delete().where(own))
            return False

        # Read under the lock, since the user may just have changed them.
        issued = connection.scalar(
            sa.select(tokens.c.scopes).where(tokens.c.id == spent.id)
        )

        for token, kind, until, held in (
            (access, ACCESS, now() + ACCESS_LIFETIME, join_scopes(scopes)),
            (refresh, REFRESH, expires_at, issued or ""),
        ):
            _add_token(
                endpoint,
                connection,
                token,
                # Format 1 ignores a saved login, so may read only tokens without one.
                version=spent.version,
                kind=kind,
                connection_id=spent.connection_id,
                expires_at=until,
                scopes=held,
            )

    return True


def create_token(
    endpoint: Endpoint,
    principal: Principal,
    name: str,
    scopes: str | Iterable[str],
    days: int,
) -> str:
    """Return a personal token that the app or a command asks for. It has no login."""
    known = list(endpoint.catalog.scopes())
    chosen = scopes.split() if isinstance(scopes, str) else list(scopes)

    for scope in chosen:
        if scope not in known:
            raise ConfigurationError(
                f"There is no scope {scope!r}.{suggest(scope, known)}"
                " 'flask mcp scopes' lists them."
            )

    if not isinstance(name, str) or not (name := clean_name(name)):
        raise ConfigurationError("A token's name can't be empty.")

    if type(days) is not int or not 1 <= days <= MAX_PERSONAL_DAYS:
        raise ConfigurationError(f"A token lasts from 1 to {MAX_PERSONAL_DAYS} days.")

    token, app = new_token(ACCESS), endpoint.app
    login = SavedRequest(principal=principal)
    settings = endpoint.settings.at(principal.tenant or SAMPLE_TENANT)
    save = partial(save_personal_token, endpoint, token, login, name, chosen, days)
    request = app.test_request_context(
        base_url=origin_of(settings.public_url or ""),
        environ_overrides={NO_TENANT_KEY: True},
    )

    try:
        # A context of its own has a session of its own, and leaves the app's alone.
        with app.app_context():
            call_in_context(request, save)
    except TenantRefused:
        raise ConfigurationError(
            f"Pass as 'tenant' one that the 'tenant_loader' lists for {principal.id!r}."
        ) from None
    except Unauthenticated:
        raise ConfigurationError(
            f"The user loader returned no active user for {principal.id!r}. A new user"
            " must be committed first."
        ) from None

    return token


def save_personal_token(
    endpoint: Endpoint,
    token: str,
    login: SavedRequest,
    name: str,
    scopes: Iterable[str],
    days: int,
) -> None:
    """Store a token. This needs a request context, for the user loader.

    A token's row outlives its revocation, so storing it twice is an ``IntegrityError``.
    """
    granted = _new_connection(endpoint, login)
    shared = {"expires_at": now() + days * DAY, "scopes": join_scopes(scopes)}

    with begin(endpoint, connections, tokens) as connection:
        endpoint.tables.insert(
            connection,
            connections,
            **granted,
            kind=PERSONAL,
            # Each is a client of its own, so that the audit trail tells them apart.
            client_id=f"personal:{secrets.token_hex(8)}",
            name=name,
            **shared,
        )
        _add_token(
            endpoint,
            connection,
            token,
            kind=ACCESS,
            connection_id=granted["id"],
            **shared,
        )


def _rotate(endpoint: Endpoint, connection: sa.Connection, token: Token) -> bool:
    """Mark a refresh token as used. Return ``False`` if its grace period is over."""
    used_at = tokens.c.used_at
    usable: sa.ColumnElement[bool] = used_at.is_(None)

    if grace := endpoint.settings.refresh_grace_seconds:
        usable |= used_at > now() - grace * 1000

    statement = tokens.update().where(tokens.c.id == token.id, usable)
    first_use = sa.func.coalesce(used_at, now())
    return bool(connection.execute(statement.values(used_at=first_use)).rowcount)


def current_login(endpoint: Endpoint, principal: Principal) -> SavedRequest:
    csrf = {
        endpoint.app.config.get(key, default) for key, default in _CSRF_KEYS.items()
    }
    kept = {k: v for k, v in session.items() if k not in _NOT_KEPT and k not in csrf}
    person = current_person(endpoint)
    others = {*(person.tenants if person else ())} - {principal.tenant, principal.id}
    keys = [
        key
        for key, value in kept.items()
        if type(value) in (str, int, UUID) and str(value) in others
    ]
    return SavedRequest(principal=principal, session=kept, other_tenant_keys=keys)


def _new_connection(endpoint: Endpoint, login: SavedRequest) -> dict[str, Any]:
    """Return the columns that say whose a connection is."""
    assert login.principal is not None
    id = secrets.token_hex(16)
    identity = endpoint.callers.from_principal(login.principal)
    return {
        "id": id,
        "principal_key": digest(login.principal.id),
        "principal_id": login.principal.id,
        "shared_id": id,
        "resource_key": digest(resource_of(endpoint.settings)),
        **_tenant_columns(identity),
        **login_columns(endpoint, id, login, identity),
    }


def _tenant_columns(identity: Identity) -> dict[str, str | None]:
    tenant = identity.principal.tenant if identity.principal else None
    return {"tenant": tenant, "tenant_key": tenant and digest(tenant)}


def login_columns(
    endpoint: Endpoint, id: str, login: SavedRequest, identity: Identity
) -> dict[str, Any]:
    """Return the columns that hold a connection's login, and tie it to its user."""
    login = replace(login, data=credential_digest(endpoint, identity, id))
    return {"login": login.seal(endpoint.app, id), **user_columns(endpoint, identity)}


def _add_token(
    endpoint: Endpoint, connection: sa.Connection, token: str, **values: Any
) -> None:
    endpoint.tables.insert(connection, tokens, id=digest(token), **values)


#: The claim that holds the id of the token's sign-in. It is not a secret.
CONNECTION_CLAIM = "mcp_connection"

_LAST_USED_PRECISION = 60_000


def token_verifier(endpoint: Endpoint) -> TokenVerifier:
    return TokenVerifier(
        partial(_verify, endpoint, resource_of(endpoint.settings)),
        is_revoked=partial(_is_revoked, endpoint),
        resume=partial(_resume, endpoint),
    )


def _verify(endpoint: Endpoint, resource: str, bearer: str) -> Identity | None:
    if not is_own(bearer):
        return None

    if not check_public_host(endpoint.settings):
        raise Unauthenticated(bad_token=True)

    with (
        as_tool_errors("busy"),
        endpoint.tables.begin(tokens, connections) as connection,
    ):
        token = find_token(connection, resource, bearer)

    if token is None or token.kind != ACCESS:
        raise Unauthenticated(bad_token=True)

    if (token.last_used_at or 0) < now() - _LAST_USED_PRECISION:
        _try_update(endpoint, [token.connection_id], last_used_at=now())

    return identify(endpoint, principal_of(token), token)


def principal_of(token: Token) -> Principal:
    """Return a token's principal, without its login's claims."""
    return Principal(
        token.principal_id,
        scopes=token.scopes,
        client_id=token.client_id,
        tenant=token.tenant,
        claims={
            "exp": token.expires_at // 1000,
            CONNECTION_CLAIM: token.connection_id,
            CONNECTION_ID_CLAIM: token.shared_id,
        },
    )


def identify(
    endpoint: Endpoint, principal: Principal, row: Token | sa.Row[Any]
) -> Identity:
    """Return a token's caller as their login was, or raise ``Unauthenticated``.

    :param row: Their sign-in. One of format 1 has no login, and so no claims and no
        session. It takes the credential and tenant that its user has when first seen.
    """
    id, login = principal.claims[CONNECTION_CLAIM], SavedRequest(principal=None)

    if row.login is not None:
        if (opened := SavedRequest.open(endpoint.app, id, row.login)) is None:
            logger.warning(
                "Refused the connection %s: it was made under another SECRET_KEY, which"
                " is not in SECRET_KEY_FALLBACKS.",
                id,
            )
            raise Unauthenticated(bad_token=True)

        login = opened

    if login.principal is not None:
        claims = [*login.principal.claims.items(), *principal.claims.items()]
        principal = with_claims(principal, dict(claims))

    session = login.restore_session()

    try:
        identity = _check_user(endpoint, id, principal, login)

        if row.shared_id is None or row.tenant != _tenant_columns(identity)["tenant"]:
            _join_connection(endpoint, identity)
    except BaseException:
        session.clear()  # The app's hooks run even so, and must see nobody.
        raise

    login.hide_other_tenants(session)
    return replace(identity, session=session)


def _join_connection(endpoint: Endpoint, identity: Identity) -> None:
    """Give older sign-ins the id and the tenant of the connection they are in."""
    principal, columns = identity.principal, _tenant_columns(identity)
    assert principal is not None
    rows = sign_ins_of(endpoint, principal.id, str(principal.client_id))
    id = shared_id_of(rows, columns["tenant"]) or shared_id_of(rows, None)
    ids = [row.id for row in rows if row.tenant in (None, columns["tenant"])]
    _try_update(endpoint, sorted(ids), shared_id=id, **columns)
    claims = {**dict(principal.claims.items()), CONNECTION_ID_CLAIM: id}
    identity.principal = with_claims(principal, claims)


def _check_user(
    endpoint: Endpoint, id: str, principal: Principal, login: SavedRequest
) -> Identity:
    try:
        identity = endpoint.callers.from_principal(principal)
    except UserMissing:
        _end(endpoint, id, "its user is missing")
    except TenantLeft:
        _end(endpoint, id, "its user has left its tenant", TenantLeft)
    except Unauthenticated as error:
        raise type(error)(bad_token=True) from None

    credential = credential_digest(endpoint, identity, id)

    if login.data not in (None, credential):
        _end(endpoint, id, "its user's credential has changed")

    if login.has_old_key or login.principal is None or login.data != credential:
        kept = replace(login, principal=login.principal or Principal(principal.id))
        columns = login_columns(endpoint, id, kept, identity)
        endpoint.database.return_connection()
        _try_update(endpoint, [id], **columns)

    return identity


def _end(
    endpoint: Endpoint,
    id: str,
    reason: str,
    error: type[Unauthenticated] = Unauthenticated,
) -> NoReturn:
    logger.warning("Ended the connection %s: %s.", id, reason)

    # If the database is busy, the next request ends it.
    with suppress(ToolError), begin(endpoint, connections) as connection:
        connection.execute(connections.delete().where(connections.c.id == id))

    raise error(bad_token=True)


def _try_update(endpoint: Endpoint, ids: list[str], **values: Any) -> None:
    """Leave it to a later request if a long write elsewhere would delay this one."""
    statement = connections.update().values(values)

    try:
        with (
            endpoint.tables.begin(connections) as connection,
            without_lock_wait(connection),
        ):
            for id in ids:
                connection.execute(statement.where(connections.c.id == id))
    except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        cause = getattr(error, "orig", error)
        logger.info("A connection's last use was not stored: %r", cause)


def _resume(endpoint: Endpoint, principal: Principal) -> Identity | None:
    if not isinstance(id := principal.claims.get(CONNECTION_CLAIM), str):
        return None

    if (row := _find_connection(endpoint, id)) is None:
        raise Unauthenticated

    scopes = _common_scopes(principal.scopes or (), row.scopes.split())
    return identify(endpoint, copy_with(principal, scopes=frozenset(scopes)), row)


def _is_revoked(endpoint: Endpoint, principal: Principal) -> bool:
    """Work that is under way also stops when any of its scopes is taken back."""
    if not isinstance(id := principal.claims.get(CONNECTION_CLAIM), str):
        return False

    find = partial(_find_connection, endpoint, id)
    row = call_in_context(endpoint.app.app_context(), find)
    held = principal.scopes or frozenset()
    return row is None or not held <= _common_scopes(held, row.scopes.split())


def _find_connection(endpoint: Endpoint, id: str) -> sa.Row[Any] | None:
    statement = connections.select().where(
        connections.c.id == id, connections.c.expires_at > now()
    )

    with as_tool_errors("busy"), endpoint.tables.begin(connections) as connection:
        return connection.execute(statement).first()
