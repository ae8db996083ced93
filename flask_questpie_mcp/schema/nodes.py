"""Build JSON Schema within the portable profile: what every host accepts of a tool.

A host that rejects one tool often disables the whole server. So what some host can't
take goes in the description, such as an ``enum`` of numbers, or a regular expression
that JavaScript can't compile. :func:`portability_problems` lists what is outside the
profile in a finished tool.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import msgspec

from .values import MAX_SAFE_INTEGER, to_json

#: A JSON Schema, or one of its subschemas.
Node: TypeAlias = dict[str, Any]
Direction: TypeAlias = Literal["load", "dump"]
#: The labels of a field's choices, by each choice as text.
Labels: TypeAlias = Mapping[str, str]

#: Below this many nested schemas, an object is described without its fields.
MAX_NESTING = 16

_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}


def types_of(node: Mapping[str, Any]) -> list[str]:
    stated = node.get("type", [])
    return [stated] if isinstance(stated, str) else list(stated)


def pick(mapping: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: mapping[key] for key in keys if key in mapping}


def note(node: Node, sentence: str) -> None:
    """Add a sentence to the description, for a rule that no keyword can express."""
    node["description"] = f"{node.get('description', '')} {sentence}".lstrip()


def describe_labels(labels: Labels) -> str:
    return "; ".join(f"{choice}: {label}" for choice, label in labels.items()) + "."


def add_bound(node: Node, keyword: str, bound: Any, inclusive: bool) -> None:
    """Add a ``minimum`` or ``maximum``. Gemini refuses the exclusive keywords."""
    if abs(bound) == math.inf:
        return

    is_minimum = keyword == "minimum"

    if "integer" in types_of(node) and is_minimum:
        bound = math.ceil(bound) if inclusive else math.floor(bound) + 1
    elif "integer" in types_of(node):
        bound = math.floor(bound) if inclusive else math.ceil(bound) - 1
    elif not inclusive:  # Loading enforces the exact bound.
        note(node, f"{'More' if is_minimum else 'Less'} than {as_number(bound)}.")

    tighten(node, keyword, as_number(bound))


def tighten(node: Node, keyword: str, bound: float) -> None:
    """Set a keyword such as ``minLength``, unless it is already stricter."""
    stricter = max if keyword.startswith("min") else min
    node[keyword] = stricter(bound, node.get(keyword, bound))


def as_number(value: Any) -> int | float:
    return int(value) if value == int(value) else float(value)


def one_of(values: Iterable[Any]) -> Node:
    """Return the node that allows exactly these JSON values."""
    choices = list(values)
    types = sorted({_TYPES.get(type(value), "null") for value in choices})

    if "number" in types and "integer" in types:
        types.remove("integer")

    node: Node = {"type": types[0] if len(types) == 1 else types, "enum": choices}

    if "array" in types:
        node["items"] = {}

    return node if choices else {"not": {}}


def object_schema(properties: Mapping[str, Any], required: list[str]) -> Node:
    return {
        "type": "object",
        "properties": properties,
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }


def tuple_of(items: list[Node]) -> Node:
    distinct = [item for i, item in enumerate(items) if item not in items[:i]]
    node = {
        "type": "array",
        "items": {"anyOf": distinct} if distinct[1:] else next(iter(distinct), {}),
        "minItems": len(items),
        "maxItems": len(items),
    }

    # The two drafts have no keyword for positions in common.
    if distinct[1:]:
        names = (i.get("title") or i.get("format") or _type_name(i) for i in items)
        note(node, f"In order: {', '.join(names)}.")

    return node


def _type_name(node: Node) -> str:
    return " or ".join(types_of(node)) or "anything"


def nullable(node: Node) -> Node:
    if node.keys() & {"anyOf", "oneOf", "const"} or node.get("not") == {}:
        return {"anyOf": [node, {"type": "null"}]}

    node = dict(node)

    if "type" in node and "null" not in types_of(node):
        node["type"] = [*types_of(node), "null"]

    if None not in node.get("enum", [None]):
        node["enum"] = [*node["enum"], None]

    return node


def allow_large_integers(node: Node) -> Node:
    """Allow for a result's integer being too large for JSON, and so a string."""
    if node.get("type") == "integer":
        ends = node.get("enum") or [node.get("minimum"), node.get("maximum")]

        if not all(isinstance(n, int) and abs(n) <= MAX_SAFE_INTEGER for n in ends):
            node = {**node, "type": ["integer", "string"], "pattern": "^-?[0-9]{16,}$"}

        if "enum" in node:
            node["enum"] = to_json(node["enum"])

    return node


def with_references_under(name: str, node: Any, keep: Collection[str] = ()) -> Any:
    """Return a copy whose references still hold once it is the property ``name``.

    :param keep: The keywords that stay at the root, such as ``$defs``.
    """
    if isinstance(node, list):
        return [with_references_under(name, each, keep) for each in node]

    if not isinstance(node, dict):
        return node

    copy = {key: with_references_under(name, each, keep) for key, each in node.items()}

    if isinstance(reference := node.get("$ref"), str):
        start, *steps = reference.split("/")

        if start == "#" and not (steps and steps[0] in keep):
            copy["$ref"] = "/".join(["#/properties", name, *steps])

    return copy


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
#: Under these, allowing more values would change what the parent rejects.
TESTS = ("not", "if")
_HOLDS_SCHEMAS = (
    *_UNIONS,
    *("items", "prefixItems", "additionalProperties", "propertyNames", "contains"),
    *(*TESTS, "then", "else", "additionalItems", "contentSchema"),
)
_MAY_HAVE_ENUM = {"enum", *_HOLDS_NAMED, *_HOLDS_SCHEMAS}
ANNOTATIONS = ("title", "description", "default", "examples", "deprecated")


def portable_enums(node: Node) -> Node:
    """Return a schema in which every ``enum`` holds strings, under ``type: string``.

    Other choices move to the description, so validate against the original.
    """
    if node.keys().isdisjoint(_MAY_HAVE_ENUM):
        return node

    new = map_subschemas(node, portable_enums, TESTS)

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


def map_subschemas(
    node: Node, function: Callable[[Node], Node], but: Collection[str] = ()
) -> Node:
    """Return a copy with the function applied to each direct subschema."""
    new = dict(node)

    for key in node.keys() & _HOLDS_NAMED:
        new[key] = {k: _map_nodes(function, each) for k, each in node[key].items()}

    for key in (node.keys() & _HOLDS_SCHEMAS).difference(but):
        new[key] = _map_nodes(function, node[key])

    return new


def _map_nodes(function: Callable[[Node], Node], value: Any) -> Any:
    """Apply a function to a keyword's subschema, or to each one in its list."""
    if isinstance(value, list):
        return [_map_nodes(function, each) for each in value]

    return function(value) if isinstance(value, dict) else value


def open_objects(root: Node) -> Node:
    """Return a schema in which each object that takes any key says so.

    That is JSON Schema's default, but some hosts close an object that doesn't, and
    their model can then send only ``{}``.
    """
    if root.keys().isdisjoint(_MAY_HAVE_ENUM) and "object" not in types_of(root):
        return root

    def rewrite(node: Node) -> Node:
        new = map_subschemas(node, rewrite)

        if "object" in types_of(node):
            new.setdefault("additionalProperties", True)

        return new

    # Beside this keyword, stating the default would change what is allowed.
    if any("unevaluatedProperties" in node for _, node in _nodes(root, ())):
        return root

    return rewrite(root)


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

    annotations = {key: text.pop(key) for key in ANNOTATIONS if key in text}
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


# The regular expression syntax that means the same in Python and JavaScript.
_ESCAPE = r"\\(?:[dwsnrtfv^$\\.*+?()\[\]{}|/]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})"
_TOKEN = re.compile(
    rf"""
      {_ESCAPE} | \\[DWSbAZ]
    | \[ \^? (?: {_ESCAPE} | \\[-DWS] | [^\\\[\]] )+ \]
    | \( (?: \?[:=!] | (?!\?) )
    | (?: [*+?] | \{{ [0-9]+ (?: ,[0-9]* )? \}} ) (?!\+)
    | [^\\\[\]{{}}(*+?]
    """,
    re.VERBOSE,
)
_ANCHORS = {r"\A": "^", r"\Z": "$"}


def describe_regex(node: Node, regex: re.Pattern[Any], direction: Direction) -> None:
    """Add a Python expression that a value must match from its start."""
    tokens = None

    if isinstance(regex.pattern, str) and not regex.flags & ~(re.UNICODE | re.ASCII):
        tokens = _portable_tokens(regex.pattern)

    if tokens is None:
        note(node, f"Matches Python's {regex!r}.")
    elif "|" in tokens:
        _add(node, f"^(?:{''.join(tokens)})", direction)
    else:
        _add(node, f"^{''.join(tokens).removeprefix('^')}", direction)


def describe_pattern(node: Node, pattern: str, direction: Direction) -> None:
    """Add an expression that may match anywhere, as JSON Schema's does."""
    if (tokens := _portable_tokens(pattern)) is None:
        note(node, f"Matches {pattern}")
    else:
        _add(node, "".join(tokens), direction)


def _add(node: Node, pattern: str, direction: Direction) -> None:
    # Hosts check results, and their '\w' covers only ASCII, not every script.
    if direction == "dump" and re.search(r"\\[dwsbDWS]", pattern):
        note(node, f"Matches {pattern}")
    elif "pattern" in node:
        node.setdefault("allOf", []).append({"pattern": pattern})
    else:
        node["pattern"] = pattern


def _portable_tokens(pattern: str) -> list[str] | None:
    """Return the pattern's parts as JavaScript writes them, if it has them all."""
    tokens = _TOKEN.findall(pattern)

    if "".join(tokens) != pattern or _repeats_a_lookahead(tokens):
        return None

    return [_ANCHORS.get(token, token) for token in tokens]


def _repeats_a_lookahead(tokens: list[str]) -> bool:
    opened = []

    for token, following in pairwise(tokens):
        if token.startswith("("):
            opened.append(token)
        elif token == ")" and opened.pop() in ("(?=", "(?!") and following[0] in "*+?{":
            return True

    return False
