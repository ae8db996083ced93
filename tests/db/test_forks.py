"""No process uses or closes a connection that its parent opened."""

import ctypes
import json
import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import flask_sqlalchemy
import pytest
import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import scoped_session, sessionmaker

from flask_questpie_mcp import QuestpieMCP
from tests.store.remote import Remote
from tests.support.apps import load_token
from tests.support.forks import run_forked
from tests.support.servers import serve

ON_POSTGRESQL = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
MARK = sa.text("CREATE TEMPORARY TABLE mark (id INTEGER)")


def is_marked(connection):
    """Whether it is the connection that made the temporary table."""
    try:
        connection.execute(sa.text("SELECT * FROM mark")).all()
    except sa.exc.DBAPIError as error:
        assert "mark" in str(error.orig)
        return False

    return True


def in_child(function, fork=os.fork):
    """Return what a function returns in a forked process."""
    reading, writing = os.pipe()

    if (pid := fork()) == 0:
        os.write(writing, json.dumps(function()).encode())
        sys.exit()

    os.close(writing)
    assert os.waitpid(pid, 0)[1] == 0
    return json.loads(os.read(reading, 1000))


def isolated(scenario, tmp_path, *args):
    """Run it where no extension has been made yet."""
    code, _, errors = run_forked(tmp_path, scenario, *args)
    assert (code, errors) == (0, "")


def every_engine(url):
    import flask_sqlalchemy_lite

    options = {"pool_pre_ping": True}
    app, lite_app = Flask("app"), Flask("lite")
    app.config.update(
        SQLALCHEMY_DATABASE_URI=url,
        SQLALCHEMY_BINDS={"other": url},
        SQLALCHEMY_ENGINE_OPTIONS=options,
    )
    lite_app.config["SQLALCHEMY_ENGINES"] = {"default": url}
    db, lite = flask_sqlalchemy.SQLAlchemy(app), flask_sqlalchemy_lite.SQLAlchemy()
    lite.init_app(lite_app)

    with app.app_context():
        engines = [*db.engines.values(), sa.create_engine(url, **options)]

    with lite_app.app_context():
        engines.append(lite.engine)

    def marked():
        found = []

        for engine in engines:
            with engine.connect() as connection:
                found.append(is_marked(connection))

        return found

    for number, engine in enumerate(engines):
        with engine.begin() as connection:
            connection.execute(MARK)

        if number == 1:  # Two have connected before the extension exists.
            QuestpieMCP(app)

    assert in_child(marked) == in_child(lambda: in_child(marked)) == [False] * 4
    assert marked() == [True] * 4


@pytest.mark.flask3
def test_pooled_connections_of_every_engine(database_url, tmp_path):
    isolated(every_engine, tmp_path, database_url)


def held_by_a_session(url):
    session = scoped_session(sessionmaker(sa.create_engine(url)))
    QuestpieMCP(Flask("app"), db_session=session)
    session.execute(MARK)
    assert in_child(lambda: is_marked(session)) is False
    assert in_child(session.remove) is None
    assert is_marked(session)


def test_connection_that_a_session_holds(database_url, tmp_path):
    """The child's rollback doesn't reach the parent's transaction either."""
    isolated(held_by_a_session, tmp_path, database_url)


def held_in_autocommit(url):
    QuestpieMCP()
    connection = sa.create_engine(url).connect()
    connection.execution_options(isolation_level="AUTOCOMMIT")
    connection.execute(sa.text("CREATE TABLE note (id INTEGER)"))
    insert = sa.text("INSERT INTO note VALUES (1)")
    assert in_child(lambda: connection.execute(insert).rowcount) == 1
    assert connection.scalar(sa.text("SELECT count(*) FROM note")) == 1


def test_held_connection_keeps_its_isolation_level(database_url, tmp_path):
    isolated(held_in_autocommit, tmp_path, database_url)


def in_memory():
    QuestpieMCP()

    for pool in (sa.StaticPool, sa.pool.SingletonThreadPool, sa.QueuePool):
        with sa.create_engine("sqlite://", poolclass=pool).connect() as connection:
            connection.execute(MARK)
            assert in_child(lambda: is_marked(connection))

    bare = sa.QueuePool(lambda: sqlite3.connect(":memory:")).connect()
    bare.execute(MARK.text)
    assert in_child(lambda: bare.execute("SELECT * FROM mark").fetchall()) == []


def test_in_memory_database_is_kept(tmp_path):
    isolated(in_memory, tmp_path)


def without_hooks(url):
    app, connection = Flask("app"), sa.create_engine(url).connect()
    QuestpieMCP(app)
    app.add_url_rule("/", "index", lambda: [is_marked(connection)])
    connection.execute(MARK)
    fork = ctypes.PyDLL(None).fork
    assert in_child(lambda: app.test_client().get("/").json, fork) == [False]
    assert is_marked(connection)


@ON_POSTGRESQL
def test_server_that_forks_in_c(database_url, tmp_path):
    isolated(without_hooks, tmp_path, database_url)


def create_app(url):
    app = Flask("app")
    app.config["SQLALCHEMY_DATABASE_URI"] = url
    db, backend = flask_sqlalchemy.SQLAlchemy(app), sa.func.pg_backend_pid()

    with app.app_context():
        parents = db.session.scalar(backend)

    mcp = QuestpieMCP(app)
    mcp.token_loader(load_token)

    @mcp.tool(access=True, scopes=False)
    def whose(args, ctx):
        row = db.session.execute(sa.select(backend, sa.literal(ctx.principal.id))).one()
        return "the parent's" if row[0] == parents else row[1]

    return app


@ON_POSTGRESQL
def test_preloaded_gunicorn(database_url):
    factory = f"{__name__}:create_app({database_url!r})"
    users = [f"user{number}" for number in range(40)]

    def ask(user):
        with Remote([server], user) as client:
            return client.call("whose").text()

    with serve(factory, "sync", workers=2, options=["--preload"]) as server:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, users)) == users
