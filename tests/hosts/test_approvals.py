"""A person approves by a link, in hosts that don't ask them. All in the sandbox."""

import re

import pytest

from tests.collections.batching import WRITE, update

from .blog import deploy
from .hosts import chat, codex, gemini
from .user import decide

pytestmark = pytest.mark.interop


def unattended_codex(blog, origin):
    """With approvals off, it answers each form by itself."""
    command, env = codex(blog, origin)
    return [*command[:-1], "--dangerously-bypass-approvals-and-sandbox", "Go."], env


@pytest.mark.parametrize("host", [gemini, codex, unattended_codex])
def test_approve_one_and_decline_another(host):
    """Nothing changes until Bob approves, and the model is told what to do."""
    with deploy("sign-in") as blog, chat(host, blog) as model:
        drafts = [{"collection": "posts", "operation": "create"}] * 30
        model.call(
            WRITE, steps=[each | {"data": {"title": "Draft"}} for each in drafts]
        )
        steps = [update(id, title=f"No. {id}") for id in range(5, 35)]
        steps = [{k: v for k, v in each.items() if v is not None} for each in steps]
        before = blog.posts()

        def ask():
            return model.call(WRITE, steps=steps), model.call("posts_delete", id=4)

        replies = ask()
        assert all("send this same call again" in each for each in replies)
        links = [
            re.search(r"http://\S+?/approvals/\w{32}", each)[0] for each in replies
        ]
        assert all(link in each for link, each in zip(links, ask(), strict=True))
        assert blog.posts() == before

        decide(links[0], "approve", blog.password)
        decide(links[1], "decline", blog.password)
        retitled, deleted = ask()
        assert '"results"' in retitled and "was declined" in deleted
        assert {"Slugs: a defence", "No. 5", "No. 34"} <= blog.posts().keys()
        assert "Draft" not in blog.posts()
