"""A workload as a client: each tool is authorized separately, before the hooks."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from flask import Request, Response, after_this_request

from ...context import Context, Identity, Principal
from ...errors import ToolError, logger
from ...features.operation import HandOff
from ...features.tool_flags import Flags
from ...features.tools import Tool
from ...policy import Phase
from ...protocol.replies import Reply
from ...server.call import Call, Handler, Outcome
from ...server.failures import unknown
from ...server.flask_request import run_flask_request
from ...server.listings import check_catalog_size, tool_list
from ...server.pipeline import (
    acquire_caller_permit,
    check_access,
    check_rate_limit,
    claim_share,
)
from ...server.state import Endpoint
from ...subrequest import SkipHooks
from ..inprocess import InProcessClient
from .authorization import Authorization, ToolFacts, Workload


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
        return f"workload:{ctx.principal.id if ctx.principal else ''}"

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
            if principal != call.context.principal:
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
            return run_flask_request(call, self.environ, handler)
        except (SkipHooks, Exception) as error:
            if authorization.refusal is None:
                raise

            if not isinstance(error, SkipHooks):
                logger.exception("A teardown function failed, with no hook run first.")

            return call.fail(authorization.refusal)
        finally:
            del self._authorizations[call]
            authorization.deny("request")


def _identify(call: Call, authorization: Authorization) -> Identity:
    principal = authorization.authenticate()

    if principal is None:
        raise unknown("tool")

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
