"""Which redirect URIs a client may register, and how a request's is matched."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

_MAX_LENGTH = 2048
#: RFC 3986's characters, less "#". Without a backslash or white space, a browser finds
#: the same host as 'urlsplit' does.
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/[\w.~:/?\[\]@!$&'()*+,;=%-]*", re.A)
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.A | re.I)
_LOOPBACK = re.compile(
    r"http://(localhost|127\.0\.0\.1|\[::1\])(?::\d{1,5})?(?=[/?]|\Z)", re.A
)
#: Schemes that a browser or the system handles itself. Any other belongs to an app.
_UNSAFE_SCHEME = re.compile(
    r"about|blob|chrome.*|data|file|filesystem|ftps?|intent|jar|javascript|mailto"
    r"|microsoft-edge|ms-.*|search-ms|smb|vbscript|view-source|wss?"
    # These hand the URL to a web site.
    r"|.+https?|firefox.*|googlechrome.*|web\+.*"
)


def is_allowed(uri: str) -> bool:
    """Whether a URI is HTTPS, HTTP on loopback, or has an app's own scheme."""
    if len(uri) > _MAX_LENGTH or not _URI.fullmatch(uri):
        return False

    try:
        parts = urlsplit(uri)
        _ = parts.port
    except ValueError:
        return False

    if parts.scheme == "https":
        return bool(_HOST.fullmatch(parts.netloc))

    if parts.scheme == "http":
        return bool(_LOOPBACK.match(uri))

    return not _UNSAFE_SCHEME.fullmatch(parts.scheme)


def matches(uri: str, registered: str) -> bool:
    """Compare exactly, but for a loopback port, which a native app picks as it runs."""
    return is_allowed(uri) and _without_port(uri) == _without_port(registered)


def is_local(uri: str) -> bool:
    """Whether an allowed URI leads to a program on the user's own device."""
    return urlsplit(uri).scheme != "https"


def destination(uri: str) -> str:
    """Return what to show a user of an allowed URI: its host, or an app's scheme."""
    parts = urlsplit(uri)

    if parts.scheme in ("http", "https"):
        return parts.netloc.lower()

    # Under an app's scheme the host means nothing, and could pose as a web site.
    return f"{parts.scheme}://"


def _without_port(uri: str) -> str:
    found = _LOOPBACK.match(uri)
    return f"http://{found[1]}{uri[found.end() :]}" if found else uri
