"""Draft the fields of a form that is written by hand, from its view and its template.

The view's source has the names that it reads, and the template has their types. Neither
is run, so all of this is a guess, for a person to check.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from textwrap import dedent
from typing import Any

from flask import Flask
from jinja2 import TemplateError
from werkzeug.routing import Rule

from ...features.routes.url_rules import View
from ...schema.html_forms import SAVE_BUTTONS
from ...schema.html_pages import Input, PageForm, read_forms

_BY_FUNCTION = {"int": "Integer", "float": "Float", "Decimal": "Decimal"}
_BY_INPUT = {
    "number": "Decimal",
    "range": "Decimal",
    "date": "Date",
    "time": "Time",
    "datetime-local": "DateTime",
}
#: These stand for the view's URL in a template, and for any other expression.
_TARGET = "/target"
_UNKNOWN = "..."
#: Jinja's statements and comments, and an attribute that one of them adds.
_IGNORED = r"(?s)\{%.*?%\}(\s*(disabled|readonly)\b)?|\{#.*?#\}"


class HandWrittenForms:
    def __init__(self, app: Flask) -> None:
        self._app = app

    def draft(self, view: View) -> tuple[dict[str, tuple[str, bool]], str | None]:
        """Return the view's fields, and the endpoint of their page at another URL."""
        read: dict[str, str] = {}

        for name, kind in _reads(_parse(view.function)):
            read[name] = kind if read.get(name, "String") == "String" else read[name]

        page, forms = self._find_page(view) if read else (None, [])
        inputs: dict[str, Input] = {}

        for form in forms:
            inputs |= {
                n: i for n, i in form.inputs.items() if i.type or n not in inputs
            }

        items = {}

        for name in read | {
            n: "" for n, each in inputs.items() if each.type and _UNKNOWN not in n
        }:
            found = inputs.get(name, Input("text"))

            # A hidden input is the page's to fill, unless it tells its forms apart.
            if (found.type is None and len(forms) < 2) or found.type == "file":
                continue

            if name != "csrf_token" and name not in SAVE_BUTTONS:
                items[name] = _field(read.get(name, "String"), found)

        return items, page

    def _find_page(self, view: View) -> tuple[str | None, list[PageForm]]:
        """Return the forms that post to the view, and the endpoint of another page."""
        blueprint, _, name = map(re.escape, view.rule.endpoint.rpartition("."))
        endpoint = rf"({blueprint})?\.?{name}"
        link = re.compile(rf"(?s)\{{\{{-?\s*url_for\(\s*['\"]{endpoint}['\"].*?\}}\}}")
        pages = sorted(self._pages, key=lambda each: each[0].rule != view.rule.rule)

        for rule, source in pages:
            is_own = rule.rule == view.rule.rule

            if is_own or (
                rule.arguments <= view.rule.arguments and link.search(source)
            ):
                html = re.sub(_IGNORED, " ", link.sub(_TARGET, source))
                html = re.sub(r"(?s)\{\{.*?\}\}", _UNKNOWN, html)
                found = read_forms(html, _TARGET if is_own else "/", _TARGET)

                if forms := [f for f in found if f.is_target and f.method == "post"]:
                    return None if is_own else rule.endpoint, forms

        return None, []

    @cached_property
    def _pages(self) -> list[tuple[Rule, str]]:
        """Each rule that answers GET, with the source of a template that it renders."""
        return [
            (rule, source)
            for rule in self._app.url_map.iter_rules()
            if "GET" in (rule.methods or ())
            for source in self._templates(self._app.view_functions.get(rule.endpoint))
        ]

    def _templates(self, function: Any) -> Iterator[str]:
        environment = self._app.jinja_env

        for node in ast.walk(_parse(getattr(function, "view_class", function))):
            match node:
                case ast.Call(call, [ast.Constant(str(name)), *_]) if (
                    environment.loader
                ):
                    if ast.unparse(call).endswith("render_template"):
                        with suppress(TemplateError):
                            yield environment.loader.get_source(environment, name)[0]


def _parse(function: Any) -> ast.AST:
    try:
        return ast.parse(dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return ast.Pass()


def _reads(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each name that the code reads from ``request.form``, and its kind."""
    nodes = sorted(
        (node for node in ast.walk(tree) if isinstance(node, ast.expr | ast.Assign)),
        key=lambda node: (node.lineno, node.col_offset),
    )
    aliases: set[str] = set()
    name: str | None

    def is_form(node: ast.AST) -> bool:
        match node:
            case ast.Attribute(
                ast.Name("request") | ast.Attribute(attr="request"), "form"
            ):
                return True

        return isinstance(node, ast.Name) and node.id in aliases

    def key(node: ast.AST) -> str | None:
        match node:
            case ast.Subscript(form, ast.Constant(str(name))) | ast.Call(
                ast.Attribute(form, "get" | "getlist"), [ast.Constant(str(name)), *_]
            ) if is_form(form):
                return name

        return None

    for node in nodes:
        match node:
            case ast.Assign([ast.Name(alias)], value) if is_form(value):
                aliases.add(alias)
            case ast.Compare(ast.Constant(str(name)), [ast.In()], [form]) if is_form(
                form
            ):
                yield name, "String"
            case ast.Compare(left, [ast.Eq()], [ast.Constant("on")]) if name := key(
                left
            ):
                yield name, "Boolean"
            case ast.Call(ast.Name(cast), [inner]) if name := key(inner):
                yield name, _BY_FUNCTION.get(cast, "String")
            case _ if name := key(node):
                casts = (
                    getattr(k.value, "id", "") for k in getattr(node, "keywords", ())
                )
                kind = next(
                    (_BY_FUNCTION[c] for c in casts if c in _BY_FUNCTION), "String"
                )
                is_list = getattr(getattr(node, "func", None), "attr", "") == "getlist"
                yield name, f"{kind}[]" if is_list else kind


def _field(read_as: str, found: Input) -> tuple[str, bool]:
    """Return the name of a field's class, and whether it is a list of those."""
    kind = read_as.removesuffix("[]")
    is_list = kind != read_as or found.type == "select-multiple"

    if found.type in ("checkbox", "submit") and len(found.choices) == 1 and not is_list:
        return "Boolean", False

    if kind == "String":
        kind = _BY_INPUT.get(found.type or "", kind)

        # A browser sends only whole numbers, unless the input has another step.
        if kind == "Decimal" and found.limits.get("step", "1") == "1":
            kind = "Integer"

    return kind, is_list or found.type == "checkbox"
