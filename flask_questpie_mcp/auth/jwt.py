"""Verify an OAuth issuer's access tokens, and keep its public keys.

:meth:`JWTVerifier.verify` checks the claims before the signature, so that a token for
another server causes no fetch. It accepts only asymmetric algorithms, and refuses the
ID, refresh and logout tokens that an issuer signs with the same keys.

:class:`KeyRing` finds the key set by RFC 8414 or OpenID Discovery, unless its URL is
configured, and follows no redirect. It fetches when the keys are stale, or when a token
names one that it lacks. What must stay true:

- Anyone can send a token with an unknown key, so fetches are limited by rate, and a
  process's requests share the one in progress.
- The last keys still serve while the issuer is down. Once a fetch has failed, a token
  that they match doesn't wait for the next one.
- A token that can't be checked gets ``busy``, not a 401, since it may well be valid.

PyJWT parses the keys, but its ``PyJWKClient`` is not used: it drops expired keys while
the issuer is down, and then fetches on every request.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from math import inf
from time import monotonic, time
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import jwt
import msgspec
from jwt.algorithms import OKPAlgorithm

from ..concurrency import Event, PerProcess, native_lock, spawn
from ..config import Settings, origin_of
from ..context import Principal
from ..errors import ToolError, logger
from .tenants import here

#: How far ahead of ours the issuer's clock may be. Expiry gets no leeway.
_SKEW_SECONDS = 60

_URL = re.compile(r"(https?://(?:[\w.-]+|\[::1])(?::\d+)?)(/.*)?", re.I | re.ASCII)

_CLIENT_CLAIMS = ("client_id", "azp", "appid", "cid")

#: Entra wants a scope requested as "<resource>/<name>", and grants the bare name.
_ENTRA_DOMAINS = (
    ".login.microsoftonline.com",
    ".login.microsoftonline.us",
    ".login.partner.microsoftonline.cn",
    ".login.chinacloudapi.cn",
    ".sts.windows.net",
    ".sts.chinacloudapi.cn",
    ".ciamlogin.com",
)

#: Token types, from the ``typ`` header, Keycloak's ``typ`` or Cognito's ``token_use``.
_ACCESS_TYPES = {"at+jwt", "bearer", "access"}
_OTHER_TYPES = {
    *("id", "refresh", "offline", "logout"),
    *("id_token+jwt", "logout+jwt", "secevent+jwt"),
}

#: PyJWT checks the claims here. The signature and the audience are checked separately.
_CLAIM_CHECKS: Any = {
    "verify_signature": False,
    "require": ["exp", "sub"],
    **{f"verify_{claim}": True for claim in ("exp", "nbf", "iat", "sub", "jti")},
}


class JWTVerifier:
    """Makes a principal of an issuer's JWT.

    ``iss``, ``aud``, ``exp`` and ``sub`` are required, and ``nbf`` and ``iat`` may be a
    minute ahead. A token without ``scope`` or ``scp`` holds no scopes, and one of
    Entra's holds each both bare and under the public URL. The client is the first of
    ``client_id``, ``azp``, ``appid`` and ``cid``. A key that the token itself carries
    or points to is never used.
    """

    def __init__(self, settings: Settings) -> None:
        assert settings.oauth_issuer is not None
        self._issuer = settings.oauth_issuer
        self._settings = settings
        self._keys = KeyRing(settings.oauth_issuer, settings.oauth_jwks_url)
        self._is_entra = f".{urlsplit(self._issuer).hostname}".endswith(_ENTRA_DOMAINS)

        # Our own instance, so that the app's use of PyJWT gains no algorithms.
        self._jws = jwt.PyJWS()

        for name in set(EDWARDS_CURVES).difference(self._jws.get_algorithms()):
            self._jws.register_algorithm(name, OKPAlgorithm())

    def verify(self, token: str) -> Principal | None:
        """Return the token's principal, or log why it has none.

        Raises ``busy`` if the issuer's keys can't be fetched.
        """
        settings = here(self._settings)
        prefixes = ["", f"{settings.public_url}/"] if self._is_entra else [""]

        try:
            header, claims = _decode_unverified(token)
            # The claims come first, so that a token for another server causes no fetch.
            self._check_claims(claims, settings)
            _check_type(header, claims)
            self._check_signature(token, header)
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            # Some messages quote the token's contents, so escape and truncate them.
            logger.warning("Refused a token: %.400r", str(error))
            return None

        clients = (claims.get(name) for name in _CLIENT_CLAIMS)
        return Principal(
            claims["sub"],
            scopes=[p + name for name in _scopes(claims) for p in prefixes],
            client_id=next((id for id in clients if isinstance(id, str)), None),
            claims=claims,
        )

    def _check_claims(self, claims: Mapping[str, Any], settings: Settings) -> None:
        if claims.get("iss") != self._issuer:
            raise jwt.InvalidIssuerError(
                f"Its issuer is not MCP_OAUTH_ISSUER but {claims.get('iss')!r}."
            )

        if type(claims["exp"]) not in (int, float):
            raise jwt.DecodeError("Its expiry is not a number.")

        if float(claims["exp"]) <= time():
            raise jwt.ExpiredSignatureError("Signature has expired")

        if not claims["sub"]:
            raise jwt.DecodeError("Its subject is empty.")

        audiences = _audiences(claims)
        allowed = [_normalize(each) for each in settings.oauth_audience]

        if not any(_normalize(each) in allowed for each in audiences):
            raise jwt.InvalidAudienceError(
                f"Its audience is {audiences}, and MCP_OAUTH_AUDIENCE is {allowed}."
            )

    def _check_signature(self, token: str, header: Mapping[str, Any]) -> None:
        algorithm = header.get("alg")

        if algorithm not in ALGORITHMS:
            raise jwt.InvalidAlgorithmError("Its algorithm is not an asymmetric one.")

        for key in self._keys.find(header.get("kid"), algorithm):
            try:
                self._jws.decode(token, key, [algorithm])
            except jwt.InvalidSignatureError:
                continue

            return

        raise jwt.InvalidSignatureError(
            "Its signature matches none of the issuer's keys."
        )


def _decode_unverified(token: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the header and the claims, without checking the signature."""
    try:
        parts = jwt.decode_complete(token, options=_CLAIM_CHECKS, leeway=_SKEW_SECONDS)
    except (jwt.DecodeError, RecursionError) as error:
        raise jwt.DecodeError(
            f"It is not a valid JWT ({error}). Opaque tokens need a 'token_loader'."
        ) from None

    return parts["header"], parts["payload"]


def _check_type(header: Mapping[str, Any], claims: Mapping[str, Any]) -> None:
    """Reject the other tokens that an issuer signs with the same keys."""
    stated = (header.get("typ"), claims.get("typ"), claims.get("token_use"))
    types = {str(each).lower().removeprefix("application/") for each in stated}
    # Some issuers, such as older Keycloak, copy the nonce into access tokens too.
    is_access = bool(types & _ACCESS_TYPES) or "scp" in claims

    if (
        types & _OTHER_TYPES
        or not claims.keys().isdisjoint(("at_hash", "c_hash"))
        or ("nonce" in claims and not is_access)
    ):
        raise jwt.InvalidTokenError(
            "It is an ID, refresh or logout token. Send the access token."
        )


def _audiences(claims: Mapping[str, Any]) -> list[Any]:
    value = claims.get("aud")

    # Cognito's access tokens name the app client instead.
    if value is None and claims.get("token_use") == "access":
        value = claims.get("client_id")

    if value is None:
        raise jwt.MissingRequiredClaimError("aud")

    return value if isinstance(value, list) else [value]


def _normalize(audience: Any) -> Any:
    """Drop a URL's final slash and default port, and lower-case its scheme and host."""
    url = _URL.fullmatch(audience) if isinstance(audience, str) else None
    return origin_of(url[1]) + (url[2] or "").removesuffix("/") if url else audience


def _scopes(claims: Mapping[str, Any]) -> list[str]:
    value = claims.get("scope") or claims.get("scp")

    if isinstance(value, str):
        return value.split()

    return [s for s in value if isinstance(s, str)] if isinstance(value, list) else []


_RSA = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
#: RFC 9864 names each EdDSA algorithm after its curve. PyJWT knows only "EdDSA".
EDWARDS_CURVES = ("Ed25519", "Ed448")
ALGORITHMS = (*_RSA, "ES256", "ES256K", "ES384", "ES512", "EdDSA", *EDWARDS_CURVES)

#: How long a withdrawn key may still be trusted, unless the issuer is down.
FRESH_SECONDS = 300

#: A process fetches once per interval, with a small burst allowed for key rotation.
FETCH_SECONDS = 5
FETCH_BURST = 3

_MIN_RSA_BITS = 2048


@dataclass(frozen=True)
class _Key:
    id: str | None
    algorithms: tuple[str, ...]
    public: Any


class _Fetch:
    """The fetch in progress, shared by all of a process's requests."""

    def __init__(self) -> None:
        self.lock = native_lock()
        self.waiting: list[Event] = []
        self.deadline = -inf


class KeyRing:
    def __init__(self, issuer: str, url: str | None) -> None:
        self._issuer = issuer
        self._configured_url = self._url = url
        self._keys: list[_Key] = []
        self._stale_at = -inf
        self._next_fetch_at = -inf
        self._failing = False
        self._fetch = PerProcess(_Fetch)

    def find(self, id: object, algorithm: str) -> list[Any]:
        """Return the keys that may have signed a token, or raise ``busy``."""
        found = self._match(id, algorithm)

        if found and monotonic() < self._stale_at:
            return found

        # While the issuer is down, a request that the cache can serve doesn't wait.
        answered = self._refresh(wait=not (found and self._failing))
        found = self._match(id, algorithm)

        if not found and (self._failing or not answered):
            raise ToolError("Tokens can't be checked now. Try again shortly.", "busy")

        return found

    def _match(self, id: object, algorithm: str) -> list[Any]:
        return [
            key.public
            for key in self._keys
            if algorithm in key.algorithms and (id is None or id == key.id)
        ]

    def _refresh(self, *, wait: bool) -> bool:
        """Join or start a fetch, if the rate allows. False if it is unfinished."""
        fetch, wakeup, now = self._fetch.get(), Event(), monotonic()

        with fetch.lock:
            start = now >= fetch.deadline

            if start:
                if now < self._next_fetch_at:
                    return True

                saved = now - (FETCH_BURST - 1) * FETCH_SECONDS
                self._next_fetch_at = max(self._next_fetch_at, saved) + FETCH_SECONDS
                # Discovery and the keys take four requests at most.
                fetch.deadline = now + 4 * TIMEOUT_SECONDS

            if wait:
                fetch.waiting.append(wakeup)

        if start:
            spawn(lambda: self._load(fetch))

        if wait:
            wakeup.wait(TIMEOUT_SECONDS + 1)

        return fetch.deadline == -inf

    def _load(self, fetch: _Fetch) -> None:
        try:
            self._url = self._url or discover_keys_url(self._issuer)
            keys = [key for data in fetch_keys(self._url) if (key := _read_key(data))]

            if not keys:
                logger.error("The issuer has no public key that can check a signature.")

            self._keys, self._stale_at = keys, monotonic() + FRESH_SECONDS
            self._failing = False
        except IssuerError as error:
            logger.error("Can't get the keys of %s: %s", self._issuer, error)
            # The keys may have moved.
            self._url, self._failing = self._configured_url, True
        finally:
            with fetch.lock:
                waiting, fetch.waiting = fetch.waiting, []
                fetch.deadline = -inf

            for wakeup in waiting:
                wakeup.set()


def _read_key(data: Any) -> _Key | None:
    """Parse one JWK. Return ``None`` if it can't be used to check signatures."""
    # Anyone can sign with a key whose private part is published.
    if not isinstance(data, dict) or data.get("use", "sig") != "sig" or "d" in data:
        return None

    curve = data.get("crv")
    is_edwards = curve in EDWARDS_CURVES and data.get("alg") in (None, "EdDSA", curve)

    try:
        key = jwt.PyJWK(data, "EdDSA" if is_edwards else None)
    except (jwt.PyJWTError, ValueError, TypeError, KeyError, NotImplementedError):
        return None

    if is_edwards:
        algorithms: tuple[str, ...] = ("EdDSA", str(curve))
    elif key.algorithm_name not in _RSA:
        algorithms = (key.algorithm_name,)
    elif key.key.key_size < _MIN_RSA_BITS:
        return None
    else:
        algorithms = (key.algorithm_name,) if data.get("alg") else _RSA

    return (
        _Key(key.key_id, algorithms, key.key) if algorithms[0] in ALGORITHMS else None
    )


TIMEOUT_SECONDS = 3

_MAX_BYTES = 1 << 20

# Some firewalls block urllib's default User-Agent.
_HEADERS = {"Accept": "application/json", "User-Agent": "flask-questpie-mcp"}


class IssuerError(Exception):
    """The issuer's response is unusable. The message is for the log."""


class _Unreachable(IssuerError):
    """The host did not answer, so its other paths aren't worth trying."""


def discover_keys_url(issuer: str) -> str:
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    candidates = (
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    )
    problems = []

    for url in dict.fromkeys(candidates):
        try:
            return _keys_url_in(url, issuer)
        except _Unreachable:
            raise
        except IssuerError as error:
            problems.append(str(error))

    raise IssuerError(
        f"{' '.join(problems)} Correct MCP_OAUTH_ISSUER, or set MCP_OAUTH_JWKS_URL."
    )


def fetch_keys(url: str) -> list[Any]:
    keys = _get(url).get("keys")

    if not isinstance(keys, list):
        raise IssuerError(f"{url!r} is not a key set.")

    return keys


def _keys_url_in(url: str, issuer: str) -> str:
    metadata = _get(url)
    named, keys_url = metadata.get("issuer"), metadata.get("jwks_uri")

    if named != issuer:
        raise IssuerError(f"{url!r} names the issuer {named!r:.200}.")

    schemes = ("https://", f"{urlsplit(issuer).scheme}://")

    if not isinstance(keys_url, str) or not keys_url.startswith(schemes):
        raise IssuerError(f"{url!r} has no 'jwks_uri' on HTTPS.")

    return keys_url


class _NoRedirects(HTTPRedirectHandler):
    """A redirect could lead off HTTPS, or to an untrusted host."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _get(url: str) -> dict[str, Any]:
    try:
        request = Request(url, headers=_HEADERS)

        with build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS) as reply:
            body = reply.read(_MAX_BYTES)
    except HTTPError as error:
        error.close()
        raise IssuerError(f"{url!r} answered {error.code}.") from None
    except (OSError, HTTPException, ValueError) as error:
        raise _Unreachable(f"{url!r} did not answer: {error!r}.") from None

    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise IssuerError(f"{url!r} is not a JSON object of under 1 MiB.") from None
