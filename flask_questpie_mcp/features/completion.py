"""Suggestions for a prompt's argument or a URI template's variable."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from inspect import signature
from itertools import islice
from typing import Any

from ..auth.rules import Access
from ..context import Context
from ..policy import check_keys, takes
from ..schema.json_values import to_json
from ..settings import Settings
from .handlers import check_handler
from .operation import Arguments, Operation, Result

Completers = Mapping[str, Callable[..., Iterable[Any]]]

_MAX_VALUES = 100  # The specification's limit.


def completion(
    name: str, access: Access, completers: Completers | None, known: Collection[str]
) -> Operation:
    """Build the operation that completes an argument, under its owner's access.

    It takes the argument's ``name``, its ``value`` so far, and the other ``arguments``.
    """
    completers = dict(check_keys(completers or {}, known, f"'complete' of {name!r}"))

    with_arguments = {key for key, each in completers.items() if _takes_arguments(each)}

    for argument in completers.keys() - with_arguments:
        check_handler(completers[argument], f"{name}: {argument}", "prefix", "ctx")

    def complete(argument: Arguments, ctx: Context) -> Iterable[Any]:
        completer = completers.get(argument["name"])

        if completer is None:
            return ()

        if argument["name"] not in with_arguments:
            return completer(argument["value"], ctx)

        others = {k: v for k, v in argument["arguments"].items() if k in known}
        return completer(argument["value"], ctx, others)

    return Operation(
        name=name, access=access, handler=complete, render=_render, read_only=True
    )


def _takes_arguments(completer: Callable[..., Any]) -> bool:
    """Whether the third parameter is named ``arguments``, or is required."""
    if not (callable(completer) and takes(completer, "prefix", "ctx", "arguments")):
        return False

    with suppress(ValueError):  # A function written in C may have no signature.
        if list(signature(completer).parameters)[2:3] == ["arguments"]:
            return True

    return not takes(completer, "prefix", "ctx")


def _render(found: Iterable[Any] | None, settings: Settings) -> Result:
    if isinstance(found, str):
        found = [found]

    values = [to_json(str(value)) for value in islice(found or (), _MAX_VALUES + 1)]

    if len(values) > _MAX_VALUES:
        return {"completion": {"values": values[:-1], "hasMore": True}}

    return {"completion": {"values": values, "total": len(values), "hasMore": False}}
