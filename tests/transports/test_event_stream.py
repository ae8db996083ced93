"""Progress and logs, and the event stream that carries them."""

import queue
import threading
import tracemalloc
from decimal import Decimal

import pytest

from flask_questpie_mcp import public_error_code
from tests.support.apps import make_app
from tests.support.waiting import PATIENCE
from tests.support.wire import (
    LEGACY,
    MODERN,
    REVISIONS,
    Wire,
    headers_for,
    message,
    messages_in,
)

LEVEL = "io.modelcontextprotocol/logLevel"


def build(handler, timeout_ms=None, **config):
    app, mcp = make_app(**config)
    mcp.tool("work", access=True, scopes=False, timeout_ms=timeout_ms)(handler)
    return app


def heard(wire, meta):
    """The parameters of each notification, and the reply."""
    reply = wire.send("tools/call", {"name": "work", "_meta": meta})
    return [each["params"] for each in wire.notifications], reply


def open_stream(app, version=MODERN):
    """A response whose stream has begun, and that nobody reads yet."""
    params = {"name": "work", "_meta": {"progressToken": 1}}
    sent = message("tools/call", params, version=version)
    return app.test_client().post("/mcp", json=sent, headers=headers_for(sent, version))


def counting(args, ctx):
    ctx.progress(0)
    ctx.progress(0, message="No further.")
    ctx.progress(float("nan"))
    ctx.progress(Decimal("1.5"), 3, "Half\nway.")


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("token", [0, "a"])
@pytest.mark.parametrize("version", REVISIONS)
def test_progress(version, token, inline):
    """Progress is streamed ahead of the reply, each report further on than the last."""
    wire = Wire(build(counting, MCP_INLINE=inline), version=version)
    reports, reply = heard(wire, {"progressToken": token})
    assert reports == [
        {"progressToken": token, "progress": 0},
        {"progressToken": token, "progress": 1.5, "total": 3, "message": "Half\nway."},
    ]
    assert reply["result"]["content"] == []
    assert wire.response.mimetype == "text/event-stream"
    assert wire.response.headers["X-Accel-Buffering"] == "no"


@pytest.mark.parametrize("meta", [{}, {"progressToken": None}, {"progressToken": {}}])
def test_not_asked_for(meta):
    """With nothing to send ahead of it, the reply is plain JSON."""
    wire = Wire(build(counting))
    assert heard(wire, meta)[0] == []
    assert wire.response.mimetype == "application/json"


def chatter(args, ctx):
    for level in ("debug", "info", "error"):
        ctx.log(level, {"price": Decimal("1.10")})


@pytest.mark.parametrize(
    ("version", "meta", "levels"),
    [
        (MODERN, {}, []),
        (MODERN, {LEVEL: "debug"}, ["debug", "info", "error"]),
        (MODERN, {LEVEL: "warning"}, ["error"]),
        (LEGACY, {}, ["info", "error"]),
    ],
)
def test_logs(version, meta, levels):
    """A modern request names its least level; older revisions log from ``info``."""
    logs, _ = heard(Wire(build(chatter), version=version), meta)
    assert logs == [{"level": level, "data": {"price": "1.10"}} for level in levels]


def test_bad_level():
    """An unknown level is the client's mistake in a request, and the app's in a log."""
    assert heard(Wire(build(chatter)), {LEVEL: "loud"})[1]["error"]["code"] == -32602
    wire = Wire(build(lambda args, ctx: ctx.log("warn", "Hm.")))
    assert wire.error("work")[0] == "internal"


def test_large_log(caplog):
    """A log message can't go around the output budget, and doesn't fail its call."""
    app = build(lambda args, ctx: ctx.log("info", "x" * 500), MCP_MAX_OUTPUT_BYTES=400)
    logs, reply = heard(Wire(app), {LEVEL: "info"})
    assert (logs, public_error_code(reply)) == ([], None)
    assert "MCP_MAX_OUTPUT_BYTES" in caplog.text


def test_error_in_stream():
    """Once the stream has begun, a failure travels in it."""
    wire = Wire(build(lambda args, ctx: ctx.progress(1) or 1 / 0))
    reports, reply = heard(wire, {"progressToken": 1})
    assert (len(reports), public_error_code(reply)) == (1, "internal")


def test_keep_alive():
    """After five quiet seconds the reply becomes a stream, with a sign of life."""
    go = threading.Event()

    with open_stream(build(lambda args, ctx: go.wait(PATIENCE))) as response:
        assert next(response.response) == b":\n\n"
        go.set()
        [reply] = messages_in(response.content_type, response.text)

    assert reply["result"]["structuredContent"] == {"value": True}


def test_slow_reader():
    """A handler that outruns its reader isn't held up, and only the newest is kept."""
    begun, peaks = threading.Event(), queue.Queue()

    def flood(args, ctx):
        ctx.progress(0)
        begun.wait(PATIENCE)
        tracemalloc.start()

        for n in range(1, 3001):
            ctx.progress(n, message="x" * 10_000)

        peaks.put(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    with open_stream(build(flood)) as response:
        begun.set()
        assert peaks.get(timeout=PATIENCE) < 5 << 20
        *reports, reply = messages_in(response.content_type, response.text)

    assert len(reports) < 120
    assert reports[-1]["params"]["progress"] == 3000
    assert public_error_code(reply) is None


def test_deadline_with_stalled_reader(clock):
    """A reader that has stopped can't put off the deadline."""
    woken = queue.Queue()

    def work(args, ctx):
        ctx.progress(1)
        clock.start()
        woken.put(ctx.signal.wait(3600))
        ctx.progress(2)

    with open_stream(build(work, timeout_ms=500)) as response:
        assert woken.get(timeout=PATIENCE) is True
        _, reply = messages_in(response.content_type, response.text)

    assert public_error_code(reply) == "timeout"


@pytest.mark.parametrize(("version", "cancelled"), [(MODERN, True), (LEGACY, False)])
def test_closed(version, cancelled):
    """Closing the stream cancels a modern call; an older one runs on."""
    woken = queue.Queue()

    def work(args, ctx):
        ctx.progress(1)
        woken.put(ctx.signal.wait(PATIENCE if cancelled else 0.2))

    open_stream(build(work), version).close()
    assert woken.get(timeout=PATIENCE) is cancelled
