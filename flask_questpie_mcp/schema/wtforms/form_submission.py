"""Merge arguments into the values that a form shows, to build the data to post."""

from __future__ import annotations

import re
from collections.abc import Mapping
from numbers import Number
from typing import Any

from werkzeug.datastructures import MultiDict

from ..coercion import Path, Problems
from ..input_problems import MAX_PROBLEMS, MISSING_FIELD, unknown_field
from .form_fields import Control, FieldGroup, is_multiple, label_text
from .form_values import decimal_point, to_form_value
from .shown_form import ShownField, ShownForm

_MAY_SEND_NOTHING = ("boolean", "form")


class Submission:
    """The data of one post, and the problems with its arguments.

    :param shown: The form as the view showed it. Without one, fields that are not
        given are left out, unless that would lose their default.
    :param partial: Whether required fields may be left out.
    """

    def __init__(
        self,
        group: FieldGroup,
        arguments: dict[str, Any],
        *,
        shown: ShownForm | None = None,
        prefix: str = "",
        partial: bool = False,
    ) -> None:
        self.problems: Problems = []
        self._partial = partial
        self._shown: Mapping[str, ShownField] = shown.fields if shown else {}
        self._values: dict[str, list[Any]] = {
            name: each.values for name, each in self._shown.items()
        }
        self._entries = {
            name
            for name, each in self._shown.items()
            if each.is_entry and each.kind in _MAY_SEND_NOTHING
        }
        self._out_of_bounds: Problems = []
        self._pressed: list[Path] = []
        prefix = shown.prefix if shown else prefix
        self._set_group(group, arguments, prefix, (), is_shown=shown is not None)

        if len(self._pressed) > 1:
            self.problems.append((self._pressed[1], "Press only one button."))
        elif not self._pressed and (button := group.default_button):
            name = prefix + button.field.name

            if shown is None or (name in self._shown and self._shown[name].editable):
                self._values[name] = [label_text(button.field.label.text) or "y"]

        # The form's validators won't run, so report their errors now.
        if self.problems:
            self.problems += self._out_of_bounds

    @property
    def data(self) -> MultiDict[str, Any]:
        data = MultiDict({name: each for name, each in self._values.items() if each})

        # A list has an entry only if some name has its index.
        for name in sorted(self._entries):
            data.setdefault(name, "")

        # WTForms takes a post with no data for no post, and would untick nothing.
        return data or MultiDict({"_": ""})

    def _set_group(
        self, group: FieldGroup, given: Any, prefix: str, path: Path, is_shown: bool
    ) -> None:
        if not isinstance(given, dict):
            self.problems.append((path, "Must be an object."))
            return

        unknown = [key for key in given if key not in group.arguments]

        for key in unknown[: MAX_PROBLEMS + 1]:
            self.problems.append(((*path, key), unknown_field(key, group.arguments)))

        for key, control in group.arguments.items():
            name, here = prefix + control.field.name, (*path, key)

            # Null for an optional field has been dropped, unless it is to be cleared.
            if key in given and not (given[key] is None and control.required):
                self._set(control, given[key], name, here, is_shown)
            elif control.required and not self._partial:
                self.problems.append((here, MISSING_FIELD))
            elif not is_shown:
                self._set_default(control, name, here)

    def _set(
        self, control: Control, value: Any, name: str, path: Path, is_shown: bool
    ) -> None:
        shown = self._shown.get(name)

        if is_shown and (shown is None or not shown.editable):
            self.problems.append((path, "This field can't be set here."))
        elif control.group is not None:
            prefix = name + control.separator
            self._set_group(control.group, value, prefix, path, is_shown)
        elif control.entry is None and not is_multiple(control.field):
            self._set_values(control, {path: value}, name)
        elif not isinstance(value, list):
            self.problems.append((path, "Not a valid list."))
        elif control.entry is None:
            self._set_values(
                control, {(*path, i): v for i, v in enumerate(value)}, name
            )
        elif len(value) > (limit := control.field.max_entries or len(value)):
            # WTForms would silently drop the rest.
            self.problems.append((path, f"Must have at most {limit} items."))
        else:
            self._set_entries(control.entry, value, name + control.separator, path)

    def _set_entries(
        self, entry: Control, items: list[Any], prefix: str, path: Path
    ) -> None:
        numbered = re.compile(rf"{re.escape(prefix)}(\d+)")

        for name in self._shown:
            if (found := numbered.match(name)) and int(found[1]) >= len(items):
                self._values.pop(name, None)
                self._entries.discard(name)

        for index, item in enumerate(items):
            name = f"{prefix}{index}"
            self._set(entry, item, name, (*path, index), name in self._shown)

            if entry.kind in _MAY_SEND_NOTHING:
                self._entries.add(name)

    def _set_values(self, control: Control, given: dict[Path, Any], name: str) -> None:
        shown = self._shown.get(name)
        values = self._values[name] = []
        choices = shown.choices if shown else control.choices

        for path, item in given.items():
            try:
                value: Any = to_form_value(control, item)
            except ValueError as e:
                self.problems.append((path, str(e)))
                continue

            if message := _bounds_problem(control, item):
                self._out_of_bounds.append((path, message))

            if control.kind == "choice" and value and value not in choices:
                value = _find_choice(value, choices)
            elif control.kind == "decimal":
                point = shown.decimal_point if shown else decimal_point(control.field)
                value = value.replace(".", point)
            elif control.kind == "button" and value:
                self._pressed.append(path)

            if value or control.kind not in ("boolean", "button"):
                values.append(value)

    def _set_default(self, control: Control, name: str, path: Path) -> None:
        """Send a default where leaving the field out would mean something else."""
        field = control.field

        if control.group is not None and not field.default:
            self._set_group(control.group, {}, name + control.separator, path, False)
        elif control.kind not in ("form", "list", "password", "button", "file"):
            if control.kind == "boolean" or is_multiple(field) or field.flags.required:
                self._values[name] = _default_values(control)


def _bounds_problem(control: Control, value: Any) -> str | None:
    flags = control.field.flags

    if control.kind in ("integer", "number", "decimal") and type(value) in (int, float):
        size, low, high, what = value, flags.min, flags.max, "Must be"
    elif control.kind in ("text", "password") and value:
        size, low, high = len(value), flags.minlength, flags.maxlength
        what = "Its length must be"
    else:
        return None

    if isinstance(low, Number) and size < low:
        return f"{what} at least {low}."

    return (
        f"{what} at most {high}." if isinstance(high, Number) and size > high else None
    )


def _default_values(control: Control) -> list[str]:
    field = control.field

    # A function is for the view's request to call, which WTForms does by itself.
    if field.default is None or callable(field.default):
        return []

    if control.kind == "boolean":
        return ["y"] if field.default else []

    if hasattr(field.default, "strftime"):
        return [field.default.strftime(field.format[0])]

    defaults = field.default if is_multiple(field) else [field.default]
    return [str(each).replace(".", decimal_point(field)) for each in defaults]


def _find_choice(text: str, choices: Mapping[str, str]) -> str:
    """Return the value of the one choice that has this label, or else the text."""
    wanted = text.strip().casefold()
    found = [
        value
        for value, label in choices.items()
        if wanted in (label.strip().casefold(), value.casefold())
    ]
    return found[0] if len(found) == 1 else text
