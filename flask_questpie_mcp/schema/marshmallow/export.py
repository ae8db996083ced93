"""Describe a marshmallow schema as JSON Schema, for loading or for dumping.

Start at :func:`export_schema`. marshmallow's own validators become keywords, or else
words in the description.

A schema is described once, outside any request. If its class has an ``__init__`` of its
own, each call loads and dumps through a new instance. Nested schemas are written in
place, and a cycle ends in a plain object, below which arguments are still validated. A
``OneOfSchema`` is one object with the fields of all its variants, since hosts reject a
union at the root.

A field's ``json_schema`` replaces the generated one if it has a ``type``, ``enum``,
``const``, ``anyOf``, ``oneOf`` or ``allOf``, and otherwise adds to it. Results are
checked against it, but arguments by the field, so the two must agree.
"""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Flag
from typing import Any

import msgspec
from marshmallow import EXCLUDE, RAISE, Schema, fields, missing, validate
from marshmallow.exceptions import RegistryError

from ... import compat
from ...errors import ConfigurationError
from ..jsonschema import check_schema
from ..nodes import (
    MAX_NESTING,
    Direction,
    Labels,
    Node,
    add_bound,
    allow_large_integers,
    as_number,
    describe_labels,
    describe_regex,
    note,
    nullable,
    one_of,
    tighten,
    tuple_of,
    types_of,
)
from ..uploads import describe_upload
from ..values import to_json
from .introspection import (
    Field,
    Member,
    Partial,
    counts_whole_units,
    describe_variants,
    is_delimited,
    is_file,
    is_iso_datetime,
    is_many,
    members,
    plucked,
    serialize,
    time_format,
    type_field,
    validators,
    variants,
)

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
    if place.direction == "load" and place.within and is_file(field):
        return describe_upload()

    node = _container(field, place) or describe_scalar(field, place.direction)

    if node is None:
        raise place.error(
            f"a {type(field).__name__}, whose JSON can't be known. State it, as in"
            " metadata={'json_schema': {'type': 'string'}}."
        )

    constrain(node, field, place.direction)

    # NaN and large integers are dumped as null and as strings.
    if place.direction == "dump" and isinstance(field, fields.Number):
        has_nan = getattr(field, "allow_nan", False)
        node = nullable(node) if has_nan else allow_large_integers(node)

    return {**node, **_copy(field.metadata.get("json_schema", {}))}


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


_DECIMAL = r"^-?[0-9]+(\.[0-9]+)?$"
# The format 'time' demands an offset, which a time of day seldom has.
_TIME = r"^([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,6})?)?$"


def describe_scalar(field: Field, direction: Direction) -> Node | None:
    """Return the field's JSON Schema, or ``None`` if it can't be inferred."""
    match field:
        case fields.UUID():
            return {"type": "string", "format": "uuid"}
        case fields.String():
            return {"type": "string"}
        case fields.Number():
            return _number(field, direction)
        case fields.Boolean():
            return _boolean(field, direction)
        case fields.Date() | fields.Time() | fields.DateTime():
            return _temporal(field, direction)
        case fields.TimeDelta():
            kind = "integer" if counts_whole_units(field) else "number"
            return {"type": kind, "description": f"In {field.precision}."}
        case fields.IPv4():
            return {"type": "string", "format": "ipv4"}
        case fields.IPv6():
            return {"type": "string", "format": "ipv6"}
        case fields.IP():
            return {"type": "string", "description": "An IPv4 or IPv6 address."}
        case fields.IPInterface():
            six = isinstance(field, fields.IPv6Interface)
            example = "2001:db8::1/64" if six else "192.0.2.1/24"
            return {"type": "string", "description": f"An interface, as {example}."}
        case fields.Enum():
            return _enum(field, direction)
        case fields.Constant():
            return one_of([to_json(field.constant)])
        case fields.Raw():
            return {}

    # marshmallow 3 has two more names for a field that may be anything.
    anything = (fields.Field, getattr(fields, "Inferred", None))
    return {} if type(field) in anything else None


def _number(field: fields.Number[Any], direction: Direction) -> Node:
    if direction == "dump" and (field.as_string or isinstance(field, fields.Decimal)):
        return {"type": "string"}

    if isinstance(field, fields.Integer):
        return {"type": "integer"}

    # Bounds and choices don't apply to a string, although one is accepted.
    compared = validate.Range | validate.OneOf | validate.NoneOf | validate.Equal

    if isinstance(field, fields.Decimal):
        if not any(isinstance(each, compared) for each in validators(field)):
            return {"type": ["string", "number"], "pattern": _DECIMAL}

    return {"type": "number"}


def _boolean(field: fields.Boolean, direction: Direction) -> Node:
    if direction == "load" and field.truthy:
        if True not in field.truthy or False not in field.falsy:
            return one_of(to_json({*field.truthy, *field.falsy}))

    return {"type": "boolean"}


def _temporal(field: Any, direction: Direction) -> Node:
    match field.OBJ_TYPE, time_format(field):
        case "datetime", "iso":
            return {"type": "string", "format": "date-time"}
        case "date", "iso":
            return {"type": "string", "format": "date"}
        case "time", "iso" if direction == "load":
            return {"type": "string", "pattern": _TIME}
        case "time", "iso":
            return {"type": "string", "description": "A time of day, as HH:MM:SS."}
        case "datetime", "rfc" | "rfc822":
            return {"type": "string", "description": "A date and time by RFC 822."}
        case "datetime", "timestamp" | "timestamp_ms" as name:
            unit = "Seconds" if name == "timestamp" else "Milliseconds"
            node: Node = {"type": "number", "description": f"{unit} since 1970, UTC."}
            return {**node, "minimum": 0} if direction == "load" else node

    return {"type": "string", "description": f"In the format {field.format}."}


def _enum(field: fields.Enum[Any], direction: Direction) -> Node:
    node = one_of(serialize(field, member) for member in field.enum)

    if direction == "load" and field.by_value is True:
        if node.get("enum", []) != [member.value for member in field.enum]:
            raise ValueError("its values are not JSON, so 'by_value' must be a field")

    if issubclass(field.enum, Flag) and field.by_value:
        flags = ", ".join(f"{serialize(field, m)} ({m.name})" for m in field.enum)
        return {"type": node["type"], "description": f"A sum of: {flags}."}

    return node


_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def constrain(node: Node, field: Field, direction: Direction) -> None:
    """Add the keywords for the field's validators. Custom validators add none."""
    for validator in validators(field):
        match validator:
            case validate.Range():
                _range(node, field, validator)
            case validate.Length():
                _length(node, field, validator)
            case validate.ContainsOnly() | validate.ContainsNoneOf():
                _contents(node, field, validator)
            case validate.OneOf() | validate.Equal() if _varies(field, direction):
                pass
            case validate.OneOf():
                choose(node, _values(node, field, validator.choices))
                _label(node, field, validator)
            case validate.Equal():
                choose(node, _values(node, field, [validator.comparable]))
            case validate.NoneOf():
                _forbid(node, _values(node, field, validator.iterable))
            case validate.Regexp():
                describe_regex(node, validator.regex, direction)
            # marshmallow allows more than these formats do, and hosts check results.
            case validate.Email() if direction == "load":
                node["format"] = "email"
            case validate.URL() if direction == "load":
                _url(node, validator)


def advertised(node: Node, field: Field, value: Any) -> Any:
    """Return one of a field's Python values in the form that its node describes."""
    plain = serialize(field, value)

    if isinstance(field, fields.Number) and isinstance(plain, str):
        if "string" not in types_of(node):
            return as_number(Decimal(plain))

    return plain


def choose(node: Node, values: list[Any]) -> None:
    values = [value for value in values if value in node.get("enum", values)]

    if values:
        node["enum"] = values
        node.pop("pattern", None)
    else:  # Validators refuse to compile an empty enum.
        node["not"] = {}


def _varies(field: Field, direction: Direction) -> bool:
    """Return whether equal values may be written differently, as 1.5 and 1.50 are."""
    loose = isinstance(field, fields.Decimal) and field.places is None
    return direction == "dump" and (loose or is_iso_datetime(field))


def _values(node: Node, field: Field, choices: Iterable[Any]) -> list[Any]:
    values: dict[bytes, Any] = {}

    for choice in choices:
        # Validators never see a null: 'allow_none' alone decides on it.
        if choice is not None:
            value = advertised(node, field, choice)
            values[msgspec.json.encode(value)] = value

    # A set's own order differs from one process to the next.
    order = sorted(values) if isinstance(choices, set | frozenset) else values
    return [values[key] for key in order]


def _label(node: Node, field: Field, validator: validate.OneOf) -> None:
    if labels := choice_labels(node, field, validator):
        note(node, describe_labels(labels))


def choice_labels(node: Node, field: Field, validator: validate.OneOf) -> Labels:
    pairs = zip(validator.choices, validator.labels, strict=False)
    return {str(advertised(node, field, c)): str(label) for c, label in pairs}


def _forbid(node: Node, values: list[Any]) -> None:
    if values and node.get("not") != {}:
        before = node.get("not", {}).get("enum", [])
        node["not"] = {"enum": before + [v for v in values if v not in before]}


def _contents(node: Node, field: Field, validator: Any) -> None:
    only = isinstance(validator, validate.ContainsOnly)
    choices = validator.choices if only else validator.iterable

    if isinstance(field, fields.List) and "items" in node:
        item, inner = node["items"], field.inner
        (choose if only else _forbid)(item, _values(item, inner, choices))

        if only:
            _label(item, inner, validator)
    elif not isinstance(field, fields.Nested):
        listed = ", ".join(sorted(map(str, choices)))
        note(node, f"{'Made only of' if only else 'Without any of'}: {listed}.")


def _range(node: Node, field: Field, validator: validate.Range) -> None:
    sides = (
        ("minimum", validator.min, validator.min_inclusive, "At least", "More than"),
        ("maximum", validator.max, validator.max_inclusive, "At most", "Less than"),
    )
    types = types_of(node)

    for keyword, bound, inclusive, inclusive_words, exclusive_words in sides:
        if bound is None or bound in (math.inf, -math.inf):
            continue

        if not {"integer", "number"} & set(types) or isinstance(field, fields.Enum):
            shown = (
                bound if isinstance(field, fields.Number) else serialize(field, bound)
            )
            note(node, f"{inclusive_words if inclusive else exclusive_words} {shown}.")
            continue

        if isinstance(field, fields.TimeDelta):
            bound /= dt.timedelta(**{field.precision: 1})
        elif not isinstance(bound, int | float | Decimal):
            bound = serialize(field, bound)

        add_bound(node, keyword, bound, inclusive)


def _length(node: Node, field: Field, validator: validate.Length) -> None:
    low, high = validator.min, validator.max

    if validator.equal is not None:
        low = high = validator.equal

    # What is measured here is the loaded object, which is not what was sent.
    if isinstance(field, fields.Nested) and not is_many(field):
        return

    if is_delimited(field):
        for words, count in (("Fewest items", low), ("Most items", high)):
            if count is not None:
                note(node, f"{words}: {count}.")

        return

    for kind in _SIZES.keys() & types_of(node):
        if low is not None:
            tighten(node, f"min{_SIZES[kind]}", low)

        if high is not None:
            tighten(node, f"max{_SIZES[kind]}", high)


def _url(node: Node, validator: validate.URL) -> None:
    node["format"] = "uri-reference" if validator.relative else "uri"

    if not validator.absolute:
        note(node, "A relative URL, starting with a slash.")
    elif set(validator.schemes) != validate.URL.default_schemes:
        note(node, f"Schemes: {', '.join(sorted(validator.schemes))}.")
