"""A site with one ordinary route, and tools that can hold a server's thread."""

import os

from flask_questpie_mcp import authenticated
from tests.support.apps import bare_app, load_token


def create_app(**config):
    app, mcp = bare_app(SECRET_KEY="test", MCP_STORAGE_URI="memory://", **config)
    mcp.token_loader(load_token)
    tool = mcp.tool(access=authenticated, scopes=False)

    @app.get("/")
    def index():
        return {"pid": os.getpid()}

    @tool
    def small(args, ctx):
        return "ok"

    @tool
    def large(args, ctx):
        return "x" * 1_000_000

    @tool
    def large_after_a_log(args, ctx):
        ctx.log("error", "The reply is now a stream.")
        return "x" * 1_000_000

    @tool
    def large_log(args, ctx):
        ctx.log("error", "x" * 1_000_000)

    @tool
    def slow(args, ctx):
        ctx.log("error", "It has begun.")
        ctx.signal.wait()

    @tool
    def confirm(args, ctx):
        return ctx.ask("sure", "Sure?", {}).action

    return app
