"""The single tools, as the members that shared tools and batches run.

A tool that takes a ``collection`` has no access of its own. Each use of a member needs
all that a call of that tool would: its release, rules, scopes and workload policy.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...auth.rules import Access
from ...context import Context, call_of
from ...data.access.visibility import CallerView
from ...data.input_errors import invalid, unknown
from ...errors import ToolError
from ...policy import Phase, Scopes, WorkloadPolicy
from ..operation import MemberDenied
from ..tool_flags import ToolFlags
from ..tools import Tool
from .released import ReleasedEntity, ReleaseIndex


def runs_members(tool: Tool) -> bool:
    """Whether the tool takes a collection as an argument."""
    return tool.kind == "collection" and tool.entity is None


@dataclass(frozen=True, eq=False)
class Members:
    releases: ReleaseIndex
    flags: ToolFlags
    #: By collection, then by operation.
    tools: Mapping[str, Mapping[str, Tool]]

    def released(self, name: str) -> ReleasedEntity:
        registry = self.releases.registry
        return self.releases.entities[registry.entities["collections"][name]]

    def view(self, name: str, verb: str, ctx: Context) -> CallerView:
        return self.releases.view(self.released(name), verb, ctx)

    def select(self, verbs: Collection[str]) -> list[Tool]:
        return [
            tool
            for tools in self.tools.values()
            for verb, tool in tools.items()
            if verb in verbs and tool.operation.access.rule is not False
        ]

    def access(self, verbs: Collection[str]) -> Access:
        """Return the access for a tool that allows any caller who may use a member."""
        return _AnyMember(True, Scopes(), True, self, self.select(verbs))

    def workload(self, verbs: Collection[str]) -> WorkloadPolicy | None:
        """Such a tool needs no capability, since each member needs its own."""
        is_open = any(tool.operation.workload for tool in self.select(verbs))
        return WorkloadPolicy(()) if is_open else None


class CallerMembers:
    """The members that one caller may use, in one call."""

    def __init__(self, members: Members, ctx: Context) -> None:
        self.members = members
        self.ctx = ctx
        self.flags = ctx._flags
        self._call = call_of(ctx)
        self._decisions: dict[tuple[str, Phase], bool] = {}
        #: By member, the rows that its last check found.
        self.rows: dict[str, Any] = {}

    def can_use(self, tool: Tool | None, phase: Phase = "discovery") -> bool:
        if tool is None or not self.flags.offers(tool.name):
            return False

        if (tool.name, phase) not in self._decisions:
            denied_by, self.rows[tool.name] = tool.operation.access.check(self.ctx)
            allowed = self._call.client.authorize_member(
                self._call, tool, phase, denied_by
            )
            self._decisions[tool.name, phase] = allowed and denied_by is None

        return self._decisions[tool.name, phase]

    def operations(self, name: str) -> list[str]:
        tools = self.members.tools.get(name, {})
        return [verb for verb, tool in tools.items() if self.can_use(tool)]

    def collections(self, verbs: Iterable[str]) -> list[str]:
        """Return the collections on which the caller may use any of these."""
        return [
            name
            for name, tools in self.members.tools.items()
            if any(self.can_use(tools.get(verb)) for verb in verbs)
        ]

    def require(self, name: object, verb: str) -> Tool:
        """Authorize one member. A hidden one fails exactly as a missing one does."""
        if not isinstance(name, str):
            raise invalid("collection", "Give the name of a collection.")

        tool = self.members.tools.get(name, {}).get(verb)

        if tool is not None and self.can_use(tool, "call"):
            return tool

        if allowed := [each for each in self.operations(name) if each != verb]:
            error = ToolError(
                f"You can't {verb} {name}. Its operations are: {', '.join(allowed)}.",
                "access_denied",
            )
        else:
            known = [each for each in self.collections([verb]) if each != name]
            error = unknown("collection", name, known, "collection")

        raise MemberDenied(error, self.missing_scopes(name, verb))

    def missing_scopes(self, name: str, verb: str) -> tuple[str, ...]:
        """Return a member's scopes, if nothing else keeps the caller from it."""
        tool = self.members.tools.get(name, {}).get(verb)

        if tool is None or not self.flags.offers(tool.name):
            return ()

        access = tool.operation.access
        return access.scopes.needed if access.check(self.ctx)[0] == "scopes" else ()

    def invoke(self, tool: Tool, handler: Callable[[], Any]) -> Any:
        """Run ``handler`` as a member that :meth:`require` has returned."""
        self.ctx.signal.check()
        return self._call.client.invoke_member(self._call, tool, handler)


@dataclass(frozen=True)
class _AnyMember(Access):
    members: Members | None = None
    tools: Sequence[Tool] = ()

    def rules_allow(self, ctx: Context) -> bool:
        """Leave scopes to the member, so that an HTTP client learns which it needs."""
        if ctx.transport != "http" or ctx.principal is None:
            return self.allows(ctx)

        offered = ctx._flags.select(self.tools)
        return any(tool.operation.access.rules_allow(ctx) for tool in offered)

    def allows(self, ctx: Context) -> bool:
        assert self.members is not None
        return any(map(CallerMembers(self.members, ctx).can_use, self.tools))
