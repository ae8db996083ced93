"""What a task keeps of the request that started it. That is never a credential."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec
from flask import request, session
from flask.json.tag import TaggedJSONSerializer

from ..context import Principal, Transport, identity_of
from ..errors import ConfigurationError
from ..protocol.messages import encode
from ..server.call import Call

_ENVIRON_KEYS = {
    *("REMOTE_ADDR", "REMOTE_USER", "SERVER_NAME", "SERVER_PORT", "SERVER_PROTOCOL"),
    *("SCRIPT_NAME", "PATH_INFO", "wsgi.url_scheme"),
}
_CREDENTIAL = re.compile(
    r"auth(?!or(?!iz))|token|secret|passw|credential|signature|jwt|assertion|oidc"
    r"|[cx]srf|cookie|bearer|hmac|verifier|session[-_]?(id|key)"
    r"|^(http_)?(x[-_])?(key|session|sid|sig|pwd|t?otp)$"
    r"|(api|access|private|subscription|app|functions)[-_]?key",
    re.IGNORECASE,
)
#: A name in a header's value, as in the URL of ``Referer`` or ``X-Original-URI``.
_PARAMETER = re.compile(r"[?&#;]([^?&#;=]+)=")
_WORD = re.compile(r"[\w.-]")


@dataclass(frozen=True, kw_only=True)
class SavedRequest:
    #: The arguments as they were sent, because coerced ones may not be JSON.
    arguments: Any
    answers: dict[str, Any]
    request_id: str | int
    capabilities: dict[str, Any]
    transport: Transport
    principal: dict[str, Any] | None
    system: bool
    #: Whether the principal's user could be loaded. A JWT's may not be.
    has_user: bool
    #: Whether the caller was found by the app's login, after its hooks.
    by_login: bool
    environ: dict[str, str]
    session: str

    def load_principal(self) -> Principal | None:
        return None if self.principal is None else Principal(**self.principal)

    def load_session(self) -> dict[str, Any]:
        loaded: dict[str, Any] = TaggedJSONSerializer().loads(self.session)
        return loaded


def save_request(call: Call) -> dict[str, Any]:
    """Return the fields of a :class:`SavedRequest` for the current request."""
    identity, token = identity_of(call.context), bearer_token(call)
    scrubbed = _scrub(session, token, by_name=True)

    try:
        saved = SavedRequest(
            arguments=call.message.params.get("arguments"),
            answers=dict(call.answers),
            request_id=call.request_id or 0,
            capabilities=dict(call.client_capabilities),
            transport=call.transport,
            principal=_save_principal(identity.principal, token),
            system=identity.system,
            has_user=identity.load_user is not None,
            by_login=not call.client.has_credentials,
            environ=_save_environ(request.environ, token),
            session=TaggedJSONSerializer().dumps(scrubbed),
        )
    except TypeError as error:
        raise ConfigurationError(
            f"A task stores its principal's claims and the session as JSON. {error}"
        ) from error

    return vars(saved)


def bearer_token(call: Call) -> str | None:
    header = call.client.header if call.client.has_credentials else None
    words = (header and header("Authorization") or "").split(None, 1)
    return words[1].strip() if len(words) == 2 else None


def _save_principal(
    principal: Principal | None, token: str | None
) -> dict[str, Any] | None:
    if principal is None:
        return None

    # Rules read claims by name, so a claim is dropped only if it holds the token.
    claims = _scrub(msgspec.json.decode(encode(dict(principal.claims))), token)
    return {
        "id": principal.id,
        "scopes": False if principal.scopes is False else sorted(principal.scopes),
        "client_id": principal.client_id,
        "claims": claims,
    }


def _save_environ(environ: Mapping[str, Any], token: str | None) -> dict[str, str]:
    saved = {
        key: value
        for key, value in environ.items()
        if isinstance(value, str)
        and (key in _ENVIRON_KEYS or _is_plain_header(key, value, token))
    }
    query = parse_qsl(environ.get("QUERY_STRING", ""), True, encoding="latin-1")
    kept = [(k, v) for k, v in query if not (_holds(v, token) or _CREDENTIAL.search(k))]
    return saved | {"QUERY_STRING": urlencode(kept, encoding="latin-1")}


def _is_plain_header(key: str, value: str, token: str | None) -> bool:
    if not key.startswith("HTTP_") or _holds(value, token):
        return False

    return not any(map(_CREDENTIAL.search, [key, *_PARAMETER.findall(value)]))


def _holds(value: object, token: str | None) -> bool:
    """Return whether a value is text that has the token as a whole word."""
    if not token or not isinstance(value, str) or token not in value:
        return False

    # Not a pattern made from the token, which would stay in the cache of 're'.
    return any(
        not _WORD.fullmatch(before[-1:]) and not _WORD.fullmatch(after[:1])
        for before, after in pairwise(value.split(token))
    )


def _scrub(value: Any, token: str | None, by_name: bool = False) -> Any:
    """Return nested data without the token, and perhaps without credentials' keys."""
    if isinstance(value, Mapping):
        return {
            key: _scrub(item, token, by_name)
            for key, item in value.items()
            if not (_holds(item, token) or by_name and _CREDENTIAL.search(str(key)))
        }

    if isinstance(value, list | tuple):
        items = [_scrub(v, token, by_name) for v in value if not _holds(v, token)]
        return items if isinstance(value, list) else tuple(items)

    return value
