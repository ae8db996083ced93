"""Limits on the size and depth of arguments and results."""

from __future__ import annotations

from typing import Any

import msgspec

from ..errors import ToolError
from ..schema.json_values import encode_text, too_large, too_many
from ..settings import Settings

_encode = msgspec.json.Encoder(enc_hook=encode_text).encode


def check_input(arguments: Any, settings: Settings) -> None:
    if type(arguments) is msgspec.Raw:  # Counted on arrival, and left undecoded.
        raise _input_too_large(too_many(settings.max_value_nodes))

    try:
        encoded = _encode(arguments)
    except RecursionError:
        raise _input_too_large(_too_deep(settings.max_input_depth, "INPUT")) from None

    if len(encoded) > settings.max_input_bytes:
        raise _input_too_large(_too_long(settings.max_input_bytes, "INPUT"))

    depth, nodes = settings.max_input_depth, settings.max_value_nodes

    if excess := _excess_shape(arguments, encoded, depth, nodes, "INPUT"):
        raise _input_too_large(excess)


def encode_output(value: Any, settings: Settings) -> bytes:
    """Encode a structured value that is already JSON, within the budgets."""
    encoded = _encode(value)
    check_output_bytes(encoded, settings)
    depth, nodes = settings.max_output_depth, settings.max_value_nodes

    if excess := _excess_shape(value, encoded, depth, nodes, "OUTPUT"):
        raise too_large(excess)

    return encoded


def check_output_bytes(encoded: bytes, settings: Settings) -> None:
    if len(encoded) > settings.max_output_bytes:
        raise too_large(_too_long(settings.max_output_bytes, "OUTPUT"))


def _excess_shape(
    value: Any, encoded: bytes, max_depth: int, max_nodes: int, side: str
) -> str | None:
    # Each level takes a bracket, and each value but the root follows a bracket or a
    # comma. The length, or else a count of those, rules out most without a walk.
    brackets = encoded.count(b"{") + encoded.count(b"[")

    if brackets <= max_depth and (
        len(encoded) < 2 * max_nodes or brackets + encoded.count(b",") < max_nodes
    ):
        return None

    level, depth, nodes = [value], 0, 0

    while level:
        nodes += len(level)

        if depth > max_depth:
            return _too_deep(max_depth, side)

        if nodes > max_nodes:
            return too_many(max_nodes)

        parents, level, depth = level, [], depth + 1

        for parent in parents:
            if isinstance(parent, dict):
                level.extend(parent.values())
            elif isinstance(parent, list):
                level.extend(parent)

    return None


def _input_too_large(excess: str) -> ToolError:
    return ToolError(f"The input {excess}. Send less in one call.", "input_too_large")


def _too_long(limit: int, side: str) -> str:
    return f"is over the limit of {limit} bytes (MCP_MAX_{side}_BYTES)"


def _too_deep(limit: int, side: str) -> str:
    return f"is nested over {limit} levels deep (MCP_MAX_{side}_DEPTH)"
