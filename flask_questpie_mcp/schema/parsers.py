"""The one reading of dates, times and numbers, as people and models type them.

Libraries disagree about text that is nearly right: to one ``14.30`` is 0.3 seconds past
two, and to another ``2025`` is a moment in 1970. So every kind of schema, column and
filter reads such values here, and its library only ever gets the standard spelling.

A text is accepted if it has one meaning. Anything else raises ``ValueError``, with a
message for the caller that doesn't quote the value.
"""

from __future__ import annotations

import datetime as dt
import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from ..settings import app_zone
from .json_values import MAX_EXPONENT, MAX_SAFE_INTEGER

BAD_DATE = "Not a valid date. Write it as 2025-03-01."
BAD_TIME = "Not a valid time. Write it as 14:30 or 14:30:00."
BAD_DATETIME = "Not a valid datetime. Write it as 2025-03-01T14:30:00+01:00."
BAD_NUMBER = "Not a valid number. Write it as 1234.5, with no unit or commas."

# The year comes first, since 03/04/2025 is in March or in April.
_DAY = re.compile(r"(\d{4})(?:([-/.])(\d\d?)\2(\d\d?)|(\d\d)(\d\d))")
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?)?"
    r" ?(?:(?P<half>[AP])\.?M\.?)?"
    r" ?(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<hours>\d\d)(?::?(?P<minutes>[0-5]\d))?)?"
)
_PERIOD = re.compile(r"(\d{4})(?:-?Q([1-4])|-(\d\d?)|-?W(\d\d?))?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")


def parse_datetime(value: Any) -> dt.datetime:
    """Return a datetime that has the text's own offset, or none. A date is midnight."""
    day, *clock = re.split("[T ]", _tidy(value), maxsplit=1)

    try:
        time = parse_time(clock[0]) if clock else dt.time()
        return dt.datetime.combine(_day(day), time)
    except ValueError:
        raise ValueError(BAD_DATETIME) from None


def parse_date(value: Any) -> dt.date:
    """Return a date. Midnight stands for its day, and any other time would be lost."""
    with suppress(ValueError):
        if (moment := parse_datetime(value)).time() == dt.time():
            return moment.date()

    raise ValueError(BAD_DATE)


def parse_time(value: Any) -> dt.time:
    """Return a time of day that has the text's own offset, or none."""
    found = _CLOCK.fullmatch(_tidy(value))

    if found is None or not (found["minute"] or found["half"]):
        raise ValueError(BAD_TIME)

    hour, minute, second, hours, minutes = (
        int(found[name] or 0)
        for name in ("hour", "minute", "second", "hours", "minutes")
    )
    micro = int((found["part"] or "").ljust(6, "0")[:6])
    offset = dt.timedelta(hours=hours, minutes=minutes)

    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(BAD_TIME)

        hour = hour % 12 + (12 if found["half"] == "P" else 0)

    try:
        zone = dt.timezone(-offset if found["sign"] == "-" else offset)
        return dt.time(hour, minute, second, micro, zone if found["zone"] else None)
    except ValueError:
        raise ValueError(BAD_TIME) from None


def parse_period(value: Any) -> tuple[dt.date, dt.date] | None:
    """Return the first and last day of a year, quarter, month, ISO week or day.

    These are written as ``aggregate`` names them. Any other value gives ``None``.
    """
    text = _tidy(str(value) if type(value) is int and 999 < value <= 9999 else value)

    try:
        if (found := _PERIOD.fullmatch(text)) is None:
            return _day(text), _day(text)

        year, quarter, month, week = found.groups()

        if week:
            monday = dt.date.fromisocalendar(int(year), int(week), 1)
            return monday, monday + min(dt.timedelta(6), dt.date.max - monday)

        first = 3 * int(quarter) - 2 if quarter else int(month or 1)
        last = 3 * int(quarter) if quarter else int(month or 12)
        start = dt.date(int(year), first, 1)
    except ValueError:
        return None

    if last == 12:
        return start, start.replace(month=12, day=31)

    return start, start.replace(month=last + 1) - dt.timedelta(1)


def parse_number(value: Any) -> Decimal:
    """Return a finite number, with every digit that it was given."""
    try:
        number = Decimal(str(value) if isinstance(value, str | int | float) else "")
    except InvalidOperation:
        raise ValueError(BAD_NUMBER) from None

    if not number.is_finite():
        raise ValueError(BAD_NUMBER)

    # Cheap to send, but arithmetic on it would exhaust memory.
    if abs(number.adjusted()) > MAX_EXPONENT:
        raise ValueError("Number too large or too small.")

    return number


def parse_integer(value: Any) -> int:
    """Return a whole number. Nothing is rounded, as a rounded id names another row."""
    if type(value) is int:
        return value

    try:
        number = parse_number(value)
    except ValueError:
        raise ValueError("Not a valid integer.") from None

    if number != number.to_integral_value():
        raise ValueError("Not a valid integer.")

    # In much of the world, 12.000 is twelve thousand.
    if _THOUSANDS.fullmatch(_tidy(value)):
        raise ValueError("Not a valid integer. Write it without separators.")

    if (type(value) is float or "E" in _tidy(value)) and abs(
        number
    ) >= MAX_SAFE_INTEGER:
        raise ValueError("Too large to be exact. Send its digits as a string.")

    return int(number)


def check_places(number: Decimal, places: int) -> None:
    """Refuse a number that would be rounded to so many decimal places."""
    if len(f"{number:f}".partition(".")[2].rstrip("0")) > places:
        raise ValueError(f"Must have at most {places} decimal places.")


def without_offset(time: dt.time) -> dt.time:
    """Return a naive time. With no date, only a fixed zone's own offset is known."""
    if time.tzinfo and time.utcoffset() != app_zone().utcoffset(None):
        raise ValueError("Must be a time of day without an offset.")

    return time.replace(tzinfo=None)


def naive_datetime(moment: dt.datetime) -> dt.datetime:
    """Drop a moment's zone, unless it would then be taken for another moment."""
    if moment.fold and is_repeated(moment):
        raise ValueError(
            f"The clocks of {moment.tzinfo} show this time twice, and this field can"
            " only hold the first."
        )

    return moment.replace(tzinfo=None)


def in_zone(moment: dt.datetime, zone: dt.tzinfo) -> dt.datetime:
    """Return a moment as the zone's clocks show it. A naive one is read from them."""
    local = moment.replace(tzinfo=zone)

    # A stored time that the clocks skipped must equal the text that it is shown as.
    if moment.tzinfo is None or moment.utcoffset() == local.utcoffset():
        return local

    try:
        return moment.astimezone(zone)
    except OverflowError:
        raise ValueError("Not a valid datetime.") from None


def is_skipped(moment: dt.datetime) -> bool:
    """Whether the clocks of a moment's zone jump over its time."""
    return _clock_change(moment) > dt.timedelta()


def is_repeated(moment: dt.datetime) -> bool:
    """Whether the clocks of a moment's zone show its time twice."""
    return _clock_change(moment) < dt.timedelta()


def _clock_change(moment: dt.datetime) -> dt.timedelta:
    before, after = (moment.replace(fold=n).utcoffset() for n in (0, 1))
    return (after or dt.timedelta()) - (before or dt.timedelta())


def _day(text: str) -> dt.date:
    if (found := _DAY.fullmatch(text)) is None:
        raise ValueError(BAD_DATE)

    return dt.date(int(found[1]), int(found[3] or found[5]), int(found[4] or found[6]))


def _tidy(value: Any) -> str:
    return " ".join(value.upper().split()) if isinstance(value, str) else ""
