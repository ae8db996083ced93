"""A collection's fields, from the app's marshmallow schema."""

from __future__ import annotations

import copy
import dataclasses
import datetime as dt
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import marshmallow
from marshmallow import ValidationError, fields, validate
from sqlalchemy.orm import Mapper

from ...compat import hook_names, overrides_serialize
from ...errors import ConfigurationError
from ...schema.input_problems import InputError
from ...schema.json_values import to_json
from ...schema.marshmallow.introspection import serialize
from ...schema.marshmallow.schema_export import as_schema, export_field
from ..collection_options import Declaration
from ..columns.value_kinds import BY_CLASS, NULL_TESTS, Kind
from .fields import Field, model_field

#: The classes that an auto schema picks from a column's storage type, each with the
#: kinds that it handles correctly.
_GENERATED: dict[type, tuple[str, ...]] = {
    fields.Field: (),
    fields.Raw: (),
    fields.String: ("text", "enum", "uuid", "address", "bits"),
    fields.Integer: ("integer", "enum"),
    fields.Float: ("number",),
    fields.Decimal: ("decimal", "number"),
    fields.Time: (),
    fields.List: ("list of text", "list of integer"),
}


class _ColumnField(fields.Raw):
    """Replaces a generated field that would misread its column."""

    def __init__(self, given: Any, field: Field) -> None:
        vars(self).update(vars(given))
        self.kind = field.kind
        self.metadata = {"json_schema": field.json_schema, **given.metadata}

    def _deserialize(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.kind.read(value, "", to_store=True)
        except InputError as e:
            raise ValidationError([text for _, text in e.problems]) from None


def schema_of(declared: Declaration) -> marshmallow.Schema | None:
    """Return a copy of the declared schema, whose fields may be replaced."""
    if declared.schema is None:
        return None

    schema = as_schema(declared.schema, f"The schema of {declared}")

    # Such a hook may be what hides a value, and rows are never dumped whole.
    for name in hook_names(schema, "pre_dump", "post_dump"):
        raise ConfigurationError(
            f"The schema of {declared} has the dump hook {name!r}, which would not"
            " run, since fields are dumped one by one. Give a schema without it."
        )

    own = copy.copy(schema)
    own.fields, own.load_fields = dict(schema.fields), dict(schema.load_fields)
    return own


def schema_fields(
    declared: Declaration, mapper: Mapper[Any], schema: marshmallow.Schema
) -> Iterator[Field]:
    for name, given in list(schema.fields.items()):
        where = f"The field {name!r} of {declared}"

        if _is_computed(given):
            raise ConfigurationError(
                f"{where} is computed by the schema. Make it a hybrid of the model, or"
                " leave it out with 'exclude'."
            )

        field = model_field(declared, mapper, given.attribute or name)

        if replaced := _has_wrong_class(given, field):
            given = _ColumnField(given, field)

        # Older auto schemas also limit the length of an enum's member, which has none.
        if replaced or isinstance(given, fields.Enum | fields.NaiveDateTime):
            given = schema.fields[name] = _on_columns_clock(
                copy.copy(given), field.kind
            )
            given.validators = [
                each for each in given.validators if not _limits_storage(each, field)
            ]

            if name in schema.load_fields:
                schema.load_fields[name] = given

        parser = copy.copy(given)
        parser.validators = []

        # An operand need not fit the field.
        if isinstance(parser, fields.Decimal):
            parser.places = None

        # A field with a custom dump may be masking the stored value, which filters,
        # sorting and cursors would reveal.
        stock = replaced or _has_stock_dump(given)
        exported = export_field(given, "dump" if given.dump_only else "load", where)
        # A lazy string must not wait for the language of whoever asks first.
        description = str(given.metadata.get("description") or "")
        yield dataclasses.replace(
            field,
            name=given.data_key or name,
            description=description or field.description,
            required=given.required
            or (field.required and given.load_default is marshmallow.missing),
            show=field.show if replaced else _show(given, field),
            json_schema=_with_column_details(exported, given, field.kind),
            operators=field.operators if stock else NULL_TESTS,
            sortable=field.sortable and stock,
            parser=parser,
            parsed_by_kind=replaced,
            read_rule=field.read_rule and not given.load_only,
        )


def _on_columns_clock(given: Any, kind: Kind) -> Any:
    """A naive value is stored as it is loaded, so load it in its column's zone."""
    if isinstance(given, fields.NaiveDateTime) and given.timezone is None:
        if kind.in_utc and kind is not BY_CLASS[dt.datetime]:
            given.timezone = dt.timezone.utc

    return given


def _is_computed(given: Any) -> bool:
    # flask-marshmallow's 'URLFor' and 'Hyperlinks' also have no attribute to read.
    return isinstance(given, fields.Function | fields.Method) or (
        type(given).__module__ == "flask_marshmallow.fields"
    )


def _has_wrong_class(given: Any, field: Field) -> bool:
    """Whether a field was generated from a storage type that its values don't have."""
    kind, handled = field.kind, _GENERATED.get(type(given))

    if handled is None or not _has_stock_dump(given):
        return False

    if getattr(given, "format", None) not in (None, "iso"):
        return False

    if kind.name == "enum" and kind.converted:
        wanted = "integer" if type(given) is fields.Integer else "string"
        return kind.name not in handled or kind.json_schema.get("type") != wanted

    if kind.name not in ("text", "enum"):
        if any(_limits_storage(each, field) for each in given.validators):
            return True

    return kind.name not in handled and (kind.converted or kind.name == "base64")


def _limits_storage(validator: Any, field: Field) -> bool:
    """Whether it is the generated limit, which is on what is stored, not the value."""
    length = getattr(field.sql_type, "length", None)
    return type(validator) is validate.Length and (
        (validator.min, validator.max, validator.equal) == (None, length, None)
    )


def _with_column_details(exported: Any, given: Any, kind: Kind) -> Any:
    """Add the details that a plain field lacks, such as a ``ChoiceType``'s choices."""
    # Beyond 2**53, a result has the digits as a string.
    if type(given) is fields.Integer and isinstance(kind.json_schema.get("type"), list):
        null = ["null"] if given.allow_none else []
        exported = {**exported, "type": [*kind.json_schema["type"], *null]}

    if not kind.converted or kind.name not in _GENERATED.get(type(given), ()):
        return exported

    details = dict(kind.json_schema)

    if "enum" in details and given.allow_none:
        details["enum"] = [*details["enum"], None]

    return {**details, **exported}


def _has_stock_dump(given: Any) -> bool:
    if isinstance(given, fields.List) and not _has_stock_dump(given.inner):
        return False

    return not overrides_serialize(given)


def _show(given: Any, field: Field) -> Callable[[Any], Any] | None:
    key, kind = field.attribute, field.kind

    def dump(value: Any) -> Any:
        return to_json(given.serialize(key, {key: value}))

    if not _has_stock_dump(given):
        return dump

    # A generated field would show such an object's 'repr', or fail on it.
    if kind.opaque and not any("__str__" in vars(c) for c in kind.opaque.__mro__[:-1]):
        return field.show

    # marshmallow leaves the offset off a naive datetime, which hosts reject.
    if (
        isinstance(given, fields.DateTime)
        and not isinstance(given, fields.Date | fields.Time)
        and given.format in (None, "iso", "iso8601")
    ):
        states_zone = getattr(given, "timezone", None)
        return partial(serialize, given) if states_zone else field.show

    # 'str(value)' would be a choice's label or a country's name, not its code.
    if kind.converted and kind.name in ("text", "enum") and not kind.opaque:
        if isinstance(given, fields.String | fields.Integer):
            return lambda value: dump((kind.show or to_json)(value))

    return dump
