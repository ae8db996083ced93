"""``confirm`` on each kind of tool, by form and by link."""

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import Grant, Principal, Workload
from flask_questpie_mcp.db.tables import audit
from tests.collections.batching import WRITE, update
from tests.collections.blog import Post
from tests.support.apps import OPEN, make_app
from tests.support.waiting import eventually
from tests.support.wire import Wire, message, text_of

from .office import SIGN_IN, Person, link_of, serve_office

CALLS = {
    "posts_update": {"id": 1, "data": {"views": 6}},
    WRITE: {"steps": [update(1, views=6)]},
    "by_tool": {"id": 1},
    "by_route": {"id": 1},
    "by_task": {"id": 1},
}
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


def views(site):
    return site.sql(sa.select(Post.views).where(Post.id == 1))[0][0]


def answer(wire, name, arguments, response):
    params = {"name": name, "arguments": arguments}
    asked = wire.result("tools/call", params)
    params |= {"inputResponses": {"confirm": response}}
    result = wire.result("tools/call", params | {"requestState": asked["requestState"]})
    return asked["inputRequests"]["confirm"]["params"], result


def finished(wire, started):
    def get():
        task = wire.result("tasks/get", {"taskId": started["taskId"]})
        return task["status"] != "working" and task

    return eventually(get)


@pytest.mark.parametrize("name", CALLS)
def test_failed_call_leaves_its_approval(office, name):
    def hook(row, operation, ctx):
        assert not office.fails

    serve_office(office, posts={"before_write": hook})
    agent = office.wire()
    assert "Asks the user for approval" in agent.tools()[name]["description"]
    Person(office.app).decide(link_of(agent.call(name, CALLS[name])))
    office.fails = True
    assert agent.error(name, CALLS[name])[0] in ("internal", "conflict")
    office.fails = False
    assert views(office) == 5 and agent.value(name, CALLS[name]) and views(office) == 6
    assert link_of(agent.call(name, CALLS[name]))


@pytest.mark.parametrize("name", CALLS)
def test_form_needs_a_true_boolean(office, name):
    wire = Wire(office.app, "1", capabilities={"elicitation": {}})

    def send(**content):
        return answer(wire, name, CALLS[name], {"action": "accept", "content": content})

    form, result = send()
    assert form["requestedSchema"]["required"] == ["confirm"]
    assert "default" not in form["requestedSchema"]["properties"]["confirm"]
    assert result["resultType"] == "input_required"
    assert "did not confirm" in text_of(send(confirm=False)[1]) and views(office) == 5
    assert not send(confirm=True)[1].get("isError") and views(office) == 6


@pytest.mark.parametrize("action", ["cancel", "decline"])
def test_form_that_nobody_saw_leads_to_the_link(office, ann, action):
    wire = Wire(office.app, "1", capabilities={"elicitation": {}})
    form, result = answer(
        wire, "by_tool", {"note": "a\nb", "id": 1}, {"action": action}
    )
    assert form["message"] == 'Run Add a view?\n  id: 1\n  note: "a\\nb"'
    assert "If they said no, stop" in text_of(result)
    ann.decide(link_of(result))
    assert wire.value("by_tool", {"id": 1, "note": "a\nb"}) and views(office) == 6


def test_task_is_approved_before_it_starts(office, ann):
    """Its run doesn't ask again, and gives the approval back if it fails."""
    wire = Wire(office.app, "1", capabilities=TASKS)
    ann.decide(link_of(wire.call("by_task", {"id": 1})))
    office.fails = True
    finished(wire, wire.call("by_task", {"id": 1}))
    office.fails = False
    assert finished(wire, wire.call("by_task", {"id": 1}))["status"] == "completed"
    assert views(office) == 6 and link_of(wire.call("by_task", {"id": 1}))
    done = sa.select(audit.c.approved_by).where(audit.c.outcome == "ok")
    assert office.sql(done) == [("1",)]


def test_handler_that_rolls_back_and_goes_on(office):
    mcp = serve_office(office)
    mcp.tool("retry", confirm=True, **OPEN)(lambda args, ctx: ctx.db_session.rollback())
    Person(office.app).decide(link_of(office.wire().call("retry")))
    assert not office.wire().call("retry").get("isError")
    assert link_of(office.wire().call("retry"))


@pytest.mark.parametrize("read_only", [False, True])
def test_app_with_no_database(tmp_path, read_only):
    from tests.collections.site import from_header

    app, mcp = make_app(instance_path=tmp_path, SERVER_NAME="127.0.0.1", **SIGN_IN)
    mcp.principal_loader(from_header)
    sent = []

    @mcp.tool(confirm=True, read_only=read_only, **OPEN)
    def send(to: str):
        sent.append(to)

    Person(app).decide(link_of(Wire(app, "1").call("send", {"to": "bob"})))
    Wire(app, "1").call("send", {"to": "bob"})
    assert link_of(Wire(app, "1").call("send", {"to": "bob"})) and sent == ["bob"]


def test_bad_arguments_fail_without_asking(office):
    for name in ("by_tool", "by_route"):
        assert office.wire().error(name, {"id": "x"})[0] == "invalid_input"


@pytest.mark.parametrize("name", ["posts_update", WRITE])
def test_workloads_handoff_is_refused(office, name):
    """No record is read outside the handoff, nobody is asked, and nothing changes."""
    policy = {"capabilities": ["posts"], "handoff": "editor"}
    release = {"posts": {"operations": ["get", "update"], "workload": policy}}
    handed = []
    workload = Workload(
        envelope="job",
        authorize=lambda request: Grant(None),
        bind=lambda grant, tool: Principal("1"),
        handoff=lambda call: handed.append(call) or call.invoke(),
    )
    server = serve_office(office, release=release).workload_server(office.app, workload)
    sent = message("tools/call", {"name": name, "arguments": CALLS[name]})

    with office.statements() as seen:
        result = server.handle(sent)["result"]

    assert result["isError"] and "outside the workload's handoff" in text_of(result)
    assert not handed and not [sql for sql in seen if "FROM posts" in sql]
    assert views(office) == 5 and Person(office.app).waiting() == []


def test_no_way_to_ask(office):
    """An anonymous caller, or an app without sign-in, gets a result that says why."""
    result = office.wire(None).call("by_tool", {"id": 1})
    assert result["isError"] and "app's own users" in text_of(result)
    serve_office(office, MCP_SIGN_IN=False)
    result = office.wire().call("by_tool", {"id": 1})
    assert result["isError"] and "MCP_SIGN_IN" in text_of(result) and views(office) == 5
