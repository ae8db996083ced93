"""The adapter for Flask-RESTX's models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flask_restx import fields, marshal
from flask_restx.model import SchemaModel

from .adapter import Adapter
from .coercion import Coercer, Problems
from .generated_schemas import generated_coercer, inline, map_subschemas
from .json_values import to_json
from .schema_nodes import Direction, Node, nullable
from .validation import Validator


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

        node = {key: node[key] for key in ("type", "description") if key in node}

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
