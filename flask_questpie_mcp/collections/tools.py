"""Build the tools for an app's released collections and globals.

Start at :func:`build_toolset`. Each released operation has a *single* tool. Under
``MCP_SHARED_TOOLS``, tools that take the collection as an argument are listed in their
place. Those name no collection, so their size doesn't grow with the app.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..config import Settings
from ..context import Context
from ..db.tables import Tables
from ..operation import Arguments, Operation, Tool
from ..release import COLLECTION_OPERATIONS, shared_tool_name
from ..schema.nodes import object_schema, open_objects
from .api import dispatch
from .batch import LINKS, WRITES, Step, confirm, normalize_batch, run_batch
from .calls import (
    Caller,
    check_names,
    members_for,
    normalize,
    render_record,
    run_tool,
    shared_tool,
)
from .definitions import (
    READS,
    ToolView,
    array_of,
    define,
    describes_fields,
    filter_syntax,
    input_schema,
    title,
)
from .describe import describe_tool
from .released import ReleasedEntity, ReleaseIndex
from .write_many import linkable_relations


@dataclass(frozen=True)
class Toolset:
    listed: list[Tool]
    #: The single tools that shared tools replace, and run as their members.
    replaced: list[Tool]


def build_toolset(releases: ReleaseIndex, tables: Tables) -> Toolset:
    settings = releases.settings
    listed, replaced = list[Tool](), list[Tool]()

    for entity, released in releases.entities.items():
        tools = {
            verb: single_tool(releases, released, verb) for verb in released.access
        }

        if entity.declared.kind == "globals":
            listed += tools.values()
        else:
            releases.tools[entity.name] = tools
            (replaced if settings.shared_tools else listed).extend(tools.values())

    if settings.shared_tools and members_for(releases, COLLECTION_OPERATIONS):
        listed += [describe_tool(releases), *read_tools(releases)]

    has_steps = settings.shared_tools or settings.batch_writes

    if has_steps and members_for(releases, WRITES):
        listed.append(write_tool(releases, tables))

    return Toolset(listed, replaced)


#: How many variants of one tool's definition are cached.
_MAX_DEFINITIONS = 16


def single_tool(releases: ReleaseIndex, released: ReleasedEntity, verb: str) -> Tool:
    exposure, declared = released.exposure, COLLECTION_OPERATIONS[verb]
    entity, fields = exposure.entity, exposure.fields
    everything = ToolView(
        released,
        {name: field for name, field in fields.items() if field.read_rule},
        {name: field for name, field in fields.items() if field.write_rule},
        list(exposure.relations),
        [verb for verb, access in released.access.items() if access.rule is not False],
        {name: each.target.name for name, each in exposure.relations.items()}
        if "where" in declared.arguments
        else {},
    )
    definition = define(everything, verb)
    required = definition["inputSchema"].get("required", ())
    # The same for every caller, so that an error reveals nothing hidden.
    known = [*definition["inputSchema"]["properties"]]
    known += [name for name in declared.arguments if name in ("with", "clear")]

    if not any(
        fields[n].read_rule is True for n in fields.keys() & entity.declared.search
    ):
        known = [name for name in known if name != "search"]

    known = list(dict.fromkeys(known))

    def load(arguments: Arguments, ctx: Context) -> Arguments:
        # The operation decides whether this caller may search.
        searching = "search" in arguments and "search" in declared.arguments
        check_names(arguments, [*known, "search"] if searching else known, required)

        if not declared.read_only:
            confirm([Step(0, released, verb, arguments)], ctx)

        return arguments

    def handler(arguments: Arguments, ctx: Context, rows: Any = None) -> Any:
        view = releases.view(released, verb, ctx)

        if rows is not None:
            view.assume("read", rows)

        if verb == "export":  # Its result is a link, and no record.
            return dispatch(view, verb, **arguments)

        return run_tool(view, verb, arguments, releases.settings)

    return Tool(
        operation=Operation(
            name=definition["name"],
            access=released.access[verb],
            normalize=normalize,
            load=load,
            handler=handler,
            render=render_record,
            read_only=declared.read_only,
            workload=None if verb == "export" else released.entry.workload.get(verb),
        ),
        definition=definition,
        definition_for=partial(_definition_for, releases, everything, verb, {})
        if _varies(everything, verb)
        else None,
        kind="global" if entity.declared.kind == "globals" else "collection",
        entity=entity.name,
        verb=verb,
        gives_link=verb == "export",
    )


def _varies(shown: ToolView, verb: str) -> bool:
    """Return whether two callers who may both use the tool could see it differently."""
    declared = COLLECTION_OPERATIONS[verb]

    if declared.read_only and shown.relations:
        return True

    if describes_fields(shown, verb) and shown.entity.references:
        return True

    if "data" in declared.arguments:
        return any(callable(field.write_rule) for field in shown.writable.values())

    return shown.released.exposure.always_readable is None and declared.read_only


def _definition_for(
    releases: ReleaseIndex,
    everything: ToolView,
    verb: str,
    kept: dict[Any, Mapping[str, Any]],
    ctx: Context,
) -> Mapping[str, Any]:
    view = releases.view(everything.released, verb, ctx)
    arguments = COLLECTION_OPERATIONS[verb].arguments
    shown = ToolView(
        everything.released,
        view.readable,
        view.writable() if "data" in arguments else {},
        list(view.relations()) if "with" in arguments else (),
        everything.verbs,
        {name: far.entity.name for name, (_, far) in view.relations("list").items()}
        if everything.paths
        else {},
        view.references() if describes_fields(everything, verb) else {},
    )
    names = (shown.readable, shown.writable, shown.relations, shown.paths)
    key = (*map(tuple, names), *shown.references.items())

    if (definition := kept.get(key)) is None:
        if len(kept) >= _MAX_DEFINITIONS:
            kept.clear()

        definition = kept[key] = define(shown, verb)

    return definition


KEY_SCHEMA = {"anyOf": [{"type": "integer"}, {"type": "string"}, {"type": "object"}]}

# Past these, the names would make some hosts cut the description or strip the schema.
_MAX_NAMES_LENGTH = 2_000
_MAX_LINKS_LENGTH = 800


def write_tool(releases: ReleaseIndex, tables: Tables) -> Tool:
    everything = {
        name: list(releases.named(name).exposure.entity.declared.linkable)
        for name, tools in releases.tools.items()
        if tools.keys() & set(WRITES)
    }
    tool = shared_tool(
        releases,
        "write",
        members=members_for(releases, WRITES),
        definition=_define_write(releases, everything),
        handler=partial(run_batch, tables),
        normalize=normalize_batch,
    )

    if releases.settings.shared_tools:
        return tool

    return replace(tool, definition_for=partial(_write_definition_for, releases))


def _write_definition_for(releases: ReleaseIndex, ctx: Context) -> Mapping[str, Any]:
    caller = Caller(releases, ctx)
    links = {
        name: list(
            linkable_relations(releases.view(releases.named(name), "update", ctx))
        )
        if caller.can_use(releases.tools[name].get("update"))
        else []
        for name in caller.collections(WRITES)
    }
    return _define_write(releases, links)


def _define_write(
    releases: ReleaseIndex, links: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """:param links: The collections that can be written, with linkable relations."""
    settings = releases.settings
    is_batch, is_shared = settings.batch_writes, settings.shared_tools
    relations = [f"{each} of {name}" for name in links for each in links[name]]
    has_links = is_batch and (is_shared or bool(relations))
    fields = "collections_describe" if is_shared else "<collection>_create and _update"
    operations = WRITES + LINKS if has_links else WRITES
    step: dict[str, Any] = {
        "collection": {"type": "string"},
        "operation": {"type": "string", "enum": list(operations)},
        "id": KEY_SCHEMA | {"description": "The record's key. Not for create."},
        "data": {
            "type": "object",
            "description": f"For create and update: values, not formulas, for the"
            f" fields in {fields}. Those left out or null stay as they are.",
        },
        "clear": array_of({"type": "string"}, "For update: fields to set to null."),
        "expected_version": {
            "anyOf": KEY_SCHEMA["anyOf"][:2],
            "description": "If the collection has versions: the one you last read.",
        },
    }
    steps = {"type": "array", "items": object_schema(step, ["collection", "operation"])}
    properties: dict[str, Any] = {"steps": steps}

    if not is_shared and links and len('","'.join(links)) <= _MAX_NAMES_LENGTH:
        step["collection"]["enum"] = list(links)

    if has_links:
        step["relation"] = {"type": "string", "description": "For link and unlink."}
        step["ids"] = array_of(KEY_SCHEMA, "For link and unlink: the related keys.")

    if is_batch:
        description = _batch_description(settings, has_links, relations)
        step["where"] = {
            "type": "object",
            "description": "For update and delete, in place of id: every record that"
            f" matches. {filter_syntax()} A field may be rel.field.",
        }
        step["expected_count"] = {
            "type": "integer",
            "description": "Required with where: how many match. Count them first.",
        }
        properties["idempotency_key"] = {
            "type": "string",
            "description": "A new, unique text. Retrying the same steps with it within"
            " a day returns the first result and writes nothing.",
        }
    else:
        description = "Create, update or delete one record. Give exactly one step."
        properties["steps"] = steps | {"maxItems": 1}

    if any(releases.named(name).exposure.entity.declared.confirm for name in links):
        description += " Asks the user for approval of some changes first."

    return {
        "name": "collections_write",
        "title": title("collections", "write"),
        "description": description,
        "inputSchema": open_objects(object_schema(properties, ["steps"])),
        "annotations": {
            "readOnlyHint": False,
            "destructiveHint": True,
            "openWorldHint": False,
        },
    }


def _batch_description(
    settings: Settings, has_links: bool, relations: Sequence[str]
) -> str:
    text = (
        "Create, update and delete records in one transaction: all steps are stored,"
        f" or none. At most {settings.max_write_rows} records in a call. In place of a"
        ' key or foreign key, {"step": 0} is the key of the record that the first step'
        ' created: {"collection": "lines", "operation": "create", "data": {"order_id":'
        ' {"step": 0}}}. Returns each step\'s id, or its count for where.'
    )

    if not has_links:
        return text

    text += " link and unlink add and remove the records in ids, in a relation of id"

    if settings.shared_tools:
        return f"{text}. collections_describe marks such relations linkable."

    listed = ", ".join(relations)

    if len(listed) > _MAX_LINKS_LENGTH:
        return f"{text}."

    return f"{text}. The relations are: {listed}."


_PATHS = (
    'A field may be a path through relations to one record, as "album.artist.name". In'
    " where, a relation to many takes {rel: {some|none|every: {..}}}."
)
#: The arguments whose schemas depend on the collection. The rest are the single tool's.
_GENERIC: Mapping[str, Mapping[str, Any]] = {
    "id": KEY_SCHEMA | {"description": "The record's key; an object if it has parts."},
    "with": array_of({"type": "string"}, "Relations whose records to add."),
    "search": {
        "type": "string",
        "description": "Words to find, if the collection has search fields.",
    },
}


def read_tools(releases: ReleaseIndex) -> Iterator[Tool]:
    for verb in READS:
        if members := members_for(releases, [verb]):
            yield shared_tool(
                releases,
                verb,
                members=members,
                definition=_define_read(releases, members, verb),
                handler=partial(_run, verb),
                normalize=normalize,
            )


def _run(verb: str, caller: Caller, given: Arguments) -> Any:
    arguments = dict(given)
    tool = caller.require(arguments.pop("collection", None), verb)
    loaded = tool.operation.load(arguments, caller.ctx)
    return caller.invoke(tool, tool.operation.handler, loaded)


def _define_read(
    releases: ReleaseIndex, tools: list[Tool], verb: str
) -> dict[str, Any]:
    declared = COLLECTION_OPERATIONS[verb]
    # Any member will do: with no fields or relations, nothing of its own is left.
    blank = ToolView(releases.named(str(tools[0].entity)), {}, {}, (), [verb])
    schema = input_schema(blank, verb)
    used = {name for t in tools for name in t.definition["inputSchema"]["properties"]}
    generic = {name: open_objects(dict(each)) for name, each in _GENERIC.items()}
    known = schema["properties"] | generic
    properties = {name: known[name] for name in declared.arguments if name in used}
    summary = declared.summary.format(name="records", record="a record")

    if "where" in properties:
        summary += f" {_PATHS}"

    return {
        "name": shared_tool_name(verb),
        "title": title("collections", verb),
        "description": f"{summary} collections_describe has the names to use.",
        "inputSchema": schema
        | {
            "properties": {"collection": {"type": "string"}, **properties},
            "required": ["collection", *schema.get("required", ())],
        },
        "annotations": declared.annotations,
    }
