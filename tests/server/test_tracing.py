"""OpenTelemetry spans."""

import pytest
from marshmallow import fields
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.apps import make_app
from tests.support.wire import MODERN, Wire

MARKER = "marker-5f1c"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def exporter():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # A process can set its provider once, and other tests need it unset.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_TRACER_PROVIDER", provider)
        yield exporter


@pytest.fixture
def spans(exporter):
    exporter.clear()
    return exporter.get_finished_spans


@pytest.fixture
def wire():
    app, mcp = make_app()

    @mcp.tool(access=True, scopes=False, input_schema={"text": fields.String()})
    def work(args, ctx):
        if "text" in args:
            raise RuntimeError(args["text"])

        with trace.get_tracer("app").start_as_current_span("inner"):
            return {"id": ctx.correlation_id, "secret": MARKER}

    return Wire(app, MARKER)


def test_one_span_for_a_call(wire, spans):
    """It follows the MCP conventions, and the handler's spans are its children."""
    id = wire.value("work")["id"]
    inner, span = spans()

    assert (span.name, span.kind) == ("tools/call work", trace.SpanKind.SERVER)
    assert inner.parent.span_id == span.context.span_id
    assert span.status.is_ok
    assert dict(span.attributes) == {
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": MODERN,
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "work",
        "jsonrpc.request.id": str(wire.response.json["id"]),
        "network.transport": "tcp",
        "questpie.correlation_id": id,
    }


def test_continues_the_clients_trace(wire, spans):
    """``traceparent`` in ``_meta`` is the parent."""
    wire.result("tools/list", {"_meta": {"traceparent": f"00-{TRACE}-{PARENT}-01"}})
    (span,) = spans()
    assert (span.context.trace_id, span.parent.span_id) == (
        int(TRACE, 16),
        int(PARENT, 16),
    )


@pytest.mark.parametrize("traceparent", ["nonsense", 7, None])
def test_bad_traceparent_is_ignored(wire, spans, traceparent):
    """The call works, in a trace of its own."""
    wire.result("tools/list", {"_meta": {"traceparent": traceparent}})
    (span,) = spans()
    assert span.parent is None


def test_failures_hold_only_codes(wire, spans):
    """No exception, argument, token or name of the caller's choosing."""
    wire.error("work", {"text": MARKER})
    wire.error(MARKER)
    wire.send(MARKER)

    assert [
        (s.name, s.attributes["error.type"], s.status.description) for s in spans()
    ] == [
        ("tools/call work", "tool_error", "internal"),
        ("tools/call", "-32602", "access_denied"),
        ("unknown", "-32601", "not_found"),
    ]
    assert MARKER not in "".join(span.to_json() for span in spans())


def test_continues_the_headers_trace(wire, spans):
    """The HTTP header is the parent, unless ``_meta`` or a current span gives one."""
    wire.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
    wire.result("tools/list")
    wire.result("tools/list", {"_meta": {"traceparent": f"00-{'1' * 32}-{PARENT}-01"}})

    with trace.get_tracer("app").start_as_current_span("middleware") as outer:
        wire.result("tools/list")

    expected = [int(TRACE, 16), int("1" * 32, 16), outer.context.trace_id]
    assert [span.context.trace_id for span in spans()[:3]] == expected
