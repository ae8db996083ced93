"""Describe a WTForms class as JSON Schema, without building the form.

A form's ``__init__`` may need arguments or a request, so each field is bound alone.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from wtforms import fields, validators
from wtforms.fields.core import UnboundField
from wtforms.form import BaseForm
from wtforms.meta import DefaultMeta

from ...compat import list_separator
from ...errors import ConfigurationError, logger
from ...schema.nodes import Node, add_bound, describe_labels, describe_regex, note
from ...schema.uploads import describe_upload
from ...schema.values import plain_text
from .pages import REQUIRED_UNLESS_SHOWN, SAVE_BUTTONS

#: The first match decides, so subclasses come before their bases.
_KINDS: tuple[tuple[Any, str], ...] = (
    (fields.FormField, "form"),
    (fields.FieldList, "list"),
    ((fields.SubmitField, getattr(fields, "ButtonField", ())), "button"),
    (fields.BooleanField, "boolean"),
    (fields.FileField, "file"),
    (fields.SelectFieldBase, "choice"),
    (getattr(fields, "WeekField", ()), "week"),
    (fields.MonthField, "month"),
    (fields.DateField, "date"),
    (fields.TimeField, "time"),
    (fields.DateTimeField, "datetime"),
    (fields.IntegerField, "integer"),
    (fields.DecimalField, "decimal"),
    (fields.FloatField, "number"),
    (fields.PasswordField, "password"),
    (fields.StringField, "text"),
)


@dataclass(frozen=True)
class Control:
    """One field of a form class."""

    kind: str
    #: The bound field. It has no data.
    field: Any
    #: The labels of the choices that the class states, by value.
    choices: Mapping[str, str]
    #: The fields of a ``FormField``.
    group: FieldGroup | None = None
    #: The field that a ``FieldList`` repeats.
    entry: Control | None = None
    separator: str = ""

    @property
    def required(self) -> bool:
        has_default = self.field.default not in (None, "", (), False)

        if self.group is not None:
            inner = self.group.arguments.values()
            return any(each.required for each in inner) and not has_default

        if self.entry is not None and self.field.min_entries and self.entry.required:
            return True

        return bool(self.field.flags.required) and not has_default


@dataclass(frozen=True)
class FieldGroup:
    """The fields of a form class that a caller can set, by attribute name."""

    arguments: Mapping[str, Control]
    #: The button that is pressed unless the caller presses another.
    default_button: Control | None = None


def read_form_class(
    form_class: Any, where: str, parents: tuple[Any, ...] = ()
) -> FieldGroup:
    """:param parents: The forms that this one is nested in."""
    if form_class in parents:
        raise ConfigurationError(
            f"{where} contains its own form, so it has no end. Use a subclass without"
            " that field."
        )

    meta = DefaultMeta()
    locales = getattr(form_class.Meta, "locales", None)
    meta.locales = locales if isinstance(locales, list | tuple) else ["en"]
    blank = BaseForm((), meta=meta)
    controls = {
        key: control
        for key, unbound in unbound_fields(form_class)
        if (control := _read(unbound, key, blank, where, (*parents, form_class)))
    }
    pressed = None if parents else _default_button(controls)
    return FieldGroup(
        {key: each for key, each in controls.items() if key != pressed},
        None if pressed is None else controls[pressed],
    )


def unbound_fields(form_class: Any) -> list[tuple[str, Any]]:
    found = [
        (key, value)
        for key in dir(form_class)
        if not key.startswith("_")
        and isinstance(value := getattr(form_class, key), UnboundField)
    ]
    return sorted(found, key=lambda item: item[1].creation_counter)


def kind_of(field: Any) -> str | None:
    kind = next((kind for base, kind in _KINDS if isinstance(field, base)), None)

    if kind in (None, "text") and input_type(field) == "password":
        return "password"

    return kind or ("text" if hasattr(field, "json_schema") else None)


def input_type(field: Any) -> str | None:
    return (field.render_kw or {}).get("type") or getattr(
        field.widget, "input_type", None
    )


def has_flag(field: Any, name: str) -> bool:
    """Whether the field is rendered with an attribute, such as ``disabled``."""
    stated = (field.render_kw or {}).get(name)
    return bool(getattr(field.flags, name)) or not (stated is None or stated is False)


def is_editable(field: Any) -> bool:
    return not (
        isinstance(field, fields.HiddenField)
        or input_type(field) == "hidden"
        or has_flag(field, "disabled")
        or has_flag(field, "readonly")
    )


def decimal_point(field: Any) -> str:
    if not getattr(field, "use_locale", False):
        return "."

    return str(field.babel_numbers.get_decimal_symbol(field.locale))


def is_multiple(field: Any) -> bool:
    # By name, since WTForms-SQLAlchemy's and others' share no base with WTForms' own.
    names = (base.__name__ for base in type(field).__mro__)
    return any("Multiple" in name for name in names) or bool(
        getattr(field.widget, "multiple", False)
    )


def label_text(text: object) -> str:
    """Return a label, or nothing if its translation needs what the app's hooks set."""
    try:
        return plain_text(text or "").strip()
    except Exception:
        logger.debug("A form's label could not be translated.", exc_info=True)
        return ""


def choices_of(field: Any) -> Iterator[tuple[str, str, bool]]:
    """Yield each choice as it is rendered: its value, label and whether selected."""
    for value, label, selected, *_ in field.iter_choices():
        yield f"{value!s}", label_text(label) or f"{value!s}", bool(selected)


def _static_choices(field: Any) -> dict[str, str]:
    if not isinstance(field, fields.SelectField) or not field.choices:
        return {}

    # 'coerce' may query the database, and only decides what is selected.
    coerce, field.coerce, field.data = field.coerce, str, None
    labels = {value: label for value, label, _ in choices_of(field)}
    field.coerce = coerce
    return labels


def _read(
    unbound: Any, key: str, blank: BaseForm, where: str, parents: tuple[Any, ...]
) -> Control | None:
    unbound = copy(unbound)

    # A function that returns the choices is for the view's request to call.
    if callable(unbound.kwargs.get("choices")):
        unbound.kwargs = unbound.kwargs | {"choices": None}

    bound = unbound.bind(form=blank, name=unbound.name or key)
    kind, inner = kind_of(bound), f"{where}, in {key!r},"

    if not is_editable(bound):
        return None

    if kind == "list":
        entry = _read(bound.unbound_field, key, blank, where, parents)
        separator = list_separator(bound)
        return entry and Control(kind, bound, {}, entry=entry, separator=separator)

    if kind == "form" and isinstance(bound.form_class, type):
        group = read_form_class(bound.form_class, inner, parents)
        return Control(kind, bound, {}, group=group, separator=bound.separator)

    if kind == "form":
        raise ConfigurationError(
            f"{inner} has a FormField of a function, which can't be described. Give"
            " 'FormField' the form's class."
        )

    if kind is None:
        name = type(bound).__name__
        raise ConfigurationError(
            f"{where} has the field {key!r}, a {name}, which can't be described. Derive"
            " it from a standard field such as StringField, or state the text that it"
            f" reads: {name}.json_schema = {{'type': 'string', 'description': ...}}."
        )

    return Control(kind, bound, _static_choices(bound))


def _default_button(controls: Mapping[str, Control]) -> str | None:
    buttons = [key for key, each in controls.items() if each.kind == "button"]

    # An edit form may declare only "Trash", and leave "Save" to its template.
    saving = [key for key in buttons if key in SAVE_BUTTONS or len(controls) == 1]
    # Beside "Save draft", the button named 'submit' may send the draft off.
    return saving[0] if len(saving) == 1 else None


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
