"""One caller leaves permits for the others, and agents leave threads for the site."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

from flask_questpie_mcp import public_error_code
from flask_questpie_mcp.concurrency import FairSemaphore
from tests.server.test_deadlines import Gate
from tests.store.remote import Remote
from tests.support.apps import OPEN, load_token, make_app
from tests.support.waiting import eventually
from tests.support.wire import LEGACY, Wire

from .app import create_app
from .site import PATIENCE, serve_site, visit
from .test_unread_replies import code_for, start


@pytest.mark.parametrize(("pool", "share"), [(1, 1), (2, 1), (3, 1), (6, 3), (15, 8)])
@pytest.mark.parametrize("timeout_ms", [None, 300], ids=["running", "timed out"])
def test_a_caller_leaves_a_permit_whatever_the_pool(
    stack, clock, sqlite_pool, pool, share, timeout_ms
):
    gate = Gate(timeout_ms, db_session=sqlite_pool(pool))
    stack.enter_context(gate.pool)
    stack.callback(gate.opened.set)
    calls = [gate.occupy("ann") for _ in range(share)]
    clock.start()

    if timeout_ms:
        assert {public_error_code(each.result()) for each in calls} == {"timeout"}

    assert (gate.code("ann"), gate.code("bob")) == ("busy", None)


@pytest.fixture
def sqlite_pool(tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    return lambda size: sessionmaker(create_engine(url, pool_size=size, max_overflow=0))


def test_unread_replies_leave_a_permit():
    app = create_app(MCP_MAX_CONCURRENCY=2)

    with start(app, "large"):
        assert (code_for(app, "ann"), code_for(app, "bob")) == ("busy", None)


def test_a_slow_rule_counts_and_hides_nothing(stack):
    """Over its share, a caller is ``busy`` for a hidden name as for an unknown one."""
    gate = Gate(MCP_MAX_CONCURRENCY=2)
    stack.enter_context(gate.pool)
    stack.callback(gate.opened.set)
    slow = {"access": lambda ctx: gate.hold({}, ctx) == {}, "scopes": False}
    gate.mcp.tool("guarded", **slow)(lambda args, ctx: {})
    gate.mcp.tool("hidden", access=False, scopes=False)(lambda args, ctx: {})
    gate.pool.submit(Wire(gate.app, "ann").call, "guarded")
    gate.entered.get(timeout=PATIENCE)

    for name in ("hidden", "unknown"):
        reply = Wire(gate.app, "ann").send("tools/call", {"name": name})
        assert public_error_code(reply) == "busy"

    assert gate.code("bob") is None


@pytest.mark.parametrize("intruder", ["ann", "bad"])
def test_a_request_that_will_be_refused_makes_nobody_busy(monkeypatch, intruder):
    """It has the last permit while its token is checked, so the next one waits."""
    monkeypatch.setattr(FairSemaphore, "GRACE_SECONDS", PATIENCE)
    app, mcp = make_app(MCP_MAX_CONCURRENCY=2)
    checking, checked = queue.Queue(), threading.Event()
    mcp.tool("small", **OPEN)(lambda args, ctx: {})

    @mcp.token_loader
    def load_slowly(token):
        if token.endswith("!"):
            checking.put(token)
            checked.wait(PATIENCE)

        return load_token(token.rstrip("!"))

    @mcp.tool(**OPEN)
    def first(args, ctx):
        calls = app.extensions["questpie_mcp"].calls.get()

        with ThreadPoolExecutor() as pool:
            refused = pool.submit(Wire(app, f"{intruder}!").send, "tools/list")
            checking.get(timeout=PATIENCE)
            other = pool.submit(code_for, app, "bob")
            eventually(lambda: calls._waiting or other.done())
            checked.set()
            return {"refused": "error" in refused.result(), "other": other.result()}

    assert Wire(app, "ann").value("first") == {"refused": True, "other": None}


def test_only_so_many_requests_wait(monkeypatch):
    """Each holds a thread meanwhile, so a flood is refused without waiting."""
    monkeypatch.setattr(FairSemaphore, "GRACE_SECONDS", PATIENCE)
    permits = FairSemaphore()
    unclaimed = permits.acquire(1)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(permits.acquire, 1, max_waiting=1)
        eventually(lambda: permits._waiting)
        assert permits.acquire(1, max_waiting=1) is None
        unclaimed()
        assert first.result() is not None


def slow_calls(stack, server, user, count):
    """Start calls that run until their deadline, and return how many were let in."""
    client = stack.enter_context(Remote([server], user, LEGACY))
    return sum(client.call("slow").streams for _ in range(count))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("kind", "options", "admitted"),
    [("gthread", ["--threads=8"], [5, 1, 0]), ("waitress", [], [8, 4, 0])],
)
def test_calls_fit_the_servers_threads(stack, kind, options, admitted):
    server = stack.enter_context(serve_site(kind, *options))
    users = ("ann", "bob", "cy")
    assert [slow_calls(stack, server, user, 8) for user in users] == admitted
    assert visit(server)


@pytest.mark.integration
def test_calls_and_streams_share_the_threads(stack):
    server = stack.enter_context(serve_site("gthread", "--threads=8"))
    ann = stack.enter_context(Remote([server], "ann"))
    ann.listen()
    ann.initialize()
    assert ann.http("GET").streams
    assert [slow_calls(stack, server, user, 8) for user in ("ann", "bob")] == [3, 1]
    assert ann.cancel(1) == 202
    assert visit(server)


@pytest.mark.integration
def test_a_limit_that_is_set_wins_over_the_threads(stack):
    config = {"MCP_MAX_CONCURRENCY": 4, "MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 4}
    server = stack.enter_context(serve_site("gthread", "--threads=4", **config))
    assert slow_calls(stack, server, "ann", 4) == 4
