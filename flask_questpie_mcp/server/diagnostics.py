"""What operators learn of each call. It holds nothing that the call carried."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ..context import Transport
from ..errors import logger

Outcome = Literal["ok", "error", "input_required"]


@dataclass(frozen=True)
class Diagnostic:
    """How one call ended.

    ``operation`` is the name of the tool, prompt or resource, or else the method.
    ``code`` is the public error code, or ``None``.
    """

    correlation_id: str
    request_id: str | int | None
    transport: Transport
    operation: str
    duration_ms: float
    outcome: Outcome
    code: str | None


Sink = Callable[[Diagnostic], object]


def report(diagnostic: Diagnostic, sinks: Iterable[Sink]) -> None:
    for sink in sinks:
        try:
            sink(diagnostic)
        except Exception:
            logger.exception(
                "A diagnostic sink failed (correlation id %s).",
                diagnostic.correlation_id,
            )
