"""``collections_write``: several steps in one transaction."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from flask import abort

from flask_questpie_mcp import ConfigurationError, ToolError
from flask_questpie_mcp.schema.nodes import portability_problems
from tests.collections.batching import (
    WRITE,
    create,
    delete,
    link,
    open_batches,
    serve_batches,
    update,
)
from tests.collections.blog import Post, Tag, post_tags
from tests.collections.site import ALL
from tests.support.waiting import PATIENCE
from tests.support.wire import Wire, text_of


@pytest.fixture
def blog(site):
    return open_batches(site)


@pytest.fixture
def small(lite):
    return open_batches(lite)


def write(site, *steps, token="1"):
    return site.wire(token).value(WRITE, {"steps": steps})["results"]


def refuse(site, *steps, token="1"):
    """Return the error of a batch, which must have stored nothing."""
    before = stored(site)
    error = site.wire(token).error(WRITE, {"steps": steps})
    assert stored(site) == before
    return error


def stored(site):
    posts = site.sql(sa.select(Post.__table__).order_by(Post.id))
    return posts, sorted(site.sql(post_tags.select()))


def test_off_by_default(lite):
    open_batches(lite, MCP_BATCH_WRITES=False)
    assert WRITE not in lite.wire().tools()


def test_definition(small):
    """It is portable, and names only what the caller may write and link."""
    definition = small.wire().tools()[WRITE]
    step = definition["inputSchema"]["properties"]["steps"]["items"]["properties"]
    assert portability_problems(definition) == []
    assert step["collection"]["enum"] == ["posts", "users"]
    assert "tags of posts" in definition["description"]
    narrow = str(small.wire("1|collections:users:write").tools()[WRITE])
    assert "posts" not in narrow and "link" not in narrow
    assert WRITE not in small.wire("1|collections:read").tools()


def test_steps_refer_to_earlier_ones(blog):
    first = {"step": 0}
    results = write(
        blog,
        create(title="Parent"),
        create(title="Child", parent_id=first),
        update(first, views=7),
        link(first, [1]),
        update(where={"parent_id": {"in": [first]}}, expected_count=1, views=8),
        delete(2),
    )
    assert results == [{"id": n} for n in (5, 6, 5, 5)] + [{"count": 1}, {"id": 2}]
    posts = sa.select(Post.id, Post.parent_id, Post.views).order_by(Post.id)
    assert blog.sql(posts.where(Post.id > 4)) == [(5, None, 7), (6, 5, 8)]
    assert (5, 1) in stored(blog)[1]


def test_last_step_fails(blog):
    code, text = refuse(blog, create(title="a"), delete(2), update(3, title="b"))
    assert code == "access_denied"
    assert "steps[2]" in text and "You may not update this record." in text


def test_timeout(blog, clock):
    def wait(row, operation, ctx):
        if operation == "delete":
            clock.start()
            ctx.signal.wait()

    ended = threading.Event()
    serve_batches(blog, posts={"before_write": wait}, MCP_TIMEOUT_MS=400)
    blog.wire().tools()
    sa.event.listen(blog.engine, "checkin", lambda *_: ended.set())
    before = stored(blog)
    ended.clear()
    steps = [create(title="a"), delete(2)]
    assert blog.wire().error(WRITE, {"steps": steps})[0] == "timeout"
    assert ended.wait(PATIENCE)
    assert stored(blog) == before


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_deadlock(blog):
    """Of two batches that lock rows in opposite orders, one is stored whole."""
    both_locked = threading.Barrier(2)

    def meet(row, operation, ctx):
        if row.views == 100:
            both_locked.wait(10)

    def run(ids):
        steps = [update(ids[0], title=str(ids), views=100)]
        steps.append(update(ids[1], title=str(ids), views=0))
        return blog.wire().call(WRITE, {"steps": steps})

    serve_batches(blog, posts={"before_write": meet})

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, [(1, 2), (2, 1)]))

    (failed,) = [result for result in results if result.get("isError")]
    assert failed["_meta"]["questpie/error"]["code"] == "conflict"
    assert "steps[1]" in text_of(failed)
    assert len(set(blog.sql(sa.select(Post.title).where(Post.id < 3)))) == 1


def test_same_hooks_as_single_tools(small):
    """Hooks see what earlier steps wrote, and can't commit half of a batch."""
    seen, held = [], []

    def before(row, operation, ctx):
        held.append(ctx.db_session.get(Post, 1))
        seen.append((operation, len(held[0].replies)))

        if row.title == "stop":
            ctx.db_session.commit()
            abort(409)

    def after(row, operation, ctx):
        seen.append((operation, row.title))

    serve_batches(small, posts={"before_write": before, "after_commit": after})
    write(small, create(title="a", parent_id=1), update(2, title="b"))
    assert seen == [("create", 2), ("update", 3), ("create", "a"), ("update", "b")]
    seen.clear()
    held.clear()
    code, text = refuse(small, create(title="a"), update(2, title="stop"))
    assert (code, len(seen)) == ("conflict", 2) and "steps[1]" in text


def test_audit(small):
    mcp = serve_batches(small, MCP_AUDIT=True)
    bulk = update(where={"author_id": 1, "id": {"lt": 3}}, expected_count=2, views=1)
    write(small, create(title="a"), bulk, link(2, [1]), delete(5))
    table = mcp.metadata.tables["mcp_audit"]
    records = small.sql(sa.select(table.c.tool, table.c.writes))
    assert records == [(WRITE, {"posts": [5, 1, 2, 2, 5]})]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (create("psots"), "Unknown collection 'psots'. Did you mean 'posts'?"),
        (create("secrets"), "Use one of: posts, users."),
        (create("tags"), "You can't create tags. Its operations are: list, count, get"),
        ({"collection": "posts"}, "operation: Missing"),
        ({"collection": ["posts"], "operation": "create"}, "collection: Give the name"),
        ({"collection": "posts", "operation": "list"}, "create, update, delete, link"),
        ("create", "A step is an object"),
        (create(titel="a"), "Did you mean 'title'?"),
        (create(title="a") | {"id": 1}, "Unknown argument 'id'. Use one of: data."),
        (create(title="a", tags=[1]), "data.tags: Use a 'link'"),
        (delete() | {"ids": [1, 2]}, "To delete several records"),
        (update(title="a"), "id: Missing"),
        (update(1, where={"id": 1}, expected_count=1), "not both"),
        (delete(1) | {"expected_count": 2}, "expected_count: Goes with 'where'"),
        (update(where={"id": 1}), "expected_count: Required"),
        (update(where={"id": 1}, expected_count=-1), "at least 0"),
        (update(where={}, expected_count=4), "at least one condition"),
        (update(where={"OR": None}, expected_count=4), "at least one condition"),
        (update({"step": 1}), "Step 1 is not an earlier 'create'"),
        (update({"step": -1}), "Use one of: 0."),
        (update(1, views={"step": 0}), "data.views: Step 0 creates a record of posts"),
        (link(1, [{"step": 0}]), "ids[0]: Step 0 creates a record of posts"),
        (link(1, ["x"]), "ids[0]: "),
        (link(1, 1), "ids: Must be a list"),
        (link(1, []), "ids: Give at least one"),
        (link(1, [2], relation="replies"), "Use one of: tags."),
    ],
)
def test_bad_step(small, step, expected):
    _, text = refuse(small, create(title="a"), step)
    assert "steps[1]" in text and expected in text


def test_input_as_models_send_it(small):
    blanks = {"where": {}, "ids": [], "relation": "", "clear": None, "id": None}
    steps = json.dumps([create() | {"data": '{"title": "a"}'}])
    wire = small.wire()
    assert wire.value(WRITE, {"steps": steps, "idempotency_key": ""})["results"]
    assert wire.value(WRITE, blanks | create(title="a"))["results"]
    later = blanks | update('{"step": "0"}', title=None) | {"expected_count": 1}
    result = wire.call(WRITE, {"steps": [create(title="a"), later]})
    assert result["structuredContent"] == {"results": [{"id": 7}, {"id": 7}]}
    assert "Step 1: Left as they were" in text_of(result)
    assert wire.error(WRITE, {"steps": []})[0] == "invalid_input"


def test_budgets_apply_to_decoded_text(small):
    deep = '{"NOT":' * 40 + "{}" + "}" * 40
    assert refuse(small, delete(where=deep, expected_count=1))[0] == "input_too_large"


def test_link_rules_with_ctes(blog):
    def rule(ctx):
        return Tag.id.in_(sa.select(sa.select(Tag.id).cte("mine")))

    tags = {"access": {"read": rule}}
    serve_batches(blog, posts={"linkable": {"tags": rule}}, tags=tags)
    assert write(blog, link(2, [1])) == [{"id": 2}]


def test_each_step_needs_its_release(small):
    serve_batches(small, {"posts": ["create"], "users": {"operations": ["list"]}})

    for step in (update(1, title="a"), delete(1), link(1, [1]), create("users")):
        assert refuse(small, create(title="a"), step)[0] == "access_denied"


def test_each_step_needs_its_scopes(small):
    """The challenge names the scopes of all the steps."""
    wire = small.wire("1|collections:read")
    steps = [create(title="a"), delete(1)]
    assert wire.error(WRITE, {"steps": steps})[0] == "access_denied"
    assert wire.response.status_code == 403
    scopes = 'scope="collections:posts:write collections:posts:delete"'
    assert scopes in wire.response.headers["WWW-Authenticate"]
    assert refuse(small, *steps, token="1|collections:write")[0] == "access_denied"


def test_disabled_tool(small):
    mcp = serve_batches(small, MCP_STORAGE_URI="memory://")
    mcp.get_tool("posts_update").disable()
    mcp.get_tool("posts_list").disable()
    bulk = delete(where={"id": 2}, expected_count=1)

    for step in (update(1, title="a"), link(1, [1]), bulk):
        assert refuse(small, step)[0] == "access_denied"

    assert write(small, delete(2)) == [{"id": 2}]
    mcp.get_tool(WRITE).disable()
    assert WRITE not in small.wire().tools()


def test_row_limit(small):
    serve_batches(small, MCP_MAX_WRITE_ROWS=3)
    bulk = update(where={"author_id": 1}, expected_count=2, views=1)
    assert len(write(small, bulk, link(2, [1]))) == 2

    for extra in ([link(2, [1, 1])], [delete(2), delete(1)]):
        code, text = refuse(small, bulk, *extra)
        assert code == "input_too_large" and "MCP_MAX_WRITE_ROWS" in text

    with small.context() as ctx, pytest.raises(ToolError, match="MAX_WRITE_ROWS"):
        ctx.collections.posts.delete(where={"id": 1}, expected_count=4)


def test_where(blog):
    """Only readable rows match, and each of them must pass the write rule."""
    drafts = {"status": "draft"}
    assert write(blog, update(where=drafts, expected_count=1, views=3)) == [
        {"count": 1}
    ]
    assert blog.sql(sa.select(Post.id).where(Post.views == 3)) == [(2,)]

    for count in (0, 1, 4):
        code, text = refuse(blog, delete(where={"id": {"gt": 0}}, expected_count=count))
        assert code == "conflict" and "matches 3" in text

    everything = delete(where={"id": {"gt": 0}}, expected_count=3)
    assert refuse(blog, everything)[0] == "access_denied"
    results = write(
        blog,
        delete(where={"id": 4}, expected_count=0),
        delete(where={"author_id": 1}, expected_count=2),
    )
    assert results == [{"count": 0}, {"count": 2}]
    assert [row[0] for row in stored(blog)[0]] == [3, 4]


def test_where_with_paths(blog):
    where = {"author.name": "ann", "tags": {"none": {}}}
    assert write(blog, delete(where=where, expected_count=1)) == [{"count": 1}]
    assert [row[0] for row in stored(blog)[0]] == [1, 3, 4]


def test_where_keeps_rows_inside_the_rule(small):
    access = {"read": True, "update": lambda ctx: {"views": {"lt": 10}}}
    serve_batches(small, posts={"access": access})
    step = update(where={"author_id": 1}, expected_count=2, views=10)
    assert refuse(small, step)[0] == "access_denied"


def test_where_needs_list(small):
    serve_batches(small, {"posts": [each for each in ALL if each != "list"]})
    code, text = refuse(small, delete(where={"id": 2}, expected_count=1))
    assert code == "access_denied" and "You can't list posts" in text


def test_link(blog):
    """Linking or unlinking twice is harmless, and hidden links stay."""
    blog.add(Tag(label="more"))
    write(blog, link(3, [1, 3, 3]), link(3, [1]), token="2")
    assert stored(blog)[1] == [(1, 1), (3, 1), (3, 2), (3, 3), (4, 1)]
    unlink = link(3, [1, 3]) | {"operation": "unlink"}
    assert write(blog, unlink, unlink, token="2") == [{"id": 3}, {"id": 3}]
    assert stored(blog)[1] == [(1, 1), (3, 2), (4, 1)]


def test_link_checks_both_rows(blog):
    blog.add(Tag(label="admins"))
    rule = {"tags": lambda ctx: {"label": {"ne": "admins"}}}
    serve_batches(blog, posts={"linkable": rule})
    assert refuse(blog, link(2, [1, 3]))[0] == "access_denied"
    assert refuse(blog, link(2, [3]) | {"operation": "unlink"})[0] == "access_denied"
    assert refuse(blog, link(3, [1]))[0] == "access_denied"
    assert refuse(blog, link(2, [2])) == refuse(blog, link(2, [99]))
    assert refuse(blog, link(4, [1])) == refuse(blog, link(99, [1]))


def test_rules_command_shows_the_link_rule(small):
    serve_batches(small, posts={"linkable": {"tags": lambda ctx: {"label": "news"}}})
    arguments = ["mcp", "rules", "posts", "--user", "1", "--json"]
    report = json.loads(small.app.test_cli_runner().invoke(args=arguments).stdout)[-1]
    assert (report["action"], report["admitted"], report["total"]) == (
        "link tags",
        1,
        2,
    )


def test_link_is_an_update(blog):
    """It runs the hook on the changed row, and checks the rule again afterwards."""
    seen = []
    posts = {
        "access": {"read": True, "update": lambda ctx: {"tags": {"some": {}}}},
        "before_write": lambda row, how, ctx: seen.append((how, len(row.tags))),
    }
    serve_batches(blog, posts=posts)
    assert refuse(blog, link(1, [1]) | {"operation": "unlink"})[0] == "access_denied"
    assert seen == [("update", 0)]


def test_link_race(blog):
    """A link that another call adds meanwhile is not added twice."""

    def run(_):
        return Wire(blog.app, "1").value(WRITE, {"steps": [link(2, [1])]})

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(run, range(4)))

    assert stored(blog)[1].count((2, 1)) == 1


def test_excluded_relation_is_not_linkable(small):
    serve_batches(
        small, {"posts": {"operations": ALL, "fields": {"exclude": ["tags"]}}}
    )
    assert "Unknown linkable relation" in refuse(small, link(2, [1]))[1]


def test_context(blog):
    with blog.context() as ctx:
        posts = ctx.collections.posts
        assert posts.link(2, "tags", [1])["title"] == "Ann's draft"
        posts.unlink(1, "tags", [1])
        changed = posts.update(
            where={"author_id": 1}, expected_count=2, data={"views": 1}
        )
        assert changed == {"count": 2}

        with pytest.raises(ToolError, match="matches 2"):
            posts.delete(where={"views": 1}, expected_count=1)

        with pytest.raises(TypeError):
            posts.delete(1, where={"views": 1}, expected_count=2)

        ctx.db_session.commit()

    assert stored(blog)[1] == [(2, 1), (3, 2), (4, 1)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"linkable": ["tags"]}, "must map relations"),
        ({"linkable": {"tgas": True}}, "Did you mean 'tags'"),
        ({"linkable": {"replies": True}}, "many-to-many"),
        ({"confirm": "delete"}, "list of strings"),
        ({"confirm": True}, "must list operations"),
        ({"confirm": ["list"]}, "unknown key 'list'"),
        ({"perform": {"get": print}}, "unknown key 'get'"),
        ({"perform": {"delete": lambda row: None}}, r"\(row, ctx\)"),
    ],
)
def test_bad_declaration(lite, options, expected):
    with pytest.raises(ConfigurationError, match=expected):
        serve_batches(lite, posts=options).scopes(lite.app)
