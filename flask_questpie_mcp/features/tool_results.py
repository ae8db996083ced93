"""Convert a handler's return value to the result of ``tools/call``.

The kind of result is decided by the value's type, never by a dict's keys.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

from ..errors import DEFAULT_TEXTS, STATUS_CODES, ToolError, logger
from ..schema.json_values import to_json
from ..schema.output import Output
from ..settings import Settings
from .budgets import encode_output
from .operation import Result
from .wire_format import is_mcp_type, to_wire

if TYPE_CHECKING:
    import mcp_types


def render(value: Any, settings: Settings, output: Output | None = None) -> Result:
    """Return the result for any value that a handler may return."""
    if type(value) is not dict and is_mcp_type(value, "CallToolResult"):
        return _as_given(value, settings, output)

    if output is not None:
        return structured(output.dump(value, settings.max_value_nodes), settings)

    if type(value) is dict:
        return structured(to_json(value, settings.max_value_nodes), settings)

    if value is None:
        return {"content": []}

    if isinstance(value, str):
        return {"content": [text_block(value)]}

    if _is_view_error(value):
        logger.warning(
            "A tool returned (..., %s) as a view would. That is a successful result"
            " here. To fail, raise ToolError or call abort().",
            value[1],
        )

    blocks = value if isinstance(value, list) else [value]

    if blocks and all(is_mcp_type(block, "ContentBlock") for block in blocks):
        return {"content": [to_wire(block) for block in blocks]}

    return structured(to_json(value, settings.max_value_nodes), settings)


def structured(value: Any, settings: Settings, note: str | None = None) -> Result:
    """Return the result for a JSON value, which is encoded once for both copies.

    :param note: A remark for the model, sent as a second text block.
    """
    encoded = encode_output(_as_object(value), settings)
    content = [{"type": "text", "text": encoded.decode()}]

    if note:
        content.append(text_block(note))

    return {"content": content, "structuredContent": msgspec.Raw(encoded)}


def text_block(text: str) -> dict[str, str]:
    # A subclass such as Markup, or a lone surrogate, would not encode.
    return {"type": "text", "text": to_json(str.__str__(text))}


def _is_view_error(value: Any) -> bool:
    match value:
        case tuple((dict(), int(status))):
            return status in STATUS_CODES or status == 500

    return False


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"value": value}


def _as_given(
    given: mcp_types.CallToolResult, settings: Settings, output: Output | None
) -> Result:
    if given.is_error:
        texts = [b.text for b in given.content if b.type == "text"]
        raise ToolError("\n".join(texts) or DEFAULT_TEXTS["tool_error"])

    result: Result = {"content": [to_wire(block) for block in given.content]}

    if given.structured_content is not None or output is not None:
        value = to_json(given.structured_content, settings.max_value_nodes)

        if output is not None:
            output.check(value)

        encoded = encode_output(_as_object(value), settings)
        result["structuredContent"] = msgspec.Raw(encoded)

    if given.meta:
        result["_meta"] = to_json(given.meta)

    return result
