"""Save a request for work that acts after it has ended, and restore it then.

:class:`SavedRequest` is what is stored, and :class:`SavedClient` runs a call from it.
Later work sees what the first request saw, or doesn't run. An app's hook that finds no
tenant or no restriction may show everything, so nothing may be silently absent:

- A value keeps its exact type. One that can't be stored leaves a marker under its key,
  and reading that fails the run with an exception that ``except Exception`` lets pass.
- The environ is saved as it reached the app, and sent through the same middleware,
  hooks and loaders again. So whatever they derive or put in ``g`` is there too.
- A restored session is never saved, and so can't overwrite the user's own.

That includes credentials, so all of it is encrypted. The key comes from ``SECRET_KEY``
and the id of what the request was saved for, so it opens for no other row.
"""

from __future__ import annotations

import json
import sys
from base64 import urlsafe_b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from io import BytesIO
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any, Literal, NoReturn
from uuid import UUID

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flask import Flask, request, session
from flask.sessions import SessionMixin
from markupsafe import Markup

from ..auth.callers import Unauthenticated
from ..auth.rules import Access
from ..compat import unproxied
from ..context import Context, Identity, Principal, Transport, copy_with, identity_of
from ..protocol.messages import Message, encode, modern_request
from ..protocol.revisions import MODERN_VERSIONS
from ..subrequest import UnsavedSession
from .call import Call, Client, Denied, Outcome
from .endpoint import Endpoint
from .flask_request import entry_environ, run_flask_request, set_caller

#: The objects that servers put under these keys are about the connection, which ends.
_SERVER_KEYS = (
    *("wsgi.", "werkzeug.", "questpie_mcp."),
    *("gunicorn.", "waitress.", "eventlet.", "uwsgi.", "mod_wsgi."),
)

_AS_JSON = (type(None), bool, int, float, str)
_AS_TEXT = (bytes, date, datetime, time, timedelta, Decimal, UUID)
_AS_LIST = (list, tuple, set, frozenset)
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*_AS_TEXT, *_AS_LIST)}


def seal(value: Any, bound_to: str, secret: str | bytes = b"") -> str:
    """Encrypt JSON. Without a secret, ``bound_to`` must be random and not be stored."""
    text = json.dumps(value, separators=(",", ":"))
    return cipher(bound_to, secret).encrypt(text.encode()).decode()


def unseal(sealed: str, bound_to: str, secret: str | bytes = b"") -> Any:
    return json.loads(cipher(bound_to, secret).decrypt(sealed))


def cipher(bound_to: str, secret: str | bytes = b"") -> Fernet:
    secret = secret.encode() if isinstance(secret, str) else secret
    derivation = HKDF(SHA256(), 32, salt=secret, info=b"flask-questpie-mcp saved 1")
    return Fernet(urlsafe_b64encode(derivation.derive(bound_to.encode())))


@dataclass(frozen=True, kw_only=True)
class SavedRequest:
    principal: Principal | None
    session: Mapping[str, Any] = field(default_factory=dict)
    #: The session's keys whose values are tenants of the user's, but not this one.
    other_tenant_keys: Sequence[str] = ()
    environ: Mapping[str, Any] = field(default_factory=dict)
    transport: Transport = "http"
    #: What must find the caller again: the app's login, its token loader, or neither.
    found_by: Literal["login", "token", None] = None
    system: bool = False
    #: Whether the principal's user could be loaded. A JWT's may not be.
    has_user: bool = True
    #: The JSON that the later work itself needs, such as a task's arguments.
    data: Any = None
    #: Whether it was opened with one of ``SECRET_KEY_FALLBACKS``.
    has_old_key: bool = False

    @classmethod
    def of(cls, call: Call, data: Mapping[str, Any]) -> SavedRequest:
        """Return all of the current request, and what :func:`tool_call` needs."""
        message = {
            # As they were sent, because coerced ones may not be JSON.
            "arguments": call.message.params.get("arguments"),
            "request_id": call.request_id or 0,
            "capabilities": dict(call.client_capabilities),
        }
        identity = identity_of(call.context)
        by_token: Literal["token", None] = "token" if identity.verify_again else None
        return cls(
            principal=identity.principal,
            session=dict(session.items()),  # Which passes on a lost value unread.
            environ=lasting_environ(entry_environ()),
            transport=call.transport,
            found_by=by_token if call.client.has_credentials else "login",
            system=identity.system,
            has_user=identity.load_user is not None,
            data={**data, **message},
        )

    def seal(self, app: Flask, bound_to: str) -> str:
        """Encrypt it for the row with this id."""
        fields = vars(self) | {
            "principal": _pack_principal(self.principal),
            "session": _pack_values(self.session, "session"),
            "environ": _pack_values(self.environ, "environ"),
        }
        del fields["has_old_key"]
        return seal(fields, bound_to, app.secret_key or b"")

    @classmethod
    def open(cls, app: Flask, bound_to: str, sealed: str) -> SavedRequest | None:
        """Decrypt it. Return ``None`` if none of the app's keys fits."""
        fallbacks = app.config.get("SECRET_KEY_FALLBACKS") or ()

        for age, secret in enumerate([app.secret_key or b"", *fallbacks]):
            try:
                fields = unseal(sealed, bound_to, secret)
            except InvalidToken:
                continue

            if (principal := fields["principal"]) is not None:
                claims = _unpack(principal.pop("claims"))
                fields["principal"] = with_claims(Principal(**principal), claims)

            values = {name: _unpack(fields[name]) for name in ("session", "environ")}
            return cls(**fields | values, has_old_key=age > 0)

        return None

    def restore_session(self) -> SessionMixin:
        """Make its session the current request's."""
        restored: SessionMixin = _RestoredSession.install()

        for key in list(restored):
            del restored[key]

        for key, value in self.session.items():
            restored[key] = value

        return restored

    def hide_other_tenants(self, restored: SessionMixin) -> None:
        """Fail a run whose hooks or views would take another tenant from the session.

        This follows the loaders, which run before there is a tenant.
        """
        for key in self.other_tenant_keys:
            restored[key] = _Lost(
                f"session[{key!r}] names another of the user's tenants", _SET_TENANT
            )


def lasting_environ(environ: Mapping[str, Any]) -> dict[str, Any]:
    """Return an environ without the server's own objects."""
    return {
        key: value
        for key, value in environ.items()
        if not key.startswith(_SERVER_KEYS) or _try_pack(value) is not _Lost
    }


def with_claims(principal: Principal, claims: Mapping[str, Any]) -> Principal:
    """Copy a principal with claims that were saved, any of which may have been lost."""
    return copy_with(principal, claims=MappingProxyType(_RestoredDict(claims)))


def tool_call(name: str, data: Mapping[str, Any]) -> Message:
    """Rebuild a saved call's message, whose body the app's hooks may read."""
    id, params = data["request_id"], {"name": name, "arguments": data["arguments"]}
    return as_message(modern_request(id, "tools/call", params, data["capabilities"]))


def as_message(sent: dict[str, Any]) -> Message:
    return Message(
        sent["id"],
        sent["method"],
        sent["params"],
        sent["params"]["_meta"],
        encode(sent),
        version=MODERN_VERSIONS[-1],
        modern=True,
    )


class SavedClient(Client):
    """Stands in for the client whose request was saved.

    A call's handler must begin with :meth:`admit`.
    """

    can_wait = False
    _session: SessionMixin
    #: The caller as they are now, if their scopes or claims have changed.
    _changed: Identity | None = None

    def __init__(self, endpoint: Endpoint, saved: SavedRequest) -> None:
        self.endpoint = endpoint
        self.signer = endpoint.local_signer
        self.transport = saved.transport
        self.saved = saved

    def run(self, call: Call) -> Outcome:
        environ = _RestoredDict(self.saved.environ) | {
            "wsgi.version": (1, 0),
            "wsgi.input": BytesIO(),
            "wsgi.errors": sys.stderr,
        }
        return run_flask_request(call, environ)

    def authenticate(self, call: Call) -> Identity:
        self._session = self.saved.restore_session()

        # As in the first request, the app's login may need what the hooks set up.
        if self.saved.found_by == "login":
            return Identity(self.saved.principal, self._load_user, pinned=False)

        found = self._find_caller()
        self.saved.hide_other_tenants(self._session)
        return self._as_saved(found)

    def admit(self, call: Call, access: Access) -> None:
        """Raise unless the caller, as they are found now, still has this access."""
        if self.saved.found_by == "login":
            set_caller(call, self._as_saved(self._find_caller()), request)

        if self._changed and not access.allows(
            Context(self.endpoint, self._changed, call)
        ):
            raise Denied

    def _find_caller(self) -> Identity:
        callers, saved = self.endpoint.callers, self.saved

        if saved.found_by == "login":
            return callers.from_request()

        if saved.found_by == "token":
            _, token = saved.environ["HTTP_AUTHORIZATION"].split(None, 1)
            return callers.from_token(token.strip())

        return self._resume()

    def _resume(self) -> Identity:
        callers, saved = self.endpoint.callers, self.saved

        if saved.principal is None:
            return callers.anonymous(system=saved.system)

        return callers.resume(saved.principal, has_user=saved.has_user)

    def _as_saved(self, found: Identity) -> Identity:
        """Return the caller with the scopes and claims that they had at first."""
        first, now = self.saved.principal, found.principal

        # The result goes to the first caller, so the work must not run as anyone else.
        if (first and (first.id, first.tenant)) != (now and (now.id, now.tenant)):
            raise Unauthenticated

        session = self._session if found.session is None else found.session
        is_same = _pack_principal(first) == _pack_principal(now)
        self._changed = None if is_same else found
        return replace(found, principal=now if is_same else first, session=session)

    def _load_user(self) -> Any:
        identity = self._resume()
        return identity.user if identity.principal and identity.load_user else None


_USE_PLAIN_VALUE = (
    "which can't be saved with a request, so later work can't read it. Put a plain"
    " value there, such as an id. Middleware that is applied before 'QuestpieMCP(app)'"
    " runs again, and may set any object."
)
_SET_TENANT = (
    "since the user logged in there and chose this one for the agent. Set it from"
    " 'current_principal().tenant' in your first 'before_request' hook. If it only"
    " happens to equal a tenant, have the 'tenant_loader' give tenants a prefix."
)


class LostValue(BaseException):
    """The app's code read a value that couldn't be saved. It must not go on without."""


class _Lost:
    """Takes the place of a value that couldn't be saved, and fails on any use."""

    def __init__(self, description: str, advice: str = _USE_PLAIN_VALUE) -> None:
        self._description, self._advice = description, advice

    def fail(self, *args: object) -> NoReturn:
        raise LostValue(f"{self._description}, {self._advice}")

    __getattr__ = __getitem__ = __iter__ = __call__ = fail
    __bool__ = __eq__ = __hash__ = __str__ = fail


def _checked(value: Any) -> Any:
    """Fail at the lookup, since a marker can't tell when it is compared with 'is'."""
    return value.fail() if type(value) is _Lost else value


class _RestoredDict(dict[str, Any]):
    def __getitem__(self, key: str) -> Any:
        return _checked(super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return _checked(super().get(key, default))

    def pop(self, key: str, *default: Any) -> Any:
        return _checked(super().pop(key, *default))

    def copy(self) -> _RestoredDict:
        return _RestoredDict(self)

    def __or__(self, other: Any) -> _RestoredDict:  # type: ignore[override]
        return _RestoredDict(super().__or__(other))


class _RestoredSession(UnsavedSession):
    def __getitem__(self, key: str) -> Any:
        return _checked(unproxied(self)[key])

    def get(self, key: str, default: Any = None) -> Any:
        return _checked(unproxied(self).get(key, default))

    def pop(self, key: str, *default: Any) -> Any:
        return _checked(unproxied(self).pop(key, *default))


def _pack_principal(principal: Principal | None) -> dict[str, Any] | None:
    if principal is None:
        return None

    return {
        "id": principal.id,
        "scopes": False if principal.scopes is False else sorted(principal.scopes),
        "client_id": principal.client_id,
        "tenant": principal.tenant,
        "claims": _pack_values(principal.claims, "claims"),
    }


def _pack_values(values: Mapping[str, Any], name: str) -> Any:
    """Pack a mapping, with a marker for each value that holds anything unknown."""
    pairs = []

    for key, value in values.items():
        if (packed := _try_pack(value)) is _Lost:
            packed = ["lost", f"{name}[{key!r}] was a {type(value).__name__}"]

        pairs.append([_pack(key), packed])

    return ["dict", pairs]


def _try_pack(value: Any) -> Any:
    try:
        return _pack(value)
    except (TypeError, RecursionError):
        return _Lost


def _pack(value: Any) -> Any:
    """Return JSON: a scalar as it is, and anything else after the name of its type."""
    kind = type(value)

    if kind in _AS_JSON:
        return value

    if kind is _Lost:
        return ["lost", value._description]

    if kind is Markup:
        return ["Markup", value]

    if isinstance(value, Enum):
        path = f"{kind.__module__}:{kind.__qualname__}"

        if _member(path, value.name) is value:
            return ["Enum", path, value.name]

    if kind in _AS_TEXT:
        return [kind.__name__, msgspec.to_builtins(value)]

    if kind in _AS_LIST:
        return [kind.__name__, [_pack(item) for item in value]]

    if isinstance(value, dict):
        return ["dict", [[_pack(k), _pack(v)] for k, v in value.items()]]

    raise TypeError(kind)


def _unpack(packed: Any) -> Any:
    match packed:
        case ["lost", description]:
            return _Lost(description)
        case ["Markup", text]:
            return Markup(text)
        case ["Enum", path, name]:
            return _member(path, name)
        case ["dict", pairs]:
            return {_unpack(key): _unpack(value) for key, value in pairs}
        case [kind, list(items)]:
            return _TYPES[kind](map(_unpack, items))
        case [kind, text]:
            return msgspec.convert(text, _TYPES[kind])

    return packed


def _member(path: str, name: str) -> Any:
    """Find a member of an enum, which a deploy may have renamed since it was saved."""
    try:
        return resolve_name(path)[name]
    except (ImportError, AttributeError, KeyError, TypeError, ValueError):
        return _Lost(f"A saved value was {name} of the enum {path}")
