"""Read what an app declares about any handler: its access, parameters and docstring."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ..auth.rules import Access
from ..context import Context
from ..errors import ConfigurationError
from ..policy import Scopes, check_rule, takes

Handler = Callable[[Any, Context], Any]


def declared_access(access: object, scopes: object, name: str) -> Access:
    """Parse the ``access`` and ``scopes`` of a tool, resource or prompt."""
    return Access(
        check_rule(access, f"'access' of {name!r}"),
        Scopes.parse(scopes, f"'scopes' of {name!r}"),
    )


def check_handler(function: Any, name: str, *parameters: str) -> None:
    """Raise now if calling the function with these arguments would fail later."""
    if inspect.iscoroutinefunction(function):
        raise ConfigurationError(
            f"The handler of {name!r} is async, which isn't supported. Make it a plain"
            " function, with 'def'."
        )

    if not takes(function, *parameters):
        raise ConfigurationError(
            f"The handler of {name!r} must be a plain function that takes"
            f" ({', '.join(parameters)})."
        )


def docstring(value: object) -> str | None:
    """Return an object's own docstring, without its indentation."""
    while isinstance(value, partial):
        value = value.func

    return inspect.cleandoc(value.__doc__ or "") or None
