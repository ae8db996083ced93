"""Checks and conversions that make every database treat a value alike.

SQLite stores nearly anything, and the others round, truncate or fail each in their own
way. Each function here returns the value to send, or raises ``ValidationError``.
"""

from __future__ import annotations

import base64
import datetime as dt
import ipaddress
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from marshmallow import ValidationError

from ...schema.json_values import to_json

_INTEGER_BITS = {"TINYINT": 8, "MEDIUMINT": 24}
_MAX_DIGITS = 300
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

    scale = scale or 0
    whole, _, fraction = format(Decimal(str(value)), "f").lstrip("-").partition(".")

    if len(fraction.rstrip("0")) > scale:
        raise ValidationError(f"Must have at most {scale} decimal places.")

    if len(whole.lstrip("0")) > precision - scale:
        raise ValidationError(
            f"Must have at most {precision - scale} digits before the point."
        )


def utc(value: dt.datetime) -> dt.datetime:
    """Convert to UTC, since SQLite and MariaDB drop an offset without applying it."""
    if value.tzinfo is None:
        return value.replace(tzinfo=dt.timezone.utc)

    try:
        return value.astimezone(dt.timezone.utc)
    except OverflowError:
        raise ValidationError("Not a valid datetime.") from None


def naive_utc(value: dt.datetime) -> dt.datetime:
    return utc(value).replace(tzinfo=None)


def time_of_day(value: dt.time | str) -> dt.time:
    if isinstance(value, dt.time):
        return value

    try:
        return dt.time.fromisoformat(value.strip().upper().replace("Z", "+00:00"))
    except ValueError:
        raise ValidationError("Not a valid time. Use HH:MM:SS.") from None


def naive_time(value: dt.time | str) -> dt.time:
    moment = time_of_day(value)

    if moment.utcoffset():
        raise ValidationError("Must be a time of day without an offset.")

    return moment.replace(tzinfo=None)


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
