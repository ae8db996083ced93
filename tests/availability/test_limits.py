"""Every call counts against the rate limit, and a refusal names its limit."""

import pytest
from marshmallow import fields

from flask_questpie_mcp import Grant, Principal, Workload, public_error_code
from tests.support.apps import OPEN, make_app
from tests.support.wire import Wire


def completion(name):
    return {
        "ref": {"type": "ref/prompt", "name": name},
        "argument": {"name": "a", "value": ""},
    }


@pytest.mark.parametrize("name", ["open", "denied", "scoped", "unknown"])
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("tools/call", lambda name: {"name": name}),
        ("prompts/get", lambda name: {"name": name}),
        ("resources/read", lambda name: {"uri": f"note://{name}"}),
        ("completion/complete", completion),
    ],
)
def test_a_call_counts_once_whether_it_is_allowed_denied_or_unknown(
    method, params, name
):
    app, mcp = make_app(MCP_RATE_LIMIT="2/hour")
    declared = {
        "open": OPEN,
        "denied": OPEN | {"access": lambda ctx: False},
        "scoped": OPEN | {"scopes": "admin"},
    }
    form = {"arguments": {"a": fields.String()}, "complete": {"a": lambda p, c: []}}

    for each, access in declared.items():
        mcp.tool(each, **access)(lambda args, ctx: "ok")
        mcp.prompt(each, **access, **form)(lambda args, ctx: "ok")
        mcp.resource(f"note://{each}", name=each, **access)(lambda args, ctx: "ok")

    client = Wire(app, "ann|")
    codes = [public_error_code(client.send(method, params(name))) for _ in range(3)]
    assert [code == "busy" for code in codes] == [False, False, True]


@pytest.mark.parametrize("name", ["open", "refused", "unknown"])
def test_a_workloads_calls_count_alike_too(name):
    app, mcp = make_app(MCP_RATE_LIMIT="2/hour")

    for each in ("open", "refused"):
        mcp.tool(each, **OPEN, workload={"capabilities": ["run"]})(lambda a, c: "ok")

    workload = Workload(
        envelope={},
        authorize=lambda request: Grant(None) if request.tool.name == "open" else None,
        bind=lambda grant, tool: Principal("robot"),
    )
    port = mcp.workload_port(app, workload)
    codes = [public_error_code(port.call_custom_tool(name)) for _ in range(3)]
    assert [code == "busy" for code in codes] == [False, False, True]


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"MCP_MAX_CONCURRENCY": 1}, "at most 1 calls at once"),
        ({"MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 1}, "1 calls running"),
        ({"MCP_RATE_LIMIT": "1/hour"}, "1/hour"),
    ],
)
def test_busy_names_the_limit_and_what_to_do(config, limit):
    app, mcp = make_app(**config)

    @mcp.tool(**OPEN)
    def nested(args, ctx):
        return Wire(app, "ann").error("nested")

    code, text = Wire(app, "ann").value("nested")["value"]
    assert code == "busy"
    assert limit in text and f"({next(iter(config))})" in text
    assert "Try again" in text or "Retry in" in text


@pytest.mark.parametrize(
    ("timeout_ms", "limit"),
    [(None, "0.05 s (MCP_TIMEOUT_MS)"), (20, "0.02 s (this tool's timeout_ms)")],
)
def test_timeout_names_the_limit_and_what_to_do(timeout_ms, limit):
    app, mcp = make_app(MCP_TIMEOUT_MS=50)
    mcp.tool("slow", **OPEN, timeout_ms=timeout_ms)(lambda a, ctx: ctx.signal.wait())
    code, text = Wire(app).error("slow")
    assert code == "timeout"
    assert limit in text and "Ask for less" in text
