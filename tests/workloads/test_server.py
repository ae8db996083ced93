"""A workload's MCP server."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from flask_questpie_mcp import (
    Grant,
    authenticated,
    current_principal,
    public_error_code,
)
from tests.support.wire import LEGACY, MODERN, message, validate

from .jobs import READ, SEND, make_jobs, names
from .test_port import ANN, add_waiter


def send(server, method, params=None, version=MODERN):
    reply = server.handle(message(method, params, version=version))
    return validate(reply, method, version)


def call(server, name, **arguments):
    return send(server, "tools/call", {"name": name, "arguments": arguments})


@pytest.fixture
def jobs(tmp_path):
    jobs = make_jobs(
        database=f"sqlite:///{tmp_path}/notes.db",
        MCP_COLLECTIONS={
            "notes": {
                "operations": ["list", "create", "delete"],
                "workload": {"list": READ, "create": SEND},
            }
        },
        MCP_ROUTES=["report"],
        MCP_RESOURCES={"collections": ["notes"]},
    )
    app, mcp, db = jobs.app, jobs.mcp, jobs.app.db

    class Note(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        owner = db.Column(db.String(20))

    mcp.collection(
        "notes",
        Note,
        fields=["id", "owner"],
        assign=lambda ctx: {"owner": ctx.principal.id},
        access=lambda ctx: Note.owner == ctx.principal.id,
    )
    mcp.prompt("greet", access=True, scopes=False)(lambda args, ctx: "Hello.")

    @app.get("/report")
    @mcp.expose(access=authenticated, read_only=True, workload=READ)
    def report():
        return {"for": current_principal().id}

    with app.app_context():
        db.create_all()
        db.session.add(Note(owner="bob"))
        db.session.commit()
        engine = db.engine

    yield jobs
    engine.dispose()


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_serves_every_kind_that_opts_in(jobs, version):
    """The port has only the custom ones."""
    facts = []
    server = jobs.server(authorize=lambda r: facts.append(r.tool) or Grant(1))
    tools = send(server, "tools/list", version=version)["result"]["tools"]

    assert [(t.name, t.kind, t.operation, t.intent) for t in facts] == [
        ("notes_list", "collection", "list", "read"),
        ("notes_create", "collection", "create", "effect"),
        ("report", "route", "execute", "read"),
        ("whoami", "custom", "execute", "read"),
        ("send", "custom", "execute", "effect"),
    ]
    assert [tool["name"] for tool in tools] == [tool.name for tool in facts]
    assert names(jobs.port()) == ["whoami", "send"]
    assert public_error_code(jobs.port().call_custom_tool("report")) == "access_denied"


def test_generated_tools_run_as_the_bound_principal(jobs):
    """Under their row rules, and through their handoff."""
    handed = []
    server = jobs.server(handoff=lambda c: handed.append(c.tool.name) or c.invoke())
    call(server, "notes_create", data={})
    listed = call(server, "notes_list")["result"]["structuredContent"]

    assert listed["docs"] == [{"id": 2, "owner": "ann"}]
    assert handed == ["notes_create"]
    assert call(server, "report")["result"]["structuredContent"] == {"for": "ann"}
    assert public_error_code(call(server, "notes_delete", id=2)) == "access_denied"


def test_failed_handoff_stores_nothing(jobs):
    """The commit comes after the handoff has returned."""
    server = jobs.server(handoff=lambda call: [call.invoke(), 1 / 0])
    assert public_error_code(call(server, "notes_create", data={})) == "internal"
    assert call(server, "notes_list")["result"]["structuredContent"]["docs"] == []


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("prompts/list", {}),
        ("prompts/get", {"name": "greet"}),
        ("resources/list", {}),
        ("resources/read", {"uri": "questpie://schema/collections"}),
        ("subscriptions/listen", {"notifications": {}}),
    ],
)
def test_serves_nothing_but_tools(jobs, method, params):
    """Prompts and resources are neither advertised nor found."""
    server = jobs.server()
    advertised = send(server, "server/discover")["result"]["capabilities"]
    assert advertised.keys() == {"tools", "logging"}
    assert send(server, method, params)["error"]["code"] == -32601


@pytest.mark.parametrize("sent", [[], "text", {"id": 1}, {"id": object()}])
def test_malformed_message(sent):
    """It gets a JSON-RPC error."""
    assert make_jobs().server().handle(sent)["error"]["code"] == -32600


def test_cancelled_by_notification():
    """``handle`` may be called from several threads."""
    jobs = make_jobs()
    started, server = add_waiter(jobs), jobs.server()
    cancel = {"method": "notifications/cancelled", "params": {"requestId": 7}}

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(
            server.handle, message("tools/call", {"name": "wait"}, id=7)
        )
        assert started.wait(30)
        assert server.handle({"jsonrpc": "2.0", **cancel}) is None
        assert public_error_code(reply.result()) == "cancelled"


def test_serves_stdio():
    """What the audit sink prints stays out of the protocol."""
    sent = [
        message("initialize", {"protocolVersion": LEGACY}, version=LEGACY, id=1),
        message("tools/call", {"name": "whoami"}, version=LEGACY, id=2),
        message("tools/call", {"name": "private"}, id=3),
    ]
    done = subprocess.run(
        [sys.executable, "-m", "tests.workloads.jobs"],
        input="\n".join(map(json.dumps, sent)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    replies = {each["id"]: each for each in map(json.loads, done.stdout.splitlines())}

    assert replies[1]["result"]["capabilities"]["tools"] == {}
    assert replies[2]["result"]["structuredContent"] == ANN
    assert public_error_code(replies[3]) == "access_denied"
    assert "decision='allowed'" in done.stderr
