"""The generated tools as ``tools/list`` shows them.

Every word here is sent with every request that a model makes, for each collection, so
only one tool of a collection explains each thing, and the others refer to it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import msgspec

from ...data.mapping.fields import Field
from ...release_operations import COLLECTION_OPERATIONS, tool_name
from ...schema.json_values import encode_text
from ..handlers import docstring
from .input_schemas import input_schema
from .released import ReleasedEntity
from .tool_view import ToolView

# Some hosts truncate longer descriptions.
_MAX_DESCRIPTION = 2_000

# A catalog has a hard limit, so foreign keys' targets get a budget: a few bytes in the
# tool that lists the fields, and a share of the size of the collection's tools.
_TARGET_BYTES = {"list": 40, "count": 25, "get": 7}
_TARGET_SHARE = 0.019

#: The first of these that is released describes the fields. Tools that return records
#: come first.
_DESCRIBING = sorted(
    COLLECTION_OPERATIONS,
    key=lambda verb: "columns" not in COLLECTION_OPERATIONS[verb].arguments,
)


def about(released: ReleasedEntity) -> str | None:
    """Return the description from the config, the declaration or the model."""
    entity = released.exposure.entity
    written = docstring(entity.model) or ""

    # A dataclass is given its signature as a docstring, hidden fields and all.
    if written.startswith(f"{entity.model.__name__}("):
        written = ""

    summary = " ".join(written.partition("\n\n")[0].split())
    return released.entry.description or entity.declared.description or summary or None


def define(shown: ToolView, verb: str) -> dict[str, Any]:
    if shown.references:
        shown = dataclasses.replace(shown, references=_targets_that_fit(shown, verb))

    return {
        "name": tool_name(shown.entity.name, verb),
        "description": _description(shown, verb),
        "inputSchema": input_schema(shown, verb),
        "annotations": COLLECTION_OPERATIONS[verb].annotations,
    }


def _targets_that_fit(shown: ToolView, verb: str) -> dict[str, str]:
    """Return the foreign keys whose targets there is room to name, shortest first."""
    bare = dataclasses.replace(shown, references={})
    tools = [define(bare, each) for each in shown.verbs]
    size = len(msgspec.json.encode(tools, enc_hook=encode_text))
    room, kept = _TARGET_BYTES.get(verb, 0) + size * _TARGET_SHARE, {}

    for name, target in sorted(shown.references.items(), key=lambda item: len(item[1])):
        room -= len(_type_and_target(shown.readable[name], target).encode())
        room += len(_type_name(shown.readable[name]))

        if room >= 0:
            kept[name] = target

    return kept


def describes_fields(shown: ToolView, verb: str) -> bool:
    return verb == _first_verb(shown, verb) and COLLECTION_OPERATIONS[verb].read_only


def _first_verb(shown: ToolView, default: str) -> str:
    return next((each for each in _DESCRIBING if each in shown.verbs), default)


def _description(shown: ToolView, verb: str) -> str:
    entity = shown.entity
    name, single = entity.name, entity.declared.kind == "globals"
    record = name if single else f"a record of {name}"
    declared = COLLECTION_OPERATIONS[verb]
    text = declared.summary.format(name=name, record=record)

    if verb in (_first_verb(shown, verb), "create") and (
        summary := about(shown.released)
    ):
        text = f"{text} {summary}"

    if verb == "aggregate":
        text += f" Fields are as in {tool_name(name, 'list')}.{_paths(shown)}"

    if describes_fields(shown, verb) and shown.readable:
        listed = f"{text}\nFields: {_fields(shown, comments=True)}"
        brief = f"{text}\nFields: {_fields(shown, comments=False)}"
        text = listed if len(listed) <= _MAX_DESCRIPTION else brief

    return text if len(text) <= _MAX_DESCRIPTION else f"{text[:_MAX_DESCRIPTION]}..."


def _paths(shown: ToolView) -> str:
    relations = shown.released.exposure.relations
    to_one = [f"{n} ({far})" for n, far in shown.paths.items() if not relations[n].many]

    if not to_one:
        return ""

    return (
        ' A field may be a path through relations to one, as "a.b.field". Here:'
        f" {', '.join(to_one)}."
    )


def _fields(shown: ToolView, comments: bool) -> str:
    entries = []

    for name, field in shown.readable.items():
        entry = f"{name} ({_type_and_target(field, shown.references.get(name))})"

        if comments and field.description:
            entry += f" {field.description.rstrip('.')}"

        entries.append(entry)

    return "; ".join(entries) + "."


def _type_and_target(field: Field, target: str | None) -> str:
    name = _type_name(field)

    if target is None:
        return name

    # A key is an integer unless it says otherwise.
    return target if name == "integer" else f"{name}, {target}"


def _type_name(field: Field) -> str:
    kind, stated = field.kind, field.json_schema.get("enum")

    if field.parser is not None and stated:
        return "|".join(str(choice) for choice in stated if choice is not None)

    return kind.name.replace("enum", "|".join(kind.choices))
