"""Listing, counting and getting, under row rules."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import with_loader_criteria

from tests.collections.blog import Base, Post, User, me, open_blog, serve_blog
from tests.collections.site import ids, walk


def test_row_rule(blog):
    """Each caller lists and counts what is published, and their own drafts."""
    for token, expected in [("1", [1, 2, 3]), ("2", [1, 3, 4]), (None, [1, 3])]:
        wire = blog.wire(token)
        assert ids(wire.value("posts_list")) == expected
        assert wire.value("posts_count") == {"count": len(expected)}


def test_hidden_is_missing(blog):
    """To every operation, an unreadable row is just like one that doesn't exist."""
    wire = blog.wire()

    for tool, rest in [("get", {}), ("update", {"data": {"views": 1}}), ("delete", {})]:
        hidden = wire.error(f"posts_{tool}", {"id": 4, **rest})
        assert hidden == wire.error(f"posts_{tool}", {"id": 99, **rest})
        assert hidden[0] == "not_found"


def test_or_stays_inside_rule(blog):
    """No OR or NOT of the caller's widens the rule."""
    where = {"OR": [{"id": 4}, {"NOT": {"id": {"in": []}}}]}
    assert ids(blog.wire().value("posts_list", {"where": where})) == [1, 2, 3]


def test_columns(blog):
    """``columns`` gives those fields alone, and paging still works."""
    records = walk(
        blog.wire(), "posts_list", columns=["title"], sort=["-views"], limit=1
    )
    assert records == [{"title": t} for t in ("Ann's draft", "Hello", "50% off")]
    got = blog.wire().value("users_get", {"id": 1, "columns": ["name"]})
    assert got == {"name": "ann"}


def test_page_size(lite):
    """A page is 20 unless asked, and a limit over the maximum is clamped."""
    blog = open_blog(lite)
    blog.add(*(Post(title="More", author_id=1) for _ in range(30)))
    serve_blog(blog, MCP_MAX_PAGE_SIZE=25)
    wire = blog.wire()
    assert len(ids(wire.value("posts_list"))) == 20
    assert len(ids(wire.value("posts_list", {"limit": 10**9}))) == 25


def test_offset(blog):
    """A listing that starts at an offset goes on by its cursor."""
    first = blog.wire().value("posts_list", {"offset": 1, "limit": 1})
    rest = blog.wire().value("posts_list", {"cursor": first["nextCursor"]})
    assert (ids(first), ids(rest), rest["nextCursor"]) == ([2], [3], None)


def test_loader_criteria(blog):
    """The app's own session filter holds for every read, relation and write."""

    @sa.event.listens_for(blog.sessions, "do_orm_execute")
    def hide_first(state):
        if state.is_select:
            criteria = with_loader_criteria(Post, Post.id != 1)
            state.statement = state.statement.options(criteria)

    wire = blog.wire()
    assert ids(wire.value("posts_list")) == [2, 3]
    assert wire.value("posts_count") == {"count": 2}
    assert wire.error("posts_get", {"id": 1})[0] == "not_found"
    assert wire.error("posts_delete", {"id": 1})[0] == "not_found"
    assert wire.value("posts_get", {"id": 2, "with": ["parent"]})["parent"] is None
    posts = wire.value("users_get", {"id": 1, "with": ["posts"]})["posts"]
    assert [post["id"] for post in posts] == [2]
    data = {"title": "Re", "parent_id": 1}
    assert wire.error("posts_create", {"data": data})[0] == "invalid_input"


def test_rule_with_subquery(blog):
    """A rule may reach into other tables, for reads and for writes."""

    def by_ann(ctx):
        return Post.author.has(User.name == "ann")

    serve_blog(blog, posts={"access": by_ann})
    wire = blog.wire()
    assert ids(wire.value("posts_list")) == [1, 2]
    assert wire.value("posts_update", {"id": 1, "data": {"views": 1}})["views"] == 1
    users = wire.value("users_list", {"with": ["posts"]})["docs"]
    assert [len(user["posts"]) for user in users] == [2, 0]


@pytest.mark.parametrize(
    "rule",
    [
        lambda ctx: User.id == me(ctx),
        lambda ctx: (Post.id == 1) | (User.id == me(ctx)),
        lambda ctx: sa.orm.aliased(Post).id == 1,
        lambda ctx: Post.author_id,
        lambda ctx: sa.text("1 = 1"),
        lambda ctx: 1,
        lambda ctx: None,
        lambda ctx: 1 / 0,
    ],
)
def test_faulty_rule(lite, rule, caplog):
    """A rule that would let rows through by accident denies, and is logged."""
    serve_blog(open_blog(lite), posts={"access": rule})
    assert lite.wire().error("posts_list")[0] == "access_denied"
    assert "so it denies" in caplog.text


def test_constant_queries(blog):
    """The number of queries in a call doesn't depend on the number of rows."""
    calls = [
        ("posts_list", {"with": ["author", "tags", "replies", "parent"], "limit": 100}),
        ("users_get", {"id": 1, "with": ["posts"]}),
        ("posts_count", {}),
        ("posts_update", {"id": 1, "data": {"views": 1}}),
    ]

    def counts():
        blog.sql("UPDATE posts SET views = 0")

        for tool, arguments in calls:
            with blog.statements() as seen:
                blog.wire().value(tool, arguments)

            yield len(seen)

    few = list(counts())
    blog.add(*(Post(title="More", author_id=1, parent_id=1) for _ in range(60)))
    assert list(counts()) == few
    assert few[:3] == [5, 2, 1]


def test_statements_are_cached(blog):
    """Calls that differ only in their caller and values compile no new SQL."""
    hits = []

    def listing(token, views):
        arguments = {
            "where": {"views": {"gte": views, "notIn": list(range(50, 52 + views))}},
            "sort": ["-status", "title"],
            "with": ["author", "tags"],
            "columns": ["id"],
        }
        blog.wire(token).value("posts_list", arguments)

    serve_blog(blog, users={"field_access": {}})
    listing("1", 0)

    @sa.event.listens_for(blog.engine, "after_cursor_execute")
    def note(connection, cursor, statement, values, context, many):
        hits.append(context.cache_hit.name)

    listing("2", 1)
    assert hits == ["CACHE_HIT"] * 3


def test_rule_asked_once_a_call(lite):
    """A read asks its rule once, and never goes by an earlier call's answer."""
    answers = [Post.id == 1, Post.id == 3, False]
    lite.create(Base, *(Post(title="A", author_id=1) for _ in range(3)))
    serve_blog(lite, posts={"access": {"read": lambda ctx: answers.pop(0)}})
    wire = lite.wire()
    assert [ids(wire.value("posts_list")) for _ in range(2)] == [[1], [3]]
    assert wire.error("posts_list")[0] == "access_denied"
    assert not answers
