"""Read the values that an HTML page shows for a form's fields.

A template may fill an input from something other than the form, or lock it.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from html.parser import HTMLParser

from flask import current_app

from .shown_form import ShownField, ShownForm

_NOT_PREFILLED = ("password", "file", "submit", "button", "reset", "image")


@dataclass
class _Input:
    values: list[str] = field(default_factory=list)
    #: The types of the elements that have this name, or else their tags.
    types: set[str] = field(default_factory=set)
    editable: bool = False


def with_html_inputs(shown: ShownForm, html: str) -> ShownForm:
    """Return the form as the page shows it, as far as the page has its fields."""
    parser = _Parser()
    parser.feed(html)
    counts = [len(each.keys() & shown.fields.keys()) for each in parser.forms]
    most = max(counts)

    # A search box may share a name with a form that the page leaves to a script.
    if counts.count(most) > 1 or 2 * most <= sum(map(_is_input, shown.fields.values())):
        return shown

    fields = dict(shown.fields)
    # Flask-WTF's check is passed by other means.
    token = current_app.config.get("WTF_CSRF_FIELD_NAME")

    for name, found in parser.forms[counts.index(most)].items():
        if name in fields:
            fields[name] = _merge(fields[name], found)
        elif found.types == {"hidden"} and name != token:
            fields[name] = ShownField("text", found.values, editable=False)

    return replace(shown, fields=fields)


def _is_input(field: ShownField) -> bool:
    return field.editable and field.kind not in ("form", "list", "button")


def _merge(own: ShownField, found: _Input) -> ShownField:
    if own.kind in _NOT_PREFILLED or own.kind == "csrf":
        return own

    values = found.values

    # The form's own value is more exact for an untouched drop-down or a rounded number.
    if (found.types == {"select"} and not values) or _is_rounded(own, values):
        values = own.values
    # A script may fill an empty input, and a value is never lost by keeping it.
    elif values == [""] and any(own.values):
        values = own.values

    return replace(own, values=values, editable=own.editable and found.editable)


def _is_rounded(own: ShownField, values: list[str]) -> bool:
    with suppress(InvalidOperation):
        if own.kind == "decimal" and len(values) == len(own.values) == 1:
            exact, shown = (
                Decimal(each[0].replace(own.decimal_point, "."))
                for each in (own.values, values)
            )
            return abs(exact - shown) < Decimal(1).scaleb(
                int(shown.as_tuple().exponent)
            )

    return False


class _Parser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        #: The inputs of each ``<form>`` by name, after those that are outside any.
        self.forms: list[dict[str, _Input]] = [defaultdict(_Input)]
        self._form = self.forms[0]
        self._select: _Input | None = None
        #: For each open ``<fieldset>``, whether it disables the inputs in it.
        self._fieldsets: list[bool] = []
        #: The values whose last one is an element's text, still being read.
        self._text: list[str] | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {key: value or "" for key, value in reversed(attrs)}
        kind = given.get("type", "text").lower() if tag == "input" else tag

        if tag == "form":
            self._form = defaultdict(_Input)
            self.forms.append(self._form)
        elif tag == "fieldset":
            self._fieldsets.append("disabled" in given)
        elif tag == "option" and self._select and {"selected", "value"} <= given.keys():
            self._select.values.append(given["value"])
        elif tag in ("input", "select", "textarea") and "name" in given:
            self._add(self._form[given["name"]], kind, given)

    def _add(self, found: _Input, kind: str, given: dict[str, str]) -> None:
        found.types.add(kind)

        if "disabled" in given or any(self._fieldsets):
            return

        found.editable |= "readonly" not in given

        if kind == "select":
            self._select = found
        elif kind == "textarea":
            found.values.append("")
            self._text = found.values
        elif kind in ("checkbox", "radio"):
            found.values += [given.get("value", "on")] if "checked" in given else []
        elif kind not in _NOT_PREFILLED:
            found.values.append(given.get("value", ""))

    def handle_data(self, data: str) -> None:
        if self._text is not None:
            self._text[-1] += data

    def handle_endtag(self, tag: str) -> None:
        if tag == "form":
            self._form = self.forms[0]
        elif tag == "fieldset":
            del self._fieldsets[-1:]
        elif tag == "select":
            self._select = None
        elif tag == "textarea" and self._text is not None:
            # A browser drops one line break after the start tag.
            self._text[-1] = self._text[-1].removeprefix("\r").removeprefix("\n")
            self._text = None
