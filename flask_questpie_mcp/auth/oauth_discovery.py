"""The ``WWW-Authenticate`` challenge (RFC 6750) and resource metadata (RFC 9728)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

from ..config_readers import origin_of
from ..settings import Settings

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
        return f"{settings.issuer}{paths[-1]}"

    return origin_of(settings.public_url or "") + paths[0]
