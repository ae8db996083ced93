"""Discovers an issuer's key set URL (RFC 8414 or OpenID Discovery), and fetches it."""

from __future__ import annotations

from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec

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
