"""Find the MCP method that a message asks for, and run it.

Start at :func:`dispatch`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ..context import Context
from ..errors import ToolError
from ..handlers.apps import APPS_EXTENSION_ID
from ..operation import MemberDenied, Operation, Result, check_input, check_output_bytes
from ..protocol.errors import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    RPCError,
)
from ..protocol.messages import (
    InputRequired,
    Reply,
    Subscription,
    check_log_level,
    encode,
    is_id,
)
from ..protocol.revisions import (
    HANDLER_METHODS,
    LOG_LEVEL_KEY,
    SESSION_HEADER,
    TASKS_EXTENSION_ID,
    negotiate,
)
from . import subscriptions
from .call import (
    Call,
    Denied,
    Handler,
    Outcome,
    error_code,
    scope_challenge,
    unknown,
    unknown_resource,
)
from .listings import matching_resources, provided_prompts, summarize_tools
from .pipeline import (
    check_rate_limit,
    claim_share,
    input_required_reply,
    run_function,
    run_operation,
)
from .sessions import Session
from .subscriptions import session_subscription

if TYPE_CHECKING:
    from ..catalog import Catalog


def read_resource(call: Call) -> Reply:
    uri, settings = call.message.text("uri"), call.endpoint.settings
    challenge = None

    # A hidden resource is skipped, as if it were not there.
    for resource in matching_resources(call, uri):
        try:
            return call.reply(run_operation(call, resource.operation, {"uri": uri}))
        except Denied as denied:
            challenge = challenge or scope_challenge(denied, call.context, settings)
        except Exception as error:
            if error_code(error) != "not_found":
                raise

            break

    raise challenge or unknown_resource(uri, call.message)


def get_prompt(call: Call) -> Reply:
    name, arguments = call.message.text("name"), call.message.params.get("arguments")
    declared = call.endpoint.catalog.prompts.get(name)
    challenge = None

    for operation in _candidates(call.endpoint.catalog, name):
        try:
            return call.reply(run_operation(call, operation, arguments))
        except Denied as denied:
            # A provider that wasn't called may not have the name at all.
            if declared and operation is declared.operation:
                challenge = scope_challenge(
                    denied, call.context, call.endpoint.settings
                )
        except Exception as error:
            if error_code(error) != "not_found":
                raise

    raise challenge or unknown("prompt")


def _candidates(catalog: Catalog, name: str) -> Iterator[Operation]:
    if name in catalog.prompts:
        yield catalog.prompts[name].operation

    if "\0" not in name:
        yield from (provider.operation(name) for provider in catalog.providers)


def complete(call: Call) -> Reply:
    match call.message.params:
        case {
            "ref": {"type": "ref/prompt" as kind, "name": str(target)}
            | {"type": "ref/resource" as kind, "uri": str(target)},
            "argument": {"name": str(name), "value": str(value)},
        }:
            argument = {"name": name, "value": value, "arguments": _filled_in(call)}
        case _:
            raise RPCError(
                INVALID_PARAMS,
                "'ref' must name a prompt or a resource, and 'argument' must have"
                " a 'name' and a 'value'.",
            )

    catalog, is_prompt = call.endpoint.catalog, kind == "ref/prompt"
    owners = catalog.prompts if is_prompt else {r.uri: r for r in catalog.resources}

    try:
        if (owner := owners.get(target)) is not None:
            return call.reply(run_operation(call, owner.completion, argument))
    except Denied:
        pass

    def is_provided(ctx: Context) -> bool:
        return any(each["name"] == target for each in provided_prompts(catalog, ctx))

    if not (is_prompt and run_function(call, is_provided, {"name": target})):
        raise unknown("prompt" if is_prompt else "resource")

    # A provider's prompts exist, but have no completions.
    return call.reply({"completion": {"values": [], "total": 0, "hasMore": False}})


def _filled_in(call: Call) -> dict[str, str]:
    """Return the arguments that the user has already given."""
    context = call.message.params.get("context") or {}
    given = context.get("arguments") or {} if isinstance(context, dict) else None

    if not (isinstance(given, dict) and all(type(v) is str for v in given.values())):
        raise RPCError(INVALID_PARAMS, "'context.arguments' must map names to strings.")

    return given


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

    if instructions := call.endpoint.settings.instructions or _summarize(call):
        result["instructions"] = instructions

    return result


def _summarize(call: Call) -> str | None:
    """Return the default instructions, if the limits let the app's rules run now.

    A caller who is over a limit can still connect. These requests are counted apart,
    because some hosts connect again for every call.
    """
    if call.client.transport == "workload":  # It is authorized for each list and call.
        return None

    endpoint, bucket = call.endpoint, f"instructions:{call.bucket}"
    summarize = partial(summarize_tools, endpoint.catalog, endpoint.settings.name)

    with suppress(ToolError):
        if (
            not endpoint.rates
            or endpoint.store.throttle(bucket, endpoint.rates) is None
        ):
            claim_share(call)
            return run_function(call, summarize)

    return None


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


def dispatch(call: Call) -> Outcome:
    """Answer a message whose caller is known."""
    message = call.message

    # Reported only now, so that an unauthenticated client gets only the 401.
    if message.error is not None:
        return call.fail(message.error)

    if not message.modern:
        if message.method != "initialize":
            call.log_level = resume_session(call)
    elif (level := message.meta.get(LOG_LEVEL_KEY)) is not None:
        call.log_level = check_log_level(level)

    if not message.is_request:
        return forward(call)

    method = _find_method(call)

    if method.limited:
        check_rate_limit(call)
        claim_share(call)

    try:
        return method.handler(call)
    except InputRequired as needed:
        call.signal.check()
        check_output_bytes(encode(needed.requests), call.endpoint.settings)
        return input_required_reply(call, needed) if message.modern else needed


def _find_method(call: Call) -> _Method:
    client, modern, tasks = call.client, call.message.modern, call.endpoint.tasks
    method = (_MODERN_METHODS if modern else _LEGACY_METHODS).get(call.method)

    if modern and tasks and call.method in tasks.methods:
        method = _Method(tasks.methods[call.method], "extensions")

    if method is None or (method.needs_session and not client.session):
        raise _not_found(call)

    if method.feature:
        require_feature(call, method.feature)

    return method


def require_feature(call: Call, feature: str) -> None:
    """A method is not found unless both the server and the client have its feature."""
    if feature not in call.endpoint.features or feature not in call.client.features:
        raise _not_found(call)


def _not_found(call: Call) -> RPCError:
    # To a legacy client, 404 would mean that its session has ended.
    status = 404 if call.message.modern else 200
    return RPCError(METHOD_NOT_FOUND, "Method not found.", "not_found", status=status)


def _call_tool(call: Call) -> Reply:
    name, arguments = call.message.text("name"), call.message.params.get("arguments")

    if not call.context._flags.offers(name) or call.tool is None:
        raise unknown("tool")

    try:
        if (tasks := call.endpoint.tasks) and name in tasks.tools:
            return tasks.call_tool(call)

        return call.reply(run_operation(call, call.tool.operation, arguments))
    except Denied as denied:
        challenge = scope_challenge(denied, call.context, call.endpoint.settings)
        raise challenge or unknown("tool") from None
    except MemberDenied as denied:
        challenge = scope_challenge(
            Denied(denied.scopes), call.context, call.endpoint.settings
        )
        raise challenge or denied from None
    except ToolError as error:
        if call.endpoint.files is not None:
            call.endpoint.files.add_hint(call, error)

        raise


def _list(call: Call) -> Reply:
    if call.message.params.get("cursor") not in (None, ""):
        raise RPCError(INVALID_PARAMS, "Unknown cursor. This list has only one page.")

    return call.reply(run_operation(call, call.endpoint.listings[call.method]))


@dataclass(frozen=True)
class _Method:
    handler: Handler
    feature: str | None = None
    needs_session: bool = False
    #: False for the few that a caller who is over a limit may still use.
    limited: bool = True


_SHARED_METHODS = {
    "tools/list": _Method(_list),
    "tools/call": _Method(_call_tool),
    "prompts/list": _Method(_list, "prompts"),
    "prompts/get": _Method(get_prompt, "prompts"),
    "resources/list": _Method(_list, "resources"),
    "resources/templates/list": _Method(_list, "resources"),
    "resources/read": _Method(read_resource, "resources"),
    "completion/complete": _Method(complete, "completions"),
}
_MODERN_METHODS = _SHARED_METHODS | {
    "server/discover": _Method(discover, limited=False),
    "subscriptions/listen": _Method(subscriptions.listen, "subscriptions"),
}
_LEGACY_METHODS = _SHARED_METHODS | {
    "initialize": _Method(initialize, limited=False),
    "ping": _Method(ping, limited=False),
    "logging/setLevel": _Method(set_log_level),
    "resources/subscribe": _Method(subscriptions.subscribe, "resources", True),
    "resources/unsubscribe": _Method(subscriptions.unsubscribe, "resources", True),
}
