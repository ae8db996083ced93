"""The form in which the pipeline runs every tool, resource and prompt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..auth.rules import Access
from ..context import Context
from ..errors import ToolError
from ..policy import WorkloadPolicy
from ..settings import Settings
from .budgets import check_output_bytes

Arguments = dict[str, Any]
#: An MCP result, before the revision adds what it needs. Parts may be ``msgspec.Raw``.
Result = dict[str, Any]
#: Calls a handler, and returns its result. A workload may do that in its own way.
HandOff = Callable[[Callable[[], Any]], Any]


def unchanged(arguments: Arguments, ctx: Context | None = None) -> Arguments:
    return arguments


class Permission(NamedTuple):
    """The answer to whether a caller may use an operation, and the way to run it."""

    #: ``None`` if it is denied.
    hand_off: HandOff | None = None
    #: The operation's scopes, if nothing else denies it.
    missing_scopes: tuple[str, ...] = ()
    #: The rows that :meth:`Access.check` found.
    rows: Any = None

    @property
    def granted(self) -> bool:
        return self.hand_off is not None

    def invoke(self, handler: Callable[..., Any], arguments: Any, ctx: Context) -> Any:
        assert self.hand_off is not None
        ctx.signal.check()
        found = {} if self.rows is None else {"rows": self.rows}
        return self.hand_off(partial(handler, arguments, ctx, **found))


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
    normalize: Callable[[Arguments], Arguments] = unchanged
    #: Validates the object that ``normalize`` returned, not a copy of it, and returns
    #: the handler's first argument.
    load: Callable[[Arguments, Context], Any] = unchanged
    #: Takes that and the context, and ``rows`` if :meth:`Access.check` found any.
    handler: Callable[..., Any]
    #: Validates the handler's result, and applies the depth and node budgets.
    render: Callable[[Any, Settings], Result]
    #: Applies the byte budget to the whole encoded result.
    measure: Callable[[bytes, Settings], None] = check_output_bytes
    read_only: bool = False
    timeout_ms: int | None = None
    workload: WorkloadPolicy | None = None
