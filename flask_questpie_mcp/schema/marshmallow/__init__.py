"""The adapter for marshmallow schemas."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from marshmallow import Schema, ValidationError, fields, validate

from ..adapter import Adapter
from ..coercion import Coercer, Problem
from ..input_problems import input_error
from ..schema_nodes import Direction, Labels, Node
from .dumping import dumper
from .error_messages import flatten_messages
from .field_coercers import schema_coercer
from .flat_schemas import is_flat, load_flat
from .introspection import Field, members, validators
from .schema_copies import for_validation
from .schema_export import as_schema, export_schema
from .validator_keywords import choice_labels

_PARSED_FROM_TEXT = (
    *(fields.Decimal, fields.IP, fields.IPInterface),
    *(fields.Date, fields.Time, fields.DateTime),
)


class MarshmallowAdapter(Adapter):
    """:param spec: A schema or its class, a dict of fields, or ``None`` for none."""

    def __init__(self, spec: Any, where: str) -> None:
        super().__init__(where)
        self._schema = as_schema(spec, where)

    def describe(self, direction: Direction) -> Node:
        return export_schema(self._schema, direction, self.where)

    def coercer(self) -> Coercer:
        return schema_coercer(self._schema)

    def validate(self, arguments: dict[str, Any]) -> Iterable[Problem]:
        messages = self._validating_schema.validate(arguments)
        return flatten_messages(messages, self._schema, arguments)

    def load(self, arguments: dict[str, Any]) -> Any:
        if self._is_flat and type(arguments) is dict:
            if (loaded := load_flat(self._schema, arguments)) is not None:
                return loaded

        try:
            return self._schema.load(arguments)
        except ValidationError as e:
            problems = flatten_messages(e.messages, self._schema, arguments)
            raise input_error(problems) from None

    def dump(self, value: Any, max_values: float) -> Any:
        return self._dump(value, max_values)

    def labels(self, key: str, node: Node) -> Labels:
        field = self.fields.get(key)

        if field is None:
            return {}

        item = field.inner if isinstance(field, fields.List) else field
        return {
            choice: label
            for validator in (*validators(item), *validators(field))
            if isinstance(validator, validate.OneOf)
            for choice, label in choice_labels(node, item, validator).items()
        }

    def parses_text(self, key: str) -> bool:
        return isinstance(self.fields.get(key), _PARSED_FROM_TEXT)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The fields that are loaded, by argument."""
        return {member.key: member.field for member in members(self._schema, "load")}

    @cached_property
    def _is_flat(self) -> bool:
        return is_flat(self._schema)

    @cached_property
    def _validating_schema(self) -> Schema:
        return for_validation(self._schema)

    @cached_property
    def _dump(self) -> Callable[[Any, float], Any]:
        return dumper(self._schema)
