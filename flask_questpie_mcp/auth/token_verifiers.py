"""Token verifiers: the one interface for every kind of bearer token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..context import Identity, Principal

TokenLoader = Callable[[str], Principal | None]


@dataclass(frozen=True)
class TokenVerifier:
    """Checks one kind of bearer token. An app's verifiers are tried in order.

    :param verify: Returns the token's principal or its whole identity, or ``None`` to
        pass the token to the next verifier. It raises ``Unauthenticated`` to reject the
        token outright, and a ``busy`` ``ToolError`` if it can't be checked now.
    :param local_ids: Whether its principals' ids are the app's own user ids, which
        Flask-Login's user loader can look up.
    :param is_revoked: Whether the grant behind one of its principals has ended. It
        returns ``False`` for any other principal, and needs no request or app context.
    :param resume: Like ``verify``, for later work that has one of its principals.
    :param verify_again: Whether only the token itself shows that it was revoked.
    """

    verify: Callable[[str], Principal | Identity | None]
    local_ids: bool = True
    is_revoked: Callable[[Principal], bool] | None = None
    resume: Callable[[Principal], Identity | None] | None = None
    verify_again: bool = False
