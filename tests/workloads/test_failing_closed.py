"""Every way in which the consumer's functions can go wrong, in both phases."""

import sys
import threading

import gevent
import pytest
from flask import abort, g

from flask_questpie_mcp import Grant, Principal, ToolError, public_error_code

from .jobs import MARKER, READ, decisions, make_jobs, names


def raising(error):
    def function(*args):
        raise error

    return function


async def coroutine(*args):
    return Grant(MARKER)


def generator(*args):
    yield Grant(MARKER)


BROKEN = {
    "not callable": MARKER,
    "wrong signature": lambda: None,
    "raises": raising(RuntimeError(MARKER)),
    "raises ToolError": raising(ToolError(MARKER)),
    "raises gevent.Timeout": raising(gevent.Timeout()),
    "aborts": lambda *args: abort(404, MARKER),
    "exits": lambda *args: sys.exit(MARKER),
    "async": coroutine,
    "generator": generator,
}
MALFORMED = {
    "missing": None,
    "None": lambda *args: None,
    "True": lambda *args: True,
    "text": lambda *args: MARKER,
    "dict": lambda *args: {"context": MARKER, "id": "ann"},
}
CASES = {
    **{f"authorize {k}": ("authorize", f) for k, f in (BROKEN | MALFORMED).items()},
    **{f"bind {k}": ("bind", f) for k, f in (BROKEN | MALFORMED).items()},
    **{f"audit {k}": ("audit", f) for k, f in BROKEN.items()},
    "authorize gives a Principal": ("authorize", lambda request: Principal("ann")),
    "bind gives the Grant": ("bind", lambda grant, tool: grant),
}


def assert_silent(jobs, *results):
    assert MARKER not in repr([results, jobs.diagnostics])


@pytest.mark.parametrize(("step", "function"), CASES.values(), ids=CASES)
def test_broken_step_denies(step, function):
    """The tool is hidden, and a call reads exactly like one to an unknown tool."""
    jobs = make_jobs()
    port = jobs.port(**{step: function})
    assert names(port) == []

    denied = port.call_custom_tool("send", {"to": MARKER})
    assert public_error_code(denied) == "access_denied"
    assert denied.content == port.call_custom_tool("nothing").content
    assert jobs.ran == []
    assert_silent(jobs, denied)

    if step != "audit":
        reason = {"authorize": "authorizer", "bind": "binder"}[step]
        assert decisions(jobs) == [
            ("discovery", "whoami", "denied", reason),
            ("discovery", "send", "denied", reason),
            ("call", "send", "denied", reason),
        ]


@pytest.mark.parametrize("audit", [None, lambda event: False, lambda event: MARKER])
def test_audit_is_optional_and_has_no_say(audit):
    """A sink only listens: it may be left out, and what it returns means nothing."""
    port = make_jobs().port(audit=audit)
    assert names(port) == ["whoami", "send"]
    assert not port.call_custom_tool("send").is_error


@pytest.mark.parametrize("handoff", [None, MARKER])
def test_missing_handoff_denies_only_its_tools(handoff):
    """A tool that names a handoff never runs without one."""
    jobs = make_jobs()
    port = jobs.port(handoff=handoff)
    assert names(port) == ["whoami"]
    assert public_error_code(port.call_custom_tool("send")) == "access_denied"
    assert decisions(jobs)[-1] == ("call", "send", "denied", "handoff")
    assert jobs.ran == []


HANDOFFS = {k: f for k, f in (BROKEN | MALFORMED).items() if callable(f)}
del HANDOFFS["raises ToolError"], HANDOFFS["aborts"]


@pytest.mark.parametrize("handoff", HANDOFFS.values(), ids=HANDOFFS)
def test_broken_handoff_is_internal(handoff):
    """Discovery never runs a handoff, and its result is checked like a handler's."""
    jobs = make_jobs()
    port = jobs.port(handoff=handoff)
    assert names(port) == ["whoami", "send"]

    result = port.call_custom_tool("send", {"to": MARKER})
    assert public_error_code(result) == "internal"
    assert jobs.ran == []
    assert_silent(jobs, result)


@pytest.mark.parametrize("phase", ["discovery", "call"])
@pytest.mark.parametrize("step", ["authorize", "bind", "audit", "handoff"])
def test_hanging_step_times_out(clock, step, phase):
    """The caller is answered while the step hangs, and the handler never runs."""
    jobs = make_jobs(MCP_TIMEOUT_MS=300)
    release, ended = threading.Event(), threading.Event()
    working = getattr(jobs.workload(), step)
    jobs.app.teardown_request(lambda error: ended.set() if release.is_set() else None)

    def hang(*args):
        clock.start()
        release.wait(30)
        return working(*args)

    port = jobs.port(**{step: hang})

    if phase == "call":
        outcome = port.call_custom_tool("send")
    elif step == "handoff":
        assert names(port) == ["whoami", "send"]
        return
    else:
        with pytest.raises(ToolError) as raised:
            port.list_custom_tools()

        outcome = raised.value

    release.set()
    assert public_error_code(outcome) == "timeout"
    assert ended.wait(30)
    assert jobs.ran == []
    assert_silent(jobs, outcome)


def test_revoked_between_discovery_and_call():
    """Nothing that discovery allowed is remembered."""
    jobs = make_jobs()
    grants = [Grant("job")]
    port = jobs.port(authorize=lambda request: grants[0])
    assert "whoami" in names(port)
    assert not port.call_custom_tool("whoami").is_error

    grants[0] = None
    assert public_error_code(port.call_custom_tool("whoami")) == "access_denied"
    assert jobs.ran == ["whoami"]


def test_tool_must_opt_in():
    """A tool open to all is closed to workloads, and the authorizer isn't asked."""
    jobs = make_jobs()
    result = jobs.port().call_custom_tool("private")
    assert public_error_code(result) == "access_denied"
    assert jobs.ran == jobs.audited == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"access": lambda ctx: False, "scopes": False}, "rule"),
        ({"access": lambda ctx: 1 / 0, "scopes": False}, "rule"),
        ({"access": True, "scopes": "admin"}, "scopes"),
    ],
)
def test_rules_and_scopes_still_apply(options, reason):
    """The audit has the final decision, not the authorizer's."""
    jobs = make_jobs()
    jobs.mcp.tool("guarded", workload=READ, **options)(lambda args, ctx: "ran")
    port = jobs.port(bind=lambda grant, tool: Principal("ann", scopes=["other"]))
    assert "guarded" not in names(port)
    assert public_error_code(port.call_custom_tool("guarded")) == "access_denied"
    assert decisions(jobs)[-2:] == [
        ("discovery", "guarded", "denied", reason),
        ("call", "guarded", "denied", reason),
    ]


@pytest.mark.parametrize("loader", [lambda who: None, raising(OSError(MARKER))])
def test_missing_user_denies(loader):
    """A principal whose user can't be loaded is refused."""
    jobs = make_jobs()
    jobs.mcp.user_loader(loader)
    port = jobs.port()
    assert names(port) == []
    assert public_error_code(port.call_custom_tool("whoami")) == "access_denied"
    assert decisions(jobs)[-1] == ("call", "whoami", "denied", "user")


def test_hook_refusal_denies():
    """The app's hooks run for workloads, and what they refuse is audited."""
    jobs = make_jobs()
    jobs.app.before_request(lambda: (MARKER, 403))
    port = jobs.port()
    assert names(port) == []

    denied = port.call_custom_tool("whoami")
    assert denied.content == port.call_custom_tool("nothing").content
    assert decisions(jobs)[-1] == ("call", "whoami", "denied", "request")
    assert len(jobs.audited) == 3


def test_denied_workload_runs_no_hook():
    """Only teardown runs, and the denial stands even if that counts on a hook."""
    jobs, ran = make_jobs(), []
    jobs.app.before_request(lambda: ran.append("before"))
    jobs.app.after_request(lambda response: ran.append("after") or response)
    jobs.app.teardown_request(lambda error: ran.append("teardown") or g.started)
    result = jobs.port(authorize=lambda request: None).call_custom_tool("whoami")
    assert public_error_code(result) == "access_denied"
    assert ran == ["teardown"]


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit])
def test_raising_hook_is_internal(kind):
    """Even under TESTING, a port reports an exception and doesn't raise it."""
    jobs = make_jobs()
    jobs.app.before_request(raising(kind(MARKER)))
    result = jobs.port().call_custom_tool("whoami")
    assert public_error_code(result) == "internal"
    assert decisions(jobs) == [("call", "whoami", "denied", "request")]
    assert_silent(jobs, result)


def test_marker_reaches_no_error_or_diagnostic():
    """Not from the envelope, grant, attribution, token, arguments or exception."""
    jobs = make_jobs()

    @jobs.mcp.tool(access=True, scopes=False, workload=READ)
    def crash(args, ctx):
        raise RuntimeError(MARKER, ctx.principal.claims)

    token = Principal("job", client_id="runner", claims={"token": MARKER})
    port = jobs.port(bind=lambda grant, tool: token)
    results = [
        port.call_custom_tool("crash"),
        port.call_custom_tool("send", {"to": [MARKER]}),
        port.call_custom_tool("send", {"to": MARKER * 10_000}),
        port.call_custom_tool("send", {"to": object()}),
        port.call_custom_tool(MARKER),
    ]
    assert list(map(public_error_code, results)) == [
        "internal",
        "invalid_input",
        "input_too_large",
        "invalid_input",
        "access_denied",
    ]
    assert_silent(jobs, results, jobs.audited, jobs.workload())
    first = jobs.diagnostics[0]
    assert (first.principal_id, first.client_id) == ("job", "runner")
