"""Make pydantic describe values as the matching marshmallow fields are described."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from marshmallow import fields
from pydantic.json_schema import GenerateJsonSchema

from ..binary import BASE64
from ..coercion import COERCER, Path, Problems, is_numeric
from ..json_values import to_json
from ..marshmallow.field_coercers import field_coercer, temporal_coercer
from ..marshmallow.scalar_fields import describe_scalar
from ..parsers import parse_datetime
from ..schema_nodes import Direction, Node, note

_BOUNDS = {"ge": "At least", "gt": "More than", "le": "At most", "lt": "Less than"}


class SchemaGenerator(GenerateJsonSchema):
    """Also puts the coercers of those fields in the nodes."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Node:
        node = super().model_schema(schema)
        return self._object(node, schema["cls"].model_config)

    def dataclass_schema(self, schema: Any) -> Node:
        config = getattr(schema["cls"], "__pydantic_config__", {})
        return self._object(super().dataclass_schema(schema), config)

    def typed_dict_schema(self, schema: Any) -> Node:
        config = getattr(schema.get("cls"), "__pydantic_config__", {})
        return self._object(super().typed_dict_schema(schema), config)

    def enum_schema(self, schema: Any) -> Node:
        node = super().enum_schema(schema)
        return self._coerced(node, fields.Enum(schema["cls"], by_value=True))

    def decimal_schema(self, schema: Any) -> Node:
        node = self._like(fields.Decimal())
        return self._coerced(_with_bounds(node, schema), fields.Decimal())

    def time_schema(self, schema: Any) -> Node:
        return self._temporal(schema, fields.Time())

    def date_schema(self, schema: Any) -> Node:
        return self._temporal(schema, fields.Date())

    def datetime_schema(self, schema: Any) -> Node:
        kinds = {"aware": fields.AwareDateTime, "naive": fields.NaiveDateTime}
        field = kinds.get(schema.get("tz_constraint"), fields.DateTime)()
        return {COERCER: _with_offset} | self._temporal(schema, field)

    def uuid_schema(self, schema: Any) -> Node:
        return self._like(fields.UUID())

    def bytes_schema(self, schema: Any) -> Node:
        config = self._config
        own = (
            config.val_json_bytes
            if self.mode == "validation"
            else config.ser_json_bytes
        )

        if own != "base64" and BASE64 not in schema.get("metadata", ()):
            return super().bytes_schema(schema)

        # Limits on the number of bytes are not limits on the length of the text.
        return {"type": "string", "description": "Base64."}

    def _like(self, field: Any) -> Node:
        direction: Direction = "load" if self.mode == "validation" else "dump"
        return describe_scalar(field, direction) or {}

    def _temporal(self, schema: Any, field: Any) -> Node:
        node = _with_bounds(self._like(field), schema)

        # pydantic takes any number for seconds since 1970, or since midnight.
        if self.mode == "validation":
            node[COERCER] = temporal_coercer(field, misreads=is_numeric)

        return node

    def _coerced(self, node: Node, field: Any) -> Node:
        if self.mode == "validation":
            node[COERCER] = field_coercer(field)

        return node

    def _object(self, node: Node, config: Mapping[str, Any]) -> Node:
        if "title" not in config:
            node.pop("title", None)

        # By default pydantic ignores a misspelt name, and the caller would never know.
        if self.mode == "validation" and "properties" in node:
            if config.get("extra") is None:
                node.setdefault("additionalProperties", False)

        return node


def _with_offset(value: Any, path: Path, problems: Problems) -> Any:
    with suppress(ValueError):
        return to_json(parse_datetime(value))

    return value


def _with_bounds(node: Node, schema: Mapping[str, Any]) -> Node:
    for key, words in _BOUNDS.items():
        if schema.get(key) is not None:
            note(node, f"{words} {to_json(schema[key])}.")

    return node
