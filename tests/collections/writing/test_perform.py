"""``perform`` and ``ctx.after_commit``: the app's own writes join the call."""

import pytest
import sqlalchemy as sa
from flask import abort
from marshmallow import fields
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import scoped_session
from werkzeug.exceptions import Conflict

from flask_questpie_mcp import ToolError
from tests.collections.batching import (
    WRITE,
    create,
    delete,
    open_batches,
    serve_batches,
    update,
)
from tests.collections.blog import Post, User, open_blog
from tests.support.apps import make_app
from tests.support.wire import Wire, text_of


def save(row, ctx):
    ctx.db_session.add(row)
    ctx.db_session.commit()


def archive(row, ctx):
    row.title = "archived"
    save(row, ctx)


def titles(site):
    return [title for (title,) in site.sql(sa.select(Post.title).order_by(Post.id))]


def test_replaces_the_plain_operation(site):
    """Each ``commit()`` joins the one transaction."""
    states = []

    def note_and_save(row, ctx):
        state = sa.inspect(row)
        states.append((state.transient, state.attrs.title.history.added, row.body))
        save(row, ctx)

    perform = {"create": note_and_save, "update": note_and_save, "delete": archive}
    serve_batches(open_batches(site), posts={"perform": perform})
    steps = [create(title="a"), update(1, title="b") | {"clear": ["body"]}, delete(2)]
    before, wire = titles(site), site.wire()
    assert wire.error(WRITE, {"steps": [*steps, delete(99)]})[0] == "not_found"
    assert titles(site) == before
    assert states == [(True, ["a"], None), (False, ["b"], None)]
    wire.value(WRITE, {"steps": steps})
    assert titles(site) == ["b", "archived", *before[2:], "a"]
    assert wire.value("posts_delete", {"id": 1}) == {"deleted": True, "id": 1}
    assert titles(site)[0] == "archived"


def test_rules_still_hold(site):
    def give_away(row, ctx):
        row.author_id = 2
        save(row, ctx)

    perform = {"create": save, "update": give_away, "delete": archive}
    serve_batches(open_blog(site), posts={"perform": perform})
    before, wire = titles(site), site.wire()
    change = {"id": 1, "data": {"title": "x"}}
    assert wire.error("posts_update", change)[0] == "access_denied"
    assert wire.error("posts_delete", {"id": 3})[0] == "access_denied"
    hidden = {"data": {"title": "x", "parent_id": 4}}
    assert wire.error("posts_create", hidden)[0] == "invalid_input"
    assert titles(site) == before


@pytest.mark.parametrize(
    ("then", "code"),
    [
        ("raise", "conflict"),
        ("abort", "access_denied"),
        ("query", "tool_error"),
        ("save", "tool_error"),
    ],
)
def test_rollback_fails_the_call(site, then, code):
    def perform(row, ctx):
        archive(row, ctx)

        try:
            save(User(name="cy" if then == "save" else "ann"), ctx)
            ctx.db_session.rollback()
            archive(row, ctx)
        except IntegrityError:
            ctx.db_session.rollback()

            if then == "raise":
                raise

            if then == "abort":
                abort(403)

            ctx.db_session.scalar(sa.select(User.id))

    serve_batches(open_blog(site), posts={"perform": {"update": perform}})
    result = site.wire().call("posts_update", {"id": 1})
    assert result["_meta"]["questpie/error"]["code"] == code
    assert not result["_meta"]["questpie/error"].get("mayHaveCommitted")
    assert titles(site)[0] == "Hello"


@pytest.mark.parametrize("then", ["return", "commit", "abort"])
def test_rollback_fails_the_call_even_if_caught(site, then):
    def perform(row, ctx):
        ctx.db_session.rollback()

        if then == "abort":
            abort(409)

    mcp = serve_batches(open_blog(site), posts={"perform": {"delete": perform}})

    @mcp.tool(access=True, scopes=False)
    def tidy(args, ctx):
        ctx.collections.posts.update(1, {"title": "before"})

        with pytest.raises((ToolError, Conflict)):
            ctx.collections.posts.delete(2)

        ctx.collections.posts.create({"title": "after"})

        if then == "commit":
            ctx.db_session.commit()

    before, result = titles(site), site.wire().call("tidy")
    assert text_of(result) == "The app rolled this change back."
    assert not result["_meta"]["questpie/error"].get("mayHaveCommitted")
    assert titles(site) == before


def test_removed_session_releases_its_locks(lite):
    scoped, held = scoped_session(open_blog(lite).sessions), []
    lite.sessions = scoped

    def perform(row, ctx):
        held.append(scoped())
        scoped.remove()

    serve_batches(lite, posts={"perform": {"delete": perform}})
    assert lite.wire().error("posts_delete", {"id": 2})[0] == "tool_error"
    assert not held[0].in_transaction()


def test_hook_cannot_commit_before_the_last_check(site):
    def give_away(row, operation, ctx):
        row.author_id = 2
        ctx.db_session.commit()

    serve_batches(open_blog(site), posts={"before_write": give_away})
    code, _ = site.wire().error("posts_update", {"id": 1, "data": {"title": "x"}})
    assert (code, titles(site)[0]) == ("access_denied", "Hello")


def test_create_may_return_another_row(lite, caplog):
    def copy(row, ctx):
        if row.title != "lost":
            save(made := Post(title=row.title.upper(), author_id=1), ctx)
            return made

    serve_batches(open_blog(lite), posts={"perform": {"create": copy}})
    wire = lite.wire()
    assert wire.value("posts_create", {"data": {"title": "a"}})["title"] == "A"
    assert wire.error("posts_create", {"data": {"title": "lost"}})[0] == "internal"
    assert "did not store the row" in caplog.text


def test_scoped_session(lite):
    """The app's own ``Session.commit()`` is joined too, and is restored afterwards."""
    scoped = open_blog(lite).sessions = scoped_session(lite.sessions)

    def perform(row, ctx):
        row.title = "archived"
        scoped.commit()
        abort(409)

    serve_batches(lite, posts={"perform": {"delete": perform}})

    with lite.context() as ctx, pytest.raises(Conflict):
        ctx.collections.posts.delete(1)

    scoped.get(Post, 2).title = "own"
    scoped.commit()
    scoped.remove()
    assert titles(lite)[:2] == ["Hello", "own"]


def test_in_a_view(lite):
    """Outside a call, the view's own commit stores the write and runs the function."""
    serve_batches(open_blog(lite), posts={"perform": {"delete": archive}})
    ran = []

    with lite.context() as ctx:
        ctx.collections.posts.delete(1)
        ctx.after_commit(lambda: ran.append(titles(lite)[0]))
        assert (ran, titles(lite)[0]) == ([], "Hello")
        ctx.db_session.commit()

    assert ran == ["archived"]


def test_after_commit(site, caplog):
    """It runs once the call is stored, and not for a write that was undone."""
    ran = []

    def perform(row, ctx):
        title = row.title
        ctx.after_commit(lambda: ran.append((title, title in titles(site))))
        save(row, ctx)

        if title == "undone":
            raise ToolError("No.")

    mcp = serve_batches(open_blog(site), posts={"perform": {"create": perform}})

    @mcp.tool(access=True, scopes=False, input_schema={"fail": fields.Int()})
    def add(args, ctx):
        ctx.after_commit(lambda: 1 / 0)
        ctx.collections.posts.create({"title": "kept"})

        with pytest.raises(ToolError):
            ctx.collections.posts.create({"title": "undone"})

        assert ran == []

        if args:
            abort(409)

    assert site.wire().error("add", {"fail": 1})[0] == "conflict"
    assert ran == []
    assert not site.wire().call("add").get("isError")
    assert ran == [("kept", True)]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("read_only", [False, True])
def test_after_commit_without_database(read_only):
    (app, mcp), ran = make_app(), []

    @mcp.tool(access=True, scopes=False, read_only=read_only)
    def notify(args, ctx):
        ctx.after_commit(lambda: ran.append(1))

    Wire(app).call("notify")
    assert ran == [1]
