"""Finds the caller behind a token that sign-in issued.

A connection is the login that granted it, narrowed by its scopes. Whatever uses one (a
request, a refresh or a task) goes through :func:`identify`. That restores the login's
session before the user loader runs, since a loader that needs it would otherwise find
the user missing, which ends the connection.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import sqlalchemy as sa

from ..auth.callers import Unauthenticated, UserMissing
from ..auth.token_verifiers import TokenVerifier
from ..context import Identity, Principal
from ..data.db.drivers import without_lock_wait
from ..errors import ToolError, logger
from ..server.saved_requests import SavedRequest, with_claims
from ..server.state import Endpoint
from ..subrequest import call_in_context
from ..tables.definitions import connections, now, tokens
from ..tables.storage import as_tool_errors
from .connections import revoke_connection
from .tokens import ACCESS, Token, find_token, is_own, login_columns
from .urls import check_public_host, resource_of
from .users import credential_digest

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
