"""Tools that the app writes itself, with ``@mcp.tool``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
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
from .tools import Tool, ToolOptions, docstring

Handler = Callable[[Any, Context], Any]


def declared_access(access: object, scopes: object, name: str) -> Access:
    """The access of something that releases itself, and so must state both."""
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
    options = replace(options, description=options.description or docstring(handler))
    options.check(name)
    check_handler(handler, name, "args", "ctx")
    arguments = Input(input_schema, f"The input schema of {name!r}")
    output = None

    if output_schema is not None:
        output = Output(output_schema, f"The output schema of {name!r}")

    return Tool(
        operation=Operation(
            name=name,
            access=access,
            normalize=arguments.normalize,
            load=lambda given, ctx: arguments.load_normalized(given),
            handler=handler,
            render=partial(render, output=output),
            read_only=bool(options.read_only),
            timeout_ms=options.timeout_ms,
            workload=options.workload_policy(name),
        ),
        definition=options.define(
            name, arguments.json_schema, output.json_schema if output else None
        ),
    )
