"""Find a function's source, and what its names refer to, without running any of it.

``None`` stands for a value that can't be determined.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_method
from sqlalchemy.orm import aliased

Names = Mapping[str, Any]
Function = ast.FunctionDef | ast.Lambda

_LIBRARIES = {*sys.stdlib_module_names, "flask", "flask_questpie_mcp", "sqlalchemy"}


def value_of(node: ast.expr, names: Names) -> Any:
    """Return what an expression refers to, or ``None`` if that is unknown."""
    match node:
        case ast.Name(id=name):
            return names.get(name)
        case ast.Attribute(value=base, attr=name):
            return attribute_of(value_of(base, names), name)
        case ast.Call(func=func, args=[model, *_]) if value_of(func, names) is aliased:
            return value_of(model, names)

    return None


def attribute_of(owner: Any, name: str) -> Any:
    """Look up an attribute without running a property or resolving a proxy."""
    if owner is None:
        return None

    if is_a(owner, sa.Table) and name in ("c", "columns"):
        return owner.columns

    value = inspect.getattr_static(owner, name, None)
    is_class = is_a(owner, type)

    if is_a(value, staticmethod):
        return value.__func__

    if is_a(value, classmethod):
        return MethodType(value.__func__, owner if is_class else type(owner))

    if is_a(value, hybrid_method) and is_class:
        return MethodType(value.expr, owner)

    if is_a(value, FunctionType) and not is_class:
        if inspect.getattr_static(type(owner), name, None) is value:
            return MethodType(value, owner)

    return value


def classes_of(node: ast.expr, names: Names, models: Sequence[type]) -> Sequence[Any]:
    """Return the classes that a new object, or the user, may be an instance of."""
    match node:
        case ast.Call(func=constructor):
            return [value_of(constructor, names)]
        case ast.Attribute(attr="user") | ast.Name(id="user" | "current_user"):
            return models

    return []


def is_a(value: object, *kinds: type) -> bool:
    """Unlike ``isinstance``, this doesn't resolve a proxy such as ``current_user``."""
    return issubclass(type(value), kinds)


def is_library(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES


def bind_arguments(
    function: FunctionType, args: list[Any], kwargs: Names
) -> dict[str, Any]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    bound = dict(defaults) | (function.__kwdefaults__ or {}) | given
    # A bound method is a new object each time, so a recursion on one would never end.
    return {name: v for name, v in bound.items() if not is_a(v, MethodType)}


def outer_names(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    names = function.__globals__ | dict.fromkeys(code.co_varnames + code.co_cellvars)

    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        names[name] = None

        with suppress(ValueError):  # Not assigned yet.
            names[name] = cell.cell_contents

    return names


def local_names(definition: Function, names: Names) -> dict[str, Any]:
    """Return the variables that a function sets. One that is set twice is unknown."""
    parameters = list(ast.walk(definition.args))
    stores: Counter[str] = Counter()
    local: dict[str, Any] = {}

    for node in ast.walk(definition):
        match node:
            case ast.arg(arg=name) if node in parameters:
                stores[name] += 1
            case (
                ast.arg(arg=name)
                | ast.Name(id=name, ctx=ast.Store())
                # It may be a model or a row, depending on the branch.
                | ast.Call(func=ast.Name(id="isinstance"), args=[ast.Name(id=name), _])
            ):
                stores[name] += 1
                local.setdefault(name, None)
            case ast.ImportFrom():
                local.update(_imported(node, names))

        if assigned := assignment(node):
            local[assigned[0]] = value_of(assigned[1], {**names, **local})

    return {name: None if stores[name] > 1 else v for name, v in local.items()}


def _imported(node: ast.ImportFrom, names: Names) -> Iterator[tuple[str, Any]]:
    with suppress(ImportError):
        path = "." * node.level + (node.module or "")
        module = sys.modules.get(resolve_name(path, names.get("__package__")))

        for alias in node.names:
            yield alias.asname or alias.name, attribute_of(module, alias.name)


def assignment(node: ast.AST) -> tuple[str, ast.expr] | None:
    match node:
        case (
            ast.Assign(targets=[ast.Name(id=name)], value=value)
            | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
        ):
            return name, value

    return None


def definitions_of(code: CodeType) -> list[Function]:
    """Return the function's syntax tree. Lambdas on one line can't be told apart."""
    functions = _functions(parse_file(code.co_filename))
    return functions.get((code.co_name, code.co_firstlineno), [])


@lru_cache(maxsize=8)
def _functions(module: ast.Module) -> dict[tuple[str, int], list[Function]]:
    functions: dict[tuple[str, int], list[Function]] = {}

    for node in ast.walk(module):
        if isinstance(node, Function):
            first = [*getattr(node, "decorator_list", ()), node][0]
            name = getattr(node, "name", "<lambda>")
            functions.setdefault((name, first.lineno), []).append(node)

    return functions


def parse_file(file: str) -> ast.Module:
    return _parse_source("".join(linecache.getlines(file)))


@lru_cache(maxsize=8)
def _parse_source(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has changed since it was imported.
        return ast.parse("")
