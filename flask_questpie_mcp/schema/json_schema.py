"""The adapter for schemas that are written in JSON Schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from ..errors import ConfigurationError
from .adapter import Adapter
from .coercion import Problems
from .json_values import encode_text
from .schema_nodes import Direction, Node
from .validation import Validator


class JSONSchema:
    """A schema that is advertised as given, and checked by ``jsonschema``.

    :param schema: Draft 2020-12, unless its ``$schema`` names another. A ``$ref`` must
        point within it: nothing is fetched.
    """

    def __init__(self, schema: Mapping[str, Any]) -> None:
        if not isinstance(schema, Mapping):
            raise ConfigurationError(
                f"'JSONSchema' takes a dict, not {type(schema).__name__}."
            )

        try:
            encoded = msgspec.json.encode(dict(schema), enc_hook=encode_text)
        except (TypeError, ValueError, RecursionError) as e:
            raise ConfigurationError(f"A 'JSONSchema' must be plain JSON: {e}.") from e

        #: A copy of the schema.
        self.schema: dict[str, Any] = msgspec.json.decode(encoded)

    def __repr__(self) -> str:
        return f"JSONSchema({self.schema!r})"


class JSONSchemaAdapter(Adapter):
    verbatim = True

    def __init__(self, spec: JSONSchema, where: str) -> None:
        super().__init__(where)
        self._schema = spec.schema
        self._validator = Validator(spec.schema, where)

    def describe(self, direction: Direction) -> Node:
        return self._schema

    def validate(self, arguments: dict[str, Any]) -> Problems:
        return self._validator.problems(arguments)
