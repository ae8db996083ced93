"""Links for each way that a caller is known, and for the commands."""

from flask import session
from werkzeug.datastructures import FileStorage

from flask_questpie_mcp import Principal
from tests.cli.running import invoke
from tests.signin.flows import Browser, Client
from tests.signin.site import create_site
from tests.support.apps import OPEN
from tests.support.wire import Wire

from .app import add_invoices


def fetch(app, url):
    return app.test_client().get(url, buffered=True)


def test_a_connections_link_ends_with_it(dispose_engines):
    """It runs as the connection's user, with no login of its own."""
    app = create_site(MCP_ROUTES=["report"])
    mcp = app.mcp

    @app.get("/report")
    @mcp.expose(result="link", **OPEN)
    def report():
        return mcp.context().user.name

    (client := Client(app)).register()
    token = client.connect(Browser(app).log_in())["access_token"]
    url = client.call(token, "report").json["result"]["structuredContent"]["url"]
    assert fetch(app, url).text == "ann"

    with app.app_context():
        mcp.revoke_connections("ann")

    assert fetch(app, url).status_code == 403


def test_a_logins_link_has_its_session(make):
    """The one who opens it gets no cookie."""
    add_invoices(app := make(), 2)
    app.mcp.principal_loader(lambda: Principal(session["user"]))
    wire = Wire(app)

    with wire.http.session_transaction() as own:
        own["user"] = "ann"

    response = fetch(app, wire.value("invoices_export")["url"])
    assert (response.text.count("\n"), "Set-Cookie" in response.headers) == (3, False)


def test_a_task_takes_an_upload(make):
    """It reads the file when it runs."""
    app, queued = make(MCP_TASK_TOOLS=True), []
    app.mcp.task_runner(queued.append)

    @app.mcp.tool(task=True, **OPEN)
    def load(file: FileStorage):
        return {"text": file.read().decode()}

    made = (wire := Wire(app, "ann")).value("mcp_upload", {"filename": "a"})
    app.test_client().put(made["url"], data=b"late", buffered=True)
    task = wire.value("load", {"file": {"upload": made["upload"]}})

    with app.app_context():
        app.mcp.run_task(*queued)

    assert wire.value("mcp_task_get", {"taskId": task["taskId"]}) == {"text": "late"}


def test_a_commands_link_is_served_by_the_site(make):
    """So is that of a client on stdio."""
    add_invoices(app := make(MCP_HTTP=False), 2)
    output = invoke(app, "call", "invoices_export", "--user", "ann").out
    url = output[output.index("http://") :].partition('"')[0]
    assert fetch(app, url).text.count("\n") == 3
