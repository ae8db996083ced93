"""Issue codes and tokens, and find the caller behind one.

A token is random, and only its hash is stored. It is valid only while its connection's
row exists. So revoking is one DELETE, and no token survives it, even one that is being
issued at that moment.

:func:`exchange` spends a code or a refresh token and stores its successors, in one
transaction that locks the connection. If a code is used again, or a refresh token after
its grace period, one of the two who have it may be a thief, so the connection ends.

A connection is the login that granted it, narrowed by its scopes. Whatever uses one (a
request, a refresh or a task) goes through :func:`identify`. That restores the login's
session before the user loader runs, since a loader that needs it would otherwise find
the user missing, which ends the connection.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import sqlalchemy as sa
from flask import session

from ..auth.callers import TokenVerifier, Unauthenticated, UserMissing
from ..context import Identity, Principal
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
from ..errors import ToolError, logger
from ..server.endpoint import Endpoint
from ..server.saved_requests import SavedRequest, with_claims
from ..subrequest import call_in_context
from .clients import OAuthClient, destination
from .connections import (
    OAUTH,
    PENDING,
    PERSONAL,
    begin,
    credential_digest,
    revoke_connection,
    user_columns,
)
from .pages import SESSION_KEY, check_public_host, resource_of

#: The kinds of token. Each is also the token's prefix, for secret scanners.
CODE, ACCESS, REFRESH = "code", "access", "refresh"

CODE_LIFETIME = 300_000
ACCESS_LIFETIME = 3_600_000
#: A connection ends when it has not been refreshed for this long.
REFRESH_LIFETIME = 90 * DAY
MAX_PERSONAL_DAYS = 365

#: What a login's session says of one browser at one moment. Flask has the flashes,
#: Flask-Login and Flask-Security freshness, and the rest are about CSRF tokens.
_NOT_KEPT = {"_flashes", "_fresh", "fs_paa", "fs_gexp", "fs_cc", SESSION_KEY}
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
        tokens.c.scopes,
        tokens.c.code_challenge,
        tokens.c.redirect_uri,
        tokens.c.connection_id,
        connections.c.principal_id,
        connections.c.client_id,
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
    #: Separated by spaces.
    scopes: str
    code_challenge: str | None
    redirect_uri: str | None
    connection_id: str
    principal_id: str
    client_id: str
    last_used_at: int | None
    login: str | None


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
    granted = _new_connection(endpoint, _current_login(endpoint, principal))

    with begin(endpoint, clients, connections, tokens) as connection:
        connection.execute(keep_client.values(expires_at=None))
        shared = {"expires_at": now() + CODE_LIFETIME, "scopes": _join(scopes)}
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
    so the connection then ends. ``scopes`` are the access token's.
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

        for token, kind, until, held in (
            (access, ACCESS, now() + ACCESS_LIFETIME, _join(scopes)),
            (refresh, REFRESH, expires_at, spent.scopes),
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


def create_personal_token(
    endpoint: Endpoint,
    principal_id: str,
    name: str,
    scopes: Iterable[str],
    days: int,
    *,
    login: Principal | None = None,
) -> str:
    """Return a new token. It needs a request context, for the user loader.

    :param login: Who is logged in, if they grant it. Without one it has no claims and
        no session.
    """
    token, saved = new_token(ACCESS), SavedRequest(principal=Principal(principal_id))
    granted = _new_connection(
        endpoint, _current_login(endpoint, login) if login else saved
    )
    shared = {"expires_at": now() + days * DAY, "scopes": _join(scopes)}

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

    return token


def _rotate(endpoint: Endpoint, connection: sa.Connection, token: Token) -> bool:
    """Mark a refresh token as used. Return ``False`` if its grace period is over."""
    used_at = tokens.c.used_at
    usable: sa.ColumnElement[bool] = used_at.is_(None)

    if grace := endpoint.settings.refresh_grace_seconds:
        usable |= used_at > now() - grace * 1000

    statement = tokens.update().where(tokens.c.id == token.id, usable)
    first_use = sa.func.coalesce(used_at, now())
    return bool(connection.execute(statement.values(used_at=first_use)).rowcount)


def _current_login(endpoint: Endpoint, principal: Principal) -> SavedRequest:
    csrf = {
        endpoint.app.config.get(key, default) for key, default in _CSRF_KEYS.items()
    }
    kept = {k: v for k, v in session.items() if k not in _NOT_KEPT and k not in csrf}
    return SavedRequest(principal=principal, session=kept)


def _new_connection(endpoint: Endpoint, login: SavedRequest) -> dict[str, Any]:
    """Return the columns that say whose a connection is."""
    assert login.principal is not None
    id, identity = (
        secrets.token_hex(16),
        endpoint.callers.from_principal(login.principal),
    )
    return {
        "id": id,
        "principal_key": digest(login.principal.id),
        "principal_id": login.principal.id,
        "resource_key": digest(resource_of(endpoint.settings)),
        **login_columns(endpoint, id, login, identity),
    }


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


def _join(scopes: Iterable[str]) -> str:
    return " ".join(sorted(set(scopes)))


#: The claim that holds the id of the token's connection. It is not a secret.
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
        _try_update(endpoint, token.connection_id, last_used_at=now())

    return identify(endpoint, principal_of(token), token.login)


def principal_of(token: Token) -> Principal:
    """Return a token's principal, without its login's claims."""
    return Principal(
        token.principal_id,
        scopes=token.scopes,
        client_id=token.client_id,
        claims={"exp": token.expires_at // 1000, CONNECTION_CLAIM: token.connection_id},
    )


def identify(endpoint: Endpoint, principal: Principal, sealed: str | None) -> Identity:
    """Return a token's caller as their login was, or raise ``Unauthenticated``.

    :param sealed: The connection's login. One of format 1 has none. It has no claims
        and no session, and takes the credential that its user has when first seen.
    """
    id, login = principal.claims[CONNECTION_CLAIM], SavedRequest(principal=None)

    if sealed is not None:
        if (opened := SavedRequest.open(endpoint.app, id, sealed)) is None:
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
    except BaseException:
        session.clear()  # The app's hooks run even so, and must see nobody.
        raise

    return replace(identity, session=session)


def _check_user(
    endpoint: Endpoint, id: str, principal: Principal, login: SavedRequest
) -> Identity:
    try:
        identity = endpoint.callers.from_principal(principal)
    except UserMissing:
        _end(endpoint, id, "its user is missing")
    except Unauthenticated:
        raise Unauthenticated(bad_token=True) from None

    credential = credential_digest(endpoint, identity, id)

    if login.data not in (None, credential):
        _end(endpoint, id, "its user's credential has changed")

    if login.has_old_key or login.principal is None or login.data != credential:
        kept = replace(login, principal=login.principal or Principal(principal.id))
        columns = login_columns(endpoint, id, kept, identity)
        endpoint.database.return_connection()
        _try_update(endpoint, id, **columns)

    return identity


def _end(endpoint: Endpoint, id: str, reason: str) -> NoReturn:
    logger.warning("Ended the connection %s: %s.", id, reason)

    with suppress(ToolError):  # If the database is busy, the next request ends it.
        revoke_connection(endpoint, id, None)

    raise Unauthenticated(bad_token=True)


def _try_update(endpoint: Endpoint, id: str, **values: Any) -> None:
    """Leave it to a later request if a long write elsewhere would delay this one."""
    statement = connections.update().where(connections.c.id == id)

    try:
        with (
            endpoint.tables.begin(connections) as connection,
            without_lock_wait(connection),
        ):
            connection.execute(statement.values(values))
    except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        cause = getattr(error, "orig", error)
        logger.info("A connection's last use was not stored: %r", cause)


def _resume(endpoint: Endpoint, principal: Principal) -> Identity | None:
    if not isinstance(id := principal.claims.get(CONNECTION_CLAIM), str):
        return None

    if (row := _find_connection(endpoint, id)) is None:
        raise Unauthenticated

    return identify(endpoint, principal, row.login)


def _is_revoked(endpoint: Endpoint, principal: Principal) -> bool:
    if not isinstance(id := principal.claims.get(CONNECTION_CLAIM), str):
        return False

    find = partial(_find_connection, endpoint, id)
    return call_in_context(endpoint.app.app_context(), find) is None


def _find_connection(endpoint: Endpoint, id: str) -> sa.Row[Any] | None:
    statement = sa.select(connections.c.login).where(
        connections.c.id == id, connections.c.expires_at > now()
    )

    with as_tool_errors("busy"), endpoint.tables.begin(connections) as connection:
        return connection.execute(statement).first()
