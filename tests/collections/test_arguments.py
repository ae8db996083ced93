"""Arguments as models send them: mended where safe, else refused with a cause."""

import base64
import random

import pytest

from flask_questpie_mcp import public_error_code

from .blog import Post, open_blog, serve_blog
from .site import ids, walk

UNSET = dict.fromkeys(["where", "sort", "columns", "with", "limit", "offset", "cursor"])


def test_mended(lite):
    """A listing asked for untidily is the listing that was meant."""
    wire = open_blog(lite).wire()

    for arguments, expected in [
        (UNSET, [1, 2, 3]),
        (dict.fromkeys(UNSET, ""), [1, 2, 3]),
        (dict.fromkeys(UNSET, "null"), [1, 2, 3]),
        ({"where": {}, "sort": [], "columns": [], "with": [], "offset": 0}, [1, 2, 3]),
        ({"where": '{"views": {"gte": "5"}}', "sort": '["-views"]'}, [2, 1]),
        ({"where": {"views": '{"gt": 5}', "OR": None}}, [2]),
        ({"where": {"OR": '[{"id": 1}, {"id": 3}]'}}, [1, 3]),
        ({"where": {"id": {"in": "[1, 2]"}}, "limit": "1"}, [1]),
        ({"sort": "-status, +title", "limit": 2.0}, [3, 1]),
        ({"sort": ["views DESC", "id:asc"]}, [2, 1, 3]),
        ({"where": {"or": [{"id": 1}, {"id": 3}], "not": {"id": 1}}}, [3]),
        ({"where": {"title": {"contains": "50%"}}}, [3]),
        ({"where": {"title": {"contains": "%"}}}, [3]),
        ({"where": {"title": "x' OR '1'='1"}}, []),
    ]:
        assert ids(wire.value("posts_list", arguments)) == expected, arguments

    changed = wire.value("posts_update", {"data": '{"title": "8"}', "id": "1"})
    assert changed["title"] == "8"


def test_refused(lite):
    """A listing that can't be understood is refused with the place and the cause."""
    wire = open_blog(lite).wire()
    many = [{"id": 1}] * 17

    for arguments, expected in [
        (
            {"where": {"titel": "a"}},
            "where: Unknown field 'titel'. Did you mean 'title'?",
        ),
        (
            {"where": {"id": {"$gte": 1}}},
            "Unknown operator '$gte'. Did you mean 'gte'?",
        ),
        (
            {"where": {"id": {"contains": "1"}}},
            "where.id.contains: This field takes only",
        ),
        ({"where": {"id": [1, 2]}}, 'use {"in": [...]}'),
        ({"where": {"id": {}}}, "where.id: Give a value"),
        ({"where": {"id": 1.9}}, "where.id: Not a valid integer."),
        ({"where": {"id": True}}, "where.id: Not a valid integer."),
        ({"where": {"id": {"gt": None}}}, "use isNull"),
        ({"where": {"id": {"in": 1}}}, "where.id.in: Must be a list."),
        ({"where": {"id": {"in": list(range(101))}}}, "at most 100 values"),
        ({"where": {"title": {"like": "%" * 501}}}, "at most 500 characters"),
        ({"where": {"title": {"contains": "\x00"}}}, "NUL"),
        ({"where": {"OR": many}}, "at most 16 clauses"),
        ({"where": {"OR": []}}, "where.OR: Must not be empty."),
        ({"where": {"NOT": {}}}, "where.NOT: Must not be empty."),
        ({"where": {"OR": {"id": 1, "views": 2}}}, "where.OR: Must be a list"),
        ({"where": {"NOT": {"NOT": {"NOT": {"id": 1}}}}}, "at most 3 levels"),
        ({"where": "id = 1"}, "where: Must be an object"),
        ({"sort": ["titel desc"]}, "Did you mean 'title'?"),
        ({"sort": {"title": "asc"}}, "sort: Must be a list of names."),
        ({"columns": ["author"]}, "as 'author.<field>'"),
        ({"limit": 0}, "limit: Must be at least 1."),
        ({"limit": True}, "limit: Not a valid integer."),
        ({"offset": 10_001}, "Use 'cursor' to go further."),
        ({"offset": -1}, "offset: Must be from 0"),
        ({"cursor": "page 2"}, "cursor: Not a cursor."),
        ({"cursor": 2}, "cursor: Not a cursor."),
        ({"filter": {}}, "arguments: Unknown argument 'filter'."),
    ]:
        code, text = wire.error("posts_list", arguments)
        assert (code, expected in text) == ("invalid_input", True), text

    for id in (None, 1.9, True, "one", [1], {"id": 1}):
        assert wire.error("posts_get", {"id": id})[0] == "invalid_input"


def test_at_the_limits(blog):
    """The largest filter that is allowed runs."""
    inner = {"OR": [{"id": {"in": list(range(100))}}] * 16}
    where = {"NOT": inner, "title": {"notIlike": "%é" * 250}}
    assert blog.wire().value("posts_count", {"where": where}) == {"count": 0}


def test_budget_after_decoding(lite):
    """Text that holds JSON is measured again once it is decoded."""
    serve_blog(open_blog(lite), MCP_MAX_INPUT_DEPTH=3)
    where = '{"OR": [{"id": {"in": [1]}}]}'
    assert lite.wire().error("posts_list", {"where": where})[0] == "input_too_large"


def test_cursor_is_for_one_listing(lite):
    """A cursor goes with its own collection, filter and sort, at any page size."""
    wire = open_blog(lite).wire()
    listing = {"where": {"views": {"gte": 0}, "id": {"lt": 9}}, "sort": ["-views"]}
    cursor = wire.value("posts_list", {**listing, "limit": 1})["nextCursor"]
    again = {**listing, "where": dict(reversed(listing["where"].items()))}
    assert ids(wire.value("posts_list", {**again, "cursor": cursor})) == [1, 3]

    for tool, arguments in [
        ("posts_list", {"sort": ["-views"]}),
        ("posts_list", {**listing, "sort": ["views"]}),
        ("users_list", {}),
    ]:
        text = wire.error(tool, {**arguments, "cursor": cursor})[1]
        assert "the same 'where' and 'sort'" in text

    both = {**listing, "cursor": cursor, "offset": 1}
    assert "not both" in wire.error("posts_list", both)[1]


def test_damaged_cursor(blog):
    """A damaged cursor is refused, or pages within the rule. It is never a crash."""
    wire, rng = blog.wire(), random.Random(4)
    listing = {"sort": ["status", "-title"], "limit": 1}
    cursor = wire.value("posts_list", listing)["nextCursor"]
    packed = base64.urlsafe_b64decode(cursor + "==")

    for place in [*range(len(packed))] * 2:
        damaged = bytearray(packed)
        damaged[place] ^= rng.randrange(1, 256)
        sent = base64.urlsafe_b64encode(damaged).decode()
        result = wire.call("posts_list", {**listing, "limit": 9, "cursor": sent})

        if result.get("isError") or place == 1:  # The second byte is the version.
            assert public_error_code(result) == "invalid_input"
        else:
            assert set(ids(result["structuredContent"])) <= {1, 2, 3}


def test_cursor_outlives_changes(blog):
    """A walk goes on from its place when earlier rows, its own too, come and go."""
    wire, listing = blog.wire(), {"sort": ["-views"], "limit": 1}
    cursor = wire.value("posts_list", listing)["nextCursor"]
    blog.sql("UPDATE posts SET parent_id = NULL")
    wire.value("posts_delete", {"id": 2})
    blog.add(*(Post(title="Top", author_id=1, views=50) for _ in range(2)))
    assert ids(wire.value("posts_list", {**listing, "cursor": cursor})) == [1]


@pytest.mark.parametrize("sign", ["", "-"])
def test_long_sort_values(blog, sign):
    """Values too long for a cursor still page, with each row once."""
    bodies = ["a", "b" * 5000 + "2", "b" * 5000 + "1", "b" * 300, "c", "d" * 70]
    blog.add(*(Post(title="Long", body=body, author_id=1) for body in bodies))
    listing = {"where": {"title": "Long"}, "sort": [f"{sign}body"], "columns": ["id"]}
    whole = walk(blog.wire(), "posts_list", **listing)
    assert len(whole) == 6
    assert walk(blog.wire(), "posts_list", **listing, limit=1) == whole
