"""Kinds of value: how each is parsed from JSON, shown as JSON, and compared.

``column_types.py`` chooses the kind for a SQLAlchemy type.
"""

from __future__ import annotations

import datetime as dt
import enum
from abc import ABC
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from marshmallow import ValidationError, fields, validate

from ...errors import ToolError
from ...schema.input_problems import InputError
from ...schema.json_values import MAX_SAFE_INTEGER, to_json
from ...schema.marshmallow.single_field import load_field
from . import value_checks

NULL_TESTS = ("isNull", "isNotNull")
EQUALITY = ("eq", "ne", "in", "notIn")
RANGES = ("gt", "gte", "lt", "lte")
PATTERNS = (
    *("like", "ilike", "notLike", "notIlike"),
    *("contains", "startsWith", "endsWith"),
)
ARRAY_TESTS = ("arrayContains", "arrayContained", "arrayOverlaps")
OPERATORS = (*EQUALITY, *RANGES, *PATTERNS, *NULL_TESTS, *ARRAY_TESTS)


class NotJSON(ABC):  # noqa: B024
    """Matches, in ``isinstance``, any value that decoded JSON can't contain."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return other not in (str, int, float, bool, list, dict, type(None))


@dataclass(frozen=True, eq=False)
class Kind:
    """``fit``, ``check`` and ``check_operand`` raise ``ValidationError``."""

    name: str
    json_schema: Mapping[str, Any]
    #: The marshmallow field that parses JSON.
    parser: Any
    #: Values of these types come from Python code, and skip the parser.
    python_only: tuple[type, ...] = ()
    #: Converts a parsed value to the one that the model's attribute takes.
    fit: Callable[[Any], Any] | None = None
    #: Rejects a value that this particular column can't store.
    check: Callable[[Any], object] | None = None
    #: Converts a non-null value to JSON. ``None`` if the value is JSON already.
    show: Callable[[Any], Any] | None = to_json
    operators: tuple[str, ...] = (*EQUALITY, *RANGES, *NULL_TESTS)
    sortable: bool = True
    #: A type whose values the parser would return unchanged.
    parsed: type | None = None
    #: An enum's values, as listed in descriptions.
    choices: tuple[str, ...] = ()
    #: Rejects a value that can't be compared with the column.
    check_operand: Callable[[Any], object] | None = None
    #: The type to select and compare the column as, if not its declared one.
    sql_type: Any = None
    #: Whether the Python value differs from what the storage type suggests.
    converted: bool = False
    #: A password, which can be written but never read or searched.
    write_only: bool = False
    #: The class of the Python values, if they have no JSON form.
    opaque: type | None = None
    #: Whether the type gave no evidence of what it holds, so this kind is assumed.
    assumed: bool = False
    #: Whether a datetime is stored in UTC, or else as the app's clocks show it.
    in_utc: bool = False

    def read(self, value: Any, path: str, *, to_store: bool = False) -> Any:
        """Return the Python value, or raise ``invalid_input`` for ``path``."""
        if type(value) is not self.parsed and not isinstance(value, self.python_only):
            value = load_field(self.parser, value, path)

        try:
            if self.fit is not None:
                value = self.fit(value)

            if to_store and self.check is not None:
                self.check(value)
        except ValidationError as e:
            raise InputError(f"{path}: {e.args[0]}", [((path,), e.args[0])]) from None

        return value

    def without(self, operators: Iterable[str]) -> Kind:
        """Return a copy that lacks these operators. Sorting goes with the ranges."""
        dropped = set(operators)
        return replace(
            self,
            operators=tuple(name for name in self.operators if name not in dropped),
            sortable=self.sortable and dropped.isdisjoint(RANGES),
        )


def show_integer(value: Any) -> Any:
    if type(value) is int and -MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER:
        return value

    return to_json(value)


def _show_utc(value: Any) -> Any:
    is_naive = isinstance(value, dt.datetime) and value.tzinfo is None
    return to_json(value.replace(tzinfo=dt.timezone.utc) if is_naive else value)


def _text_of(format: str) -> dict[str, str]:
    return {"type": "string", "format": format}


TEXT = Kind(
    "text",
    {"type": "string"},
    fields.String(),
    fit=value_checks.storable_text,
    show=None,
    operators=(*EQUALITY, *RANGES, *PATTERNS, *NULL_TESTS),
    parsed=str,
)
#: An argument that is text, but that a model may send as a number, such as a year.
TEXT_OR_DIGITS = replace(
    TEXT, python_only=(int,), fit=lambda value: value_checks.storable_text(str(value))
)
INTEGER = Kind(
    "integer",
    {"type": "integer"},
    fields.Integer(),
    fit=value_checks.within_64_bits,
    show=show_integer,
    parsed=int,
)
JSON = Kind(
    "json",
    {},
    fields.Raw(),
    fit=value_checks.storable_json,
    operators=NULL_TESTS,
    sortable=False,
)
PASSWORD = replace(
    TEXT,
    python_only=(NotJSON,),
    fit=value_checks.storable_if_text,
    operators=NULL_TESTS,
    sortable=False,
    converted=True,
    write_only=True,
)
#: Anything that SQLite may hold in any column, for cursors.
SQLITE_VALUE = replace(JSON, fit=value_checks.sqlite_value, show=None, parsed=int)

BY_CLASS: dict[type, Kind] = {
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
        value_checks.bounded_decimal,
    ),
    dt.datetime: Kind(
        "datetime",
        _text_of("date-time"),
        fields.DateTime(),
        (dt.datetime,),
        value_checks.instant,
        in_utc=True,
    ),
    dt.date: Kind("date", _text_of("date"), fields.Date(), (dt.date,)),
    dt.time: Kind(
        "time",
        {"type": "string", "description": "HH:MM:SS"},
        fields.String(),
        (dt.time,),
        value_checks.time_of_day,
    ),
    dt.timedelta: Kind(
        "seconds",
        {"type": "number", "description": "Seconds"},
        fields.Float(),
        (dt.timedelta,),
        value_checks.interval,
    ),
    UUID: Kind("uuid", _text_of("uuid"), fields.UUID(), (UUID,)),
    bytes: Kind(
        "base64",
        {"type": "string", "description": "Base64"},
        fields.String(),
        (bytes,),
        value_checks.binary,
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
UUID_TEXT = replace(BY_CLASS[UUID], fit=str)
#: A naive datetime, as the clocks of ``MCP_TIMEZONE`` show it.
LOCAL_DATETIME = replace(
    BY_CLASS[dt.datetime],
    fit=value_checks.naive_local,
    check=value_checks.storable_local,
    in_utc=False,
)
#: A naive datetime in UTC, whatever the app's zone.
UTC_DATETIME = replace(
    BY_CLASS[dt.datetime], fit=value_checks.naive_utc, show=_show_utc
)
#: An aware datetime for a column that stores no offset, and may give it back naive.
AWARE_UTC_DATETIME = replace(UTC_DATETIME, fit=value_checks.utc)


def base_type(sql_type: Any, dialect: sa.Dialect | None = None) -> Any:
    """Return the type that is stored, under any ``TypeDecorator``."""
    while isinstance(sql_type, sa.TypeDecorator) and not isinstance(
        sql_type, sa.Interval | sa.PickleType
    ):
        if dialect is None:
            sql_type = sql_type.impl_instance
        else:
            sql_type = sql_type.load_dialect_impl(dialect)

    return sql_type


def enum_kind(labels: Sequence[tuple[Any, str]], parser: Any) -> Kind:
    """:param labels: Each JSON value with its name, to explain a bare number."""
    values = [value for value, _ in labels]
    types = set(map(type, values))
    choices = [v if isinstance(v, str) else f"{v}={name}" for v, name in labels]
    schema: dict[str, Any] = {"type": "string", "enum": values}

    # Some hosts reject an 'enum' of anything but strings.
    if types != {str}:
        schema = {"type": "integer"} if types == {int} else {}
        schema["description"] = f"One of: {', '.join(choices)}."

    return Kind(
        "enum", schema, parser, operators=(*EQUALITY, *NULL_TESTS), choices=(*choices,)
    )


def text_enum(values: Sequence[str]) -> Kind:
    parser = fields.String(validate=validate.OneOf(values))
    return enum_kind([(value, value) for value in values], parser)


def python_enum(members: type[enum.Enum]) -> Kind:
    labels = [(to_json(member), member.name) for member in members]
    kind = enum_kind(labels, fields.Enum(members, by_value=True))
    return replace(kind, python_only=(members,))


def list_of(item: Kind) -> Kind:
    def each(values: list[Any], to_store: bool) -> list[Any]:
        try:
            return [
                None if value is None else item.read(value, "Item", to_store=to_store)
                for value in values
            ]
        except ToolError as e:
            raise ValidationError(e.message) from None

    def show(values: list[Any]) -> list[Any]:
        convert = item.show or to_json
        return [None if value is None else convert(value) for value in values]

    return Kind(
        f"list of {item.name}",
        {"type": "array", "items": item.json_schema},
        BY_CLASS[list].parser,
        fit=partial(each, to_store=False),
        check=partial(each, to_store=True),
        show=show if item.converted else to_json,
        operators=("eq", "ne", *ARRAY_TESTS, *NULL_TESTS),
        sortable=False,
        choices=item.choices,
        converted=item.converted,
        write_only=item.write_only,
        opaque=item.opaque,
    )
