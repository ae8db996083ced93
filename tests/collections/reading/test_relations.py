"""Related rows pass their own collection's release, rules, scopes and fields."""

import pytest

from tests.collections.blog import Post, is_ann, open_blog, serve_blog
from tests.support.wire import text_of


def related(wire, tool, id, name):
    found = wire.value(tool, {"id": id, "with": [name], "columns": ["id"]})[name]
    return [each["id"] for each in found] if isinstance(found, list) else found


def test_to_one(blog):
    """A related record has the fields that the caller may read of it."""
    ann = {"id": 1, "name": "ann"}
    assert related(blog.wire("2"), "posts_get", 1, "author") == ann
    email = {"email": "ann@example.com"}
    assert related(blog.wire("1"), "posts_get", 1, "author") == ann | email


def test_hidden_to_one(blog):
    """A related row that the caller can't read is null."""
    assert related(blog.wire("1"), "posts_get", 3, "parent")["id"] == 2
    assert related(blog.wire("2"), "posts_get", 3, "parent") is None


def test_to_many(blog):
    """To-many, self-referring and many-to-many relations hold only readable rows."""
    ann, bob = blog.wire("1"), blog.wire("2")
    assert related(ann, "users_get", 2, "posts") == [3]
    assert related(ann, "posts_get", 1, "replies") == [2]
    assert related(bob, "posts_get", 1, "replies") == [4]
    assert related(ann, "tags_get", 1, "posts") == [1]
    assert related(bob, "tags_get", 1, "posts") == [1, 4]
    assert related(bob, "posts_get", 3, "tags") == []


def test_order(blog):
    """A relationship's order holds, unless it is by a field that the caller lacks."""
    assert related(blog.wire(), "users_get", 1, "posts") == [2, 1]
    serve_blog(blog, posts={"field_access": {"views": {"read": False}}})
    assert related(blog.wire(), "users_get", 1, "posts") == [1, 2]


def test_cut(blog):
    """Each row gets at most a page of related rows, and the text says so."""
    serve_blog(blog, MCP_MAX_PAGE_SIZE=2)
    assert "cut" not in text_of(blog.wire().call("users_list", {"with": ["posts"]}))
    blog.add(Post(title="More", author_id=1))
    result = blog.wire().call("users_list", {"with": ["posts"]})
    assert [len(u["posts"]) for u in result["structuredContent"]["docs"]] == [2, 1]
    assert "'posts' was cut to the first 2" in text_of(result)


def test_too_many(lite):
    """Related rows beyond the budget for values are refused, not fetched."""
    open_blog(lite).add(*(Post(title="More", author_id=1) for _ in range(20)))
    serve_blog(lite, MCP_MAX_VALUE_NODES=10)
    code, text = lite.wire().error("users_list", {"with": ["posts"]})
    assert (code, "Ask for fewer records" in text) == ("output_too_large", True)


def narrowed(**fields):
    return {"posts": {"operations": ["get"], "fields": fields}, "users": ["get"]}


@pytest.mark.parametrize(
    ("token", "release", "changes"),
    [
        ("2", {"posts": ["get"]}, {}),
        ("2", {"posts": ["get"], "users": ["count", "update"]}, {}),
        ("2", {"posts": ["get"], "users": {"operations": {"get": is_ann}}}, {}),
        ("2|collections:posts:read", None, {}),
        ("2", None, {"users": {"access": is_ann}}),
        ("2", None, {"posts": {"field_access": {"author_id": {"read": is_ann}}}}),
        ("2", narrowed(exclude=["author"]), {}),
        ("2", narrowed(exclude=["author_id"]), {}),
        ("2", narrowed(include=["id", "title"]), {}),
        ("2", narrowed(include=[]), {}),
    ],
)
def test_closed(lite, token, release, changes):
    """A relation is unknown to a caller who may not read its far end, or its key."""
    serve_blog(open_blog(lite), release, **changes)
    wire = lite.wire(token)
    code, text = wire.error("posts_get", {"id": 1, "with": ["author"]})
    assert (code, "Unknown relation" in text) == ("invalid_input", True)
    assert "author" not in wire.error("posts_get", {"id": 1, "with": ["autor"]})[1]
    assert "'author'" not in str(wire.tools()["posts_get"])


def test_hidden_far_key(lite):
    """Rows can't be grouped by a foreign key that the caller can't read."""
    hidden = {"field_access": {"author_id": {"read": False}}}
    serve_blog(open_blog(lite), posts=hidden)
    assert lite.wire().error("users_list", {"with": ["posts"]})[0] == "invalid_input"


def test_to_many_needs_list(lite):
    """A collection that can only be fetched by id is not listed through a relation."""
    serve_blog(open_blog(lite), {"posts": ["get"], "users": ["get"]})
    wire = lite.wire()
    assert related(wire, "posts_get", 1, "author")["name"] == "ann"
    assert wire.error("users_get", {"id": 1, "with": ["posts"]})[0] == "invalid_input"


def test_target_is_narrowed(lite):
    """Related records have only the fields that their own release includes."""
    users = {"operations": ["get"], "fields": {"exclude": ["email"]}}
    serve_blog(open_blog(lite), {"posts": ["get"], "users": users})
    assert related(lite.wire(), "posts_get", 1, "author") == {"id": 1, "name": "ann"}
