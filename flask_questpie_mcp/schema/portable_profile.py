"""The portable profile: what every host accepts of a tool.

A host that rejects one tool often disables the whole server.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from .json_values import to_json
from .schema_nodes import Node, note, one_of, types_of

MAX_SCHEMA_BYTES = 5000
MAX_DESCRIPTION = 2048

_TOOL_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
_ARGUMENT_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_UNIONS = ("anyOf", "oneOf", "allOf")
_REFUSED = {
    "$schema": "leave it out",
    "$ref": "write the definition in its place",
    "prefixItems": "use one schema for 'items'",
    "exclusiveMinimum": "use 'minimum'",
    "exclusiveMaximum": "use 'maximum'",
}
_HOLDS_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_HOLDS_SCHEMAS = (
    *_UNIONS,
    *("items", "prefixItems", "additionalProperties", "propertyNames", "contains"),
    *("not", "if", "then", "else"),
)
_MAY_HAVE_ENUM = {"enum", *_HOLDS_NAMED, *_HOLDS_SCHEMAS}
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated")


def portable_enums(node: Node) -> Node:
    """Return a schema in which every ``enum`` holds strings, under ``type: string``.

    Other choices move to the description, so validate against the original.
    """
    if node.keys().isdisjoint(_MAY_HAVE_ENUM):
        return node

    new = dict(node)

    for keyword in _HOLDS_NAMED:
        if keyword in node:
            new[keyword] = {k: _portable(each) for k, each in node[keyword].items()}

    # Under 'not' and 'if', allowing more values would change what the parent rejects.
    for keyword in (node.keys() & _HOLDS_SCHEMAS) - {"not", "if"}:
        new[keyword] = _portable(node[keyword])

    # Alternatives that differed only in their choices now overlap.
    if new.get("oneOf") != node.get("oneOf") and "anyOf" not in new:
        new["anyOf"] = new.pop("oneOf")

    if isinstance(excluded := node.get("not"), dict) and excluded.keys() == {"enum"}:
        if _all_text(excluded["enum"]):
            new["not"] = {"type": "string", **excluded}
        else:
            del new["not"]
            note(new, f"Not one of: {_list_choices(excluded['enum'])}.")

    return _rewrite_enum(new) if "enum" in new and not _is_portable_enum(new) else new


def _portable(value: Any) -> Any:
    if isinstance(value, list):
        return [_portable(each) for each in value]

    return portable_enums(value) if isinstance(value, dict) else value


def _is_portable_enum(node: Node) -> bool:
    return node.get("type") == "string" and _all_text(node["enum"])


def _all_text(choices: list[Any]) -> bool:
    return all(isinstance(choice, str) for choice in choices)


def _rewrite_enum(node: Node) -> Node:
    node = one_of(node["enum"]) | node
    choices = [choice for choice in node["enum"] if choice is not None]
    types = types_of(node)

    if "string" not in types or not choices or not _all_text(choices):
        note(node, f"One of: {_list_choices(choices or node['enum'])}.")
        del node["enum"]
        return node

    text = node | {"type": "string", "enum": choices}

    if "null" not in types or None not in node["enum"]:
        return text

    annotations = {key: text.pop(key) for key in _ANNOTATIONS if key in text}
    return {"anyOf": [text, {"type": "null"}], **annotations}


def _list_choices(choices: list[Any]) -> str:
    return ", ".join(
        msgspec.json.encode(choice, enc_hook=to_json).decode() for choice in choices
    )


def portability_problems(definition: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each thing in a listed tool that some host rejects."""
    problems = []

    if not _TOOL_NAME.fullmatch(definition["name"]):
        problems.append(
            "The name should be up to 40 lowercase letters, digits and underscores,"
            " starting with a letter."
        )

    if len(definition.get("description") or "") >= MAX_DESCRIPTION:
        problems.append(
            f"The description should be under {MAX_DESCRIPTION} characters, or some"
            " hosts cut it."
        )

    for side in ("input", "output"):
        if (schema := definition.get(f"{side}Schema")) is not None:
            problems += [f"The {side} schema {p}." for p in _problems(schema, side)]

    return problems


def _problems(root: Node, side: str) -> Iterator[str]:
    if root.get("type") != "object" or "properties" not in root:
        yield "should be an object with 'properties'"

    for keyword in _UNIONS:
        if keyword in root:
            yield f"has {keyword!r} at its root, which some hosts refuse"

    if (size := len(msgspec.json.encode(root, enc_hook=to_json))) >= MAX_SCHEMA_BYTES:
        yield f"takes {size} bytes, and should be under {MAX_SCHEMA_BYTES}"

    for path, node in _nodes(root, ()):
        place = f"at {'.'.join(path)!r}" if path else "at its root"

        for keyword, fix in _REFUSED.items():
            if keyword in node:
                yield f"has {keyword!r} {place}, which some hosts refuse: {fix}"

        if "enum" in node and not _is_portable_enum(node):
            yield (
                f"has an 'enum' {place} that some hosts refuse: list only strings,"
                " under 'type': 'string', and put other choices in the description"
            )

        if isinstance(node.get("items"), list):
            yield f"has a list for 'items' {place}: use one schema"
        elif "array" in types_of(node) and "items" not in node:
            yield f"has an array without 'items' {place}"

        for name in node.get("properties", ()) if side == "input" else ():
            if not _ARGUMENT_NAME.fullmatch(name):
                yield (
                    f"has the argument {name!r}, whose name should be up to 64 letters,"
                    " digits and underscores, not starting with a digit"
                )


def _nodes(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Node]]:
    if isinstance(node, list):
        for each in node:
            yield from _nodes(each, path)
    elif isinstance(node, dict):
        yield path, node

        for keyword in _HOLDS_NAMED:
            for name, each in node.get(keyword, {}).items():
                yield from _nodes(each, (*path, name))

        for keyword in _HOLDS_SCHEMAS:
            yield from _nodes(node.get(keyword), path)
