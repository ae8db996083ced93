"""Describe a collection to one caller, naming only what they may use.

``collections_describe`` replaces the single tools' definitions under
``MCP_SHARED_TOOLS``. The ``questpie://schema/`` resources describe what a caller can
reach.

It gives the ``key``, ``fields``, ``relations``, ``search`` fields and ``version``. A
field has its ``type``, ``description``, ``nullable``, ``writable``, ``required``,
``writeOnly``, ``schema``, ``operators`` and ``references``, less those that are false
or empty. A relation has its ``collection``, ``many`` and ``linkable``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from ..auth.rules import Access
from ..config import Settings
from ..context import Context
from ..handlers.resources import Resource, resource
from ..operation import Arguments, MemberDenied, Tool, ToolFlags, without_none
from ..release import COLLECTION_OPERATIONS, Scopes, shared_tool_name
from .access import CallerView
from .calls import Caller, check_names, members_for, shared_tool
from .definitions import READS, about, title
from .errors import read_names, unknown
from .fields import Field
from .released import ReleaseIndex
from .write_many import linkable_relations
from .write_values import clearable

_DEFINITION = {
    "name": "collections_describe",
    "title": title("collections", "describe"),
    "description": (
        "Start here. With no names, list the collections that you can use. With names,"
        " give their fields, relations and operations, for the other collections_"
        " tools."
    ),
    "inputSchema": {
        "type": "object",
        "properties": {"names": {"type": "array", "items": {"type": "string"}}},
        "additionalProperties": False,
    },
    "annotations": COLLECTION_OPERATIONS["get"].annotations,
}


def describe_tool(releases: ReleaseIndex) -> Tool:
    members = members_for(releases, COLLECTION_OPERATIONS)
    return shared_tool(
        releases, "describe", members=members, definition=_DEFINITION, handler=_run
    )


def describe(view: CallerView, verbs: Collection[str], brief: bool) -> dict[str, Any]:
    """Return the fields and relations, for a caller who may use these operations."""
    reads, queried = not set(READS).isdisjoint(verbs), _any_takes("where", verbs)
    readable = view.readable if reads else {}
    writable = view.writable() if _any_takes("data", verbs) else {}
    references = view.references() if reads else {}
    relations = view.relations() if reads else {}
    key = [field.name for field in view.entity.key]
    search = [field.name for field in view.searchable()]
    fields = {}

    for name, field in ({**readable, **writable} if brief else readable).items():
        facts = without_none(
            type=field.kind.name,
            description=field.description,
            references=references.get(name),
            schema=field.json_schema,
            nullable=field.nullable if name in readable else clearable(field),
            writable=name in writable,
            required=field.required if name in writable else None,
            operators=list(field.operators) if queried else None,
            sortable=field.sortable if queried else None,
        )
        fields[name] = _in_brief(facts, field, name in readable) if brief else facts

    return without_none(
        key=key if view.entity.declared.kind == "collections" else None,
        fields=fields,
        search=search if search and _any_takes("search", verbs) else None,
        relations={
            name: {"collection": target.entity.name, "many": relation.many}
            for name, (relation, target) in relations.items()
        },
    )


def _in_brief(facts: dict[str, Any], field: Field, readable: bool) -> dict[str, Any]:
    """Leave out what is false, and what the field's type implies."""
    is_opaque = readable and "eq" not in field.operators
    has_schema = facts["writable"] or "enum" in field.json_schema
    facts = facts | {
        "schema": has_schema and field.json_schema,
        "operators": is_opaque and list(field.operators),
        "sortable": False,
        "writeOnly": not readable,
    }
    return {name: value for name, value in facts.items() if value is not False}


def _any_takes(argument: str, verbs: Collection[str]) -> bool:
    return any(argument in COLLECTION_OPERATIONS[verb].arguments for verb in verbs)


def _run(caller: Caller, arguments: Arguments) -> dict[str, Any]:
    check_names(arguments, ["names"], ())
    names = read_names(arguments.get("names"), "names")

    if not names:
        index = caller.collections(COLLECTION_OPERATIONS)
        return {"collections": [_summary(caller, name) for name in index]}

    for name in names:
        if not caller.operations(name):
            known = caller.collections(COLLECTION_OPERATIONS)
            raise MemberDenied(unknown("collection", name, known, "names"), ())

    return {"collections": [_details(caller, name) for name in names]}


def _summary(caller: Caller, name: str) -> dict[str, Any]:
    return without_none(
        name=name,
        description=about(caller.releases.named(name)),
        operations=caller.operations(name),
    )


def _details(caller: Caller, name: str) -> dict[str, Any]:
    releases, verbs = caller.releases, caller.operations(name)
    view = releases.view(releases.named(name), verbs[0], caller.ctx)
    described = _summary(caller, name) | describe(view, verbs, brief=True)

    if releases.settings.batch_writes and "update" in verbs:
        for each in linkable_relations(view):
            described["relations"].setdefault(each, {"many": True})["linkable"] = True

    if view.entity.version is not None and _any_takes("expected_version", verbs):
        described["version"] = view.entity.version.name

    return described


_READS = {"execute", *READS}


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
