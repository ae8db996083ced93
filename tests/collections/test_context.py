"""``ctx.collections``, in custom tools and in ordinary views."""

import pytest
from flask import request

from flask_questpie_mcp import ToolError

from .blog import Post, open_blog, own, serve_blog, visible
from .site import ids


def tool(mcp, handler, **options):
    mcp.tool("run", access=True, scopes=False, **options)(
        lambda args, ctx: handler(ctx)
    )


def test_rules_but_no_release(blog):
    """The declared rules and fields apply. The release and the scopes don't."""
    arguments = {"sort": ["-views"], "limit": 2}
    expected = blog.wire("2").value("posts_list", {**arguments, "with": ["author"]})
    mcp = serve_blog(blog, {"tags": []})
    tool(mcp, lambda ctx: ctx.collections.posts.list(**arguments, with_=["author"]))
    assert blog.wire("2|").value("run") == expected


def test_operations(blog):
    """Each operation gives what its tool does, and ``None`` sets NULL."""
    with blog.context() as ctx:
        posts = ctx.collections["posts"]
        made = posts.create({"title": "New", "body": "Text"})
        assert posts.update(5, {"body": None}) == made | {"body": None} == posts.get(5)
        assert posts.count({"author_id": 1}) == {"count": 3}
        assert posts.delete(5) == {"deleted": True, "id": 5}
        assert ids(posts.list()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("use", "code"),
    [
        (lambda c: c.posts.get(4), "not_found"),
        (lambda c: c.posts.delete(3), "access_denied"),
        (lambda c: c.tags.create({}), "access_denied"),
        (lambda c: c.posts.update(1, {"title": None}), "invalid_input"),
        (lambda c: c.posts.update(1, {"author_id": 2}), "invalid_input"),
        (lambda c: c.users.list({"password": "hunter2"}), "invalid_input"),
        (lambda c: c.users.update(2, {"name": "ann"}), "conflict"),
    ],
)
def test_refusals(lite, use, code):
    """A refusal is a ``ToolError`` with the code that the tool would give."""
    with open_blog(lite).context() as ctx, pytest.raises(ToolError) as caught:
        use(ctx.collections)

    assert caught.value.code == code


def test_unknown_name(lite):
    """A collection that is not declared names the nearest one."""
    with open_blog(lite).context() as ctx:
        with pytest.raises(AttributeError, match="Did you mean 'posts'"):
            ctx.collections.post  # noqa: B018

        with pytest.raises(KeyError):
            ctx.globals["posts"]


def test_caught_refusal(blog):
    """A refused write stores nothing, even if the handler goes on to commit."""
    committed = []

    def drafts(ctx):
        return own(ctx) & (Post.status == "draft")

    def handler(ctx):
        posts, codes = ctx.collections.posts, []
        posts.update(2, {"title": "Kept"})

        for write in (
            lambda: posts.update(2, {"status": "published"}),
            lambda: posts.create({"title": "Out", "status": "published"}),
            lambda: ctx.collections.users.update(2, {"name": "ann"}),
        ):
            with pytest.raises(ToolError) as caught:
                write()

            codes.append(caught.value.code)

        return codes

    posts = {
        "access": {"read": visible, "create": drafts, "update": drafts},
        "after_commit": lambda row, operation, ctx: committed.append(row.title),
    }
    tool(serve_blog(blog, posts=posts), handler)
    assert blog.wire().value("run")["value"] == ["access_denied"] * 2 + ["conflict"]
    assert blog.sql("SELECT title, status FROM posts WHERE id IN (2, 5)") == [
        ("Kept", "draft")
    ]
    assert committed == ["Kept"]


def test_later_failure(blog):
    """A write is undone when its call fails afterwards."""
    tool(serve_blog(blog), lambda ctx: [ctx.collections.posts.delete(2) for _ in "ab"])
    blog.sql("UPDATE posts SET parent_id = NULL")
    assert blog.wire().error("run")[0] == "not_found"
    assert blog.sql("SELECT count(*) FROM posts") == [(4,)]


def test_read_only(lite, caplog):
    """A write from a ``read_only`` tool raises."""
    mcp = serve_blog(open_blog(lite))
    tool(mcp, lambda ctx: ctx.collections.posts.create({"title": "A"}), read_only=True)
    assert lite.wire().error("run")[0] == "internal"
    assert "'read_only' call tried to write" in caplog.text


def test_identity_map(blog):
    """A row that the handler has loaded itself is still subject to the rule."""
    with blog.context() as ctx:
        loaded = ctx.db_session.get(Post, 4)

        for use in (ctx.collections.posts.get, ctx.collections.posts.delete):
            with pytest.raises(ToolError, match="No such record"):
                use(loaded.id)


def test_ordinary_view(blog):
    """A view shares the rules through ``mcp.context()``, and commits for itself."""
    committed = []
    hook = {"after_commit": lambda row, operation, ctx: committed.append(row.title)}
    mcp = serve_blog(blog, posts=hook)

    @blog.app.post("/posts/<int:id>")
    def rename(id):
        ctx = mcp.context()
        record = ctx.collections.posts.update(id, {"title": request.args["title"]})

        if "commit" in request.args:
            ctx.db_session.commit()

        return record

    def post(path):
        return blog.app.test_client().post(path, headers={"X-User": "1"})

    assert post("/posts/1?title=Lost").json["title"] == "Lost"
    assert post("/posts/2?title=Kept&commit").status_code == 200
    assert post("/posts/3?title=No&commit").status_code == 403
    assert post("/posts/4?title=No&commit").status_code == 404
    titles = blog.sql("SELECT title FROM posts ORDER BY id")
    assert titles == [("Hello",), ("Kept",), ("50% off",), ("Bob's draft",)]
    assert committed == ["Kept"]
