"""The catalog's entry for a tool, and the options that declared tools share."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypedDict

import msgspec

from ..context import Context
from ..errors import ConfigurationError
from ..policy import WorkloadPolicy
from ..schema.values import encode_text
from ..settings import check_budget
from .operation import Operation
from .wire_format import to_builtins, without_none

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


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
        return _mirrored_headers(self.name, self.definition["inputSchema"])


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of ``mcp.tool``, which ``mcp.expose`` takes too."""

    title: str | None
    description: str | None
    read_only: bool | None
    destructive: bool | None
    idempotent: bool | None
    open_world: bool | None
    #: Each is an ``mcp_types.Icon``, or a dict with its wire names.
    icons: Sequence[Any] | None
    meta: Mapping[str, Any] | None
    ui: str | None
    timeout_ms: int | None
    workload: Mapping[str, Any] | None


class _Icon(msgspec.Struct, rename="camel"):
    src: str
    mime_type: str | None = None
    sizes: list[str] | None = None
    theme: Literal["light", "dark"] | None = None


def check_tool_options(name: str, options: ToolOptions) -> None:
    """Raise ``ConfigurationError`` for a bad name or option."""
    check_tool_name(name)
    workload_policy(name, options)

    if (timeout_ms := options.get("timeout_ms")) is not None:
        check_budget(timeout_ms, "timeout_ms", f"'timeout_ms' of {name!r}")

    names = ToolOptions.__annotations__.keys() - {"workload"}

    try:
        given = to_builtins({k: v for k, v in options.items() if k in names})
        msgspec.convert(given, ToolOptions)
        msgspec.convert(given.get("icons") or [], list[_Icon])
    except (TypeError, ValueError, msgspec.ValidationError) as e:
        raise ConfigurationError(f"The tool {name!r} has a bad option: {e}") from e


def workload_policy(name: str, options: ToolOptions) -> WorkloadPolicy | None:
    return WorkloadPolicy.parse(options.get("workload"), f"'workload' of {name!r}")


def tool_definition(
    name: str,
    options: ToolOptions,
    input_schema: Mapping[str, Any],
    output_schema: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the tool as ``tools/list`` shows it."""
    hints = without_none(
        readOnlyHint=options.get("read_only"),
        destructiveHint=options.get("destructive"),
        idempotentHint=options.get("idempotent"),
        openWorldHint=options.get("open_world"),
    )
    definition = to_builtins(
        without_none(
            name=name,
            title=options.get("title"),
            description=options.get("description"),
            inputSchema=input_schema,
            outputSchema=output_schema,
            annotations=hints or None,
            icons=options.get("icons"),
            _meta=options.get("meta"),
        )
    )
    _mirrored_headers(name, definition["inputSchema"])
    return definition


def check_tool_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigurationError(
            f"{name!r} can't name a tool. Use up to 128 letters, digits and"
            " underscores, such as 'post_summary'."
        )


def _mirrored_headers(name: str, input_schema: Mapping[str, Any]) -> tuple[str, ...]:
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


def docstring(value: object) -> str | None:
    """Return an object's own docstring, without its indentation."""
    while isinstance(value, partial):
        value = value.func

    return inspect.cleandoc(value.__doc__ or "") or None
