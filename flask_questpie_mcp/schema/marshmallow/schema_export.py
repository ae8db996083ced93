"""marshmallow schemas as JSON Schema, for loading or for dumping."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from marshmallow import EXCLUDE, RAISE, Schema, fields, missing
from marshmallow.exceptions import RegistryError

from ... import compat
from ...errors import ConfigurationError
from ..json_values import to_json
from ..schema_nodes import (
    MAX_NESTING,
    Direction,
    Node,
    allow_large_integers,
    nullable,
    tuple_of,
    types_of,
)
from ..validation import check_schema
from .introspection import (
    Field,
    Member,
    Partial,
    is_delimited,
    is_many,
    members,
    plucked,
)
from .one_of_schema import describe_variants, type_field, variants
from .scalar_fields import describe_scalar
from .validator_keywords import advertised, constrain

_ANNOTATIONS = ("title", "examples", "deprecated", "x-mcp-header")
#: A 'json_schema' with one of these replaces the field's own. Any other extends it.
_DEFINING = {"type", "enum", "const", "anyOf", "oneOf", "allOf"}


def as_schema(spec: Any, where: str) -> Schema:
    """Return a schema instance for a class, instance, dict of fields or ``None``."""
    if isinstance(spec, Schema):
        return spec

    if isinstance(spec, type) and issubclass(spec, Schema):
        return spec()

    if spec is not None and not isinstance(spec, Mapping):
        is_class = isinstance(spec, type)
        found = f"the class {spec.__name__}" if is_class else type(spec).__name__
        raise ConfigurationError(
            f"{where} must be a marshmallow schema, a dict of fields, a pydantic model"
            f" or a JSONSchema, not {found}."
        )

    for name, field in (spec or {}).items():
        if not isinstance(name, str) or not isinstance(field, fields.Field):
            raise ConfigurationError(
                f"{where} is a dict, so {name!r} must name a field instance, such as"
                " 'fields.String()'. Wrap a JSON Schema in 'JSONSchema(...)'."
            )

    return Schema.from_dict({str.__str__(k): v for k, v in (spec or {}).items()})()


def export_schema(schema: Schema, direction: Direction, where: str) -> Node:
    node = _object(schema, _Location(direction, where), None)
    return {"type": "array", "items": node} if schema.many else node


def export_field(field: Field, direction: Direction, where: str) -> Node:
    return _member(Member(field.name or "", field), _Location(direction, where))


def stated_schema(field: Field) -> Node | None:
    """Return the field's ``json_schema``, if it replaces the generated one."""
    stated = field.metadata.get("json_schema")

    if not isinstance(stated, Mapping):
        return None

    holds_fields = (fields.Nested, fields.List, fields.Tuple, fields.Mapping)
    known = (
        isinstance(field, holds_fields) or describe_scalar(field, "dump") is not None
    )
    return None if known and not _DEFINING & stated.keys() else _copy(stated)


def _copy(stated: Mapping[str, Any]) -> Node:
    # Unlike a result, a bound must stay a number however large it is.
    node: Node = msgspec.json.decode(msgspec.json.encode(stated, enc_hook=to_json))
    return node


@dataclass(frozen=True)
class _Location:
    """The position of an export in the schema that it walks."""

    direction: Direction
    where: str
    path: tuple[str, ...] = ()
    partial: Partial = None
    #: The enclosing schemas, to detect cycles.
    within: tuple[object, ...] = ()

    @property
    def name(self) -> str:
        return ".".join(filter(None, self.path))

    def error(self, problem: str) -> ConfigurationError:
        field = f"the field {self.name!r}" if self.name else "a field"
        return ConfigurationError(f"{self.where} has {field}, {problem}")


def _object(schema: Schema, place: _Location, unknown: str | None) -> Node:
    identity = (type(schema), tuple(schema.fields))

    if identity in place.within or len(place.within) >= MAX_NESTING:
        return {"type": "object"}

    place = replace(place, within=(*place.within, identity))

    if type_field(schema):
        if place.partial is None:
            place = replace(place, partial=schema.partial)

        nodes = {
            name: _object(each, place, unknown or schema.unknown)
            for name, each in variants(schema).items()
        }
        return describe_variants(schema, nodes, place.where)

    listed = list(members(schema, place.direction, place.partial))
    node: Node = {
        "type": "object",
        "properties": {member.key: _member(member, place) for member in listed},
    }

    if required := [m.key for m in listed if _is_required(m, place.direction)]:
        node["required"] = required

    if place.direction == "load":
        if (unknown := unknown or schema.unknown) != EXCLUDE:
            node["additionalProperties"] = unknown != RAISE
    elif "post_dump" not in compat.schema_hooks(schema):  # A hook may add keys.
        node["additionalProperties"] = False

    return node


def _is_required(member: Member, direction: Direction) -> bool:
    always_dumped = direction == "dump" and member.field.dump_default is not missing
    return member.required or always_dumped


def _member(member: Member, place: _Location) -> Node:
    field = member.field
    node = _field(
        field, replace(place, path=(*place.path, member.key), partial=member.partial)
    )
    default = field.load_default

    if place.direction == "dump" or member.skippable or callable(default):
        return node

    if default is not missing and default is not None:
        # A default is never validated, so it may be something the field can't write.
        with suppress(TypeError, ValueError, AttributeError, KeyError, ArithmeticError):
            node.setdefault("default", advertised(node, field, default))

    return node


def _field(field: Field, place: _Location) -> Node:
    metadata = field.metadata

    if not isinstance(metadata.get("json_schema", {}), Mapping):
        raise place.error("whose 'json_schema' must be a dict.")

    try:
        node = stated_schema(field)

        if node is None:
            node = _inferred(field, place)

        node.update({k: to_json(metadata[k]) for k in _ANNOTATIONS if k in metadata})
    except (TypeError, ValueError, AttributeError, KeyError, RegistryError) as e:
        raise place.error(
            f"which can't be described ({e}). Correct it, or state its schema with"
            " metadata={'json_schema': {...}}."
        ) from e

    if "json_schema" in metadata:
        check_schema(node, f"{place.where}, in the 'json_schema' of {place.name!r},")

    if description := metadata.get("description"):
        node["description"] = f"{description} {node.get('description', '')}".strip()

    dumps_none = place.direction == "dump" and field.dump_default is None

    # Clients drop a tool whose mirrored argument has more than one type.
    if (field.allow_none or dumps_none) and "x-mcp-header" not in node:
        return nullable(node)

    return node


def _inferred(field: Field, place: _Location) -> Node:
    node = _container(field, place) or describe_scalar(field, place.direction)

    if node is None:
        raise place.error(
            f"a {type(field).__name__}, whose JSON can't be known. State it, as in"
            " metadata={'json_schema': {'type': 'string'}}."
        )

    constrain(node, field, place.direction)

    if place.direction == "dump" and isinstance(field, fields.Number):
        node = _as_dumped(node, field)

    return {**node, **_copy(field.metadata.get("json_schema", {}))}


def _as_dumped(node: Node, field: Field) -> Node:
    """Allow for NaN and large integers, which are dumped as null and strings."""
    if getattr(field, "allow_nan", False):
        return nullable(node)

    return allow_large_integers(node)


def _container(field: Field, place: _Location) -> Node | None:
    match field:
        case _ if is_delimited(field):
            between = field.delimiter  # type: ignore[attr-defined]
            return {"type": "string", "description": f"Separated by {between!r}."}
        case fields.Nested():
            node = _nested(field, place)
            return {"type": "array", "items": node} if is_many(field) else node
        case fields.List():
            return {"type": "array", "items": _field(field.inner, place)}
        case fields.Tuple():
            return tuple_of([_field(each, place) for each in field.tuple_fields])
        case fields.Mapping():
            return _mapping(field, place)

    return None


def _nested(field: fields.Nested, place: _Location) -> Node:
    if place.direction == "load" and field.many and not field.schema.many:
        raise place.error(
            "which this version of marshmallow can't load. Give 'many=True' to the"
            " nested schema's instance, or nest its class."
        )

    if isinstance(field, fields.Pluck):
        inner = copy(plucked(field))

        # A lone null is handled by the outer field, and never reaches the inner one.
        if place.direction == "load" and not is_many(field):
            inner.allow_none = False

        return _field(inner, place)

    # A function may build a new class each time, so it stands for its schema.
    if callable(field.nested) and not isinstance(field.nested, type):
        if field.nested in place.within:
            return {"type": "object"}

        place = replace(place, within=(*place.within, field.nested))

    return _object(field.schema, place, field.unknown)


def _mapping(field: fields.Mapping[Any], place: _Location) -> Node:
    node: Node = {"type": "object"}

    if field.value_field is not None:
        node["additionalProperties"] = _field(field.value_field, place) or True

    if field.key_field is not None:
        keys = _field(field.key_field, place)

        if "integer" in types_of(keys):
            node["propertyNames"] = (
                {"enum": [str(key) for key in keys["enum"]]}
                if "enum" in keys
                else {"pattern": "^-?[0-9]+$"}
            )
        elif keys.get("type") == "string" and len(keys) > 1:
            node["propertyNames"] = keys

    return node
