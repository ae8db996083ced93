"""Load, validate and dump values through a marshmallow schema.

Start at :class:`MarshmallowAdapter`. The app's schema is never changed: validating
without hooks, for example, uses an adjusted copy.

Arguments that are plain strings, integers and booleans are loaded without marshmallow,
which saves more than a twentieth of a small tool's call. :func:`load_flat` rejects
nothing and converts nothing: what it can't accept as it is goes through marshmallow.

- ``introspection``: inspects schemas and fields.
- ``export``: describes them as JSON Schema.
- ``coercion``: the coercer for each kind of field.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain
from typing import Any

from marshmallow import Schema, ValidationError, fields, missing, validate
from marshmallow.exceptions import SCHEMA

from ... import compat
from ...errors import suggest
from ..adapter import Adapter
from ..coercion import (
    BAD_DATE,
    BAD_DATETIME,
    BAD_NUMBER,
    BAD_TIME,
    Coercer,
    Path,
    Problem,
    Problems,
    array_coercer,
    input_error,
    lazy,
    object_coercer,
    unchanged,
    without_value,
)
from ..jsonschema import ResultError
from ..nodes import Direction, Labels, Node
from ..values import to_json, too_large, too_many
from .coercion import field_coercer, schema_coercer
from .export import as_schema, choice_labels, export_schema
from .introspection import (
    Field,
    is_iso_datetime,
    is_many,
    is_plain,
    members,
    plucked,
    select_variant,
    serialize,
    time_format,
    type_field,
    validators,
    variant_coercer,
    variants,
)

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


#: A schema or a field, the values that it will dump, and whether each is a list.
_Batch = tuple[Any, list[Any], bool]


def dumper(schema: Schema) -> Callable[[Any, float], Any]:
    """Return ``dump(value, max_values)`` for a schema that has been exported."""
    long = _may_be_long(schema)
    dumping, convert = for_dumping(schema), _schema_converter(schema, schema.many)
    # marshmallow finds no field on a value of the wrong shape, and dumps empty objects.
    wrong: tuple[type, ...] = (Mapping, str) if schema.many else (list, str, int, float)

    if "pre_dump" in compat.schema_hooks(schema):
        wrong = ()

    def dump(value: Any, max_values: float) -> Any:
        if long and _exceeds(max_values, schema, value):
            raise too_large(too_many(max_values))

        if isinstance(value, wrong):
            raise ResultError(f"Must be {'a list' if schema.many else 'an object'}.")

        value = to_json(dumping.dump(value), max_values)
        return value if convert is None else convert(value, (), [])

    return dump


def _schema_converter(schema: Schema, many: bool = False) -> Coercer | None:
    """Return a coercer for what marshmallow dumps in a form that hosts reject."""
    if type_field(schema):
        by_name = {
            name: lazy(partial(_variant_converter, each))
            for name, each in variants(schema).items()
        }
        select = variant_coercer(schema, by_name)
        return array_coercer(select) if many else select

    converters = {
        member.key: convert
        for member in members(schema, "dump")
        if (convert := _converter(member.field))
    }

    if not converters:
        return None

    convert = object_coercer(converters)
    return array_coercer(convert) if many else convert


def _variant_converter(schema: Schema) -> Coercer:
    return _schema_converter(schema) or unchanged


def _converter(field: Field) -> Coercer | None:
    match field:
        case fields.DateTime() if is_iso_datetime(field):
            return lambda value, path, problems: _with_offset(field, value)
        case fields.Boolean():
            # marshmallow 4 passes on the 0 and 1 of SQLite and MariaDB.
            return lambda value, path, problems: (
                bool(value) if value in (0, 1) else value
            )
        case fields.Nested():
            convert = lazy(lambda: _nested_converter(field) or unchanged)
            return array_coercer(convert) if is_many(field) else convert
        case fields.List() if items := _converter(field.inner):
            return array_coercer(items)
        case fields.Tuple():
            positions = [_converter(each) or unchanged for each in field.tuple_fields]
            return array_coercer(unchanged, positions)
        case fields.Mapping() if field.value_field is not None:
            if values := _converter(field.value_field):
                return object_coercer({}, others=values)

    return None


def _nested_converter(field: fields.Nested) -> Coercer | None:
    if isinstance(field, fields.Pluck):
        return _converter(plucked(field))

    return _schema_converter(field.schema)


def _with_offset(field: Field, value: Any) -> Any:
    try:
        return serialize(field, dt.datetime.fromisoformat(value))
    except (TypeError, ValueError):
        return value


def _may_be_long(schema: Schema) -> bool:
    """Return whether a dump can have more values than the schema has fields."""
    return schema.many or any(
        isinstance(field, fields.List | fields.Nested)
        for field in schema.dump_fields.values()
    )


def _exceeds(limit: float, schema: Schema, value: Any) -> bool:
    """Return whether the dump is sure to have too many values, without dumping.

    Only lists and dicts are counted, since reading an object's attribute may run code.
    """
    return any(total > limit for total in accumulate(_counts(schema, value)))


def _counts(root: Schema, value: Any) -> Iterator[int]:
    """Yield counts field by field, each before the work that it implies is done."""
    batches: list[_Batch] = [(root, [value], root.many)]

    while batches:
        dumper, values, many = batches.pop()

        if isinstance(dumper, Schema) and not is_plain(dumper):
            continue

        if many:
            lists = [each for each in values if type(each) is list]
            yield sum(map(len, lists))
            batches.append((dumper, list(chain.from_iterable(lists)), False))
        elif isinstance(dumper, Schema):
            objects = [each for each in values if type(each) is dict]

            for key, field in _copying_fields(dumper) if objects else ():
                members = [each[key] for each in objects if key in each]
                yield len(members)
                batches.append((field, members, False))
        elif type(dumper) is fields.List:
            batches.append((dumper.inner, values, True))
        elif type(dumper) is fields.Nested:
            batches.append((dumper.schema, values, is_many(dumper)))


def _copying_fields(schema: Schema) -> Iterator[tuple[str, Field]]:
    """The fields that dump a value whenever a dict has their key, with that key."""
    for name, field in schema.dump_fields.items():
        key = field.attribute or name

        if type(field).__module__ == fields.__name__ and "." not in key:
            if not isinstance(field, fields.Method | fields.Function):
                yield key, field


#: marshmallow's own messages, and ours that go on to say what to write.
_EXPLAINED = {
    f"{each.partition('.')[0]}.": each
    for each in (BAD_DATE, BAD_TIME, BAD_DATETIME, BAD_NUMBER)
}


def flatten_messages(
    messages: Any,
    source: Schema | Field | None = None,
    given: Any = None,
    path: Path = (),
) -> Iterator[tuple[Path, str]]:
    """Flatten marshmallow's messages, given the schema and value they are about."""
    if isinstance(messages, list | tuple):
        for each in messages:
            yield from flatten_messages(each, source, given, path)
    elif isinstance(messages, Mapping):
        for key, each in messages.items():
            if key == SCHEMA:
                yield from flatten_messages(each, source, given, path)
            else:
                yield from _within(key, each, source, given, path)
    elif str(messages) in _EXPLAINED and (
        isinstance(source, fields.Number)
        or (hasattr(source, "OBJ_TYPE") and time_format(source) == "iso")
    ):
        yield path, _EXPLAINED[str(messages)]
    else:
        yield path, without_value(str(messages), given, source)


def _within(
    key: Any, messages: Any, source: Any, given: Any, path: Path
) -> Iterator[tuple[Path, str]]:
    here, value, inner = (*path, key), _item(given, key), None

    match source:
        case fields.Pluck() if not isinstance(key, int):
            here, value, inner = path, given, plucked(source)
        case fields.Nested() if isinstance(key, int) and is_many(source):
            inner = source
        case fields.Nested() | Schema():
            schema = source if isinstance(source, Schema) else source.schema
            options = variants(schema)

            if variant := select_variant(options, type_field(schema), given):
                schema = variant
            elif options and key == type_field(schema) and value is not None:
                yield here, f"Must be one of: {', '.join(map(str, options))}."
                return

            known = {member.key: member.field for member in members(schema, "load")}
            inner = known.get(key)

            if inner is None and messages == [schema.error_messages["unknown"]]:
                yield here, f"{messages[0]}{suggest(key, known)}"
                return
        case fields.List():
            inner = source.inner
        case fields.Tuple() if isinstance(key, int):
            inner = source.tuple_fields[key]
        case fields.Mapping() if isinstance(messages, Mapping):
            if messages.keys() <= {"key", "value"}:
                for _, text in flatten_messages(
                    messages.get("key", ()), source.key_field
                ):
                    yield here, f"Not a valid key. {text}"

                messages, inner = messages.get("value", ()), source.value_field

    yield from flatten_messages(messages, inner, value, here)


def _item(given: Any, key: Any) -> Any:
    try:
        return given[key]
    except (LookupError, TypeError):
        return None


# Filters load many values with the same few fields.
_cached_coercer = lru_cache(maxsize=1024)(field_coercer)


def normalize_field(field: Field, value: Any) -> Any:
    return _cached_coercer(field)(value, (), [])


def load_field(field: Field, value: Any, path: str) -> Any:
    """Coerce and load one value. Errors are reported at ``path``."""
    problems: Problems = []
    value = _cached_coercer(field)(value, (path,), problems)

    if problems:
        raise input_error(problems)

    try:
        return field.deserialize(value)
    except ValidationError as e:
        found = flatten_messages(e.messages, field, value, (path,))
        raise input_error(found) from None


_TYPES: dict[type, type] = {
    fields.String: str,
    fields.Integer: int,
    fields.Boolean: bool,
}
#: These have no side effects, so marshmallow may run them a second time.
_VALIDATORS = (validate.Length, validate.Range, validate.OneOf, validate.Regexp)


def is_flat(schema: Schema) -> bool:
    """Whether loading would run none of the app's code, and convert nothing."""
    listed = schema.load_fields.items()
    return not schema.partial and is_plain(schema) and all(_is_flat(*f) for f in listed)


def load_flat(schema: Schema, given: dict[str, Any]) -> dict[str, Any] | None:
    """Return what a flat schema would load, or ``None`` to leave it to marshmallow."""
    loaded = {}

    for name, field in schema.load_fields.items():
        if name in given:
            value = loaded[name] = given[name]

            if type(value) is not _TYPES[type(field)]:
                return None

            if field.validators and not _passes(field, value):
                return None
        elif field.required:
            return None
        elif field.load_default is not missing:
            loaded[name] = field.load_default

    return loaded if given.keys() <= loaded.keys() else None


def _is_flat(name: str, field: Field) -> bool:
    return (
        type(field) in _TYPES
        and "." not in name
        and field.data_key is None
        and field.attribute is None
        and not callable(field.load_default)
        and all(type(each) in _VALIDATORS for each in field.validators)
        and not any(map(vars(field).get, ("as_string", "pre_load", "post_load")))
        and vars(field).keys().isdisjoint(("truthy", "falsy"))
    )


def _passes(field: Field, value: Any) -> bool:
    try:
        for validator in field.validators:
            validator(value)
    except ValidationError:
        return False

    return True
