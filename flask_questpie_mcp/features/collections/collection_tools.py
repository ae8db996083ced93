"""One tool for each released operation of a collection or a global."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ...context import Context
from ...settings import Settings
from ..operation import Arguments, Operation, Result
from ..results import render, structured
from ..tools import Tool
from .calls import CALLS, check_names, normalize
from .definitions import Offer, define
from .released import ACTIONS, Released, Releases


def crud_tools(releases: Releases, settings: Settings) -> Iterator[Tool]:
    for released in releases.entities.values():
        for verb in released.access:
            yield _tool(releases, released, verb, settings)


def _tool(
    releases: Releases, released: Released, verb: str, settings: Settings
) -> Tool:
    exposure = released.exposure
    entity, fields = exposure.entity, exposure.fields
    everything = Offer(
        released,
        {name: field for name, field in fields.items() if field.read_rule},
        {name: field for name, field in fields.items() if field.write_rule},
        list(exposure.relations),
        [verb for verb, access in released.access.items() if access.rule is not False],
    )
    definition = define(everything, verb)
    required = definition["inputSchema"].get("required", ())
    # Known to every caller alike, so that an error doesn't tell of what is hidden.
    known = [*definition["inputSchema"]["properties"]]
    known += {"list": ["with"], "get": ["with"], "update": ["clear"]}.get(verb, [])
    known, call = list(dict.fromkeys(known)), CALLS[verb]

    def load(arguments: Arguments, ctx: Context) -> Arguments:
        check_names(arguments, known, required)
        return arguments

    def handler(arguments: Arguments, ctx: Context) -> Any:
        view = releases.admitted_view(released, verb, ctx)
        record = call(view, arguments, settings)
        return _Noted(record, " ".join(view.notes))

    return Tool(
        operation=Operation(
            name=definition["name"],
            access=released.access[verb],
            normalize=normalize,
            load=load,
            handler=handler,
            render=_render,
            read_only=ACTIONS[verb][0] == "read",
            workload=released.entry.workload.get(verb),
        ),
        definition=definition,
        tailor=partial(_tailor, releases, everything, verb)
        if _varies(everything, verb)
        else None,
        kind="global" if entity.declared.kind == "globals" else "collection",
        entity=entity.name,
        verb=verb,
    )


class _Noted(dict[str, Any]):
    """A result that is JSON already. It is a dict, as a workload's handoff sees it."""

    def __init__(self, record: Mapping[str, Any], note: str) -> None:
        super().__init__(record)
        self.note = note


def _render(value: Any, settings: Settings) -> Result:
    if isinstance(value, _Noted):
        return structured(value, settings, value.note)

    return render(value, settings)


def _varies(offer: Offer, verb: str) -> bool:
    """Whether two callers who may both use the tool could see it differently."""
    if verb in ("list", "get") and offer.relations:
        return True

    if verb in ("create", "update"):
        return any(callable(field.write_rule) for field in offer.writable.values())

    return offer.released.exposure.always_readable is None and verb != "delete"


def _tailor(
    releases: Releases, everything: Offer, verb: str, ctx: Context
) -> Mapping[str, Any]:
    view = releases.view(everything.released, verb, ctx)
    offer = Offer(
        everything.released,
        view.readable,
        view.writable() if verb in ("create", "update") else {},
        list(view.relations()) if verb in ("list", "get") else (),
        everything.verbs,
    )
    return define(offer, verb)
