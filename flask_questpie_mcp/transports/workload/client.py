"""A workload's messages, each cleared tool by tool on its way into the app."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from flask import Response, after_this_request

from ...context import Context, Identity
from ...errors import ToolError, logger
from ...features.tools import Tool
from ...protocol.messages import Message
from ...server.dispatch import Exchange
from ...server.flask_request import Action, visit
from ...server.methods import Next
from ...server.refusals import unknown
from ...server.replies import Reply
from ...server.state import State
from ...server.tool_methods import check_catalog_size, listing
from ...server.turn import Turn
from ..inprocess import local_client, local_environ
from .authorization import Clearance, Phase, ToolFacts, Workload


class WorkloadConnection:
    """Each tool is a visit of its own, since each may run as another principal."""

    def __init__(
        self,
        state: State,
        workload: Workload,
        kinds: Collection[str],
        bucket: str,
        *,
        streams: bool = False,
    ) -> None:
        self.state = state
        self._workload = workload
        self._bucket = bucket
        self._client = local_client(state, "workload", streams=streams)
        self._environ = local_environ(state)
        self._tools = {
            name: tool
            for name, tool in state.runtime.catalog.tools.items()
            if tool.operation.workload and tool.kind in kinds
        }

    def exchange(
        self, message: Message, body: bytes, action: Action | None = None
    ) -> Exchange:
        enter = partial(self._enter, body)
        return Exchange(self.state, message, self._client, enter, action)

    def _enter(self, body: bytes, turn: Turn, action: Action) -> Next:
        turn.context = Context(self.state.runtime.callers.nobody(), turn, self.state)
        turn.bucket = self._bucket
        turn.signal.check()

        if turn.message.is_request and turn.message.method == "tools/list":
            return self._discover(body, turn)

        if turn.message.is_request and turn.message.method == "tools/call":
            return self._call(body, turn, action)

        return action(turn)

    def _call(self, body: bytes, turn: Turn, action: Action) -> Next:
        name = turn.message.text("name")

        if not self.state.flags.read().offers(name) or name not in self._tools:
            raise unknown("tool")

        next = self._visit(self._tools[name], "call", body, turn, action)

        # Whoever refused it before it ran, it reads as a tool that doesn't exist.
        if _code(next) == "access_denied" and not turn.has_permit:
            raise unknown("tool")

        return next

    def _discover(self, body: bytes, turn: Turn) -> Next:
        pipeline, flags = self.state.runtime.pipeline, self.state.flags.read()
        pipeline.take_permit(turn)
        definitions = []

        def show(tool: Tool, turn: Turn) -> Reply:
            pipeline.admit(tool.operation, turn)
            definitions.append(flags.listing(tool, turn.context))
            return Reply()

        for tool in flags.select(self._tools.values()):
            next = self._visit(tool, "discovery", body, turn, partial(show, tool))
            turn.signal.check()

            if _code(next) not in (None, "access_denied"):
                return next

        encoded = turn.encode(listing(definitions))
        check_catalog_size(encoded, self.state.settings)
        return turn.reply(encoded)

    def _visit(
        self, tool: Tool, phase: Phase, body: bytes, turn: Turn, action: Action
    ) -> Next:
        clearance = turn.clearance = Clearance(
            self._workload, _facts(tool), phase, turn
        )
        identify = partial(self._identify, clearance)

        try:
            return visit(self.state, self._environ, body, identify, turn, action)
        finally:
            clearance.deny("request")

    def _identify(self, clearance: Clearance, turn: Turn) -> Identity:
        @after_this_request
        def audit_refusal(response: Response) -> Response:
            clearance.deny("request")  # While the sink still has its app context.
            return response

        principal = clearance.establish()

        if principal is None:
            raise unknown("tool")

        try:
            return self.state.runtime.callers.from_principal(principal)
        except Exception as error:
            if not isinstance(error, ToolError):
                logger.exception(
                    "The user loader failed (correlation id %s).", turn.correlation_id
                )

            clearance.deny("user")
            raise unknown("tool") from None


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


def _code(next: Next) -> str | None:
    return next.code if isinstance(next, Reply) else None
