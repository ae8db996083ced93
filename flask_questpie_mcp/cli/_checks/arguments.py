"""The parts of ``flask mcp check`` that find arguments which a tool lacks.

They guess from the app's code, so they warn only where a call could hardly work.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...auth.static_names import definitions_of
from ...context import Context
from ...features.handler_layers import handler_layers, has_wrapper, without_decorators
from ...features.routes.api_frameworks import can_infer
from ...features.routes.smorest import declared_schemas
from ...features.routes.url_rules import View, find_view
from ...schema.arguments import Input
from ...server.state import Endpoint
from .._findings import Finding
from .._scaffold.view_inputs import view_inputs

_ARGS_NAME = re.compile(r"^_|(^|_)(kw)?(arg|param)|^(data|inputs?|payload)$", re.I)
_CTX_NAME = re.compile(r"^_|ctx|cxt|context|^(cx?|call|caller|mcp|req|request)$", re.I)


def route_arguments(endpoint: Endpoint) -> Iterator[Finding]:
    for declared in endpoint.declared.routes:
        options: Mapping[str, Any] = declared.options

        if any(options.get(k) is not None for k in ("infer", "query", "body", "form")):
            continue

        if (view := find_view(endpoint.app, declared)) is None:
            continue

        if can_infer(endpoint.app, view):
            yield Finding(
                "warning",
                "infer",
                f"The view of {declared.label!r} has arguments that its tool lacks.",
                "Pass infer=True to use them, or infer=False to leave them out.",
            )
        elif (
            view.method != "GET"
            and (form := _needed_form(endpoint, view))
            and not declared_schemas(view.function, declared.label)
        ):
            yield Finding(
                # An app that converts the response may want only a part of the view.
                "warning" if options.get("result") is None else "ok",
                "form",
                f"The view of {declared.label!r} validates {form.__name__}, whose"
                " fields its tool lacks.",
                f"Pass form={form.__name__}, or infer=False to send no fields.",
            )


def _needed_form(endpoint: Endpoint, view: View) -> Any:
    """Return a form that the view validates, and that an empty request would fail."""
    found = view_inputs(endpoint.app, view)

    if found.names.isdisjoint(("validate_on_submit", "validate")):
        return None

    return next(filter(_has_required_field, found.forms), None)


def _has_required_field(form: Any) -> bool:
    from ...schema.wtforms.form_fields import unbound_fields  # WTForms is optional.

    for _, field in unbound_fields(form):
        # They are a field's second argument.
        validators = field.kwargs.get("validators") or next(iter(field.args[1:]), None)

        for each in validators if isinstance(validators, list | tuple) else ():
            if "required" in getattr(each, "field_flags", ()):
                return True

    return False


def unannotated_parameters(endpoint: Endpoint) -> Iterator[Finding]:
    empty = Input(None, "An empty schema").json_schema
    tools, prompts = (
        endpoint.declared.tools.values(),
        endpoint.declared.prompts.values(),
    )
    operations = [
        *(("tool", t.operation) for t in tools if t.definition["inputSchema"] == empty),
        *(
            ("prompt", p.operation)
            for p in prompts
            if not p.definition.get("arguments")
        ),
    ]

    for kind, operation in operations:
        if names := _meant_as_arguments(operation.handler):
            yield Finding(
                "warning",
                "signature",
                f"The {kind} {operation.name!r} has no arguments. Its parameters"
                f" ({', '.join(names)}) have no annotations, so they get (args, ctx).",
                "Annotate them to make them arguments, or name them (args, ctx).",
            )


def _meant_as_arguments(handler: Any) -> list[str]:
    """Return the first two parameters, if nothing suggests ``args`` and ``ctx``."""
    *_, function = handler_layers(handler)

    if not inspect.isfunction(function):
        return []

    if has_wrapper(visible := without_decorators(handler)):
        return []

    parameters = inspect.signature(visible, follow_wrapped=False).parameters.values()
    names = [
        each.name
        for each in list(parameters)[:2]
        if each.annotation is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]

    if len(names) < 2 or _ARGS_NAME.search(names[0]) or _CTX_NAME.search(names[1]):
        return []

    used = {
        ast.unparse(node)
        for tree in definitions_of(function.__code__)
        for node in ast.walk(tree)
        if isinstance(node, ast.Name | ast.Attribute)
    }

    if any(f"{names[1]}.{attribute}" in used for attribute in dir(Context)):
        return []

    # With no schema 'args' is always empty, so a sound handler has no use for it.
    return names if names[0] in used else []
