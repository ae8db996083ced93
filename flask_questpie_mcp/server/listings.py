"""The operations behind ``tools/list`` and the other list methods.

Anyone may run them, because each result holds only what its caller may use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from textwrap import shorten
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import msgspec

from ..auth.rules import Access
from ..config import Settings
from ..context import Context
from ..errors import ToolError
from ..handlers.resources import Prompt, Resource
from ..operation import Operation, Result, Tool, check_output_bytes
from ..protocol.messages import encode
from ..release import Scopes

if TYPE_CHECKING:
    from ..catalog import Catalog
    from .call import Call


_ANY_CALLER = Access(True, Scopes())

# Some hosts cut instructions at 2,048 characters.
_MAX_LINE = 800


class _Entry(Protocol):
    @property
    def operation(self) -> Operation: ...


T = TypeVar("T", bound=_Entry)


class _ByAccess(Generic[T]):
    """Catalog entries, many of which share their access."""

    def __init__(self, entries: Iterable[T]) -> None:
        self._accesses: list[Access] = []
        self._entries: list[tuple[T, int]] = []

        for entry in entries:
            if entry.operation.access not in self._accesses:
                self._accesses.append(entry.operation.access)

            self._entries.append((entry, self._accesses.index(entry.operation.access)))

    def visible(self, ctx: Context) -> list[T]:
        """Return what the caller may use, running each distinct rule once."""
        allowed = [access.allows(ctx) for access in self._accesses]
        return [entry for entry, index in self._entries if allowed[index]]


@dataclass(frozen=True)
class _ToolGroup:
    """Consecutive tools that share an access, and so are listed together."""

    operation: Operation
    tools: list[Tool]
    #: Their definitions, unless one differs from caller to caller.
    encoded: bytes | None


def build_listings(catalog: Catalog) -> dict[str, Operation]:
    groups = _ByAccess(_group_tools(catalog.tools.values()))
    prompts = _ByAccess(catalog.prompts.values())
    resources = [each for each in catalog.resources if each.is_listed]
    fixed = _ByAccess(each for each in resources if not each.is_template)
    templates = _ByAccess(each for each in resources if each.is_template)
    operations = [
        open_operation("tools/list", partial(_list_tools, groups), check_catalog_size),
        open_operation("prompts/list", partial(_list_prompts, prompts, catalog)),
        open_operation("resources/list", partial(_list_resources, "resources", fixed)),
        open_operation(
            "resources/templates/list",
            partial(_list_resources, "resourceTemplates", templates),
        ),
    ]
    return {operation.name: operation for operation in operations}


def open_operation(
    name: str,
    handler: Callable[[Context], Result],
    measure: Callable[[bytes, Settings], None] = check_output_bytes,
) -> Operation:
    """Build a read-only operation that anyone may use."""
    return Operation(
        name=name,
        access=_ANY_CALLER,
        handler=lambda arguments, ctx: handler(ctx),
        render=lambda result, settings: result,
        measure=measure,
        read_only=True,
    )


def _group_tools(tools: Iterable[Tool]) -> Iterator[_ToolGroup]:
    for _, consecutive in groupby(tools, lambda tool: tool.operation.access):
        group = list(consecutive)
        varies = any(tool.definition_for for tool in group)
        encoded = None if varies else b",".join(tool.encoded for tool in group)
        yield _ToolGroup(group[0].operation, group, encoded)


def _list_tools(groups: _ByAccess[_ToolGroup], ctx: Context) -> Result:
    flags, definitions = ctx._flags, []

    for group in groups.visible(ctx):
        if group.encoded is None or flags.fields:
            definitions += flags.listings(group.tools, ctx)
        else:
            definitions.append(group.encoded)

    return tool_list(definitions)


def summarize_tools(catalog: Catalog, app_name: str, ctx: Context) -> str | None:
    """Say in a few lines what the caller can do, as the default instructions.

    A host that looks tools up one at a time shows its model nothing else at first.
    """
    offered = ctx._flags.select([*catalog.replaced.values(), *catalog.tools.values()])
    verbs: dict[str, list[str]] = {}
    others = []

    for access, tools in groupby(offered, lambda tool: tool.operation.access):
        for tool in tools if access.allows(ctx) else ():
            if tool.kind == "collection" and tool.entity:
                verbs.setdefault(tool.entity, []).append(tool.verb)
            else:
                others.append(tool.name)

    alike: dict[str, list[str]] = {}

    for name, allowed in verbs.items():
        alike.setdefault(", ".join(allowed), []).append(name)

    lines = [f"These tools use the app {app_name}, with the caller's own permissions."]

    if verbs:
        how = "" if catalog.replaced else ", whose tools are <collection>_<operation>"
        listed = (f"{', '.join(names)} ({each})" for each, names in alike.items())
        lines.append(f"Collections of records{how}: {'; '.join(listed)}.")

    if others:
        lines.append(f"Tools: {', '.join(others)}.")

    shortened = (shorten(line, _MAX_LINE, placeholder=" ...") for line in lines)
    return "\n".join(shortened) if verbs or others else None


def tool_list(definitions: Iterable[bytes]) -> Result:
    return {"tools": msgspec.Raw(b"[%b]" % b",".join(definitions))}


def check_catalog_size(encoded: bytes, settings: Settings) -> None:
    """A host can't tell that a list is partial, so nothing is dropped to fit."""
    if len(encoded) < settings.max_catalog_bytes:
        return

    tools = msgspec.json.decode(encoded)["tools"]
    sizes = sorted(((len(encode(t)), t["name"]) for t in tools), reverse=True)
    largest = ", ".join(f"{name} ({size} bytes)" for size, name in sizes[:5])
    raise ToolError(
        f"The list of tools takes {len(encoded)} bytes, and must be under"
        f" {settings.max_catalog_bytes} (MCP_MAX_CATALOG_BYTES). Release fewer tools,"
        f" or shorten the largest: {largest}.",
        "output_too_large",
    )


def _list_prompts(prompts: _ByAccess[Prompt], catalog: Catalog, ctx: Context) -> Result:
    by_name: dict[str, Mapping[str, Any]] = {}
    declared = (prompt.definition for prompt in prompts.visible(ctx))

    for definition in (*declared, *provided_prompts(catalog, ctx)):
        by_name.setdefault(definition["name"], definition)

    return {"prompts": [*by_name.values()]}


def provided_prompts(catalog: Catalog, ctx: Context) -> Iterator[Mapping[str, Any]]:
    for provider in catalog.providers:
        if provider.access.allows(ctx):
            yield from provider.definitions(ctx)


def _list_resources(key: str, resources: _ByAccess[Resource], ctx: Context) -> Result:
    return {key: [resource.definition for resource in resources.visible(ctx)]}


def matching_resources(call: Call, uri: str) -> Iterator[Resource]:
    resources = call.endpoint.catalog.resources
    return (each for each in resources if each.match(uri) is not None)
