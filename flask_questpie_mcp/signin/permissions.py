"""Which scopes a person can grant, and how to put them in plain words.

What is ticked is what is granted. So a broad scope such as ``collections:read`` is
offered as the narrow ones that it covers, and has a box only if a tool names it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from flask import request

from ..auth.rules import collect_faults, umbrella
from ..context import Principal, with_tenant
from ..operation import Tool
from ..pages import _
from ..server.endpoint import Endpoint
from .pages import Person, acting_as


@dataclass(frozen=True)
class Permission:
    """A scope, as a page shows it."""

    scope: str
    description: str
    #: The tools that need it, unless the description says all that they do.
    tools: Sequence[str]
    #: Whether it lets a tool change data.
    writes: bool
    #: Whether it covers narrower scopes, including future ones.
    broad: bool = False
    ticked: bool = True
    #: Whether a client that the user knows asks for it for the first time.
    is_new: bool = False
    was_withheld: bool = False


@dataclass(frozen=True)
class Offer:
    """All that a person can let a client do."""

    permissions: list[Permission]
    #: The tools that need no scope, which every token can use.
    unscoped: Permission | None


def offer(
    endpoint: Endpoint,
    person: Person,
    tenants: Iterable[str | None],
    client_id: str | None = None,
) -> Offer:
    """Return what the rules allow a person in any of these tenants."""
    catalog, principal = endpoint.catalog, person.principal
    held = principal.scopes
    known = [each for each in catalog.scopes() if held is False or covers(held, each)]
    caller = Principal(
        principal.id, scopes=known, client_id=client_id, claims=principal.claims
    )
    flags, tools = endpoint.flags.read(), catalog.single_tools()
    disabled = {tool.name for tool in tools if not flags.offers(tool.name)}
    accesses = {k: v for k, v in catalog.accesses() if k not in disabled}
    allowed, needed = set[str](), set[str]()

    for tenant in tenants:
        identity = replace(person.identity, principal=with_tenant(caller, tenant))

        with acting_as(endpoint, identity) as ctx:
            for name in accesses.keys() - allowed:
                with collect_faults() as faults:
                    if accesses[name].rules_allow(ctx):
                        allowed.add(name)

                # A rule that failed may need what hooks set up only for a call.
                if name in allowed or faults:
                    needed.update(accesses[name].scopes.needed)

    # These only serve other tools, whose permissions are the ones to decide on.
    if endpoint.settings.uploads:
        allowed.discard("mcp_upload")

    if endpoint.settings.task_tools:
        allowed -= {"mcp_task_get", "mcp_task_cancel"}

    free = [t for t in tools if t.name in allowed and not _scopes_of(t)]
    unscoped = Permission(
        "",
        _("Tools that need no permission"),
        tools=[tool.name for tool in free],
        writes=any(not tool.operation.read_only for tool in free),
    )
    permissions = describe(endpoint, [s for s in known if s in needed], allowed)
    return Offer(permissions, unscoped if free else None)


def covers(scopes: Collection[str], scope: str) -> bool:
    return scope in scopes or umbrella(scope) in scopes


def chosen_scopes(offered: Sequence[Permission]) -> list[str]:
    """Return the scopes that the request's form grants."""
    sent = request.form.getlist("scope")
    # The stylesheet hides the other boxes then, but a browser still sends them.
    only_read = request.form.get("access") == "read"
    ticked = [
        p.scope for p in offered if p.scope in sent and not (only_read and p.writes)
    ]
    withheld = {umbrella(p.scope) for p in offered if p.scope not in ticked}
    return [scope for scope in ticked if scope not in withheld]


def with_ticks(
    offered: Sequence[Permission], scopes: Collection[str]
) -> list[Permission]:
    return [replace(each, ticked=covers(scopes, each.scope)) for each in offered]


def describe(
    endpoint: Endpoint, scopes: Iterable[str], visible: Collection[str] = ()
) -> list[Permission]:
    """Describe scopes, from the mildest to the most far-reaching.

    :param visible: The tools that may be named. A page must not reveal the others.
    """
    uses: dict[str, list[Tool]] = {}

    for tool in endpoint.catalog.single_tools():
        needed = _scopes_of(tool)

        for scope in {*needed, *filter(None, map(umbrella, needed))}:
            uses.setdefault(scope, []).append(tool)

    reading = {
        s for s, tools in uses.items() if any(t.operation.read_only for t in tools)
    }
    broad, permissions = _describe_broad(), []

    for scope in scopes:
        tools = uses.get(scope, [])
        shown = [tool for tool in tools if tool.name in visible]
        stated = endpoint.settings.scope_descriptions.get(scope)
        # A tool that needs a reading scope and another is that other's to withhold.
        writes = any(
            not tool.operation.read_only
            and (scope not in reading or reading.issuperset(_scopes_of(tool)))
            for tool in tools
        )
        permissions.append(
            Permission(
                scope,
                str(
                    stated
                    or broad.get(scope)
                    or _describe(scope, shown or tools, shown)
                ),
                tools=[tool.name for tool in shown if tool.kind == "custom"],
                writes=writes,
                broad=scope in broad,
            )
        )

    return sorted(
        permissions, key=lambda p: (p.writes, p.broad, p.scope.endswith(":delete"))
    )


def _scopes_of(tool: Tool) -> Sequence[str]:
    return tool.operation.access.scopes.needed


def _describe_broad() -> dict[str, str]:
    return {
        "collections:read": _("Read every kind of record"),
        "collections:write": _("Create and change every kind of record"),
        "globals:read": _("Read all settings"),
        "globals:write": _("Change all settings"),
    }


def _describe(scope: str, tools: list[Tool], shown: list[Tool]) -> str:
    match scope.split(":"):
        case ["globals", name, "read"]:
            return _("Read %(name)s", name=settings_name(name))
        case ["globals", name, "write"]:
            return _("Change %(name)s", name=settings_name(name))
        case ["collections", name, "read"] | [name, "read"]:
            return _("Read %(name)s", name=in_words(name))
        case ["collections", name, "write"] | [name, "write"]:
            verbs = {tool.verb for tool in tools}

            if verbs == {"create"}:
                return _("Create %(name)s", name=in_words(name))

            if verbs == {"update"}:
                return _("Change %(name)s", name=in_words(name))

            return _("Create and change %(name)s", name=in_words(name))
        case ["collections", name, "delete"] | [name, "delete"]:
            return _("Delete %(name)s", name=in_words(name))
        case ["collections", name, "export"]:
            return _("Download all %(name)s", name=in_words(name))
        case ["routes", name, "invoke"]:
            title = shown[0].definition.get("title") if shown else None
            return _("Use “%(name)s”", name=title or in_words(name))

    return in_words(scope).capitalize() or scope


def settings_name(name: str) -> str:
    words = in_words(name).removesuffix("settings").strip()
    return _("%(name)s settings", name=words).strip()


def in_words(name: str) -> str:
    """Turn an identifier into words, which the app's translation may have too."""
    words = " ".join(re.findall(r"[A-Za-z0-9]+", name))
    return words and _(words)
