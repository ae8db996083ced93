"""Sign-in's URLs. All come from ``MCP_PUBLIC_URL``, never from a request's headers."""

from __future__ import annotations

from urllib.parse import urlsplit

from flask import request

from ..config_readers import origin_of
from ..errors import logger
from ..settings import Settings

_PATHS = {
    "authorize": "/oauth/authorize",
    "resume": "/oauth/resume",
    "token": "/oauth/token",
    "register": "/oauth/register",
    "revoke": "/oauth/revoke",
    "keys": "/oauth/keys",
    "connections": "/connections",
    "stylesheet": "/sign-in.css",
}
_OAUTH_METADATA = "/.well-known/oauth-authorization-server"
OPENID_METADATA = "/.well-known/openid-configuration"


def rule_path(settings: Settings, name: str) -> str:
    """Return a path as the app routes it."""
    return settings.url_path.rstrip("/") + _PATHS[name]


def public_path(settings: Settings, name: str) -> str:
    """Return a path as a browser sees it, with the prefix that the app is under."""
    return settings.path_prefix + rule_path(settings, name)


def public_url(settings: Settings, name: str) -> str:
    return f"{settings.issuer}{rule_path(settings, name)}"


def metadata_paths(settings: Settings) -> list[str]:
    """Return the paths of the authorization server's metadata (RFC 8414)."""
    if not settings.path_prefix:
        return [_OAUTH_METADATA]

    # Of the URLs that clients try, only OpenID's lies under the prefix.
    return [_OAUTH_METADATA, _OAUTH_METADATA + settings.path_prefix, OPENID_METADATA]


def resource_of(settings: Settings) -> str:
    """Return the resource that this app's tokens are bound to."""
    return canonical_resource(settings.public_url or "")


def canonical_resource(url: str) -> str:
    """Return a URL without its query or final slash, or ``""`` if it is invalid."""
    try:
        return "" if "#" in url else origin_of(url) + urlsplit(url).path.rstrip("/")
    except ValueError:
        return ""


def check_public_host(settings: Settings) -> bool:
    """Return whether the request is for the public host, and log it if not.

    The port is ignored, since proxies change it.
    """
    try:
        hostname = urlsplit(f"//{request.host}").hostname
    except ValueError:
        hostname = None

    if hostname == urlsplit(settings.public_url or "").hostname:
        return True

    logger.warning(
        "Refused a sign-in request or token for the host %r, which is not the host of"
        " MCP_PUBLIC_URL. A proxy must forward the Host header.",
        request.host,
    )
    return False
