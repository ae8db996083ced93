"""Coercers, which convert arguments as models send them to the expected JSON types.

A coercer is built once for a schema. It returns the same object when nothing has to
change, its result is still JSON, and coercing that result again changes nothing.

Dates, times and numbers are read by ``parsers.py``, and passed on in their standard
spelling. What it can't read is a problem only if the schema's library would take it.
Otherwise it is passed on as it is, for the app's own hooks and error messages.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from functools import cache
from itertools import repeat
from typing import Any

from .json_values import MAX_SAFE_INTEGER, decode_text
from .parsers import parse_date, parse_datetime, parse_integer, parse_number, parse_time
from .schema_nodes import one_of, types_of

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
