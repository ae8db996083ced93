"""Read a form that a view has built: the values that it shows, and its errors.

Two things tell what is stored. The form has exact Python values, but only if the view
gave it any. The page has whatever its template wrote, as text that may be rounded. So
the form's value counts unless the page shows a different one, and only the page says
what a user may change.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from enum import Enum
from typing import Any

from wtforms import fields

from ...compat import form_prefix, rendered_value
from ..coercion import Path, Problem
from ..html_forms import list_choices
from ..html_pages import Input, PageForm, textarea_text
from ..json_values import plain_text
from .form_fields import (
    choices_of,
    decimal_point,
    has_flag,
    is_editable,
    is_multiple,
    kind_of,
)

#: The types of value that mean the same in another request, unlike a session's rows.
_PLAIN = (str, int, float, Decimal, dt.date, dt.time, Enum)


@dataclass(frozen=True)
class ShownField:
    kind: str | None
    path: Path
    #: What to post if the field is left as it is.
    values: list[str]
    editable: bool
    #: Its Python value, if that can be carried to the post.
    data: Any = None
    #: Whether that is still the value that the form was built with.
    is_as_given: bool = False
    #: Whether it is only the field's default.
    is_default: bool = False
    #: The text in its own widget.
    rendered: str = ""
    #: The label of each choice, by its value.
    choices: Mapping[str, str] = field(default_factory=dict)
    decimal_point: str = "."
    #: Whether it has a value that no text stands for.
    undecided: bool = False

    def is_shown_by(self, found: Input) -> bool:
        """Whether a page's input has this field's value, or as much as it can show."""
        texts = found.values if found.type else found.submitted()

        # A script may fill an empty input, and a value is never lost by keeping it.
        if not any(texts):
            return not (self.is_default and any(self.values))

        if self.kind in ("boolean", "password"):
            return bool(self.values)

        if self.kind == "choice":
            offered = {each for each in self.values if each in found.choices}
            return {*texts} in ({*self.values}, offered)

        text, own = texts[0], "".join(self.values)

        if text in (own, self.rendered, str(self.data)):
            return True

        if self.kind in ("number", "decimal"):
            with suppress(InvalidOperation):
                exact, shown = (
                    Decimal(each.replace(self.decimal_point, "."))
                    for each in (own, text)
                )
                return abs(exact - shown) < Decimal(1).scaleb(shown.as_tuple().exponent)  # type: ignore[arg-type]

        if isinstance(self.data, dt.datetime | dt.time):
            return str(self.data).startswith(text.replace("T", " "))

        if found.type == "textarea":
            return text.split() == textarea_text(own).split()

        return text == own.strip()


@dataclass(frozen=True)
class ShownForm:
    prefix: str
    #: By HTML name, at any depth. A list, an entry or a subform has no values.
    fields: Mapping[str, ShownField]
    #: What the view built each field from, by attribute: "obj" or "data".
    sources: Mapping[str, str]

    def inputs(self) -> list[str]:
        """Return the names that a page would have for the form's own fields."""
        containers = ("form", "list", "csrf")
        return [
            name for name, each in self.fields.items() if each.kind not in containers
        ]

    def differences(self, page: PageForm) -> int:
        return sum(
            not self.fields[name].is_shown_by(page.inputs[name])
            for name in self.inputs()
            if name in page.inputs
        )

    def on(self, page: PageForm) -> ShownForm:
        """Return the form as a page shows it."""
        merged = dict(self.fields)

        for name in self.inputs():
            own, found = merged[name], page.inputs.get(name, Input())
            own = replace(own, editable=own.editable and found.type is not None)
            texts = found.values if found.type else found.submitted()

            if not (found.type or texts):
                # A browser sends nothing. What is only left out may still be required.
                is_sent = name not in page.inputs and any(own.values)
                is_entry = isinstance(own.path[-1], int)
                own = own if is_sent or is_entry else replace(own, values=[])
            elif not (own.kind in ("file", "button") or own.is_shown_by(found)):
                own = replace(own, values=texts, undecided=found.undecided)
                own = replace(own, data=None, is_as_given=False)

            merged[name] = own

        return replace(self, fields=merged)


def read_form(form: Any, sources: Mapping[str, str]) -> ShownForm:
    """Call this in the view's request, since a field's choices may be a query."""
    shown = {
        each.name: _read_field(each, path, path[0] in sources)
        for path, each in walk(form)
    }
    return ShownForm(form_prefix(form), shown, sources)


def form_errors(form: Any) -> Iterator[Problem]:
    for message in form.form_errors:
        yield (), plain_text(message)

    for path, each in walk(form):
        kind = kind_of(each)
        errors = each.form.form_errors if kind == "form" else each.errors
        # A list's errors include those of its entries, as lists and dicts.
        texts = [
            plain_text(e) for e in errors if not isinstance(e, list | tuple | dict)
        ]

        if texts and kind == "choice" and is_editable(each):
            texts[-1] += "" if texts[-1].endswith((".", "!", "?")) else "."
            texts.append(list_choices(choice[:2] for choice in choices_of(each)))

        if texts:
            yield path, " ".join(texts).strip()


def children(parent: Any) -> list[tuple[Any, Any]]:
    """Return the entries of a list by index, or the fields of a form by attribute."""
    if isinstance(parent, fields.FieldList):
        return list(enumerate(parent.entries))

    form = parent.form if isinstance(parent, fields.FormField) else parent
    # An argument is named for its attribute, which 'name=' doesn't change.
    keys = {id(value): key for key, value in reversed(vars(form).items())}
    return [(keys.get(id(each), each.short_name), each) for each in form]


def walk(parent: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, child in children(parent):
        yield (*path, key), child

        if isinstance(child, fields.FormField | fields.FieldList):
            yield from walk(child, (*path, key))


def _read_field(field: Any, path: Path, has_source: bool) -> ShownField:
    kind = "csrf" if _is_flask_csrf_token(field) else kind_of(field)

    if kind in ("form", "list", "file", "button", "csrf"):
        return ShownField(kind, path, [], is_editable(field))

    data, given = field.data, getattr(field, "object_data", None)
    choices = list(choices_of(field)) if kind == "choice" else []
    rendered = "" if kind == "choice" else rendered_value(field)
    values, undecided = [rendered], False

    if kind == "choice":
        values, undecided = _selected(field, choices)
    elif kind == "boolean":
        values = values if getattr(field, "checked", data) else []
    elif kind == "password" and getattr(field.widget, "hide_value", True):
        # The view would take a stored hash for a new password.
        return ShownField(kind, path, [""], is_editable(field))
    elif kind == "decimal" and isinstance(data, Decimal | float):
        # The field shows two places, and posting that would round the stored number.
        values = [f"{Decimal(str(data)):f}".replace(".", decimal_point(field))]

    is_as_given = bool(data is given or data == given or not (data or given))
    items = data if isinstance(data, list | tuple) else [data]
    return ShownField(
        kind,
        path,
        [] if has_flag(field, "disabled") else values,
        is_editable(field),
        data if all(isinstance(each, _PLAIN) for each in items) else None,
        is_as_given,
        is_default=is_as_given and not has_source,
        rendered=rendered,
        choices={value: label for value, label, _ in choices},
        decimal_point=decimal_point(field),
        undecided=undecided,
    )


def _selected(
    field: Any, choices: list[tuple[str, str, bool]]
) -> tuple[list[str], bool]:
    """Return the texts of a field's value, and whether some of it has none."""
    selected = [value for value, _, is_selected in choices if is_selected]
    data = field.data

    if data is None:
        # Any other first choice would replace the lack of a value.
        is_blank = choices and not choices[0][0] and not is_multiple(field)
        return selected[:1] or ([""] if is_blank else []), False

    held = list(data) if is_multiple(field) else [data]

    if len(selected) >= len(held):
        return selected if is_multiple(field) else selected[:1], False

    # A value that is no longer offered is posted too, for the form to accept or refuse.
    if isinstance(field, fields.SelectField):
        return [str(each) for each in held], False

    return selected, True


def _is_flask_csrf_token(field: Any) -> bool:
    """Flask-WTF's check is passed by other means."""
    checker = getattr(field, "csrf_impl", None)
    return type(checker).__module__.startswith("flask_wtf.")
