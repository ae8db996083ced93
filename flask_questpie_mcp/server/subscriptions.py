"""What a client wants to hear of, and whether it may."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import inf
from typing import Any

from mcp_types import INVALID_PARAMS

from ..catalog import Catalog
from ..features.operation import Result
from ..features.tool_flags import TOOLS
from ..protocol.messages import RequestId, RPCError, notification
from ..settings import Settings
from .listing import open_operation
from .pipeline import Pipeline
from .refusals import unknown_resource
from .replies import Reply
from .resource_methods import ResourceMethods
from .sessions import Session, Sessions
from .turn import Turn

#: Topics. A message on the second is the URI of the resource that changed.
PROMPTS = "prompts"
RESOURCES = "resources"

_ID_KEY = "io.modelcontextprotocol/subscriptionId"
_FILTERS = {TOOLS: "toolsListChanged", PROMPTS: "promptsListChanged"}
_LONGEST_URI = 2048


@dataclass(frozen=True)
class Subscription:
    """Asks the transport for a stream of changes, in place of a reply."""

    #: The request that opened it; ``None`` for a legacy session's stream.
    id: RequestId | None
    lists: Collection[str]
    uris: Collection[str]
    session: Session | None
    #: When the caller's token expires, in seconds since the epoch.
    expires: float

    def acknowledgment(self) -> bytes:
        agreed: dict[str, Any] = {_FILTERS[topic]: True for topic in self.lists}

        if self.uris:
            agreed["resourceSubscriptions"] = list(self.uris)

        return self._tell("subscriptions/acknowledged", {"notifications": agreed})

    def list_changed(self, topic: str) -> bytes:
        return self._tell(f"{topic}/list_changed", {})

    def updated(self, uri: str) -> bytes:
        return self._tell("resources/updated", {"uri": uri})

    @property
    def tag(self) -> Result:
        return {} if self.id is None else {"_meta": {_ID_KEY: self.id}}

    def _tell(self, what: str, params: dict[str, Any]) -> bytes:
        return notification(f"notifications/{what}", params | self.tag)


class SubscriptionMethods:
    def __init__(
        self,
        catalog: Catalog,
        pipeline: Pipeline,
        resources: ResourceMethods,
        sessions: Sessions,
        settings: Settings,
    ) -> None:
        offered = {TOOLS: catalog.tools, PROMPTS: catalog.prompts or catalog.providers}
        self._lists = [topic for topic, things in offered.items() if things]
        self._pipeline = pipeline
        self._resources = resources
        self._sessions = sessions
        self._most_uris = settings.max_resources

    def listen(self, turn: Turn) -> Subscription:
        wanted = turn.message.params.get("notifications")
        uris = isinstance(wanted, dict) and (wanted.get("resourceSubscriptions") or [])

        if not (isinstance(uris, list) and all(isinstance(uri, str) for uri in uris)):
            raise RPCError(
                INVALID_PARAMS,
                "'notifications' must be an object, and its 'resourceSubscriptions' a"
                " list of URIs.",
            )

        assert isinstance(wanted, dict)
        self._check_count(len(uris))
        return Subscription(
            turn.request_id,
            [topic for topic in self._lists if wanted.get(_FILTERS[topic]) is True],
            self._admit(uris, turn),
            None,
            _expiry(turn),
        )

    def listen_to_session(self, turn: Turn) -> Subscription:
        """The stream that a legacy client opens with GET.

        It isn't counted as a call: clients open it by themselves, beside their first.
        """
        return Subscription(None, self._lists, (), turn.client.session, _expiry(turn))

    def subscribe(self, turn: Turn) -> Reply:
        uri, session = turn.message.text("uri"), turn.client.session
        assert session is not None

        if not self._admit([uri], turn):
            raise unknown_resource(uri, turn)

        self._check_count(len(self._sessions.subscriptions(session) | {uri}))
        self._sessions.set_subscribed(session, uri, True)
        return turn.reply({})

    def unsubscribe(self, turn: Turn) -> Reply:
        uri, session = turn.message.text("uri"), turn.client.session
        assert session is not None

        if uri in self._sessions.subscriptions(session):
            self._sessions.set_subscribed(session, uri, False)

        return turn.reply({})

    def readable(self, uris: Iterable[str], turn: Turn) -> list[str]:
        return [
            uri
            for uri in dict.fromkeys(uris)
            if len(uri) <= _LONGEST_URI and self._resources.may_read(uri, turn.context)
        ]

    def _admit(self, uris: list[str], turn: Turn) -> list[str]:
        """The URIs that the caller may read, found under the usual limits."""
        admitted: list[str] = []

        def check(arguments: object, ctx: object) -> Result:
            admitted.extend(self.readable(uris, turn))
            return {}

        self._pipeline.run(open_operation(turn.operation, check), {"uris": uris}, turn)
        return admitted

    def _check_count(self, count: int) -> None:
        if count > self._most_uris:
            raise RPCError(
                INVALID_PARAMS,
                f"Subscribe to at most {self._most_uris} URIs (MCP_MAX_RESOURCES).",
                "input_too_large",
            )


def _expiry(turn: Turn) -> float:
    principal = turn.context.principal
    expires = principal.claims.get("exp") if principal else None
    return float(expires) if isinstance(expires, int | float) else inf
