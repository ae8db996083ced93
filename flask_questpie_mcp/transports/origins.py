"""Which web pages may call the endpoint."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from ..server.methods import SESSION_HEADER
from ..settings import LOOPBACK_HOSTS, Settings, origin_of

_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")


def cors_headers(
    origin: str, host: str, settings: Settings
) -> list[tuple[str, str]] | None:
    """The headers that an origin's reply needs, or ``None`` if it may not call.

    An origin that matches ``Host`` proves nothing: under DNS rebinding, both are the
    attacker's. Credentials are never allowed, so other origins must bring a token.
    """
    try:
        origin = origin_of(origin)
        hostnames = {urlsplit(origin).hostname, urlsplit(f"//{host}").hostname}
    except ValueError:
        return None

    if origin in settings.allowed_origins:
        return [
            ("Access-Control-Allow-Origin", origin),
            ("Access-Control-Expose-Headers", f"{SESSION_HEADER}, WWW-Authenticate"),
            ("Vary", "Origin"),
        ]

    is_own = settings.public_url and origin == origin_of(settings.public_url)
    return [] if is_own or hostnames <= LOOPBACK_HOSTS else None


def preflight_headers(requested: str) -> list[tuple[str, str]]:
    # Tools name headers of their own, so no fixed list would do.
    return [
        ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
        ("Access-Control-Allow-Headers", ", ".join(_HEADER_NAME.findall(requested))),
        ("Access-Control-Max-Age", "600"),
    ]
