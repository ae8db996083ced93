"""A slow query outside the handler stops at the deadline too."""

import pytest
import sqlalchemy as sa
from flask import request

from flask_questpie_mcp import Principal
from tests.support.wire import text_of

from .site import DEADLINE_MS, Site, once_free
from .slow import SLOW


def slow_once(url, clock, place, **config):
    """Return a site with one permit, whose first request is slow in ``place``."""
    site = Site(url, MCP_MAX_CONCURRENCY=1, MCP_TIMEOUT_MS=DEADLINE_MS, **config)
    armed = []

    def query(here):
        if here == place and armed and "Mcp-Method" in request.headers:
            clock.start()
            site.db.session.execute(sa.text(SLOW[site.engine.dialect.name]))

        return True

    def hook(name):
        def run(passed=None):
            query(name)
            return passed if name == "after_request" else None

        getattr(site.app, name)(run)

    hook("before_request")
    hook("after_request")
    site.mcp.token_loader(
        lambda token: query("token_loader") and Principal(token, scopes=False)
    )
    site.mcp.user_loader(lambda principal: query("user_loader"))

    # Two rules: in a listing, the second query starts after the first was stopped.
    for name in ("first", "second"):
        rule = lambda ctx: ctx.user and query("rule")  # noqa: E731
        site.mcp.tool(name=name, description="Test.", access=rule, scopes=False)(
            lambda args, ctx: "done"
        )

    site.app.config["PROPAGATE_EXCEPTIONS"] = False
    site.wire.tools()
    armed.append(True)
    return site, armed.clear


def test_rule(database_url, clock):
    """The permit and the only connection come back."""
    site, disarm = slow_once(database_url, clock, "rule")
    assert site.wire.error("first")[0] == "timeout"
    disarm()
    clock.stop()
    assert text_of(once_free(site.wire, "first")) == "done"


@pytest.mark.parametrize(
    "place", ["rule", "token_loader", "user_loader", "before_request", "after_request"]
)
def test_loaders_and_hooks(sqlite_url, clock, place):
    """Inline, the call returns only because its query was stopped.

    Flask runs 'after_request' again for the error, so that query also starts late.
    """
    site, _ = slow_once(sqlite_url, clock, place, MCP_INLINE=True)
    assert site.wire.error("first")[0] == "timeout"


def test_listing(sqlite_url, clock):
    site, _ = slow_once(sqlite_url, clock, "rule", MCP_INLINE=True)
    error = site.wire.send("tools/list")["error"]
    assert error["data"]["questpie/error"]["code"] == "timeout"
