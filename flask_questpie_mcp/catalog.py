"""Resolve an extension's declarations and an app's config into what the app offers.

Declarations are shared by all of an extension's apps. :meth:`Catalog.resolve` builds
one app's catalog from them, once. It is the same for every caller, and access is
checked later, on each request.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from .auth.rule_lint import check_rule_source
from .auth.rules import Access, umbrella
from .collections.api import Registry
from .collections.calls import runs_members
from .collections.describe import schema_resources
from .collections.released import ReleaseIndex
from .collections.tools import build_toolset
from .config import Settings
from .errors import ConfigurationError, suggest
from .handlers.apps import view_resources, with_built_in_view
from .handlers.resources import Prompt, Provider, Resource
from .operation import Tool
from .release import add_unique
from .routes.tools import route_tools

if TYPE_CHECKING:
    from .extension import Declarations
    from .server.endpoint import Endpoint


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """Everything that one app offers. Access is checked later, on each request."""

    tools: Mapping[str, Tool]
    #: The single tools that only shared tools run, under ``MCP_SHARED_TOOLS``.
    replaced: Mapping[str, Tool]
    #: Fixed URIs before templates, which is the order in which they are tried.
    resources: Sequence[Resource]
    #: Whether any tool has an MCP App.
    has_views: bool
    prompts: Mapping[str, Prompt]
    providers: Sequence[Provider]
    registry: Registry
    releases: ReleaseIndex
    #: The names of the collections, globals and routes, released or not.
    declared: Mapping[str, Collection[str]]
    #: Released names that match nothing.
    warnings: Sequence[str]

    @classmethod
    def resolve(cls, endpoint: Endpoint, declared: Declarations) -> Catalog:
        app, settings, database = endpoint.app, endpoint.settings, endpoint.database
        store, files = endpoint.store, endpoint.files
        entities = [
            replace(each, dialect=database.dialect_for(each.model))
            for each in (*declared.collections.values(), *declared.globals.values())
        ]
        registry = Registry(entities, settings)
        routes, route_names = route_tools(
            app, declared.routes, settings, database, store, declared.before_route
        )
        releases = ReleaseIndex(registry, settings)
        toolset = build_toolset(releases, endpoint.tables)
        generated = [*toolset.listed, *routes]

        if settings.views:
            generated = [with_built_in_view(tool) for tool in generated]

        listed = [*generated, *declared.tools.values()]
        tools = _by_name(listed if files is None else files.complete(listed))
        views = view_resources(tools.values(), declared.resources)
        resources = declared.resources | views
        described = [*toolset.replaced, *generated]

        for each in schema_resources(described, releases, settings, endpoint.flags):
            add_unique(resources, each.uri, each, "resources")

        _check_count(len(tools), settings.max_tools, "tools")
        _check_count(len(resources), settings.max_resources, "resources")
        names: dict[str, Collection[str]] = {
            "collections": tuple(declared.collections),
            "globals": tuple(declared.globals),
            "routes": tuple(route_names),
        }
        catalog = cls(
            tools=MappingProxyType(tools),
            replaced=MappingProxyType(_by_name(toolset.replaced)),
            resources=tuple(sorted(resources.values(), key=lambda r: r.is_template)),
            has_views=bool(views),
            prompts=MappingProxyType(dict(declared.prompts)),
            providers=tuple(declared.providers.values()),
            registry=registry,
            releases=releases,
            declared=MappingProxyType(names),
            warnings=(
                *_unknown_names(settings, names),
                *registry.check_clocks(settings.timezone, database.engines()),
            ),
        )

        for name, access in catalog.accesses():
            check_rule_source(access.rule, f"The rule of {name}")
            check_rule_source(access.release_rule, f"The release rule of {name}")

        return catalog

    def scopes(self) -> dict[str, list[str]]:
        """Map each scope, including the wider ones, to the operations that need it."""
        uses: dict[str, list[str]] = {}

        for name, access in self.accesses():
            needed = () if access.rule is False else access.scopes.needed

            for scope in {*needed, *filter(None, map(umbrella, needed))}:
                uses.setdefault(scope, []).append(name)

        return dict(sorted(uses.items()))

    def single_tools(self) -> list[Tool]:
        """Return the tools that have rules and scopes of their own, listed or not."""
        tools = (*self.replaced.values(), *self.tools.values())
        return [tool for tool in tools if not runs_members(tool)]

    def accesses(self) -> Iterator[tuple[str, Access]]:
        for tool in self.single_tools():
            yield tool.name, tool.operation.access

        for resource in self.resources:
            yield resource.uri, resource.operation.access

        for name, prompt in self.prompts.items():
            yield f"{name} (prompt)", prompt.operation.access

        for provider in self.providers:
            yield f"{provider.name} (prompts)", provider.access


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}

    for tool in tools:
        add_unique(named, tool.name, tool, "tools")

    return named


def _check_count(count: int, limit: int, kind: str) -> None:
    if count > limit:
        shared = " set MCP_SHARED_TOOLS," if kind == "tools" else ""
        raise ConfigurationError(
            f"The app releases {count} {kind}, and MCP_MAX_{kind.upper()} is {limit}."
            f" Release fewer,{shared} or raise the limit."
        )


def _unknown_names(
    settings: Settings, declared: Mapping[str, Collection[str]]
) -> Iterator[str]:
    release = settings.release

    for kind, known in declared.items():
        for key, names in (
            (f"MCP_{kind.upper()}", release.entries[kind]),
            (f"MCP_RESOURCES[{kind!r}]", release.resources[kind]),
        ):
            for name in names:
                if name not in known:
                    yield (
                        f"{key} names {name!r}, which is not declared and so releases"
                        f" nothing.{suggest(name, known)}"
                    )
