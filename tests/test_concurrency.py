"""Workers in a process that gevent has patched."""

import subprocess
import sys
from textwrap import dedent

from tests.support.servers import ROOT

SETUP = """
from gevent import monkey
monkey.patch_all()

import atexit
import logging

import gevent
from flask import g
from gevent.event import Event
from tests.support.apps import make_app
from tests.support.wire import Wire

# As it exits, logging takes a lock to forget each handler. With gevent 24.2 and
# greenlet 3.5 that prints a traceback in any patched program, so forget them first.
atexit.register(logging._handlerList.clear)

app, mcp = make_app(MCP_TIMEOUT_MS=10_000, MCP_MAX_CONCURRENCY=2)
workers, signals, started, finish = [], [], Event(), Event()

@mcp.tool(access=True, scopes=False)
def visit(args, ctx):
    workers.append(gevent.getcurrent())
    return {"first": g.setdefault("caller", ctx.principal.id)}

@mcp.tool(access=True, scopes=False)
def linger(args, ctx):
    signals.append(ctx.signal)
    started.set()
    return {"finished": finish.wait(10)}
"""


def run(program):
    command = [sys.executable, "-c", SETUP + dedent(program)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr.decode()) == (0, "")


def test_reuse():
    """A greenlet serves call after call, each afresh, and is replaced if killed."""
    run("""
        for name in "ann", "bob":
            assert Wire(app, name).value("visit") == {"first": name}

        assert workers[0] is workers[1]
        workers[0].kill()
        assert Wire(app, "eve").value("visit") == {"first": "eve"}
    """)


def test_burst():
    """Calls that never wait don't overlap, so more than the limit can come at once."""
    run("""
        calls = [gevent.spawn(Wire(app, "ann").value, "visit") for _ in range(20)]
        assert [call.get() for call in calls] == [{"first": "ann"}] * 20
    """)


def test_waiting_call_lets_others_by():
    """Each caller gets its own reply, in whatever order the calls end."""
    run("""
        slow = gevent.spawn(Wire(app, "ann").value, "linger")
        started.wait()
        assert Wire(app, "bob").value("visit") == {"first": "bob"}
        assert not slow.ready()
        finish.set()
        assert slow.get() == {"finished": True}
    """)


def test_caller_killed_as_it_gives_way():
    """Its call is cancelled, and the worker goes on to serve others."""
    run("""
        caller = gevent.spawn(Wire(app, "ann").value, "linger")
        # Queued now, this comes before the loop would resume the caller.
        gevent.get_hub().loop.run_callback(caller.throw)
        caller.join()
        assert signals[0].cancelled
        finish.set()

        for name in "bob", "eve":
            assert Wire(app, name).value("visit") == {"first": name}
    """)
