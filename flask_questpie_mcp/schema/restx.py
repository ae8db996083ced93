"""The adapters for Flask-RESTX's models and request parsers.

A model's ``readonly`` field is not an argument, or is an optional one if it is also
``required``. An unknown name is refused unless the model has a ``Wildcard``.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from flask_restx import fields, marshal
from flask_restx.model import ModelBase, SchemaModel
from flask_restx.reqparse import Argument
from werkzeug.exceptions import HTTPException

from ..errors import ConfigurationError
from .adapter import Adapter
from .coercion import (
    COERCER,
    Coercer,
    Path,
    Problems,
    decoded,
    input_error,
    parse_number,
    parsing,
    without_value,
)
from .generated import generated_coercer, inline
from .jsonschema import Validator
from .nodes import Direction, Node, map_subschemas, note, nullable, object_schema, pick
from .uploads import coerce_upload, describe_upload
from .values import to_json


class ModelAdapter(Adapter):
    """:param spec: A model, or a list of one model for an array, as ``expect`` has."""

    def __init__(self, spec: Any, where: str) -> None:
        super().__init__(where)
        self._many = isinstance(spec, list)
        self._model = spec[0] if self._many else spec
        self._loaded = self._schema("load")
        # A datetime has been parsed already, and a route sends a naive one on as it is.
        self._validator = Validator(self._loaded, where, formats=("date", "uuid"))

    def describe(self, direction: Direction) -> Node:
        return inline(self._schema(direction), direction)

    def coercer(self) -> Coercer:
        return generated_coercer(self._loaded)

    def validate(self, arguments: dict[str, Any]) -> Problems:
        return self._validator.problems(arguments)

    def dump(self, value: Any, max_values: float) -> Any:
        if not isinstance(self._model, SchemaModel):
            value = marshal(value, self._model)

        return to_json(value, max_values)

    def _schema(self, direction: Direction) -> Node:
        definitions: dict[str, Node] = {}
        node = model_reference(self._model, direction, definitions)
        root = {"type": "array", "items": node} if self._many else node
        return root | {"$defs": definitions}


def model_reference(
    model: Any, direction: Direction, definitions: dict[str, Node]
) -> Node:
    """Add a model to the definitions, and return a reference to it."""
    name = str(model.name).replace("/", "_")

    if name not in definitions:
        definitions[name] = {}  # It may contain itself.
        definitions[name] = _object(model, direction, definitions)

    return {"$ref": f"#/$defs/{name}"}


def _object(model: Any, direction: Direction, definitions: dict[str, Node]) -> Node:
    if isinstance(model, SchemaModel):
        return from_swagger(model.__schema__)

    node: Node = {"type": "object", "properties": {}}

    for name, field in _fields(model).items():
        field = field() if isinstance(field, type) else field
        described = _field(field, direction, definitions)

        if isinstance(field, fields.Wildcard):
            node["additionalProperties"] = described
        elif direction == "dump":
            # 'marshal' gives null for whatever the object lacks.
            node["properties"][name] = {"anyOf": [described, {"type": "null"}]}
        elif field.required or not field.readonly:
            node["properties"][name] = described

            if field.required and not field.readonly:
                node.setdefault("required", []).append(name)

    if direction == "load" and node["properties"]:
        node.setdefault("additionalProperties", False)

    return node


def _fields(model: Any) -> dict[str, Any]:
    inherited = [item for each in model.__parents__ for item in _fields(each).items()]
    return dict(inherited) | dict(model)


def _field(field: Any, direction: Direction, definitions: dict[str, Node]) -> Node:
    if isinstance(field, fields.Wildcard):
        return _field(field.container, direction, definitions)

    if isinstance(field, fields.Nested):
        node = model_reference(field.model, direction, definitions)
        node = {"type": "array", "items": node} if field.as_list else node

        if field.description:
            node["description"] = str(field.description)

        if field.allow_null or getattr(field, "nullable", False):
            return {"anyOf": [node, {"type": "null"}]}

        return node

    node = from_swagger(field.__schema__)

    if isinstance(field, fields.List):
        node["items"] = _field(field.container, direction, definitions)
    elif direction == "dump":
        # 'marshal' checks no constraint, and writes decimals and naive times as text.
        if isinstance(field, fields.Fixed | fields.Arbitrary):
            node["type"] = "string"

        node = pick(node, ("type", "description"))

    if type(field) is fields.Raw:  # Swagger 2 can't say "anything", and says "object".
        del node["type"]

    return node


def from_swagger(schema: Mapping[str, Any]) -> Node:
    """Convert Swagger 2's dialect of JSON Schema to draft 2020-12."""
    node = map_subschemas(to_json(schema), from_swagger)

    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"

        if isinstance(node.get(exclusive), bool) and node.pop(exclusive):
            node[exclusive] = node.get(bound)

        for keyword in (bound, exclusive):
            # The bound of a date is text.
            if not isinstance(node.get(keyword, 0), int | float):
                del node[keyword]

    if "example" in node:
        node["examples"] = [node.pop("example")]

    return nullable(node) if node.pop("nullable", False) else node


_PYTHON_TYPES: dict[Any, Node] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    list: {"type": "array"},
    dict: {"type": "object"},
    Decimal: {"type": ["string", "number"]},
}


class ParserAdapter(Adapter):
    """:param arguments: Those of one or more ``RequestParser`` objects."""

    def __init__(self, arguments: Iterable[Argument], where: str) -> None:
        super().__init__(where)
        self._arguments = {each.name: each for each in arguments}
        definitions: dict[str, Node] = {}
        named = self._arguments.items()
        properties = {name: _argument(each, definitions) for name, each in named}
        required = [name for name, each in named if each.required]
        self._schema = object_schema(properties, required) | {"$defs": definitions}
        checked = {name: _to_check(each, properties[name]) for name, each in named}
        self._validator = Validator(self._schema | {"properties": checked}, where)

    def describe(self, direction: Direction) -> Node:
        if direction == "dump":
            raise ConfigurationError(
                f"{self.where} is a parser, which can't dump a result. Give a model."
            )

        return inline(self._schema, direction)

    def coercer(self) -> Coercer:
        properties = {
            name: _with_coercer(self._arguments[name], node)
            for name, node in self._schema["properties"].items()
        }
        return generated_coercer(self._schema | {"properties": properties})

    def validate(self, arguments: dict[str, Any]) -> Problems:
        return self._parse(arguments)[1]

    def load(self, arguments: dict[str, Any]) -> Any:
        loaded, problems = self._parse(arguments)

        if problems:
            raise input_error(problems)

        return loaded

    def _parse(self, given: dict[str, Any]) -> tuple[dict[str, Any], Problems]:
        problems = self._validator.problems(given)
        invalid = {path[0] for path, _ in problems if path}
        loaded = {}

        for name, each in self._arguments.items():
            if name in given and name not in invalid:
                try:
                    values = list(_converted(each, given[name]))
                except (ValueError, TypeError, ArithmeticError, HTTPException) as e:
                    problems.append(((name,), without_value(str(e), given[name])))
                else:
                    many = each.action == "append"
                    loaded[each.dest or name] = values if many else values[0]
            elif each.store_missing:
                default = each.default
                loaded[each.dest or name] = default() if callable(default) else default

        return loaded, problems


def _argument(argument: Argument, definitions: dict[str, Node]) -> Node:
    kind = argument.type
    node: Node

    if argument.location == "files":
        node = describe_upload()
    elif argument.action == "split":
        node = {"type": "string", "description": "Separated by ','."}
    elif isinstance(kind, ModelBase):
        node = model_reference(kind, "load", definitions)
    elif isinstance(kind, type) and kind in _PYTHON_TYPES:
        node = dict(_PYTHON_TYPES[kind])
    elif hasattr(kind, "__schema__"):
        node = from_swagger(kind.__schema__)
    else:  # The app's own function, which gets text unless it reads only JSON.
        node = {} if argument.location == "json" else {"type": "string"}

    if argument.choices and argument.action == "split":
        note(node, f"Each one of: {', '.join(map(str, argument.choices))}.")
    elif argument.choices:
        node["enum"] = to_json(list(argument.choices))

    if argument.action == "append":
        node = {"type": "array", "items": node}

    # In a parser, '{error_msg}' makes the help a template for errors.
    if argument.help and "{error_msg}" not in argument.help:
        node["description"] = f"{argument.help} {node.get('description', '')}".strip()

    if isinstance(argument.default, str | int | float | list):
        node["default"] = to_json(argument.default)

    return node


def _to_check(argument: Argument, node: Node) -> Node:
    """Leave out what the parser itself checks, after it has converted a value."""
    if "items" in node:
        return node | {"items": _to_check(argument, node["items"])}

    if argument.type is bool or argument.location == "files":
        return {}

    return {key: value for key, value in node.items() if key != "enum"}


def _with_coercer(argument: Argument, node: Node) -> Node:
    if "items" in node:
        return node | {"items": _with_coercer(argument, node["items"])}

    if argument.location == "files":
        return node | {COERCER: coerce_upload}

    if argument.type is Decimal and argument.action != "split":
        return node | {COERCER: _decimal_as_text}

    if node.get("type") == "string" and "format" not in node:
        return node | {COERCER: _number_as_text}

    return node | {COERCER: _false_as_empty} if argument.type is bool else node


#: A float would reach the view as its binary expansion.
_decimal_as_text = parsing(
    parse_number, lambda number, _: f"{number:f}", lambda _: True
)


def _number_as_text(value: Any, path: Path, problems: Problems) -> Any:
    """Convert a number to text, a parser's default type even for a ``page``."""
    return str(value) if type(value) in (int, float) else value


def _false_as_empty(value: Any, path: Path, problems: Problems) -> Any:
    """With ``type=bool`` any text but the empty one is true, even ``"false"``."""
    value = decoded(value, bool)

    if not isinstance(value, bool) and value not in ("", None):
        problems.append((path, "Not a valid boolean."))

    return "" if value is False else value


def _converted(argument: Argument, given: Any) -> Iterator[Any]:
    choices = list(argument.choices)

    for value in given if argument.action == "append" else [given]:
        if isinstance(value, str) and argument.trim:
            value = value.strip()

        if isinstance(value, str) and not argument.case_sensitive:
            value, choices = value.lower(), [str(each).lower() for each in choices]

        parts = value.split(",") if argument.action == "split" else [value]
        parts = [argument.convert(each, "=") for each in parts]

        if choices and any(each not in choices for each in parts):
            raise ValueError(f"Must be one of: {', '.join(map(str, choices))}.")

        yield parts if argument.action == "split" else parts[0]
