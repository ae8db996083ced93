"""Inspect schemas and their fields, in the same way on marshmallow 3 and 4.

That includes marshmallow-oneofschema's ``OneOfSchema``, which picks a schema by type.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from inspect import isfunction
from typing import Any, TypeAlias, TypeVar

from marshmallow import Schema, fields, validate

from ... import compat
from ...config import app_zone
from ...errors import ConfigurationError
from ..coercion import Coercer, Path, Problems, decoded, unchanged
from ..nodes import Direction, Node, note, one_of
from ..values import to_json

Field: TypeAlias = "fields.Field[Any]"
#: marshmallow's ``partial``: all fields, some by name, or left to the schema.
Partial: TypeAlias = bool | Collection[str] | None

_LIBRARIES = ("marshmallow", "marshmallow_sqlalchemy")
_METHODS = [
    name
    for name, member in vars(Schema).items()
    if isfunction(member) and not name.startswith("__")
]


@dataclass(frozen=True)
class Member:
    """A field in its schema."""

    #: The field's name in JSON.
    key: str
    field: Field
    #: A partial load skips the field when it is absent, and applies no default.
    skippable: bool = False
    #: The ``partial`` that is passed to the schemas nested in the field.
    partial: Partial = None

    @property
    def required(self) -> bool:
        return self.field.required and not self.skippable


def members(
    schema: Schema, direction: Direction, partial: Partial = None
) -> Iterator[Member]:
    if direction == "dump":
        for name, field in schema.dump_fields.items():
            yield Member(key_of(name, field), field)

        return

    if partial is None:
        partial = schema.partial

    for name, field in schema.load_fields.items():
        if partial is None or isinstance(partial, bool):
            yield Member(key_of(name, field), field, bool(partial), partial)
        else:
            prefix = f"{name}."
            within = [n.removeprefix(prefix) for n in partial if n.startswith(prefix)]
            yield Member(key_of(name, field), field, name in partial, within)


def is_plain(schema: Schema) -> bool:
    """Return whether the schema has no hooks and overrides no methods."""
    kind = type(schema)
    return (
        schema.dict_class is dict
        and not compat.schema_hooks(schema)
        and all(getattr(kind, name) is getattr(Schema, name) for name in _METHODS)
    )


def has_own_init(spec: Any, seen: Collection[type] = ()) -> bool:
    """Whether it is a schema class with an ``__init__`` of the app's, or nests one.

    That may choose fields or choices by the user or the time, so no instance is kept.
    """
    if not (isinstance(spec, type) and issubclass(spec, Schema)) or spec in seen:
        return False

    if spec.__init__.__module__.partition(".")[0] not in _LIBRARIES:
        return True

    for field in spec().fields.values():
        if isinstance(item := getattr(field, "inner", field), fields.Nested):
            # Describing the schema reports a nested one that can't be built.
            with suppress(Exception):
                if has_own_init(type(item.schema), {*seen, spec}):
                    return True

    return False


def key_of(name: str, field: Field) -> str:
    return str.__str__(name if field.data_key is None else field.data_key)


def is_many(field: fields.Nested) -> bool:
    return bool(field.many or field.schema.many)


def plucked(field: fields.Pluck) -> Field:
    return field.schema.fields[field.field_name]


def is_delimited(field: Field) -> bool:
    """webargs' ``DelimitedList`` is a ``List`` that is written as one string."""
    return isinstance(field, fields.List | fields.Tuple) and hasattr(field, "delimiter")


def is_file(field: Field) -> bool:
    """Recognize ``File`` and ``Upload`` by what they tell apispec, as any field may."""
    formats = (field.metadata.get("format"), getattr(field, "format", None))
    is_own_class = not isinstance(field, fields.String | fields.Raw)
    return field.metadata.get("type") == "file" or (
        is_own_class and "binary" in formats
    )


def validators(field: Field) -> Iterator[Any]:
    return _flatten(field.validators)


def _flatten(nested: Iterable[Any]) -> Iterator[Any]:
    for each in nested:
        if isinstance(each, validate.And):
            yield from _flatten(each.validators)
        else:
            yield each


def time_format(field: Any) -> str:
    """The format of a date or time field. One outside a schema may have none yet."""
    return "iso" if field.format in (None, "iso8601") else str(field.format)


def is_iso_datetime(field: Field) -> bool:
    # In marshmallow 3, Date and Time are subclasses of DateTime.
    return (
        isinstance(field, fields.DateTime)
        and field.OBJ_TYPE == "datetime"
        and time_format(field) == "iso"
    )


def assumed_zone(field: Field) -> dt.tzinfo:
    """Return the zone of a field's datetimes that don't state one."""
    stated = getattr(field, "timezone", None) or getattr(
        field, "default_timezone", None
    )
    return stated or app_zone()


def counts_whole_units(field: fields.TimeDelta) -> bool:
    """marshmallow 3 cuts the fraction off a period, unless told otherwise."""
    return getattr(field, "serialization_type", float) is int


def serialize(field: Field, value: Any) -> Any:
    """Return one of a field's Python values, such as a choice, as JSON."""
    if is_iso_datetime(field) and isinstance(value, dt.datetime):
        return to_json(value.replace(tzinfo=value.tzinfo or assumed_zone(field)))

    # These would compute their value from the whole object.
    if isinstance(field, fields.Method | fields.Function):
        return to_json(value)

    return to_json(field.serialize("", None, accessor=lambda *args: value))


T = TypeVar("T")


def variants(schema: Schema) -> dict[Any, Schema]:
    """Return the schemas of a ``OneOfSchema`` by type name. Others have none."""
    choices = getattr(schema, "type_schemas", {}) if type_field(schema) else {}
    return {
        name: each if isinstance(each, Schema) else each()
        for name, each in choices.items()
    }


def type_field(schema: Schema) -> str:
    """Return the key that selects a ``OneOfSchema``'s variant, or ``""``."""
    return getattr(schema, "type_field", "") if hasattr(schema, "type_schemas") else ""


def select_variant(options: Mapping[Any, T], key: str, value: Any) -> T | None:
    """Return the option that a JSON object names under ``key``, if any."""
    name = value.get(key) if isinstance(value, dict) else None
    return options.get(name) if isinstance(name, Hashable) else None


def variant_coercer(schema: Schema, coercers: Mapping[Any, Coercer]) -> Coercer:
    """Return a coercer that applies the one for the value's variant."""
    key = type_field(schema)

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        value = decoded(value, dict)
        selected = select_variant(coercers, key, value) or unchanged
        return selected(value, path, problems)

    return coerce


def describe_variants(schema: Schema, nodes: Mapping[Any, Node], where: str) -> Node:
    """Describe a ``OneOfSchema`` as one object with the fields of all its variants.

    Hosts refuse a union at the root, so the description says which fields go together.
    """
    key = type_field(schema)

    if not nodes:
        raise ConfigurationError(
            f"{where} has a {type(schema).__name__} with no 'type_schemas'. Set"
            " them before it is declared."
        )

    names = to_json(list(nodes))
    options: dict[str, list[Node]] = {}
    merged: Node = {"type": "object"}

    for name, node in zip(names, nodes.values(), strict=True):
        own = {k: each for k, each in node.get("properties", {}).items() if k != key}
        listed = [
            f"{k} (required)" if k in node.get("required", ()) else k for k in own
        ]
        note(merged, f"If {key} is {name!r}: {', '.join(listed) or 'no other field'}.")

        for k, each in own.items():
            # A host that fills in a default would add a field of another variant.
            each.pop("default", None)

            if each not in options.setdefault(k, []):
                options[k].append(each)

    merged["properties"] = {key: one_of(names)} | {
        k: {"anyOf": each} if each[1:] else each[0] for k, each in options.items()
    }
    required = [
        k for k in options if all(k in n.get("required", ()) for n in nodes.values())
    ]

    # A subclass that overrides this method may not need the key.
    if sum("get_data_type" in vars(base) for base in type(schema).__mro__) == 1:
        required.insert(0, key)

    if required:
        merged["required"] = required

    if all(node.get("additionalProperties") is False for node in nodes.values()):
        merged["additionalProperties"] = False

    return merged
