"""The form in which the pipeline runs every tool, resource and prompt.

An :class:`Operation` holds the steps of one, in the order that they run, and a
:class:`Tool` adds what ``tools/list`` shows. Their arguments and results are held to
the limits on size and depth by :func:`check_input` and :func:`encode_output`.

:class:`ToolFlags` has the changes to tools at run time: title, description, and being
enabled or removed. They live in the store, one field each, so that racing changes don't
undo each other.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from .auth.rules import Access
from .config import Settings
from .context import Context
from .errors import ConfigurationError, ToolError
from .release import Approver, WorkloadPolicy
from .schema.values import encode_text, to_json, too_large, too_many
from .store.memory import Store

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


Arguments = dict[str, Any]
#: An MCP result, before the revision adds what it needs. Parts may be ``msgspec.Raw``.
Result = dict[str, Any]
#: Calls a handler, and returns its result. A workload may do that in its own way.
HandOff = Callable[[Callable[[], Any]], Any]


#: Ends the description of a tool that has ``confirm``.
ASKS_FIRST = "Asks the user for approval first."


def unchanged(arguments: Arguments, ctx: Context | None = None) -> Arguments:
    return arguments


class Permission(NamedTuple):
    """The answer to whether a caller may use an operation, and the way to run it."""

    #: ``None`` if it is denied.
    hand_off: HandOff | None = None
    #: The operation's scopes, if nothing else denies it.
    missing_scopes: tuple[str, ...] = ()
    #: The rows that :meth:`Access.check` found.
    rows: Any = None

    @property
    def granted(self) -> bool:
        return self.hand_off is not None

    def invoke(self, handler: Callable[..., Any], arguments: Any, ctx: Context) -> Any:
        assert self.hand_off is not None
        ctx.signal.check()
        found = {} if self.rows is None else {"rows": self.rows}
        return self.hand_off(partial(handler, arguments, ctx, **found))


class MemberDenied(ToolError):
    """A tool that a shared or batch tool would run is missing or hidden.

    ``scopes`` is set if only they deny it.
    """

    def __init__(self, error: ToolError, scopes: tuple[str, ...]) -> None:
        super().__init__(error.message, error.code)
        self.scopes = scopes


@dataclass(frozen=True, kw_only=True)
class Operation:
    """The steps of one tool, resource or prompt, in the order that they run."""

    #: Names the operation in logs and diagnostics.
    name: str
    access: Access
    #: Coerces loosely typed arguments. Returns the same object if nothing changed;
    #: otherwise the input budget is applied again.
    normalize: Callable[[Arguments], Arguments] = unchanged
    #: Validates the object that ``normalize`` returned, not a copy of it, and returns
    #: the handler's first argument.
    load: Callable[[Arguments, Context], Any] = unchanged
    #: Takes that and the context, and ``rows`` if :meth:`Access.check` found any.
    handler: Callable[..., Any]
    #: Validates the handler's result, and applies the depth and node budgets.
    render: Callable[[Any, Settings], Result]
    #: Applies the byte budget to the whole encoded result.
    measure: Callable[[bytes, Settings], None] = check_output_bytes
    read_only: bool = False
    timeout_ms: int | None = None
    workload: WorkloadPolicy | None = None
    #: Whether a person must agree to its arguments, and the rule for who may.
    confirm: bool = False
    approver: Approver | None = None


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
    #: Whether its result is a link, by which a file is downloaded.
    gives_link: bool = False

    @property
    def name(self) -> str:
        return self.operation.name

    @cached_property
    def encoded(self) -> bytes:
        return _encode(self.definition)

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


def to_wire(model: Any) -> dict[str, Any]:
    """Return an ``mcp_types`` model as JSON, with its wire names."""
    if not hasattr(model, "model_dump"):
        raise TypeError(f"{type(model).__name__} is not JSON.")

    wire: dict[str, Any] = model.model_dump(
        mode="json", by_alias=True, exclude_none=True
    )
    return wire


def to_builtins(definition: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a definition, converting ``str`` subclasses and ``mcp_types`` models."""
    plain: dict[str, Any] = msgspec.to_builtins(definition, enc_hook=enc_hook)
    return plain


def enc_hook(value: object) -> object:
    """Let msgspec encode ``str`` subclasses and ``mcp_types`` models."""
    return encode_text(value) if isinstance(value, str) else to_wire(value)


def is_mcp_type(value: object, name: str) -> bool:
    """Return whether a value is an instance of a class or union in ``mcp_types``.

    It can't be unless the app has imported that package, which is slow to import.
    """
    kind = getattr(sys.modules.get("mcp_types"), name, None)
    return kind is not None and isinstance(value, get_args(kind) or kind)


def without_none(**members: Any) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}


#: The topic on which changes to the list of tools are announced, and their record.
TOOLS = "tools"


@dataclass(frozen=True, slots=True)
class Flags:
    """A snapshot of the changes."""

    fields: Mapping[str, str]

    def offers(self, name: str) -> bool:
        if not self.fields:
            return True

        return not (self.fields.get(f"{name}:disabled") or self.removed(name))

    def removed(self, name: str) -> bool:
        return f"{name}:removed" in self.fields

    def select(self, tools: Iterable[Tool]) -> Iterable[Tool]:
        return [t for t in tools if self.offers(t.name)] if self.fields else tools

    def listings(self, tools: Iterable[Tool], ctx: Context) -> list[bytes]:
        return [
            self.listing(tool, ctx)
            if self.fields or tool.definition_for
            else tool.encoded
            for tool in self.select(tools)
        ]

    def listing(self, tool: Tool, ctx: Context) -> bytes:
        """Return the tool as this caller sees it, encoded."""
        overrides = self._overrides(tool.name)

        if tool.definition_for is None and not overrides:
            return tool.encoded

        definition = (
            tool.definition_for(ctx) if tool.definition_for else tool.definition
        )
        return _encode({**definition, **overrides})

    def _overrides(self, name: str) -> dict[str, Any]:
        return {
            key: self.fields[f"{name}:{key}"]
            for key in ("title", "description")
            if f"{name}:{key}" in self.fields
        }


_NONE = Flags({})


class ToolFlags:
    def __init__(self, store: Store, initial: Mapping[str, str]) -> None:
        self._store = store
        self._initial = initial

    def read(self) -> Flags:
        stored = self._store.read(TOOLS)
        return Flags({**self._initial, **stored}) if stored or self._initial else _NONE

    def change(self, fields: Mapping[str, str]) -> None:
        self._store.write(TOOLS, fields)
        self._store.publish(TOOLS, b"")


def flag_fields(name: str, **changes: str) -> dict[str, str]:
    return {f"{name}:{key}": str.__str__(value) for key, value in changes.items()}


def text_block(text: str) -> dict[str, str]:
    # A subclass such as Markup, or a lone surrogate, would not encode.
    return {"type": "text", "text": to_json(str.__str__(text))}
