"""An app that trusts an issuer."""

from flask_questpie_mcp import authenticated
from tests.support.apps import bare_app
from tests.support.issuer import RESOURCE
from tests.support.wire import Wire


def protected_app(issuer, **options):
    usual = {"MCP_PUBLIC_URL": RESOURCE, "MCP_OAUTH_ISSUER": issuer.url}
    app, mcp = bare_app("protected", TESTING=True, SECRET_KEY="test", **usual | options)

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
