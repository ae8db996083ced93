"""The ``questpie://schema/`` resources, which describe what a caller can reach."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from ..auth.rules import Access
from ..context import Context
from ..policy import Scopes
from ..release_operations import COLLECTION_OPERATIONS, shared_tool_name
from ..settings import Settings
from .collections.describe_tool import describe
from .collections.released import ReleaseIndex
from .collections.tool_definitions import about
from .resources import Resource, resource
from .tool_flags import ToolFlags
from .tools import Tool
from .wire_format import without_none

_READS = {"execute", *(n for n, o in COLLECTION_OPERATIONS.items() if o.read_only)}


def schema_resources(
    tools: Sequence[Tool], releases: ReleaseIndex, settings: Settings, flags: ToolFlags
) -> Iterator[Resource]:
    for kind, names in settings.release.resources.items():
        entities = {
            name: [t for t in tools if f"{t.kind}s" == kind and t.entity == name]
            for name in names
        }
        readable = {
            name: own
            for name, own in entities.items()
            if any(tool.verb in _READS for tool in own)
        }

        if readable:
            is_shared = kind == "collections" and settings.shared_tools
            yield from _Schemas(kind, readable, releases, flags, is_shared).resources()


@dataclass(frozen=True)
class _Schemas:
    """The schema resources of one kind of thing."""

    kind: str
    tools: Mapping[str, Sequence[Tool]]
    releases: ReleaseIndex
    flags: ToolFlags
    is_shared: bool

    def resources(self) -> Iterator[Resource]:
        root = f"questpie://schema/{self.kind}"
        any_visible = _access_if(lambda ctx: bool(self._names("", ctx)))
        json = partial(resource, mime_type="application/json")

        yield json(
            self._index,
            root,
            any_visible,
            name=self.kind,
            description=f"The {self.kind} that you can use.",
        )

        for name in self.tools:
            yield json(
                partial(self._describe, name),
                f"{root}/{quote(name)}",
                _access_if(partial(self._usable, name)),
                name=f"{self.kind}/{name}",
                description=f"The fields and operations of {name}.",
            )

        yield json(
            lambda args, ctx: self._describe(args["name"], args, ctx),
            root + "/{name}",
            any_visible,
            name=f"{self.kind}/*",
            description=f"The fields and operations of one of the {self.kind}.",
            complete={"name": self._names},
        )

    def _usable(self, name: str, ctx: Context) -> list[Tool]:
        """Return the tools that the caller may use, if at least one of them reads."""
        enabled = self.flags.read().select(self.tools.get(name, ()))
        usable = [tool for tool in enabled if tool.operation.access.allows(ctx)]
        return usable if any(tool.verb in _READS for tool in usable) else []

    def _names(self, prefix: str, ctx: Context) -> list[str]:
        return [n for n in self.tools if n.startswith(prefix) and self._usable(n, ctx)]

    def _index(self, args: object, ctx: Context) -> dict[str, Any]:
        described = (self._describe(name, args, ctx) for name in self.tools)
        return {self.kind: [each for each in described if each is not None]}

    def _describe(self, name: str, args: object, ctx: Context) -> dict[str, Any] | None:
        tools = self._usable(name, ctx)

        if not tools:
            return None

        if self.kind == "routes":
            listing = self.flags.read().listing(tools[0], ctx)
            described: dict[str, Any] = msgspec.json.decode(listing)
        else:
            released = self.releases.named(name, self.kind)
            view = self.releases.view(released, "get", ctx)
            described = without_none(name=name, description=about(released))
            described |= describe(view, [tool.verb for tool in tools], brief=False)

        operations = {
            tool.verb: shared_tool_name(tool.verb) if self.is_shared else tool.name
            for tool in tools
        }
        return described | {"operations": operations}


def _access_if(visible: Callable[[Context], object]) -> Access:
    # As a release rule, so that it holds for maintenance too.
    return Access(True, Scopes(), lambda ctx: bool(visible(ctx)))
