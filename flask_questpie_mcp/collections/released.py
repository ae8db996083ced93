"""The collections and globals that config releases, with its restrictions applied."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..auth.rules import Access, evaluate, holds, passes
from ..config import Settings
from ..context import Context
from ..errors import ConfigurationError, suggest
from ..operation import Tool
from ..release import (
    COLLECTION_OPERATIONS,
    NEED_LIST,
    Entry,
    Scopes,
    WorkloadPolicy,
    tool_name,
)
from .access import CallerView, Exposure, Need, Reach, decide
from .api import Registry
from .entities import Entity
from .records import max_read_bytes


@dataclass(frozen=True, eq=False)
class ReleasedEntity:
    entry: Entry
    exposure: Exposure
    #: The access for each released operation.
    access: Mapping[str, Access]


class ReleaseIndex:
    """Every released collection and global, and what a caller can reach through it."""

    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry = registry
        self.settings = settings
        self.entities = {
            entity: release(entity, entry, settings)
            for kind, declared in registry.entities.items()
            for name, entry in settings.release.entries[kind].items()
            if (entity := declared.get(name)) is not None
        }
        #: The single tools of the collections, listed or not: by name, then operation.
        self.tools: dict[str, dict[str, Tool]] = {}

    def named(self, name: str, kind: str = "collections") -> ReleasedEntity:
        return self.entities[self.registry.entities[kind][name]]

    def view(self, released: ReleasedEntity, verb: str, ctx: Context) -> CallerView:
        reach = partial(self._reach, released.entry.workload.get(verb))

        # A path shows which rows are related, as 'with' does, and 'count' has none.
        if verb == "count" and released.exposure.relations:
            return CallerView(released.exposure, ctx, partial(_via, released, reach))

        return CallerView(released.exposure, ctx, reach)

    def _reach(
        self, granted: WorkloadPolicy | None, entity: Entity, need: str, ctx: Context
    ) -> Exposure | None:
        """Related rows and the result of a write show only what a read tool would."""
        released = self.entities.get(entity)

        if released is None:
            return None

        for verb in dict.fromkeys((need, "list")):
            access = released.access.get(verb)

            if ctx.transport == "workload":
                if not _covers(granted, released.entry.workload.get(verb)):
                    continue

            if access is not None and access.allows(ctx):
                return released.exposure

        return None


def _via(
    near: ReleasedEntity, reach: Reach, entity: Entity, need: Need, ctx: Context
) -> Exposure | None:
    """Reach a collection only for a caller who may also read the near records."""
    return reach(near.exposure.entity, "get", ctx) and reach(entity, need, ctx)


def release(entity: Entity, entry: Entry, settings: Settings) -> ReleasedEntity:
    where = f"MCP_{entity.declared.kind.upper()}[{entity.name!r}]"
    known = [*entity.fields, *entity.relations]

    # A typo in 'include' only hides more, but one here would expose a field.
    for name in entry.exclude:
        if name not in known and name not in entity.mapper.all_orm_descriptors:
            raise ConfigurationError(
                f"{where} excludes {name!r}, which is not a field or a relation."
                f"{suggest(name, known)}"
            )

    include = entry.include
    fields = {
        name: field
        for name, field in entity.fields.items()
        if not {name, field.attribute} & set(entry.exclude)
        and (include is None or name in include)
    }
    kept = {field.attribute for field in fields.values()}
    relations = {
        name: relation
        for name, relation in entity.relations.items()
        if name not in entry.exclude
        and relation.local.isdisjoint(entry.exclude)
        and (include is None or name in include or (kept and relation.local <= kept))
    }
    version = entity.version

    if version is not None and entry.operations.keys() & {"update", "delete"}:
        if fields.get(version.name) is not version:
            raise ConfigurationError(
                f"{where} releases writes that need 'expected_version', but not the"
                f" field {version.name!r} from which callers would learn it. Add that"
                " to the fields."
            )

    listing = tool_name(entity.name, "list")
    exposure = Exposure(
        entity,
        fields,
        relations,
        settings.max_page_size,
        settings.max_value_nodes,
        max_read_bytes(settings.max_output_bytes),
        is_tool=True,
        list_enabled=lambda ctx: ctx._flags.offers(listing),
    )
    access = {verb: _access(entity, entry, verb) for verb in entry.operations}

    for verb in access.keys() & NEED_LIST:
        access[verb] = _with_list(verb, access, exposure, entry)

    return ReleasedEntity(entry, exposure, access)


@dataclass(frozen=True)
class _SomeRows:
    """A row rule as a boolean rule: whether it may allow any row.

    Tools that share a rule compare equal, so that a listing runs it once.
    """

    entity: Entity
    action: str

    def __call__(self, ctx: Context) -> bool:
        return self.rows(ctx) is not False

    def rows(self, ctx: Context) -> Any:
        return decide(self.entity, self.action, ctx)


@dataclass(frozen=True)
class _ReadAccess(Access):
    """Hands the rule's result to the read, since it can cost as much as a query."""

    rule: _SomeRows

    def check(self, ctx: Context) -> tuple[str | None, Any]:
        rows = passes(self.release_rule, ctx) and evaluate(self.rule.rows, ctx, object)

        if rows is False:
            return "rule", None

        if not holds(self.scopes, ctx):
            return "scopes", None

        # A workload asks again, inside its handoff.
        return None, None if ctx.transport == "workload" else rows


def _access(entity: Entity, entry: Entry, verb: str) -> Access:
    operation = COLLECTION_OPERATIONS[verb]
    action, scope = operation.rule, operation.scope
    declared = entity.declared.access[action]
    default = Scopes.default(f"{entity.declared.kind}:{entity.name}:{scope}")
    scopes, release_rule = entry.scopes.get(verb, default), entry.operations[verb]

    if isinstance(declared, bool):
        return Access(declared, scopes, release_rule)

    kind = _ReadAccess if operation.read_only else Access
    return kind(_SomeRows(entity, action), scopes, release_rule)


def _with_list(
    verb: str, access: Mapping[str, Access], exposure: Exposure, entry: Entry
) -> Access:
    """An export shows rows, and so does grouping by the key."""
    own, listing = access[verb], access.get("list")

    if listing is None:
        return replace(own, release_rule=False)

    covered = _covers(entry.workload.get(verb), entry.workload.get("list"))

    def release_rule(ctx: Context) -> bool:
        return (
            (covered or ctx.transport != "workload")
            # A scope that the tool itself needs is requested, and doesn't hide the
            # tool.
            and (listing.scopes == own.scopes or holds(listing.scopes, ctx))
            and exposure.list_enabled(ctx)
            and passes(listing.release_rule, ctx)
            and passes(own.release_rule, ctx)
        )

    return replace(own, release_rule=release_rule)


def _covers(granted: WorkloadPolicy | None, needed: WorkloadPolicy | None) -> bool:
    """Return whether one tool's workload policy satisfies another's."""
    return (
        granted is not None
        and needed is not None
        and set(needed.capabilities) <= set(granted.capabilities)
        and needed.handoff in (None, granted.handoff)
    )
