"""Fill in a WTForms form without changing the fields that the call doesn't name.

Two things tell what is stored. The form that the page's view built has exact Python
values, but only if the view gave it any. The page has whatever its template wrote, as
text that may be rounded. So in :meth:`ShownForm.on` the form's value counts unless the
page shows a different one, and only the page says what a user may change.

A post is text, and text loses things: seconds, decimal places, the difference between
``None`` and ``""``. So :class:`Submission` works in two steps. It builds the post that
a browser would send, which validators and ``request.form`` see. Then, once the view's
form has read that post, :meth:`Submission.complete` gives each field that the call
didn't name its exact Python value back.

The view's code sees a NULL text or a password as ``""``, and ``populate_obj`` leaves
those alone.

:class:`WTFormsAdapter` lets a form class serve as a schema.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from enum import Enum
from math import isfinite
from numbers import Number
from typing import Any, TypeVar

from flask import current_app, has_app_context
from sqlalchemy import inspect
from werkzeug.datastructures import FileStorage, MultiDict
from wtforms import fields

from ...compat import form_prefix, rendered_value
from ...config import app_zone
from ...errors import ConfigurationError
from ...schema.adapter import Adapter
from ...schema.coercion import (
    MAX_PROBLEMS,
    MISSING_FIELD,
    Path,
    Problem,
    Problems,
    input_error,
    one_moment,
    parse_date,
    parse_datetime,
    parse_integer,
    parse_number,
    parse_period,
    parse_time,
    unknown_field,
    without_offset,
)
from ...schema.nodes import Direction, Labels, Node
from ...schema.uploads import read_upload
from ...schema.values import plain_text
from ...subrequest import call_in_context
from .pages import (
    LOCKED,
    Filling,
    Input,
    PageForm,
    bad_choice,
    check_text,
    find_choice,
    list_choices,
    no_value,
    textarea_text,
    wall_clock,
)
from .wtforms_fields import (
    Control,
    FieldGroup,
    choices_of,
    decimal_point,
    describe_group,
    has_flag,
    is_editable,
    is_multiple,
    kind_of,
    label_text,
    read_form_class,
)

T = TypeVar("T")

#: The kinds of field whose JSON type has no empty value.
_CLEARABLE = {
    *("integer", "number", "decimal", "choice"),
    *("date", "month", "time", "datetime"),
}


class WTFormsAdapter(Adapter):
    """:param prefilled: Whether a field that is left out keeps the value it shows."""

    def __init__(self, form_class: Any, where: str, prefilled: bool = False) -> None:
        super().__init__(where)
        self.form_class = form_class
        self._prefilled = prefilled
        self.group, self._node = _in_blank_request(self._read)

    def _read(self) -> tuple[FieldGroup, Node]:
        group = read_form_class(self.form_class, self.where)
        return group, describe_group(group, self._prefilled)

    def describe(self, direction: Direction) -> Node:
        if direction == "dump":
            raise ConfigurationError(
                f"{self.where} is a WTForms class, which describes only input. Use a"
                " marshmallow schema."
            )

        return self._node

    def validate(self, arguments: dict[str, Any]) -> Iterable[Problem]:
        """Check names and types. The validators need the form that the view builds."""
        return Submission(self.group, arguments, partial=self._prefilled).problems

    def load(self, arguments: dict[str, Any]) -> Any:
        """Build and validate the form, and return its data."""
        submission = Submission(self.group, arguments)
        form = self.form_class(formdata=submission.data, meta={"csrf": False})
        submission.complete(form, {})

        if submission.problems or not form.validate():
            raise input_error(submission.problems or form_errors(form))

        return {key: form[key].data for key in self.group.arguments if key in form}

    def labels(self, key: str, node: Node) -> Labels:
        control = self.group.arguments.get(key)
        return control.choices if control else {}

    def clearable(self) -> list[str]:
        return [
            key
            for key, each in self.group.arguments.items()
            if self._prefilled
            and each.kind in _CLEARABLE
            and each.field.flags.optional
            and not is_multiple(each.field)
        ]


def _in_blank_request(function: Callable[[], T]) -> T:
    """Translating a label needs a request, but no caller should choose the language."""
    if not has_app_context():
        return function()

    request_context = current_app.test_request_context()
    return call_in_context(
        current_app.app_context(), lambda: call_in_context(request_context, function)
    )


_MAY_SEND_NOTHING = ("boolean", "form")
_HOLDS_NO_VALUE = ("form", "list", "file", "button", "csrf")


class Submission(Filling):
    """The post of a WTForms form.

    :param shown: The form as the view built it. Without one, fields that are not
        given are left out, unless that would lose their default.
    :param partial: Whether required fields may be left out.
    """

    def __init__(
        self,
        group: FieldGroup,
        arguments: dict[str, Any],
        *,
        shown: ShownForm | None = None,
        page: PageForm | None = None,
        prefix: str = "",
        partial: bool = False,
    ) -> None:
        super().__init__(page)
        self.shown = shown = shown.on(page) if shown and page else shown
        self._arguments = arguments
        self._partial = partial
        self._shown: Mapping[str, ShownField] = shown.fields if shown else {}
        self._values |= {name: each.values for name, each in self._shown.items()}
        self._entries = {
            name
            for name, each in self._shown.items()
            if isinstance(each.path[-1], int) and each.kind in _MAY_SEND_NOTHING
        }
        #: The fields that are left as they were shown.
        self._kept = dict(self._shown)
        #: The new length of each list that the call sets.
        self._lengths: dict[Path, int] = {}
        #: The arguments of fields with a zone, which only the view's request may know.
        self._moments: dict[Path, dt.datetime] = {}
        self._out_of_bounds: Problems = []
        prefix = shown.prefix if shown else prefix
        self._set_group(group, arguments, prefix, (), is_shown=shown is not None)
        self._drop_entries()

        for each in self._kept.values():
            if each.undecided:
                self.problems.append(
                    (each.path, no_value(Input(choices=dict(each.choices))))
                )

        if self._pressed or (button := group.default_button) is None:
            self._press_default(is_bare=False)
        elif self._can_press(name := prefix + button.field.name):
            self._values[name] = [label_text(button.field.label.text) or "y"]

        # The form's validators won't run, so report their errors now.
        if self.problems:
            self.problems += self._out_of_bounds

    @property
    def data(self) -> MultiDict[str, Any]:
        data = super().data

        # A list has an entry only if some name has its index.
        for name in sorted(self._entries):
            data.setdefault(name, "")

        # WTForms takes a post with no data for no post, and would untick nothing.
        return data or MultiDict({"_": ""})

    def prefilled(self) -> Iterator[str]:
        yield from super().prefilled()

        for each in self._shown.values():
            yield from (text for text in each.values if text not in each.choices)

    def complete(self, form: Any, sources: Mapping[str, str]) -> None:
        """Finish a form that has just read this post, in the view's request.

        :param sources: What the view built each field from, as in ``ShownForm``.
        """
        if self.shown is None:
            for key, each in children(form):
                if key in sources:
                    _keep_given(each, self._arguments, key)

        for path, each in walk(form):
            if path in self._moments:
                _set_moment(each, self._moments[path])
            elif self.shown and (kept := self._kept.get(each.name)):
                # The view has just loaded the value again, so that one is the newest.
                # A hidden field, such as a version, is there to carry the old one.
                is_reloaded = (
                    kept.is_as_given
                    and kept.editable
                    and sources.get(str(path[0]), "")
                    == self.shown.sources.get(str(path[0]))
                    and not any(isinstance(step, int) for step in path)
                )

                if kept.kind not in _HOLDS_NO_VALUE:
                    value = each.object_data if is_reloaded else kept.data
                    _keep(each, value, is_reloaded)
                elif kept.kind == "file":
                    _keep(each, None, False)

    def _can_press(self, name: str) -> bool:
        """The template may write a plain button of its own, in place of the field."""
        if name in self._inputs:
            return self._inputs[name].type is not None

        return self.shown is None or (
            name in self._shown
            and (self.page is not None or self._shown[name].editable)
        )

    def _drop_entries(self) -> None:
        for name, each in self._shown.items():
            if any(
                isinstance(step, int)
                and step >= self._lengths.get(each.path[:at], step + 1)
                for at, step in enumerate(each.path)
            ):
                del self._values[name], self._kept[name]
                self._entries.discard(name)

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
            self.problems.append((path, LOCKED))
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
        self._lengths[path] = len(items)

        for index, item in enumerate(items):
            name = f"{prefix}{index}"
            self._set(entry, item, name, (*path, index), name in self._shown)

            if entry.kind in _MAY_SEND_NOTHING:
                self._entries.add(name)

    def _set_values(self, control: Control, given: dict[Path, Any], name: str) -> None:
        shown = self._kept.pop(name, None)
        found = self._inputs.get(name)
        values = self._values[name] = []
        choices = shown.choices if shown else control.choices

        for path, item in given.items():
            try:
                value: Any = self._form_value(control, item, path)

                if found and found.is_free and value and isinstance(value, str):
                    _check_template_limits(control, found, value)
            except ValueError as e:
                self.problems.append((path, str(e)))
                continue

            if message := _bounds_problem(control, item):
                self._out_of_bounds.append((path, message))

            if control.kind == "choice" and value:
                value = find_choice(value, choices)
            elif control.kind == "decimal":
                point = shown.decimal_point if shown else decimal_point(control.field)
                value = value.replace(".", point)
            elif control.kind == "button" and value:
                self._pressed.append(path)

            # The form refuses what is none of its choices, but a page may offer fewer.
            if shown and found and not found.is_free and value and value in choices:
                if value not in found.choices and value not in shown.values:
                    self.problems.append((path, bad_choice(found)))

            if value or control.kind not in ("boolean", "button"):
                values.append(value)

    def _form_value(
        self, control: Control, value: Any, path: Path
    ) -> str | FileStorage:
        """Raise ``ValueError``, with a message for the caller, if the type is wrong."""
        kind, field = control.kind, control.field

        if kind == "file":
            return read_upload(value)

        if kind in ("boolean", "button"):
            if value not in (True, False):
                raise ValueError("Not a valid boolean.")

            return "y" if value else ""

        if value is None or value == "":
            return ""

        match kind:
            case "choice" if isinstance(value, dict | list):
                raise ValueError("Not a valid choice.")
            case "choice":
                return str(value)
            case "integer":
                return str(parse_integer(value))
            case "number" | "decimal":
                return f"{parse_number(value):f}"
            case "datetime" if getattr(field, "tz", None) is not None:
                moment = self._moments[path] = parse_datetime(value)
                local = moment if callable(field.tz) else one_moment(moment, field.tz)
                return _format(field, local.replace(tzinfo=None))
            case "date" | "month" | "time" | "datetime":
                return _format(field, _parse_moment(control, value))

        if not isinstance(value, str):
            raise ValueError("Not a valid string.")

        return value

    def _set_default(self, control: Control, name: str, path: Path) -> None:
        """Send a default where leaving the field out would mean something else."""
        field = control.field

        if control.group is not None and not field.default:
            self._set_group(control.group, {}, name + control.separator, path, False)
        elif control.kind not in ("form", "list", "password", "button", "file"):
            if control.kind == "boolean" or is_multiple(field) or field.flags.required:
                self._values[name] = _default_values(control)


def _check_template_limits(control: Control, found: Input, text: str) -> None:
    """Enforce the limits that the page adds to those of the field's validators."""
    flags = control.field.flags
    own = {k: v for k, v in found.limits.items() if getattr(flags, k) is None}

    if own.keys() - {"required"} and own != {"step": "any"}:
        check_text(replace(found, limits=own), text)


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


def _parse_moment(control: Control, value: Any) -> dt.datetime:
    """Return an argument as ``strptime`` would return it for its field."""
    has_offset = any("%z" in each for each in control.field.format)

    if control.kind == "time":
        time = parse_time(value) if has_offset else without_offset(parse_time(value))
        moment = dt.datetime.combine(dt.date(1900, 1, 1), time)
    elif control.kind == "datetime":
        moment = parse_datetime(value)
    elif control.kind == "date":
        moment = dt.datetime.combine(parse_date(value), dt.time())
    elif (days := parse_period(value)) and days[0] == days[1].replace(day=1):
        moment = dt.datetime.combine(days[0], dt.time())
    else:
        raise ValueError("Not a valid month. Write it as 2025-03.")

    if has_offset:
        return one_moment(moment, app_zone())

    return wall_clock(moment) if control.kind == "datetime" else moment


def _format(field: Any, moment: dt.datetime) -> str:
    """Return the text that the field reads as exactly this, or raise ``ValueError``."""
    for written, read in zip(field.format, field.strptime_format, strict=False):
        text = moment.strftime(written)

        with suppress(ValueError):
            if dt.datetime.strptime(text, read) == moment:
                return text

    raise ValueError(
        f"The form can't hold this exactly. Its format is {field.format[0]!r}."
    )


def _set_moment(field: Any, moment: dt.datetime) -> None:
    zone = field.tz() if callable(field.tz) else field.tz

    try:
        field.data = wall_clock(moment) if zone is None else one_moment(moment, zone)
    except ValueError as e:
        field.process_errors.append(str(e))


def _keep(field: Any, value: Any, is_reloaded: bool) -> None:
    """Give a field the exact value that its posted text stands for."""
    parsed = field.data

    # The view's code expects what a post gives: "" for None, a date for a datetime.
    if isinstance(value, dt.datetime | dt.time) and type(parsed) is type(value):
        is_alike = (value.tzinfo is None) == (parsed.tzinfo is None)
        exact: Any = {"second": value.second, "microsecond": value.microsecond}
        field.data = value if is_alike else parsed.replace(**exact)
    elif value is not None and (
        parsed is None
        or type(parsed) is type(value)
        or (isinstance(parsed, list) and isinstance(value, list))
    ):
        field.data = value

    kept, populate = field.data, field.populate_obj
    is_withheld = kind_of(field) in ("password", "file") and not kept
    # Otherwise None means that only the posted text has the value.
    is_known = is_reloaded or value is not None or not kept

    def populate_if_changed(obj: Any, name: str) -> None:
        stays = is_withheld or (is_known and getattr(obj, name, populate) == value)

        if not (stays and field.data is kept and is_stored(obj)):
            populate(obj, name)

    field.populate_obj = populate_if_changed


def _keep_given(field: Any, arguments: Any, key: str | int) -> None:
    """With no page to read, keep the values that the view gave the post's own form."""
    kind = kind_of(field)

    if key not in (arguments if isinstance(arguments, dict) else range(len(arguments))):
        if kind not in (None, "password", "file", "button"):
            field.process(None, field.object_data)
    elif kind in ("form", "list"):
        for inner, each in children(field):
            _keep_given(each, arguments[key] or {}, inner)


def is_stored(obj: Any) -> bool:
    """Whether an object may hold stored values, as a row that is being made doesn't."""
    return obj is not None and getattr(inspect(obj, False), "has_identity", True)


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

    if kind in _HOLDS_NO_VALUE:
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

    if kind == "integer" and isinstance(given, Decimal | float) and isfinite(given):
        given = int(given)  # As the field has done.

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
