"""Serve tools to a remote job, whose authority comes only from its authorizer.

A job reaches its tools through a :class:`WorkloadPort`, as method calls, or through a
:class:`WorkloadServer`, as MCP. Both use a :class:`WorkloadClient` and the usual
pipeline. What must stay true:

- Each tool is authorized separately, before the app's hooks. It gets a request of its
  own, even in a listing, since each may run as another principal. Where each tenant
  has a URL, that request is at its principal's.
- Every step fails closed. An ``authorize``, ``bind`` or ``audit`` that raises denies
  the tool, and a denied tool looks like an unknown one.
- No envelope or grant reaches a reply.
- A handoff runs the handler at most once, and can't swallow its failure.
"""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Callable, Collection, Mapping
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import mcp_types
import msgspec
from flask import Request, Response, after_this_request

from .concurrency import Signal, watch
from .context import Context, Identity, Principal
from .db.transaction import Guard
from .errors import ERROR_KEY, ConfigurationError, ToolError, logger
from .operation import Flags, HandOff, Tool
from .protocol.errors import INVALID_REQUEST, RPCError
from .protocol.messages import (
    Message,
    Reply,
    RequestId,
    error_reply,
    error_result,
    modern_request,
    parse_message,
)
from .release import Phase
from .server.call import Call, Handler, Outcome, unknown
from .server.endpoint import Endpoint
from .server.flask_request import run_flask_request
from .server.listings import check_catalog_size, tool_list
from .server.methods import dispatch
from .server.pipeline import (
    acquire_caller_permit,
    check_access,
    check_rate_limit,
    claim_share,
)
from .server.supervisor import drain, supervise
from .subrequest import Environ, SkipHooks
from .transports.inprocess import InProcessClient, environ_at
from .transports.stdio import StdioServer, claim_stdin, claim_stdout


class WorkloadPort:
    """A workload's custom tools, as plain method calls."""

    def __init__(self, endpoint: Endpoint, workload: Workload) -> None:
        self._client = WorkloadClient(
            endpoint, workload, ("custom",), _bucket(workload)
        )

    def list_custom_tools(
        self, signal: Signal | None = None
    ) -> mcp_types.ListToolsResult:
        """Return the tools that the workload may use now, or raise ``ToolError``.

        :param signal: Stops the request when it is cancelled.
        """
        reply = self._request("tools/list", {}, signal, None)

        if "error" in reply:
            error = reply["error"]
            raise ToolError(error["message"], error["data"][ERROR_KEY]["code"])

        return mcp_types.ListToolsResult.model_validate(reply["result"])

    def call_custom_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        signal: Signal | None = None,
        request_id: RequestId | None = None,
    ) -> mcp_types.CallToolResult:
        """Call a tool. Any failure is a result with ``is_error``.

        :param name: The tool's name.
        :param arguments: Its arguments, as JSON values.
        :param signal: Stops the request when it is cancelled.
        :param request_id: Becomes ``ctx.request_id``. The default is random.
        """
        params = {"name": name, "arguments": arguments}
        reply = self._request("tools/call", params, signal, request_id)

        if "result" in reply:
            return mcp_types.CallToolResult.model_validate(reply["result"])

        error = reply["error"]
        result = error_result(error["message"], error["data"][ERROR_KEY])
        return mcp_types.CallToolResult.model_validate(result)

    def _request(
        self,
        method: str,
        params: dict[str, Any],
        signal: Signal | None,
        id: RequestId | None,
    ) -> dict[str, Any]:
        request = modern_request(
            secrets.token_hex(8) if id is None else id, method, params
        )
        return _handle(self._client, request, signal) or {}


class WorkloadServer:
    """An MCP server with a workload's tools, and no prompts or resources."""

    def __init__(self, endpoint: Endpoint, workload: Workload) -> None:
        kinds = ("custom", "collection", "global", "route")
        self._new_client = partial(
            WorkloadClient, endpoint, workload, kinds, _bucket(workload)
        )
        self._client = self._new_client()
        self._running: dict[Signal, object] = {}

    def handle(self, message: Mapping[str, Any]) -> dict[str, Any] | None:
        """Answer one JSON-RPC message. A notification returns ``None``.

        :param message: The message, decoded.
        """
        own = Signal()

        match message:
            case {"id": id}:
                self._running[own] = id
            case {"method": "notifications/cancelled", "params": {"requestId": id}}:
                for signal, running in self._running.copy().items():
                    if running == id:
                        signal.cancel()

        try:
            return _handle(self._client, message, own)
        finally:
            self._running.pop(own, None)

    def serve_stdio(self) -> None:
        """Serve MCP on standard input and output, until the input ends."""
        with claim_stdout() as output, claim_stdin() as source:
            StdioServer(self._new_client(can_stream=True), output).serve(source)


def _handle(
    client: WorkloadClient, given: object, signal: Signal | None
) -> dict[str, Any] | None:
    reply = _reply(client, given, signal or Signal())
    return msgspec.json.decode(reply.body) if reply.body else None


def _reply(client: WorkloadClient, given: object, signal: Signal) -> Reply:
    settings = client.endpoint.settings

    try:
        body = msgspec.json.encode(given, enc_hook=_as_dict)
    except (TypeError, ValueError, OverflowError, RecursionError):
        text = "The message holds something that is not JSON."
        return error_reply(RPCError(INVALID_REQUEST, text), Message(), settings)

    message = parse_message(body, settings.max_value_nodes)

    if message.error is not None:
        return error_reply(message.error, message, settings)

    if not message.is_request:
        return Reply()

    if signal.cancelled:  # A deadline that has passed calls no watcher by itself.
        signal.cancel()

    call = Call(client, message, dispatch)
    unwatch = watch(signal, call.cancel)

    try:
        return drain(supervise(call))
    finally:
        unwatch()


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{type(value).__name__} is not JSON.")

    return dict(value)


def _bucket(workload: Workload) -> str:
    if not isinstance(workload, Workload):
        raise ConfigurationError("A workload must be a 'Workload'.")

    key = workload.concurrency_key
    return f"port:{secrets.token_hex(16)}" if key is None else f"workload:{key}"


@dataclass(frozen=True)
class Grant:
    """Returned by an authorizer to allow one use of a tool.

    :param context: Anything that ``bind`` and ``handoff`` need. No reply or log shows
        it.
    :param attribution: Anything that ``audit`` should record. No reply or log shows it.
    """

    context: Any = field(repr=False)
    attribution: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class ToolFacts:
    """Describes a tool to a workload's callbacks.

    :param kind: ``"custom"``, ``"collection"``, ``"global"`` or ``"route"``.
    :param name: The tool's name.
    :param operation: ``"execute"``, a collection's or a global's operation, or a shared
        tool's ``"describe"`` or ``"write"``.
    :param intent: ``"read"`` if the tool is ``read_only``, else ``"effect"``.
    :param transport: Always ``"workload"``.
    :param capabilities: As the tool's ``workload`` declares them.
    :param handoff: The handoff that the tool names, if any.
    """

    kind: str
    name: str
    operation: str
    intent: Literal["read", "effect"]
    transport: Literal["workload"]
    capabilities: tuple[str, ...]
    handoff: str | None


@dataclass(frozen=True)
class AuthorizationRequest:
    """The argument of a workload's ``authorize``."""

    envelope: Any = field(repr=False)
    phase: Phase
    signal: Signal
    tool: ToolFacts


@dataclass(frozen=True)
class AuditEvent:
    """The argument of a workload's ``audit``: one decision on one tool.

    The ``reason`` of a denial is one of these:

    - ``"authorizer"``, ``"binder"``: that function gave no ``Grant`` or ``Principal``.
    - ``"user"``: the principal's user is missing or inactive.
    - ``"request"``: a hook returned a response or raised, or the call ended first.
    - ``"rule"``, ``"scopes"``: the tool's rule or scopes denied it.
    - ``"handoff"``: the tool names a handoff, and the workload has none.
    """

    phase: Phase
    tool_name: str
    decision: Literal["allowed", "denied"]
    reason: str | None
    attribution: Any = field(repr=False)


@dataclass(frozen=True)
class HandoffCall:
    """The argument of a workload's ``handoff``. ``invoke()`` runs the handler.

    ``capability`` is the handoff's name. What the handoff returns is validated like a
    handler's result, and only then committed. A batch ignores it, and fails unless
    ``invoke()`` was called.
    """

    grant: Grant
    tool: ToolFacts
    capability: str
    signal: Signal
    request_id: str | int | None
    correlation_id: str
    invoke: Callable[[], Any]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A remote job, and the callbacks that authorize it.

    A listing has one deadline and one permit for all of its tools. If ``authorize`` or
    ``bind`` denies, only the app's teardown hooks run.

    A shared tool or a batch is authorized first with no capabilities, which only
    chooses the principal. Each collection tool that it needs is then authorized, and
    runs through its own handoff. A ``where`` step also needs ``list``, whose handoff,
    if it has one, must be the step's. Tools are authorized in the phase ``"discovery"``
    during a call too, to decide which names a reply may show.

    :param envelope: Whatever identifies the job. Only ``authorize`` sees it.
    :param authorize: Returns a :class:`Grant` to allow a tool.
    :param bind: Returns the :class:`Principal` that a grant runs as.
    :param audit: Gets every decision. If it raises, the tool is denied.
    :param handoff: Runs the tools that name a handoff, by calling ``invoke()``.
    :param concurrency_key: Workloads with equal keys share one limit. Without one, each
        port or server has its own.
    """

    envelope: Any = field(repr=False)
    authorize: Callable[[AuthorizationRequest], Grant | None]
    bind: Callable[[Grant, ToolFacts], Principal | None]
    audit: Callable[[AuditEvent], object] | None = None
    handoff: Callable[[HandoffCall], Any] | None = None
    concurrency_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.concurrency_key, str | None):
            raise ConfigurationError("A Workload's 'concurrency_key' must be a string.")


class Authorization:
    """Authorizes and audits one workload's use of one tool, in one phase."""

    def __init__(
        self, workload: Workload, tool: ToolFacts, phase: Phase, call: Call
    ) -> None:
        self._workload = workload
        self._tool = tool
        self._phase: Phase = phase
        self._call = call
        self._grant: Grant | None = None
        self._decided = False
        #: What ``bind`` returned, once it has.
        self.principal: Principal | None = None
        #: Why the request was ended before the app's hooks, if it was.
        self.refusal: Exception | None = None

    def authenticate(self) -> Principal | None:
        """Authorize and bind. ``None`` is a denial, which has been audited."""
        workload, tool, signal = self._workload, self._tool, self._call.signal
        request = AuthorizationRequest(workload.envelope, self._phase, signal, tool)
        signal.check()
        grant = self._call_hook("authorize", workload.authorize, request)
        signal.check()

        if not isinstance(grant, Grant):
            self.deny("authorizer")
            return None

        self._grant = grant
        principal = self._call_hook("bind", workload.bind, grant, tool)
        signal.check()

        if not isinstance(principal, Principal):
            self.deny("binder")
            return None

        self.principal = principal
        return principal

    def allow(self) -> bool:
        """Audit that the rules and scopes allow. Return ``False`` if that fails."""
        if self._tool.handoff and not callable(self._workload.handoff):
            self.deny("handoff")
            return False

        return self._audit("allowed", None)

    def deny(self, reason: str) -> None:
        """Audit a denial, unless a decision has been audited already."""
        if not self._decided:
            self._audit("denied", reason)

    def hand_off(self, handler: Callable[[], Any]) -> Any:
        """Run the handler, through the workload's handoff if the tool names one."""
        if self._tool.handoff is None:
            return handler()

        assert self._grant is not None and self._workload.handoff is not None
        call = self._call
        invocation = _Invocation(handler, call.signal)

        try:
            value = self._workload.handoff(
                HandoffCall(
                    self._grant,
                    self._tool,
                    self._tool.handoff,
                    call.signal,
                    call.request_id,
                    call.correlation_id,
                    invocation.invoke,
                )
            )
        finally:
            invocation.close()

        invocation.confirm()
        return _require_synchronous(value)

    def _audit(
        self, decision: Literal["allowed", "denied"], reason: str | None
    ) -> bool:
        self._decided = True

        if self._workload.audit is None:
            return True

        attribution = self._grant.attribution if self._grant else None
        event = AuditEvent(self._phase, self._tool.name, decision, reason, attribution)
        return self._call_hook("audit", self._workload.audit, event) is not _FAILED

    def _call_hook(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return _require_synchronous(function(*args))
        except KeyboardInterrupt:
            raise
        except BaseException:  # 'gevent.Timeout' and 'SystemExit' deny too.
            logger.exception(
                "A workload's %r failed, which denies %s (correlation id %s).",
                name,
                self._tool.name,
                self._call.correlation_id,
            )
            return _FAILED


_FAILED = object()


def _require_synchronous(value: Any) -> Any:
    """Reject a coroutine or a generator, whose body has not run."""
    if inspect.iscoroutine(value) or inspect.isgenerator(value):
        value.close()
        raise TypeError("A workload's functions must be plain and synchronous.")

    return value


class _Invocation:
    """The right to run a handler once, while its handoff is running."""

    def __init__(self, handler: Callable[[], Any], signal: Signal) -> None:
        from gevent import getcurrent

        self._unused = [handler]
        self._signal = signal
        self._current = getcurrent
        self._owner = getcurrent()
        self._variables = copy_context()
        self._error: BaseException | None = None

    def invoke(self) -> Any:
        try:
            handler = self._unused.pop()
        except IndexError:
            raise RuntimeError("'invoke' runs once, and only in the handoff.") from None

        self._error = RuntimeError("The handoff returned while 'invoke' was running.")

        try:
            self._signal.check()
            # In another thread, the handler still needs its request and commit guard.
            is_owner = self._current() is self._owner
            value = handler() if is_owner else self._variables.run(handler)
        except BaseException as e:
            self._error = e
            raise

        self._error = None
        return value

    def close(self) -> None:
        self._unused.clear()

    def confirm(self) -> None:
        """Raise if the handler started but did not finish.

        A handoff that swallowed a failure would otherwise commit half the work.
        """
        if self._error is not None:
            raise self._error


class WorkloadClient(InProcessClient):
    """Each tool gets a request of its own, since each may run as another principal."""

    transport = "workload"
    features = frozenset({"tools"})

    def __init__(
        self,
        endpoint: Endpoint,
        workload: Workload,
        kinds: Collection[str],
        bucket: str,
        *,
        can_stream: bool = False,
    ) -> None:
        super().__init__(endpoint, can_stream=can_stream)
        self._workload = workload
        self._bucket = bucket
        self._tools = {
            name: tool
            for name, tool in endpoint.catalog.tools.items()
            if tool.operation.workload and tool.kind in kinds
        }
        #: For each call that is in a request, the authorization of its tool.
        self._authorizations: dict[Call, Authorization] = {}

    def run(self, call: Call) -> Outcome:
        call.identify(self.endpoint.callers.anonymous(), self._bucket)
        call.signal.check()

        if call.message.is_request and call.method == "tools/list":
            return self._list_tools(call)

        if call.message.is_request and call.method == "tools/call":
            return self._call_tool(call)

        return call.handler(call)

    def authenticate(self, call: Call) -> Identity:
        authorization = self._authorizations[call]

        @after_this_request
        def audit_refusal(response: Response) -> Response:
            authorization.deny("request")  # While the sink still has its app context.
            return response

        try:
            return _identify(call, authorization)
        except Exception as error:
            authorization.refusal = error
            raise SkipHooks from None

    def bucket(self, principal: Principal | None, request: Request) -> str:
        return self._bucket

    def owner(self, ctx: Context) -> str:
        return f"workload:{super().owner(ctx)}"

    def authorize(
        self, call: Call, denied_by: str | None, member: Tool | None, phase: Phase
    ) -> HandOff | None:
        if member is None:
            authorization = self._authorizations[call]
        elif member.operation.workload is None:
            return None
        else:
            authorization = Authorization(self._workload, _facts(member), phase, call)

            if (principal := authorization.authenticate()) is None:
                return None

            # One request, and one transaction, can't act for two principals.
            # The call's own may have been given its user's only tenant since.
            bound = self._authorizations[call].principal

            if principal not in (bound, call.context.principal):
                denied_by = "binder"

        if denied_by is not None:
            authorization.deny(denied_by)
            return None

        return authorization.hand_off if authorization.allow() else None

    def _call_tool(self, call: Call) -> Outcome:
        check_rate_limit(call)
        claim_share(call)
        name = call.message.text("name")

        if not self.endpoint.flags.read().offers(name) or name not in self._tools:
            raise unknown("tool")

        outcome = self._request(call, self._tools[name], "call", call.handler)

        # Whatever denied it before it ran, it must look like an unknown tool.
        if _error_code(outcome) == "access_denied" and not call.has_permit:
            raise unknown("tool")

        return outcome

    def _list_tools(self, call: Call) -> Outcome:
        check_rate_limit(call)
        claim_share(call)
        acquire_caller_permit(call)
        flags = self.endpoint.flags.read()
        definitions: list[bytes] = []

        for tool in flags.select(self._tools.values()):
            handler = partial(_add_definition, definitions, tool, flags)
            outcome = self._request(call, tool, "discovery", handler)
            call.signal.check()

            if _error_code(outcome) not in (None, "access_denied"):
                return outcome

        # Each tool may have had another principal.
        call.identify(self.endpoint.callers.anonymous(), self._bucket)
        encoded = call.encode(tool_list(definitions))
        check_catalog_size(encoded, self.endpoint.settings)
        return call.reply(encoded)

    def _request(
        self, call: Call, tool: Tool, phase: Phase, handler: Handler
    ) -> Outcome:
        authorization = Authorization(self._workload, _facts(tool), phase, call)
        self._authorizations[call] = authorization

        try:
            return run_flask_request(call, self._locate(call, authorization), handler)
        except (SkipHooks, Exception) as error:
            if authorization.refusal is None:
                raise

            if not isinstance(error, SkipHooks):
                logger.exception("A teardown function failed, with no hook run first.")

            return call.fail(authorization.refusal)
        finally:
            del self._authorizations[call]
            authorization.deny("request")

    def _locate(self, call: Call, authorization: Authorization) -> Environ:
        """Return the environ of the principal's tenant, which hooks and views read."""
        if not self.endpoint.settings.has_tenant:
            return self.environ

        def find_tenant() -> str | None:
            with Guard(call.signal) as guard:
                return guard.run_strict(partial(_tenant_of, call), authorization)

        try:
            return environ_at(self.endpoint, self.without_hooks(find_tenant))
        except ToolError as error:
            authorization.refusal = error
            raise SkipHooks from None


def _bind(authorization: Authorization) -> Principal:
    if (principal := authorization.principal or authorization.authenticate()) is None:
        raise unknown("tool")

    return principal


def _tenant_of(call: Call, authorization: Authorization) -> str | None:
    if named := _bind(authorization).tenant:
        return named

    principal = _identify(call, authorization).principal
    return principal.tenant if principal else None


def _identify(call: Call, authorization: Authorization) -> Identity:
    principal = _bind(authorization)

    try:
        return call.endpoint.callers.from_principal(principal)
    except Exception as error:
        if not isinstance(error, ToolError):
            logger.exception(
                "The user loader failed (correlation id %s).", call.correlation_id
            )

        authorization.deny("user")
        raise unknown("tool") from None


def _add_definition(
    definitions: list[bytes], tool: Tool, flags: Flags, call: Call
) -> Reply:
    check_access(call, tool.operation)
    definitions.append(flags.listing(tool, call.context))
    return Reply()


def _facts(tool: Tool) -> ToolFacts:
    policy = tool.operation.workload
    assert policy is not None
    return ToolFacts(
        kind=tool.kind,
        name=tool.name,
        operation=tool.verb,
        intent="read" if tool.operation.read_only else "effect",
        transport="workload",
        capabilities=policy.capabilities,
        handoff=policy.handoff,
    )


def _error_code(outcome: Outcome) -> str | None:
    return outcome.code if isinstance(outcome, Reply) else None
