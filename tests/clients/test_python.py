"""The official Python client, modern and legacy, on every way of serving the blog."""

import asyncio
import contextlib
import json

import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp_types import ElicitResult

from flask_questpie_mcp import public_error_code
from tests.support.official import connect
from tests.support.wire import LEGACY, MODERN

from .blog import TOOLS, open_blog

pytestmark = pytest.mark.interop

WORKERS = {"sync": 2, "gthread": 1, "gevent": 1, "gevent-preload": 1}
REVISIONS = {"auto": MODERN, "legacy": LEGACY}


class User:
    """Says yes or no to each question in turn."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.questions = []

    async def __call__(self, context, params):
        self.questions.append(params.message)

        if self.answers.pop(0):
            return ElicitResult(action="accept", content={"confirm": True})

        return ElicitResult(action="decline")


@contextlib.asynccontextmanager
async def client_of(blog, name, mode, user=None):
    options = {"mode": mode, "elicitation_callback": user}

    with blog.target(name) as target:
        if "url" in target:
            connecting = connect(target["url"], blog.tokens[name], **options)
        else:
            # "auto" settles for the legacy era if the process is slow to start.
            options["mode"] = MODERN if mode == "auto" else mode
            connecting = Client(
                stdio_client(StdioServerParameters(**target)), **options
            )

        async with connecting as client:
            assert client.protocol_version == REVISIONS[mode]
            yield client


async def value(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result
    return result.structured_content


async def refusal(client, tool, **arguments):
    try:
        return public_error_code(await client.call_tool(tool, arguments))
    except MCPError as error:
        return public_error_code(error)


async def read_and_write(ann, bob):
    assert {tool.name for tool in (await bob.list_tools()).tools} == TOOLS
    assert {t.name for t in (await ann.list_tools()).tools} == TOOLS | {"site_update"}

    post = await value(ann, "posts_create", data={"title": "Šťastný 🐦"})
    assert post["title"] == "Šťastný 🐦"
    assert (post["status"], post["author_id"]) == ("draft", 1)

    for client, readable in [(ann, [1, 2, 3, post["id"]]), (bob, [1, 3, 4])]:
        page = await value(client, "posts_list", sort=["id"])
        assert [each["id"] for each in page["docs"]] == readable

    await value(ann, "site_update", data={"tagline": "Birds"})
    site = await value(bob, "site_get")
    assert (site["title"], site["tagline"]) == ("Field notes", "Birds")
    return post["id"]


async def be_refused(bob, draft):
    mine = {"title": "Mine"}
    assert await refusal(bob, "posts_get", id=draft) == "not_found"
    assert await refusal(bob, "posts_update", id=1, data=mine) == "access_denied"
    assert await refusal(bob, "site_update", data=mine) == "access_denied"
    assert await refusal(bob, "posts_delete", id=1) == "access_denied"
    forged = mine | {"author_id": 1}
    assert await refusal(bob, "posts_create", data=forged) == "invalid_input"
    assert await value(bob, "posts_count", where=mine) == {"count": 0}


async def use_the_rest(bob):
    report = await value(bob, "yearly_report", year=2025)
    assert (report["author"], report["posts"]) == ("bob", {"draft": 1, "published": 1})

    prompts = (await bob.list_prompts()).prompts
    assert [prompt.name for prompt in prompts] == ["how_to", "sighting"]
    prompt = await bob.get_prompt("sighting", {"topic": "owls"})
    assert prompt.messages[0].content.text.endswith("Topic: owls")

    schema = await bob.read_resource("questpie://schema/collections/users")
    described = json.dumps(json.loads(schema.contents[0].text)["fields"])
    assert "name" in described and "token_digest" not in described


@pytest.fixture(scope="module", params=[*WORKERS, "stdio"])
def shared_blog(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blog")

    with open_blog(folder, request.param, WORKERS.get(request.param)) as blog:
        yield blog


@pytest.fixture
def blog(shared_blog):
    return shared_blog.reset()


@pytest.mark.parametrize("mode", REVISIONS)
def test_two_users_work_side_by_side(blog, mode):
    """Each user gets all that the blog offers them, and nothing of the other's."""
    # An older client's answer can reach the worker that asked only through a store.
    can_ask = mode == "auto" or blog.server is None or len(blog.server.workers) == 1
    user = User(False, True)

    async def work():
        async with (
            client_of(blog, "ann", mode, user) as ann,
            client_of(blog, "bob", mode) as bob,
        ):
            draft = await read_and_write(ann, bob)
            await be_refused(bob, draft)
            await use_the_rest(bob)

            assert await refusal(ann, "posts_delete", id=draft) == "tool_error"
            assert await refusal(ann, "posts_get", id=draft) is None

            if can_ask:
                assert (await value(ann, "posts_delete", id=draft))["deleted"]
                assert await refusal(ann, "posts_get", id=draft) == "not_found"

    asyncio.run(work())
    assert len(user.questions) == (2 if can_ask else 0)
    assert all('Delete posts 5 (title: "Šťastný 🐦"' in each for each in user.questions)
