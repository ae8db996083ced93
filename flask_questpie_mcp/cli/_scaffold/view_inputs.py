"""Guess what a view reads, from the names in its source. The view is never run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from flask import Flask
from marshmallow import Schema

from ...auth.static_names import definitions_of, local_names, outer_names, value_of
from ...features.routes.url_rules import View, layers
from ...schema import is_form_class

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
