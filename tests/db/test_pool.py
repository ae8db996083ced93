"""The pool's size, from which the default number of permits follows."""

import pytest
import sqlalchemy as sa
from flask import Flask
from sqlalchemy import orm

from flask_questpie_mcp.db.session import Database
from tests.support.apps import make_app
from tests.support.wire import Wire

from .site import STYLES, Base, Note, Site


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("size", "overflow", "capacity"),
    [(5, 10, 15), (3, 0, 3), (5, -1, None), (0, 5, None)],
)
def test_capacity(sqlite_url, style, size, overflow, capacity):
    """The capacity is the size and the overflow, unless either is unlimited."""
    site = Site(sqlite_url, style, pool={"pool_size": size, "max_overflow": overflow})

    with site.app.app_context():
        assert site.app.extensions["questpie_mcp"].database.pool_capacity() == capacity


def test_capacity_of_several_pools(sqlite_url):
    """Of a session's several engines, the smallest bounded pool counts."""
    engines = [
        sa.create_engine(sqlite_url, **options)
        for options in ({}, {"max_overflow": 1}, {"poolclass": sa.NullPool})
    ]
    maker = orm.sessionmaker(engines[0], binds={Note: engines[1], Base: engines[2]})
    assert Database(Flask("demo"), maker).pool_capacity() == 6
    assert Database(Flask("demo")).pool_capacity() is None


def test_in_memory_database(dispose_engines):
    """Flask-SQLAlchemy's in-memory SQLite, one shared connection, works in a worker."""
    app, mcp = make_app(database="sqlite://")
    db = app.db

    with app.app_context():
        Base.metadata.create_all(db.engine)

    @mcp.tool(access=True, scopes=False)
    def add(args, ctx):
        db.session.add(Note(text="a"))

    assert not Wire(app).call("add").get("isError")

    with app.app_context():
        assert db.session.scalar(sa.select(Note.text)) == "a"


@pytest.mark.parametrize(("differ", "reopens"), [(True, True), (False, False)])
def test_sqlite_drops_many_long_statements(sqlite_url, differ, reopens):
    """Its driver keeps them until it is closed, which waits for the call's commit."""
    site, opened = Site(sqlite_url), []
    sa.event.listen(site.engine, "connect", lambda *args: opened.append(1))

    @site.tool()
    def run(args, ctx):
        ctx.db_session.execute(sa.insert(Note).values(text="kept"))

        for n in range(30):
            ctx.db_session.execute(sa.text(f"SELECT {n * differ}{' ' * 10_000}"))

    assert not site.wire.call("run").get("isError")
    assert (site.stored(), bool(opened)) == (["kept"], reopens)
