"""Build a tool from an ``@mcp.tool`` function, and a result from what it returns.

Route tools take the same options, and get their definition here too. The kind of result
is decided by the value's type, never by a dict's keys.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import msgspec

from ..auth.rules import Access
from ..config import BUDGETS, Settings
from ..errors import DEFAULT_TEXTS, STATUS_CODES, ConfigurationError, ToolError, logger
from ..operation import (
    ASKS_FIRST,
    Operation,
    Result,
    Tool,
    encode_output,
    find_mirrored_headers,
    is_mcp_type,
    text_block,
    to_builtins,
    to_wire,
    without_none,
)
from ..release import WorkloadPolicy, check_approver
from ..schema import Input, Output
from ..schema.nodes import open_objects
from ..schema.values import to_json
from .apps import with_view
from .signatures import (
    Handler,
    check_handler,
    docstring,
    typed_handler,
    with_output_schema,
)

if TYPE_CHECKING:
    import mcp_types


def custom_tool(
    handler: Handler,
    name: str,
    access: Access,
    input_schema: Any,
    output_schema: Any,
    options: ToolOptions,
) -> Tool:
    options = options | {
        "description": options.get("description") or docstring(handler)
    }
    check_tool_options(name, options)

    if input_schema is None and (typed := typed_handler(handler, name)):
        handler, input_schema = typed, typed.input_schema

        if output_schema is None:
            where = f"The return type of {name!r}"
            handler, output_schema = with_output_schema(typed, where)

    check_handler(handler, name, "args", "ctx")
    arguments = Input(input_schema, f"The input schema of {name!r}")
    output = None

    if output_schema is not None:
        output = Output(output_schema, f"The output schema of {name!r}")

    tool = Tool(
        operation=Operation(
            name=name,
            access=access,
            normalize=arguments.normalize,
            load=arguments.load_normalized,
            handler=handler,
            render=partial(render, output=output),
            read_only=bool(options.get("read_only")),
            timeout_ms=options.get("timeout_ms"),
            workload=workload_policy(name, options),
            confirm=bool(options.get("confirm")),
            approver=options.get("approver"),
        ),
        definition=tool_definition(
            name, options, arguments.json_schema, output.json_schema if output else None
        ),
    )
    return with_view(tool, options.get("ui"))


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
    confirm: bool | None
    approver: Any


class _Icon(msgspec.Struct, rename="camel"):
    src: str
    mime_type: str | None = None
    sizes: list[str] | None = None
    theme: Literal["light", "dark"] | None = None


def check_tool_options(name: str, options: ToolOptions) -> None:
    """Raise ``ConfigurationError`` for a bad name or option."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigurationError(
            f"{name!r} can't name a tool. Use up to 128 letters, digits and"
            " underscores, such as 'post_summary'."
        )

    workload_policy(name, options)
    check_approver(options, f"of {name!r}")
    BUDGETS["timeout_ms"].read(options.get("timeout_ms"), f"'timeout_ms' of {name!r}")
    names = ToolOptions.__annotations__.keys() - {"workload", "approver"}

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
    description = options.get("description")

    if options.get("confirm"):
        description = f"{description or ''}\n\n{ASKS_FIRST}".lstrip()

    definition = to_builtins(
        without_none(
            name=name,
            title=options.get("title"),
            description=description,
            inputSchema=open_objects(dict(input_schema)),
            outputSchema=output_schema,
            annotations=hints or None,
            icons=options.get("icons"),
            _meta=options.get("meta"),
        )
    )
    find_mirrored_headers(name, definition["inputSchema"])  # Raises for a bad one.
    return definition


class Link(dict[str, Any]):
    """The ``url`` and ``expiresAt`` of a download, as a result."""

    def __init__(self, link: Mapping[str, Any], name: str) -> None:
        super().__init__(link)
        self.name = name


_LINK_NOTE = "Give this link to the user, or fetch it from a shell. It needs no login."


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

    if type(value) is Link:
        result = structured(value, settings, _LINK_NOTE)
        block = {"type": "resource_link", "uri": value["url"], "name": value.name}
        return result | {"content": [*result["content"], block]}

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
