"""Look through the decorators, partials and bound methods around a handler.

``functools.wraps`` is trusted: a wrapper of ``(*args, **kwargs)`` has the signature of
the function that it wraps. One that names its own parameters has those.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any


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
    """Remove the wrappers that have no parameters of their own.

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


def is_decorated(function: Any) -> bool:
    """Whether a wrapper is trusted to have the signature of what it wraps."""
    return any(map(_is_wrapper, handler_layers(function)))


def _is_wrapper(function: Any) -> bool:
    """A wrapper that sets ``__signature__`` is taken at its word."""
    return hasattr(function, "__wrapped__") and not hasattr(function, "__signature__")


def _passes_arguments_on(wrapper: Any, bound: int) -> bool:
    try:
        own = inspect.signature(wrapper, follow_wrapped=False).parameters.values()
    except ValueError:  # Written in C, as 'functools.cache' is.
        return True

    # Arguments from a signature are passed by keyword.
    leading = [each for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return len(leading) <= bound and any(each.kind is each.VAR_KEYWORD for each in own)
