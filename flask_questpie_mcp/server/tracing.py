"""One OpenTelemetry span per call, by the MCP semantic conventions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .diagnostics import Diagnostic

T = TypeVar("T")

_UNSET = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
_TARGETS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
_NETWORKS = {"http": "tcp", "stdio": "pipe"}
_tracer = trace.get_tracer("flask_questpie_mcp")
_propagator = TraceContextTextMapPropagator()


def start_span(method: str, version: str, meta: Mapping[str, Any]) -> Span | None:
    """Start a call's span; or nothing, if the app has set up no tracer."""
    if isinstance(trace.get_tracer_provider(), _UNSET):
        return None

    # Baggage is left out: it is the caller's text, and would spread to other spans.
    carrier = {
        key: meta[key]
        for key in ("traceparent", "tracestate")
        if isinstance(meta.get(key), str)
    }
    parent = _propagator.extract(carrier)
    continues = trace.get_current_span(parent).get_span_context().is_valid
    return _tracer.start_span(
        method,
        context=parent if continues else None,
        kind=SpanKind.SERVER,
        attributes={"mcp.method.name": method, "mcp.protocol.version": version},
    )


def within(span: Span, job: Callable[[], T]) -> T:
    """Run ``job`` with the span as the current one. No exception is recorded."""
    with trace.use_span(span, record_exception=False, set_status_on_exception=False):
        return job()


def end_span(
    span: Span, method: str, diagnostic: Diagnostic, rpc_code: int | None
) -> None:
    attributes = {"questpie.correlation_id": diagnostic.correlation_id}

    if diagnostic.request_id is not None:
        attributes["jsonrpc.request.id"] = str(diagnostic.request_id)

    if diagnostic.transport in _NETWORKS:
        attributes["network.transport"] = _NETWORKS[diagnostic.transport]

    if method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"

    if method in _TARGETS and diagnostic.operation != method:
        attributes[_TARGETS[method]] = diagnostic.operation
        span.update_name(f"{method} {diagnostic.operation}")

    if diagnostic.code is not None:
        attributes["questpie.error.code"] = diagnostic.code
        attributes["error.type"] = "tool_error" if rpc_code is None else str(rpc_code)
        span.set_status(StatusCode.ERROR, diagnostic.code)

    if rpc_code is not None:
        attributes["rpc.response.status_code"] = str(rpc_code)

    span.set_attributes(attributes)
    span.end()
