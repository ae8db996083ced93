"""Describe marshmallow's validators as JSON Schema keywords, or else in words."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import msgspec
from marshmallow import fields, validate

from ..patterns import describe_regex
from ..schema_nodes import (
    Direction,
    Labels,
    Node,
    add_bound,
    as_number,
    describe_labels,
    note,
    tighten,
    types_of,
)
from .introspection import (
    Field,
    is_delimited,
    is_iso_datetime,
    is_many,
    serialize,
    validators,
)

_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def constrain(node: Node, field: Field, direction: Direction) -> None:
    """Add the keywords for the field's validators. Custom validators add none."""
    for validator in validators(field):
        match validator:
            case validate.Range():
                _range(node, field, validator)
            case validate.Length():
                _length(node, field, validator)
            case validate.ContainsOnly() | validate.ContainsNoneOf():
                _contents(node, field, validator)
            case validate.OneOf() | validate.Equal() if _varies(field, direction):
                pass
            case validate.OneOf():
                choose(node, _values(node, field, validator.choices))
                _label(node, field, validator)
            case validate.Equal():
                choose(node, _values(node, field, [validator.comparable]))
            case validate.NoneOf():
                _forbid(node, _values(node, field, validator.iterable))
            case validate.Regexp():
                describe_regex(node, validator.regex, direction)
            # marshmallow allows more than these formats do, and hosts check results.
            case validate.Email() if direction == "load":
                node["format"] = "email"
            case validate.URL() if direction == "load":
                _url(node, validator)


def advertised(node: Node, field: Field, value: Any) -> Any:
    """Return one of a field's Python values in the form that its node describes."""
    plain = serialize(field, value)

    if isinstance(field, fields.Number) and isinstance(plain, str):
        if "string" not in types_of(node):
            return as_number(Decimal(plain))

    return plain


def choose(node: Node, values: list[Any]) -> None:
    values = [value for value in values if value in node.get("enum", values)]

    if values:
        node["enum"] = values
        node.pop("pattern", None)
    else:  # Validators refuse to compile an empty enum.
        node["not"] = {}


def _varies(field: Field, direction: Direction) -> bool:
    """Return whether equal values may be written differently, as 1.5 and 1.50 are."""
    loose = isinstance(field, fields.Decimal) and field.places is None
    return direction == "dump" and (loose or is_iso_datetime(field))


def _values(node: Node, field: Field, choices: Iterable[Any]) -> list[Any]:
    values: dict[bytes, Any] = {}

    for choice in choices:
        # Validators never see a null: 'allow_none' alone decides on it.
        if choice is not None:
            value = advertised(node, field, choice)
            values[msgspec.json.encode(value)] = value

    # A set's own order differs from one process to the next.
    order = sorted(values) if isinstance(choices, set | frozenset) else values
    return [values[key] for key in order]


def _label(node: Node, field: Field, validator: validate.OneOf) -> None:
    if labels := choice_labels(node, field, validator):
        note(node, describe_labels(labels))


def choice_labels(node: Node, field: Field, validator: validate.OneOf) -> Labels:
    pairs = zip(validator.choices, validator.labels, strict=False)
    return {str(advertised(node, field, c)): str(label) for c, label in pairs}


def _forbid(node: Node, values: list[Any]) -> None:
    if values and node.get("not") != {}:
        before = node.get("not", {}).get("enum", [])
        node["not"] = {"enum": before + [v for v in values if v not in before]}


def _contents(node: Node, field: Field, validator: Any) -> None:
    only = isinstance(validator, validate.ContainsOnly)
    choices = validator.choices if only else validator.iterable

    if isinstance(field, fields.List) and "items" in node:
        item, inner = node["items"], field.inner
        (choose if only else _forbid)(item, _values(item, inner, choices))

        if only:
            _label(item, inner, validator)
    elif not isinstance(field, fields.Nested):
        listed = ", ".join(sorted(map(str, choices)))
        note(node, f"{'Made only of' if only else 'Without any of'}: {listed}.")


def _range(node: Node, field: Field, validator: validate.Range) -> None:
    sides = (
        ("minimum", validator.min, validator.min_inclusive, "At least", "More than"),
        ("maximum", validator.max, validator.max_inclusive, "At most", "Less than"),
    )
    types = types_of(node)

    for keyword, bound, inclusive, inclusive_words, exclusive_words in sides:
        if bound is None or bound in (math.inf, -math.inf):
            continue

        if not {"integer", "number"} & set(types) or isinstance(field, fields.Enum):
            shown = (
                bound if isinstance(field, fields.Number) else serialize(field, bound)
            )
            note(node, f"{inclusive_words if inclusive else exclusive_words} {shown}.")
            continue

        if isinstance(field, fields.TimeDelta):
            bound /= dt.timedelta(**{field.precision: 1})
        elif not isinstance(bound, int | float | Decimal):
            bound = serialize(field, bound)

        add_bound(node, keyword, bound, inclusive)


def _length(node: Node, field: Field, validator: validate.Length) -> None:
    low, high = validator.min, validator.max

    if validator.equal is not None:
        low = high = validator.equal

    # What is measured here is the loaded object, which is not what was sent.
    if isinstance(field, fields.Nested) and not is_many(field):
        return

    if is_delimited(field):
        for words, count in (("Fewest items", low), ("Most items", high)):
            if count is not None:
                note(node, f"{words}: {count}.")

        return

    for kind in _SIZES.keys() & types_of(node):
        if low is not None:
            tighten(node, f"min{_SIZES[kind]}", low)

        if high is not None:
            tighten(node, f"max{_SIZES[kind]}", high)


def _url(node: Node, validator: validate.URL) -> None:
    node["format"] = "uri-reference" if validator.relative else "uri"

    if not validator.absolute:
        note(node, "A relative URL, starting with a slash.")
    elif set(validator.schemes) != validate.URL.default_schemes:
        note(node, f"Schemes: {', '.join(sorted(validator.schemes))}.")
