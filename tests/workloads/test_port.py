"""What a workload's port does when all goes well, and where its authority is from."""

import dataclasses
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import MappingProxyType

import gevent
import pytest
from flask import g, session
from flask_login import current_user, login_user

from flask_questpie_mcp import (
    Grant,
    Principal,
    Signal,
    ToolError,
    current_principal,
    public_error_code,
)
from tests.support.apps import User
from tests.support.wire import Wire

from .jobs import MARKER, READ, SEND, make_jobs, names

ANN = {"id": "ann", "mode": "user", "via": "workload"}


def test_authorizer_sees_frozen_facts():
    """It gets the envelope, the phase and the tool, and never the arguments."""
    jobs, seen = make_jobs(), []
    port = jobs.port(authorize=lambda request: seen.append(request) or Grant(1, "a"))
    names(port)
    port.call_custom_tool("send", {"to": "bob"})

    assert [(r.phase, r.tool.name, r.tool.intent) for r in seen] == [
        ("discovery", "whoami", "read"),
        ("discovery", "send", "effect"),
        ("call", "send", "effect"),
    ]
    assert vars(seen[-1]).keys() == {"envelope", "phase", "signal", "tool"}
    assert seen[-1].envelope == {"job": MARKER}
    assert dataclasses.asdict(seen[-1].tool) == {
        "kind": "custom",
        "name": "send",
        "operation": "execute",
        "intent": "effect",
        "transport": "workload",
        "capabilities": ("mail.send",),
        "handoff": "mail",
    }
    assert [(e.decision, e.attribution) for e in jobs.audited] == [("allowed", "a")] * 3

    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[-1].tool.intent = "read"


def test_arguments_may_be_any_mapping():
    """They are read as a dict would be."""
    port = make_jobs().port()
    sent = port.call_custom_tool("send", MappingProxyType({"to": "bob"}))
    assert sent.structured_content == {"sent": True}
    assert port.call_custom_tool("send", MappingProxyType({"to": 1})).is_error


def test_handoff_gets_the_call():
    """It wraps the handler, and knows the ids that the diagnostic has."""
    jobs, seen = make_jobs(), []
    port = jobs.port(handoff=lambda call: seen.append(call) or call.invoke())
    result = port.call_custom_tool("send", request_id="r-1")

    assert result.structured_content == {"sent": True}
    (call,), (diagnostic,) = seen, jobs.diagnostics
    assert (call.grant.context, call.capability) == (MARKER, "mail")
    assert call.request_id == diagnostic.request_id == "r-1"
    assert call.correlation_id == diagnostic.correlation_id
    assert (diagnostic.transport, diagnostic.operation) == ("workload", "send")

    with pytest.raises(RuntimeError, match="runs once"):
        call.invoke()


def test_handoff_may_invoke_from_another_thread():
    """The handler still has its request there."""
    jobs = make_jobs()

    @jobs.mcp.tool(access=True, scopes=False, workload=SEND)
    def where(args, ctx):
        return current_principal().id

    with ThreadPoolExecutor() as pool:
        port = jobs.port(handoff=lambda call: pool.submit(call.invoke).result())
        assert port.call_custom_tool("where").content[0].text == "ann"


def test_handoff_cannot_hide_a_failure():
    """Half-done work must not be committed as a success."""
    jobs = make_jobs()
    jobs.mcp.tool("crash", access=True, scopes=False, workload=SEND)(lambda a, c: 1 / 0)

    def swallow(call):
        try:
            call.invoke()
        except ZeroDivisionError:
            return "fine"

    result = jobs.port(handoff=swallow).call_custom_tool("crash")
    assert public_error_code(result) == "internal"


@pytest.mark.parametrize("place", ["thread", "greenlet"])
def test_runs_anywhere(place):
    """The port needs no app context."""
    port = make_jobs().port()

    if place == "greenlet":
        result = gevent.spawn(port.call_custom_tool, "whoami").get()
    else:
        with ThreadPoolExecutor() as pool:
            result = pool.submit(port.call_custom_tool, "whoami").result()

    assert result.structured_content == ANN


def test_takes_nothing_from_a_surrounding_request():
    """Not its user, its session or its ``g``; and it leaves them as they were."""
    jobs = make_jobs(login=User)

    @jobs.mcp.tool(access=True, scopes=False, workload=READ)
    def look(args, ctx):
        return [current_user.id, ctx.user.id, dict(session), g.get("tenant")]

    with jobs.app.test_request_context(headers={"Authorization": "Bearer root"}):
        login_user(User("root"))
        g.tenant = "outer"
        seen = jobs.port().call_custom_tool("look").structured_content
        denied = jobs.port(authorize=lambda request: None).call_custom_tool("look")
        assert (current_user.id, g.tenant) == ("root", "outer")

    assert seen == {"value": ["ann", "ann", {}, None]}
    assert public_error_code(denied) == "access_denied"


def add_delegate(jobs):
    @jobs.mcp.tool(access=True, scopes=False)
    def delegate(args, ctx):
        seen = []
        port = jobs.port(authorize=lambda r: seen.append(current_principal()))
        return {
            "allowed": jobs.port().call_custom_tool("whoami").structured_content,
            "denied": public_error_code(port.call_custom_tool("whoami")),
            "seen": seen,
        }


def test_takes_nothing_from_a_surrounding_call():
    """The authorizer doesn't even see the outer principal."""
    jobs = make_jobs()
    add_delegate(jobs)
    assert Wire(jobs.app, "root").value("delegate") == {
        "allowed": ANN,
        "denied": "access_denied",
        "seen": [None],
    }


def test_takes_nothing_from_maintenance():
    """A workload is always in user mode."""
    jobs = make_jobs(MCP_STDIO_TRUSTED_MAINTENANCE=True)
    add_delegate(jobs)
    line = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"delegate"}}'
    output = jobs.app.test_cli_runner().invoke(args=["mcp", "stdio"], input=line).stdout
    assert '"mode":"user","via":"workload"},"denied":"access_denied"' in output


def add_waiter(jobs):
    started = threading.Event()

    @jobs.mcp.tool(access=True, scopes=False, workload=READ)
    def wait(args, ctx):
        started.set()
        ctx.signal.wait(30)

    return started


def test_signal_cancels_a_running_call():
    """The consumer's signal reaches the handler's."""
    jobs, signal = make_jobs(), Signal()
    started = add_waiter(jobs)

    with ThreadPoolExecutor() as pool:
        call = pool.submit(jobs.port().call_custom_tool, "wait", {}, signal)
        assert started.wait(30)
        signal.cancel()
        assert public_error_code(call.result()) == "cancelled"


def test_cancelled_signal_starts_nothing():
    """Not even the authorizer; and a listing raises."""
    jobs, signal, asked = make_jobs(), Signal(), []
    port = jobs.port(authorize=asked.append)
    signal.cancel()

    with pytest.raises(ToolError) as raised:
        port.list_custom_tools(signal)

    assert raised.value.code == "cancelled"
    assert public_error_code(port.call_custom_tool("send", {}, signal)) == "cancelled"
    assert asked == []


@pytest.mark.parametrize(
    ("first", "second", "code"),
    [("a", "a", "busy"), ("a", "b", None), (None, None, None), ("ann", None, None)],
)
def test_equal_keys_share_a_bucket(first, second, code):
    """Whatever principal they run as, and apart from that principal's own calls."""
    jobs, signal = make_jobs(MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1), Signal()
    started = add_waiter(jobs)
    port = jobs.port(concurrency_key=first)

    with ThreadPoolExecutor() as pool:
        pool.submit(port.call_custom_tool, "wait", {}, signal)
        assert started.wait(30)
        same = port.call_custom_tool("whoami")
        other = jobs.port(concurrency_key=second).call_custom_tool("whoami")
        over_http = Wire(jobs.app, "ann").call("whoami")
        signal.cancel()

    assert public_error_code(same) == "busy"
    assert public_error_code(other) == code
    assert public_error_code(over_http) is None


def test_discovery_has_one_deadline():
    """Each tool gets what the earlier ones left."""
    jobs, signals = make_jobs(), []
    names(jobs.port(authorize=lambda request: signals.append(request.signal)))
    assert len(signals) == 2
    assert signals[0] is signals[1]


def test_discovery_keeps_the_catalog_limit():
    """It fails whole, and names the largest tools."""
    port = make_jobs(MCP_MAX_CATALOG_BYTES=300).port()

    with pytest.raises(
        ToolError, match=r"largest: send \(\d+ bytes\), whoami"
    ) as raised:
        port.list_custom_tools()

    assert raised.value.code == "output_too_large"


def test_each_tool_runs_as_its_own_principal():
    """Discovery carries no user from one tool to the next."""
    jobs = make_jobs(login=User)
    only_bob = {"access": lambda ctx: current_user.id == "bob", "scopes": False}

    for name in ("ann", "bob", "cy"):
        jobs.mcp.tool(name, workload=READ, **only_bob)(lambda args, ctx: None)

    port = jobs.port(bind=lambda grant, tool: Principal(tool.name))
    assert names(port) == ["whoami", "send", "bob"]


def test_disabled_tool_is_unknown():
    """Tool handles hold for workloads too."""
    jobs = make_jobs()
    jobs.mcp.get_tool("send").disable()
    assert names(jobs.port()) == ["whoami"]
    assert public_error_code(jobs.port().call_custom_tool("send")) == "access_denied"


def test_killed_caller_cancels_its_call():
    """Otherwise the call would commit with nobody to hear of it."""
    jobs, started, cancelled = make_jobs(), threading.Event(), Future()

    @jobs.mcp.tool(access=True, scopes=False, workload=READ)
    def wait(args, ctx):
        started.set()
        cancelled.set_result(ctx.signal.wait(20))

    caller = gevent.spawn(jobs.port().call_custom_tool, "wait")
    assert gevent.get_hub().threadpool.apply(started.wait, [30])
    caller.kill()
    assert cancelled.result(30)
