"""Read the forms of an HTML page, and what a browser would submit from each.

Lexbor builds the tree that a browser builds, and this module follows the standard's
rules for which form owns a control and what the control submits. No script runs.

It departs from a browser only where a browser would change a value that nobody touched:

- Text keeps its line breaks as they were written.
- A value that its input can't show, such as ``1,5`` in a number input, is not blanked.
- Where a browser makes a value up, as for a drop-down with nothing selected, the input
  is ``undecided`` and has none.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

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
