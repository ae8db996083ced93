"""A workload is authorized for each single tool that a shared tool or a batch runs."""

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import Grant, Principal, Workload, public_error_code
from tests.support.wire import message

from .batching import WRITE, create, delete, open_batches, serve_batches, update
from .blog import Post
from .site import ALL

RELEASE = {
    "posts": {
        "operations": ALL,
        "workload": {
            "list": {"capabilities": ["read"]},
            "create": {"capabilities": ["add"], "handoff": "queue"},
            "update": {"capabilities": ["edit"]},
        },
    },
    "users": ALL,
}


class Job:
    def __init__(self, site, may, **options):
        self.events, self.handoffs = [], []

        def authorize(request):
            return Grant(None) if set(request.tool.capabilities) <= set(may) else None

        def handoff(call):
            self.handoffs.append(call.tool.name)
            return call.invoke()

        defaults = {"bind": lambda grant, tool: Principal("1"), "handoff": handoff}
        workload = Workload(
            envelope=None,
            authorize=authorize,
            audit=self.events.append,
            **defaults | options,
        )
        self.server = site.mcp.workload_server(site.app, workload)

    def tools(self):
        listed = self.server.handle(message("tools/list"))["result"]["tools"]
        return [tool["name"] for tool in listed]

    def call(self, name, **arguments):
        """Return the error code, or else the result."""
        params = {"name": name, "arguments": arguments}
        reply = self.server.handle(message("tools/call", params))
        return public_error_code(reply) or reply["result"]["structuredContent"]


@pytest.fixture
def blog(lite):
    serve_batches(open_batches(lite), RELEASE, MCP_SHARED_TOOLS=True)
    return lite


def test_each_step_has_its_policy(blog):
    job = Job(blog, ["add", "edit"])
    steps = [create(title="a"), update({"step": 0}, title="b"), create(title="c")]
    assert len(job.call(WRITE, steps=steps)["results"]) == 3
    assert job.handoffs == ["posts_create"] * 2
    called = [(e.tool_name, e.decision) for e in job.events if e.phase == "call"]
    assert called == [(n, "allowed") for n in (WRITE, "posts_create", "posts_update")]

    # No policy, and for 'where', no capability to list.
    for step in (delete(1), update(where={"id": 1}, expected_count=1)):
        assert job.call(WRITE, steps=[steps[0], step]) == "access_denied"

    assert Job(blog, ["add"]).call(WRITE, steps=steps) == "access_denied"
    assert blog.sql(sa.select(sa.func.count(Post.id))) == [(6,)]


def test_steps_run_as_one_principal(blog):
    def bind(grant, tool):
        return Principal("2" if tool.operation == "update" else "1")

    job = Job(blog, ["add", "edit"], bind=bind)
    assert job.call(WRITE, steps=[update(1, title="a")]) == "access_denied"
    assert ("posts_update", "binder") in [(e.tool_name, e.reason) for e in job.events]


@pytest.mark.parametrize(
    ("handoff", "code"), [(None, "access_denied"), (lambda call: {}, "tool_error")]
)
def test_step_needs_its_handoff(blog, handoff, code):
    job = Job(blog, ["add", "edit"], handoff=handoff)
    assert job.call(WRITE, steps=[update(1, title="a"), create(title="a")]) == code
    assert blog.sql(sa.select(Post.id).where(Post.title == "a")) == []


def test_shared_reads(blog):
    job = Job(blog, ["read"])
    assert job.tools() == ["collections_describe", "collections_list"]
    assert len(job.call("collections_list", collection="posts")["docs"]) == 3
    assert job.call("collections_list", collection="users") == "invalid_input"
    (posts,) = job.call("collections_describe")["collections"]
    assert posts["operations"] == ["list"]
    assert Job(blog, []).tools() == []
