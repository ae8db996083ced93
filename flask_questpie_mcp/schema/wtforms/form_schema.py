"""The JSON Schema of a WTForms class's fields and validators."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from wtforms import validators

from ..html_forms import REQUIRED_UNLESS_SHOWN
from ..patterns import describe_regex
from ..schema_nodes import Node, add_bound, describe_labels, note
from ..uploads import describe_upload
from .form_fields import Control, FieldGroup, input_type, is_multiple, label_text

_SCALARS: dict[str, Node] = {
    "text": {"type": "string"},
    "password": {"type": "string"},
    "week": {"type": "string"},
    "integer": {"type": "integer"},
    "number": {"type": "number"},
    "decimal": {"type": "number"},
    "boolean": {"type": "boolean"},
    "button": {"type": "boolean", "description": "A button: true presses it."},
    "date": {"type": "string", "format": "date"},
    "month": {"type": "string", "description": "A month, as 2025-03."},
    "time": {"type": "string", "description": "A time, as 14:30."},
    "datetime": {"type": "string", "description": "As 2025-03-01T14:30:00."},
}


def describe_group(group: FieldGroup, prefilled: bool) -> Node:
    properties, required = {}, []

    for key, control in group.arguments.items():
        node = properties[key] = _describe(control, prefilled)
        label = label_text(control.field.label.text)
        texts = [
            "" if label.lower() == key.replace("_", " ").lower() else label,
            label_text(control.field.description),
            node.pop("description", ""),
        ]

        for text in filter(None, texts):
            note(node, text if text[-1] in ".?!" else f"{text.rstrip(':')}.")

        if control.required and (not prefilled or control.kind in ("password", "file")):
            required.append(key)
        elif control.required and control.kind != "form":
            note(node, REQUIRED_UNLESS_SHOWN)

    node = {"type": "object", "properties": properties, "additionalProperties": False}
    return node | {"required": required} if required else node


def _describe(control: Control, prefilled: bool) -> Node:
    field = control.field

    if control.group is not None:
        return describe_group(control.group, prefilled)

    if control.entry is not None:
        node = {"type": "array", "items": _describe(control.entry, prefilled)}
        bounds = {"minItems": field.min_entries, "maxItems": field.max_entries}
        node |= {keyword: bound for keyword, bound in bounds.items() if bound}
    elif control.kind in ("choice", "file"):
        node = _choice(control) if control.kind == "choice" else describe_upload()
        node = {"type": "array", "items": node} if is_multiple(field) else node
    else:
        node = dict(_SCALARS[control.kind])

    if control.kind == "week":
        note(node, f"A week, as {dt.date(2025, 3, 3).strftime(field.format[0])}.")
    elif input_type(field) == "color":
        note(node, "A color, as #1a2b3c.")

    for validator in field.validators:
        _constrain(node, validator)

    return node | getattr(field, "json_schema", {})


def _choice(control: Control) -> Node:
    field = control.field
    labels = {value: label for value, label in control.choices.items() if value}
    whole = getattr(field, "coerce", None) is int
    node: Node = {"type": "integer" if whole else "string"}

    if not labels:
        note(node, "A choice's value or label. An error lists the choices.")
    elif field.validate_choice:
        node["enum"] = [int(value) if whole else value for value in labels]

    if any(label.lower() != value.lower() for value, label in labels.items()):
        note(node, describe_labels(labels))

    return node


def _constrain(node: Node, validator: Any) -> None:
    """Advertise a validator. The form enforces it, and any that is not known here."""
    kind = node["type"]

    match validator:
        case validators.Length(min=low, max=high) if kind in ("string", "array"):
            unit = "Length" if kind == "string" else "Items"
            bounds = {f"min{unit}": low, f"max{unit}": high}
            node |= {keyword: bound for keyword, bound in bounds.items() if bound > -1}
        case validators.NumberRange(min=low, max=high) if kind in ("integer", "number"):
            for keyword, bound in (("minimum", low), ("maximum", high)):
                if isinstance(bound, int | float | Decimal):
                    add_bound(node, keyword, bound, inclusive=True)
        case validators.Email():
            node["format"] = "email"
        case validators.UUID():
            node["format"] = "uuid"
        case validators.URL():
            node["format"] = "uri"
        case validators.MacAddress():
            note(node, "A MAC address, as 00:1a:2b:3c:4d:5e.")
        case validators.Regexp(regex=regex) if kind == "string":
            describe_regex(node, regex, "load")
        case validators.IPAddress(ipv4=four, ipv6=six):
            if four and six:
                note(node, "An IPv4 or IPv6 address.")
            else:
                node["format"] = "ipv4" if four else "ipv6"
        case validators.AnyOf(values=values) if _are_plain(values):
            node.get("items", node)["enum"] = _ordered(values)
        case validators.NoneOf(values=values) if _are_plain(values):
            note(node, f"Not one of: {', '.join(map(str, _ordered(values)))}.")
        case validators.EqualTo(fieldname=other):
            note(node, f"Must equal {other}.")
        case object(upload_set=list() | tuple() | set() as extensions):
            note(node, f"Extensions: {', '.join(_ordered(extensions))}.")
        case object(max_size=int(size)):
            note(node, f"Up to {size} bytes.")


def _are_plain(values: object) -> bool:
    return isinstance(values, list | tuple | set | frozenset) and all(
        type(value) in (str, int, float) for value in values
    )


def _ordered(values: Iterable[Any]) -> list[Any]:
    return sorted(values, key=str) if isinstance(values, set | frozenset) else [*values]
