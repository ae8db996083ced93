"""Read a form that a view has built: the values that it shows, and its errors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import Any

from ...compat import form_prefix, rendered_value
from ..coercion import Path, Problem
from ..json_values import plain_text
from .form_fields import (
    choices_of,
    has_flag,
    is_editable,
    is_multiple,
    kind_of,
    shows_first_choice,
)
from .form_values import decimal_point

_MAX_LISTED_CHOICES = 20


@dataclass(frozen=True)
class ShownField:
    kind: str | None
    #: What a browser would send if the field were left as it is.
    values: list[str]
    editable: bool
    #: The label of each choice, by its value.
    choices: Mapping[str, str] = field(default_factory=dict)
    decimal_point: str = "."
    is_entry: bool = False


@dataclass(frozen=True)
class ShownForm:
    prefix: str
    #: By HTML name, at any depth. A list, an entry or a subform has no values.
    fields: Mapping[str, ShownField]


def read_form(form: Any) -> ShownForm:
    """Call this in the view's request, since a field's choices may be a query."""
    shown = {each.name: _read_field(each, path) for path, each in _walk(form, ())}
    return ShownForm(form_prefix(form), shown)


def form_errors(form: Any) -> Iterator[Problem]:
    for message in form.form_errors:
        yield (), plain_text(message)

    for path, each in _walk(form, ()):
        kind = kind_of(each)
        errors = each.form.form_errors if kind == "form" else each.errors
        # A list's errors include those of its entries, as lists and dicts.
        texts = [
            plain_text(e) for e in errors if not isinstance(e, list | tuple | dict)
        ]

        if texts and kind == "choice" and is_editable(each):
            texts[-1] += "" if texts[-1].endswith((".", "!", "?")) else "."
            texts.append(_list_choices(each))

        if texts:
            yield path, " ".join(texts).strip()


def _walk(parent: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if hasattr(parent, "entries") and isinstance(parent.entries, list):
        children: list[tuple[Any, Any]] = list(enumerate(parent.entries))
    else:
        # An argument is named for its attribute, which 'name=' doesn't change.
        keys = {id(value): key for key, value in reversed(vars(parent).items())}
        children = [(keys.get(id(each), each.short_name), each) for each in parent]

    for key, child in children:
        yield (*path, key), child

        if (kind := kind_of(child)) in ("form", "list"):
            yield from _walk(child.form if kind == "form" else child, (*path, key))


def _read_field(field: Any, path: Path) -> ShownField:
    kind = "csrf" if _is_flask_csrf_token(field) else kind_of(field)
    choices = list(choices_of(field)) if kind == "choice" else []

    if has_flag(field, "disabled"):
        values = []
    elif kind == "choice":
        values = _selected(field, choices)
    elif kind == "boolean":
        values = (
            [rendered_value(field)] if getattr(field, "checked", field.data) else []
        )
    elif kind == "password":
        values = [""]
    elif kind in ("form", "list", "file", "button", "csrf"):
        values = []
    elif kind == "decimal" and isinstance(field.data, Decimal | float):
        # The field shows two places, and posting that would round the stored number.
        values = [f"{Decimal(str(field.data)):f}".replace(".", decimal_point(field))]
    else:
        values = [rendered_value(field)]

    labels = {value: label for value, label, _ in choices}
    point, is_entry = decimal_point(field), isinstance(path[-1], int)
    return ShownField(kind, values, is_editable(field), labels, point, is_entry)


def _selected(field: Any, choices: list[tuple[str, str, bool]]) -> list[str]:
    selected = [value for value, _, is_selected in choices if is_selected]

    if is_multiple(field):
        return selected

    if not selected and field.data is not None and not _checks_choice(field):
        return [str(field.data)]

    # The first choice must not replace a stored value that is no longer offered.
    if field.data is None and shows_first_choice(field):
        selected = selected or [value for value, _, _ in choices]

    return selected[:1]


def _checks_choice(field: Any) -> bool:
    return bool(getattr(field, "validate_choice", True))


def _is_flask_csrf_token(field: Any) -> bool:
    """Flask-WTF's check is passed by other means."""
    checker = getattr(field, "csrf_impl", None)
    return type(checker).__module__.startswith("flask_wtf.")


def _list_choices(field: Any) -> str:
    offered = ((value, label) for value, label, _ in choices_of(field) if value)
    listed = [
        value if label == value else f"{value} ({label})"
        for value, label in islice(offered, _MAX_LISTED_CHOICES + 1)
    ]

    if len(listed) > _MAX_LISTED_CHOICES:
        listed[-1] = "and more"

    return f"Choices: {', '.join(listed)}." if listed else ""
