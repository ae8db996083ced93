"""Token verifiers: the one interface for every kind of bearer token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..context import Principal, has_explicit_scopes
from ..errors import ConfigurationError
from ..settings import Settings

TokenLoader = Callable[[str], Principal | None]


@dataclass(frozen=True)
class TokenVerifier:
    """Checks one kind of bearer token. An app's verifiers are tried in order.

    :param verify: Returns the token's principal, or ``None`` to pass the token to the
        next verifier. It raises ``Unauthenticated`` to reject the token outright, and a
        ``busy`` ``ToolError`` if the token can't be checked now.
    :param local_ids: Whether its principals' ids are the app's own user ids, which
        Flask-Login's user loader can look up.
    :param is_revoked: Whether the grant behind one of its principals has ended. It
        returns ``False`` for any other principal, and needs no request or app context.
    """

    verify: TokenLoader
    local_ids: bool = True
    is_revoked: Callable[[Principal], bool] | None = None


def configured_verifiers(
    settings: Settings, token_loader: TokenLoader | None
) -> list[TokenVerifier]:
    """Return the verifier for the app's ``token_loader``, or else for its issuer.

    Never both: a token that the loader found revoked may still be a valid JWT.
    """
    if token_loader is not None:
        return [TokenVerifier(partial(_load_token, token_loader))]

    if settings.oauth_issuer:
        from .jwt import JWTVerifier

        return [TokenVerifier(JWTVerifier(settings).verify, local_ids=False)]

    return []


def check_principal(value: object, hook: str) -> Principal | None:
    """Validate what one of the app's loaders returned."""
    if value is None or isinstance(value, Principal):
        return value

    raise ConfigurationError(
        f"The {hook!r} must return a Principal or None, not {type(value).__name__}."
    )


def _load_token(token_loader: TokenLoader, token: str) -> Principal | None:
    principal = check_principal(token_loader(token), "token_loader")

    if principal is not None and not has_explicit_scopes(principal):
        raise ConfigurationError(
            "The 'token_loader' must state the token's scopes. Return"
            " Principal(id, scopes=[...]), or scopes=False to skip scope checks."
        )

    return principal
