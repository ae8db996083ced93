"""Checks and conversions that make every database treat a value alike.

SQLite stores nearly anything, and the others round, truncate or fail each in their own
way. Each function here returns the value to send, or raises ``ValidationError``.
"""

from __future__ import annotations

import base64
import datetime as dt
import ipaddress
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from marshmallow import ValidationError

from ...schema import parsers
from ...schema.json_values import to_json
from ...settings import app_zone
from ..db.drivers import MYSQL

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
        parsers.check_places(number, scale)

    if len(whole.lstrip("0")) > precision - scale:
        raise ValidationError(
            f"Must have at most {precision - scale} digits before the point."
        )


def sqlite_digits(scale: int | None, value: Decimal | float) -> None:
    """SQLite stores a float, which SQLAlchemy reads to ten places by default."""
    number = Decimal(str(value))

    if scale is None and isinstance(value, Decimal):
        with _as_invalid():
            parsers.check_places(number, 10)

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
        return parsers.in_zone(value, app_zone())


def naive_local(value: dt.datetime) -> dt.datetime:
    """Its ``fold`` is kept, for :func:`storable_local`."""
    return in_app_zone(value).replace(tzinfo=None)


def storable_local(value: dt.datetime) -> None:
    """Reject a time of the app's zone that would be read back as another moment."""
    moment = value.replace(tzinfo=app_zone())

    if parsers.is_skipped(moment):
        raise ValidationError(f"The clocks of {moment.tzinfo} skip this time.")

    with _as_invalid():
        parsers.naive_datetime(moment)


def utc(value: dt.datetime) -> dt.datetime:
    """Convert to UTC, since SQLite and MariaDB drop an offset without applying it."""
    with _as_invalid():
        return parsers.in_zone(value, dt.timezone.utc)


def instant(value: dt.datetime) -> dt.datetime:
    return utc(value if value.tzinfo else value.replace(tzinfo=app_zone()))


def naive_utc(value: dt.datetime) -> dt.datetime:
    return utc(value).replace(tzinfo=None)


def time_of_day(value: dt.time | str) -> dt.time:
    with _as_invalid():
        return value if isinstance(value, dt.time) else parsers.parse_time(value)


def naive_time(value: dt.time | str) -> dt.time:
    with _as_invalid():
        return parsers.without_offset(time_of_day(value))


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
        return base64.b64decode("".join(value.split()), validate=True)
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
