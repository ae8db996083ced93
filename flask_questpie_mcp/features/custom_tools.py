"""Tools that the app writes itself, with ``@mcp.tool``."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..auth.rules import Access
from ..schema.arguments import Input
from ..schema.output import Output
from .handlers import Handler, check_handler, docstring
from .operation import Operation
from .signatures import typed_handler, with_output_schema
from .tool_options import (
    ToolOptions,
    check_tool_options,
    tool_definition,
    workload_policy,
)
from .tool_results import render
from .tool_ui import with_view
from .tools import Tool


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
        ),
        definition=tool_definition(
            name, options, arguments.json_schema, output.json_schema if output else None
        ),
    )
    return with_view(tool, options.get("ui"))
