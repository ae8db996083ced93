"""The form in which the pipeline runs every tool, resource and prompt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..auth.rules import Access
from ..context import Context
from ..errors import ToolError
from ..policy import WorkloadPolicy
from ..settings import Settings
from .budgets import check_output_bytes

Arguments = dict[str, Any]
#: An MCP result, before the revision adds what it needs. Parts may be ``msgspec.Raw``.
Result = dict[str, Any]


def _unchanged(arguments: Arguments, ctx: Context | None = None) -> Arguments:
    return arguments


class MemberDenied(ToolError):
    """A tool that a shared or batch tool would run is missing or hidden.

    ``scopes`` is set if only they deny it.
    """

    def __init__(self, error: ToolError, scopes: tuple[str, ...]) -> None:
        super().__init__(error.message, error.code)
        self.scopes = scopes


@dataclass(frozen=True, kw_only=True)
class Operation:
    """The steps of one tool, resource or prompt, in the order that they run."""

    #: Names the operation in logs and diagnostics.
    name: str
    access: Access
    #: Coerces loosely typed arguments. Returns the same object if nothing changed;
    #: otherwise the input budget is applied again.
    normalize: Callable[[Arguments], Arguments] = _unchanged
    #: Validates the object that ``normalize`` returned, not a copy of it, and returns
    #: the handler's first argument.
    load: Callable[[Arguments, Context], Any] = _unchanged
    #: Takes that and the context, and ``rows`` if :meth:`Access.check` found any.
    handler: Callable[..., Any]
    #: Validates the handler's result, and applies the depth and node budgets.
    render: Callable[[Any, Settings], Result]
    #: Applies the byte budget to the whole encoded result.
    measure: Callable[[bytes, Settings], None] = check_output_bytes
    read_only: bool = False
    timeout_ms: int | None = None
    workload: WorkloadPolicy | None = None
