"""Read and validate single config values, such as flags, URLs and origins."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, urlsplit

from .errors import ConfigurationError
from .policy import check_names

LOOPBACK_HOSTS = frozenset({"localhost", "127.0.0.1", "::1"})


def origin_of(url: str) -> str:
    """Return the origin as a browser writes it: lower case, no default port."""
    parts = urlsplit(url.lower())
    default_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"


def read_flag(config: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = config.get(key, default)

    # The string "false" is truthy, so it would enable the feature by mistake.
    if value not in (True, False, None):
        raise ConfigurationError(
            f"{key} must be True or False, not {value!r}.{_flag_hint(key, value)}"
        )

    return bool(value)


def _flag_hint(key: str, value: object) -> str:
    """Flask's ``from_prefixed_env`` reads JSON, so it leaves ``False`` as text."""
    if not isinstance(value, str):
        return ""

    return f" In the environment, write FLASK_{key}=true or =false, in lower case."


def read_text(config: Mapping[str, Any], key: str) -> str | None:
    value = config.get(key)

    if value is None:
        return None

    # Flask's 'from_prefixed_env' reads an id or a version as a number.
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ConfigurationError(f"{key} must be a string, not {type(value).__name__}.")

    return str(value) or None


def read_timezone(config: Mapping[str, Any]) -> dt.tzinfo | None:
    if (value := config.get("MCP_TIMEZONE")) in (None, ""):
        return None

    # A zone of zoneinfo or of pytz gives its name.
    if (name := str(value)).upper() == "UTC":
        return dt.timezone.utc

    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ConfigurationError(
            f"MCP_TIMEZONE must name a time zone, such as 'Europe/Rome', not {value!r}."
            " If the system has no time zone database, install 'tzdata'."
        ) from None


def read_url(config: Mapping[str, Any], key: str) -> str | None:
    url = read_text(config, key)

    if url is not None:
        parts = _split(url)

        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or not (url.isascii() and url.isprintable())
            or set(url) & set(' "\\#')
        ):
            raise ConfigurationError(
                f"{key} must be a whole URL in ASCII that starts with 'https://' or"
                f" 'http://', not {url!r}."
            )

    return url


def _split(url: str) -> SplitResult:
    """Split a URL. All parts are empty if its host or its port is invalid."""
    try:
        parts = urlsplit(url)
        return urlsplit("") if parts.port == 0 else parts
    except ValueError:
        return urlsplit("")


def read_url_path(config: Mapping[str, Any]) -> str:
    path = read_text(config, "MCP_URL_PATH") or "/mcp"

    if not path.startswith("/") or not path.isascii() or set(path) & set("<>?#% "):
        raise ConfigurationError(
            f"MCP_URL_PATH must be a plain path such as '/mcp', not {path!r}."
        )

    return "/" + path.strip("/")


def read_origins(config: Mapping[str, Any]) -> frozenset[str]:
    key = "MCP_ALLOWED_ORIGINS"
    origins = check_names(config.get(key) or (), key)

    for origin in origins:
        parts = _split(origin)

        if (
            not (parts.scheme and parts.netloc)
            or parts.path.strip("/")
            or "*" in origin
        ):
            raise ConfigurationError(
                f"{key} has {origin!r}. Name each origin in full, such as"
                " 'https://app.example.com'."
            )

    return frozenset(map(origin_of, origins))


def read_audience(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)

    return check_names(value or (), "MCP_OAUTH_AUDIENCE")


def read_scope_descriptions(config: Mapping[str, Any]) -> dict[str, str]:
    value = config.get("MCP_SCOPE_DESCRIPTIONS") or {}

    if not isinstance(value, Mapping) or not all(
        isinstance(scope, str) and isinstance(text, str)
        for scope, text in value.items()
    ):
        raise ConfigurationError(
            "MCP_SCOPE_DESCRIPTIONS must be a dict of each scope to its description."
        )

    return dict(value)


def read_client_documents(config: Mapping[str, Any]) -> dict[str, Any] | None:
    value = config.get("MCP_CLIENT_DOCUMENTS")

    if isinstance(value, Mapping):
        return dict(value)

    if value not in (True, False, None):
        raise ConfigurationError(
            "MCP_CLIENT_DOCUMENTS must be True, False, or a dict of each URL to its"
            f" document, not {value!r}.{_flag_hint('MCP_CLIENT_DOCUMENTS', value)}"
        )

    return {} if value is None or value else None


def read_refresh_grace_seconds(config: Mapping[str, Any]) -> int:
    value = config.get("MCP_REFRESH_GRACE_SECONDS")

    if value is not None and (type(value) is not int or not 0 <= value <= 86_400):
        raise ConfigurationError(
            "MCP_REFRESH_GRACE_SECONDS must be an integer from 0 to 86,400, not"
            f" {value!r}."
        )

    return 600 if value is None else value
