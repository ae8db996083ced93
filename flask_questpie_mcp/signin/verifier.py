"""Checks the bearer tokens that sign-in issued."""

from __future__ import annotations

from functools import partial

import sqlalchemy as sa

from ..auth.callers import Unauthenticated
from ..auth.token_verifiers import TokenVerifier
from ..context import Principal
from ..data.db.drivers import without_lock_wait
from ..errors import logger
from ..server.state import State
from ..subrequest import call_in_context
from ..tables.definitions import connections, now, tokens
from ..tables.storage import as_tool_errors
from .tokens import ACCESS, Token, find_token, is_own
from .urls import check_public_host, resource_of

#: The claim that holds the id of the token's connection. It is not a secret.
CONNECTION_CLAIM = "mcp_connection"

_LAST_USED_PRECISION = 60_000


def token_verifier(state: State) -> TokenVerifier:
    verify = partial(_verify, state, resource_of(state.settings))
    return TokenVerifier(verify, is_revoked=partial(_is_revoked, state))


def _verify(state: State, resource: str, bearer: str) -> Principal | None:
    if not is_own(bearer):
        return None

    if not check_public_host(state.settings):
        raise Unauthenticated(bad_token=True)

    with as_tool_errors("busy"), state.tables.begin(tokens, connections) as connection:
        token = find_token(connection, resource, bearer)

    if token is None or token.kind != ACCESS:
        raise Unauthenticated(bad_token=True)

    if (token.last_used_at or 0) < now() - _LAST_USED_PRECISION:
        _record_use(state, token)

    return Principal(
        token.principal_id,
        scopes=token.scopes,
        client_id=token.client_id,
        claims={"exp": token.expires_at // 1000, CONNECTION_CLAIM: token.connection_id},
    )


def _record_use(state: State, token: Token) -> None:
    """Store the time of use. A long write elsewhere must not delay this request."""
    statement = connections.update().where(connections.c.id == token.connection_id)

    try:
        with (
            state.tables.begin(connections) as connection,
            without_lock_wait(connection),
        ):
            connection.execute(statement.values(last_used_at=now()))
    except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        cause = getattr(error, "orig", error)
        logger.info("A connection's last use was not stored: %r", cause)


def _is_revoked(state: State, principal: Principal) -> bool:
    if not isinstance(id := principal.claims.get(CONNECTION_CLAIM), str):
        return False

    statement = sa.select(connections.c.id).where(
        connections.c.id == id, connections.c.expires_at > now()
    )

    def is_gone() -> bool:
        with as_tool_errors("busy"), state.tables.begin(connections) as connection:
            return connection.scalar(statement) is None

    return call_in_context(state.app.app_context(), is_gone)
