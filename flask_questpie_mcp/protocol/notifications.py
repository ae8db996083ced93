"""The notifications that a server sends: progress, logs and changes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from math import isfinite
from typing import Any

from .messages import RequestId, notification
from .rpc_errors import INVALID_PARAMS, RPCError

LOG_LEVELS = (
    "debug",
    "info",
    "notice",
    "warning",
    "error",
    "critical",
    "alert",
    "emergency",
)

#: The key in ``subscriptions/listen`` that asks for changes to each list.
LIST_FILTERS = {"tools": "toolsListChanged", "prompts": "promptsListChanged"}

_SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"


def check_log_level(level: object) -> str:
    if level not in LOG_LEVELS:
        raise RPCError(
            INVALID_PARAMS, f"The log level must be one of: {', '.join(LOG_LEVELS)}."
        )

    return str(level)


def progress_notification(
    token: RequestId, done: float, total: float | None, message: str | None
) -> bytes:
    params = {"progressToken": token, "progress": _number(done)}

    if total is not None and isfinite(total):
        params["total"] = _number(total)

    if message is not None:
        params["message"] = message

    return notification("notifications/progress", params)


def _number(value: float) -> float:
    """Convert a Decimal or a NumPy number to a JSON one."""
    return value if type(value) is int else float(value)


@dataclass(frozen=True)
class Subscription:
    """The changes that a client gets on a stream, in place of a reply."""

    #: The request that opened it, or ``None`` for a legacy session's stream.
    id: RequestId | None
    lists: Collection[str]
    uris: Collection[str]
    #: When the caller's token expires, in seconds since the epoch.
    expires: float

    @property
    def meta(self) -> dict[str, Any]:
        """Return the ``_meta`` that marks a message as part of this subscription."""
        return {} if self.id is None else {"_meta": {_SUBSCRIPTION_KEY: self.id}}

    def acknowledgment(self) -> bytes:
        agreed: dict[str, Any] = {LIST_FILTERS[name]: True for name in self.lists}

        if self.uris:
            agreed["resourceSubscriptions"] = list(self.uris)

        return self._encode("subscriptions/acknowledged", {"notifications": agreed})

    def list_changed(self, name: str) -> bytes:
        return self._encode(f"{name}/list_changed", {})

    def updated(self, uri: str) -> bytes:
        return self._encode("resources/updated", {"uri": uri})

    def _encode(self, method: str, params: dict[str, Any]) -> bytes:
        return notification(f"notifications/{method}", params | self.meta)
