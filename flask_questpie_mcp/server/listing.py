"""Listings, which take the pipeline like any other call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

from ..auth.rules import Access
from ..context import Context
from ..features.budgets import check_output_bytes
from ..features.operation import Operation, Result
from ..policy import Scopes
from ..settings import Settings

OPEN = Access(True, Scopes())


class _Guarded(Protocol):
    @property
    def operation(self) -> Operation: ...


T = TypeVar("T", bound=_Guarded)


def open_operation(
    name: str,
    handler: Callable[[Any, Context], Result],
    measure: Callable[[bytes, Settings], None] = check_output_bytes,
) -> Operation:
    """An operation that anyone may use, since its result is filtered for the caller."""
    return Operation(
        name=name,
        access=OPEN,
        handler=handler,
        render=lambda result, settings: result,
        measure=measure,
        read_only=True,
    )


class Guarded(Generic[T]):
    """Things that each have an access, of which many are the same."""

    def __init__(self, things: Iterable[T]) -> None:
        self._accesses: list[Access] = []
        self._things: list[tuple[T, int]] = []

        for thing in things:
            if thing.operation.access not in self._accesses:
                self._accesses.append(thing.operation.access)

            self._things.append((thing, self._accesses.index(thing.operation.access)))

    def visible(self, ctx: Context) -> list[T]:
        """What the caller may use, asking each distinct rule once."""
        allowed = [access.allows(ctx) for access in self._accesses]
        return [thing for thing, index in self._things if allowed[index]]
