"""A call is a request: the app's hooks run around it, and may refuse it."""

import json

import pytest
from flask import Response, abort, g, redirect, request, session

from flask_questpie_mcp import ToolError, public_error_code
from tests.support.apps import OPEN, make_app
from tests.support.wire import Wire, message, validate


def over_http(app):
    return Wire(app, "ann").send("tools/call", {"name": "work"})


def over_stdio(app):
    line = json.dumps(message("tools/call", {"name": "work"}))
    run = app.test_cli_runner().invoke(args="mcp stdio --user ann", input=line)
    assert run.exit_code == 0, run.output
    return validate(json.loads(run.stdout), "tools/call", "2026-07-28")


@pytest.fixture(params=[over_http, over_stdio])
def call(request):
    return request.param


def build(**config):
    app, mcp = make_app(**config)
    steps = []

    @mcp.tool(**OPEN)
    def work(args, ctx):
        steps.append("handler")
        session["calls"] = session.get("calls", 0) + 1
        return {"tenant": g.get("tenant"), "calls": session["calls"]}

    return app, steps


@pytest.mark.parametrize("inline", [False, True])
def test_order(call, inline):
    """Each hook runs once, in Flask's order, and the handler has what they set up."""
    app, steps = build(MCP_INLINE=inline)

    @app.before_request
    def before():
        steps.append(f"before {request.endpoint}")
        g.tenant = "acme"

    app.after_request(lambda response: steps.append("after") or response)
    app.teardown_request(lambda error: steps.append("teardown"))
    app.teardown_appcontext(lambda error: g.get("tenant") and steps.append("app"))
    assert call(app)["result"]["structuredContent"]["tenant"] == "acme"
    assert steps == ["before mcp.endpoint", "handler", "after", "teardown", "app"]


ANSWERS = [
    (lambda: abort(403), 403, "access_denied"),
    (lambda: redirect("/login", 303), 303, "access_denied"),
    (lambda: "Back soon.", 200, "access_denied"),
    (lambda: ("Slow down.", 429), 429, "busy"),
]


@pytest.mark.parametrize(("hook", "status", "code"), ANSWERS)
def test_answer(hook, status, code):
    """A hook's answer refuses the call: as it is on HTTP, and as a code on stdio."""
    app, steps = build()
    app.before_request(hook)
    sent = message("tools/call", {"name": "work"}, version="2025-11-25")
    assert app.test_client().post("/mcp", json=sent).status_code == status
    assert public_error_code(over_stdio(app)) == code
    assert not steps


def test_tool_error(call):
    """A hook can tell the model why, with ``ToolError``."""
    app, steps = build()

    @app.before_request
    def refuse():
        raise ToolError("The account is frozen.", "access_denied")

    result = call(app)["result"]
    assert result["content"][0]["text"] == "The account is frozen."
    assert (public_error_code(result), steps) == ("access_denied", [])


def test_crash(call, caplog):
    """A hook that crashes fails the call, and the app's error page is not sent."""
    app, steps = build(TESTING=False)
    app.before_request(lambda: {}["hunter2"])
    app.errorhandler(Exception)(lambda error: (repr(error), 500))
    reply = call(app)
    assert (public_error_code(reply), steps) == ("internal", [])
    assert "hunter2" not in str(reply)
    assert reply["result"]["_meta"]["questpie/error"]["correlationId"] in caplog.text


def test_propagated():
    """What Flask propagates is raised to the server, and costs no permit."""
    app, _ = build(MCP_MAX_CONCURRENCY=1)
    torn_down = []
    app.before_request(lambda: {}["tenant"])
    app.teardown_request(torn_down.append)

    for _ in range(2):
        with pytest.raises(KeyError, match="tenant"):
            over_http(app)

    assert [type(error) for error in torn_down] == [KeyError, KeyError]
    assert public_error_code(over_stdio(app)) == "internal"


def test_response_hook():
    """Headers that the app adds to its responses are on the endpoint's too."""
    app, _ = build()

    @app.after_request
    def harden(response):
        response.headers["X-Frame-Options"] = "DENY"
        return response

    wire = Wire(app)
    wire.value("work")
    assert wire.response.headers["X-Frame-Options"] == "DENY"


def test_hook_asks_to_be_called_on_close():
    app, steps = build()

    @app.after_request
    def after(response):
        response.call_on_close(lambda: steps.append("closed"))
        return response

    Wire(app).value("work")
    assert steps == ["handler", "closed"]


@pytest.mark.parametrize("name", ["Location", "Content-Location"])
def test_hook_adds_a_location(name):
    """Werkzeug makes a URI of it, as for any other response."""
    app, _ = build()
    app.after_request(lambda response: response.headers.set(name, "/€") or response)
    wire = Wire(app)
    wire.value("work")
    assert wire.response.headers[name] == "/%E2%82%AC"


def test_hook_replaces_the_body():
    """It may be any iterable that Werkzeug takes, even one of strings."""
    app, _ = build()

    @app.after_request
    def after(response):
        response.response = iter(
            [response.get_data(as_text=True).replace("null", "1234")]
        )
        return response

    assert Wire(app).value("work")["tenant"] == 1234


def test_response_class():
    """Hooks get a response of the app's own class."""
    app, _ = build()
    app.response_class, seen = type("Own", (Response,), {}), []
    app.after_request(lambda response: seen.append(type(response)) or response)
    Wire(app).value("work")
    assert seen == [app.response_class]


def test_hook_reads_the_body(call):
    """A hook may read the message, and the call still has it."""
    app, steps = build()
    app.before_request(lambda: steps.append(request.json["method"]))
    assert "structuredContent" in call(app)["result"]
    assert steps == ["tools/call", "handler"]


def test_no_session_on_stdio():
    """Nothing that one stdio call leaves in the session reaches the next."""
    app, _ = build()
    lines = [json.dumps(message("tools/call", {"name": "work"})) for _ in range(3)]
    run = app.test_cli_runner().invoke(
        args="mcp stdio --user ann", input="\n".join(lines)
    )
    results = [json.loads(line)["result"] for line in run.stdout.splitlines()]
    assert [result["structuredContent"]["calls"] for result in results] == [1, 1, 1]
