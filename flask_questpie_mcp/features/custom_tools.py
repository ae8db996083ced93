"""Tools that the app writes itself, with ``@mcp.tool``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..auth.rules import Access
from ..context import Context
from ..errors import ConfigurationError
from ..policy import Scopes, check_rule, takes
from ..schema.arguments import Input
from ..schema.output import Output
from .operation import Operation
from .results import render
from .signatures import typed_handler, with_output_schema
from .tool_ui import with_view
from .tools import (
    Tool,
    ToolOptions,
    check_tool_options,
    docstring,
    tool_definition,
    workload_policy,
)

Handler = Callable[[Any, Context], Any]


def declared_access(access: object, scopes: object, name: str) -> Access:
    """Parse the ``access`` and ``scopes`` of a tool, resource or prompt."""
    return Access(
        check_rule(access, f"'access' of {name!r}"),
        Scopes.parse(scopes, f"'scopes' of {name!r}"),
    )


def check_handler(function: Any, name: str, *parameters: str) -> None:
    """Raise now if calling the function with these arguments would fail later."""
    if not takes(function, *parameters):
        raise ConfigurationError(
            f"The handler of {name!r} must be a plain function that takes"
            f" ({', '.join(parameters)})."
        )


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
