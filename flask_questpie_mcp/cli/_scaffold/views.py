"""Draft ``expose_endpoint`` for each of an app's views."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from flask import Flask
from marshmallow import fields

from ...errors import ConfigurationError
from ...features.routes.api_frameworks import can_infer
from ...features.routes.route_options import RouteDeclaration
from ...features.routes.smorest import declared_schemas
from ...features.routes.url_rules import View, views_of
from ...schema import adapt
from .._output import LINE_WIDTH
from .form_fields import HandWrittenForms
from .namespace import Namespace
from .view_inputs import ViewInputs, view_inputs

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
        if re.search(r"^mcp(_pages)?\.|(^|\.)static$", endpoint):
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
        if declared_schemas(view.function, view.rule.endpoint):
            is_complete = True
        elif can_infer(app, view):
            arguments.append("infer=True")
            is_complete = True
        elif specs:
            adapt(specs[0], f"The {key} of {view.rule.endpoint!r}")
            name = _name_of(specs[0], view, namespace)
            arguments.append(f"{key}={name or _class_name(specs[0])}")
            is_complete = name is not None
        elif view.method != "GET" and "form" in found.names:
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
    code = f"{module}.{kind}()"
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
