"""The one shape in which every tool, resource and prompt reaches the pipeline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..auth.rules import Access
from ..context import Context
from ..policy import WorkloadPolicy
from ..settings import Settings
from .budgets import check_output_bytes

Arguments = dict[str, Any]
#: An MCP result, before the revision adds what it needs. Parts may be ``msgspec.Raw``.
Result = dict[str, Any]


def _unchanged(arguments: Arguments, ctx: Context | None = None) -> Arguments:
    return arguments


@dataclass(frozen=True, kw_only=True)
class Operation:
    """The steps that are particular to one thing, in the order that they run."""

    #: Names the operation in logs and diagnostics.
    name: str
    access: Access
    #: Mends arguments as models send them. Gives the same object if nothing changed;
    #: otherwise the input budget is applied again.
    normalize: Callable[[Arguments], Arguments] = _unchanged
    #: Validates the arguments, and gives what the handler takes.
    load: Callable[[Arguments, Context], Any] = _unchanged
    handler: Callable[[Any, Context], Any]
    #: Validates what the handler gave, and applies the depth and node budgets.
    render: Callable[[Any, Settings], Result]
    #: Applies the byte budget to the whole encoded result.
    measure: Callable[[bytes, Settings], None] = check_output_bytes
    read_only: bool = False
    timeout_ms: int | None = None
    workload: WorkloadPolicy | None = None
