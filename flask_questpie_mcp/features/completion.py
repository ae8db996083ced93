"""Suggestions for a prompt's argument or a URI template's variable."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice
from typing import Any

from ..auth.rules import Access
from ..context import Context
from ..policy import check_keys
from ..schema.values import to_json
from ..settings import Settings
from .custom_tools import check_handler
from .operation import Arguments, Operation, Result

Completers = Mapping[str, Callable[[str, Context], Iterable[Any]]]

_MAX_VALUES = 100  # The specification's limit.


def completion(
    name: str, access: Access, completers: Completers | None, known: Collection[str]
) -> Operation:
    """Completes ``{"name": argument, "value": prefix}``, under the owner's access."""
    completers = dict(check_keys(completers or {}, known, f"'complete' of {name!r}"))

    for argument, completer in completers.items():
        check_handler(completer, f"{name}: {argument}", "prefix", "ctx")

    def complete(argument: Arguments, ctx: Context) -> Iterable[Any]:
        completer = completers.get(argument["name"])
        return completer(argument["value"], ctx) if completer else ()

    return Operation(
        name=name, access=access, handler=complete, render=_render, read_only=True
    )


def _render(found: Iterable[Any] | None, settings: Settings) -> Result:
    if isinstance(found, str):
        found = [found]

    values = [to_json(str(value)) for value in islice(found or (), _MAX_VALUES + 1)]

    if len(values) > _MAX_VALUES:
        return {"completion": {"values": values[:-1], "hasMore": True}}

    return {"completion": {"values": values, "total": len(values), "hasMore": False}}
