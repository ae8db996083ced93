"""A record of each call for operators. It holds no arguments or results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..context import Transport
from ..errors import logger
from ..protocol.replies import Reply
from .call import Call


@dataclass(frozen=True)
class Diagnostic:
    """The outcome of one call.

    :param correlation_id: The same as in the call's error and log records.
    :param request_id: The JSON-RPC id, as the client sent it.
    :param transport: ``"http"``, ``"stdio"`` or ``"workload"``.
    :param operation: The name of the tool, prompt or resource, or else the method.
    :param duration_ms: The time until the reply.
    :param outcome: ``"ok"``, ``"error"`` or ``"input_required"``.
    :param code: The public error code, or ``None``.
    :param principal_id: The caller's id, or ``None``.
    :param client_id: The caller's OAuth client, or ``None``.
    """

    correlation_id: str
    request_id: str | int | None
    transport: Transport
    operation: str
    duration_ms: float
    outcome: Literal["ok", "error", "input_required"]
    code: str | None
    principal_id: str | None = None
    client_id: str | None = None


Sink = Callable[[Diagnostic], object]


def report(call: Call, reply: Reply, seconds: float) -> None:
    """Send a call's diagnostic to each of the app's sinks."""
    diagnostic = Diagnostic(
        call.correlation_id,
        call.request_id,
        call.transport,
        call.operation,
        seconds * 1000,
        reply.outcome,
        reply.code,
        call.principal.id if call.principal else None,
        call.principal.client_id if call.principal else None,
    )

    for sink in call.endpoint.declared.sinks:
        try:
            sink(diagnostic)
        except Exception:
            logger.exception(
                "A diagnostic sink failed (correlation id %s).", call.correlation_id
            )
