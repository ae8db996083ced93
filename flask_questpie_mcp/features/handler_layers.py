"""Looks through the decorators, partials and bound methods around a handler."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from ..auth.static_names import definitions_of


def handler_layers(function: Any) -> Iterator[Any]:
    """Yield a callable, then each one that it stands for, down to a plain function."""
    while function is not None:
        yield function

        if isinstance(function, partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            call = type(function).__call__
            function = call if inspect.isfunction(call) else None


def without_decorators(function: Any, bound: int = 0) -> Any:
    """Remove the wrappers that pass their ``*args`` and ``**kwargs`` on.

    :param bound: How many leading arguments are already given, such as ``self``.
    """
    if isinstance(function, partial):
        inner = without_decorators(function.func, bound + len(function.args))
        return partial(inner, *function.args, **function.keywords)

    if isinstance(function, MethodType):
        inner = without_decorators(function.__func__, bound + 1)
        return MethodType(inner, function.__self__)

    if (
        hasattr(function, "__wrapped__")
        and not hasattr(function, "__signature__")
        and _passes_arguments_on(function, bound)
    ):
        return without_decorators(function.__wrapped__, bound)

    return function


def _passes_arguments_on(wrapper: Any, bound: int) -> bool:
    if not inspect.isfunction(wrapper):
        wrapper, bound = type(wrapper).__call__, bound + 1

    if not inspect.isfunction(wrapper):  # Written in C, as 'functools.cache' is.
        return True

    _, args, kwargs = inspect.getargs(wrapper.__code__)

    # Arguments from a signature are passed by keyword.
    if kwargs is None or wrapper.__code__.co_argcount > bound:
        return False

    definitions = definitions_of(wrapper.__code__)
    return args is None or all(_forwards(each, args, kwargs) for each in definitions)


def _forwards(wrapper: ast.AST, args: str, kwargs: str) -> bool:
    """Whether some call gets both variables whole, and ``args`` is never replaced."""
    found = False

    for node in ast.walk(wrapper):
        match node:
            case ast.Name(name, ast.Store()) if name == args:
                return False
            case ast.Call():
                given = (*node.args, *(each.value for each in node.keywords))
                names = {ast.unparse(each).lstrip("*") for each in given}
                found = found or {args, kwargs} <= names

    return found
