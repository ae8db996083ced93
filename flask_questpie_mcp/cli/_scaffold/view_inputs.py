"""Guess what a view reads, from the names in its code. The view is never run."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import getattr_static
from types import FunctionType, ModuleType
from typing import Any

from flask import Flask
from marshmallow import Schema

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
    code, value = function.__code__, None
    known = {"self": owner}

    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned.
            known[name] = cell.cell_contents

    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        # Newer Pythons load two variables in one instruction.
        name = name[-1] if isinstance(name, tuple) and "FAST" in operation else name

        if operation == "LOAD_GLOBAL":
            value = function.__globals__.get(name)
        elif operation == "LOAD_DEREF" or "LOAD_FAST" in operation:
            value = known.get(name)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            # 'isinstance' or 'getattr' would make a proxy look up the request.
            is_namespace = issubclass(type(value), ModuleType | type)
            value = getattr_static(value, name, None) if is_namespace else None
        elif operation == "IMPORT_NAME":
            module = sys.modules.get(name) or sys.modules.get(
                f"{function.__globals__.get('__package__')}.{name}"
            )
            continue
        elif operation == "IMPORT_FROM":
            known[name] = getattr(module, name, None)
            continue
        else:
            continue

        yield name, value
