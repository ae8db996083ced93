"""The options that declared tools share, and the definition that they give."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import msgspec

from ..errors import ConfigurationError
from ..policy import WorkloadPolicy
from ..settings import BUDGETS
from .tools import find_mirrored_headers
from .wire_format import to_builtins, without_none

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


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
    _check_name(name)
    workload_policy(name, options)
    BUDGETS["timeout_ms"].read(options.get("timeout_ms"), f"'timeout_ms' of {name!r}")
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
    find_mirrored_headers(name, definition["inputSchema"])  # Raises for a bad one.
    return definition


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigurationError(
            f"{name!r} can't name a tool. Use up to 128 letters, digits and"
            " underscores, such as 'post_summary'."
        )
