"""Declaring task tools, and calling them from clients that can't follow a task."""

import subprocess
import sys
from datetime import date, timedelta

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_questpie_mcp import (
    ConfigurationError,
    Context,
    Grant,
    Principal,
    QuestpieMCP,
    ToolError,
    Workload,
)
from tests.support.apps import make_app
from tests.support.wire import LEGACY, Wire

from .app import SURE, TASKS, YES


@pytest.mark.parametrize(
    "options",
    [
        {"task": "optional"},
        {"task": 1},
        {"task": True, "timeout_ms": 86_400_001},
        {"task": False, "timeout_ms": 86_400_000},
        {"task": "required", "workload": {"capabilities": ["a"]}},
        {"task": True, "before_task": lambda: None},
        {"before_task": lambda args, ctx: None},
    ],
)
def test_bad_options(options):
    with pytest.raises(ConfigurationError):
        QuestpieMCP().tool("t", access=True, scopes=False, **options)(lambda a, c: {})


def test_tables_join_when_declared_before_init_app():
    mcp, app = QuestpieMCP(), Flask("app")
    mcp.tool("t", access=True, scopes=False, task=True)(lambda args, ctx: {})
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite://"
    db = SQLAlchemy(app)
    mcp.init_app(app)
    assert "mcp_tasks" in db.metadata.tables


def test_app_without_task_tools():
    app, mcp = make_app(MCP_TASK_TOOLS=True)
    client = Wire(app, capabilities=TASKS)
    assert "extensions" not in client.result("server/discover")["capabilities"]
    assert client.send("tasks/get", {"taskId": "a"})["error"]["code"] == -32601
    assert client.tools() == {}
    program = (
        "import sys, flask, flask_questpie_mcp as m; m.QuestpieMCP(flask.Flask('a'));"
        "sys.exit('flask_questpie_mcp.tasks' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ordinary_call_without_the_extension(new_site):
    """It is under MCP_TIMEOUT_MS. An older revision can't have the extension."""
    site = new_site(MCP_TIMEOUT_MS=20_000)
    remaining = lambda args, ctx: {"seconds": ctx.signal.remaining}  # noqa: E731
    site.tool("long", timeout_ms=86_400_000)(remaining)
    site.tool("only", task="required")(remaining)

    for client in (site.client(capabilities={}), site.client(version=LEGACY)):
        assert client.value("long")["seconds"] <= 20

    reply = site.client(capabilities={}).send("tools/call", {"name": "only"})
    assert reply["error"]["code"] == -32021
    assert "runs only as a task" in site.client(version=LEGACY).error("only")[1]

    client = site.client()
    task = client.wait(client.call("long")["taskId"])
    assert task["result"]["structuredContent"]["seconds"] > 86_000


def test_listening_needs_the_extension(new_site):
    client = new_site().client(capabilities={})
    reply = client.send("subscriptions/listen", {"notifications": {"taskIds": ["a"]}})
    assert reply["error"]["code"] == -32021


def test_command_and_workload_make_ordinary_calls(new_site):
    site = new_site(MCP_TASK_TOOLS=True)
    site.tool("job", workload={"capabilities": ["a"]})(lambda args, ctx: {"done": 1})
    result = site.app.test_cli_runner().invoke(args="mcp call job --user ann")
    assert '"done"' in result.stdout
    workload = Workload(
        envelope=None,
        authorize=lambda request: Grant(None),
        bind=lambda grant, tool: Principal("ann"),
    )
    port = site.mcp.workload_port(site.app, workload)
    assert port.call_custom_tool("job").structured_content == {"done": 1}
    assert site.sql("SELECT id FROM mcp_tasks") == []


def test_before_task(new_site):
    """It guards ordinary calls too, and the task keeps its answers."""
    site = new_site()

    def confirm(args, ctx):
        if ctx.ask("confirm", "Are you sure?", SURE).action != "accept":
            raise ToolError("Declined.")

    @site.tool(before_task=confirm)
    def job(args, ctx):
        return ctx.ask("confirm", "Are you sure?", SURE).data

    def call(client, answer):
        params = {"name": "job", "inputResponses": {"confirm": answer}}
        return client.result("tools/call", params)

    client = site.client()
    assert client.call("job")["resultType"] == "input_required"

    for each in (client, site.client(capabilities={"elicitation": {}})):
        assert call(each, {"action": "decline"})["isError"]

    assert site.sql("SELECT id FROM mcp_tasks") == []
    task = client.wait(call(client, YES)["taskId"])
    assert task["result"]["structuredContent"] == {"sure": True}


def test_arguments_from_a_signature_are_coerced_again(new_site):
    site = new_site()

    @site.tool()
    def next_day(day: date, ctx: Context, days: int = 1) -> str:
        return f"{day + timedelta(days)} for {ctx.user.id}"

    client = site.client()
    task_id = client.call("next_day", {"day": "2025-01-31", "days": "2"})["taskId"]
    assert "2025-02-02 for ann" in str(client.wait(task_id)["result"])
