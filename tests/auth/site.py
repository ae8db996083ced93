"""An app whose users log in with Flask-Login."""

from flask import session
from flask_login import current_user, login_user

from flask_questpie_mcp import authenticated, current_principal
from tests.support.apps import User, make_app


def make_site(**config):
    """Every id is a user's, but ``ghost``. The user ``banned`` is inactive."""
    app, mcp = make_app(
        login=lambda id: None if id == "ghost" else User(id),
        **{"MCP_ALLOW_ANONYMOUS": False} | config,
    )

    @app.get("/login/<id>")
    def login(id):
        login_user(User(id), remember=True, force=True)
        session["theme"] = "dark"
        return "Welcome."

    @mcp.tool(access=True, scopes=False)
    def who(args, ctx):
        assert current_principal() is ctx.principal
        return {
            "principal": ctx.principal and ctx.principal.id,
            "user": ctx.user and ctx.user.id,
            "current_user": current_user.get_id(),
        }

    mcp.tool("private", access=authenticated, scopes=False)(lambda args, ctx: {})
    return app, mcp


def everywhere(id):
    """What ``who`` gives when every way of asking agrees."""
    return {"principal": id, "user": id, "current_user": id}
