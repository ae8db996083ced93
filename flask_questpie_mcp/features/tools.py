"""A tool as the catalog holds it, and the options that every declared tool takes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import mcp_types
import msgspec

from ..context import Context
from ..errors import ConfigurationError
from ..policy import WorkloadPolicy
from ..settings import check_budget
from .operation import Operation

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


@dataclass(frozen=True, kw_only=True)
class Tool:
    operation: Operation
    #: The tool as ``tools/list`` shows it to a caller from whom nothing is hidden.
    definition: Mapping[str, Any]
    #: Gives the definition for one caller, where fields may be hidden from some.
    tailor: Callable[[Context], Mapping[str, Any]] | None = None
    kind: Literal["custom", "collection", "global", "route"] = "custom"
    #: The collection, global or route that the tool comes from.
    entity: str | None = None
    #: The operation, as the release names it.
    verb: str = "execute"

    @property
    def name(self) -> str:
        return self.operation.name

    @cached_property
    def encoded(self) -> bytes:
        return msgspec.json.encode(self.definition)

    @cached_property
    def mirrored_headers(self) -> tuple[str, ...]:
        """The HTTP headers in which a client repeats arguments."""
        return _mirrored_headers(self.name, self.definition["inputSchema"])


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    """The options of ``mcp.tool`` that ``mcp.expose`` takes too."""

    title: str | None = None
    description: str | None = None
    read_only: bool | None = None
    destructive: bool | None = None
    idempotent: bool | None = None
    open_world: bool | None = None
    icons: Sequence[mcp_types.Icon | Mapping[str, Any]] | None = None
    meta: Mapping[str, Any] | None = None
    timeout_ms: int | None = None
    workload: Mapping[str, Any] | None = None

    def check(self, name: str) -> None:
        """Raise now for whatever would be wrong with the tool later."""
        check_tool_name(name)
        self.workload_policy(name)
        self.define(name, {"type": "object"})

        if self.timeout_ms is not None:
            check_budget(self.timeout_ms, "timeout_ms", f"'timeout_ms' of {name!r}")

    def workload_policy(self, name: str) -> WorkloadPolicy | None:
        return WorkloadPolicy.parse(self.workload, f"'workload' of {name!r}")

    def define(
        self,
        name: str,
        input_schema: Mapping[str, Any],
        output_schema: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The tool as ``tools/list`` shows it."""
        hints = without_none(
            readOnlyHint=self.read_only,
            destructiveHint=self.destructive,
            idempotentHint=self.idempotent,
            openWorldHint=self.open_world,
        )
        definition = without_none(
            name=name,
            title=self.title,
            description=self.description,
            inputSchema=input_schema,
            outputSchema=output_schema,
            annotations=hints or None,
            icons=self.icons,
            _meta=self.meta,
        )

        try:
            plain: dict[str, Any] = msgspec.to_builtins(definition, enc_hook=to_wire)
            mcp_types.Tool.model_validate(plain, strict=True)
        except (TypeError, ValueError) as e:
            raise ConfigurationError(f"The tool {name!r} has a bad option: {e}") from e

        _mirrored_headers(name, plain["inputSchema"])
        return plain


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
    """An object's own docstring, without its indentation."""
    while isinstance(value, partial):
        value = value.func

    return inspect.cleandoc(value.__doc__ or "") or None


def to_wire(model: Any) -> dict[str, Any]:
    """An ``mcp_types`` model as JSON, under its wire names."""
    if not hasattr(model, "model_dump"):
        raise TypeError(f"{type(model).__name__} is not JSON.")

    wire: dict[str, Any] = model.model_dump(
        mode="json", by_alias=True, exclude_none=True
    )
    return wire


def without_none(**members: Any) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}
