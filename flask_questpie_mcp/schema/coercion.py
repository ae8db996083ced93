"""Convert arguments as models send them to the JSON that a schema expects.

A *coercer* is built once for a schema, as by :func:`json_schema_coercer`. It returns
the same object when nothing has to change, its result is still JSON, and coercing that
result again changes nothing.

Dates, times and numbers have one reading, in the ``parse_*`` functions. Libraries
disagree about text that is nearly right: to one ``14.30`` is 0.3 seconds past two, and
to another ``2025`` is a moment in 1970. So every kind of schema, column and filter
reads such values here, and its library only ever gets the standard spelling. A text is
accepted if it has one meaning. Anything else raises ``ValueError``, with a message for
the caller that doesn't quote the value.

What a coercer can't read is a problem only if the schema's library would take it.
Otherwise it is passed on as it is, for the app's own hooks and error messages.
:func:`input_error` reports problems as short ``path: message`` lines.
"""

from __future__ import annotations

import datetime as dt
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from decimal import Decimal, InvalidOperation
from functools import cache
from itertools import islice, repeat
from typing import Any

from ..config import app_zone
from ..errors import ToolError, failure, suggest
from .nodes import one_of, types_of
from .values import MAX_EXPONENT, MAX_SAFE_INTEGER, decode_text, to_json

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
    if moment.fold and _clock_change(moment) < dt.timedelta():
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


def one_moment(sent: dt.datetime, zone: dt.tzinfo) -> dt.datetime:
    """Like :func:`in_zone`, but refuse a naive time that names no moment, or two."""
    moment = in_zone(sent, zone)

    # Midnight also stands for the start of a day, which every day has.
    if not sent.tzinfo and sent.time() != dt.time() and _clock_change(moment):
        raise ValueError(
            f"The clocks of {zone} skip or repeat this time. Give it with an offset."
        )

    return moment


def local_time(sent: dt.datetime) -> dt.datetime:
    """Return a naive time of the app's zone to store, if it reads back the same."""
    if _clock_change(moment := in_zone(sent, app_zone())) > dt.timedelta():
        raise ValueError(f"The clocks of {moment.tzinfo} skip this time.")

    return naive_datetime(moment)


def _clock_change(moment: dt.datetime) -> dt.timedelta:
    """Positive if the zone's clocks skip this time, and negative if they repeat it."""
    before, after = (moment.replace(fold=n).utcoffset() for n in (0, 1))
    return (after or dt.timedelta()) - (before or dt.timedelta())


def _day(text: str) -> dt.date:
    if (found := _DAY.fullmatch(text)) is None:
        raise ValueError(BAD_DATE)

    return dt.date(int(found[1]), int(found[3] or found[5]), int(found[4] or found[6]))


def _tidy(value: Any) -> str:
    return " ".join(value.upper().split()) if isinstance(value, str) else ""


Path = tuple[str | int, ...]
Problem = tuple[Path, str]
Problems = list[Problem]
#: Takes a value, its path, and a list for the problems that loading would not detect.
Coercer = Callable[[Any, Path, Problems], Any]
#: The key under which a node of a generated schema holds a coercer of its own.
COERCER = "x-coercer"
#: True for arguments that a view will load itself, whose datetimes are not converted.
FORWARDING = ContextVar("forwarding", default=False)

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int, float),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_MAX_HOPS = 16
#: The forms of ISO 8601 that every library reads alike.
_STANDARD = re.compile(
    r"(\d{4}-\d\d-\d\d(T|$))?(\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?",
    re.ASCII,
)


def unchanged(value: Any, path: Path, problems: Problems) -> Any:
    return value


def decoded(value: Any, *expected: type) -> Any:
    """Decode a string of JSON, if it holds null or one of the expected types."""
    held = decode_text(value)
    return held if held is None or type(held) in expected else value


def decoder(*expected: type) -> Coercer:
    return lambda value, path, problems: decoded(value, *expected)


def parsing(
    parse: Callable[[Any], Any],
    spell: Callable[[Any, Any], Any],
    misreads: Callable[[Any], bool],
) -> Coercer:
    """Return the coercer for a date, a time or a number.

    :param spell: Takes the parsed and the given value, and returns what to pass on. It
        may raise ``ValueError``, as ``parse`` does.
    :param misreads: Whether the library would take a value that ``parse`` refuses.
    """

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        if value is None or (isinstance(value, str) and value.strip() == "null"):
            return None

        parsed = None

        try:
            parsed = parse(value)
            new = spell(parsed, value)
        except ValueError as e:
            if parsed is not None or misreads(value):
                problems.append((path, str(e)))

            return value

        return value if type(new) is type(value) and new == value else new

    return coerce


def is_numeric(value: Any) -> bool:
    """Whether Python makes a number of it, as of ``true`` and ``"nan"``."""
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return type(value) is int

    return True


def spell_integer(number: int, given: Any) -> int:
    return number


def spell_float(number: Any, given: Any) -> Any:
    if not isinstance(held := decoded(given, int, float), str):
        return held

    if not math.isfinite(number):
        raise ValueError("Number too large.")

    return float(number)


def spell_decimal(number: Any, given: Any) -> Any:
    """A string stays a string, or it would lose digits."""
    return f"{number:f}" if isinstance(given, str) else given


def spell_date(day: Any, given: Any) -> str:
    return str(day.isoformat())


def spell_time(moment: Any, given: Any) -> str:
    """Keep the text of a time or a datetime as it was sent, if that is standard."""
    return str(given if _STANDARD.fullmatch(given) else moment.isoformat())


def _is_filled(value: Any) -> bool:
    return bool(value != "")


#: By a node's ``format``, or else its only type. JSON Schema asserts only the types.
_SCALARS = {
    "integer": parsing(parse_integer, spell_integer, lambda value: False),
    "number": parsing(parse_number, spell_float, lambda value: False),
    "date": parsing(parse_date, spell_date, _is_filled),
    "time": parsing(parse_time, spell_time, _is_filled),
    "date-time": parsing(parse_datetime, spell_time, _is_filled),
}


def lazy(build: Callable[[], Coercer]) -> Coercer:
    """Build a coercer on first use, since a schema may contain itself."""
    built = cache(build)
    return lambda value, path, problems: built()(value, path, problems)


def object_coercer(
    coercers: Mapping[str, Coercer],
    droppable: Collection[str] = (),
    others: Coercer = unchanged,
) -> Coercer:
    """:param droppable: The keys for which null means absent."""

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        if type(value) is not dict:
            value = decoded(value, dict)

            if not isinstance(value, dict):
                return value

        result = value

        for key, item in value.items():
            new = coercers.get(key, others)(item, (*path, key), problems)
            drop = new is None and key in droppable

            if drop or new is not item:
                if result is value:
                    result = dict(value)

                if drop:
                    del result[key]
                else:
                    result[key] = new

        return result

    return coerce


def array_coercer(items: Coercer, leading: Iterable[Coercer] = ()) -> Coercer:
    """:param leading: Coercers for the first positions, as in a tuple."""
    first = list(leading)

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        value = decoded(value, list)

        if not isinstance(value, list):
            return value

        coercers = [*first, *repeat(items, len(value))]
        new = [coercers[i](item, (*path, i), problems) for i, item in enumerate(value)]
        return value if all(a is b for a, b in zip(new, value, strict=True)) else new

    return coerce


def json_schema_coercer(root: Mapping[str, Any]) -> Coercer:
    """Return the coercer for the values that a JSON Schema describes."""
    return _coercer(root, root)


def _coercer(node: Any, root: Mapping[str, Any]) -> Coercer:
    branches = _branches(node, root)
    types = _types(branches)
    not_null = [branch for branch in branches if branch.get("type") != "null"]
    own = [*filter(None, map(_own_coercer, not_null))]

    if len(own) == len(not_null) == 1:
        return own[0]

    if types is None:
        return unchanged

    expected = [kind for name in types for kind in _PYTHON_TYPES.get(name, ())]
    whole = "integer" in types and "number" not in types
    within: dict[type, Coercer] = {}

    # If two branches could apply, the intended one is unknown.
    for name, kind, build in (("object", dict, _object), ("array", list, _array)):
        fitting = [branch for branch in branches if name in types_of(branch)]

        if len(fitting) == 1:
            within[kind] = build(fitting[0], root)
        elif kind is dict and (tagged := _tagged(fitting, root)):
            within[kind] = tagged

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        # A library would try each alternative, and may misread it as one of them.
        if own and len(own) == len(not_null):
            found: Problems = []

            for each in own:
                each(value, path, found)

            problems += found[:1] if len(found) == len(own) else ()

        if "string" not in types:
            value = decoded(value, *expected)

        if whole and isinstance(value, float) and value.is_integer():
            return int(value) if abs(value) < MAX_SAFE_INTEGER else value

        return within.get(type(value), unchanged)(value, path, problems)

    return coerce


def _own_coercer(branch: dict[str, Any]) -> Coercer | None:
    if callable(branch.get(COERCER)):
        own: Coercer = branch[COERCER]
        return own

    name, *others = set(types_of(branch)) - {"null"} or {""}

    if name == "string":
        name = str(branch.get("format"))

    return None if others else _SCALARS.get(name)


def _object(node: dict[str, Any], root: Mapping[str, Any]) -> Coercer:
    properties = node.get("properties", {})
    others = None if "patternProperties" in node else node.get("additionalProperties")
    droppable = {
        key
        for key, each in properties.items()
        if key not in node.get("required", ())
        and "null" not in (_types(_branches(each, root)) or {"null"})
    }
    coercers = {key: _lazy_coercer(each, root) for key, each in properties.items()}
    return object_coercer(coercers, droppable, _lazy_coercer(others, root))


def _tagged(branches: list[dict[str, Any]], root: Mapping[str, Any]) -> Coercer | None:
    """Return the coercer for objects that a property with a ``const`` tells apart."""
    for key in branches[0].get("properties", ()) if branches else ():
        nodes = [branch.get("properties", {}).get(key) for branch in branches]
        tags = [node.get("const") if isinstance(node, dict) else None for node in nodes]

        if None not in tags and all(tags.count(tag) == 1 for tag in tags):
            break
    else:
        return None

    coercers = [_object(branch, root) for branch in branches]

    def coerce(value: Any, path: Path, problems: Problems) -> Any:
        if value.get(key) not in tags:
            return value

        return coercers[tags.index(value[key])](value, path, problems)

    return coerce


def _array(node: dict[str, Any], root: Mapping[str, Any]) -> Coercer:
    items, leading = node.get("items"), node.get("prefixItems", ())

    if isinstance(items, list):  # As draft 7 writes a tuple.
        items, leading = node.get("additionalItems"), items

    return array_coercer(
        _lazy_coercer(items, root), [_lazy_coercer(each, root) for each in leading]
    )


def _lazy_coercer(node: Any, root: Mapping[str, Any]) -> Coercer:
    return lazy(lambda: _coercer(node, root))


def _types(branches: list[dict[str, Any]]) -> set[str] | None:
    """Return the types that a value may have, or ``None`` if that is left open."""
    types = [types_of(branch) for branch in branches]
    return {name for names in types for name in names} if all(types) else None


def _branches(
    node: Any, root: Mapping[str, Any], hops: int = 0
) -> list[dict[str, Any]]:
    """The alternatives that a node allows, seen through references and unions."""
    if not isinstance(node, Mapping) or hops > _MAX_HOPS:
        return [{}]

    if "type" in node or callable(node.get(COERCER)):
        return [dict(node)]

    if "enum" in node or "const" in node:
        return [one_of(node.get("enum", [node.get("const")]))]

    if "$ref" in node:
        inner = [_target(node["$ref"], root)]
    else:
        inner = node.get("anyOf") or node.get("oneOf") or node.get("allOf", [None])[:1]

    return [branch for each in inner for branch in _branches(each, root, hops + 1)]


def _target(reference: str, root: Mapping[str, Any]) -> Any:
    start, *steps = reference.split("/")
    node: Any = root if start == "#" else None

    for step in steps:
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, Mapping) else None

    return node


#: marshmallow's words, which every kind of schema uses.
MISSING_FIELD = "Missing data for required field."
UNKNOWN_FIELD = "Unknown field."

MAX_PROBLEMS = 8
_MAX_NAME = 64
_MAX_MESSAGE = 400
#: A shorter value is more likely to be in a message by chance than as a quotation.
_MIN_QUOTE = 4


class InputError(ToolError):
    """``invalid_input``, with its problems, for code that reports them elsewhere."""

    def __init__(self, message: str, problems: Problems) -> None:
        super().__init__(message, "invalid_input")
        self.problems = problems


def input_error(problems: Iterable[tuple[Path, str]]) -> ToolError:
    pairs = list(islice(problems, MAX_PROBLEMS + 1))
    lines = [
        f"{_dotted(path)}: {_cut(message, _MAX_MESSAGE)}"
        for path, message in pairs[:MAX_PROBLEMS]
    ]

    if not lines:
        return failure("invalid_input")

    if len(pairs) > MAX_PROBLEMS:
        lines[-1] += " (More problems follow.)"

    return InputError(to_json("\n".join(lines)), pairs)


def unknown_field(name: object, known: Collection[str]) -> str:
    """Return the message for an unknown name, with a near match if there is one."""
    return f"{UNKNOWN_FIELD}{suggest(name, known)}"


def _dotted(path: Path) -> str:
    # An unknown name is the caller's own text, of any length and with any characters.
    names = (_cut(str(name), _MAX_NAME) for name in path)
    return ".".join(n if n.isprintable() else ascii(n) for n in names) or "arguments"


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def without_value(message: str, given: Any, rule: object = "") -> str:
    """Take the value out of a message that the app wrote, as with ``{input}``.

    :param rule: Text in its ``repr``, such as a bound or a choice, is not the caller's.
    """
    for text in _texts(given):
        if len(text) >= _MIN_QUOTE and text in message and text not in repr(rule):
            if len(message) > _MAX_MESSAGE:
                return "Invalid value."

            message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "...", message)

    return message


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif isinstance(value, str):
        yield from (value, repr(value)[1:-1])
    elif type(value) in (int, float):
        yield str(value)
