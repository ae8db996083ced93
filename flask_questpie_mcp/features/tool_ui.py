"""A tool's ``ui`` option, which names the MCP App that shows its result."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..context import Context
from ..errors import ConfigurationError
from ..settings import Settings
from .operation import Result
from .tool_results import text_block
from .tools import Tool


def with_view(tool: Tool, uri: str | None) -> Tool:
    """Return a declared tool with its ``ui`` option applied."""
    if uri is None:
        return tool

    if not re.fullmatch(r"ui://[^\s{}]+", uri):
        raise ConfigurationError(
            f"'ui' of {tool.name!r} must be a resource's URI that starts with 'ui://',"
            f" not {uri!r}."
        )

    render = partial(_render_without_links, tool.operation.render)
    tool = replace(tool, operation=replace(tool.operation, render=render))
    return pointing_to(tool, str.__str__(uri))


def pointing_to(tool: Tool, uri: str) -> Tool:
    """Return the tool with the view's URI in its ``_meta``."""
    meta = tool.definition.get("_meta", {})

    if not isinstance(ui := meta.get("ui", {}), dict):
        raise ConfigurationError(f"meta['ui'] of {tool.name!r} must be a dict.")

    # Older hosts read only the flat key.
    pointers = {"ui": ui | {"resourceUri": uri}, "ui/resourceUri": uri}
    added, original = {"_meta": meta | pointers}, tool.definition_for

    def definition_for(ctx: Context) -> Mapping[str, Any]:
        assert original is not None
        return {**original(ctx), **added}

    return replace(
        tool,
        ui=uri,
        definition={**tool.definition, **added},
        definition_for=None if original is None else definition_for,
    )


def _render_without_links(
    render: Callable[[Any, Settings], Result], value: Any, settings: Settings
) -> Result:
    """claude.ai never passes a result with a ``resource_link`` on to the view."""
    result = render(value, settings)
    content = [
        text_block(f"{block['name']}: {block['uri']}")
        if block["type"] == "resource_link"
        else block
        for block in result["content"]
    ]
    return result | {"content": content}
