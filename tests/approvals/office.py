"""The two writers' blog with sign-in on, and a person who follows approval links."""

import os
import re

from flask_questpie_mcp import Principal
from tests.collections.batching import serve_batches
from tests.collections.blog import Post
from tests.collections.site import Site
from tests.signin.flows import Page
from tests.support.apps import OPEN

ORIGIN = "http://127.0.0.1"
SIGN_IN = {"MCP_SIGN_IN": True, "MCP_PUBLIC_URL": f"{ORIGIN}/mcp", "MCP_AUDIT": True}
EVERY_WRITE = ["create", "update", "delete"]


def serve_office(site, *, posts=None, tools=None, **config):
    """Serve the blog, with a tool of each kind that adds a view to a post.

    A token is ``user``, ``user/client`` or ``user/client/tenant``.
    """
    mcp = serve_batches(
        site,
        posts={"confirm": EVERY_WRITE} | (posts or {}),
        **SIGN_IN | {"SERVER_NAME": "127.0.0.1", "MCP_ROUTES": ["by_route"]} | config,
    )
    options = OPEN | {"confirm": True} | (tools or {})
    site.fails = False

    @mcp.token_loader
    def load_token(token):
        id, client, tenant = [*token.split("/"), None, None][:3]
        return Principal(id, scopes=False, client_id=client, tenant=tenant)

    def add_view(session, id):
        post = session.get(Post, id)
        post.views = Post.views + 1
        session.flush()

        if site.fails:
            raise RuntimeError

        return {"id": id}

    @mcp.tool(title="Add a view", **options)
    def by_tool(id: int, ctx, note: str = ""):
        return add_view(ctx.db_session, id)

    @mcp.tool(task=True, **options)
    def by_task(id: int, ctx):
        return add_view(ctx.db_session, id)

    @site.app.post("/posts/<int:id>/views")
    @mcp.expose(**options)
    def by_route(id):
        if site.fails:
            return {"message": "Not now."}, 409

        with site.sessions.begin() as session:
            return add_view(session, id)

    return mcp


def create_worker():
    site = Site(os.environ["DATABASE"])
    serve_office(site, SERVER_NAME=None)
    return site.app


def link_of(result):
    """Return the link of a call that must be waiting for approval."""
    error = result["_meta"]["questpie/error"]
    assert error["code"] == "approval_required", result
    assert f"\n{error['url']}\n" in result["content"][0]["text"]
    return error["url"]


class Person:
    """A logged-in user at a browser."""

    def __init__(self, app, id="1"):
        self.http = app.test_client()
        self.http.environ_base["HTTP_X_USER"] = id

    def get(self, url):
        return self.http.get(url)

    def read(self, url):
        """Return the words on a page that can be decided."""
        assert (response := self.get(url)).status_code == 200, response.text
        return " ".join(re.sub("<[^>]*>", " ", response.text).split())

    def form(self, url, decision="approve"):
        assert (response := self.get(url)).status_code == 200, response.text
        return {"csrf_token": Page(response.text).csrf_token, "decision": decision}

    def decide(self, url, decision="approve"):
        response = self.http.post(url, data=self.form(url, decision))
        assert response.status_code == 303, response.text

    def waiting(self):
        links = Page(self.get(f"{ORIGIN}/mcp/connections").text).all("a")
        return [each["href"] for each in links if "/approvals/" in each["href"]]
