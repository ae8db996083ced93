"""``confirm`` asks the user before anything is written."""

import pytest
import sqlalchemy as sa

from tests.collections.batching import (
    WRITE,
    create,
    delete,
    link,
    open_batches,
    serve_batches,
    update,
)
from tests.collections.blog import Post
from tests.support.wire import Wire, text_of

STEPS = [
    create(title="a"),
    update(1, title="b"),
    link(2, [1]),
    delete({"step": 0}),
    delete(where={"author_id": 1}, expected_count=2),
]


@pytest.fixture
def blog(lite):
    serve_batches(open_batches(lite), posts={"confirm": ["update", "delete"]})
    return lite


def call(site, name, arguments, action=None, meanwhile=None):
    """Return the questions that were asked, and the result after the answer."""
    wire = Wire(site.app, "1", capabilities={"elicitation": {}})
    params = {"name": name, "arguments": arguments}
    result = wire.result("tools/call", params)
    asked = result.get("inputRequests", {})

    if meanwhile is not None:
        site.sql(meanwhile)

    if asked:
        answers = dict.fromkeys(asked, {"action": action, "content": {"confirm": True}})
        params |= {"inputResponses": answers, "requestState": result["requestState"]}
        result = wire.result("tools/call", params)

    return [each["params"]["message"].split("\n")[0] for each in asked.values()], result


def post_ids(site):
    return [id for (id,) in site.sql(sa.select(Post.id).order_by(Post.id))]


def test_batch_asks_once(blog):
    batch = {"steps": STEPS, "idempotency_key": "k"}
    questions, result = call(blog, WRITE, batch, "accept")
    assert questions == [
        "Create 1 record in posts, and update 1 record in posts, and link 1 record to"
        " posts, and delete 3 records in posts?"
    ]
    assert result["structuredContent"]["results"][-1] == {"count": 2}
    assert post_ids(blog) == [3, 4]
    questions, result = call(blog, WRITE, batch)
    assert not questions and result["structuredContent"]["replayed"]


def test_same_count_of_other_rows(blog):
    """The user agreed to delete the rows that matched then, not as many others."""
    batch = {"steps": [delete(where={"views": {"gte": 9}}, expected_count=1)]}
    swap = "UPDATE posts SET views = 14 - views WHERE author_id = 1"
    result = call(blog, WRITE, batch, "accept", swap)[1]
    assert result["resultType"] == "input_required"
    assert post_ids(blog) == [1, 2, 3, 4]
    call(blog, WRITE, batch, "accept", "UPDATE posts SET views = views + 1")
    assert post_ids(blog) == [2, 3, 4]


def test_where_that_names_a_new_row(blog):
    steps = [create(title="a"), delete(where={"id": {"step": 0}}, expected_count=1)]
    result = call(blog, WRITE, {"steps": steps}, "accept")[1]
    assert result["structuredContent"]["results"][-1] == {"count": 1}


def test_single_tool(blog):
    assert call(blog, "posts_create", {"data": {"title": "a"}})[0] == []
    questions, _ = call(blog, "posts_delete", {"id": 5}, "accept")
    assert questions == ["Delete 1 record in posts?"]
    assert post_ids(blog) == [1, 2, 3, 4]


@pytest.mark.parametrize("action", ["decline", "cancel", None])
@pytest.mark.parametrize(
    ("name", "arguments"), [(WRITE, {"steps": STEPS}), ("posts_delete", {"id": 2})]
)
def test_not_confirmed(blog, name, arguments, action):
    if action is None:
        assert "declares elicitation" in blog.wire().error(name, arguments)[1]
    else:
        result = call(blog, name, arguments, action)[1]
        assert result["isError"] and "did not confirm" in text_of(result)

    assert post_ids(blog) == [1, 2, 3, 4]


def test_shared_tool(lite):
    options = {"MCP_SHARED_TOOLS": True, "MCP_BATCH_WRITES": False}
    serve_batches(open_batches(lite), posts={"confirm": ["delete"]}, **options)
    assert call(lite, WRITE, {"steps": [delete(2)]}, "decline")[1]["isError"]
    assert post_ids(lite) == [1, 2, 3, 4]
