"""The ``MCP_*`` keys, read and checked once for each app.

Each field of :class:`Settings` is a key, with its default and the function that reads
it. A reader takes the value and its key, which an error names.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from flask import current_app, has_app_context

from .errors import ConfigurationError, suggest
from .release import OPERATIONS, ReleaseConfig, check_names

LOOPBACK_HOSTS = frozenset({"localhost", "127.0.0.1", "::1"})
#: What stands for the tenant in ``MCP_PUBLIC_URL`` and ``MCP_URL_PATH``.
TENANT = "<tenant>"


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

    plain = f"{path}/".replace(f"/{TENANT}/", "/", 1)

    if not path.startswith("/") or not path.isascii() or set(plain) & set("<>?#% "):
        raise ConfigurationError(
            f"{key} must be a plain path such as '/mcp' or '/o/{TENANT}/mcp', not"
            f" {path!r}."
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
        # A lazy translation has '__html__', and is read only when a page shows it.
        isinstance(scope, str)
        and (isinstance(text, str) or hasattr(type(text), "__html__"))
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


#: The key of the ``Endpoint`` in ``app.extensions``.
EXTENSION_KEY = "questpie_mcp"

#: The maximum size of one message, on any transport.
MAX_MESSAGE_BYTES = 2 << 20

LATE_CONFIG_FIX = (
    "Set it before 'QuestpieMCP(app)' or 'mcp.init_app(app)', which reads it."
)


def _key(read: Callable[[Any, str], object], default: object = None) -> Any:
    """Declare a config key. The default also applies if ``read`` returns ``None``."""
    return field(default=default, metadata={"read": read})


def _budget(default: int, ceiling: int, *, adapts: bool = False) -> Any:
    """Declare a limit. One that adapts to the server stays ``None`` unless set."""
    budget = Budget(default, ceiling)
    metadata = {"read": budget.read, "budget": budget}
    return field(default=None if adapts else default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The table of config keys. A field is the key of its name, without ``MCP_``.

    A value exactly at a budget is allowed, except for ``max_catalog_bytes``. A value's
    root is at depth 0. Every value is a node, and keys are not.
    """

    url_path: str = _key(read_url_path, "/mcp")
    http: bool = _key(read_flag, True)
    public_url: str | None = _key(read_url)
    name: str = _key(read_text)
    app_id: str = _key(read_text)
    version: str = _key(read_text, "0")
    instructions: str | None = _key(read_text)
    #: ``None`` unless set. :func:`app_zone` gives the zone that applies.
    timezone: dt.tzinfo | None = _key(read_timezone)
    inline: bool = _key(read_flag)

    allow_anonymous: bool = _key(read_flag)
    allowed_origins: frozenset[str] = _key(read_origins)
    stdio_user: str | None = _key(read_text)
    stdio_trusted_maintenance: bool = _key(read_flag)
    oauth_issuer: str | None = _key(read_url)
    oauth_jwks_url: str | None = _key(read_url)
    oauth_audience: tuple[str, ...] = _key(read_audience)
    sign_in: bool = _key(read_flag)
    login_view: str | None = _key(read_text)
    scope_descriptions: Mapping[str, str] = _key(read_scope_descriptions)
    #: The pinned documents by URL, or ``None`` if documents are off.
    client_documents: Mapping[str, Any] | None = _key(read_client_documents)
    refresh_grace_seconds: int = _key(partial(read_integer, 0, 86_400), 600)

    storage_uri: str | None = _key(read_text)
    rate_limit: str | None = _key(read_text)
    #: Also true under ``audit``, ``batch_writes`` or ``sign_in``.
    tables: bool = _key(read_flag)
    batch_writes: bool = _key(read_flag)
    shared_tools: bool = _key(read_flag)
    audit: bool = _key(read_flag)
    views: bool = _key(read_flag)
    task_tools: bool = _key(read_flag)
    uploads: bool = _key(read_flag)

    max_input_bytes: int = _budget(65_536, 1 << 20)
    max_input_depth: int = _budget(16, 64)
    max_output_depth: int = _budget(64, 64)
    max_value_nodes: int = _budget(10_000, 100_000)
    max_output_bytes: int = _budget(1 << 20, 4 << 20)
    timeout_ms: int = _budget(30_000, 300_000)
    max_concurrency: int | None = _budget(64, 1_024, adapts=True)
    max_concurrency_per_principal: int | None = _budget(8, 1_024, adapts=True)
    max_catalog_bytes: int = _budget(100_000, 100_000)
    max_tools: int = _budget(512, 2_048)
    max_resources: int = _budget(512, 2_048)
    max_page_size: int = _budget(100, 100_000)
    max_write_rows: int = _budget(500, 100_000)
    max_export_rows: int = _budget(1_000_000, 1_000_000_000)
    max_upload_bytes: int = _budget(25 << 20, 1 << 30)
    max_streams: int | None = _budget(100, 100_000, adapts=True)
    max_streams_per_principal: int | None = _budget(4, 100_000, adapts=True)
    audit_days: int = _budget(90, 36_500)
    max_tasks_per_principal: int = _budget(8, 10_000)
    max_task_results_per_principal: int = _budget(100, 100_000)
    max_task_workers: int = _budget(8, 1_024)
    task_lease_ms: int = _budget(30_000, 3_600_000)
    task_wait_ms: int = _budget(3_600_000, 604_800_000)
    task_keep_ms: int = _budget(86_400_000, 2_592_000_000)

    # These are not keys.
    release: ReleaseConfig
    warnings: tuple[str, ...]
    #: ``url_path`` as far as its tenant, if it has one.
    tenant_path: str = ""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], app_name: str) -> Settings:
        values: dict[str, Any] = {}

        for key, each in KEYS.items():
            value = each.metadata["read"](config.get(key, each.default), key)
            values[each.name] = each.default if value is None else value

        release = ReleaseConfig.from_config(config)
        warnings = (*_unknown_keys(config), *release.warnings)
        given = cls(**values, release=release, warnings=warnings)
        _check_tenant(given)
        _check_issuer(given)
        # These defaults depend on other keys.
        name, url = given.name or app_name, given.public_url
        before, in_path, _ = given.url_path.partition(TENANT)
        return replace(
            given,
            name=name,
            tenant_path=in_path and before + TENANT,
            app_id=(given.app_id or url or name).rstrip("/"),
            oauth_audience=given.oauth_audience or ((url,) if url else ()),
            tables=given.tables or given.audit or given.batch_writes or given.sign_in,
        )

    @cached_property
    def has_tenant(self) -> bool:
        """Whether the URLs are templates, which :meth:`at` fills in."""
        return TENANT in (self.public_url or "")

    def at(self, tenant: str | None) -> Settings:
        """Return the settings with one tenant's URLs."""
        if tenant is None or not self.has_tenant:
            return self

        def fill(template: str | None) -> str:
            return str(template).replace(TENANT, quote(tenant, "", errors="replace"))

        return replace(
            self,
            public_url=fill(self.public_url),
            url_path=fill(self.url_path),
            tenant_path=fill(self.tenant_path),
            oauth_audience=tuple(map(fill, self.oauth_audience)),
        )

    def tenant_in_host(self, host: str) -> str | None:
        """Return the label in the place of ``<tenant>``. The port is ignored."""
        found = self._host_pattern.fullmatch(host.lower())
        return found[1] if found and found.lastindex else None

    @cached_property
    def _host_pattern(self) -> re.Pattern[str]:
        host = re.escape(urlsplit(self.public_url or "").hostname or "")
        return re.compile(host.replace(TENANT, "([a-z0-9_-]{1,63})") + r"(?::\d+)?")

    @property
    def moves_files(self) -> bool:
        """Whether uploads are on, or an export is released."""
        entries = self.release.entries["collections"].values()
        return self.uploads or any("export" in each.operations for each in entries)

    @cached_property
    def server_info(self) -> dict[str, str]:
        return {"name": self.name, "version": self.version}

    @cached_property
    def path_prefix(self) -> str:
        """The path that the app is served under, according to ``MCP_PUBLIC_URL``."""
        path = urlsplit(self.public_url or "").path.rstrip("/")
        own = self.url_path.rstrip("/")
        return path.removesuffix(own) if path.endswith(own) else ""

    @cached_property
    def root_url(self) -> str:
        """The app's root as clients see it, according to ``MCP_PUBLIC_URL``."""
        return origin_of(self.public_url or "") + self.path_prefix

    @cached_property
    def issuer(self) -> str | None:
        """The authorization server's URL: the app's own, an external one, or none."""
        if self.sign_in and self.public_url:
            return self.root_url + self.tenant_path

        return self.oauth_issuer

    def late_changes(self, config: Mapping[str, Any], app_name: str) -> list[str]:
        """Return a message for each key that has changed since these were read."""
        try:
            now = Settings.from_config(config, app_name)._by_key()
        except ConfigurationError as error:
            return [f"{error} It is also set too late."]

        return [
            f"{key} is set too late to take effect."
            for key, value in self._by_key().items()
            # Skip a value that is only derived from another key.
            if value != now[key] and key in config
        ]

    def _by_key(self) -> dict[str, object]:
        values = {each.name: getattr(self, each.name) for each in KEYS.values()}
        values |= {**self.release.entries, "resources": self.release.resources}
        return {f"MCP_{name.upper()}": value for name, value in values.items()}


KEYS = {f"MCP_{each.name.upper()}": each for each in fields(Settings) if each.metadata}
BUDGETS: dict[str, Budget] = {
    each.name: each.metadata["budget"]
    for each in KEYS.values()
    if "budget" in each.metadata
}


def app_zone() -> dt.tzinfo:
    """Return the zone of the current app's naive datetimes, and of its days."""
    endpoint = current_app.extensions.get(EXTENSION_KEY) if has_app_context() else None
    return (endpoint and endpoint.settings.timezone) or dt.timezone.utc


def _check_tenant(settings: Settings) -> None:
    url, path = settings.public_url or "", settings.url_path

    if "<" not in url + path:
        return

    parts = urlsplit(url)

    if TENANT in path:
        is_placed = parts.path.rstrip("/").endswith(path)
    else:
        is_placed = TENANT in parts.netloc.split(".")[:-1]

    if not is_placed or url.count("<") != 1:
        raise ConfigurationError(
            f"MCP_PUBLIC_URL may have {TENANT} once: as a label of the host, as in"
            f" 'https://{TENANT}.example.com/mcp', or as a segment of the path, as in"
            f" 'https://example.com/o/{TENANT}/mcp'. It must then end with"
            f" MCP_URL_PATH, which has {TENANT} too."
        )


def is_loopback(hostname: str | None) -> bool:
    return hostname in LOOPBACK_HOSTS or str(hostname).endswith(".localhost")


def _check_issuer(settings: Settings) -> None:
    public_url, path = settings.public_url, settings.url_path

    if settings.oauth_issuer and not public_url:
        raise ConfigurationError(
            "MCP_OAUTH_ISSUER needs MCP_PUBLIC_URL, the endpoint's URL as clients see"
            " it, such as 'https://example.com/mcp'."
        )

    if not settings.sign_in:
        return

    if settings.oauth_issuer:
        raise ConfigurationError(
            "Set MCP_SIGN_IN or MCP_OAUTH_ISSUER, not both. With MCP_SIGN_IN the app is"
            " its own issuer."
        )

    url = urlsplit(public_url or "")

    if url.scheme != "https" and not is_loopback(url.hostname):
        raise ConfigurationError(
            "MCP_SIGN_IN needs MCP_PUBLIC_URL, the endpoint's URL as clients see it,"
            " such as 'https://example.com/mcp'. Only localhost may use 'http://'."
        )

    if (
        url.query
        or "@" in url.netloc
        or not url.path.rstrip("/").endswith(path.rstrip("/"))
    ):
        raise ConfigurationError(
            f"With MCP_SIGN_IN, MCP_PUBLIC_URL must end with MCP_URL_PATH, {path!r},"
            " and have no user or query."
        )


def _unknown_keys(config: Mapping[str, Any]) -> list[str]:
    known = [*KEYS, *(f"MCP_{name.upper()}" for name in (*OPERATIONS, "resources"))]
    return [
        f"The config key {key} is unknown to this extension.{suggest(key, known)}"
        for key in config
        if isinstance(key, str) and key.startswith("MCP_") and key not in known
    ]
