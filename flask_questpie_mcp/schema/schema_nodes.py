"""Small functions on JSON Schema nodes, which every kind of schema shares."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from .json_values import MAX_SAFE_INTEGER, to_json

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
