"""A notes app with passwordless test users, and sign-in on."""

import os

from flask import redirect, request, session
from flask_login import login_user
from flask_wtf import CSRFProtect

from flask_questpie_mcp import authenticated
from tests.support.apps import User, bare_app, create_all

ORIGIN = "https://notes.example"
SIGN_IN = {"SECRET_KEY": "test", "MCP_SIGN_IN": True, "MCP_PUBLIC_URL": f"{ORIGIN}/mcp"}
READ, WRITE, DELETE = (f"collections:notes:{v}" for v in ("read", "write", "delete"))
#: What the pages offer. A command may also give the broad ones.
OFFERED = [DELETE, READ, WRITE]
SCOPES = [*OFFERED, "collections:read", "collections:write"]
STRICT_CSP = "default-src 'none'; style-src 'self'; form-action 'self'; base-uri 'none'"

_LOGIN_FORM = "<form method=post><input name=name><button>Log in</button></form>"


def create_site(database="sqlite://", *, create_tables=True, **config):
    """Return the app, with ``mcp``, ``db``, ``Note`` and ``users`` as attributes."""
    usual = SIGN_IN | {
        "MCP_COLLECTIONS": {"notes": ["list", "create", "update", "delete"]}
    }
    users = {name: User(name) for name in ("ann", "bob")}
    app, mcp = bare_app("Notes", database=database, login=users.get, **usual | config)
    app.login_manager.login_view = "login"
    db = app.db

    class Note(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        text = db.Column(db.String(100))
        owner = db.Column(db.String(20))

    @app.route("/login", methods=["GET", "POST"])
    def login():
        if request.method == "GET":
            return _LOGIN_FORM

        session.clear()
        login_user(app.users[request.form["name"]], fresh="stale" not in request.form)
        return redirect(request.args.get("next", "/login"))

    app.mcp, app.Note, app.users = mcp, Note, users
    mcp.collection(
        "notes",
        Note,
        fields=["id", "text"],
        writable=["text"],
        assign=lambda ctx: {"owner": ctx.user.id},
        access=lambda ctx: ctx.user is not None and {"owner": ctx.user.id},
    )

    @mcp.tool(access=authenticated, scopes=False, read_only=True)
    def whoami(args, ctx):
        """Say who is calling."""
        scopes, client = sorted(ctx.principal.scopes), ctx.principal.client_id
        return {"user": ctx.user.name, "scopes": scopes, "client": client}

    if create_tables:
        create_all(app)

    return app


def harden(app):
    """Add ``CSRFProtect`` and a strict CSP, after the extension."""
    CSRFProtect(app).exempt(app.view_functions["login"])

    @app.after_request
    def set_policy(response):
        response.headers["Content-Security-Policy"] = STRICT_CSP
        return response

    return app


def create_worker():
    """The app of one worker, of several that share only a database."""
    env = os.environ
    return create_site(env["DATABASE"], create_tables=False, MCP_PUBLIC_URL=env["URL"])
