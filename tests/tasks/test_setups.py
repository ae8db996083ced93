"""Tasks in apps that are set up in other ways."""

import asyncio
import sys

import pytest
import sqlalchemy as sa
from flask_login import LoginManager
from mcp import Client, StdioServerParameters, stdio_client
from sqlalchemy.orm import scoped_session, sessionmaker

from flask_questpie_mcp import Principal
from tests.support.apps import bare_app, make_app
from tests.support.servers import ROOT

from .app import TASKS, TaskWire, details, environment


@pytest.mark.parametrize("wrap", [scoped_session, lambda maker: maker])
def test_plain_sqlalchemy_with_one_connection(sqlite_url, wrap):
    """No step holds one connection while it waits for another."""
    engine = sa.create_engine(sqlite_url, pool_size=1, max_overflow=0, pool_timeout=2)
    app, mcp = make_app(db_session=wrap(sessionmaker(engine)))
    queued = []
    mcp.task_runner(queued.append)
    mcp.metadata.create_all(engine)

    def query(ctx):
        return ctx.db_session.scalar(sa.select(1)) == 1

    mcp.tool("job", access=query, scopes=False, task=True)(lambda a, ctx: query(ctx))
    client = TaskWire(app, "ann", capabilities=TASKS)
    first, second = (client.call("job")["taskId"] for _ in range(2))
    client.cancel(second)

    with app.app_context():
        mcp.run_task(first)

    assert client.get(first)["result"]["structuredContent"] == {"value": True}
    assert engine.pool.checkedout() == 0


def test_missing_tables_name_the_command(sqlite_url, caplog):
    app, mcp = make_app(db_session=sessionmaker(sa.create_engine(sqlite_url)))
    mcp.tool("job", access=True, scopes=False, task=True)(lambda args, ctx: {})
    assert TaskWire(app, capabilities=TASKS).error("job")[0] == "internal"
    assert "flask mcp init-db" in caplog.text


def test_other_bind_fails_to_commit(new_site, tmp_path):
    """Whichever bind commits first, the task doesn't claim to have completed."""
    site = new_site(queue=True, SQLALCHEMY_BINDS={"other": f"sqlite:///{tmp_path}/b"})
    commits = []

    def fail_the_second(connection):
        commits.append(connection)

        if len(commits) == 2:
            connection.invalidate()
            raise RuntimeError

    @site.tool()
    def job(args, ctx):
        for engine in site.db.engines.values():
            connection = site.db.session.connection(bind_arguments={"bind": engine})
            sa.event.listen(connection, "commit", fail_the_second)

    task_id = site.client().call("job")["taskId"]
    site.run()
    task = site.client().get(task_id)
    assert task["status"] == "failed"
    assert details(task)["mayHaveCommitted"]


def test_claims_reach_the_user_loader(tmp_path):
    """The loader may refuse a run by them."""
    app, mcp = bare_app(instance_path=tmp_path)
    LoginManager(app)
    queued, live = [], {7}
    mcp.task_runner(queued.append)
    mcp.token_loader(lambda t: Principal("a", scopes=False, claims={"id": 7, "raw": t}))
    mcp.user_loader(lambda principal: "a" if principal.claims["id"] in live else None)
    mcp.tool("job", access=True, scopes=False, task=True)(lambda args, ctx: {})
    client = TaskWire(app, "a-secret", capabilities=TASKS)
    task_id = client.call("job")["taskId"]
    assert b"a-secret" not in (tmp_path / "mcp.sqlite").read_bytes()
    live.clear()

    with app.app_context():
        mcp.run_task(task_id)

    live.add(7)
    assert details(client.get(task_id))["code"] == "access_denied"


@pytest.mark.interop
def test_stdio(new_site, sqlite_url):
    site = new_site()
    server = StdioServerParameters(
        command=sys.executable,
        args="-m flask --app tests.tasks.app mcp stdio --user ann".split(),
        env=environment(sqlite_url, MCP_TASK_TOOLS=True),
        cwd=ROOT,
    )

    async def use():
        async with Client(stdio_client(server)) as client:
            result = await client.call_tool("add_note", {"text": "note"})

            while task_id := result.structured_content.get("taskId"):
                result = await client.call_tool("mcp_task_get", {"taskId": task_id})

            return result.structured_content

    assert asyncio.run(use()) == {"author": "ann"}
    assert site.notes() == ["note"]
