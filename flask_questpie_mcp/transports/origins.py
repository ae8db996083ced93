"""Which web pages may call the endpoint."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from ..config_readers import LOOPBACK_HOSTS, origin_of
from ..protocol.revisions import SESSION_HEADER
from ..protocol.rpc_errors import INVALID_REQUEST, RPCError
from ..settings import Settings
from ..subrequest import Environ, Headers, StartResponse

_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")


def check_origin(
    environ: Environ, start_response: StartResponse, settings: Settings
) -> StartResponse:
    """Raise if the origin isn't allowed. Return ``start_response`` with CORS added."""
    origin, host = environ["HTTP_ORIGIN"].strip(), environ.get("HTTP_HOST", "").strip()
    cors = _cors_headers(origin, host, settings)

    if cors is None:
        raise RPCError(
            INVALID_REQUEST,
            "This origin may not call the server (MCP_ALLOWED_ORIGINS).",
            "access_denied",
            status=403,
        )

    if not cors:
        return start_response

    if environ["REQUEST_METHOD"] == "OPTIONS":
        requested = environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "")
        cors += _preflight_headers(requested)

    def start_with_cors(status: str, headers: Headers) -> object:
        # A browser refuses repeated CORS headers, and the app may have set its own.
        others = [h for h in headers if not h[0].lower().startswith("access-control-")]
        return start_response(status, others + cors)

    return start_with_cors


def _cors_headers(origin: str, host: str, settings: Settings) -> Headers | None:
    """Return the CORS headers for an origin, or ``None`` if it isn't allowed.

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


def _preflight_headers(requested: str) -> Headers:
    # Tools name headers of their own, so no fixed list would do.
    return [
        ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
        ("Access-Control-Allow-Headers", ", ".join(_HEADER_NAME.findall(requested))),
        ("Access-Control-Max-Age", "600"),
    ]
