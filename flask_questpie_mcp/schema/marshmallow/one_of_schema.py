"""Support for marshmallow-oneofschema, whose ``OneOfSchema`` picks a schema by type."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

from marshmallow import Schema

from ...errors import ConfigurationError
from ..coercion import Coercer, Path, Problems, decoded, unchanged
from ..json_values import to_json
from ..schema_nodes import Node, note, one_of

T = TypeVar("T")


def variants(schema: Schema) -> dict[Any, Schema]:
    """Return the schemas of a ``OneOfSchema`` by type name. Others have none."""
    choices = getattr(schema, "type_schemas", {}) if type_field(schema) else {}
    return {
        name: each if isinstance(each, Schema) else each()
        for name, each in choices.items()
    }


def type_field(schema: Schema) -> str:
    """Return the key that selects a ``OneOfSchema``'s variant, or ``""``."""
    return getattr(schema, "type_field", "") if hasattr(schema, "type_schemas") else ""


def select_variant(options: Mapping[Any, T], key: str, value: Any) -> T | None:
    """Return the option that a JSON object names under ``key``, if any."""
    name = value.get(key) if isinstance(value, dict) else None
    return options.get(name) if isinstance(name, Hashable) else None


def variant_coercer(schema: Schema, coercers: Mapping[Any, Coercer]) -> Coercer:
    """Return a coercer that applies the one for the value's variant."""
    key = type_field(schema)

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        value = decoded(value, dict)
        selected = select_variant(coercers, key, value) or unchanged
        return selected(value, path, problems)

    return coerce


def describe_variants(schema: Schema, nodes: Mapping[Any, Node], where: str) -> Node:
    """Describe a ``OneOfSchema`` as one object with the fields of all its variants.

    Hosts refuse a union at the root, so the description says which fields go together.
    """
    key = type_field(schema)

    if not nodes:
        raise ConfigurationError(
            f"{where} has a {type(schema).__name__} with no 'type_schemas'. Set"
            " them before it is declared."
        )

    names = to_json(list(nodes))
    options: dict[str, list[Node]] = {}
    merged: Node = {"type": "object"}

    for name, node in zip(names, nodes.values(), strict=True):
        own = {k: each for k, each in node.get("properties", {}).items() if k != key}
        listed = [
            f"{k} (required)" if k in node.get("required", ()) else k for k in own
        ]
        note(merged, f"If {key} is {name!r}: {', '.join(listed) or 'no other field'}.")

        for k, each in own.items():
            # A host that fills in a default would add a field of another variant.
            each.pop("default", None)

            if each not in options.setdefault(k, []):
                options[k].append(each)

    merged["properties"] = {key: one_of(names)} | {
        k: {"anyOf": each} if each[1:] else each[0] for k, each in options.items()
    }
    required = [
        k for k in options if all(k in n.get("required", ()) for n in nodes.values())
    ]

    # A subclass that overrides this method may not need the key.
    if sum("get_data_type" in vars(base) for base in type(schema).__mro__) == 1:
        required.insert(0, key)

    if required:
        merged["required"] = required

    if all(node.get("additionalProperties") is False for node in nodes.values()):
        merged["additionalProperties"] = False

    return merged
