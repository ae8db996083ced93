"""``subscriptions/listen``, ``resources/subscribe`` and ``resources/unsubscribe``."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from math import inf

from ..protocol.notifications import LIST_FILTERS, Subscription
from ..protocol.replies import Reply
from ..protocol.rpc_errors import INVALID_PARAMS, RPCError
from .call import Call
from .failures import MAX_URI_LENGTH, unknown_resource
from .pipeline import run_function
from .resource_methods import matching_resources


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
    return Subscription(call.request_id, lists, _check_uris(call, uris), _expiry(call))


def session_subscription(call: Call) -> Subscription:
    """Return the subscription of a legacy session's stream.

    It is not counted as a call, because clients open it beside their first one.
    """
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
