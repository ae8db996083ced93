"""The examples do what they say."""

import asyncio
import json
import re
import sys

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from examples import hello
from examples.blog import create_app
from examples.blog.models import db
from examples.blog.seed import seed
from tests.support.official import run
from tests.support.waiting import eventually
from tests.support.wire import Wire
from tests.test_docs import FENCE, ROOT


@pytest.fixture
def blog(tmp_path):
    app = create_app(tmp_path)
    yield app

    with app.app_context():
        db.engine.dispose()


def test_hello_adds():
    """The smallest app serves its tool to anyone."""
    assert Wire(hello.app).value("add", {"a": 2, "b": 3}) == {"sum": 5}


@pytest.mark.interop
def test_tour_and_its_settings(tmp_path):
    """The tour shows each user's refusals, and prints settings that work as pasted."""
    env = {"BLOG_DATA": str(tmp_path)}
    printed = run(sys.executable, "examples/tour.py", "--once", env=env)
    ann, bob = ["not_found", "access_denied"], ["not_found", *["access_denied"] * 2]
    assert re.findall(r"refused, (\w+):", printed) == ann + bob
    assert printed.count('"deleted": true') == 2

    excerpt = FENCE.search((ROOT / "README.md").read_text("utf-8"))["code"]

    for line in excerpt.splitlines():
        assert line.removesuffix("...") in printed

    http, stdio = (
        json.loads(block)["mcpServers"]["blog"]
        for block in re.findall(r"^{$.*?^}$", printed, re.M | re.S)
    )
    tokens = json.loads((tmp_path / "tokens.json").read_text())
    assert http["headers"] == {"Authorization": f"Bearer {tokens['ann']}"}

    async def report():
        server = StdioServerParameters(**stdio, cwd=tmp_path)

        async with Client(stdio_client(server)) as client:
            return await client.call_tool("yearly_report", {"year": 2025})

    assert asyncio.run(report()).structured_content["author"] == "ann"

    again = run(sys.executable, "examples/tour.py", "--once", env=env)
    assert f"The blog is at {http['url']}\n" in again


def test_blog_keeps_its_tokens(blog):
    """Seeding again changes nothing, so pasted settings go on working."""
    tokens = seed(blog)
    Wire(blog, tokens["ann"]).value("posts_create", {"data": {"title": "Kept"}})
    assert seed(blog) == tokens
    assert Wire(blog, tokens["ann"]).value("posts_count") == {"count": 4}


@pytest.mark.parametrize("token", [None, "blog_guess"])
def test_blog_refuses_strangers(blog, token):
    """Without one of the blog's tokens there is nothing to see."""
    seed(blog)
    stranger = Wire(blog, token)
    assert "error" in stranger.send("tools/list")
    assert stranger.response.status_code == 401


def test_blog_counts_words_in_a_task(blog):
    """The task reads only the posts that its caller can."""
    bob = Wire(blog, seed(blog)["bob"])
    task = {"taskId": bob.value("common_words")["taskId"]}
    result = eventually(
        lambda: "words" in (got := bob.value("mcp_task_get", task)) and got
    )
    assert result["posts"] == bob.value("posts_count")["count"]
    assert result["words"]["moths"] == 1


def test_blog_has_a_chart(blog):
    """Posts by author come with a view, and count only what the caller can read."""
    bob = Wire(blog, seed(blog)["bob"])
    uri = bob.tools()["posts_aggregate"]["_meta"]["ui"]["resourceUri"]
    assert bob.result("resources/read", {"uri": uri})["contents"]
    assert bob.value("posts_aggregate", {"group_by": ["author.name"]})["groups"] == [
        {"author.name": "ann", "count()": 1},
        {"author.name": "bob", "count()": 2},
    ]


def test_blog_is_still_a_site(blog):
    """The ordinary views show published posts, and keep their own login."""
    bearer = {"Authorization": f"Bearer {seed(blog)['bob']}"}
    browser = blog.test_client()
    assert browser.get("/").json == {"posts": ["Counting swifts", "A year of moths"]}
    assert browser.get("/reports/2025").status_code == 401
    assert browser.get("/reports/2025", headers=bearer).json["author"] == "bob"


def test_job_acts_on_its_ticket():
    """The job sends as its owner through the handoff, until its right is withdrawn."""
    before, after, sent = run(sys.executable, "examples/job.py").split("\n\n")
    assert "The job sees: overdue_invoices send_reminder\n" in before
    assert before.count(": reminded") == 2
    assert "The job sees: overdue_invoices\n" in after
    assert after.count("audit: send_reminder denied") == 2
    assert after.count(": access_denied") == 2
    assert sent == "Sent: INV-7 from ann@example.com. INV-9 from ann@example.com.\n"
