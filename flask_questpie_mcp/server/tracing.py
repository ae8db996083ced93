"""One OpenTelemetry span per call, by the MCP semantic conventions."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING

from ..protocol.replies import Reply
from .call import Call

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

_TARGETS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
_NETWORKS = {"http": "tcp", "stdio": "pipe"}


def start_span(call: Call) -> Span | None:
    """Start a call's span, unless the app has set up no tracer."""
    from opentelemetry import trace

    provider = trace.get_tracer_provider()

    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None

    version = call.message.version
    return _tracer().start_span(
        call.method,
        context=_remote_parent(call),
        kind=trace.SpanKind.SERVER,
        attributes={"mcp.method.name": call.method, "mcp.protocol.version": version},
    )


def _remote_parent(call: Call) -> Context | None:
    """Return the caller's trace, or ``None`` to continue the current one.

    It is only the span's parent and is never attached, so the caller's baggage doesn't
    spread to other spans.
    """
    from opentelemetry import propagate, trace
    from opentelemetry.trace.propagation import tracecontext

    def has_span(context: Context | None) -> bool:
        return trace.get_current_span(context).get_span_context().is_valid

    meta, header = call.message.meta, call.client.header
    carrier = {
        key: meta[key]
        for key in ("traceparent", "tracestate")
        if isinstance(meta.get(key), str)
    }
    parent = tracecontext.TraceContextTextMapPropagator().extract(carrier)

    # FlaskInstrumentor reads the headers in a hook, which runs inside this span.
    if header is not None and not has_span(parent) and not has_span(None):
        names = propagate.get_global_textmap().fields
        parent = propagate.extract({n: value for n in names if (value := header(n))})

    return parent if has_span(parent) else None


def use_span(span: Span) -> AbstractContextManager[Span]:
    """Make the span the current one. No exception is recorded on it."""
    from opentelemetry import trace

    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


def end_span(span: Span, call: Call, reply: Reply) -> None:
    from opentelemetry.trace import StatusCode

    method, rpc_code = call.method, reply.rpc_code
    attributes = {
        "questpie.correlation_id": call.correlation_id,
        "jsonrpc.request.id": str(call.request_id),
    }

    if call.transport in _NETWORKS:
        attributes["network.transport"] = _NETWORKS[call.transport]

    if method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"

    if method in _TARGETS and call.operation != method:
        attributes[_TARGETS[method]] = call.operation
        span.update_name(f"{method} {call.operation}")

    if reply.code is not None:
        attributes["questpie.error.code"] = reply.code
        attributes["error.type"] = "tool_error" if rpc_code is None else str(rpc_code)
        span.set_status(StatusCode.ERROR, reply.code)

    if rpc_code is not None:
        attributes["rpc.response.status_code"] = str(rpc_code)

    span.set_attributes(attributes)
    span.end()


@cache
def _tracer() -> Tracer:
    from opentelemetry import trace

    return trace.get_tracer("flask_questpie_mcp")
