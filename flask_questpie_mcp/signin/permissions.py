"""Which scopes a person can grant, and how to put them in plain words."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ..auth.rules import umbrella
from ..context import Context, Principal
from ..features.tools import Tool
from ..server.state import Endpoint

_VERBS = {"read": "Read", "write": "Create and change", "delete": "Delete"}
_WRITE_VERBS: dict[tuple[str, ...], str] = {
    ("create",): "Create",
    ("update",): "Change",
}
_UMBRELLAS = {
    "collections:read": "Read every kind of record",
    "collections:write": "Create and change every kind of record",
    "globals:read": "Read all settings",
    "globals:write": "Change all settings",
}


@dataclass(frozen=True)
class Permission:
    """A scope, as a page shows it."""

    scope: str
    description: str
    #: The tools that need it, of those that the person may use.
    tools: Sequence[str]
    #: Whether a tool that needs it may change data.
    writes: bool
    #: Whether it covers narrower scopes, including future ones.
    broad: bool


def grantable_scopes(
    endpoint: Endpoint, principal: Principal, asked: str = ""
) -> list[str]:
    """Return the scopes that were asked for, or else all, that the person holds."""
    known = endpoint.catalog.scopes()
    wanted = set(asked.split()).intersection(known) or known
    held = principal.scopes
    return [
        scope
        for scope in known
        if scope in wanted and (held is False or {scope, umbrella(scope)} & held)
    ]


def consented_scopes(offered: Sequence[str], ticked: Collection[str]) -> list[str]:
    """Return the ticked scopes, without any broad one that covers an unticked one."""
    withheld = {umbrella(scope) for scope in offered if scope not in ticked}
    return [scope for scope in offered if scope in ticked and scope not in withheld]


def usable_tools(endpoint: Endpoint, principal: Principal) -> list[Tool]:
    """Return the tools that the rules allow. A page must not reveal the others."""
    ctx = Context(endpoint, endpoint.callers.from_principal(principal))
    tools = ctx._flags.select(endpoint.catalog.single_tools())
    return [tool for tool in tools if tool.operation.access.rules_allow(ctx)]


def describe_unscoped(usable: Iterable[Tool]) -> Permission | None:
    """Describe the tools that need no scope, which every token can use."""
    tools = [tool for tool in usable if not tool.operation.access.scopes.needed]

    if not tools:
        return None

    return Permission(
        "",
        "Tools that need no permission",
        tools=[tool.name for tool in tools],
        writes=any(not tool.operation.read_only for tool in tools),
        broad=False,
    )


def describe_scopes(
    endpoint: Endpoint, scopes: Iterable[str], usable: Iterable[Tool]
) -> list[Permission]:
    """Describe scopes, from the mildest to the most far-reaching."""
    catalog, visible = endpoint.catalog, {tool.name for tool in usable}
    by_name = {tool.name: tool for tool in catalog.single_tools()}
    uses, permissions = catalog.scopes(), []

    for scope in scopes:
        tools = [by_name[name] for name in uses.get(scope, ()) if name in by_name]
        shown = [tool for tool in tools if tool.name in visible]
        broad = scope in _UMBRELLAS
        permissions.append(
            Permission(
                scope,
                endpoint.settings.scope_descriptions.get(scope)
                or _generate_description(scope, tools, shown),
                tools=[] if broad else [tool.name for tool in shown],
                writes=any(not tool.operation.read_only for tool in tools),
                broad=broad,
            )
        )

    return sorted(
        permissions, key=lambda p: (p.broad, p.writes, p.scope.endswith(":delete"))
    )


def _generate_description(scope: str, tools: list[Tool], shown: list[Tool]) -> str:
    verbs = tuple(sorted({tool.verb for tool in tools}))

    match scope.split(":"):
        case _ if scope in _UMBRELLAS:
            return _UMBRELLAS[scope]
        case ["globals", name, "read" | "write" as verb]:
            noun = f"{_words(name).removesuffix('settings').strip()} settings"
            return f"{'Read' if verb == 'read' else 'Change'} {noun.strip()}"
        case ["collections", name, verb] | [name, verb] if verb in _VERBS:
            return f"{_WRITE_VERBS.get(verbs, _VERBS[verb])} {_words(name)}"
        case ["routes", name, "invoke"]:
            title = shown[0].definition.get("title") if shown else None
            return f"Use “{title or _words(name)}”"

    return _words(scope).capitalize() or scope


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Za-z0-9]+", name))
