"""One tool for each released operation of a collection or a global."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...context import Context
from ...release_operations import COLLECTION_OPERATIONS
from ..operation import Arguments, Operation
from ..tools import Tool
from .calls import check_names, normalize, render_record, run_tool
from .confirmation import confirm
from .released import ReleasedEntity, ReleaseIndex
from .steps import Step
from .tool_definitions import define, describes_fields
from .tool_view import ToolView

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
        if "sort" in declared.arguments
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
            confirm([Step(0, released, verb, arguments)], releases, ctx)

        return arguments

    def handler(arguments: Arguments, ctx: Context, rows: Any = None) -> Any:
        view = releases.view(released, verb, ctx)

        if rows is not None:
            view.assume("read", rows)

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
            workload=released.entry.workload.get(verb),
        ),
        definition=definition,
        definition_for=partial(_definition_for, releases, everything, verb, {})
        if _varies(everything, verb)
        else None,
        kind="global" if entity.declared.kind == "globals" else "collection",
        entity=entity.name,
        verb=verb,
    )


def _varies(shown: ToolView, verb: str) -> bool:
    """Return whether two callers who may both use the tool could see it differently."""
    declared = COLLECTION_OPERATIONS[verb]

    if declared.read_only and shown.relations and verb != "count":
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
