"""The adapter for pydantic models, and for the other types that pydantic validates."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec
import pydantic

from ..adapter import Adapter
from ..binary import use_base64
from ..coercion import Coercer, Path, Problem, Problems, json_schema_coercer
from ..generated_schemas import generated_coercer, inline
from ..input_problems import MISSING_FIELD, UNKNOWN_FIELD, input_error, without_value
from ..json_values import to_json
from ..schema_nodes import Direction, Node
from ..validation import ResultError
from .annotation_models import cannot_describe, with_usable_typed_dicts
from .schema_generator import SchemaGenerator

_MESSAGES = {
    "missing": MISSING_FIELD,
    "extra_forbidden": UNKNOWN_FIELD,
    # pydantic's own would name the Python class.
    "model_type": "Must be an object.",
    "dataclass_type": "Must be an object.",
}


class PydanticAdapter(Adapter):
    """:param spec: A model, a dataclass, a ``TypedDict``, or a type made of them."""

    def __init__(self, spec: Any, where: str, for_view: bool) -> None:
        super().__init__(where)
        self._generated: dict[Direction, Node] = {}

        try:
            self._type = pydantic.TypeAdapter(with_usable_typed_dicts(spec, {}))
        except (pydantic.PydanticUserError, NameError) as e:
            raise cannot_describe(where, e) from e

        if not for_view:
            use_base64(self._type)

    def describe(self, direction: Direction) -> Node:
        node = inline(self._schema(direction), direction)
        # The class's docstring is for its developers. The tool has a description.
        node.pop("description", None)
        return node

    def coercer(self) -> Coercer:
        return generated_coercer(self._schema("load"))

    def validate(self, arguments: dict[str, Any]) -> Problems:
        try:
            self._parse(arguments)
        except pydantic.ValidationError as e:
            return list(_problems(e, arguments))

        return []

    def load(self, arguments: dict[str, Any]) -> Any:
        try:
            return self._parse(arguments)
        except pydantic.ValidationError as e:
            raise input_error(_problems(e, arguments)) from None

    def dump(self, value: Any, max_values: float) -> Any:
        try:
            value = self._type.validate_python(
                value, from_attributes=True, by_name=True
            )
        except pydantic.ValidationError as e:
            error = e.errors()[0]
            raise ResultError(f"pydantic's {error['type']!r}.", error["loc"]) from None

        plain = self._type.dump_python(
            value, mode="json", by_alias=True, warnings=False
        )
        plain = to_json(plain, max_values)
        return self._add_offsets(plain, (), []) if self._add_offsets else plain

    def parses_text(self, key: str) -> bool:
        return "pattern" in self.describe("load")["properties"][key]

    def _parse(self, arguments: dict[str, Any]) -> Any:
        # As JSON, since a strict model takes a date or a UUID as text only from JSON.
        return self._type.validate_json(msgspec.json.encode(arguments), by_alias=True)

    def _schema(self, direction: Direction) -> Node:
        if direction not in self._generated:
            try:
                self._generated[direction] = self._type.json_schema(
                    mode="validation" if direction == "load" else "serialization",
                    schema_generator=SchemaGenerator,
                )
            except pydantic.PydanticUserError as e:
                raise cannot_describe(self.where, e) from e

        return self._generated[direction]

    @cached_property
    def _add_offsets(self) -> Coercer | None:
        """pydantic dumps a naive datetime with no offset, which hosts reject."""
        if b'"date-time"' not in msgspec.json.encode(self.describe("dump")):
            return None

        return json_schema_coercer(self._schema("dump"))


def _problems(error: pydantic.ValidationError, given: Any) -> Iterator[Problem]:
    seen = set()

    for each in error.errors(include_url=False):
        kind, context = each["type"], each.get("ctx", {})
        path = _path(each["loc"], given, kind == "missing")

        if kind in _MESSAGES:
            message = _MESSAGES[kind]
        elif kind in ("value_error", "assertion_error"):
            message = without_value(
                str(context.get("error", each["msg"])), each["input"]
            )
        else:
            rule = [v for k, v in context.items() if k not in ("tag", "error")]
            message = without_value(f"{each['msg'].rstrip('.')}.", each["input"], rule)

        if (path, message) not in seen:
            seen.add((path, message))
            yield path, message


def _path(location: Path, given: Any, missing: bool) -> Path:
    """Return a location without the names that pydantic gives a union's members."""
    path = []

    for step in location[:-1] if missing else location:
        if isinstance(given, dict | list):
            if step in (given if isinstance(given, dict) else range(len(given))):
                path.append(step)
                given = given[step]  # type: ignore[index]

    return (*path, *location[-1:]) if missing else tuple(path)
