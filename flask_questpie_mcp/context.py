"""The ``ctx`` that rules and handlers receive, and the caller's identity."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from .concurrency import Signal
from .errors import ConfigurationError, new_correlation_id

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from .files.service import Files
    from .operation import Flags
    from .server.call import Call
    from .server.endpoint import Endpoint


Transport = Literal["http", "stdio", "workload"]

#: The WSGI environ key of a request's ``Context``. It lives on the request, not in a
#: context variable, so that a request made from inside a call inherits no authority.
CONTEXT_KEY = "questpie_mcp.context"

_NO_CLAIMS: Mapping[str, Any] = MappingProxyType({})
_NOT_LOADED: Any = object()


@dataclass(frozen=True, init=False)
class Principal:
    """The authenticated caller.

    :param id: Identifies the user. Rate and concurrency limits are counted by it.
    :param scopes: The token's scopes, or ``False`` (the default) if scopes don't limit
        this caller. A ``token_loader`` must pass it explicitly.
    :param client_id: The OAuth client that holds the token.
    :param claims: Any other data that rules need.
    :param tenant: The organisation that the caller acts in.
    """

    id: str
    scopes: frozenset[str] | Literal[False]
    client_id: str | None
    claims: Mapping[str, Any] = field(repr=False, hash=False)
    tenant: str | None = None
    _explicit_scopes: bool = field(init=False, repr=False, compare=False)

    def __init__(
        self,
        id: str,
        *,
        scopes: Iterable[str] | Literal[False] | None = None,
        client_id: str | None = None,
        claims: Mapping[str, Any] | None = None,
        tenant: str | None = None,
    ) -> None:
        if not isinstance(id, str) or not id:
            raise ConfigurationError(
                "A Principal's id must be a string that is not empty, such as"
                " Principal(str(user.id))."
            )

        if tenant is not None and not (isinstance(tenant, str) and tenant):
            raise ConfigurationError(
                "A Principal's tenant must be a string that is not empty, such as"
                " tenant=str(org.id)."
            )

        held: frozenset[str] | Literal[False] = False

        if scopes is not None and scopes is not False:
            held = _read_scopes(scopes)

        vars(self).update(
            id=id,
            scopes=held,
            client_id=client_id,
            claims=MappingProxyType(dict(claims)) if claims else _NO_CLAIMS,
            tenant=tenant,
            _explicit_scopes=scopes is not None,
        )

    # A mapping proxy can't be pickled or copied.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"claims": dict(self.claims)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, claims=MappingProxyType(state["claims"]))


def _read_scopes(scopes: object) -> frozenset[str]:
    if isinstance(scopes, str):
        return frozenset(scopes.split())

    if not isinstance(scopes, Iterable) or isinstance(scopes, bytes):
        raise ConfigurationError(
            "A Principal's scopes must be a list of strings, or False for a caller"
            " that scopes don't limit."
        )

    return frozenset(scopes)


def copy_with(principal: Principal, **fields: Any) -> Principal:
    """Return a copy with these fields as they are given. No claim is read."""
    copy = object.__new__(type(principal))
    vars(copy).update(vars(principal), **fields)
    return copy


def with_tenant(principal: Principal, tenant: str | None) -> Principal:
    is_same = tenant == principal.tenant
    return principal if is_same else copy_with(principal, tenant=tenant)


def owner_of(principal: Principal) -> list[str | None]:
    """Return what a caller's stored work belongs to: the user, client and tenant."""
    tenant = [] if principal.tenant is None else [principal.tenant]
    return [principal.id, principal.client_id, *tenant]


def has_explicit_scopes(principal: Principal) -> bool:
    """Return whether ``scopes`` was passed explicitly."""
    return principal._explicit_scopes


@dataclass(frozen=True)
class Answer:
    """The result of ``ctx.ask``.

    :param action: What the user did: ``"accept"``, ``"decline"`` or ``"cancel"``.
    :param data: What the schema loaded, or ``None`` unless the user accepted.
    """

    action: Literal["accept", "decline", "cancel"]
    data: Any = None


@dataclass(slots=True)
class Identity:
    """A caller, as identified by a transport.

    ``load_user`` returns the app's user for the current request, and is ``None`` if the
    app has no user loader. ``user`` caches its result. ``system`` is maintenance mode.
    ``pinned`` is false if the app's own login already knows the caller.
    """

    principal: Principal | None
    load_user: Callable[[], Any] | None
    user: Any = _NOT_LOADED
    system: bool = False
    pinned: bool = True
    #: Whether later work must show the caller's token to the app's loader again.
    verify_again: bool = False
    #: The Flask session that the call's inner requests share. It is never saved.
    session: Any = None


class Context:
    """The ``ctx`` that rules and handlers receive.

    It belongs to one Flask request. In an ordinary view or on a sign-in page there is
    no call, so it has no deadline, drops progress and logs, and can't ask questions.
    """

    __slots__ = ("_call", "_endpoint", "_id", "_identity", "_read_flags", "_signal")

    def __init__(
        self, endpoint: Endpoint, identity: Identity, call: Call | None = None
    ) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._call = call
        self._signal = call.signal if call else Signal()
        self._id = "" if call else new_correlation_id()
        self._read_flags: Flags | None = None

    @property
    def principal(self) -> Principal | None:
        """The authenticated caller, or ``None`` if anonymous or in maintenance mode."""
        return self._identity.principal

    @property
    def tenant(self) -> str | None:
        """The organisation that the caller acts in, or ``None`` if there is none."""
        principal = self._identity.principal
        return None if principal is None else principal.tenant

    @property
    def user(self) -> Any:
        """The app's user object, or ``None`` if there is no principal."""
        identity = self._identity

        if identity.user is _NOT_LOADED:
            if identity.load_user is None:
                raise ConfigurationError(
                    "'ctx.user' needs a user loader. Register one with"
                    " '@mcp.user_loader'. Flask-Login's serves too, except for JWTs."
                )

            identity.user = identity.load_user()

        return identity.user

    @property
    def access_mode(self) -> Literal["user", "system"]:
        """``"system"`` under trusted maintenance, else ``"user"``."""
        return "system" if self._identity.system else "user"

    @property
    def transport(self) -> Transport:
        """How the call arrived: ``"http"``, ``"stdio"`` or ``"workload"``."""
        return self._call.transport if self._call else "http"

    @property
    def request_id(self) -> str | int | None:
        """The JSON-RPC id, as the client sent it."""
        return self._call.request_id if self._call else None

    @property
    def correlation_id(self) -> str:
        """The id shared by this call's error, log records and diagnostic."""
        return self._call.correlation_id if self._call else self._id

    @property
    def client_capabilities(self) -> Mapping[str, Any]:
        """The capabilities that the client declared, with the protocol's key names."""
        return self._call.client_capabilities if self._call else {}

    @property
    def signal(self) -> Signal:
        """Fires at the deadline, or when the client cancels."""
        return self._signal

    @property
    def db_session(self) -> Session:
        """The app's SQLAlchemy session."""
        return self._endpoint.database.session()

    @property
    def collections(self) -> Any:
        """The declared collections, by attribute or by name. Their rules apply."""
        return self._endpoint.catalog.registry.collections(self)

    @property
    def globals(self) -> Any:
        """The declared globals, by attribute or by name. Their rules apply."""
        return self._endpoint.catalog.registry.globals(self)

    def after_commit(self, function: Callable[[], object]) -> None:
        """Run ``function()`` after the call commits. It is skipped on a rollback.

        :param function: Takes no arguments.
        """
        if not callable(function):
            raise TypeError("'ctx.after_commit' takes a function with no parameters.")

        self._endpoint.after_commit(function)

    def progress(
        self, done: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Report progress, if the client asked for it.

        It never blocks. If the client reads too slowly, the oldest reports and log
        messages beyond 1 MiB are dropped.

        :param done: How much is done. It must grow with each report.
        :param total: How much there is to do, if that is known.
        :param message: Text for the user.
        """
        if self._call:
            self._call.progress(done, total, message)

    def log(self, level: str, data: Any) -> None:
        """Send a log message, if the client asked for that level.

        A modern client names a level in each request, and gets no logs if it doesn't.
        An older one gets ``info`` and above by default.

        :param level: One of the levels of MCP, such as ``"info"`` or ``"warning"``.
        :param data: Any JSON value.
        """
        if self._call:
            self._call.log(level, data)

    def ask(self, key: str, message: str, schema: Any, *, about: Any = None) -> Answer:
        """Ask the user to fill in a form.

        If there is no answer yet, the call is rolled back. The handler runs again from
        the beginning once the user has answered. If the question has changed by then,
        the user is asked again.

        :param key: Tells this question from the handler's others.
        :param message: The text that the user reads.
        :param schema: The schema of the form's fields. The labels of ``OneOf`` and
            ``ContainsOnly`` become the choices' titles. If an answer fails a validator,
            the user is asked again.
        :param about: A JSON value that is part of the question without being shown,
            such as the ids of the rows that it counts. The client gets only a digest.
        """
        return call_of(self).questions().ask(key, message, schema, about)

    def request_input(self, requests: Mapping[str, Any]) -> dict[str, Any]:
        """Like :meth:`ask`, for several ``mcp_types`` requests at once.

        :param requests: Maps keys to an ``ElicitRequest``, a ``CreateMessageRequest``
            or a ``ListRootsRequest``. The results have the same keys.
        """
        return call_of(self).questions().request_input(requests)

    @property
    def _flags(self) -> Flags:
        """The changes to tools, which are read from the store once in a request."""
        if self._read_flags is None:
            self._read_flags = self._endpoint.flags.read()

        return self._read_flags


def identity_of(ctx: Context) -> Identity:
    return ctx._identity


def call_of(ctx: Context) -> Call:
    """Return the call, for code that needs a client."""
    if ctx._call is None:
        raise ConfigurationError("Only an MCP call has a client that can be asked.")

    return ctx._call


def files_of(ctx: Context) -> Files:
    """Return the service for links, which an app has if any of its tools needs it."""
    assert ctx._endpoint.files is not None
    return ctx._endpoint.files


def for_inner_request(ctx: Context) -> Context:
    """Copy the context for a nested request, which has its own database session.

    The user is loaded again there, since the outer one belongs to the outer session.
    """
    identity = replace(ctx._identity, user=_NOT_LOADED)
    return Context(ctx._endpoint, identity, ctx._call)
