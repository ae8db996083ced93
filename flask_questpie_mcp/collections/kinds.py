"""How each type of value is parsed from JSON, checked, shown and compared.

:mod:`.types` chooses the :class:`Kind` for a SQLAlchemy type.

A value is stored as it was meant, or refused. SQLite stores nearly anything, and the
other databases round, truncate or fail each in their own way. So a kind checks a value
first, with functions that return the value to send or raise ``ValidationError``.
"""

from __future__ import annotations

import datetime as dt
import enum
import ipaddress
import re
import struct
from abc import ABC
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from marshmallow import ValidationError, fields, validate

from ..config import app_zone
from ..db.drivers import MYSQL
from ..errors import ToolError
from ..schema import coercion
from ..schema.coercion import InputError
from ..schema.marshmallow import load_field
from ..schema.values import MAX_SAFE_INTEGER, decode_base64, to_json

_INTEGER_BITS = {"TINYINT": 8, "MEDIUMINT": 24}
_MAX_DIGITS = 300
_CLOCKS = (sa.DateTime, sa.Time, sa.Interval)
_MAX_SINGLE = 3.4e38
_FLOAT = re.compile(r"FLOAT(?:\((\d+)\))?")
# Without an interval type, one is stored as a date that is this far from 1970.
_MAX_INTERVAL = dt.timedelta(days=350_000)


def storable_text(value: str) -> str:
    if "\x00" in value:
        raise ValidationError("Must not contain the NUL character.")

    if not value.isascii() and to_json(value) != value:
        raise ValidationError("Must be valid Unicode.")

    return value


def storable_if_text(value: Any) -> Any:
    return storable_text(value) if isinstance(value, str) else value


def storable_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {storable_json(k): storable_json(v) for k, v in value.items()}

    if isinstance(value, list):
        return [storable_json(item) for item in value]

    if isinstance(value, str):
        return storable_text(value)

    return value if isinstance(value, int) else to_json(value)


def sqlite_value(value: Any) -> Any:
    if isinstance(value, int):
        return within_64_bits(value)

    if not isinstance(value, float | str | bytes):
        raise ValidationError("Not a value that can be stored.")

    return value


def within_64_bits(value: int, unsigned: bool = False) -> int:
    if not -(2**63) <= value < 2 ** (64 if unsigned else 63):
        raise ValidationError("Number too large.")

    return value


def integer_range(sql_type: Any) -> tuple[int, int]:
    bits = _INTEGER_BITS.get(sql_type.__visit_name__, 32)

    if isinstance(sql_type, sa.SmallInteger | sa.BigInteger):
        bits = 16 if isinstance(sql_type, sa.SmallInteger) else 64

    if getattr(sql_type, "unsigned", False):
        return 0, 2**bits - 1

    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def bounded_decimal(value: Decimal) -> Decimal:
    if not value.is_finite():
        raise ValidationError("Not a valid number.")

    if max(abs(value.adjusted()), len(value.as_tuple().digits)) > _MAX_DIGITS:
        raise ValidationError("Has too many digits.")

    return value


def digits(precision: int | None, scale: int | None, value: Decimal | float) -> None:
    """Reject what a ``NUMERIC(precision, scale)`` would round or overflow."""
    if precision is None:
        return

    scale, number = scale or 0, Decimal(str(value))
    whole = f"{number:f}".lstrip("-").partition(".")[0]

    with _as_invalid():
        coercion.check_places(number, scale)

    if len(whole.lstrip("0")) > precision - scale:
        raise ValidationError(
            f"Must have at most {precision - scale} digits before the point."
        )


def sqlite_digits(scale: int | None, value: Decimal | float) -> None:
    """SQLite stores a float, which SQLAlchemy reads to ten places by default."""
    number = Decimal(str(value))

    if scale is None and isinstance(value, Decimal):
        with _as_invalid():
            coercion.check_places(number, 10)

    if Decimal(repr(float(number))) != number:
        raise ValidationError("Must have at most 15 significant digits.")


def is_single(sql_type: Any, dialect: sa.Dialect) -> bool:
    """Whether a column stores floats in single precision."""
    if not isinstance(sql_type, sa.Float):
        return False

    name = sql_type.compile(dialect)
    sized = _FLOAT.match(name)

    if dialect.name == "postgresql":
        return name == "REAL" or bool(sized and int(sized[1] or 53) <= 24)

    return dialect.name in MYSQL and bool(sized and int(sized[1] or 24) <= 24)


def to_single(value: float) -> float:
    """Round to single precision, unless the number is too large for that."""
    if abs(value) > _MAX_SINGLE:
        return value

    single: float = struct.unpack("f", struct.pack("f", value))[0]
    return single


def from_single(value: float) -> float:
    """Return the shortest number that is stored as this one in single precision."""
    candidates = (float(f"{value:.{n}g}") for n in range(1, 10))
    return next((each for each in candidates if to_single(each) == value), value)


def lost_precision(sql_type: Any, value: Any, dialect: sa.Dialect) -> str | None:
    """Return the problem with a float or a fraction of a second that would be cut."""
    is_mysql = dialect.name in MYSQL

    if isinstance(value, dt.datetime | dt.time | dt.timedelta):
        is_interval = isinstance(value, dt.timedelta)
        micros = getattr(value, "microseconds" if is_interval else "microsecond")
        places = getattr(sql_type, "fsp" if is_mysql else "precision", None)
        places = (0 if is_mysql else 6) if places is None else places

        if micros % 10 ** (6 - places) and isinstance(sql_type, _CLOCKS):
            return f"Its seconds must have at most {places} decimal places."
    elif isinstance(value, float | Decimal) and is_single(sql_type, dialect):
        if abs(number := float(value)) > _MAX_SINGLE:
            return "Number too large."

        stored = to_single(number)

        # MySQL gives back only six digits of it.
        if number != (float(f"{stored:.6g}") if is_mysql else from_single(stored)):
            return "Must have at most 6 significant digits."

    return None


def in_app_zone(value: dt.datetime) -> dt.datetime:
    # A naive time is as the clocks show it, whichever of two occurrences it is.
    value = value if value.tzinfo else value.replace(fold=0)

    with _as_invalid():
        return coercion.in_zone(value, app_zone())


def naive_local(value: dt.datetime) -> dt.datetime:
    """Its ``fold`` is kept, for :func:`storable_local`."""
    return in_app_zone(value).replace(tzinfo=None)


def storable_local(value: dt.datetime) -> None:
    """Reject a time of the app's zone that would be read back as another moment."""
    with _as_invalid():
        coercion.local_time(value.replace(tzinfo=app_zone()))


def utc(value: dt.datetime) -> dt.datetime:
    """Convert to UTC, since SQLite and MariaDB drop an offset without applying it."""
    with _as_invalid():
        return coercion.in_zone(value, dt.timezone.utc)


def instant(value: dt.datetime) -> dt.datetime:
    return utc(value if value.tzinfo else value.replace(tzinfo=app_zone()))


def naive_utc(value: dt.datetime) -> dt.datetime:
    return utc(value).replace(tzinfo=None)


def time_of_day(value: dt.time | str) -> dt.time:
    with _as_invalid():
        return value if isinstance(value, dt.time) else coercion.parse_time(value)


def naive_time(value: dt.time | str) -> dt.time:
    with _as_invalid():
        return coercion.without_offset(time_of_day(value))


@contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except ValueError as e:
        raise ValidationError(str(e)) from None


def interval(value: dt.timedelta | float) -> dt.timedelta:
    seconds = value.total_seconds() if isinstance(value, dt.timedelta) else value

    if abs(seconds) > _MAX_INTERVAL.total_seconds():
        raise ValidationError("Number too large.")

    return value if isinstance(value, dt.timedelta) else dt.timedelta(seconds=value)


def binary(value: bytes | str) -> bytes:
    if isinstance(value, bytes):
        return value

    try:
        return decode_base64(value, padded=True)
    except ValueError:
        raise ValidationError("Not valid base64.") from None


def ip_interface(value: Any) -> str:
    """An address, with or without a prefix length."""
    parse = ipaddress.ip_interface if "/" in str(value) else ipaddress.ip_address
    return _address(parse, value, "IP address")


def ip_network(value: Any) -> str:
    return _address(ipaddress.ip_network, value, "network, such as 192.0.2.0/24")


def ip_address(version: int, value: Any) -> str:
    parse = ipaddress.IPv4Address if version == 4 else ipaddress.IPv6Address
    return _address(parse, value, f"IPv{version} address")


def _address(parse: Any, value: Any, noun: str) -> str:
    text = str(value).strip()

    # Python accepts a zone, as in 'fe80::1%eth0', which no database does.
    if "%" not in text:
        with suppress(ValueError):
            return str(parse(text))

    raise ValidationError(f"Not a valid {noun}.")


def mac_address(size: int, value: str) -> str:
    digits = re.sub("[-:.]", "", value.strip().lower())

    if not re.fullmatch(f"[0-9a-f]{{{2 * size}}}", digits):
        raise ValidationError(f"Not a valid MAC address of {size} bytes.")

    return ":".join(re.findall("..", digits))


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
    fit=storable_text,
    show=None,
    operators=(*EQUALITY, *RANGES, *PATTERNS, *NULL_TESTS),
    parsed=str,
)
#: An argument that is text, but that a model may send as a number, such as a year.
TEXT_OR_DIGITS = replace(
    TEXT, python_only=(int,), fit=lambda value: storable_text(str(value))
)
INTEGER = Kind(
    "integer",
    {"type": "integer"},
    fields.Integer(),
    fit=within_64_bits,
    show=show_integer,
    parsed=int,
)
JSON = Kind(
    "json",
    {},
    fields.Raw(),
    fit=storable_json,
    operators=NULL_TESTS,
    sortable=False,
)
PASSWORD = replace(
    TEXT,
    python_only=(NotJSON,),
    fit=storable_if_text,
    operators=NULL_TESTS,
    sortable=False,
    converted=True,
    write_only=True,
)
#: Anything that SQLite may hold in any column, for cursors.
SQLITE_VALUE = replace(JSON, fit=sqlite_value, show=None, parsed=int)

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
        bounded_decimal,
    ),
    dt.datetime: Kind(
        "datetime",
        _text_of("date-time"),
        fields.DateTime(),
        (dt.datetime,),
        instant,
        in_utc=True,
    ),
    dt.date: Kind("date", _text_of("date"), fields.Date(), (dt.date,)),
    dt.time: Kind(
        "time",
        {"type": "string", "description": "HH:MM:SS"},
        fields.String(),
        (dt.time,),
        time_of_day,
    ),
    dt.timedelta: Kind(
        "seconds",
        {"type": "number", "description": "Seconds"},
        fields.Float(),
        (dt.timedelta,),
        interval,
    ),
    UUID: Kind("uuid", _text_of("uuid"), fields.UUID(), (UUID,)),
    bytes: Kind(
        "base64",
        {"type": "string", "description": "Base64"},
        fields.String(),
        (bytes,),
        binary,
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
    fit=naive_local,
    check=storable_local,
    in_utc=False,
)
#: A naive datetime in UTC, whatever the app's zone.
UTC_DATETIME = replace(BY_CLASS[dt.datetime], fit=naive_utc, show=_show_utc)
#: An aware datetime for a column that stores no offset, and may give it back naive.
AWARE_UTC_DATETIME = replace(UTC_DATETIME, fit=utc)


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
