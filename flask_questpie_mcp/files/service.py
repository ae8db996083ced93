"""``endpoint.files``: what tools, the catalog and the transport ask of this folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from werkzeug.datastructures import Headers

from ..config import TENANT
from ..context import Context, call_of
from ..errors import ConfigurationError, ToolError
from ..handlers.tools import Link
from ..operation import Tool
from ..release import shared_tool_name
from ..schema.uploads import takes_files
from ..server.call import Call
from ..server.endpoint import Endpoint
from ..subrequest import Environ, StartResponse
from .exports import export_records
from .links import LinkCall, make_link
from .transfers import serve_link
from .uploads import open_upload, upload_tool, with_uploads


class Files:
    export = staticmethod(export_records)
    open_upload = staticmethod(open_upload)

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        #: The names of the tools that take uploads.
        self._takers: set[str] = set()
        path = re.escape(endpoint.settings.url_path.rstrip("/"))
        path = path.replace(TENANT, "(?P<tenant>[^/]+)")
        self._match = re.compile(rf"{path}/files/(?P<secret>[\w-]{{43}})").fullmatch

    def serve(
        self, environ: Environ, start_response: StartResponse
    ) -> Iterable[bytes] | None:
        """Answer a request for a link. Return ``None`` for any other path."""
        if (found := self._match(environ.get("PATH_INFO", ""))) is None:
            return None

        endpoint = self._endpoint
        tenant = endpoint.settings.tenant_in_host(environ.get("HTTP_HOST", ""))

        if segment := found.groupdict().get("tenant"):
            tenant = segment.encode("latin-1").decode(errors="replace")

        return serve_link(endpoint, found["secret"], tenant, environ, start_response)

    def complete(self, tools: list[Tool]) -> list[Tool]:
        """Return the catalog's tools, with uploads if they are on."""
        settings = self._endpoint.settings
        needs = [f"The tool {t.name!r}" for t in tools if t.gives_link]
        needs += ["MCP_UPLOADS"] if settings.uploads else []

        if needs and not (settings.public_url and self._endpoint.app.secret_key):
            raise ConfigurationError(
                f"{needs[0]} makes links, which need SECRET_KEY, and MCP_PUBLIC_URL:"
                " the endpoint's URL as clients see it, such as"
                " 'https://example.com/mcp'."
            )

        takers = [t for t in tools if takes_files(t.definition["inputSchema"])]

        if not (settings.uploads and takers):
            return tools

        changed = {tool.name: _with_uploads(tool) for tool in takers}
        self._takers = set(changed)
        return [*(changed.get(t.name, t) for t in tools), upload_tool(takers)]

    def link_or_run(
        self,
        ctx: Context,
        name: str,
        run: Callable[[Callable[[Headers, bytes | bytearray], None]], None],
    ) -> Link | None:
        """Return a link. When that is used, call ``run`` with a function that sends."""
        if not isinstance(call := call_of(ctx), LinkCall):
            return Link(make_link(ctx), name)

        run(call.send)
        return None

    def add_hint(self, call: Call, error: ToolError) -> None:
        """If an error is about size, and this caller could use a link, say how."""
        tool, catalog, ctx = call.tool, self._endpoint.catalog, call.context
        assert tool is not None
        arguments = call.message.params.get("arguments")

        if error.code == "input_too_large" and tool.name in self._takers:
            error.message += (
                ' To send a large file, call mcp_upload and give {"upload": id}.'
            )
        elif error.code == "output_too_large" and tool.verb == "list":
            given = arguments.get("collection") if isinstance(arguments, dict) else None
            name = str(tool.entity or given)
            export = catalog.releases.tools.get(name, {}).get("export")

            if export and ctx._flags.offers(export.name):
                if export.operation.access.allows(ctx):
                    way = export.name if tool.entity else shared_tool_name("export")
                    error.message += f" Or call {way}, to get them all as a file."


def _with_uploads(tool: Tool) -> Tool:
    own = tool.definition_for
    return replace(
        tool,
        definition=with_uploads(tool.definition),
        definition_for=own and (lambda ctx: with_uploads(own(ctx))),
    )
