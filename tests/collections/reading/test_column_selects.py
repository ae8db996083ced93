"""A read leaves out the ORM's loading, but not what the app's session would do."""

from functools import wraps

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session, sessionmaker, with_loader_criteria

from tests.collections.blog import Post, Tag, open_blog, serve_blog
from tests.collections.site import ids
from tests.support.apps import create_all, make_app
from tests.support.wire import Wire


@pytest.fixture
def blog(lite):
    return open_blog(lite)


def serve_tags(site):
    site.collection("tags", Tag, fields=["id", "label"], access=True)


@pytest.mark.parametrize("autoflush", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda session: session.add(Tag(id=9, label="new")),
        lambda session: setattr(session.get(Tag, 1), "label", "changed"),
        lambda session: session.delete(session.get(Tag, 1)),
    ],
    ids=["new", "dirty", "deleted"],
)
def test_autoflush(blog, change, autoflush):
    """A read sees pending changes just when the app's own query would."""
    blog.sessions.configure(autoflush=autoflush)
    serve_tags(blog)

    with blog.context() as ctx:
        before = ctx.collections.tags.list()
        change(ctx.db_session)
        assert (ctx.collections.tags.list() != before) is autoflush


def test_session_class_that_overrides_execute(blog):
    class Filtering(Session):
        def execute(self, statement, *args, **options):
            statement = statement.options(with_loader_criteria(Tag, Tag.id == 2))
            return super().execute(statement, *args, **options)

    blog.sessions = sessionmaker(blog.engine, class_=Filtering)
    serve_tags(blog)
    assert ids(blog.wire().value("tags_list")) == [2]


def test_patched_execute(blog, monkeypatch):
    """Instrumentation replaces the method, and makes the new one look the same."""
    execute = Session.execute

    @wraps(execute)
    def filtering(self, statement, *args, **options):
        statement = statement.options(with_loader_criteria(Tag, Tag.id == 2))
        return execute(self, statement, *args, **options)

    serve_tags(blog)
    monkeypatch.setattr(Session, "execute", filtering)
    assert ids(blog.wire().value("tags_list")) == [2]


def test_listener_on_one_session(blog):
    """It applies from when it is added, though the statement has run without it."""
    serve_tags(blog)

    def only_two(state):
        criteria = with_loader_criteria(Tag, Tag.id == 2)
        state.statement = state.statement.options(criteria)

    with blog.context() as ctx:
        assert ids(ctx.collections.tags.list()) != [2]
        sa.event.listen(ctx.db_session, "do_orm_execute", only_two)
        assert ids(ctx.collections.tags.list()) == [2]


def test_read_begins_the_sessions_transaction(blog):
    """Row-level security is usually set up in 'after_begin'."""
    serve_tags(blog)

    @sa.event.listens_for(blog.sessions, "after_begin")
    def set_up(session, transaction, connection):
        connection.execute(sa.update(Tag).values(label="set up"))

    assert blog.wire().value("tags_get", {"id": 1})["label"] == "set up"


if not sa.__version__.startswith("2.0."):  # Its sessions have no such options.

    def test_sessions_execution_options(blog):
        blog.sessions.configure(execution_options={"tenant": "a"})
        serve_tags(blog)
        seen = []

        @sa.event.listens_for(blog.engine, "before_execute")
        def note(connection, statement, many, parameters, options):
            seen.append(options.get("tenant"))

        blog.wire().value("tags_list")
        assert seen == ["a"]


def test_get_bind_sees_the_model_and_the_statement(blog):
    """That is what a session needs to send reads to a replica."""
    seen = []

    class Routing(Session):
        def get_bind(self, mapper=None, *, clause=None, **options):
            if clause is not None:
                seen.append((mapper.class_, clause.is_select))

            return blog.engine

    blog.sessions = sessionmaker(class_=Routing)
    serve_blog(blog)
    blog.wire().value("posts_list", {"with": ["tags"]})
    assert seen == [(Post, True), (Tag, True)]


@pytest.mark.parametrize("listens", [False, True])
def test_models_on_another_bind(tmp_path, dispose_engines, listens):
    """Also for statements that select from a subquery, and so name no model."""
    app, mcp = make_app(
        database="sqlite://",
        SQLALCHEMY_BINDS={"other": f"sqlite:///{tmp_path}/other.sqlite"},
        MCP_COLLECTIONS={"nodes": ["list", "aggregate"]},
    )
    db = app.db

    class Node(db.Model):
        __bind_key__ = "other"
        id = db.Column(db.Integer, primary_key=True)
        parent_id = db.Column(db.ForeignKey("node.id"))
        children = db.relationship("Node")

    create_all(app, Node(id=1, children=[Node(id=2)]))

    if listens:
        sa.event.listen(db.session, "do_orm_execute", lambda state: None)

    relations = {"children": "nodes"}
    mcp.collection("nodes", Node, fields=["id"], relations=relations, access=True)
    wire = Wire(app, "ann")
    page = wire.value("nodes_list", {"with": ["children"]})
    assert page["docs"][0] == {"id": 1, "children": [{"id": 2}]}
    assert wire.value("nodes_aggregate")["groups"] == [{"count()": 2}]
