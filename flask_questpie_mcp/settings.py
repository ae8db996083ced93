"""The ``MCP_*`` config keys, read and checked once."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from flask import current_app, has_app_context

from .config_readers import (
    LOOPBACK_HOSTS,
    origin_of,
    read_audience,
    read_client_documents,
    read_flag,
    read_origins,
    read_refresh_grace_seconds,
    read_scope_descriptions,
    read_text,
    read_timezone,
    read_url,
    read_url_path,
)
from .errors import ConfigurationError, suggest
from .release import ReleaseConfig
from .release_operations import OPERATIONS

#: The key of the ``Endpoint`` in ``app.extensions``.
EXTENSION_KEY = "questpie_mcp"

#: The default and the ceiling of each budget, by its key without the prefix.
BUDGETS = {
    "max_input_bytes": (65_536, 1 << 20),
    "max_input_depth": (16, 64),
    "max_output_depth": (64, 64),
    "max_value_nodes": (10_000, 100_000),
    "max_output_bytes": (1 << 20, 4 << 20),
    "timeout_ms": (30_000, 300_000),
    "max_concurrency": (64, 1_024),
    "max_concurrency_per_principal": (8, 1_024),
    "max_catalog_bytes": (100_000, 100_000),
    "max_tools": (512, 2_048),
    "max_resources": (512, 2_048),
    "max_page_size": (100, 100_000),
    "max_write_rows": (500, 100_000),
    "max_streams": (100, 100_000),
    "max_streams_per_principal": (4, 100_000),
    "audit_days": (90, 36_500),
    "max_tasks_per_principal": (8, 10_000),
    "max_task_results_per_principal": (100, 100_000),
    "max_task_workers": (8, 1_024),
    "task_lease_ms": (30_000, 3_600_000),
    "task_wait_ms": (3_600_000, 604_800_000),
    "task_keep_ms": (86_400_000, 2_592_000_000),
}

#: The maximum size of one message, on any transport.
MAX_MESSAGE_BYTES = 2 << 20

LATE_CONFIG_FIX = (
    "Set it before 'QuestpieMCP(app)' or 'mcp.init_app(app)', which reads it."
)

_TABLE_FEATURES = ("MCP_TABLES", "MCP_AUDIT", "MCP_BATCH_WRITES", "MCP_SIGN_IN")


@dataclass(frozen=True)
class Settings:
    """Each field is the config key of the same name, without ``MCP_``."""

    url_path: str
    http: bool
    public_url: str | None
    name: str
    app_id: str
    version: str
    instructions: str | None
    #: ``None`` unless set. :func:`app_zone` gives the zone that applies.
    timezone: dt.tzinfo | None
    allow_anonymous: bool
    allowed_origins: frozenset[str]
    inline: bool
    stdio_user: str | None
    stdio_trusted_maintenance: bool
    oauth_issuer: str | None
    oauth_jwks_url: str | None
    oauth_audience: tuple[str, ...]
    sign_in: bool
    login_view: str | None
    scope_descriptions: Mapping[str, str]
    #: The pinned documents by URL, or ``None`` if documents are off.
    client_documents: Mapping[str, Any] | None
    refresh_grace_seconds: int
    storage_uri: str | None
    rate_limit: str | None
    #: Whether MCP_TABLES is set, or any feature that needs the tables is on.
    tables: bool
    batch_writes: bool
    shared_tools: bool
    audit: bool
    audit_days: int
    views: bool
    task_tools: bool
    max_tasks_per_principal: int
    max_task_results_per_principal: int
    max_task_workers: int
    task_lease_ms: int
    task_wait_ms: int
    task_keep_ms: int
    max_input_bytes: int
    max_input_depth: int
    max_output_depth: int
    max_value_nodes: int
    max_output_bytes: int
    timeout_ms: int
    #: ``None`` unless set, since the default depends on the database pool.
    max_concurrency: int | None
    #: ``None`` unless set, since the default depends on the process limit.
    max_concurrency_per_principal: int | None
    max_catalog_bytes: int
    max_tools: int
    max_resources: int
    max_page_size: int
    max_write_rows: int
    #: ``None`` unless set, because the defaults depend on the server's threads.
    max_streams: int | None
    max_streams_per_principal: int | None
    release: ReleaseConfig
    warnings: tuple[str, ...]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], app_name: str) -> Settings:
        public_url = read_url(config, "MCP_PUBLIC_URL")
        issuer = read_url(config, "MCP_OAUTH_ISSUER")
        name = read_text(config, "MCP_NAME") or app_name
        release = ReleaseConfig.from_config(config)

        if issuer and not public_url:
            raise ConfigurationError(
                "MCP_OAUTH_ISSUER needs MCP_PUBLIC_URL, the endpoint's URL as clients"
                " see it, such as 'https://example.com/mcp'."
            )

        if sign_in := read_flag(config, "MCP_SIGN_IN"):
            _check_sign_in(public_url, issuer, read_url_path(config))

        return cls(
            url_path=read_url_path(config),
            http=read_flag(config, "MCP_HTTP", True),
            public_url=public_url,
            name=name,
            app_id=(read_text(config, "MCP_APP_ID") or public_url or name).rstrip("/"),
            version=read_text(config, "MCP_VERSION") or "0",
            instructions=read_text(config, "MCP_INSTRUCTIONS"),
            timezone=read_timezone(config),
            allow_anonymous=read_flag(config, "MCP_ALLOW_ANONYMOUS"),
            allowed_origins=read_origins(config),
            inline=read_flag(config, "MCP_INLINE"),
            stdio_user=read_text(config, "MCP_STDIO_USER"),
            stdio_trusted_maintenance=read_flag(
                config, "MCP_STDIO_TRUSTED_MAINTENANCE"
            ),
            oauth_issuer=issuer,
            oauth_jwks_url=read_url(config, "MCP_OAUTH_JWKS_URL"),
            oauth_audience=read_audience(
                config.get("MCP_OAUTH_AUDIENCE") or public_url
            ),
            sign_in=sign_in,
            login_view=read_text(config, "MCP_LOGIN_VIEW"),
            scope_descriptions=read_scope_descriptions(config),
            client_documents=read_client_documents(config),
            refresh_grace_seconds=read_refresh_grace_seconds(config),
            storage_uri=read_text(config, "MCP_STORAGE_URI"),
            rate_limit=read_text(config, "MCP_RATE_LIMIT"),
            tables=any(read_flag(config, key) for key in _TABLE_FEATURES),
            batch_writes=read_flag(config, "MCP_BATCH_WRITES"),
            shared_tools=read_flag(config, "MCP_SHARED_TOOLS"),
            audit=read_flag(config, "MCP_AUDIT"),
            views=read_flag(config, "MCP_VIEWS"),
            task_tools=read_flag(config, "MCP_TASK_TOOLS"),
            release=release,
            warnings=(*_unknown_keys(config), *release.warnings),
            **_budgets(config),
        )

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
    def issuer(self) -> str | None:
        """The authorization server's URL: the app's own, an external one, or none."""
        if self.sign_in and self.public_url:
            return origin_of(self.public_url) + self.path_prefix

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
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {**self.release.entries, "resources": self.release.resources}
        return {f"MCP_{name.upper()}": value for name, value in values.items()}


def app_zone() -> dt.tzinfo:
    """Return the zone of the current app's naive datetimes, and of its days."""
    endpoint = current_app.extensions.get(EXTENSION_KEY) if has_app_context() else None
    return (endpoint and endpoint.settings.timezone) or dt.timezone.utc


def check_budget(value: object, name: str, where: str) -> int:
    ceiling = BUDGETS[name][1]

    if type(value) is not int or not 1 <= value <= ceiling:
        raise ConfigurationError(
            f"{where} must be an integer from 1 to {ceiling:,}, not {value!r}."
        )

    return value


def _budgets(config: Mapping[str, Any]) -> dict[str, Any]:
    budgets: dict[str, Any] = {}

    for name, (default, _) in BUDGETS.items():
        key = f"MCP_{name.upper()}"

        if config.get(key) is not None:
            budgets[name] = check_budget(config[key], name, key)
        else:
            derived = name.startswith(("max_concurrency", "max_streams"))
            budgets[name] = None if derived else default

    return budgets


def _check_sign_in(public_url: str | None, issuer: str | None, path: str) -> None:
    if issuer:
        raise ConfigurationError(
            "Set MCP_SIGN_IN or MCP_OAUTH_ISSUER, not both. With MCP_SIGN_IN the app is"
            " its own issuer."
        )

    url = urlsplit(public_url or "")

    if url.scheme != "https" and url.hostname not in LOOPBACK_HOSTS:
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
    names = {field.name for field in fields(Settings)} - {"release", "warnings"}
    known = [f"MCP_{name.upper()}" for name in (*names, *OPERATIONS, "resources")]
    return [
        f"The config key {key} is unknown to this extension.{suggest(key, known)}"
        for key in config
        if isinstance(key, str) and key.startswith("MCP_") and key not in known
    ]
