"""Deadlines and permits, within one process."""

import contextvars
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import gevent
import pytest
from flask import g
from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

from flask_questpie_mcp import Signal, ToolError, public_error_code
from tests.support.apps import OPEN, make_app
from tests.support.waiting import PATIENCE
from tests.support.wire import Wire


class Gate:
    """An app whose tool ``hold`` ignores its deadline until it is let go."""

    def __init__(self, timeout_ms=None, **config):
        self.app, self.mcp = make_app(**config)
        self.entered = queue.Queue()
        self.opened = threading.Event()
        self.pool = ThreadPoolExecutor(70)
        self.mcp.tool("hold", **OPEN, timeout_ms=timeout_ms)(self.hold)
        self.mcp.tool("quick", **OPEN)(lambda args, ctx: {})

    def hold(self, args, ctx):
        self.entered.put(ctx.signal)
        self.opened.wait(PATIENCE)
        return {}

    def occupy(self, token):
        """Start a call, and give its future once the handler runs."""
        future = self.pool.submit(Wire(self.app, token).call, "hold")
        self.entered.get(timeout=PATIENCE)
        return future

    def code(self, token=None):
        return public_error_code(Wire(self.app, token).call("quick"))

    def wait_until_free(self, token=None):
        """Nothing tells a caller when stuck work ends, but a call that gets in."""
        for _ in range(PATIENCE * 100):
            if self.code(token) is None:
                return

            gevent.sleep(0.01)

        pytest.fail("The permit never came back.")


@pytest.fixture
def gate():
    with ExitStack() as stack:

        def make(**options):
            gate = Gate(**options)
            stack.enter_context(gate.pool)
            stack.callback(gate.opened.set)
            return gate

        yield make


@pytest.mark.parametrize(
    "limit", ["MCP_MAX_CONCURRENCY", "MCP_MAX_CONCURRENCY_PER_PRINCIPAL"]
)
def test_overrun(gate, clock, limit):
    """Overrunning work is answered ``timeout``, and keeps its permit to its end."""
    gate = gate(timeout_ms=300, **{limit: 1})
    call = gate.pool.submit(Wire(gate.app, "ann").error, "hold")
    signal = gate.entered.get(timeout=PATIENCE)
    clock.start()
    assert call.result()[0] == "timeout"
    assert (signal.cancelled, signal.remaining) == (True, 0)
    assert gate.code("ann") == "busy"
    assert public_error_code(Wire(gate.app, "ann").send("tools/list")) == "busy"
    gate.opened.set()
    gate.wait_until_free("ann")


def test_teardown_waits(gate, clock):
    """After a timeout the request stays whole, and is torn down once, when it ends."""
    gate = gate(timeout_ms=300, MCP_MAX_CONCURRENCY=1)
    torn_down = []
    gate.app.before_request(lambda: setattr(g, "late", not gate.opened.is_set()))
    gate.app.teardown_request(lambda error: g.late and torn_down.append(error))
    call = gate.occupy(None)
    clock.start()
    assert public_error_code(call.result()) == "timeout"
    assert torn_down == []
    gate.opened.set()
    gate.wait_until_free()
    assert torn_down == [None]


def test_slow_hook(gate):
    """The deadline covers the app's hooks, and a handler never starts after it."""
    gate = gate(timeout_ms=50, MCP_MAX_CONCURRENCY=1)
    gate.app.before_request(lambda: gate.opened.wait(PATIENCE) and None)
    assert Wire(gate.app).error("hold")[0] == "timeout"
    gate.opened.set()
    gate.wait_until_free()
    assert gate.entered.empty()


def test_late_crash(gate, caplog):
    """A request that fails after its caller was answered is still logged."""
    gate = gate(timeout_ms=50, MCP_MAX_CONCURRENCY=1)
    errors = [KeyError("late")]

    @gate.app.teardown_request
    def fail(error):
        if gate.opened.wait(PATIENCE) and errors:
            raise errors.pop()

    assert Wire(gate.app).error("hold")[0] == "timeout"
    gate.opened.set()
    gate.wait_until_free()
    assert "KeyError: 'late'" in caplog.text


@pytest.mark.parametrize(
    ("default", "own", "seconds"),
    [(None, None, 30), (20_000, None, 20), (20_000, 10_000, 10), (20_000, 90_000, 90)],
)
def test_remaining(default, own, seconds):
    """A tool's own ``timeout_ms`` replaces the default, up or down."""
    app, mcp = make_app(MCP_TIMEOUT_MS=default)
    mcp.tool("left", **OPEN, timeout_ms=own)(lambda args, ctx: ctx.signal.remaining)
    assert seconds - 9 < Wire(app).value("left")["value"] <= seconds


def test_waiting_handler(gate, clock):
    """``signal.wait`` wakes at the deadline, and ``check`` then raises ``timeout``."""
    gate = gate()

    @gate.mcp.tool(**OPEN, timeout_ms=300)
    def patient(args, ctx):
        clock.start()
        woken = ctx.signal.wait(3600)

        with pytest.raises(ToolError) as caught:
            ctx.signal.check()

        gate.entered.put((woken, caught.value.code))

    assert Wire(gate.app).error("patient")[0] == "timeout"
    assert gate.entered.get(timeout=PATIENCE) == (True, "timeout")


def test_signal():
    """A signal of one's own has no deadline, and wakes every waiter when cancelled."""
    signal = Signal()
    assert (signal.wait(0.001), signal.remaining, signal.check()) == (False, None, None)

    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(signal.wait, PATIENCE) for _ in range(3)]
        signal.cancel()

    assert all(waiter.result() for waiter in waiters)

    with pytest.raises(ToolError) as caught:
        signal.check()

    assert caught.value.code == "cancelled"


def test_principal_limit(gate):
    """A principal has eight calls at once, whichever tokens it uses."""
    gate = gate()
    running = [gate.occupy(f"ann|{n}") for n in range(8)]
    assert (gate.code("ann"), gate.code("bob"), gate.code()) == ("busy", None, None)
    gate.opened.set()
    assert [public_error_code(each.result()) for each in running] == [None] * 8
    assert gate.code("ann") is None


def test_anonymous_bucket(gate):
    """Anonymous callers are counted by their address."""
    gate = gate(MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1)
    gate.occupy(None)
    assert (gate.code(), gate.code("127.0.0.1")) == ("busy", None)
    elsewhere = Wire(gate.app)
    elsewhere.http.environ_base["REMOTE_ADDR"] = "203.0.113.9"
    assert elsewhere.value("quick") == {}


@pytest.mark.parametrize(("pool", "permits"), [(None, 64), (15, 10), (1, 2)])
def test_process_limit(gate, tmp_path, pool, permits):
    """A process has 64 permits, or two thirds of its pool, and at least two."""
    url = f"sqlite:///{tmp_path}/db"
    maker = pool and sessionmaker(create_engine(url, pool_size=pool, max_overflow=0))
    gate = gate(db_session=maker)

    for n in range(permits):
        gate.occupy(f"user{n}")

    assert gate.code("another") == "busy"


@pytest.mark.parametrize(("limit", "warned"), [(14, False), (15, True)])
def test_pool_warning(tmp_path, caplog, limit, warned):
    """A limit that could take the whole pool logs a warning."""
    maker = sessionmaker(create_engine(f"sqlite:///{tmp_path}/db"))
    Wire(make_app(db_session=maker, MCP_MAX_CONCURRENCY=limit)[0]).tools()
    assert ("the database pool holds 15" in caplog.text) == warned


def test_shared_by_transports(gate):
    """A permit that an HTTP call holds is not there for a stdio one."""
    gate = gate(MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1)
    gate.occupy("ann")
    line = '{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}'
    run = gate.app.test_cli_runner().invoke(args="mcp stdio --user ann", input=line)
    assert '"code":"busy"' in run.stdout


def test_no_threads(gate, monkeypatch):
    """When the system has no thread to give, a call is busy, and later ones run."""
    gate = gate(timeout_ms=1, MCP_MAX_CONCURRENCY=1024)
    gate.app.before_request(lambda: gate.opened.wait(PATIENCE) and None)

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)

        # The idle workers of earlier calls are used up first.
        while (code := Wire(gate.app).error("hold")[0]) == "timeout":
            pass

    assert code == "busy"
    gate.opened.set()
    assert gate.code() is None


def test_sequential():
    """With one permit, a caller who waits for each reply is never busy."""
    app, mcp = make_app(MCP_MAX_CONCURRENCY=1)
    workers = set()

    @mcp.tool(**OPEN)
    def work(args, ctx):
        workers.add(threading.current_thread())
        return {}

    wire = Wire(app, "ann")

    for _ in range(150):
        assert wire.value("work") == {}
        assert wire.error("work", {"extra": 1})[0] == "invalid_input"

    assert len(workers) < 10
    assert all(worker.daemon for worker in workers)


def test_context_variables():
    """A handler reads its caller's context variables, and changes only its own copy."""
    app, mcp = make_app()
    trace = contextvars.ContextVar("trace")
    mcp.tool("swap", **OPEN)(lambda args, ctx: trace.set("inner").old_value)
    trace.set("outer")
    assert Wire(app).call("swap")["content"][0]["text"] == trace.get() == "outer"


def test_unpatched_greenlets(gate, clock):
    """Greenlets wait for their calls side by side, though nothing is patched."""
    limits = {"MCP_MAX_CONCURRENCY": 3, "MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 3}
    gate = gate(**limits)
    both_inside, all_inside = threading.Barrier(2), threading.Barrier(3, clock.start)
    gate.mcp.tool("meet", **OPEN)(lambda args, ctx: both_inside.wait(PATIENCE))

    @gate.mcp.tool(**OPEN, timeout_ms=300)
    def stay(args, ctx):
        all_inside.wait(PATIENCE)
        gate.opened.wait(PATIENCE)

    def call_all(name, count):
        calls = [gevent.spawn(Wire(gate.app).call, name) for _ in range(count)]
        return [public_error_code(each.get(timeout=PATIENCE)) for each in calls]

    assert call_all("meet", 2) == [None, None]
    assert call_all("stay", 4) == ["timeout", "timeout", "timeout", "busy"]
    gate.opened.set()
    gate.wait_until_free()


def test_inline():
    """``MCP_INLINE`` runs a handler on its caller's thread, and times it afterwards."""
    app, mcp = make_app(MCP_INLINE=True, MCP_MAX_CONCURRENCY=1)
    mcp.tool("thread", **OPEN)(lambda args, ctx: str(threading.get_ident()))
    mcp.tool("slow", **OPEN, timeout_ms=50)(lambda args, ctx: ctx.signal.wait())
    wire = Wire(app)
    assert wire.error("slow")[0] == "timeout"
    assert wire.call("thread")["content"][0]["text"] == str(threading.get_ident())
