"""What reaches the model, in each host. Every test runs in the sandbox."""

import os
import re
import socket
from pathlib import Path

import pytest

from tests.support.waiting import eventually

from .blog import WAYS, deploy
from .hosts import HOSTS, chat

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

        drafts = model.call("posts_list", where={"status": "draft"})
        assert "Slugs: a defence" in drafts
        assert "heron" not in drafts and "moths" not in drafts

        assert "Čaj ☕" in model.call("posts_create", data={"title": "Čaj ☕"})
        assert blog.posts()["Čaj ☕"] == "bob"

        assert "No such record in posts." in model.call("posts_get", id=2)

        words = model.call("common_words")

        id = re.search(r'"taskId": ?"(.+?)"', words)[1]
        eventually(lambda: '"slugs":1' in model.call("mcp_task_get", taskId=id))
