"""Identify who is calling, from a bearer token, the app's login or a given principal.

Start at :class:`Callers`. Every kind of bearer token is checked by a
:class:`TokenVerifier`, and the first verifier that accepts a token decides. A user who
is missing or inactive is refused, and the reason goes only to the log. Flask-Login is
optional. Where the app has it, ``current_user`` is the caller for the request.

The ``WWW-Authenticate`` challenge (RFC 6750) and the resource metadata (RFC 9728),
which tell a client where to get a token, are here too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, current_app, request, session

from ..compat import (
    enclosing_request,
    login_package,
    set_login_user,
    set_session,
    unproxied,
)
from ..config import Settings, origin_of
from ..context import (
    CONTEXT_KEY,
    Context,
    Identity,
    Principal,
    for_inner_request,
    has_explicit_scopes,
    identity_of,
    with_tenant,
)
from ..errors import ConfigurationError, ToolError, logger
from ..subrequest import UnsavedSession, call_in_context
from .tenants import NO_TENANT_KEY, url_tenant


class Unauthenticated(ToolError):
    """The caller is not authenticated. The reason is logged, never sent."""

    text = "Authentication is required."

    def __init__(self, *, bad_token: bool = False, scopes: Sequence[str] = ()) -> None:
        """:param scopes: The scopes that the client should ask for."""
        super().__init__(self.text, "access_denied")
        self.bad_token = bad_token
        self.scopes = scopes


class UserMissing(Unauthenticated):
    """The user loader found nobody. An inactive user may come back, unlike this one."""


class TenantRefused(Unauthenticated):
    """The caller can't act in this tenant. It must not show whether that exists."""

    text = "You have no access to this organisation, or it doesn't exist."


class TenantLeft(TenantRefused):
    """The tenant loader doesn't list the tenant that the principal itself names."""


class TenantMissing(TenantRefused):
    """Nothing names a tenant, and the user doesn't have exactly one."""

    text = "No organisation is chosen. Connect again, and choose one that you are in."

    def __init__(self, tenants: Mapping[str, str]) -> None:
        """:param tenants: Those that the user could choose, for a command to list."""
        super().__init__()
        self.tenants = tenants


@dataclass
class Loaders:
    """The hooks that the app registered."""

    token: TokenLoader | None = None
    principal: Callable[[], Principal | None] | None = None
    user: Callable[[Principal], Any] | None = None
    credential: Callable[[Any], str] | None = None
    tenants: Callable[[Any], Mapping[str, str]] | None = None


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
        if settings.has_tenant and loaders.tenants is None:
            raise ConfigurationError(
                "MCP_PUBLIC_URL has <tenant>, which needs an '@mcp.tenant_loader' to"
                " say who is in each."
            )

        self._app, self._settings, self._loaders = app, settings, loaders
        self._has_login = manager_of(app) is not None
        #: The app's own loader, which checks nothing.
        self.load_user = loaders.user

        if loaders.user is None and (by_id := user_loader_of(app)):
            self.load_user = lambda principal: by_id(principal.id)

        self._verifiers = [*verifiers, *_configured_verifiers(settings, loaders.token)]
        self.checks_tokens = bool(self._verifiers)

    def from_token(self, token: str) -> Identity:
        """Identify a bearer token's caller, by the first verifier that accepts it."""
        for verifier in self._verifiers if token else ():
            if isinstance(found := verifier.verify(token), Principal):
                load = self.load_user if verifier.local_ids else self._loaders.user
                found = self._admit(found, load, by_token=True)
                found.verify_again = verifier.verify_again

            if found is not None:
                return found

        raise Unauthenticated(bad_token=True)

    def resume(self, principal: Principal, *, has_user: bool) -> Identity:
        """Identify an earlier request's caller, whose token may have expired since."""
        for verifier in self._verifiers:
            if verifier.resume and (identity := verifier.resume(principal)):
                return identity

        return self._admit(principal, self.load_user if has_user else None)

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

        return self._admit(principal, self.load_user)

    def from_request(self) -> Identity:
        """Identify the caller by the app's own login. Call it after the app's hooks."""
        return self._enter_tenant(self.from_login())

    def from_login(self) -> Identity:
        """Like :meth:`from_request`, for a page: no tenant is chosen or checked yet."""
        if self._loaders.principal is not None:
            principal = _check_principal(self._loaders.principal(), "principal_loader")

            if principal is None:
                return self.anonymous()

            identity = _identify(principal, self.load_user)
            identity.pinned = identity.load_user is not None
            return identity

        user = logged_in_user() if self._has_login else None

        if user is None:
            return self.anonymous()

        principal = Principal(str(user.get_id()))
        _check_active(user, principal, by_token=False)

        if self._loaders.user is None:
            return Identity(principal, logged_in_user, user, pinned=False)

        identity = _identify(principal, self._loaders.user)
        identity.pinned = False
        return identity

    def tenants_of(self, identity: Identity) -> dict[str, str] | None:
        """Return the tenants that a caller may act in here, each with its name.

        If the URL or the principal names one, there is no other. ``None`` means that
        the app has no tenant loader.
        """
        if (load := self._loaders.tenants) is None:
            return None

        if (principal := identity.principal) is None:
            return {}

        # The loader expects a user, and might take the issuer's id for one of theirs.
        if identity.load_user is None and self.load_user is not None:
            raise ConfigurationError(
                "With JWTs, the 'tenant_loader' needs an '@mcp.user_loader'."
            )

        listed = load(identity.user if identity.load_user else principal)

        if not isinstance(listed, Mapping) or not all(
            isinstance(tenant, str) and tenant for tenant in listed
        ):
            raise ConfigurationError(
                "The 'tenant_loader' must return a dict of each tenant, as a string"
                " that is not empty, to its name, such as {str(org.id): org.name}."
            )

        named = {principal.tenant, url_tenant(self._settings)} - {None}
        return {key: str(listed[key]) for key in listed if named <= {key}}

    def watch_tenant(self, ctx: Context) -> Callable[[], bool] | None:
        """Return a function that says whether the caller has left their tenant since.

        It is for work that outlasts the current request. It runs the loaders in a copy
        of that request, and none of the app's hooks.
        """
        if self._loaders.tenants is None or (principal := ctx.principal) is None:
            return None

        database = ctx._endpoint.database
        has_user = identity_of(ctx).load_user is not None
        values, environ = dict(session.items()), request.environ.copy()

        for key in request.environ:
            if key.startswith(("questpie_mcp.", "werkzeug.")) and key != NO_TENANT_KEY:
                del environ[key]

        def load() -> bool:
            for key, value in values.items():
                session[key] = value

            try:
                # Flask-Login may have only a 'request_loader', and no user by id.
                if has_user and self.load_user is None:
                    return self.from_request().principal != principal

                self.resume(principal, has_user=has_user)
            except Unauthenticated:
                return True
            finally:
                if (db_session := database.existing_session()) is not None:
                    db_session.close()

            return False

        def has_left() -> bool:
            with self._app.app_context():
                return call_in_context(self._app.request_context(environ.copy()), load)

        return has_left

    def _admit(
        self,
        principal: Principal,
        load_user: Callable[[Principal], Any] | None,
        *,
        by_token: bool = False,
    ) -> Identity:
        named = url_tenant(self._settings)

        # First, since a user loader that looks in the wrong tenant would find the user
        # missing, and that ends their connection.
        if named and principal.tenant not in (None, named):
            logger.warning("Refused %r at another tenant's URL.", principal.id)
            raise TenantRefused

        try:
            placed = with_tenant(principal, principal.tenant or named)
            return self._enter_tenant(_identify(placed, load_user, by_token=by_token))
        except Unauthenticated:
            # Only the URL named it, so the user may be missing from this tenant alone.
            if named and principal.tenant is None:
                raise TenantRefused from None

            raise

    def _enter_tenant(self, identity: Identity) -> Identity:
        """Give the principal the one tenant that it may act in here, or raise."""
        principal, tenants = identity.principal, self.tenants_of(identity)

        if principal is None or tenants is None:
            return identity

        if len(tenants) != 1:
            logger.warning(
                "Refused %r: the tenant loader doesn't list %s.",
                principal.id,
                "exactly one tenant, and the principal names none"
                if principal.tenant is None
                else repr(principal.tenant),
            )

            if principal.tenant is not None:
                raise TenantLeft

            named = url_tenant(self._settings)
            raise TenantRefused if named else TenantMissing(tenants)

        identity.principal = with_tenant(principal, *tenants)
        return identity

    def anonymous(self, *, system: bool = False) -> Identity:
        has_users = self.load_user is not None or self._has_login
        return Identity(None, (lambda: None) if has_users else None, system=system)

    def enter(self, ctx: Context, environ: dict[str, Any]) -> None:
        """Attach the caller to the current request."""
        environ[CONTEXT_KEY] = ctx

        if self._has_login:
            _set_current_user(ctx)


def current_context() -> Context | None:
    """Return the context of the MCP call that the current request belongs to."""
    current = enclosing_request()
    return None if current is None else current.environ.get(CONTEXT_KEY)


def current_principal() -> Principal | None:
    """Return the MCP call's principal: ``None`` if anonymous, or outside a call."""
    ctx = current_context()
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
        set_current_user(ctx.user if identity.load_user else None)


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


def manager_of(app: Flask) -> Any:
    """Return the app's ``LoginManager``, or ``None``."""
    return getattr(app, "login_manager", None)


def user_loader_of(app: Flask) -> Callable[[str], Any] | None:
    return getattr(manager_of(app), "user_callback", None)


def logged_in_user() -> Any:
    """Return the current request's logged-in user, or ``None``."""
    user = unproxied(login_package(manager_of(current_app)).current_user)
    return user if user is not None and user.is_authenticated else None


def set_current_user(user: Any) -> None:
    """Make ``current_user`` this user, or anonymous, for the current request only."""
    if manager_of(current_app) is not None:
        set_login_user(as_login_user(user))


def as_login_user(user: Any) -> Any:
    """Return the user, or the anonymous one if it is not a Flask-Login user."""
    is_user = hasattr(user, "is_authenticated")
    return user if is_user else manager_of(current_app).anonymous_user()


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


RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"

#: By default, nginx allows 4 KB for all of a response's headers.
_MAX_SCOPE_LENGTH = 2000


def metadata_paths(settings: Settings) -> list[str]:
    """Return the metadata's paths. Behind a path prefix, clients use the first."""
    paths = (urlsplit(settings.public_url or "").path, settings.url_path)
    return list(
        dict.fromkeys(RESOURCE_METADATA_PATH + path.rstrip("/") for path in paths)
    )


def metadata(settings: Settings, scopes: Iterable[str]) -> dict[str, Any]:
    document: dict[str, Any] = {
        "resource": settings.public_url,
        "resource_name": settings.name,
        "authorization_servers": [settings.issuer],
        "bearer_methods_supported": ["header"],
    }

    # Given an empty list, clients send "scope=", which issuers reject.
    if supported := advertised_scopes(scopes):
        document["scopes_supported"] = supported

    return document


def sign_in_scopes(scopes: Iterable[str]) -> list[str]:
    """Return the scopes that a 401 names: the same ones as the public metadata.

    A list too long for a header is left out, and clients then read the metadata.
    """
    names = advertised_scopes(scopes)
    return names if len(" ".join(names)) <= _MAX_SCOPE_LENGTH else []


def challenge(
    settings: Settings, error: str | None = None, scopes: Sequence[str] = ()
) -> tuple[str, str]:
    """Return the ``WWW-Authenticate`` header."""
    parameters = {"error": error, "scope": " ".join(scopes)}

    if settings.issuer:
        parameters["resource_metadata"] = _metadata_url(settings)

    stated = ", ".join(f'{key}="{value}"' for key, value in parameters.items() if value)
    return "WWW-Authenticate", "Bearer " + (stated or 'realm="mcp"')


def advertised_scopes(scopes: Iterable[str]) -> list[str]:
    # The specification keeps this one out: it is about refresh tokens, not resources.
    return [scope for scope in scopes if scope != "offline_access"]


def _metadata_url(settings: Settings) -> str:
    paths = metadata_paths(settings)

    # Below the app's own root URL, so that a path prefix needs no other proxy route.
    if settings.sign_in:
        return settings.root_url + paths[-1]

    return origin_of(settings.public_url or "") + paths[0]
