"""Draft ``expose_endpoint`` for each of an app's views, for ``flask mcp scaffold``.

What a view reads is taken from the names in its source. For a form that is written by
hand, the source has the fields' names and the template has their types. Neither is run,
so all of this is a guess, for a person to check.
"""

from __future__ import annotations

import ast
import inspect
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from textwrap import dedent
from types import FunctionType
from typing import TYPE_CHECKING, Any

from flask import Flask
from jinja2 import TemplateError
from marshmallow import Schema, fields
from werkzeug.routing import Rule

from ..auth.rule_lint import definitions_of, local_names, outer_names, value_of
from ..errors import ConfigurationError
from ..routes.declare import RouteDeclaration
from ..routes.forms.pages import SAVE_BUTTONS, Input, PageForm, read_forms
from ..routes.frameworks import can_infer, declared_schemas
from ..routes.urls import OWN_ENDPOINTS, View, layers, views_of
from ..schema import adapt, is_form_class
from .support import LINE_WIDTH

if TYPE_CHECKING:
    from .scaffold import Namespace


#: Views that agents have little use for. They come last.
_ACCOUNT_VIEWS = re.compile(
    r"auth\b|(log|sign)_?(in|out|up)|register|password|token", re.I
)
#: Their own views serve the API's documentation.
_API_FRAMEWORKS = ("apiflask", "flask_openapi3", "flask_restx", "flask_smorest")
_ADVICE = """\
# To make a view a tool, give it a rule and add its name to MCP_ROUTES. A draft is a
# comment where no form or schema was found: give form=, body= or query= for what the
# view reads, and result= if it returns a page or a redirect. For a button with no
# fields, such as Delete, give form={}."""


def draft_views(
    app: Flask, mcp: str, declared: Sequence[RouteDeclaration], namespace: Namespace
) -> str:
    """Return the code for the views that aren't declared yet. It releases nothing."""
    done = {
        (view.rule.endpoint, view.method)
        for each in declared
        for view in views_of(app, each.target)
        if each.method in (None, view.method)
    }
    taken = {each.label for each in declared}
    drafts: list[str] = []
    by_hand = HandWrittenForms(app)

    for endpoint in sorted(
        app.view_functions, key=lambda each: bool(_ACCOUNT_VIEWS.search(each))
    ):
        if endpoint.startswith(OWN_ENDPOINTS) or endpoint.split(".")[-1] == "static":
            continue

        views = list(views_of(app, endpoint))
        chosen = _views_to_draft(app, views)

        for view in chosen:
            if (endpoint, view.method) in done:
                continue

            name = re.sub(r"\W", "_", endpoint, flags=re.ASCII).lower()
            name += f"_{view.method.lower()}" if len(chosen) > 1 else ""

            while name in taken:
                name += "_view"

            taken.add(name)
            arguments = [json.dumps(endpoint), f'"{name}"', "access=False"]
            arguments.append(f'method="{view.method}"')

            if sum(each.method == view.method for each in views) > 1:
                arguments.append(f"rule={json.dumps(view.rule.rule)}")

            call = f"{mcp}.expose_endpoint"
            drafts += _draft(app, view, call, arguments, namespace, by_hand)

    return "\n".join([_ADVICE, *drafts]) if drafts else ""


def _views_to_draft(app: Flask, views: Sequence[View]) -> list[View]:
    """Return one view for each method. Skip a GET that only shows a POST's form."""
    by_method: dict[str, View] = {}

    for view in views:
        package = str(getattr(view.function, "__module__", "")).partition(".")[0]

        if view.method not in ("HEAD", "OPTIONS") and package not in _API_FRAMEWORKS:
            by_method.setdefault(view.method, view)

    if by_method.keys() == {"GET", "POST"}:
        get = by_method["GET"]

        if get.function is by_method["POST"].function or view_inputs(app, get).forms:
            del by_method["GET"]

    return list(by_method.values())


def _draft(
    app: Flask,
    view: View,
    call: str,
    arguments: list[str],
    namespace: Namespace,
    by_hand: HandWrittenForms,
) -> Iterator[str]:
    found = view_inputs(app, view)
    key, specs = _candidates(view, found)
    is_complete = False

    try:
        if declared_schemas(view.function):
            is_complete = True
        elif can_infer(app, view):
            arguments.append("infer=True")
            is_complete = True
        elif specs:
            adapt(specs[0], f"The {key} of {view.rule.endpoint!r}")
            name = _name_of(specs[0], view, namespace)
            arguments.append(f"{key}={name or _class_name(specs[0])}")
            is_complete = name is not None
        elif view.method != "GET" and found.names & {"form", "files"}:
            items, page = by_hand.draft(view)

            if is_complete := bool(items):
                module = namespace.find(lambda value: value is fields, ["marshmallow"])
                lines = (_item(module, name, *kind) for name, kind in items.items())
                arguments.append("\n        ".join(["form={", *lines]) + "\n    }")
                arguments += [f"form_page={json.dumps(page)}"] if page else []
    except ConfigurationError as error:
        yield f"# {error}"

    # An API's GET answers with data, and has no form to prefill from.
    if (
        key == "form"
        and found.forms
        and not can_infer(app, view)
        and any(
            each.method == "GET" != view.method and not view_inputs(app, each).forms
            for each in views_of(app, view.rule.endpoint)
            if each.rule is view.rule
        )
    ):
        arguments.append("prefill=False")

    if len(specs) > 1:
        yield f"# This view also uses {', '.join(map(_class_name, specs[1:]))}."

    if not found.names.isdisjoint(("send_file", "send_from_directory")):
        arguments.append('result="file"')

    line = f"{call}({', '.join(arguments)})"

    if not is_complete:
        yield f"# {line}"
    elif len(line) <= LINE_WIDTH and "\n" not in line:
        yield line
    else:
        yield from (f"{call}(", *(f"    {each}," for each in arguments), ")")


def _item(module: str | None, name: str, kind: str, is_list: bool) -> str:
    call = 'Raw(metadata={"type": "file"})' if kind == "File" else f"{kind}()"
    code = f"{module}.{call}"
    return f"{json.dumps(name)}: {f'{module}.List({code})' if is_list else code},"


def _candidates(view: View, found: ViewInputs) -> tuple[str, list[Any]]:
    """Return the option that would declare the view's input, and its likely values."""
    # A page may show forms that are posted to other views.
    if found.forms and view.method != "GET":
        return "form", found.forms

    if view.method == "GET" or found.names & {"args", "json", "get_json"} == {"args"}:
        return "query", found.schemas

    reads_form = "form" in found.names and found.names.isdisjoint(("json", "get_json"))
    return "form" if reads_form else "body", found.schemas


def _name_of(spec: Any, view: View, namespace: Namespace) -> str | None:
    near = [spec.__module__, view.function.__module__]
    return namespace.find(lambda value: value is spec, near)


def _class_name(spec: Any) -> str:
    return (spec if isinstance(spec, type) else type(spec)).__name__


#: How many calls deep to follow the app's own helpers, such as a form factory.
_MAX_DEPTH = 2
_LOADERS = ("load", "loads", "validate", "model_validate", "model_validate_json")


@dataclass
class ViewInputs:
    forms: list[Any] = field(default_factory=list)
    #: The schemas that the view loads with. One that it only dumps with is output.
    schemas: list[Any] = field(default_factory=list)
    #: Every global and attribute name in the view's own code.
    names: set[str] = field(default_factory=set)


def view_inputs(app: Flask, view: View) -> ViewInputs:
    found = ViewInputs()
    view_class = getattr(app.view_functions[view.rule.endpoint], "view_class", None)
    *_, innermost = layers(getattr(view.function, "__func__", view.function))

    if type(innermost) is FunctionType:
        found.names.update(innermost.__code__.co_names)
        _scan(innermost, view_class, found, 0)

    return found


def _scan(function: FunctionType, owner: Any, found: ViewInputs, depth: int) -> None:
    package, schema = (function.__module__ or "").partition(".")[0], None

    for name, value in _references(function, owner):
        kind = value if issubclass(type(value), type) else type(value)

        if is_form_class(kind) and kind not in found.forms:
            found.forms.append(kind)
        elif issubclass(kind, Schema) or hasattr(kind, "model_validate"):
            schema = value
        elif name in _LOADERS and schema is not None:
            found.schemas.append(schema)
            schema = None
        elif kind is FunctionType and depth < _MAX_DEPTH and value is not function:
            if (value.__module__ or "").partition(".")[0] == package:
                _scan(value, owner, found, depth + 1)


def _references(function: FunctionType, owner: Any) -> Iterator[tuple[str, Any]]:
    """Yield each name that the code reads, in order, with its value if that's known."""
    outer = outer_names(function) | {"self": owner}

    for tree in definitions_of(function.__code__):
        names = outer | local_names(tree, outer)
        body = tree.body if isinstance(tree.body, list) else [tree.body]
        nodes = [
            node
            for part in body
            for node in ast.walk(part)
            if isinstance(node, ast.Name | ast.Attribute)
        ]

        for node in sorted(nodes, key=lambda n: (n.end_lineno, n.end_col_offset)):
            name = node.id if isinstance(node, ast.Name) else node.attr
            yield name, value_of(node, names)


_BY_FUNCTION = {"int": "Integer", "float": "Float", "Decimal": "Decimal"}
_BY_INPUT = {
    "number": "Decimal",
    "range": "Decimal",
    "date": "Date",
    "time": "Time",
    "datetime-local": "DateTime",
    "file": "File",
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
            if found.type is None and len(forms) < 2:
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
    """Yield each name that the code reads from the request's form, and its kind."""
    nodes = sorted(
        (node for node in ast.walk(tree) if isinstance(node, ast.expr | ast.Assign)),
        key=lambda node: (node.lineno, node.col_offset),
    )
    aliases: set[str] = set()
    name: str | None

    def is_form(node: ast.AST) -> bool:
        match node:
            case ast.Attribute(
                ast.Name("request") | ast.Attribute(attr="request"), "form" | "files"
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
                kind = "File" if "request.files" in ast.unparse(node) else kind
                is_list = getattr(getattr(node, "func", None), "attr", "") == "getlist"
                yield name, f"{kind}[]" if is_list else kind


def _field(read_as: str, found: Input) -> tuple[str, bool]:
    """Return the name of a field's class, and whether it is a list of those."""
    kind = read_as.removesuffix("[]")
    is_list = kind != read_as or found.type == "select-multiple"
    is_list |= found.type == "file" and "multiple" in found.limits

    if found.type in ("checkbox", "submit") and len(found.choices) == 1 and not is_list:
        return "Boolean", False

    if kind == "String":
        kind = _BY_INPUT.get(found.type or "", kind)

        # A browser sends only whole numbers, unless the input has another step.
        if kind == "Decimal" and found.limits.get("step", "1") == "1":
            kind = "Integer"

    return kind, is_list or found.type == "checkbox"
