"""The other official clients, each on the blog over HTTP and over stdio."""

import json
from functools import partial
from pathlib import Path

import pytest

from tests.support.official import run_mcp1, run_node

from .blog import TOOLS, open_blog

pytestmark = pytest.mark.interop

HERE = Path(__file__).parent


def typescript(name, target, calls):
    script = HERE / "typescript.js"
    return run_node("node", script, name, json.dumps(target), json.dumps(calls))


def python_1(target, calls):
    return run_mcp1(HERE / "mcp1.py", json.dumps(target), json.dumps(calls))


CLIENTS = {
    "typescript-1": partial(typescript, "1"),
    "typescript-2": partial(typescript, "2"),
    "typescript-2-modern": partial(typescript, "2-modern"),
    "python-1": python_1,
}


@pytest.fixture(scope="module", params=["gthread", "stdio"], ids=["http", "stdio"])
def shared_blog(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blog")

    with open_blog(folder, request.param) as blog:
        yield blog


@pytest.fixture
def blog(shared_blog):
    return shared_blog.reset()


@pytest.mark.parametrize("client", CLIENTS)
def test_library_lists_and_calls(blog, client):
    """A client library lists the user's tools, writes, reads, and is refused."""
    calls = [
        {"name": "posts_create", "arguments": {"data": {"title": "Čaj ☕"}}},
        {"name": "posts_list", "arguments": {"where": {"status": "draft"}}},
        {"name": "yearly_report", "arguments": {"year": 2025}},
        {"name": "posts_get", "arguments": {"id": 2}},
    ]

    with blog.target("bob") as target:
        seen = json.loads(CLIENTS[client](target, calls))

    created, drafts, report, refused = seen["results"]
    assert {tool["name"] for tool in seen["tools"]} == TOOLS
    assert created["structuredContent"]["author_id"] == 2
    titles = {each["title"] for each in drafts["structuredContent"]["docs"]}
    assert titles == {"Slugs: a defence", "Čaj ☕"}
    assert report["structuredContent"]["author"] == "bob"
    assert refused["isError"]
    assert refused["_meta"]["questpie/error"]["code"] == "not_found"


def test_inspector_lists_and_calls(blog, tmp_path):
    """The Inspector finds every schema portable, and calls a tool as the user."""
    config = tmp_path / "inspector.json"
    # It must touch neither the developer's settings nor their keychain.
    env = {"HOME": str(tmp_path), "MCP_INSPECTOR_SECRET_STORE": "memory"}

    def inspect(*args):
        with blog.target("bob") as target:
            entry = target | {"type": "http" if "url" in target else "stdio"}
            config.write_text(json.dumps({"mcpServers": {"blog": entry}}))
            command = ["--cli", "--config", config, "--server", "blog", *args]
            command += ["--connect-timeout", "120000"]
            return json.loads(run_node("mcp-inspector", *command, env=env))

    listed = inspect("--method", "tools/list", "--strict")
    assert {tool["name"] for tool in listed["tools"]} == TOOLS

    call = ["--method", "tools/call", "--tool-name", "posts_get", "--tool-arg", "id=4"]
    assert inspect(*call)["structuredContent"]["title"] == "Slugs: a defence"
