"""Adjusted copies of an app's schema. The original is never changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import partial
from typing import Any

from marshmallow import Schema, fields, validate

from ... import compat
from .introspection import Field, is_many, validators
from .one_of_schema import type_field, variants


def for_validation(schema: Schema, build: bool = False) -> Schema:
    """Return a copy that runs no ``post_load`` hook and needs no database session.

    ``Schema.validate`` skips only the outer schema's hooks. A nested schema's would
    still run, and under ``load_instance`` they change stored rows.

    :param build: Keep the hooks, because a validator expects the object that they
        build. That object is always a new one, never a stored row.
    """
    own: Any = _copy_schema(schema, partial(for_validation, build=build))

    if not build:
        compat.remove_hooks(own, "post_load")

    if hasattr(own, "get_instance") and hasattr(own, "transient"):
        # This is a schema of marshmallow-sqlalchemy.
        own.transient = own.transient or not own.session
        own.instance = None
        own.get_instance = lambda data: None

    validated = compat.validated_fields(schema)
    own.load_fields = {}

    for name, field in schema.load_fields.items():
        needed = build or name in validated or _validates_objects(field)
        adjust = partial(for_validation, build=needed)
        own.load_fields[name] = _copy_field(field, own, adjust)

    return own  # type: ignore[no-any-return]


def _validates_objects(field: Field) -> bool:
    """Return whether a validator of the field gets more than the length of a list."""
    is_one = isinstance(field, fields.Nested) and not is_many(field)
    return any(
        is_one or not isinstance(each, validate.Length) for each in validators(field)
    ) or any(map(_validates_objects, _inner_fields(field)))


def for_dumping(schema: Schema) -> Schema:
    """Return a schema that does not mistake a dict's method for a missing key.

    marshmallow tries an attribute where there is no key, so a field named ``items``,
    ``keys`` or ``values`` would never be absent. Export the schema first: that builds
    its nested schemas, up to where they repeat.
    """
    seen: set[Field] = set()
    pending = [schema]

    while pending:
        if type_field(current := pending.pop()):
            return _ignoring_methods(schema)

        unseen = list(current.dump_fields.values())

        while unseen:
            if (field := unseen.pop()) in seen:
                continue

            if hasattr(dict, (field.attribute or field.name or "").rpartition(".")[2]):
                return _ignoring_methods(schema)

            seen.add(field)
            unseen += _inner_fields(field)

            if (nested := compat.built_nested_schema(field)) is not None:
                pending.append(nested)

    return schema


def _ignoring_methods(schema: Schema) -> Schema:
    def get_attribute(obj: Any, attr: str, default: Any) -> Any:
        found = schema.get_attribute(obj, attr, default)
        is_method = isinstance(getattr(found, "__self__", None), Mapping)
        return default if is_method else found

    own = _copy_schema(schema, _ignoring_methods)
    own.dump_fields = {
        name: _copy_field(field, own, _ignoring_methods)
        for name, field in schema.dump_fields.items()
    }
    own.get_attribute = get_attribute  # type: ignore[method-assign]
    return own


def _inner_fields(field: Field) -> Iterable[Field]:
    match field:
        case fields.List():
            return [field.inner]
        case fields.Tuple():
            return field.tuple_fields
        case fields.Mapping() if field.value_field is not None:
            return [field.value_field]

    return ()


def _copy_schema(schema: Schema, adjust: Callable[[Schema], Schema]) -> Schema:
    own = copy(schema)

    if type_field(schema):
        adjusted = {name: adjust(each) for name, each in variants(schema).items()}
        vars(own)["type_schemas"] = adjusted

    return own


def _copy_field(
    field: Field, root: Schema, adjust: Callable[[Schema], Schema]
) -> Field:
    """Copy a field into ``root``, with ``adjust`` applied to its nested schemas."""
    own = copy(field)
    own.root = root

    match field, own:
        case fields.Nested() as original, fields.Nested() as nested:
            # On first use, since a schema may contain itself.
            compat.defer_nested_schema(nested, lambda: adjust(original.schema))
        case _, fields.List() as items:
            items.inner = _copy_field(items.inner, root, adjust)
        case _, fields.Tuple() as row:
            row.tuple_fields = [_copy_field(f, root, adjust) for f in row.tuple_fields]
        case _, fields.Mapping() as mapping if mapping.value_field is not None:
            mapping.value_field = _copy_field(mapping.value_field, root, adjust)

    return own
