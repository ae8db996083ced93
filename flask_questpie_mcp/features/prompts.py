"""Prompts, with ``@mcp.prompt``, and providers of them, with ``mcp.prompts``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..auth.rules import Access
from ..context import Context
from ..errors import ConfigurationError, failure
from ..schema.arguments import Input
from ..schema.json_values import to_json
from ..settings import Settings
from .completion import Completers, completion
from .handlers import Handler, check_handler
from .operation import Arguments, Operation, Result
from .signatures import typed_handler
from .tool_results import text_block
from .wire_format import is_mcp_type, to_builtins, to_wire, without_none


@dataclass(frozen=True, kw_only=True)
class Prompt:
    #: As ``prompts/list`` shows it.
    definition: Mapping[str, Any]
    operation: Operation
    completion: Operation
    completes: bool


@dataclass(frozen=True)
class Provider:
    """Prompts that the app looks up on every request."""

    name: str
    access: Access
    list: Callable[[Context], Iterable[Any]]
    get: Callable[[str, Arguments, Context], Any]

    def __post_init__(self) -> None:
        check_handler(self.list, f"{self.name}: list", "ctx")
        check_handler(self.get, f"{self.name}: get", "name", "args", "ctx")

    def definitions(self, ctx: Context) -> Iterable[Mapping[str, Any]]:
        import mcp_types

        for entry in self.list(ctx):
            yield to_wire(mcp_types.Prompt.model_validate(entry))

    def operation(self, prompt: str) -> Operation:
        return Operation(
            name=self.name,
            access=self.access,
            handler=lambda arguments, ctx: self.get(prompt, arguments, ctx),
            render=_render,
            read_only=True,
        )


def prompt(
    handler: Handler,
    name: str,
    access: Access,
    *,
    description: str | None,
    arguments: Any,
    complete: Completers | None,
) -> Prompt:
    if not (isinstance(name, str) and name and isinstance(description, str | None)):
        raise ConfigurationError(
            f"The name and description of the prompt {name!r} must be strings."
        )

    if arguments is None and (typed := typed_handler(handler, name)):
        handler, arguments = typed, typed.input_schema

    check_handler(handler, name, "args", "ctx")
    schema = Input(arguments, f"The arguments of {name!r}")
    properties = {
        key: each if isinstance(each, dict) else {}  # A raw schema may say just 'true'.
        for key, each in schema.json_schema.get("properties", {}).items()
    }
    required = schema.json_schema.get("required", ())
    listed = [
        without_none(
            name=key, description=each.get("description"), required=key in required
        )
        for key, each in properties.items()
    ]
    # A host's form sends "" for what was left blank, which only free text can mean.
    not_free_text = {
        key
        for key, each in schema.exact_schema.get("properties", {}).items()
        if isinstance(each, dict)
        and (
            "string" not in each.get("type", "string")
            or each.keys() & {"enum", "format"}
            or schema.adapter.parses_text(key)
        )
    }

    def normalize(given: Arguments) -> Arguments:
        return schema.normalize(
            {k: v for k, v in given.items() if v != "" or k not in not_free_text}
        )

    return Prompt(
        definition=to_builtins(
            without_none(name=name, description=description, arguments=listed)
        ),
        operation=Operation(
            name=name,
            access=access,
            normalize=normalize,
            load=schema.load_normalized,
            handler=handler,
            render=_render,
            read_only=True,
        ),
        completion=completion(name, access, complete, properties),
        completes=bool(complete),
    )


def _render(value: Any, settings: Settings) -> Result:
    if value is None:
        raise failure("not_found")

    description = None

    if is_mcp_type(value, "GetPromptResult"):
        value, description = value.messages, value.description
    elif isinstance(value, Mapping) and "messages" in value:
        value, description = value["messages"], value.get("description")

    messages = value if isinstance(value, list | tuple) else [value]
    return without_none(
        description=description and to_json(str(description)),
        messages=[_message(each) for each in messages],
    )


def _message(message: Any) -> dict[str, Any]:
    import mcp_types

    if not isinstance(message, Mapping | mcp_types.PromptMessage):
        message = {"role": "user", "content": message}

    if isinstance(message, Mapping) and isinstance(message.get("content"), str):
        message = {**message, "content": text_block(message["content"])}

    return to_wire(mcp_types.PromptMessage.model_validate(message))
