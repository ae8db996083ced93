"""An app that trusts an issuer."""

from flask import Flask

from flask_questpie_mcp import QuestpieMCP, authenticated
from tests.support.issuer import RESOURCE
from tests.support.wire import Wire


def protected_app(issuer, app=None, **config):
    app = app or Flask("protected")
    app.config.update(TESTING=True, SECRET_KEY="test", MCP_PUBLIC_URL=RESOURCE)
    app.config.update({"MCP_OAUTH_ISSUER": issuer.url} | config)
    mcp = QuestpieMCP(app)

    @mcp.tool(access=authenticated, scopes=False)
    def whoami(args, ctx):
        who = ctx.principal
        return {"id": who.id, "scopes": sorted(who.scopes), "client": who.client_id}

    return app, mcp


def respond(app, token, tool="whoami"):
    """The HTTP response to a call."""
    wire = Wire(app, token)
    wire.send("tools/call", {"name": tool})
    return wire.response


def status(app, token):
    return respond(app, token).status_code
