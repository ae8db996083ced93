"""Read the forms of an HTML page as a browser does, and fill one in as a user could.

:func:`read_forms` finds what a browser would submit from each form. Lexbor builds the
tree that a browser builds, and this module follows the standard's rules for which form
owns a control and what the control submits. No script runs. It departs from a browser
only where a browser would change a value that nobody touched:

- Text keeps its line breaks as they were written.
- A value that its input can't show, such as ``1,5`` in a number input, is not blanked.
- Where a browser makes a value up, as for a drop-down with nothing selected, the input
  is ``undecided`` and has none.

:class:`Filling` holds the rules for every kind of form. Whatever the call doesn't name
is sent as the page has it. What a user couldn't enter there is refused. No choice is
made and no button is pressed for the caller, but for the button that plainly saves.

:class:`HTMLFilling` serves forms that are written by hand, whose arguments a schema
describes. WTForms has its own subclass, in :mod:`.wtforms`.
"""

from __future__ import annotations

import datetime as dt
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from io import BytesIO
from itertools import islice
from operator import gt, lt
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from marshmallow import fields
from werkzeug.datastructures import FileStorage, MultiDict

from ...config import app_zone
from ...schema.adapter import Adapter
from ...schema.coercion import (
    MISSING_FIELD,
    Coercer,
    Path,
    Problem,
    Problems,
    local_time,
    parse_date,
    parse_datetime,
    parse_number,
    parse_time,
    without_offset,
)
from ...schema.marshmallow import MarshmallowAdapter
from ...schema.nodes import Direction, Node, note, types_of
from ...schema.uploads import read_upload, takes_files

#: Marks each ``</form>``, which ends a form's claim on controls but leaves no node.
_END = "<input type=hidden end-of-form>"
#: The types of input that hold a digit, or else nothing.
_NUMERIC = "number range color date month week time datetime-local".split()
_LIMITS = "required minlength maxlength min max step pattern multiple".split()
_LOCAL_DATETIME = re.compile(r"(\d+-\d\d-\d\d)[T ](\d\d:\d\d)(?::00(?:\.0+)?|(:.+))?")


@dataclass
class Input:
    """The controls of a form that share a name."""

    #: Of the last one that a user can change: an ``<input>``'s type, or else the tag.
    type: str | None = None
    #: What those that a user can change submit, if they are left alone.
    values: list[str] = field(default_factory=list)
    #: What the others submit, such as a checkbox's hidden twin, by their position.
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    #: The label of each option, box or button that a user can choose, by its value.
    choices: dict[str, str] = field(default_factory=dict)
    #: Whether a user can type any text.
    is_free: bool = False
    undecided: bool = False
    #: The attributes that restrict a value, such as ``max``, and that they all have.
    limits: dict[str, str] = field(default_factory=dict)

    def submitted(self, values: list[Any] | None = None) -> list[Any]:
        """Return what is sent under the name, once a user has entered ``values``."""
        return [*self.before, *(self.values if values is None else values), *self.after]


@dataclass
class PageForm:
    #: Whether it, or one of its buttons, submits to the URL that was asked about.
    is_target: bool = False
    #: In lower case, or empty if it states none.
    method: str = ""
    is_multipart: bool = False
    #: The query string of that ``action``.
    query: str = ""
    inputs: dict[str, Input] = field(default_factory=dict)
    #: Whether a button without a name submits it.
    has_plain_button: bool = False
    #: The name of the button that Enter presses, which is empty if it has none.
    first_button: str | None = None


def read_forms(html: str, url: str, target: str) -> list[PageForm]:
    """Return the page's forms. The last has the controls that belong to none.

    :param url: The page's own URL.
    :param target: The URL that will be posted to.
    """
    return _Page(html, url, target).forms()


def textarea_text(source: str) -> str:
    """Return what a ``<textarea>`` shows for text that was not escaped."""
    page = _Page(f"<textarea name=text>{source}</textarea>", "", "")
    return page.forms()[-1].inputs["text"].values[0]


class _Page:
    def __init__(self, html: str, url: str, target: str) -> None:
        from selectolax.lexbor import LexborHTMLParser

        # The parser turns CR into LF. It keeps a form feed, which is white space too.
        self._cr = "\r" if "\f" in html else "\f"
        marked = re.sub(r"(?i)(?=</form[\s>])", _END, html.replace("\r", self._cr))
        self._tree = LexborHTMLParser(marked)
        self._url, self._target = url, _place(target)
        self._base = url
        self._labels = {
            self._attribute(each, "for"): each for each in self._tree.css("label[for]")
        }

        if base := self._tree.css_first("base[href]"):
            self._base = self._resolve(self._attribute(base, "href")) or url

    def forms(self) -> list[PageForm]:
        nodes = self._tree.css("form")
        forms = {node.mem_id: self._form(node) for node in nodes}
        by_id = {self._attribute(n, "id"): forms[n.mem_id] for n in reversed(nodes)}
        loose, opened = PageForm(), None

        for node in self._tree.css("form, input, select, textarea, button"):
            if node.tag == "form":
                opened = forms[node.mem_id]
            elif "end-of-form" in node.attributes:
                opened = None
            elif "form" in node.attributes:
                self._add(by_id.get(self._attribute(node, "form"), loose), node)
            else:
                # A form in a table row is left empty, and still owns what follows it.
                around = (forms[a.mem_id] for a in _ancestors(node) if a.tag == "form")
                self._add(opened or next(around, loose), node)

        return [*forms.values(), loose]

    def _form(self, node: Any) -> PageForm:
        form = PageForm(
            method=self._attribute(node, "method").lower(),
            is_multipart="multipart" in self._attribute(node, "enctype").lower(),
        )
        self._aim(form, self._attribute(node, "action"))
        return form

    def _aim(self, form: PageForm, action: str) -> bool:
        """Return whether an action leads to the target, and if so note that it does."""
        url = self._resolve(action) if action.strip() else self._url

        if url is None or _place(url) != self._target:
            return False

        if not form.is_target:
            form.is_target, form.query = True, urlsplit(url).query

        return True

    def _resolve(self, reference: str) -> str | None:
        try:
            return urljoin(self._base, reference.strip())
        except ValueError:
            return None

    def _add(self, form: PageForm, node: Any) -> None:
        given, name = node.attributes, self._attribute(node, "name")
        kind = self._attribute(node, "type").lower()

        if node.tag == "button":
            kind = kind if kind in ("button", "reset") else "submit"
        elif node.tag != "input":
            kind = node.tag

        if kind in ("button", "reset", "image"):
            return

        if kind == "submit" and "formaction" in given:
            if not self._aim(form, self._attribute(node, "formaction")):
                return

        if kind == "submit" and form.first_button is None:
            form.first_button = name

        if not name:
            form.has_plain_button |= kind == "submit"
            return

        found = form.inputs.setdefault(name, Input())

        if _is_disabled(node):
            return

        own = self._control(node, kind or "text")

        if kind == "hidden" or "readonly" in given:
            (found.after if found.type else found.before).extend(own.values)
            return

        if kind == "radio" and own.values:
            found.values = [each for each in found.values if each not in found.choices]

        limits = {key: self._attribute(node, key) for key in _LIMITS if key in given}

        if found.type:
            limits = dict(limits.items() & found.limits.items())

        found.type, found.limits = own.type, limits
        found.values += own.values
        found.choices |= own.choices
        found.is_free |= own.is_free
        found.undecided |= own.undecided

    def _control(self, node: Any, kind: str) -> Input:
        given, value = node.attributes, self._attribute(node, "value")

        if kind == "select":
            return self._select(node)

        if kind in ("checkbox", "radio"):
            value = value if "value" in given else "on"
            values = [value] if "checked" in given else []
            return Input(kind, values, choices={value: self._label(node) or value})

        if kind == "submit":
            if node.tag == "input" and "value" not in given:
                value = "Submit"

            return Input(kind, choices={value: self._words(node) or value})

        if kind == "file":
            return Input(kind)

        if kind == "textarea":
            # The parser drops a first line break, but not one that was disguised.
            value = re.sub(r"\A\r\n?", "", self._restore(node.text()))
        elif kind in _NUMERIC and not re.search(r"\d|#", value):
            value = ""  # Such as "None".
        elif kind == "datetime-local" and (parts := _LOCAL_DATETIME.fullmatch(value)):
            value = parts.expand(r"\1T\2\3")
        elif kind in ("email", "url"):
            value = value.strip()

        if kind == "range" and not value:
            return Input(kind, is_free=True, undecided=True)

        return Input(kind, [value], is_free=True)

    def _select(self, node: Any) -> Input:
        found = Input("select")
        #: The value of each selected option, and whether it is disabled.
        selected: list[tuple[str, bool]] = []
        first = None

        for option in node.css("option"):
            given, label = option.attributes, self._words(option)
            value = self._attribute(option, "value") if "value" in given else label
            disabled = "disabled" in given or (
                option.parent.tag == "optgroup"
                and "disabled" in option.parent.attributes
            )

            if "selected" in given:
                # A prompt such as "Choose one" stands for no value.
                is_prompt = disabled and not self._attribute(option, "value")
                selected.append(("" if is_prompt else value, disabled))

            if not disabled:
                first = value if first is None else first

                if "hidden" not in given:
                    found.choices.setdefault(value, label or value)

        rows = self._attribute(node, "size").lstrip("0")

        if "multiple" in node.attributes:
            found.type = "select-multiple"
            found.values = [value for value, disabled in selected if not disabled]
        elif selected:
            value, disabled = selected[-1]
            found.values = [] if disabled else [value]
            found.undecided = disabled and bool(value)
        elif not rows.isdigit() or rows == "1":
            found.values = [""] if first == "" else []
            found.undecided = bool(first)

        return found

    def _label(self, node: Any) -> str:
        around = (each for each in _ancestors(node) if each.tag == "label")
        label = self._labels.get(self._attribute(node, "id")) or next(around, None)
        return "" if label is None else self._words(label)

    def _words(self, node: Any) -> str:
        return re.sub(r"[ \t\n\f\r]+", " ", node.text()).strip(" ")

    def _attribute(self, node: Any, name: str) -> str:
        return self._restore(node.attributes.get(name) or "")

    def _restore(self, text: str) -> str:
        return text.replace(_END, "").replace(self._cr, "\r")


def _place(url: str) -> tuple[str | None, str]:
    parts = urlsplit(url)
    return parts.hostname, unquote(parts.path).rstrip("/")


def _ancestors(node: Any) -> Iterator[Any]:
    while (node := node.parent) is not None:
        yield node


def _is_disabled(node: Any) -> bool:
    child = node

    for parent in _ancestors(node):
        # What is in the first legend of a disabled fieldset stays enabled.
        if parent.tag == "fieldset" and "disabled" in parent.attributes:
            legends = (each for each in parent.iter() if each.tag == "legend")

            if child.tag != "legend" or next(legends).mem_id != child.mem_id:
                return True

        child = parent

    return "disabled" in node.attributes


LOCKED = "This field can't be set here."
REQUIRED_UNLESS_SHOWN = "Required, unless the form already has a value for it."
#: The names of the button that is pressed unless the caller presses another.
SAVE_BUTTONS = ("submit", "save")

_MAX_LISTED_CHOICES = 20
#: The text that a type of input can hold, and the message for any other.
_SHAPES: dict[str | None, tuple[str, str]] = {
    "text": (r"[^\r\n]*", "Must be a single line."),
    "email": (r"[^\s@,]+@[^\s@,]+", "Not a valid email address."),
    "url": (
        r"[a-zA-Z][a-zA-Z0-9+.-]*:\S.*",
        "Not a valid URL. Start it with a scheme, such as https://.",
    ),
    "month": (r"\d{4}-(0[1-9]|1[0-2])", "Not a valid month. Write it as 2025-03."),
    "week": (r"\d{4}-W[0-5]\d", "Not a valid week. Write it as 2025-W09."),
    "color": (r"#[0-9a-fA-F]{6}", "Not a valid color. Write it as #1a2b3c."),
}
_PATTERNED = ("text", "search", "tel", "url", "email", "password")
#: The types of input that have a ``min`` and a ``max``, and how to read those.
_ORDERED: dict[str | None, Callable[[str], Any]] = {
    "number": parse_number,
    "range": parse_number,
    "date": parse_date,
    "time": parse_time,
    "datetime-local": parse_datetime,
}


class Filling:
    """The data of one post, and the problems with its arguments.

    :param page: The form as the page shows it, if there is a page.
    """

    def __init__(self, page: PageForm | None) -> None:
        self.page = page
        self.problems: Problems = []
        self._inputs = page.inputs if page else {}
        self._values = {name: each.submitted() for name, each in self._inputs.items()}
        self._pressed: list[Path] = []

        # A browser sends an empty file, and views index 'request.files' by its name.
        for name, each in self._inputs.items():
            if each.type == "file" and page and page.is_multipart:
                self._values[name] = [FileStorage(BytesIO(), "")]

    @property
    def data(self) -> MultiDict[str, Any]:
        return MultiDict({name: each for name, each in self._values.items() if each})

    def prefilled(self) -> Iterator[str]:
        """Yield the texts that the form showed, other than its choices."""
        for each in self._inputs.values():
            yield from (text for text in each.submitted() if text not in each.choices)

    def _press_default(self, is_bare: bool) -> None:
        """:param is_bare: Whether the tool has no argument for anything but buttons."""
        if len(self._pressed) > 1:
            self.problems.append((self._pressed[1], "Press only one button."))

        if self._pressed or self.page is None:
            return

        controls = {name: each for name, each in self._inputs.items() if each.type}
        buttons = [
            (name, value)
            for name, each in controls.items()
            if each.type == "submit"
            for value in each.choices
        ]
        is_only = is_bare and len(controls) == 1 and not self.page.has_plain_button
        # After a plain "Save", a button named 'submit' does something else.
        names = ("save",) if self.page.first_button == "" else SAVE_BUTTONS
        saving = [each for each in buttons if each[1].lower() == "save"] or [
            each for each in buttons if is_only or each[0] in names
        ]

        if len(saving) == 1:
            name, value = saving[0]
            self._values[name] = controls[name].submitted([value])


def find_choice(text: str, choices: Mapping[str, str]) -> str:
    """Return the value of the one choice that has this label, or else the text."""
    if text in choices:
        return text

    wanted = text.strip().casefold()
    found = [
        value
        for value, label in choices.items()
        if wanted in (label.strip().casefold(), value.casefold())
    ]
    return found[0] if len(found) == 1 else text


def list_choices(choices: Iterable[tuple[str, str]]) -> str:
    """:param choices: Each one's value and label."""
    offered = (v if label == v else f"{v} ({label})" for v, label in choices if v)
    listed = list(islice(offered, _MAX_LISTED_CHOICES + 1))

    if len(listed) > _MAX_LISTED_CHOICES:
        listed[-1] = "and more"

    return f"Choices: {', '.join(listed)}." if listed else ""


def bad_choice(found: Input) -> str:
    return f"Not a valid choice. {list_choices(found.choices.items())}".strip()


def no_value(found: Input) -> str:
    choices = list_choices(found.choices.items())
    return f"The form has no value to keep for this, so give one. {choices}".strip()


def wall_clock(moment: dt.datetime) -> dt.datetime:
    """Return a moment for a field that has no zone, or raise ``ValueError``."""
    # Many forms are in local time, though their app has stated no zone.
    if moment.utcoffset() and app_zone() is dt.timezone.utc:
        raise ValueError("The form has no time zone. Give the time without an offset.")

    return local_time(moment)


class HTMLFormAdapter(Adapter):
    """Any other kind of schema, as the arguments of a form that is written by hand.

    :param prefilled: Whether a field that is left out keeps the value it shows.
    """

    def __init__(self, inner: Adapter, prefilled: bool) -> None:
        super().__init__(inner.where)
        self._inner = inner
        self._prefilled = prefilled
        self._node = inner.describe("load")
        self.verbatim = inner.verbatim
        #: The schema of each argument.
        self.arguments: Mapping[str, Any] = self._node.get("properties", {})
        self.required: Collection[str] = self._node.get("required", ())
        self.datetimes = {
            key
            for key, each in self.arguments.items()
            if isinstance(each, dict)
            and isinstance(item := each.get("items", each), dict)
            and item.get("format") == "date-time"
        }
        declared = inner.fields if isinstance(inner, MarshmallowAdapter) else {}
        #: The booleans that state which words they read.
        self.worded = {
            key: each
            for key, each in declared.items()
            if isinstance(each, fields.Boolean)
            and each.truthy not in (fields.Boolean.truthy, set())
        }

    def describe(self, direction: Direction) -> Node:
        if not self._prefilled:
            return self._node

        properties = dict(self.arguments)

        for key, each in self.arguments.items():
            if isinstance(each, dict):
                # A field that is left out keeps its value, and takes no default.
                properties[key] = {k: v for k, v in each.items() if k != "default"}

                if key in self.required:
                    note(properties[key], REQUIRED_UNLESS_SHOWN)

        node = {key: each for key, each in self._node.items() if key != "required"}
        return node | {"properties": properties}

    def coercer(self) -> Coercer:
        return self._inner.coercer()

    def validate(self, arguments: dict[str, Any]) -> Iterable[Problem]:
        if not self._prefilled:
            return self._inner.validate(arguments)

        given = {key: value for key, value in arguments.items() if value is not None}
        return (
            (path, message)
            for path, message in self._inner.validate(given)
            if not (
                len(path) == 1 and path[0] in self.required and path[0] not in given
            )
        )

    def clearable(self) -> list[str]:
        return [
            key
            for key, each in self.arguments.items()
            if self._prefilled
            and key not in self.required
            and isinstance(each, dict)
            and {"boolean", "array"}.isdisjoint(types_of(each))
            and not takes_files(each)
        ]


class HTMLFilling(Filling):
    """The post of a form that is written by hand.

    A true boolean is sent as its checkbox's value or ``on``, and a false one not at
    all. Without a box, a marshmallow field with its own ``truthy`` is sent as one of
    its words.
    """

    def __init__(
        self, form: HTMLFormAdapter, arguments: dict[str, Any], page: PageForm | None
    ) -> None:
        super().__init__(page)
        self._form = form

        for name, value in arguments.items():
            try:
                self._values[name] = self._enter(name, value)
            except ValueError as e:
                self.problems.append(((name,), str(e)))

        for name in {**form.arguments, **self._inputs}:
            if name not in arguments and (message := self._lack(name)):
                self.problems.append(((name,), message))

        others = (self._inputs.get(name, Input()).type for name in form.arguments)
        self._press_default(all(each == "submit" for each in others))

    def _lack(self, name: str) -> str | None:
        """Return why a field can't be left as it is."""
        found = self._inputs.get(name, Input())

        if found.undecided and name not in self._form.arguments:
            return (
                "The form has no value to keep for this, and the tool has no argument"
                " to give one. The app must add it to 'form='."
            )

        if found.undecided:
            return no_value(found)

        # Views rely on a browser not to submit this, and would store the blank.
        if "required" in found.limits and name in self._form.arguments:
            return None if any(found.values) else MISSING_FIELD

        # A box that isn't ticked has a value, and what is locked can't be given one.
        can_lack = self.page is None or found.type not in (None, "checkbox")
        lacks = name in self._form.required and not any(found.submitted())
        return MISSING_FIELD if can_lack and lacks else None

    def _enter(self, name: str, value: Any) -> list[Any]:
        """Return what to send under a name, or raise ``ValueError``."""
        found = (
            self._inputs.get(name, Input()) if self.page else Input("", is_free=True)
        )
        worded = self._form.worded.get(name)

        if takes_files(self._form.arguments.get(name)):
            return _for_file_input(found, value)

        if worded and not found.choices and type(value) is bool:
            words = worded.truthy if value else worded.falsy
            texts = sorted(each for each in words if isinstance(each, str) and each)
            value = texts[0] if texts and _text(value) not in texts else _text(value)
        elif worded and found.type == "checkbox" and value is not None:
            value = value in worded.truthy

        items = value if isinstance(value, list) else [value]

        # In any type of input, the view gets a naive time as it was sent.
        for each in items if name in self._form.datetimes else ():
            if _LOCAL_DATETIME.fullmatch(str(each)):
                local_time(parse_datetime(each))

        if type(value) is bool:
            texts = _for_boolean(found, value)
        elif value in (None, "") and found.type in ("checkbox", "select-multiple"):
            texts = []
        else:
            texts = [_for_input(found, each) for each in items]

        if found.type == "file":
            raise ValueError("The app must declare it as a file in 'form='.")

        if found.type is None:
            # Hidden inputs tell apart the forms of one URL, such as "Start" and "Stop".
            if texts and texts == found.submitted():
                return texts

            raise ValueError(LOCKED)

        if not (found.is_free or {*texts} <= {*found.choices, *found.values}):
            raise ValueError(bad_choice(found))

        for text in texts or [""]:
            check_text(found, text)

        if found.type == "radio" and len(texts) > 1:
            raise ValueError("Choose only one.")

        if found.type == "submit":
            self._pressed += [(name,)] * len(texts)

        return found.submitted(texts)


def _for_file_input(found: Input, value: Any) -> list[FileStorage]:
    files = value if isinstance(value, list) else [value]

    if found.type not in ("", "file"):
        raise ValueError(LOCKED)

    if not all(files):
        raise ValueError(MISSING_FIELD)

    return [*map(read_upload, files)]


def _for_boolean(found: Input, value: bool) -> list[str]:
    is_box = found.type in ("checkbox", "submit") and len(found.choices) == 1

    if is_box or found.type == "":
        return [*(found.choices or ["on"])] if value else []

    # A pair of radio buttons or options, such as "yes" and "no".
    words = fields.Boolean.truthy if value else fields.Boolean.falsy
    meant = [each for each in found.choices or found.submitted() if each in words]

    if not (meant or value) and "" in found.choices:
        return [""]

    return meant if len(meant) == 1 else [_text(value)]


def _for_input(found: Input, value: Any) -> str:
    """Return a value as a browser spells it for this type of input."""
    if value in (None, ""):
        return ""

    if found.type == "date":
        return parse_date(value).isoformat()

    if found.type in ("time", "datetime-local"):
        is_time = found.type == "time"
        moment = (
            without_offset(parse_time(value))
            if is_time
            else wall_clock(parse_datetime(value))
        )
        is_round = not (moment.second or moment.microsecond)
        return moment.isoformat(timespec="minutes" if is_round else "auto")

    if found.type in ("number", "range") and type(value) is str:
        return f"{parse_number(value):f}"

    text = _text(value).strip() if found.type in ("email", "url") else _text(value)
    return text if found.is_free else find_choice(text, found.choices)


def check_text(found: Input, text: str) -> None:
    """Refuse what a browser wouldn't submit. Views often rely on it to check."""
    start, end = found.limits.get("min", ""), found.limits.get("max", "")

    if not text:
        if "required" in found.limits:
            raise ValueError("This field is required.")
    elif found.type == "time" and start > end > "" and start[0].isdigit():
        # The range runs over midnight.
        if parse_time(end) < parse_time(text) < parse_time(start):
            raise ValueError(f"Must be from {start} to {end}.")
    elif parse := _ORDERED.get(found.type):
        _check_range(found, "", "Must be", parse(text), parse)
    elif found.is_free:
        _check_range(found, "length", "Its length must be", len(text), int)

    # What the page shows may be sent back, as it is if the call leaves it out.
    if text and text not in found.values and (fault := _misfit(found, text)):
        raise ValueError(fault)


def _check_range(
    found: Input, suffix: str, subject: str, size: Any, parse: Callable[[str], Any]
) -> None:
    for end, words, exceeds in [("min", "at least", lt), ("max", "at most", gt)]:
        limit = found.limits.get(end + suffix, "")

        try:
            is_outside = exceeds(size, parse(limit))
        except (ValueError, TypeError):
            continue  # A browser too ignores a limit that it can't read.

        if is_outside:
            raise ValueError(f"{subject} {words} {limit}.")


def _misfit(found: Input, text: str) -> str | None:
    """Return why a text doesn't fit its input's type, ``step`` or ``pattern``."""
    import jsonschema_rs

    limits = found.limits
    is_list = found.type == "email" and "multiple" in limits
    parts = [each.strip() for each in text.split(",")] if is_list else [text]

    if shape := _SHAPES.get(found.type):
        if not all(re.fullmatch(shape[0], each) for each in parts):
            return shape[1]

    # A browser too ignores what it can't read, such as the step "any".
    with suppress(ValueError):
        if found.type in ("number", "range"):
            step, start = limits.get("step", ""), limits.get("min") or "0"
            value, base, size = (Fraction(parse_number(n)) for n in (text, start, step))

            if size > 0 and (value - base) % size:
                return f"Must be in steps of {step}, counted from {start}."
        elif found.type in _PATTERNED and (pattern := limits.get("pattern")):
            # Unlike 're', this reads JavaScript's syntax, and bounds its backtracking.
            whole = jsonschema_rs.validator_for({"pattern": f"^(?:{pattern})$"})

            if not all(map(whole.is_valid, parts)):
                return f"Must match the pattern {pattern}."

    return None


def _text(value: Any) -> str:
    if type(value) is float:
        return f"{parse_number(value):f}".removesuffix(".0")

    return value if isinstance(value, str) else json.dumps(value)
