"""``initialize``, ``server/discover`` and the methods of a legacy session."""

from __future__ import annotations

from functools import partial

from ..features.budgets import check_input
from ..features.operation import Result
from ..features.ui_resources import APPS_EXTENSION_ID
from ..protocol.messages import encode, is_id
from ..protocol.notifications import Subscription, check_log_level
from ..protocol.replies import Reply
from ..protocol.revisions import (
    HANDLER_METHODS,
    SESSION_HEADER,
    TASKS_EXTENSION_ID,
    negotiate,
)
from ..protocol.rpc_errors import INVALID_REQUEST, RPCError
from .call import Call
from .legacy_sessions import Session
from .pipeline import check_rate_limit
from .subscription_methods import session_subscription

#: Each capability, in the order that it is listed, with its flag for notifications.
_CAPABILITIES = {
    "tools": "listChanged",
    "prompts": "listChanged",
    "resources": "subscribe",
    "completions": None,
}


def discover(call: Call) -> Reply:
    versions = {"supportedVersions": call.client.versions[::-1]}
    return call.reply(versions | _describe_server(call, can_notify=True))


def initialize(call: Call) -> Reply:
    client, params, settings = call.client, call.message.params, call.endpoint.settings
    version = negotiate(params.get("protocolVersion"), client.versions)
    check_input(params.get("capabilities"), settings)
    session = Session.start(version, params.get("capabilities"))
    headers = []

    if client.header is None:  # The connection is the session, so it needs no id.
        client.session = session
    elif client.shares_store and client.signer.ready:
        client.session = session
        token = call.endpoint.sessions.token(session, client.owner(call.context))
        headers = [(SESSION_HEADER, token)]

    reply = call.reply(
        {"protocolVersion": version, "serverInfo": settings.server_info}
        | _describe_server(call, can_notify=client.session is not None)
    )
    reply.headers = headers
    return reply


def _describe_server(call: Call, *, can_notify: bool) -> Result:
    features = call.endpoint.features & call.client.features
    notifies = can_notify and "subscriptions" in features
    capabilities: dict[str, Result] = {
        name: {flag: True} if flag and notifies else {}
        for name, flag in _CAPABILITIES.items()
        if name in features
    }

    if capabilities:
        capabilities["logging"] = {}

    extensions: list[str] = []

    if call.message.modern and "extensions" in features:
        extensions.append(TASKS_EXTENSION_ID)

    # Unlike the others, this one is for every revision.
    if call.endpoint.catalog.has_views and "resources" in features:
        extensions.append(APPS_EXTENSION_ID)

    if extensions:
        capabilities["extensions"] = {id: {} for id in extensions}

    result: Result = {"capabilities": capabilities}

    if instructions := call.endpoint.settings.instructions:
        result["instructions"] = instructions

    return result


def ping(call: Call) -> Reply:
    return call.reply({})


def set_log_level(call: Call) -> Reply:
    level = check_log_level(call.message.params.get("level"))

    if call.client.session is not None:
        call.endpoint.sessions.set_log_level(call.client.session, level, call.bucket)

    return call.reply({})


def resume_session(call: Call) -> str:
    """Apply the client's session, if any, to a legacy message. Return its log level."""
    client, message, sessions = call.client, call.message, call.endpoint.sessions

    if token := client.header and client.shares_store and client.header(SESSION_HEADER):
        client.session = sessions.from_token(token, client.owner(call.context))

    if client.session is None:
        return "info"

    message.version = client.session.version

    if message.id is not None and message.method in HANDLER_METHODS:
        topic = client.session.topic("cancel", message.id)
        call.cleanups.append(
            call.endpoint.store.subscribe(topic, partial(_cancel, call))
        )

    return sessions.log_level(client.session) or "info"


def _cancel(call: Call, published: bytes | None) -> None:
    if published is not None:
        call.cancel()


def forward(call: Call) -> Reply:
    """Pass an answer or a cancellation to whichever worker has the call.

    Their topics belong to the session, and the session to its caller alone.
    """
    message, session = call.message, call.client.session
    cancelled = message.params.get("requestId")

    if session is None:
        pass
    elif message.method is None and message.id is not None:
        answer = message.params.get("result")
        check_input(answer, call.endpoint.settings)
        call.endpoint.sessions.answer(session, message.id, encode(answer))
    elif message.method == "notifications/cancelled" and is_id(cancelled):
        call.endpoint.store.publish(session.topic("cancel", cancelled), b"")

    return Reply(status=202)


def open_session_stream(call: Call) -> Subscription:
    """Handle ``GET``, with which a legacy client listens for changes."""
    _require_session(call)

    if not (call.client.can_stream and call.client.can_wait):
        raise _only_post()

    return session_subscription(call)


def end_session(call: Call) -> Reply:
    """Handle ``DELETE``."""
    session = _require_session(call)
    check_rate_limit(call)

    # 405 is how the specification lets a server decline to end a session.
    if not call.endpoint.sessions.end(session, call.bucket):
        raise RPCError(
            INVALID_REQUEST,
            "You have ended too many sessions this week. This one's data is deleted,"
            " and its id will expire by itself.",
            "busy",
            status=405,
            headers=[("Allow", "GET, POST")],
        )

    return Reply(status=204)


def _require_session(call: Call) -> Session:
    if call.client.shares_store:
        resume_session(call)

    if call.client.session is None:
        raise _only_post()

    return call.client.session


def _only_post() -> RPCError:
    # 405 is what tells a client that the server has no stream or session for it.
    return RPCError(
        INVALID_REQUEST,
        "Send MCP messages with POST.",
        status=405,
        headers=[("Allow", "POST")],
    )
