"""Subscribe to lists and resources, and publish their changes.

The app publishes a change to the store, so that every worker sees it. Inside a call,
:func:`notify_subscribers` waits for the commit. ``streams`` sends it on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from types import EllipsisType
from typing import TYPE_CHECKING

from ..auth.callers import current_context
from ..auth.tenants import url_tenant
from ..errors import ConfigurationError, ToolError, logger, suggest
from ..operation import flag_fields
from ..protocol.errors import INVALID_PARAMS, RPCError
from ..protocol.messages import LIST_FILTERS, Reply, Subscription
from ..release import SHARED_TOOLS, possible_tools
from .call import MAX_URI_LENGTH, Call, unknown_resource
from .endpoint import Endpoint
from .listings import matching_resources
from .pipeline import run_function
from .streams import topic_of

if TYPE_CHECKING:
    from ..extension import Declarations


def listen(call: Call) -> Subscription:
    wanted = call.message.params.get("notifications")
    uris = isinstance(wanted, dict) and (wanted.get("resourceSubscriptions") or [])

    if not (isinstance(uris, list) and all(isinstance(uri, str) for uri in uris)):
        raise RPCError(
            INVALID_PARAMS,
            "'notifications' must be an object, and its 'resourceSubscriptions' a"
            " list of URIs.",
        )

    assert isinstance(wanted, dict)
    _check_count(call, len(uris))
    lists = [name for name in _lists(call) if wanted.get(LIST_FILTERS[name]) is True]
    call.outlast_request()
    return Subscription(call.request_id, lists, _check_uris(call, uris), _expiry(call))


def session_subscription(call: Call) -> Subscription:
    """Return the subscription of a legacy session's stream.

    It is not counted as a call, because clients open it beside their first one.
    """
    call.outlast_request()
    return Subscription(None, _lists(call), (), _expiry(call))


def subscribe(call: Call) -> Reply:
    uri, session = call.message.text("uri"), call.client.session
    assert session is not None

    if not _check_uris(call, [uri]):
        raise unknown_resource(uri, call.message)

    _check_count(call, len(call.endpoint.sessions.subscriptions(session) | {uri}))
    call.endpoint.sessions.set_subscribed(session, uri, True, call.bucket)
    return call.reply({})


def unsubscribe(call: Call) -> Reply:
    uri, session = call.message.text("uri"), call.client.session
    assert session is not None

    if uri in call.endpoint.sessions.subscriptions(session):
        call.endpoint.sessions.set_subscribed(session, uri, False, call.bucket)

    return call.reply({})


def keep_readable(subscription: Subscription, call: Call) -> Subscription:
    """Drop the URIs that the caller may no longer read."""
    return replace(subscription, uris=_readable(call, subscription.uris))


def _check_uris(call: Call, uris: list[str]) -> list[str]:
    """Return the URIs that the caller may read, found under a call's usual limits."""
    return run_function(call, lambda ctx: _readable(call, uris), {"uris": uris})


def _readable(call: Call, uris: Iterable[str]) -> list[str]:
    return [
        uri
        for uri in dict.fromkeys(uris)
        if len(uri) <= MAX_URI_LENGTH
        and any(
            resource.operation.access.allows(call.context)
            for resource in matching_resources(call, uri)
        )
    ]


def _lists(call: Call) -> list[str]:
    return [name for name in LIST_FILTERS if name in call.endpoint.features]


def _check_count(call: Call, count: int) -> None:
    if count > (limit := call.endpoint.settings.max_resources):
        raise RPCError(
            INVALID_PARAMS,
            f"Subscribe to at most {limit} URIs (MCP_MAX_RESOURCES).",
            "input_too_large",
        )


def _expiry(call: Call) -> float:
    principal = call.context.principal
    expires = principal.claims.get("exp") if principal else None
    return float(expires) if isinstance(expires, int | float) else inf


class ToolHandle:
    """Changes one tool for every worker. It can't release one, or change a rule.

    A change before ``init_app`` is the default that each process starts from. A later
    one is stored at ``MCP_STORAGE_URI`` and overrides that, so in start-up code each
    new worker stores it again. On stdio, or before the app's first use, no store is
    needed.

    In Redis, the changes are fields of the hash ``questpie-mcp:v1:*:record:tools``,
    named ``<tool>:disabled``, ``:removed``, ``:title`` and ``:description``. Delete one
    with ``HDEL`` to undo it, even a removal.
    """

    def __init__(
        self,
        name: str,
        declared: Declarations,
        endpoints: Callable[[], Sequence[Endpoint]],
    ) -> None:
        self.name = name
        self._declared = declared
        self._endpoints = endpoints
        known = _tool_names(declared, endpoints())

        # Route names are unknown until there is an app.
        if name not in known and (endpoints() or not declared.routes):
            raise ConfigurationError(
                f"There is no tool {name!r}.{suggest(name, known)}"
            )

    def enable(self) -> None:
        """Offer the tool again, unless it was removed."""
        self._change(flag_fields(self.name, disabled=""))

    def disable(self) -> None:
        """Hide the tool, and refuse calls to it."""
        self._change(flag_fields(self.name, disabled="1"))

    def remove(self) -> None:
        """Like :meth:`disable`, but it can't be undone while the store lasts."""
        self._change(flag_fields(self.name, removed="1"))

    def update(
        self, *, title: str | None = None, description: str | None = None
    ) -> None:
        """Change the text that clients see. ``None`` leaves a value unchanged.

        :param title: The name that people see.
        :param description: The text that the agent reads.
        """
        given = {"title": title, "description": description}
        texts = {key: text for key, text in given.items() if text is not None}

        if not all(isinstance(text, str) for text in texts.values()):
            raise ConfigurationError("A tool's title and description must be strings.")

        if texts:
            self._change(flag_fields(self.name, **texts))

    def _change(self, fields: Mapping[str, str]) -> None:
        endpoints = self._endpoints()

        for endpoint in endpoints:
            if endpoint.is_resolved and not (
                endpoint.settings.storage_uri or endpoint.serves_stdio
            ):
                raise ConfigurationError(
                    "Other workers would not see this change. Set MCP_STORAGE_URI to"
                    " Redis, or to 'memory://' if there is only one process."
                )

        for endpoint in endpoints:
            endpoint.flags.change(fields)

        if not endpoints:
            self._declared.initial_flags.update(fields)


def _tool_names(
    declared: Declarations, endpoints: Sequence[Endpoint]
) -> Collection[str]:
    if endpoints and all(endpoint.is_resolved for endpoint in endpoints):
        catalogs = [endpoint.catalog for endpoint in endpoints]
        return {name for each in catalogs for name in (*each.tools, *each.replaced)}

    # Resolving a catalog here would block later declarations.
    routes = [
        n for endpoint in endpoints for n in endpoint.settings.release.entries["routes"]
    ]
    entities = {"collections": declared.collections, "globals": declared.globals}
    names = {*declared.tools, *possible_tools({**entities, "routes": routes})}
    return names | set(SHARED_TOOLS) if declared.collections else names


def notify_subscribers(
    endpoint: Endpoint, name: str, message: bytes, tenant: str | EllipsisType | None
) -> None:
    """Publish a change. Inside a call, wait until its work is committed."""
    ctx = current_context()

    if tenant is ...:
        tenant = (ctx and ctx.tenant) or url_tenant(endpoint.settings)

    topic = topic_of(name, tenant)

    if call := ctx and ctx._call:
        call.cleanups.append(
            partial(_publish_if_committed, call, endpoint, topic, message)
        )
    else:
        _publish(endpoint, topic, message)


def _publish_if_committed(
    call: Call, endpoint: Endpoint, topic: str, message: bytes
) -> None:
    if call.succeeded or call.signal.may_have_committed:
        _publish(endpoint, topic, message)


def _publish(endpoint: Endpoint, topic: str, message: bytes) -> None:
    try:
        endpoint.store.publish(topic, message)
    except ToolError:
        logger.warning("A change was not announced, since the store is down.")
