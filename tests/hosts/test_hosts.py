"""What reaches the model, in each host. Every test runs in the sandbox."""

import json
import os
import re
import socket
from pathlib import Path

import pytest
from marshmallow import fields

from examples.blog.agents import mcp
from tests.support.waiting import eventually
from tests.support.wire import headers_for, message

from .blog import WAYS, deploy
from .hosts import HOSTS, chat, codex, gemini, langchain, pydantic_ai
from .user import browser

pytestmark = pytest.mark.interop


def test_sandbox_is_closed():
    """It has no route out, no process of the machine's, and none of its variables."""
    assert Path("/proc/net/route").read_text().splitlines()[1:] == []
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    assert len(list(Path("/proc").glob("[0-9]*"))) <= 2
    assert list(Path.home().iterdir()) == []
    names = {name for name in os.environ if not name.startswith("PYTEST_")}
    assert names <= {"HOME", "LANG", "PATH", "PWD", "SANDBOX_ENTERED_FROM", "TMPDIR"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("host", HOSTS)
def test_everyday_work(host, way):
    """The model reads, writes, learns of an error and follows a task, as the user."""
    with deploy(way) as blog, chat(host, blog) as model:
        assert "site_update" not in model.tools
        where = model.tool("posts_count")["parameters"]["properties"]["where"]
        assert where["additionalProperties"] is True
        assert "startsWith" in where["description"]

        if host in (codex, gemini):  # The libraries leave instructions to the app.
            assert "posts (list, count, aggregate, get" in json.dumps(model.request)

        drafts = model.call("posts_list", where={"status": "draft"})
        assert "Slugs: a defence" in drafts
        assert "heron" not in drafts and "moths" not in drafts

        assert "Čaj ☕" in model.call("posts_create", data={"title": "Čaj ☕"})
        assert blog.posts()["Čaj ☕"] == "bob"

        assert "No such record in posts." in model.call("posts_get", id=2)

        words = model.call("common_words")

        id = re.search(r'"taskId": ?"(.+?)"', words)[1]
        eventually(lambda: '"slugs":1' in model.call("mcp_task_get", taskId=id))


def publish(args, ctx):
    """Publish everything."""
    return ctx.ask("sure", "Sure?", {"sure": fields.Boolean(required=True)}).action


@pytest.mark.parametrize(
    ("host", "storage", "reason"),
    [
        (codex, None, "the server needs MCP_STORAGE_URI"),
        (gemini, "memory://", "needs a client that declares elicitation"),
        (langchain, "memory://", "needs a client that declares elicitation"),
        (pydantic_ai, "memory://", "needs a client that declares elicitation"),
    ],
    ids=["codex", "gemini", "langchain", "pydantic_ai"],
)
def test_question_that_cannot_be_asked(host, storage, reason):
    """The model learns the reason, and the conversation goes on."""
    mcp.tool(access=True, scopes=False)(publish)

    with deploy("token", MCP_STORAGE_URI=storage) as blog, chat(host, blog) as model:
        assert reason in model.call("publish")
        assert "moths" in model.call("posts_get", id=3)


def test_gemini_has_its_tools_without_a_stream():
    """It opens a stream as it connects, which a user's other clients may have taken."""
    listen = message("subscriptions/listen", {"notifications": {}})

    with deploy("token", MCP_MAX_STREAMS_PER_PRINCIPAL=1) as blog, browser() as other:
        headers = headers_for(listen) | {"Authorization": f"Bearer {blog.token}"}

        with other.stream("POST", blog.url, json=listen, headers=headers) as held:
            assert held.headers["Content-Type"].startswith("text/event-stream")

            with chat(gemini, blog) as model:
                assert "moths" in model.call("posts_get", id=3)
