"""Make the JSON Schema from another library work like our own.

:func:`inline` rewrites it for the portable profile. :func:`generated_coercer` gives its
values the coercion that marshmallow fields of the same types get.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from marshmallow import fields

from .coercion import (
    COERCER,
    MAX_PROBLEMS,
    Coercer,
    Path,
    Problems,
    is_numeric,
    json_schema_coercer,
    parse_integer,
    parse_number,
    parsing,
    spell_float,
    spell_integer,
    unknown_field,
)
from .marshmallow.coercion import temporal_coercer
from .nodes import (
    ANNOTATIONS,
    MAX_NESTING,
    TESTS,
    Direction,
    Node,
    add_bound,
    allow_large_integers,
    describe_pattern,
    map_subschemas,
    note,
    nullable,
    one_of,
    tuple_of,
    types_of,
)

_FORMATS = ("date", "date-time", "duration", "uuid")
#: Libraries allow more than hosts do in these formats, so a result can't promise them.
_INPUT_FORMATS = ("email", "uri", "ipv4", "ipv6")
_DROPPED = {COERCER, "$defs", "$schema", "discriminator", "readOnly", "writeOnly"}
_integer = parsing(parse_integer, spell_integer, is_numeric)
_number = parsing(parse_number, spell_float, is_numeric)
_datetime = temporal_coercer(fields.DateTime(), misreads=lambda value: True)


def inline(root: Node, direction: Direction) -> Node:
    """Return the schema with its ``$defs`` written in place, in portable keywords."""

    def rewrite(node: Node, within: tuple[str, ...]) -> Node:
        if "$ref" in node:
            name = node["$ref"].rpartition("/")[2]
            target = root["$defs"][name]
            rest = {key: value for key, value in node.items() if key != "$ref"}

            if name in within or len(within) >= MAX_NESTING:
                return {"type": "object"} if target.get("type") == "object" else {}

            # The name of a class is no title for the field that holds it.
            if target.get("title") == name:
                target = {k: v for k, v in target.items() if k != "title"}

            return rewrite(target | rest, (*within, name))

        kept = {key: value for key, value in node.items() if key not in _DROPPED}
        node = map_subschemas(kept, lambda each: rewrite(each, within), TESTS)
        return _join_alternatives(_portable_keywords(node, direction), direction)

    return rewrite(root, ())


def _portable_keywords(node: Node, direction: Direction) -> Node:
    if "const" in node:
        node["enum"] = [node.pop("const")]

    if "enum" in node:
        node = one_of(node["enum"]) | node

    if node.get("default") is None or direction == "dump":
        node.pop("default", None)

    if node.get("format") not in _FORMATS:
        if direction == "dump" or node.get("format") not in _INPUT_FORMATS:
            node.pop("format", None)

    if pattern := node.pop("pattern", None):
        describe_pattern(node, pattern, direction)

    if positions := node.pop("prefixItems", None):
        rest = [node["items"]] if isinstance(node.get("items"), dict) else []
        described = tuple_of([*positions, *rest])
        node["items"] = described["items"]

        if "description" in described:
            note(node, described["description"])
    elif "array" in types_of(node):
        node.setdefault("items", {})

    for keyword in ("minimum", "maximum"):
        if (bound := node.pop(f"exclusive{keyword.title()}", None)) is not None:
            add_bound(node, keyword, bound, inclusive=False)

    return allow_large_integers(node) if direction == "dump" else node


def _join_alternatives(node: Node, direction: Direction) -> Node:
    """Write an optional value as a list of types, which forms and prompts read."""
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")

    others = [each for each in node.get("anyOf", ()) if each != {"type": "null"}]

    if len(others) == 1:
        optional = len(node.pop("anyOf")) > 1
        only = others[0]

        if "description" in node and "description" in only:
            note(node, only["description"])

        node = only | node
        # Clients drop a tool whose mirrored argument has more than one type.
        typed = node.keys() - set(ANNOTATIONS) and "x-mcp-header" not in node
        return nullable(node) if optional and typed else node

    # Among alternatives, a naive datetime is not found and given its offset.
    for each in others if direction == "dump" else ():
        each.pop("format", None)

    return node


def generated_coercer(root: Node) -> Coercer:
    return json_schema_coercer(_with_coercers(root))


def _with_coercers(node: Node) -> Node:
    node = map_subschemas(node, _with_coercers)
    types = set(types_of(node)) - {"null"}

    # Not every library refuses an unknown name itself, and none suggests another.
    if node.get("additionalProperties") is False and "patternProperties" not in node:
        node["additionalProperties"] = {COERCER: _unknown(node.get("properties", ()))}
    elif types == {"integer"}:
        node.setdefault(COERCER, _integer)
    elif types == {"number"}:
        node.setdefault(COERCER, _number)
    elif node.get("format") == "date-time":
        node.setdefault(COERCER, _datetime)

    return node


def _unknown(known: Collection[str]) -> Coercer:
    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        if len(problems) <= MAX_PROBLEMS:
            problems.append((path, unknown_field(path[-1], known)))

        return value

    return coerce
