"""An app that uses every one of the tables, and that format 1's release can run."""

from flask import request
from flask_login import UserMixin, login_user

from flask_questpie_mcp import authenticated
from tests.signin.flows import Browser, Client
from tests.signin.site import ORIGIN, SIGN_IN
from tests.support.apps import bare_app

BATCH = {
    "steps": [{"collection": "notes", "operation": "create", "data": {"text": "once"}}],
    "idempotency_key": "key",
}


def create_site(url, name="Notes", **config):
    """Task ids collect in ``app.queued``. Nothing is created in the database."""
    usual = SIGN_IN | {
        "MCP_AUDIT": True,
        "MCP_BATCH_WRITES": True,
        "MCP_TASK_TOOLS": True,
        "MCP_COLLECTIONS": {"notes": ["list", "create"]},
    }
    app, mcp = bare_app(
        name, database=url, login=lambda id: db.session.get(User, id), **usual | config
    )
    db = app.db

    class User(UserMixin, db.Model):
        id = db.Column(db.String(20), primary_key=True)
        password_hash = db.Column(db.String(20))

    class Note(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        text = db.Column(db.String(100))

    @app.post("/login")
    def login():
        login_user(db.session.get(User, request.form["name"]))
        return ""

    app.mcp, app.User, app.Note, app.queued = mcp, User, Note, []
    mcp.collection("notes", Note, fields=["id", "text"], writable=["text"], access=True)
    mcp.task_runner(app.queued.append)

    @mcp.tool(access=authenticated, scopes=False, read_only=True)
    def whoami(args, ctx):
        return {"user": ctx.user.id}

    @mcp.tool(access=authenticated, scopes=False, task=True)
    def report(args, ctx):
        return {"user": ctx.user.id, "host": request.host}

    return app


def create_own_tables(app):
    with app.app_context():
        app.User.__table__.create(app.db.engine)
        app.Note.__table__.create(app.db.engine)
        app.db.session.add(app.User(id="ann", password_hash="first"))
        app.db.session.commit()


def connect(app, origin=ORIGIN):
    """Return a client, and the tokens that Ann has given it."""
    client = Client(app, origin)
    client.register()
    return client, client.connect(Browser(app, origin).log_in())


def activity(browser):
    """How many audit records the connections page shows."""
    return len(browser.connections().all("li", **{"class": "mcp-activity"}))


def value(client, token, name, arguments=None):
    result = client.call(token, name, arguments).json["result"]
    assert not result.get("isError"), result
    return result["structuredContent"]


def run_task(app, task_id):
    with app.app_context():
        app.mcp.run_task(task_id)
