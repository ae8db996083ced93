"""``tools/list`` and ``tools/call``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import msgspec

from ..catalog import Catalog
from ..context import Context
from ..errors import ToolError
from ..features.operation import Arguments, Operation, Result
from ..features.tool_flags import ToolFlags
from ..features.tools import Tool
from ..protocol.messages import RPCError, encode
from ..protocol.revisions import Headers
from ..schema.arguments import decode_text
from ..settings import Settings
from .listing import Guarded, open_operation
from .pipeline import Denied, Pipeline
from .refusals import step_up, unknown
from .replies import Reply
from .turn import Turn


@dataclass(frozen=True)
class _Run:
    """Tools that follow one another and share an access, so are listed together."""

    operation: Operation
    tools: list[Tool]
    #: Their definitions, unless one differs from caller to caller.
    encoded: bytes | None


def _runs(tools: Iterable[Tool]) -> Iterator[_Run]:
    for _, group in groupby(tools, lambda tool: tool.operation.access):
        run = list(group)
        varies = any(tool.tailor for tool in run)
        encoded = None if varies else b",".join(tool.encoded for tool in run)
        yield _Run(run[0].operation, run, encoded)


class ToolMethods:
    def __init__(
        self, catalog: Catalog, pipeline: Pipeline, flags: ToolFlags, settings: Settings
    ) -> None:
        self._tools = catalog.tools
        self._guarded = Guarded(_runs(catalog.tools.values()))
        self._pipeline = pipeline
        self._flags = flags
        self._settings = settings
        self._listing = open_operation("tools/list", self._list, check_catalog_size)

    def list(self, turn: Turn) -> Reply:
        return turn.reply(self._pipeline.run(self._listing, None, turn))

    def call(self, turn: Turn) -> Reply:
        message = turn.message
        name = message.text("name")
        tool = self._tools.get(name)

        if not self._flags.read().offers(name) or tool is None:
            raise unknown("tool")

        arguments = message.params.get("arguments")

        if tool.mirrored_headers and message.modern and turn.client.headers:
            turn.check_headers = partial(
                _check_headers, tool, arguments, turn.client.headers
            )

        try:
            return turn.reply(self._pipeline.run(tool.operation, arguments, turn))
        except Denied as e:
            raise step_up(e.scopes, turn, self._settings) or unknown("tool") from None

    def _list(self, arguments: object, ctx: Context) -> Result:
        flags, definitions = self._flags.read(), []

        for run in self._guarded.visible(ctx):
            if run.encoded is None or flags.fields:
                definitions += flags.listings(run.tools, ctx)
            else:
                definitions.append(run.encoded)

        return listing(definitions)


def listing(definitions: Iterable[bytes]) -> Result:
    return {"tools": msgspec.Raw(b"[%b]" % b",".join(definitions))}


def check_catalog_size(encoded: bytes, settings: Settings) -> None:
    """A host that gets part of a list can't tell, so nothing is dropped to fit."""
    if len(encoded) < settings.max_catalog_bytes:
        return

    tools = msgspec.json.decode(encoded)["tools"]
    sizes = sorted(((len(encode(t)), t["name"]) for t in tools), reverse=True)
    largest = ", ".join(f"{name} ({size} bytes)" for size, name in sizes[:5])
    raise ToolError(
        f"The list of tools takes {len(encoded)} bytes, and must be under"
        f" {settings.max_catalog_bytes} (MCP_MAX_CATALOG_BYTES). Release fewer tools,"
        f" or shorten the largest: {largest}.",
        "output_too_large",
    )


def _check_headers(tool: Tool, given: Any, headers: Headers, read: Arguments) -> None:
    """Arguments marked ``x-mcp-header`` must be the same in their headers."""
    from mcp.shared import inbound

    schema = tool.definition["inputSchema"]
    sent = {
        name: value
        for name in tool.mirrored_headers
        if (value := headers(name)) is not None
    }
    due = inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), read)
    # A value inside an object that came as text must not slip past a proxy unseen.
    arguments = (decode_text(given) or {}) if due.keys() <= sent.keys() else read
    rejection = inbound.validate_mcp_param_headers(schema, arguments, sent)

    if rejection is not None:
        raise RPCError(rejection.code, rejection.message, status=400)
