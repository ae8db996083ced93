"""To the app's session and listeners, a collection's write is like the app's own."""

from contextlib import suppress

import pytest
import sqlalchemy as sa
from flask_sqlalchemy.track_modifications import models_committed
from sqlalchemy.orm import Session, sessionmaker

from flask_questpie_mcp import ToolError
from tests.collections.batching import (
    WRITE,
    create,
    delete,
    link,
    open_batches,
    serve_batches,
    update,
)
from tests.collections.blog import Base, Post
from tests.collections.site import Site
from tests.support.apps import make_app
from tests.support.wire import Wire
from tests.tasks.app import make_site

from .site import Note


@pytest.fixture
def site(database_url):
    return open_batches(Site(database_url))


def follow_commits(target, model=Post, attribute="title"):
    """The usual recipe for a search index. Returns what each commit has told it."""
    told = []

    @sa.event.listens_for(target, "before_commit")
    def before(session):
        dirty = [row for row in session.dirty if session.is_modified(row)]
        session.noted = list(session.new), dirty, list(session.deleted)

    @sa.event.listens_for(target, "after_commit")
    def after(session):
        told.append(
            [
                sorted(getattr(row, attribute) for row in rows if type(row) is model)
                for rows in session.noted
            ]
        )

    return told


def test_listeners_see_each_write(site):
    told, wire = follow_commits(site.sessions), site.wire()
    id = wire.value("posts_create", {"data": {"title": "a"}})["id"]
    wire.value("posts_update", {"id": id, "data": {"title": "b"}})
    wire.value("posts_delete", {"id": id})
    assert told == [[["a"], [], []], [[], ["b"], []], [[], [], ["b"]]]


def test_listeners_see_a_batch_once_or_never(site):
    """They get its net effect, and hear nothing of the savepoints of a failed one."""
    told = follow_commits(site.sessions)
    steps = [create(title="a"), update({"step": 0}, title="b"), create(title="gone")]
    steps += [delete({"step": 2}), update(1, title="c"), delete(2)]
    site.wire().error(WRITE, {"steps": [*steps, delete(99)]})
    assert told == []
    site.wire().value(WRITE, {"steps": steps})
    # "50% off" was a reply to the draft.
    assert told == [[["b"], ["50% off", "c"], ["Ann's draft"]]]


@pytest.mark.parametrize("where", ["tool", "view"])
def test_listeners_see_the_apps_rows_beside_ours(site, where):
    """Also those that a write happened to flush, and none that was undone."""
    told = follow_commits(site.sessions)

    def work(ctx):
        ctx.db_session.add(Post(title="early", author_id=1))
        ctx.collections.posts.create({"title": "ours"})

        with suppress(ToolError):
            ctx.collections.posts.update(1, {"title": "undone", "parent_id": 4})

        ctx.db_session.add(Post(title="late", author_id=1))

    site.mcp.tool("work", access=True, scopes=False)(lambda args, ctx: work(ctx))

    if where == "tool":
        assert not site.wire().call("work").get("isError")
    else:
        with site.context() as ctx:
            work(ctx)
            ctx.db_session.commit()
            assert not ctx.db_session.new

    assert told == [[["early", "late", "ours"], [], []]]


def test_listener_that_flushes(site):
    """Its flush is not shown the rows again."""
    flushed = []

    @sa.event.listens_for(site.sessions, "before_flush")
    def note(session, *args):
        flushed.extend(row.title for row in session.new)

    @sa.event.listens_for(site.sessions, "before_commit")
    def copy(session):
        session.add_all([Post(title=f"{p.title}2", author_id=1) for p in session.new])
        session.flush()

    site.wire().value("posts_create", {"data": {"title": "a"}})
    assert flushed == ["a", "a2"]


def test_listeners_see_a_tasks_rows(sqlite_url):
    site = make_site(sqlite_url, queue=True).create_tables()
    told = follow_commits(site.db.session, site.Note, "text")
    site.client().start()
    site.run()
    assert told == [[["note"], [], []]]


def test_flask_sqlalchemys_signal(sqlite_url):
    app, mcp = make_app(
        database=sqlite_url,
        SQLALCHEMY_TRACK_MODIFICATIONS=True,
        MCP_COLLECTIONS={"notes": ["create"]},
    )
    db, sent = app.db, []
    mcp.collection("notes", Note, fields=["id", "text"], writable=["text"], access=True)

    with app.app_context():
        Note.metadata.create_all(db.engine)

    def receive(app, changes):
        sent.append([(row.text, operation) for row, operation in changes])

    with models_committed.connected_to(receive):
        Wire(app, "ann").value("notes_create", {"data": {"text": "a"}})

    assert sent == [[("a", "insert")]]


@pytest.mark.parametrize(
    "is_write",
    [
        lambda session, clause: session._flushing,
        lambda session, clause: session._flushing or getattr(clause, "is_dml", False),
        lambda session, clause: not isinstance(clause, sa.Select),
    ],
    ids=["flushes", "flushes and DML", "all but SELECT"],
)
def test_writes_read_from_the_primary(site, tmp_path, is_write):
    """This replica is so far behind that it has no rows. Plain reads still go there."""
    replica = sa.create_engine(f"sqlite:///{tmp_path}/replica.sqlite")
    Base.metadata.create_all(replica)

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None):
            return site.engine if is_write(self, clause) else replica

    site.sessions = sessionmaker(class_=Routing, bind=site.engine)
    serve_batches(site)
    wire, data = site.wire(), {"title": "a", "parent_id": 1}
    assert wire.value("posts_create", {"data": data})["title"] == "a"
    assert wire.value("posts_update", {"id": 1, "data": {"title": "b"}})["title"] == "b"
    steps = [link(2, [1]), update(where={"author_id": 1}, expected_count=3, views=1)]
    wire.value(WRITE, {"steps": [*steps, delete(5)], "idempotency_key": "k"})
    assert site.sql("SELECT views FROM posts WHERE author_id = 1") == [(1,), (1,)]
    assert wire.value("posts_count") == {"count": 0}

    with site.context() as ctx:
        id = ctx.collections.posts.create(data)["id"]
        assert ctx.collections.posts.get(id)["title"] == "a"
        ctx.db_session.commit()
        assert ctx.collections.posts.count() == {"count": 0}
