"""Build resources, URI templates and prompts, and complete their arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import Any

import msgspec

from ..auth.rules import Access
from ..compat import signature
from ..config import Settings
from ..context import Context
from ..errors import ConfigurationError, ToolError, failure
from ..operation import (
    Arguments,
    Operation,
    Result,
    encode_output,
    is_mcp_type,
    text_block,
    to_builtins,
    to_wire,
    without_none,
)
from ..release import check_keys, takes
from ..schema import Input, adapt
from ..schema.values import to_json
from .signatures import Handler, TypedHandler, check_handler, typed_handler

Completers = Mapping[str, Callable[..., Iterable[Any]]]

_MAX_VALUES = 100  # The specification's limit.


def completion(
    name: str, access: Access, completers: Completers | None, known: Collection[str]
) -> Operation:
    """Build the operation that completes an argument, under its owner's access.

    It takes the argument's ``name``, its ``value`` so far, and the other ``arguments``.
    """
    completers = dict(check_keys(completers or {}, known, f"'complete' of {name!r}"))

    with_arguments = {key for key, each in completers.items() if _takes_arguments(each)}

    for argument in completers.keys() - with_arguments:
        check_handler(completers[argument], f"{name}: {argument}", "prefix", "ctx")

    def complete(argument: Arguments, ctx: Context) -> Iterable[Any]:
        completer = completers.get(argument["name"])

        if completer is None:
            return ()

        if argument["name"] not in with_arguments:
            return completer(argument["value"], ctx)

        others = {k: v for k, v in argument["arguments"].items() if k in known}
        return completer(argument["value"], ctx, others)

    return Operation(
        name=name,
        access=access,
        handler=complete,
        render=_render_completion,
        read_only=True,
    )


def _takes_arguments(completer: Callable[..., Any]) -> bool:
    """Whether the third parameter is named ``arguments``, or is required."""
    if not (callable(completer) and takes(completer, "prefix", "ctx", "arguments")):
        return False

    with suppress(ValueError):  # A function written in C may have no signature.
        if list(signature(completer).parameters)[2:3] == ["arguments"]:
            return True

    return not takes(completer, "prefix", "ctx")


def _render_completion(found: Iterable[Any] | None, settings: Settings) -> Result:
    if isinstance(found, str):
        found = [found]

    values = [to_json(str(value)) for value in islice(found or (), _MAX_VALUES + 1)]

    if len(values) > _MAX_VALUES:
        return {"completion": {"values": values[:-1], "hasMore": True}}

    return {"completion": {"values": values, "total": len(values), "hasMore": False}}


Matcher = Callable[[str], Mapping[str, Any] | None]

_HAS_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:\S*")


@dataclass(frozen=True, kw_only=True)
class Resource:
    #: The URI, or the URI template.
    uri: str
    is_template: bool
    #: Returns a URI's variables, or ``None`` if the URI is not this resource's.
    match: Matcher
    #: As ``resources/list`` or ``resources/templates/list`` shows it.
    definition: Mapping[str, Any]
    #: Reads ``{"uri": uri}``.
    operation: Operation
    completion: Operation
    completes: bool
    is_listed: bool = True


def resource(
    handler: Handler,
    uri: str,
    access: Access,
    *,
    name: str,
    description: str | None = None,
    mime_type: str | None = None,
    meta: Mapping[str, Any] | None = None,
    complete: Completers | None = None,
    matcher: Matcher | None = None,
) -> Resource:
    match, variables = (matcher, []) if matcher else _parse(uri)
    described = {} if meta is None else {"_meta": _checked_meta(meta, uri)}

    if typed := typed_handler(handler, uri):
        handler = _with_typed_variables(typed, uri, variables)

    check_handler(handler, uri, "args", "ctx")

    def read(arguments: Arguments, ctx: Context) -> tuple[str, Any]:
        asked = arguments["uri"]
        values = dict(match(asked) or {})

        # No database stores NUL in text, so there can be no match.
        if any("\0" in "".join(value) for value in values.values()):
            return asked, None

        return asked, handler(values, ctx)

    def render(found: tuple[str, Any], settings: Settings) -> Result:
        asked, value = found
        contents = {"uri": asked} | _contents(value, settings)

        if mime_type:
            contents["mimeType"] = str.__str__(mime_type)

        return {"contents": [contents | described]}

    definition = without_none(name=name, description=description, mimeType=mime_type)

    if not all(isinstance(text, str) for text in definition.values()):
        raise ConfigurationError(
            f"The name, description and MIME type of {uri!r} must be strings."
        )

    return Resource(
        uri=uri,
        is_template=bool(variables),
        match=match,
        definition=to_builtins(
            {"uriTemplate" if variables else "uri": uri} | definition | described
        ),
        operation=Operation(
            name=name, access=access, handler=read, render=render, read_only=True
        ),
        completion=completion(name, access, complete, variables),
        completes=bool(complete),
    )


def _checked_meta(meta: Mapping[str, Any], uri: str) -> dict[str, Any]:
    try:
        return msgspec.convert(to_builtins(meta), dict[str, Any])
    except (TypeError, ValueError, msgspec.ValidationError) as e:
        raise ConfigurationError(f"'meta' of {uri!r} must be a JSON object: {e}") from e


def _with_typed_variables(
    typed: TypedHandler, uri: str, variables: list[str]
) -> Handler:
    schema = Input(typed.input_schema, f"The signature of {uri!r}")

    if not (
        set(schema.json_schema.get("required", ()))
        <= set(variables)
        <= schema.json_schema["properties"].keys()
    ):
        raise ConfigurationError(
            f"The handler of {uri!r} must take (args, ctx), or have a parameter for"
            " each of the URI's variables and require no other."
        )

    output = typed.returns and adapt(typed.returns, f"The return type of {uri!r}")

    def handler(values: Arguments, ctx: Context) -> Any:
        try:
            loaded = schema.load(values)
        except ToolError:  # As for a URL that its converter rejects, nothing is there.
            return None

        value = typed(loaded, ctx)
        return output.dump(value, inf) if output and value is not None else value

    return handler


def _parse(uri: str) -> tuple[Matcher, list[str]]:
    if not isinstance(uri, str) or not _HAS_SCHEME.fullmatch(uri):
        raise ConfigurationError(
            f"{uri!r} can't name a resource. Use a URI with a scheme, such as"
            " 'notes://today' or 'notes://{day}'."
        )

    if "{" not in uri:
        return lambda asked: {} if asked == uri else None, []

    from mcp.shared.uri_template import InvalidUriTemplate, UriTemplate

    try:
        template = UriTemplate.parse(uri)
    except InvalidUriTemplate as e:
        raise ConfigurationError(f"{uri!r} is not a URI template: {e}") from e

    return template.match, template.variable_names


def _contents(value: Any, settings: Settings) -> dict[str, str]:
    if value is None:
        raise failure("not_found")

    if isinstance(value, str):
        return {"mimeType": "text/plain", "text": to_json(str.__str__(value))}

    if isinstance(value, bytes | bytearray | memoryview):
        return {"mimeType": "application/octet-stream", "blob": to_json(value)}

    text = encode_output(to_json(value, settings.max_value_nodes), settings).decode()
    return {"mimeType": "application/json", "text": text}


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
            render=_render_prompt,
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
            render=_render_prompt,
            read_only=True,
        ),
        completion=completion(name, access, complete, properties),
        completes=bool(complete),
    )


def _render_prompt(value: Any, settings: Settings) -> Result:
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
