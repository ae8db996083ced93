"""Permits, counters, records and messages that calls share.

- ``memory``: the ``Store`` interface, and the store for a single process.
- ``redis``: the store for several, under ``MCP_STORAGE_URI``.
"""

from __future__ import annotations

from ..config import Settings
from ..errors import ConfigurationError
from .memory import MemoryStore, Store


def open_store(settings: Settings) -> Store:
    """Return the configured store. It doesn't connect until it is used."""
    uri = (settings.storage_uri or "memory://").strip()

    if uri == "memory://":
        return MemoryStore()

    # The URI may hold a password, so no message quotes it.
    if not uri.startswith(("redis://", "rediss://", "unix://")):
        raise ConfigurationError(
            "MCP_STORAGE_URI must be 'memory://', or start with 'redis://', 'rediss://'"
            " or 'unix://', such as 'redis://localhost:6379/0'."
        )

    try:
        from .redis import RedisStore
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            "MCP_STORAGE_URI names Redis, which needs redis-py 5.0.1 or later. Run:"
            " pip install 'flask-questpie-mcp[redis]'"
        ) from error

    return RedisStore(uri, settings)
