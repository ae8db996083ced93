"""Identifies the caller, from a token, a logged-in request or a given principal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from flask import Flask, has_request_context, request

from ..compat import set_session
from ..context import (
    CONTEXT_KEY,
    Context,
    Identity,
    Principal,
    for_inner_request,
    has_explicit_scopes,
    identity_of,
)
from ..errors import ConfigurationError, ToolError, logger
from ..settings import Settings
from ..subrequest import UnsavedSession
from . import login
from .token_verifiers import TokenLoader, TokenVerifier


class Unauthenticated(ToolError):
    """The caller is not authenticated. The reason is logged, never sent."""

    def __init__(self, *, bad_token: bool = False, scopes: Sequence[str] = ()) -> None:
        """:param scopes: The scopes that the client should ask for."""
        super().__init__("Authentication is required.", "access_denied")
        self.bad_token = bad_token
        self.scopes = scopes


class UserMissing(Unauthenticated):
    """The user loader found nobody. An inactive user may come back, unlike this one."""


@dataclass
class Loaders:
    """The hooks that the app registered."""

    token: TokenLoader | None = None
    principal: Callable[[], Principal | None] | None = None
    user: Callable[[Principal], Any] | None = None
    credential: Callable[[Any], str] | None = None


class Callers:
    """Identifies one app's callers. Its methods run inside a request."""

    def __init__(
        self,
        app: Flask,
        settings: Settings,
        loaders: Loaders,
        verifiers: Sequence[TokenVerifier] = (),
    ) -> None:
        """:param verifiers: Tried before the app's ``token_loader`` or issuer."""
        self._loaders = loaders
        self._has_login = login.manager_of(app) is not None
        self._load_user = loaders.user

        if loaders.user is None and (by_id := login.user_loader_of(app)):
            self._load_user = lambda principal: by_id(principal.id)

        self._verifiers = [*verifiers, *_configured_verifiers(settings, loaders.token)]
        self.checks_tokens = bool(self._verifiers)

    def from_token(self, token: str) -> Identity:
        """Identify a bearer token's caller, by the first verifier that accepts it."""
        for verifier in self._verifiers if token else ():
            if isinstance(found := verifier.verify(token), Principal):
                load = self._load_user if verifier.local_ids else self._loaders.user
                found = _identify(found, load, by_token=True)
                found.verify_again = verifier.verify_again

            if found is not None:
                return found

        raise Unauthenticated(bad_token=True)

    def resume(self, principal: Principal, *, has_user: bool) -> Identity:
        """Identify an earlier request's caller, whose token may have expired since."""
        for verifier in self._verifiers:
            if verifier.resume and (identity := verifier.resume(principal)):
                return identity

        return _identify(principal, self._load_user if has_user else None)

    def is_revoked(self, principal: Principal | None) -> bool:
        """Whether work that outlasts its request must stop. This needs no request.

        It needs the principal's claims, but not its token, which may have expired.
        """
        return principal is not None and any(
            each.is_revoked and each.is_revoked(principal) for each in self._verifiers
        )

    def from_principal(self, principal: Principal | None) -> Identity:
        """Identify a caller that the transport has already authenticated."""
        if principal is None:
            return self.anonymous()

        return _identify(principal, self._load_user)

    def from_request(self) -> Identity:
        """Identify the caller by the app's own login. Call it after the app's hooks."""
        if self._loaders.principal is not None:
            principal = _check_principal(self._loaders.principal(), "principal_loader")
            identity = self.from_principal(principal)
            identity.pinned = principal is None or identity.load_user is not None
            return identity

        user = login.logged_in_user() if self._has_login else None

        if user is None:
            return self.anonymous()

        principal = Principal(str(user.get_id()))
        _check_active(user, principal, by_token=False)

        if self._loaders.user is None:
            return Identity(principal, login.logged_in_user, user, pinned=False)

        identity = _identify(principal, self._loaders.user)
        identity.pinned = False
        return identity

    def anonymous(self, *, system: bool = False) -> Identity:
        has_users = self._load_user is not None or self._has_login
        return Identity(None, (lambda: None) if has_users else None, system=system)

    def enter(self, ctx: Context, environ: dict[str, Any]) -> None:
        """Attach the caller to the current request."""
        environ[CONTEXT_KEY] = ctx

        if self._has_login:
            _set_current_user(ctx)


def current_principal() -> Principal | None:
    """Return the MCP call's principal: ``None`` if anonymous, or outside a call."""
    ctx = request.environ.get(CONTEXT_KEY) if has_request_context() else None
    return None if ctx is None else ctx.principal


def enter_inner_request(ctx: Context) -> Context:
    """Attach the caller to a route tool's request, and return its context.

    What the request writes to the session lasts until the call ends.
    """
    identity = identity_of(ctx)

    if identity.session is None:
        identity.session = UnsavedSession.install()
    else:
        set_session(identity.session)

    inner = request.environ[CONTEXT_KEY] = for_inner_request(ctx)
    _set_current_user(inner)
    return inner


def _set_current_user(ctx: Context) -> None:
    identity = identity_of(ctx)

    if identity.pinned:
        login.set_current_user(ctx.user if identity.load_user else None)


def _configured_verifiers(
    settings: Settings, token_loader: TokenLoader | None
) -> list[TokenVerifier]:
    """Return the verifier for the app's ``token_loader``, or else for its issuer.

    Never both: a token that the loader found revoked may still be a valid JWT.
    """
    if token_loader is not None:
        return [TokenVerifier(partial(_load_token, token_loader), verify_again=True)]

    if settings.oauth_issuer:
        from .jwt import JWTVerifier

        return [TokenVerifier(JWTVerifier(settings).verify, local_ids=False)]

    return []


def _check_principal(value: object, hook: str) -> Principal | None:
    """Validate what one of the app's loaders returned."""
    if value is None or isinstance(value, Principal):
        return value

    raise ConfigurationError(
        f"The {hook!r} must return a Principal or None, not {type(value).__name__}."
    )


def _load_token(token_loader: TokenLoader, token: str) -> Principal | None:
    principal = _check_principal(token_loader(token), "token_loader")

    if principal is not None and not has_explicit_scopes(principal):
        raise ConfigurationError(
            "The 'token_loader' must state the token's scopes. Return"
            " Principal(id, scopes=[...]), or scopes=False to skip scope checks."
        )

    return principal


def _identify(
    principal: Principal,
    load_user: Callable[[Principal], Any] | None,
    *,
    by_token: bool = False,
) -> Identity:
    if load_user is None:
        return Identity(principal, None)

    user = load_user(principal)
    _check_active(user, principal, by_token=by_token)
    return Identity(principal, partial(load_user, principal), user)


def _check_active(user: Any, principal: Principal, *, by_token: bool) -> None:
    missing = user is None or user is False
    active = not missing and getattr(user, "is_active", True)

    if not (active() if callable(active) else active):
        logger.warning("Refused %r: the user is missing or inactive.", principal.id)
        raise (UserMissing if missing else Unauthenticated)(bad_token=by_token)
