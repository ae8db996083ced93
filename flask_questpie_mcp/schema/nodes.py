"""Small functions on JSON Schema nodes, which every kind of schema shares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

#: A JSON Schema, or one of its subschemas.
Node: TypeAlias = dict[str, Any]
Direction: TypeAlias = Literal["load", "dump"]
#: The labels of a field's choices, by each choice as text.
Labels: TypeAlias = Mapping[str, str]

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


def note(node: Node, sentence: str) -> None:
    """Add a sentence to the description, for a rule that no keyword can express."""
    node["description"] = f"{node.get('description', '')} {sentence}".lstrip()


def describe_labels(labels: Labels) -> str:
    return "; ".join(f"{choice}: {label}" for choice, label in labels.items()) + "."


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
