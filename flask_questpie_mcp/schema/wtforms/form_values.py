"""Convert one argument to the text that a browser would send for its field."""

from __future__ import annotations

import datetime as dt
import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from werkzeug.datastructures import FileStorage

from ..json_values import MAX_EXPONENT
from ..uploads import read_upload
from .form_fields import Control

_EXAMPLES = {
    "date": "2025-03-01",
    "month": "2025-03",
    "time": "14:30",
    "datetime": "2025-03-01T14:30:00",
}


def to_form_value(control: Control, value: Any) -> str | FileStorage:
    """Raise ``ValueError``, with a message for the caller, if the type is wrong."""
    kind = control.kind

    if kind == "file":
        return read_upload(value)

    if kind in ("boolean", "button"):
        if value not in (True, False):
            raise ValueError("Not a valid boolean.")

        return "y" if value else ""

    if value is None or value == "":
        return ""

    if kind == "choice":
        if isinstance(value, dict | list):
            raise ValueError("Not a valid choice.")

        return str(value)

    if kind == "integer":
        if type(value) is not int:
            raise ValueError("Not a valid integer.")

        return str(value)

    if kind in ("number", "decimal"):
        return _number(value)

    if kind in _EXAMPLES:
        return _date_or_time(control, value)

    if not isinstance(value, str):
        raise ValueError("Not a valid string.")

    return value


def decimal_point(field: Any) -> str:
    if not getattr(field, "use_locale", False):
        return "."

    return str(field.babel_numbers.get_decimal_symbol(field.locale))


def _number(value: Any) -> str:
    with suppress(InvalidOperation):
        number = Decimal(str(value))

        if number.is_finite() and abs(number.adjusted()) <= MAX_EXPONENT:
            return f"{number:f}"

    raise ValueError("Not a valid number.")


def _date_or_time(control: Control, value: Any) -> str:
    """Read ISO 8601, and write it in one of the field's own formats."""
    kind, field = control.kind, control.field
    text = re.sub("Z$", "+00:00", value.strip().upper()) if type(value) is str else ""

    try:
        if kind == "time":
            moment = dt.datetime.combine(
                dt.date(1900, 1, 1), dt.time.fromisoformat(text)
            )
        else:
            padded = f"{text}-01" if kind == "month" and len(text) == 7 else text
            moment = dt.datetime.fromisoformat(padded)
    except ValueError:
        raise ValueError(
            f"Not a valid {kind}. Write it as {_EXAMPLES[kind]}."
        ) from None

    zone = getattr(field, "tz", None)

    if any("%z" in each for each in field.format):
        zone, moment = (
            dt.timezone.utc,
            moment.replace(tzinfo=moment.tzinfo or dt.timezone.utc),
        )

    if moment.tzinfo and isinstance(zone, dt.tzinfo):
        try:
            moment = moment.astimezone(zone)
        except OverflowError:
            raise ValueError(f"Not a valid {kind}.") from None
    elif moment.utcoffset() and kind in ("time", "datetime"):
        raise ValueError("The form has no time zone. Give the time without an offset.")

    # The first format may have no seconds, where another has.
    exact = [each for each in field.format if moment.second and "%S" in each]
    return moment.strftime((exact or field.format)[0])
