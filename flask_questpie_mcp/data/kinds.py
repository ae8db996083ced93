"""Column types as callers meet them: how a value is read, shown and compared."""

from __future__ import annotations

import datetime as dt
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from marshmallow import ValidationError, fields, validate

from ..errors import ToolError
from ..schema.arguments import load_field
from ..schema.values import MAX_SAFE_INTEGER, to_json
from . import limits

NULL_TESTS = ("isNull", "isNotNull")
EQUALITY = ("eq", "ne", "in", "notIn")
RANGES = ("gt", "gte", "lt", "lte")
PATTERNS = (
    *("like", "ilike", "notLike", "notIlike"),
    *("contains", "startsWith", "endsWith"),
)
ARRAY_TESTS = ("arrayContains", "arrayContained", "arrayOverlaps")
OPERATORS = (*EQUALITY, *RANGES, *PATTERNS, *NULL_TESTS, *ARRAY_TESTS)


@dataclass(frozen=True, eq=False)
class Kind:
    """``fit`` and ``check`` raise ``ValidationError``."""

    name: str
    json_schema: Mapping[str, Any]
    #: Reads JSON. Values of the ``python_only`` types come from code, and skip it.
    parser: Any
    python_only: tuple[type, ...] = ()
    #: Makes of any value that was read one that the driver takes.
    fit: Callable[[Any], Any] | None = None
    #: Refuses a value that this very column can't hold.
    check: Callable[[Any], object] | None = None
    #: Makes JSON of a value that is not null. ``None`` if the value is JSON already.
    show: Callable[[Any], Any] | None = to_json
    operators: tuple[str, ...] = (*EQUALITY, *RANGES, *NULL_TESTS)
    sortable: bool = True
    #: A type whose values the parser would give back as they are.
    parsed: type | None = None
    #: An enum's values, as a description lists them.
    choices: tuple[str, ...] = ()

    def read(self, value: Any, path: str, *, to_store: bool = False) -> Any:
        if type(value) is not self.parsed and not isinstance(value, self.python_only):
            value = load_field(self.parser, value, path)

        try:
            if self.fit is not None:
                value = self.fit(value)

            if to_store and self.check is not None:
                self.check(value)
        except ValidationError as e:
            raise ToolError(f"{path}: {e.args[0]}", "invalid_input") from None

        return value


def show_integer(value: Any) -> Any:
    if type(value) is int and -MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER:
        return value

    return to_json(value)


def _text_of(format: str) -> dict[str, str]:
    return {"type": "string", "format": format}


TEXT = Kind(
    "text",
    {"type": "string"},
    fields.String(),
    fit=limits.storable_text,
    show=None,
    operators=(*EQUALITY, *RANGES, *PATTERNS, *NULL_TESTS),
    parsed=str,
)
INTEGER = Kind(
    "integer",
    {"type": "integer"},
    fields.Integer(),
    fit=limits.within_64_bits,
    show=show_integer,
    parsed=int,
)
JSON = Kind(
    "json",
    {},
    fields.Raw(),
    fit=limits.storable_json,
    operators=NULL_TESTS,
    sortable=False,
)
#: Anything that SQLite may hold in any column, for cursors.
SQLITE_VALUE = replace(JSON, fit=limits.sqlite_value, show=None, parsed=int)

_SIMPLE: dict[type, Kind] = {
    str: TEXT,
    int: INTEGER,
    bool: Kind(
        "boolean",
        {"type": "boolean"},
        fields.Boolean(),
        show=bool,
        operators=(*EQUALITY, *NULL_TESTS),
    ),
    float: Kind("number", {"type": "number"}, fields.Float()),
    Decimal: Kind(
        "decimal",
        {"type": "string"},
        fields.Decimal(),
        (Decimal,),
        limits.modest_decimal,
    ),
    dt.datetime: Kind(
        "datetime", _text_of("date-time"), fields.DateTime(), (dt.datetime,), limits.utc
    ),
    dt.date: Kind("date", _text_of("date"), fields.Date(), (dt.date,)),
    dt.time: Kind(
        "time",
        {"type": "string", "description": "HH:MM:SS"},
        fields.String(),
        (dt.time,),
        limits.time_of_day,
    ),
    dt.timedelta: Kind(
        "seconds",
        {"type": "number", "description": "Seconds"},
        fields.Float(),
        (dt.timedelta,),
        limits.interval,
    ),
    UUID: Kind("uuid", _text_of("uuid"), fields.UUID(), (UUID,)),
    bytes: Kind(
        "base64",
        {"type": "string", "description": "Base64"},
        fields.String(),
        (bytes,),
        limits.binary,
        operators=(*EQUALITY, *NULL_TESTS),
        sortable=False,
    ),
    dict: replace(JSON, json_schema={"type": "object"}, parser=fields.Dict()),
    list: replace(
        JSON,
        json_schema={"type": "array", "items": {}},
        parser=fields.List(fields.Raw(allow_none=True)),
    ),
}


def base_type(sql_type: Any, dialect: sa.Dialect | None = None) -> Any:
    """The type that is stored, under any ``TypeDecorator``."""
    while isinstance(sql_type, sa.TypeDecorator) and not isinstance(
        sql_type, sa.Interval | sa.PickleType
    ):
        if dialect is None:
            sql_type = sql_type.impl_instance
        else:
            sql_type = sql_type.load_dialect_impl(dialect)

    return sql_type


def kind_of(sql_type: Any, hint: Any) -> Kind | None:
    """The kind for a type, or ``None`` if it has no JSON form.

    :param hint: The attribute's annotation. It settles what a ``TypeDecorator`` or an
        untyped expression holds in Python, which SQLAlchemy can't tell.
    """
    base = base_type(sql_type)

    if isinstance(base, sa.types.NullType):
        return _for_class(hint) or JSON

    if isinstance(base, sa.JSON):
        return _SIMPLE[hint] if hint in (dict, list) else JSON

    kind = _stored_kind(base)

    if kind is None or base is sql_type:
        return kind

    held = next(filter(_for_class, (_stated_class(sql_type), hint)), None)

    if held is not None and held is not _stated_class(base):
        kind = _for_class(held) or kind
        # These would be matched against what is stored, which is something else.
        usable = tuple(name for name in kind.operators if name not in PATTERNS)
        kind = replace(kind, operators=usable)
    elif kind.name == "datetime" and _converts(sql_type):
        # Such a type is nearly always there to insist on a time zone.
        kind = _SIMPLE[dt.datetime]

    if _converts(sql_type):
        kind = replace(kind, fit=partial(limits.convertible, sql_type, kind.fit))

    return replace(kind, show=to_json)


def _stated_class(sql_type: Any) -> Any:
    """A type's ``python_type``. A decorator has one only if it says so itself."""
    if type(sql_type).python_type is sa.TypeDecorator.python_type:
        return None

    try:
        return sql_type.python_type
    except NotImplementedError:
        return None


def _converts(decorator: Any) -> bool:
    return type(decorator).process_bind_param is not sa.TypeDecorator.process_bind_param


def _for_class(held: Any) -> Kind | None:
    if not isinstance(held, type):
        return None

    return _python_enum(held) if issubclass(held, enum.Enum) else _SIMPLE.get(held)


def _stored_kind(base: Any) -> Kind | None:
    if isinstance(base, sa.Enum):
        return _for_class(base.enum_class) or _text_enum(base.enums)

    if isinstance(base, sa.ARRAY):
        item = kind_of(base.item_type, None)
        return None if item is None else _array(item, base.dimensions or 1)

    if isinstance(base, sa.Uuid) and not base.as_uuid:
        return replace(_SIMPLE[UUID], fit=str)

    held = _stated_class(base)
    kind, length = _SIMPLE.get(held), getattr(base, "length", None)

    if kind is None:
        return None

    if held is str and length:
        schema = {**kind.json_schema, "maxLength": length}
        return replace(kind, json_schema=schema, check=validate.Length(max=length))

    if held is bytes and length:
        return replace(kind, check=validate.Length(max=length))

    if held is int:
        low, high = limits.integer_range(base)
        types = ["integer", "string"] if high > MAX_SAFE_INTEGER else "integer"
        return replace(
            kind, json_schema={"type": types}, check=validate.Range(low, high)
        )

    if held in (Decimal, float) and not isinstance(base, sa.Float):
        return replace(kind, check=partial(limits.digits, base.precision, base.scale))

    if held is dt.datetime and not base.timezone:
        return replace(kind, fit=limits.naive_utc)

    if held is dt.time and not base.timezone:
        return replace(kind, fit=limits.naive_time)

    return kind


def _enum(values: list[Any], parser: Any, choices: list[str]) -> Kind:
    types = {type(value) for value in values}
    named = "string" if types == {str} else "integer" if types == {int} else None
    return Kind(
        "enum",
        {"type": named, "enum": values} if named else {"enum": values},
        parser,
        operators=(*EQUALITY, *NULL_TESTS),
        choices=tuple(choices),
    )


def _text_enum(labels: list[str]) -> Kind:
    return _enum(list(labels), fields.String(validate=validate.OneOf(labels)), labels)


def _python_enum(members: type[enum.Enum]) -> Kind:
    # A number alone would tell the model nothing.
    choices = [
        m.value if isinstance(m.value, str) else f"{to_json(m)}={m.name}"
        for m in members
    ]
    parser = fields.Enum(members, by_value=True)
    kind = _enum([to_json(member) for member in members], parser, choices)
    return replace(kind, python_only=(members,))


def _array(item: Kind, dimensions: int) -> Kind:
    if dimensions > 1:
        item = _array(item, dimensions - 1)

    def each(values: list[Any], to_store: bool) -> list[Any]:
        try:
            return [
                None if value is None else item.read(value, "Item", to_store=to_store)
                for value in values
            ]
        except ToolError as e:
            raise ValidationError(e.message) from None

    return Kind(
        f"list of {item.name}",
        {"type": "array", "items": item.json_schema},
        _SIMPLE[list].parser,
        fit=partial(each, to_store=False),
        check=partial(each, to_store=True),
        operators=("eq", "ne", *ARRAY_TESTS, *NULL_TESTS),
        sortable=False,
        choices=item.choices,
    )
