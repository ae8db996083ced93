"""The adapter for pydantic models, dataclasses, typed dicts and annotated parameters.

pydantic validates them all. It is made to describe and coerce each value as the
matching marshmallow field does.

- Arguments are validated as JSON, so a strict model works too. Beside a file they are
  validated as Python values, and a strict model then takes no date or UUID.
- ``bytes`` are base64 from pydantic 2.13. An older one needs ``Base64Bytes``.
- In a union of models, values are coerced and unknown names refused only if a
  ``Literal`` field tells the models apart.
- Before Python 3.12, a nested ``TypedDict`` must come from ``typing_extensions``.
"""

from __future__ import annotations

import operator
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial, reduce
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import msgspec
import pydantic
import typing_extensions
from marshmallow import fields
from pydantic.json_schema import GenerateJsonSchema
from werkzeug.datastructures import FileStorage

from ..errors import ConfigurationError
from .adapter import Adapter
from .coercion import (
    COERCER,
    MISSING_FIELD,
    UNKNOWN_FIELD,
    Coercer,
    Path,
    Problem,
    Problems,
    input_error,
    is_numeric,
    json_schema_coercer,
    parse_datetime,
    without_value,
)
from .generated import generated_coercer, inline
from .jsonschema import ResultError
from .marshmallow.coercion import field_coercer, temporal_coercer
from .marshmallow.export import describe_scalar
from .nodes import Direction, Node, map_subschemas, note, pick
from .uploads import coerce_upload, describe_upload, takes_files
from .values import BASE64, to_json, use_base64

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
        if self._takes_files:
            return self._type.validate_python(
                arguments, by_alias=True, context={BASE64: True}
            )

        # As JSON, since a strict model takes a date or a UUID as text only from JSON.
        return self._type.validate_json(msgspec.json.encode(arguments), by_alias=True)

    def _schema(self, direction: Direction) -> Node:
        if direction not in self._generated:
            try:
                node = self._type.json_schema(
                    mode="validation" if direction == "load" else "serialization",
                    schema_generator=SchemaGenerator,
                )
            except pydantic.PydanticUserError as e:
                raise cannot_describe(self.where, e) from e

            is_load = direction == "load"
            self._generated[direction] = _with_file_nodes(node) if is_load else node

        return self._generated[direction]

    @cached_property
    def _takes_files(self) -> bool:
        return takes_files(self._schema("load"))

    @cached_property
    def _add_offsets(self) -> Coercer | None:
        """pydantic dumps a naive datetime with no offset, which hosts reject."""
        if b'"date-time"' not in msgspec.json.encode(self.describe("dump")):
            return None

        return json_schema_coercer(self._schema("dump"))


def _with_file_nodes(node: Node) -> Node:
    """The API frameworks' types for a file describe it as OpenAPI does."""
    if node.get("format") != "binary":
        return map_subschemas(node, _with_file_nodes)

    return describe_upload() | pick(node, ["description"]) | {COERCER: coerce_upload}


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


def parameters_model(parameters: Mapping[str, tuple[Any, Any]], where: str) -> Any:
    """Return a model that has a field for each parameter, in the same order.

    :param parameters: Each one's annotation, and its default or ``...``.
    """
    # A parameter may have a name that a field can't, such as 'json' or '_id'.
    names = {f"mcp_parameter_{index}": name for index, name in enumerate(parameters)}
    config = pydantic.ConfigDict(
        # Nested dataclasses and typed dicts inherit it.
        alias_generator=lambda key: names.get(key, key),
        val_json_bytes="base64",
    )

    try:
        declared: dict[str, Any] = {
            key: (_described(_with_files(with_usable_typed_dicts(kind, {}))), default)
            for key, (kind, default) in zip(names, parameters.values(), strict=True)
        }
        return pydantic.create_model("Arguments", __config__=config, **declared)
    except (pydantic.PydanticUserError, NameError) as e:
        raise cannot_describe(where, e) from e


def _with_files(annotation: Any) -> Any:
    if annotation is FileStorage:
        return pydantic.InstanceOf[FileStorage]

    return _map_arguments(annotation, _with_files)


def _described(annotation: Any) -> Any:
    """Read ``Annotated[int, "text"]`` as a description."""
    if get_origin(annotation) is Annotated:
        for each in get_args(annotation)[1:]:
            if isinstance(each, str):
                return Annotated[annotation, pydantic.Field(description=each)]

    return annotation


def with_usable_typed_dicts(annotation: Any, copies: dict[Any, Any]) -> Any:
    """Copy each ``typing.TypedDict``, which pydantic refuses before Python 3.12."""
    if sys.version_info >= (3, 12):
        return annotation

    if typing.is_typeddict(annotation):
        if annotation not in copies:
            make: Any = typing_extensions.TypedDict
            copy = copies[annotation] = make(annotation.__name__, {})
            hints = typing_extensions.get_type_hints(annotation, include_extras=True)
            copy.__doc__ = annotation.__doc__
            copy.__required_keys__ = annotation.__required_keys__
            copy.__annotations__ = {
                key: with_usable_typed_dicts(hint, copies)
                for key, hint in hints.items()
            }

        return copies[annotation]

    return _map_arguments(annotation, partial(with_usable_typed_dicts, copies=copies))


def _map_arguments(annotation: Any, function: Callable[[Any], Any]) -> Any:
    old = get_args(annotation)
    new = tuple(map(function, old))

    if new == old:
        return annotation

    if (origin := get_origin(annotation)) is UnionType:
        return reduce(operator.or_, new)

    return origin[new if len(new) > 1 else new[0]]


def cannot_describe(where: str, error: Exception) -> ConfigurationError:
    reason = str(error).splitlines()[0].partition(" Set `arbitrary")[0].rstrip(".")
    return ConfigurationError(
        f"{where} can't be described: {reason}. Use types that JSON can carry, defined"
        " at the top level of a module."
    )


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

    def bool_schema(self, schema: Any) -> Node:
        return self._coerced(super().bool_schema(schema), fields.Boolean())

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
            # Its format would be a file's.
            return super().bytes_schema(schema) | {"format": None}

        # Limits on the number of bytes are not limits on the length of the text.
        return {"type": "string", "description": "Base64."}

    def is_instance_schema(self, schema: Any) -> Node:
        if schema["cls"] is FileStorage and self.mode == "validation":
            return {"format": "binary"}

        return super().is_instance_schema(schema)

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
