"""Tools that take a ``collection``, and the single tools that they run: their members.

Such a tool has no access of its own. Each use of a member is authorized as a call of
that tool would be, by ``Call.authorize``: with its rules, scopes and workload policy.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...auth.rules import Access
from ...context import Context, call_of
from ...data.input_errors import invalid, unknown
from ...errors import ToolError
from ...policy import Phase, Rule, Scopes, WorkloadPolicy
from ..operation import Arguments, MemberDenied, Operation, Permission, unchanged
from ..tools import Tool
from .calls import render_record
from .released import ReleaseIndex


def runs_members(tool: Tool) -> bool:
    """Whether the tool takes a collection as an argument."""
    return tool.kind == "collection" and tool.entity is None


def members_for(releases: ReleaseIndex, verbs: Collection[str]) -> list[Tool]:
    """Return the single tools for these operations that some caller may use."""
    return [
        tool
        for tools in releases.tools.values()
        for verb, tool in tools.items()
        if verb in verbs and tool.operation.access.rule is not False
    ]


def shared_tool(
    releases: ReleaseIndex,
    verb: str,
    *,
    members: Sequence[Tool],
    definition: dict[str, Any],
    handler: Callable[[Caller, Arguments], Any],
    normalize: Callable[[Arguments], Arguments] = unchanged,
) -> Tool:
    """Build a tool that any caller may use who may use one of its members."""
    # It needs no capability, since each member needs its own.
    for_workloads = any(tool.operation.workload for tool in members)
    operation = Operation(
        name=definition["name"],
        access=_SharedAccess(releases=releases, members=members),
        normalize=normalize,
        handler=lambda arguments, ctx: handler(Caller(releases, ctx), arguments),
        render=render_record,
        read_only=verb != "write",
        workload=WorkloadPolicy(()) if for_workloads else None,
    )
    return Tool(
        operation=operation, definition=definition, kind="collection", verb=verb
    )


@dataclass(frozen=True, kw_only=True)
class _SharedAccess(Access):
    releases: ReleaseIndex
    members: Sequence[Tool]
    rule: Rule = True
    scopes: Scopes = field(default_factory=Scopes)

    def rules_allow(self, ctx: Context) -> bool:
        """Leave scopes to the member, so that an HTTP client learns which it needs."""
        if ctx.transport != "http" or ctx.principal is None:
            return self.allows(ctx)

        offered = ctx._flags.select(self.members)
        return any(tool.operation.access.rules_allow(ctx) for tool in offered)

    def allows(self, ctx: Context) -> bool:
        return any(map(Caller(self.releases, ctx).can_use, self.members))


class Caller:
    """The members that one caller may use. Each is asked about once in each phase."""

    def __init__(self, releases: ReleaseIndex, ctx: Context) -> None:
        self.releases = releases
        self.ctx = ctx
        self._permissions: dict[tuple[str, Phase], Permission] = {}

    def can_use(self, tool: Tool | None) -> bool:
        return self._authorize(tool, "discovery").granted

    def operations(self, name: str) -> list[str]:
        tools = self.releases.tools.get(name, {})
        return [verb for verb, tool in tools.items() if self.can_use(tool)]

    def collections(self, verbs: Iterable[str]) -> list[str]:
        """Return the collections on which the caller may use any of these."""
        return [
            name
            for name, tools in self.releases.tools.items()
            if any(self.can_use(tools.get(verb)) for verb in verbs)
        ]

    def require(self, name: object, verb: str) -> Tool:
        """Authorize one member. A hidden one fails exactly as a missing one does."""
        if not isinstance(name, str):
            raise invalid("collection", "Give the name of a collection.")

        tool = self.releases.tools.get(name, {}).get(verb)
        permission = self._authorize(tool, "call")

        if tool is not None and permission.granted:
            return tool

        if allowed := [each for each in self.operations(name) if each != verb]:
            error = ToolError(
                f"You can't {verb} {name}. Its operations are: {', '.join(allowed)}.",
                "access_denied",
            )
        else:
            known = [each for each in self.collections([verb]) if each != name]
            error = unknown("collection", name, known, "collection")

        raise MemberDenied(error, permission.missing_scopes)

    def invoke(self, tool: Tool, handler: Callable[..., Any], arguments: Any) -> Any:
        """Call ``handler`` as a member that :meth:`require` has returned."""
        return self._authorize(tool, "call").invoke(handler, arguments, self.ctx)

    def _authorize(self, tool: Tool | None, phase: Phase) -> Permission:
        if tool is None or not self.ctx._flags.offers(tool.name):
            return Permission()

        if (key := (tool.name, phase)) not in self._permissions:
            call, access = call_of(self.ctx), tool.operation.access
            self._permissions[key] = call.authorize(access, self.ctx, tool, phase)

        return self._permissions[key]
