"""Tasks of callers who connected through the app's own sign-in."""

import threading

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import authenticated
from tests.signin.flows import Browser, Client
from tests.signin.site import create_site
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture
def app(sqlite_url):
    """Its one worker runs ``job``, which waits for ``app.resume`` or its signal."""
    app = create_site(
        sqlite_url, MCP_TASK_TOOLS=True, MCP_MAX_TASK_WORKERS=1, MCP_TASK_LEASE_MS=200
    )
    app.runs, app.resume = [], threading.Event()
    app.mcp.token_loader(lambda token: None)

    @app.mcp.tool(
        access=authenticated, scopes=False, task=True, timeout_ms=PATIENCE * 2000
    )
    def job(args, ctx):
        app.runs.append(ctx.user.id)

        while not (app.resume.is_set() or ctx.signal.wait(0.005)):
            pass

    return app


def start_two(app):
    client = Client(app)
    client.register()
    tokens = client.connect(Browser(app).log_in())

    for _ in range(2):
        client.call(tokens["access_token"], "job")

    eventually(lambda: app.runs)


def endings(app):
    with app.app_context():
        statement = sa.text("SELECT status, outcome FROM mcp_tasks WHERE slot IS NULL")
        rows = app.db.session.execute(statement).all()
        return len(rows) == 2 and rows


@pytest.mark.parametrize("ending", ["revoked", "expired"])
def test_ended_connection_stops_running_and_waiting_tasks(app, ending):
    start_two(app)

    with app.app_context():
        if ending == "revoked":
            app.mcp.revoke_connections("ann")
        else:
            app.db.session.execute(sa.text("UPDATE mcp_connections SET expires_at = 1"))
            app.db.session.commit()

    for status, outcome in eventually(lambda: endings(app)):
        assert status == "failed"
        assert "access_denied" in outcome

    assert app.runs == ["ann"]


def test_expired_access_token_stops_nothing(app):
    start_two(app)

    with app.app_context():
        app.db.session.execute(sa.text("UPDATE mcp_tokens SET expires_at = 1"))
        app.db.session.commit()

    app.resume.set()
    assert [status for status, _ in eventually(lambda: endings(app))] == [
        "completed"
    ] * 2


def test_pages_leave_out_the_polling_tools(app, caplog):
    """They only follow a task, whose own tool is the one to allow."""
    client, ann = Client(app), Browser(app).log_in()
    client.register()

    for url in (client.url(), "/mcp/connections"):
        page = ann.get(url)
        assert page.status_code == 200 and "mcp_task" not in page.text

    assert caplog.text == ""
