"""The catalog's entry for a tool."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from ..context import Context
from ..errors import ConfigurationError
from ..schema.json_values import encode_text
from .operation import Operation


@dataclass(frozen=True, kw_only=True)
class Tool:
    operation: Operation
    #: The tool as ``tools/list`` shows it to a caller from whom nothing is hidden.
    definition: Mapping[str, Any]
    #: Returns the definition for one caller, if callers may see different fields.
    definition_for: Callable[[Context], Mapping[str, Any]] | None = None
    kind: Literal["custom", "collection", "global", "route"] = "custom"
    #: The collection, global or route that the tool comes from.
    entity: str | None = None
    #: The operation, as the release names it.
    verb: str = "execute"
    #: The URI of the view that shows its result.
    ui: str | None = None

    @property
    def name(self) -> str:
        return self.operation.name

    @cached_property
    def encoded(self) -> bytes:
        return msgspec.json.encode(self.definition, enc_hook=encode_text)

    @cached_property
    def mirrored_headers(self) -> tuple[str, ...]:
        """The HTTP headers in which a client repeats arguments."""
        return find_mirrored_headers(self.name, self.definition["inputSchema"])


def find_mirrored_headers(
    name: str, input_schema: Mapping[str, Any]
) -> tuple[str, ...]:
    if b'"x-mcp-header"' not in msgspec.json.encode(input_schema):
        return ()

    from mcp.shared.inbound import find_invalid_x_mcp_header, x_mcp_header_map

    if problem := find_invalid_x_mcp_header(input_schema):
        raise ConfigurationError(f"Clients would drop the tool {name!r}: {problem}.")

    headers = tuple(f"Mcp-Param-{n}" for n in x_mcp_header_map(input_schema).values())

    if any("_" in header for header in headers):
        raise ConfigurationError(
            f"An 'x-mcp-header' of {name!r} has an underscore, and WSGI servers drop"
            " such headers. Use a hyphen."
        )

    return headers
