"""Read and validate single config values, such as flags, URLs and origins.

A reader takes the value and its key, which an error names.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from .errors import ConfigurationError
from .policy import check_names

LOOPBACK_HOSTS = frozenset({"localhost", "127.0.0.1", "::1"})


def origin_of(url: str) -> str:
    """Return the origin as a browser writes it: lower case, no default port."""
    parts = urlsplit(url.lower())
    default_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"


def read_integer(least: int, most: int, value: object, key: str) -> int | None:
    if value is None or (type(value) is int and least <= value <= most):
        return value

    raise ConfigurationError(
        f"{key} must be an integer from {least} to {most:,}, not {value!r}."
    )


class Budget(NamedTuple):
    default: int
    ceiling: int

    def read(self, value: object, key: str) -> int | None:
        return read_integer(1, self.ceiling, value, key)


def read_flag(value: object, key: str) -> bool:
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


def read_text(value: object, key: str) -> str | None:
    if value is None:
        return None

    # Flask's 'from_prefixed_env' reads an id or a version as a number.
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ConfigurationError(f"{key} must be a string, not {type(value).__name__}.")

    return str(value) or None


def read_timezone(value: object, key: str) -> dt.tzinfo | None:
    if value in (None, ""):
        return None

    # A zone of zoneinfo or of pytz gives its name.
    if (name := str(value)).upper() == "UTC":
        return dt.timezone.utc

    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ConfigurationError(
            f"{key} must name a time zone, such as 'Europe/Rome', not {value!r}."
            " If the system has no time zone database, install 'tzdata'."
        ) from None


def read_url(value: object, key: str) -> str | None:
    if (url := read_text(value, key)) is not None:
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


def read_url_path(value: object, key: str) -> str | None:
    if (path := read_text(value, key)) is None:
        return None

    if not path.startswith("/") or not path.isascii() or set(path) & set("<>?#% "):
        raise ConfigurationError(
            f"{key} must be a plain path such as '/mcp', not {path!r}."
        )

    return "/" + path.strip("/")


def read_origins(value: object, key: str) -> frozenset[str]:
    origins = check_names(value or (), key)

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


def read_audience(value: object, key: str) -> tuple[str, ...]:
    return check_names(
        [value] if value and isinstance(value, str) else value or (), key
    )


def read_scope_descriptions(value: object, key: str) -> dict[str, str]:
    value = value or {}

    if not isinstance(value, Mapping) or not all(
        isinstance(scope, str) and isinstance(text, str)
        for scope, text in value.items()
    ):
        raise ConfigurationError(
            f"{key} must be a dict of each scope to its description."
        )

    return dict(value)


def read_client_documents(value: object, key: str) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)

    if value not in (True, False, None):
        raise ConfigurationError(
            f"{key} must be True, False, or a dict of each URL to its"
            f" document, not {value!r}.{_flag_hint(key, value)}"
        )

    return {} if value is None or value else None
