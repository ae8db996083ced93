"""Finds the MCP method that a message asks for, and runs it."""

from __future__ import annotations

from dataclasses import dataclass

from ..features.budgets import check_output_bytes
from ..features.operation import MemberDenied
from ..protocol.messages import encode
from ..protocol.notifications import check_log_level
from ..protocol.replies import InputRequired, Reply
from ..protocol.revisions import LOG_LEVEL_KEY
from ..protocol.rpc_errors import INVALID_PARAMS, METHOD_NOT_FOUND, RPCError
from . import prompt_methods, resource_methods, session_methods, subscription_methods
from .call import Call, Handler, Outcome
from .failures import Denied, scope_challenge, unknown
from .pipeline import check_rate_limit, claim_share, run_operation
from .request_state import input_required_reply


def dispatch(call: Call) -> Outcome:
    """Answer a message whose caller is known."""
    message = call.message

    # Reported only now, so that an unauthenticated client gets only the 401.
    if message.error is not None:
        return call.fail(message.error)

    if not message.modern:
        if message.method != "initialize":
            call.log_level = session_methods.resume_session(call)
    elif (level := message.meta.get(LOG_LEVEL_KEY)) is not None:
        call.log_level = check_log_level(level)

    if not message.is_request:
        return session_methods.forward(call)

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


def _list(call: Call) -> Reply:
    if call.message.params.get("cursor") not in (None, ""):
        raise RPCError(INVALID_PARAMS, "Unknown cursor. This list has only one page.")

    return call.reply(run_operation(call, call.endpoint.listings[call.method]))


@dataclass(frozen=True)
class _Method:
    handler: Handler
    feature: str | None = None
    needs_session: bool = False
    #: False for the few that run none of the app's rules and store nothing.
    limited: bool = True


_SHARED_METHODS = {
    "tools/list": _Method(_list),
    "tools/call": _Method(_call_tool),
    "prompts/list": _Method(_list, "prompts"),
    "prompts/get": _Method(prompt_methods.get_prompt, "prompts"),
    "resources/list": _Method(_list, "resources"),
    "resources/templates/list": _Method(_list, "resources"),
    "resources/read": _Method(resource_methods.read_resource, "resources"),
    "completion/complete": _Method(prompt_methods.complete, "completions"),
}
_MODERN_METHODS = _SHARED_METHODS | {
    "server/discover": _Method(session_methods.discover, limited=False),
    "subscriptions/listen": _Method(subscription_methods.listen, "subscriptions"),
}
_LEGACY_METHODS = _SHARED_METHODS | {
    "initialize": _Method(session_methods.initialize, limited=False),
    "ping": _Method(session_methods.ping, limited=False),
    "logging/setLevel": _Method(session_methods.set_log_level),
    "resources/subscribe": _Method(subscription_methods.subscribe, "resources", True),
    "resources/unsubscribe": _Method(
        subscription_methods.unsubscribe, "resources", True
    ),
}
