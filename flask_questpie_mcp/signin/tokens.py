"""Issues codes and tokens. Only their hashes are stored.

A token is valid only while its connection's row exists. So revoking is one DELETE, and
no token survives it, even one that is being issued at that moment.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from flask import session

from ..context import Identity, Principal
from ..server.saved_requests import SavedRequest
from ..server.state import Endpoint
from ..tables.definitions import (
    DAY,
    VERSION,
    clients,
    connections,
    digest,
    now,
    tokens,
)
from .clients import OAuthClient
from .connections import OAUTH, PENDING, PERSONAL
from .csrf import SESSION_KEY
from .redirect_uris import destination
from .transactions import begin
from .urls import resource_of
from .users import credential_digest, user_columns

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
