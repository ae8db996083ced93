"""Convert definitions and ``mcp_types`` models to the JSON that clients get."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, get_args

import msgspec

from ..schema.json_values import encode_text


def to_wire(model: Any) -> dict[str, Any]:
    """Return an ``mcp_types`` model as JSON, with its wire names."""
    if not hasattr(model, "model_dump"):
        raise TypeError(f"{type(model).__name__} is not JSON.")

    wire: dict[str, Any] = model.model_dump(
        mode="json", by_alias=True, exclude_none=True
    )
    return wire


def to_builtins(definition: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a definition, converting ``str`` subclasses and ``mcp_types`` models."""
    plain: dict[str, Any] = msgspec.to_builtins(definition, enc_hook=enc_hook)
    return plain


def enc_hook(value: object) -> object:
    """Let msgspec encode ``str`` subclasses and ``mcp_types`` models."""
    return encode_text(value) if isinstance(value, str) else to_wire(value)


def is_mcp_type(value: object, name: str) -> bool:
    """Return whether a value is an instance of a class or union in ``mcp_types``.

    It can't be unless the app has imported that package, which is slow to import.
    """
    kind = getattr(sys.modules.get("mcp_types"), name, None)
    return kind is not None and isinstance(value, get_args(kind) or kind)


def without_none(**members: Any) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}
