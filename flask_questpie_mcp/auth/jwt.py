"""Verifies JWT access tokens signed by the configured issuer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from time import time
from typing import Any
from urllib.parse import urlsplit

import jwt
from jwt.algorithms import OKPAlgorithm

from ..config_readers import origin_of
from ..context import Principal
from ..errors import logger
from ..settings import Settings
from .jwt_keys import ALGORITHMS, EDWARDS_CURVES, KeyRing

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
    def __init__(self, settings: Settings) -> None:
        assert settings.oauth_issuer is not None
        self._issuer = settings.oauth_issuer
        self._audiences = [_normalize(each) for each in settings.oauth_audience]
        self._keys = KeyRing(settings.oauth_issuer, settings.oauth_jwks_url)
        self._scope_prefixes = [""]

        if f".{urlsplit(self._issuer).hostname}".endswith(_ENTRA_DOMAINS):
            self._scope_prefixes.append(f"{settings.public_url}/")

        # Our own instance, so that the app's use of PyJWT gains no algorithms.
        self._jws = jwt.PyJWS()

        for name in set(EDWARDS_CURVES).difference(self._jws.get_algorithms()):
            self._jws.register_algorithm(name, OKPAlgorithm())

    def verify(self, token: str) -> Principal | None:
        """Return the token's principal, or log why it has none.

        Raises ``busy`` if the issuer's keys can't be fetched.
        """
        try:
            header, claims = _decode_unverified(token)
            # The claims come first, so that a token for another server causes no fetch.
            self._check_claims(claims)
            _check_type(header, claims)
            self._check_signature(token, header)
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            # Some messages quote the token's contents, so escape and truncate them.
            logger.warning("Refused a token: %.400r", str(error))
            return None

        clients = (claims.get(name) for name in _CLIENT_CLAIMS)
        return Principal(
            claims["sub"],
            scopes=[p + name for name in _scopes(claims) for p in self._scope_prefixes],
            client_id=next((id for id in clients if isinstance(id, str)), None),
            claims=claims,
        )

    def _check_claims(self, claims: Mapping[str, Any]) -> None:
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

        if not any(_normalize(each) in self._audiences for each in audiences):
            raise jwt.InvalidAudienceError(
                f"Its audience is {audiences}, and MCP_OAUTH_AUDIENCE is"
                f" {self._audiences}."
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
