"""Put a route's whole body under the one argument ``body``.

That is done if it is not an object, or if a field has the name of another argument.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from marshmallow import Schema, fields

from ...schema import adapt
from ...schema.adapter import Adapter
from ...schema.coercion import Coercer, Problem, object_coercer
from ...schema.input_problems import MISSING_FIELD
from ...schema.json_schema import JSONSchema
from ...schema.schema_nodes import Direction, Node, pick, with_references_under

#: The keywords whose subschemas stay at the root of the tool's schema.
DEFINITIONS = ("$defs", "definitions")


def wrap_non_object(body: Any, where: str) -> Any:
    """Return a schema with the one argument ``body``, or ``None`` for an object."""
    if body is None:
        return None

    if isinstance(body, Schema) and body.many:
        return {"body": fields.Nested(body, many=True, required=True)}

    if isinstance(body, JSONSchema) and body.schema.get("type") != "object":
        return JSONSchema(under_body(body.schema) | {"required": ["body"]})

    if isinstance(body, Schema | JSONSchema | Mapping):
        return None

    adapter = adapt(body, where, for_view=True)
    is_object = adapter.describe("load").get("type") == "object"
    return None if is_object else _UnderBody(adapter)


def under_body(schema: Node) -> Node:
    schema = with_references_under("body", schema, keep=DEFINITIONS)
    inner = {k: v for k, v in schema.items() if k not in (*DEFINITIONS, "$schema")}
    outer: Node = {
        "type": "object",
        "properties": {"body": inner},
        "additionalProperties": False,
    }

    if schema.get("required"):
        outer["required"] = ["body"]

    return outer | pick(schema, DEFINITIONS)


class _UnderBody(Adapter):
    def __init__(self, inner: Adapter) -> None:
        super().__init__(inner.where)
        self._inner = inner

    def describe(self, direction: Direction) -> Node:
        return under_body(self._inner.describe(direction)) | {"required": ["body"]}

    def coercer(self) -> Coercer:
        return object_coercer({"body": self._inner.coercer()})

    def validate(self, arguments: dict[str, Any]) -> Iterator[Problem]:
        if "body" not in arguments:
            yield ("body",), MISSING_FIELD
        else:
            for path, message in self._inner.validate(arguments["body"]):
                yield ("body", *path), message
