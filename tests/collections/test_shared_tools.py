"""``MCP_SHARED_TOOLS``: a few tools that take the collection as an argument."""

import json
import random
import re

import pytest
from marshmallow import Schema, fields

from flask_questpie_mcp.schema.nodes import portability_problems
from tests.support.wire import text_of

from .access.test_leaks import random_call
from .batching import WRITE, create, delete, link, open_batches, serve_batches, update
from .blog import USERS, User
from .site import ALL

SHARED = {"MCP_SHARED_TOOLS": True, "MCP_BATCH_WRITES": False}
DESCRIBE = "collections_describe"


@pytest.fixture
def blog(lite):
    return open_batches(lite, **SHARED)


def describe(site, name, token="1"):
    return site.wire(token).value(DESCRIBE, {"names": [name]})["collections"][0]


def test_replaces_the_single_tools(blog):
    tools = blog.wire().tools()
    verbs = ["describe", "list", "count", "get", "write"]
    assert list(tools) == [f"collections_{verb}" for verb in verbs]
    assert not any(map(portability_problems, tools.values()))
    assert not re.search("posts|users|author|status", str(tools))
    assert "unknown" in blog.wire().error("posts_list")[1]
    assert WRITE not in blog.wire("1|collections:read").tools()
    assert list(blog.wire("1|collections:posts:write").tools()) == [DESCRIBE, WRITE]
    assert blog.wire("1|other").tools() == {}
    assert "collections:posts:delete" in blog.mcp.scopes(blog.app)


def test_same_replies_as_the_single_tools(site):
    rng, single = random.Random(1), open_batches(site).wire("2")
    serve_batches(site, **SHARED)
    shared = site.wire("2")

    for _ in range(25):
        tool, arguments = random_call(rng)
        name, verb = tool.split("_")
        result = shared.call(f"collections_{verb}", {"collection": name, **arguments})
        assert text_of(result) == text_of(single.call(tool, arguments))


def test_aggregate_and_search(site):
    release = {"posts": ["list", "count", "aggregate"], "users": ["list"]}
    serve_batches(open_batches(site), release, posts={"search": ["title"]}, **SHARED)
    wire, posts = site.wire(), {"collection": "posts"}
    tools = wire.tools()
    assert not any(map(portability_problems, tools.values()))
    assert not re.search("posts|users|author|status", str(tools))

    for verb in release["posts"]:
        assert "search" in tools[f"collections_{verb}"]["inputSchema"]["properties"]

    assert describe(site, "posts")["search"] == ["title"]
    assert wire.value("collections_count", posts | {"search": "héllo"}) == {"count": 1}
    terms = {"group_by": ["author.name"], "measures": '["sum(views)"]', "limit": 1}
    groups = wire.value("collections_aggregate", posts | terms)["groups"]
    assert groups == [{"author.name": "ann", "sum(views)": 14}]
    second = wire.value("collections_aggregate", posts | terms | {"offset": 1})
    assert [group["author.name"] for group in second["groups"]] == ["bob"]
    users = {"collection": "users"}
    assert wire.error("collections_aggregate", users)[0] == "access_denied"
    assert wire.error("collections_list", users | {"search": "a"})[0] == "invalid_input"


def test_one_step_on_one_row(blog):
    wire = blog.wire()
    assert wire.value(WRITE, {"steps": [create(title="a")]}) == {"results": [{"id": 5}]}

    for arguments in [
        {"steps": [delete(5), delete(2)]},
        {"steps": [delete(where={"id": 5}, expected_count=1)]},
        {"steps": [link(5, [1])]},
        {"steps": [update(5, title="b")], "idempotency_key": "k"},
    ]:
        assert wire.error(WRITE, arguments)[0] == "invalid_input"

    assert not any(word in str(wire.tools()[WRITE]) for word in ("where", "link"))
    assert "linkable" not in str(describe(blog, "posts"))


def test_index(blog):
    index = blog.wire(None).value(DESCRIBE)["collections"]
    reads = ["list", "count", "get"]
    assert index == [
        {
            "name": "posts",
            "description": "An article on the blog.",
            "operations": reads,
        },
        {"name": "tags", "operations": reads},
    ]


def test_describe(blog):
    serve_batches(blog, MCP_SHARED_TOOLS=True)
    posts = describe(blog, "posts")
    assert (posts["key"], posts["operations"]) == (["id"], ALL)
    assert posts["fields"]["title"] == {
        "type": "text",
        "description": "The headline.",
        "schema": {"type": "string", "maxLength": 30},
        "writable": True,
        "required": True,
    }
    assert posts["fields"]["author_id"] == {"type": "integer", "references": "users.id"}
    assert posts["relations"]["tags"] == {
        "collection": "tags",
        "many": True,
        "linkable": True,
    }
    assert "email" in describe(blog, "users")["fields"]
    assert "email" not in describe(blog, "users", "2")["fields"]
    assert "users" not in str(describe(blog, "posts", None))


def test_describe_offers_only_what_works(blog):
    class Masked(fields.String):
        def _serialize(self, value, *args, **kwargs):
            return "***"

    schema = {"id": fields.Int(), "name": fields.String(), "email": Masked()}
    users = {"fields": None, "schema": Schema.from_dict(schema), "search": ["name"]}
    serve_batches(blog, {"users": ["get"]}, users=users, **SHARED)
    users = describe(blog, "users")
    assert "search" not in users and "operators" not in users["fields"]["name"]
    assert users["fields"]["email"]["operators"] == ["isNull", "isNotNull"]


def test_describe_for_a_caller_who_only_writes(blog):
    posts = describe(blog, "posts", "1|collections:posts:write")
    assert list(posts["fields"]) == ["title", "body", "status", "views", "parent_id"]
    assert (posts["operations"], posts["relations"]) == (["create", "update"], {})


@pytest.mark.parametrize("how", ["rule", "release", "disabled"])
def test_hidden_collection_is_unknown(blog, how):
    def replies():
        wire, found = blog.wire(), []

        for name in ("users", "usres"):
            found += [
                wire.error("collections_list", {"collection": name, "oops": 1}),
                wire.error(DESCRIBE, {"names": ["posts", name]}),
                wire.error(WRITE, {"steps": [create(name)]}),
            ]

        return found, wire.tools(), wire.value(DESCRIBE)

    serve_batches(blog, ["posts", "tags"], **SHARED)
    expected = replies()

    if how == "rule":
        serve_batches(blog, users={"access": lambda ctx: False}, **SHARED)
    elif how == "release":
        users = {"operations": dict.fromkeys(ALL, lambda ctx: False)}
        serve_batches(blog, {"posts": ALL, "users": users, "tags": ALL}, **SHARED)
    else:
        mcp = serve_batches(blog, **SHARED)

        for verb in ALL:
            mcp.get_tool(f"users_{verb}").disable()

    assert replies() == expected


def test_scopes(blog):
    wire = blog.wire("1|collections:tags:read")
    assert wire.value("collections_count", {"collection": "tags"}) == {"count": 1}
    assert (
        wire.error("collections_count", {"collection": "posts"})[0] == "access_denied"
    )
    assert "collections:posts:read" in wire.response.headers["WWW-Authenticate"]
    assert wire.error("collections_count")[0] == "invalid_input"


def test_schema_resource_names_the_shared_tools(blog):
    serve_batches(blog, MCP_RESOURCES={"collections": ["posts"]}, **SHARED)
    uri = "questpie://schema/collections/posts"
    text = blog.wire().result("resources/read", {"uri": uri})["contents"][0]["text"]
    operations = json.loads(text)["operations"]
    assert (operations["get"], operations["delete"]) == ("collections_get", WRITE)


def test_schema_resource_leaves_out_disabled_writes(blog):
    mcp = serve_batches(blog, MCP_RESOURCES={"collections": ["posts"]}, **SHARED)
    mcp.get_tool("posts_create").disable()
    mcp.get_tool("posts_update").disable()
    uri = "questpie://schema/collections/posts"
    text = blog.wire().result("resources/read", {"uri": uri})["contents"][0]["text"]
    assert not json.loads(text)["fields"]["title"]["writable"]


def test_commands(blog):
    def run(*arguments):
        return blog.app.test_cli_runner().invoke(args=["mcp", *arguments]).output

    assert "use collections_list" in run("tools", "--all", "--user", "1")

    for config, suggests in (({}, True), (SHARED, False)):
        names = [f"users{n}" for n in range(11)]
        mcp = serve_batches(blog, names, **config)

        for name in names:
            mcp.collection(name, User, **USERS)

        assert ("MCP_SHARED_TOOLS" in run("check")) is suggests
