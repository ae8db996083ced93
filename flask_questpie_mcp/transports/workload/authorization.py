"""Authorization of workloads, whose authority comes only from their authorizer.

Every step fails closed, and no envelope or grant reaches a reply.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, Literal

from ...concurrency import Signal
from ...context import Principal
from ...errors import ConfigurationError, logger
from ...policy import Phase
from ...server.call import Call


@dataclass(frozen=True)
class Grant:
    """Returned by an authorizer to allow one use of a tool.

    :param context: Anything that ``bind`` and ``handoff`` need. No reply or log shows
        it.
    :param attribution: Anything that ``audit`` should record. No reply or log shows it.
    """

    context: Any = field(repr=False)
    attribution: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class ToolFacts:
    """Describes a tool to a workload's callbacks."""

    kind: str
    name: str
    operation: str
    intent: Literal["read", "effect"]
    transport: Literal["workload"]
    capabilities: tuple[str, ...]
    handoff: str | None


@dataclass(frozen=True)
class AuthorizationRequest:
    """The argument of a workload's ``authorize``."""

    envelope: Any = field(repr=False)
    phase: Phase
    signal: Signal
    tool: ToolFacts


@dataclass(frozen=True)
class AuditEvent:
    """The argument of a workload's ``audit``: one decision on one tool."""

    phase: Phase
    tool_name: str
    decision: Literal["allowed", "denied"]
    reason: str | None
    attribution: Any = field(repr=False)


@dataclass(frozen=True)
class HandoffCall:
    """The argument of a workload's ``handoff``. ``invoke()`` runs the handler."""

    grant: Grant
    tool: ToolFacts
    capability: str
    signal: Signal
    request_id: str | int | None
    correlation_id: str
    invoke: Callable[[], Any]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A remote job, and the callbacks that authorize it.

    :param envelope: Whatever identifies the job. Only ``authorize`` sees it.
    :param authorize: Returns a :class:`Grant` to allow a tool.
    :param bind: Returns the :class:`Principal` that a grant runs as.
    :param audit: Gets every decision. If it raises, the tool is denied.
    :param handoff: Runs the tools that name a handoff, by calling ``invoke()``.
    :param concurrency_key: Workloads with equal keys share one limit.
    """

    envelope: Any = field(repr=False)
    authorize: Callable[[AuthorizationRequest], Grant | None]
    bind: Callable[[Grant, ToolFacts], Principal | None]
    audit: Callable[[AuditEvent], object] | None = None
    handoff: Callable[[HandoffCall], Any] | None = None
    concurrency_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.concurrency_key, str | None):
            raise ConfigurationError("A Workload's 'concurrency_key' must be a string.")


class Authorization:
    """Authorizes and audits one workload's use of one tool, in one phase."""

    def __init__(
        self, workload: Workload, tool: ToolFacts, phase: Phase, call: Call
    ) -> None:
        self._workload = workload
        self._tool = tool
        self._phase: Phase = phase
        self._call = call
        self._grant: Grant | None = None
        self._decided = False
        #: Why the request was ended before the app's hooks, if it was.
        self.refusal: Exception | None = None

    def authenticate(self) -> Principal | None:
        """Authorize and bind. ``None`` is a denial, which has been audited."""
        workload, tool, signal = self._workload, self._tool, self._call.signal
        request = AuthorizationRequest(workload.envelope, self._phase, signal, tool)
        signal.check()
        grant = self._call_hook("authorize", workload.authorize, request)
        signal.check()

        if not isinstance(grant, Grant):
            self.deny("authorizer")
            return None

        self._grant = grant
        principal = self._call_hook("bind", workload.bind, grant, tool)
        signal.check()

        if not isinstance(principal, Principal):
            self.deny("binder")
            return None

        return principal

    def allow(self) -> bool:
        """Audit that the rules and scopes allow. Return ``False`` if that fails."""
        if self._tool.handoff and not callable(self._workload.handoff):
            self.deny("handoff")
            return False

        return self._audit("allowed", None)

    def deny(self, reason: str) -> None:
        """Audit a denial, unless a decision has been audited already."""
        if not self._decided:
            self._audit("denied", reason)

    def hand_off(self, handler: Callable[[], Any]) -> Any:
        """Run the handler, through the workload's handoff if the tool names one."""
        if self._tool.handoff is None:
            return handler()

        assert self._grant is not None and self._workload.handoff is not None
        call = self._call
        invocation = _Invocation(handler, call.signal)

        try:
            value = self._workload.handoff(
                HandoffCall(
                    self._grant,
                    self._tool,
                    self._tool.handoff,
                    call.signal,
                    call.request_id,
                    call.correlation_id,
                    invocation.invoke,
                )
            )
        finally:
            invocation.close()

        invocation.confirm()
        return _require_synchronous(value)

    def _audit(
        self, decision: Literal["allowed", "denied"], reason: str | None
    ) -> bool:
        self._decided = True

        if self._workload.audit is None:
            return True

        attribution = self._grant.attribution if self._grant else None
        event = AuditEvent(self._phase, self._tool.name, decision, reason, attribution)
        return self._call_hook("audit", self._workload.audit, event) is not _FAILED

    def _call_hook(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return _require_synchronous(function(*args))
        except KeyboardInterrupt:
            raise
        except BaseException:  # 'gevent.Timeout' and 'SystemExit' deny too.
            logger.exception(
                "A workload's %r failed, which denies %s (correlation id %s).",
                name,
                self._tool.name,
                self._call.correlation_id,
            )
            return _FAILED


_FAILED = object()


def _require_synchronous(value: Any) -> Any:
    """Reject a coroutine or a generator, whose body has not run."""
    if inspect.iscoroutine(value) or inspect.isgenerator(value):
        value.close()
        raise TypeError("A workload's functions must be plain and synchronous.")

    return value


class _Invocation:
    """The right to run a handler once, while its handoff is running."""

    def __init__(self, handler: Callable[[], Any], signal: Signal) -> None:
        from gevent import getcurrent

        self._unused = [handler]
        self._signal = signal
        self._current = getcurrent
        self._owner = getcurrent()
        self._variables = copy_context()
        self._error: BaseException | None = None

    def invoke(self) -> Any:
        try:
            handler = self._unused.pop()
        except IndexError:
            raise RuntimeError("'invoke' runs once, and only in the handoff.") from None

        self._error = RuntimeError("The handoff returned while 'invoke' was running.")

        try:
            self._signal.check()
            # In another thread, the handler still needs its request and commit guard.
            is_owner = self._current() is self._owner
            value = handler() if is_owner else self._variables.run(handler)
        except BaseException as e:
            self._error = e
            raise

        self._error = None
        return value

    def close(self) -> None:
        self._unused.clear()

    def confirm(self) -> None:
        """Raise if the handler started but did not finish.

        A handoff that swallowed a failure would otherwise commit half the work.
        """
        if self._error is not None:
            raise self._error
