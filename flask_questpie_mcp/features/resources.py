"""Resources and URI templates, with ``@mcp.resource``."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

import msgspec

from ..auth.rules import Access
from ..context import Context
from ..errors import ConfigurationError, ToolError, failure
from ..schema import adapt
from ..schema.arguments import Input
from ..schema.json_values import to_json
from ..settings import Settings
from .budgets import encode_output
from .completion import Completers, completion
from .handlers import Handler, check_handler
from .operation import Arguments, Operation, Result
from .signatures import TypedHandler, typed_handler
from .wire_format import to_builtins, without_none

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
        blob = b64encode(value).decode()
        return {"mimeType": "application/octet-stream", "blob": blob}

    text = encode_output(to_json(value, settings.max_value_nodes), settings).decode()
    return {"mimeType": "application/json", "text": text}
