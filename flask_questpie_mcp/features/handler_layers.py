"""Look through the decorators, partials and bound methods around a handler.

A wrapper may convert ``(args, ctx)`` to anything, so the wrapped function's signature
counts only where the wrapper's source shows that it passes its arguments on unchanged.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from ..auth.static_names import Function, Names, definitions_of, outer_names, value_of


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

    if _is_wrapper(function) and _passes_arguments_on(function, bound):
        return without_decorators(function.__wrapped__, bound)

    return function


def has_wrapper(function: Any) -> bool:
    """Whether the signature of a callable is that of a decorator's wrapper."""
    decorated = (f for f in handler_layers(function) if hasattr(f, "__wrapped__"))
    return _is_wrapper(next(decorated, None))


def _is_wrapper(function: Any) -> bool:
    """A wrapper that sets ``__signature__`` is taken at its word."""
    return hasattr(function, "__wrapped__") and not hasattr(function, "__signature__")


def _passes_arguments_on(wrapper: Any, bound: int) -> bool:
    is_object = not inspect.isfunction(wrapper)
    function = type(wrapper).__call__ if is_object else wrapper

    if not inspect.isfunction(function):  # Written in C, as 'functools.cache' is.
        return True

    code = function.__code__
    named, args, kwargs = inspect.getargs(code)
    leading = named[: code.co_argcount]

    # Arguments from a signature are passed by keyword.
    if kwargs is None or len(leading) > bound + is_object:
        return False

    if args is None:  # It can't take '(args, ctx)'.
        return True

    names = outer_names(function)

    if is_object and leading:
        names[leading.pop(0)] = wrapper

    unchanged = (*leading, f"*{args}", f"**{kwargs}")
    definitions = definitions_of(code)
    return bool(definitions) and all(
        not _takes_apart(each, args, reads_self=bound > len(leading))
        and _calls(each, wrapper.__wrapped__, args, names) == {unchanged}
        for each in definitions
    )


def _takes_apart(wrapper: Function, args: str, reads_self: bool) -> bool:
    """Whether the wrapper replaces, unpacks or indexes its ``*args``.

    :param reads_self: Whether the first item is a bound argument, which it may read.
    """
    for node in ast.walk(wrapper):
        match node:
            case ast.Subscript(slice=ast.Constant(0)) if reads_self:
                pass
            case (
                ast.Name(name, ast.Store())
                | ast.Assign(value=ast.Name(name))
                | ast.Subscript(ast.Name(name))
            ) if name == args:
                return True

    return False


def _calls(
    wrapper: Function, wrapped: Any, args: str, names: Names
) -> set[tuple[str, ...]]:
    """Return the arguments, as written, of each call that may run ``wrapped``."""
    found = set()

    for call in ast.walk(wrapper):
        if not isinstance(call, ast.Call):
            continue

        values = [*call.args, *(keyword.value for keyword in call.keywords)]
        gets_args = any(ast.unparse(each).lstrip("*") == args for each in values)

        # A helper that gets both the function and the arguments may convert them.
        if value_of(_callee(call), names) is wrapped or (
            gets_args and any(value_of(each, names) is wrapped for each in values)
        ):
            found.add(tuple(map(ast.unparse, (*call.args, *call.keywords))))

    return found


def _callee(call: ast.Call) -> ast.expr:
    match call.func:
        # As Flask extensions call a view.
        case ast.Call(ast.Attribute(attr="ensure_sync"), [function]):
            return function

    return call.func
