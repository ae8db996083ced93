"""The steps that every operation takes, of every kind and on every transport.

A call that gets here has a process permit and a deadline, its caller is known, and the
app's hooks have let it through. :func:`run_operation` checks its access, takes the
caller's permit, and measures and coerces the arguments.

Inside one transaction the operation then loads them, gets a person's approval if it
needs one, runs its handler and renders the result, which is encoded and measured. The
commit comes last, so a result that is invalid or too large rolls the work back.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import ceil
from typing import Any, TypeVar

from ..context import Context
from ..errors import ToolError
from ..operation import Arguments, Operation, Permission, Result, Tool, check_input
from ..protocol.errors import INVALID_PARAMS, RPCError
from ..protocol.messages import InputRequired, Reply
from ..protocol.revisions import HANDLER_METHODS, GetHeader
from ..schema.values import decode_text
from . import observability
from .call import Call, Denied
from .listings import open_operation

T = TypeVar("T")


def run_operation(call: Call, operation: Operation, given: Any = None) -> bytes:
    """Take a call from the access check to the commit. Return the encoded result."""
    call.operation = operation.name
    permission = check_access(call, operation)
    acquire_caller_permit(call)

    if (
        not call.endpoint.settings.audit
        or not call.tool
        or call.tool.operation.read_only
    ):
        return _execute(call, operation, given, permission)

    with observability.record(call, dry_run=operation.read_only):
        return _execute(call, operation, given, permission)


def _execute(
    call: Call, operation: Operation, given: Any, permission: Permission
) -> bytes:
    settings, database = call.endpoint.settings, call.endpoint.database
    arguments = call.arguments = _read_arguments(call, operation, given)

    def work() -> bytes:
        loaded = operation.load(arguments, call.context)

        if operation.confirm:
            call.confirm()

        value = permission.invoke(operation.handler, loaded, call.context)
        result = operation.render(value, settings)
        encoded = call.encode(result)
        operation.measure(encoded, settings)

        for function in call.before_commit:
            function(call, result)

        return encoded

    encoded = call.guard.run_transaction(database, operation.read_only, work)
    call.succeeded = True
    return encoded


def run_function(call: Call, function: Callable[[Context], T], given: Any = None) -> T:
    """Return ``function(ctx)``, run as a read-only operation that anyone may use."""
    values: list[T] = []

    def handler(ctx: Context) -> Result:
        values.append(function(ctx))
        return {}

    run_operation(call, open_operation(call.method, handler, lambda *_: None), given)
    return values[0]


def check_access(call: Call, operation: Operation) -> Permission:
    """Raise ``Denied`` unless the rules, the scopes and the client all allow."""
    call.signal.check()

    if not (permission := call.authorize(operation.access, call.context)).granted:
        raise Denied(permission.missing_scopes)

    return permission


def check_rate_limit(call: Call) -> None:
    """Count the call, once. This precedes the name lookup, so unknown names count."""
    if call.counted or not call.endpoint.rates:
        return

    call.counted = True
    wait = call.endpoint.store.throttle(call.bucket, call.endpoint.rates)

    if wait is not None:
        raise ToolError(
            f"Too many calls: the limit is {call.endpoint.settings.rate_limit}"
            f" (MCP_RATE_LIMIT). Retry in {max(1, ceil(wait))} seconds.",
            "busy",
        )


def claim_share(call: Call) -> None:
    """Count the call's thread and process permit against its caller's shares.

    This precedes the name lookup too, and the rules, which may be slow.
    """
    endpoint, share = call.endpoint, call.endpoint.concurrency.share
    # Tasks count against the same share, and know their caller only by a digest.
    caller = endpoint.tables.key(call.bucket) if endpoint.tasks else call.bucket
    claim_thread(call)

    if call.permit is not None and not call.permit.claim(caller, share):
        raise _over_limit(f"{share} calls or tasks running or unread")


def claim_thread(call: Call) -> None:
    if (limits := call.client.thread_limits) is None or call.thread is None:
        return

    if not call.thread.claim(call.bucket, limits.share):
        raise _over_limit(f"{limits.share} calls and streams open")


def acquire_caller_permit(call: Call) -> None:
    """Take one of the permits that the caller has across processes, once."""
    if call.has_permit:
        return

    limit = call.endpoint.concurrency.per_principal
    release = call.endpoint.store.acquire(call.bucket, limit)

    if release is None:
        raise _over_limit(f"{limit} calls running or unread")

    call.has_permit = True
    call.permits.append(release)


def _over_limit(held: str) -> ToolError:
    return ToolError(
        f"You have {held}, which is the limit (MCP_MAX_CONCURRENCY_PER_PRINCIPAL). Try"
        " again when one has ended.",
        "busy",
    )


def _read_arguments(call: Call, operation: Operation, given: Any) -> Arguments:
    """Measure and coerce the arguments, then check what else the request carries."""
    settings, message = call.endpoint.settings, call.message
    # Some languages write an empty object as an empty list.
    decoded = {} if given in (None, "", []) else given

    if decoded:
        check_input(decoded, settings)

    if not isinstance(decoded, dict):
        decoded = decode_text(decoded)
        check_input(decoded, settings)

        if not isinstance(decoded, dict):
            raise RPCError(INVALID_PARAMS, "arguments: Must be an object.")

    arguments = operation.normalize(decoded)

    if arguments is not decoded:
        check_input(arguments, settings)

    if message.modern:
        if call.tool and call.tool.mirrored_headers and call.client.header:
            check_param_headers(call.tool, given, arguments, call.client.header)

        if "inputResponses" in message.params or "requestState" in message.params:
            call.answers = read_answers(call)

    return arguments


_PURPOSE = "request-state.v1"
_MAX_AGE_SECONDS = 600


def input_required_reply(call: Call, needed: InputRequired) -> Reply:
    state = call.client.signer.sign(needed.answers, _PURPOSE, _subject(call))
    reply = call.reply(
        {
            "resultType": "input_required",
            "inputRequests": needed.requests,
            "requestState": state,
        }
    )
    reply.outcome = "input_required"
    return reply


def read_answers(call: Call) -> Mapping[str, Any]:
    """Return the request's new answers together with the signed, earlier ones."""
    params, signer = call.message.params, call.client.signer
    new, state = params.get("inputResponses"), params.get("requestState")
    earlier = {}

    if not isinstance(new, dict | None):
        raise RPCError(INVALID_PARAMS, "'inputResponses' must be an object.")

    if state is not None:
        earlier = signer.read(state, _PURPOSE, _subject(call), _MAX_AGE_SECONDS)

    if earlier is None:
        raise RPCError(
            INVALID_PARAMS,
            "'requestState' is not valid for this call, or has expired. Start again"
            " without it.",
        )

    answers = (new or {}) | earlier
    check_input(answers, call.endpoint.settings)
    return answers


def _subject(call: Call) -> list[Any]:
    params, owner = call.message.params, call.client.owner(call.context)
    target = params.get(HANDLER_METHODS.get(call.method, "name"))
    return [owner, call.method, target, params.get("arguments") or {}]


def check_param_headers(
    tool: Tool, given: Any, normalized: Arguments, header: GetHeader
) -> None:
    """Raise unless each such argument has the same value in its header."""
    from mcp.shared import inbound

    schema = tool.definition["inputSchema"]
    sent = {
        name: value
        for name in tool.mirrored_headers
        if (value := header(name)) is not None
    }
    expected = inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), normalized)
    # A value inside an object that came as text must not slip past a proxy unseen.
    complete = expected.keys() <= sent.keys()
    arguments = (decode_text(given) or {}) if complete else normalized
    rejection = inbound.validate_mcp_param_headers(schema, arguments, sent)

    if rejection is not None:
        raise RPCError(rejection.code, rejection.message, status=400)
