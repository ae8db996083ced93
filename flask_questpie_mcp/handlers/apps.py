"""MCP Apps: point a tool at the page that shows its result, and serve that page.

The page is one of the app's resources, named by the tool's ``ui`` option, or the
built-in one of ``MCP_VIEWS``.

The built-in page holds no data, so it is an unlisted resource that any caller may read.
It takes the columns' types from the result's ``_meta``, and repeats the call if the
host drops that. Its pictures must say no more than the data:

- Groups by a date are lines, for the six largest values of a second group. Other groups
  are bars, for the 15 largest. It fetches up to 20 more pages of groups, unless the
  agent asked for a part, and says if there are still more.
- A period with no rows is zero for a sum or a count. The line breaks for any other
  measure, and where ``having`` or paging may have left the group out.
- A header reorders the same rows, so a top ten stays those ten. Only a ``list`` with no
  ``sort`` is sorted as a whole.
- Only averages and sums of floats are rounded, and a tooltip has the exact value.

claude.ai withholds a result with a ``resource_link`` from the page, so a tool that has
a page sends its links as text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from ..auth.rules import Access
from ..config import Settings
from ..context import Context
from ..errors import ConfigurationError, suggest
from ..operation import Result, Tool, text_block
from ..release import Scopes
from .resources import Resource, resource

APPS_EXTENSION_ID = "io.modelcontextprotocol/ui"
MIME_TYPE = "text/html;profile=mcp-app"

_URI = "ui://questpie/{tool}/{hash}.html"
#: Hosts cache a view by its URI, and keep asking for old ones, so any hash matches.
#: The tool's name is put into the page, so it may hold nothing that HTML would read.
_URI_PATTERN = re.compile(r"ui://questpie/(?P<tool>[\w.-]{1,128})/\w+\.html", re.ASCII)


def with_built_in_view(tool: Tool) -> Tool:
    """Return the tool with the built-in view, if that can show its result."""
    if tool.kind != "collection" or tool.verb not in ("list", "aggregate"):
        return tool

    return pointing_to(tool, _URI.format(tool=tool.name, hash=_page_hash()))


def view_resources(
    tools: Iterable[Tool], declared: Mapping[str, Resource]
) -> dict[str, Resource]:
    """Return the resources that serve the tools' views, to add to the declared ones."""
    views: dict[str, Resource] = {}

    for tool in tools:
        if tool.ui is None:
            continue

        if not _URI_PATTERN.fullmatch(tool.ui):
            view = _declared_view(tool.name, tool.ui, declared)
            views[view.uri] = view
        elif _URI not in views:
            views[_URI] = _built_in_view()

    return views


def _declared_view(name: str, uri: str, declared: Mapping[str, Resource]) -> Resource:
    matches = (each for each in declared.values() if each.match(uri) is not None)

    if (view := declared.get(uri) or next(matches, None)) is None:
        raise ConfigurationError(
            f"'ui' of {name!r} is {uri!r}, but there is no such resource. Declare it"
            f" with '@mcp.resource'.{suggest(uri, declared)}"
        )

    if view.definition.get("mimeType", MIME_TYPE) != MIME_TYPE:
        raise ConfigurationError(
            f"Hosts show {uri!r} only if its MIME type is {MIME_TYPE!r}. Leave out"
            " 'mime_type', or set it to that."
        )

    render = partial(_render_as_view, view.operation.render)
    return replace(
        view,
        definition={**view.definition, "mimeType": MIME_TYPE},
        operation=replace(view.operation, render=render),
    )


def _render_as_view(
    render: Callable[[Any, Settings], Result], value: Any, settings: Settings
) -> Result:
    contents = render(value, settings)["contents"]
    return {"contents": [each | {"mimeType": MIME_TYPE} for each in contents]}


def _built_in_view() -> Resource:
    """Any name is served, tool or not, so a read reveals nothing about the app.

    The page must know which tool to call, and a host need not tell it.
    """
    view = resource(
        lambda args, ctx: _page().replace("{tool}", args["tool"], 1),
        _URI,
        Access(True, Scopes()),
        name="view",
        description="A table or a chart of a tool's result.",
        mime_type=MIME_TYPE,
        meta={"ui": {"prefersBorder": True, "availableDisplayModes": ["inline"]}},
        matcher=_match,
    )
    # The output budget is for the app's data, and may be smaller than the page.
    operation = replace(view.operation, measure=lambda encoded, settings: None)
    return replace(view, operation=operation, is_listed=False)


def _match(uri: str) -> dict[str, str] | None:
    found = _URI_PATTERN.fullmatch(uri)
    return found.groupdict() if found else None


@cache
def _page() -> str:
    return Path(__file__).with_name("view.html").read_text("utf-8")


@cache
def _page_hash() -> str:
    return sha256(_page().encode()).hexdigest()[:8]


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
