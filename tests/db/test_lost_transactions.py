"""A call that catches an error doesn't succeed if the database dropped its work."""

import threading
from contextlib import contextmanager, suppress

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import ToolError, public_error_code
from tests.collections.batching import WRITE
from tests.support.databases import mariadb
from tests.support.waiting import PATIENCE
from tests.tasks.app import TASKS, TaskWire

from .site import Note, Site

DROPPING = pytest.mark.parametrize("database_url", ["sqlite", "mariadb"], indirect=True)


@pytest.fixture
def site(database_url):
    return serve(database_url)


def serve(url, before_write=None, **config):
    releases = {"MCP_COLLECTIONS": {"notes": ["create"]}, "MCP_BATCH_WRITES": True}
    site = Site(url, pool={"pool_size": 4}, **releases, **config)
    options = {"fields": ["id", "text", "stars", "version"], "access": True}
    site.mcp.collection(
        "notes", Note, writable=["text", "stars"], before_write=before_write, **options
    )

    with site.engine.begin() as connection:
        connection.execute(sa.insert(Note), [{"text": "1"}, {"text": "2"}])

        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql(
                "CREATE TRIGGER refuse BEFORE UPDATE ON note WHEN NEW.stars = 3"
                " BEGIN SELECT RAISE(ROLLBACK, 'No.'); END"
            )

    return site


def star(id, stars=3):
    return sa.update(Note).where(Note.id == id).values(stars=stars)


@contextmanager
def doomed(site, session):
    """In the block, giving note 2 three stars costs the session its transaction."""
    if site.engine.dialect.name != "mysql" and site.engine.dialect.name != "mariadb":
        yield
        return

    # Whichever closes the circle, InnoDB spares the transaction that has written more.
    with site.engine.connect() as rival:
        rival.execute(sa.insert(Note), [{"text": f"r{n}"} for n in range(50)])
        rival.execute(star(2, 1))
        session.execute(sa.select(Note.id).where(Note.id == 1).with_for_update())
        waiting = threading.Thread(target=rival.execute, args=[star(1, 1)])
        waiting.start()

        try:
            yield
        finally:
            waiting.join(PATIENCE)


def by_collection(ctx):
    ctx.collections.notes.update(2, {"stars": 3})


def by_session(ctx):
    ctx.db_session.execute(star(2))


def by_savepoint(ctx):
    with ctx.db_session.begin_nested():
        ctx.db_session.get(Note, 2).stars = 3


def lose(site, ctx, fail=by_collection):
    with doomed(site, ctx.db_session), pytest.raises((ToolError, sa.exc.DBAPIError)):
        fail(ctx)


def work(site, ctx, fail=by_collection):
    ctx.collections.notes.create({"text": "before"})
    lose(site, ctx, fail)
    ctx.collections.notes.create({"text": "after"})


@DROPPING
@pytest.mark.parametrize("fail", [by_collection, by_session, by_savepoint])
@pytest.mark.parametrize("commits", [False, True])
def test_tool_fails(site, fail, commits):
    """Nothing is stored, from before the error or after it, and no callback runs."""
    ran = []

    @site.tool()
    def careless(args, ctx):
        ctx.after_commit(lambda: ran.append(1))
        work(site, ctx, fail)

        if commits:
            ctx.db_session.commit()

    error = site.fail("careless")
    assert (error["code"], "mayHaveCommitted" in error) == ("conflict", False)
    assert (site.stored(), ran) == (["1", "2"], [])


@DROPPING
@pytest.mark.parametrize("wrote", [False, True])
def test_tool_may_start_again(site, wrote):
    """After its own rollback, or with nothing to lose, a handler can carry on."""

    @site.tool()
    def retry(args, ctx):
        if wrote:
            ctx.collections.notes.create({"text": "before"})

        lose(site, ctx)

        if wrote:
            ctx.db_session.rollback()

        ctx.collections.notes.create({"text": "after"})

    assert not site.wire.call("retry").get("isError")
    assert site.stored() == ["1", "2", "after"]


def test_error_that_costs_only_its_write(site):
    @site.tool()
    def careful(args, ctx):
        for text in ["a", "a", "b"]:
            with suppress(ToolError):
                ctx.collections.notes.create({"text": text})

    assert not site.wire.call("careful").get("isError")
    assert site.stored() == ["1", "2", "a", "b"]


@pytest.mark.integration
def test_server_that_rolls_back_on_a_lock_timeout(dispose_engines):
    """The row from before the timeout is gone, so the call can't succeed."""
    options = "--innodb-rollback-on-timeout", "--innodb-lock-wait-timeout=0"

    with mariadb(*options) as server, server.database() as url:
        site = serve(url)

        @site.tool()
        def careless(args, ctx):
            ctx.collections.notes.create({"text": "before"})

            with site.engine.connect() as rival, pytest.raises(sa.exc.OperationalError):
                rival.execute(star(2, 1))
                by_session(ctx)

            ctx.collections.notes.create({"text": "after"})

        assert (site.fail("careless")["code"], site.stored()) == ("busy", ["1", "2"])


@DROPPING
def test_route_and_view_fail(database_url):
    """A view's commit is refused, whether an agent or a browser has called it."""
    site = serve(database_url, MCP_ROUTES=["view"])

    @site.app.post("/view")
    @site.mcp.expose(access=True)
    def view():
        work(site, site.mcp.context())
        site.db.session.commit()
        return {}

    assert site.fail("view")["code"] == "conflict"

    with site.app.test_request_context(), pytest.raises(ToolError):
        view()

    assert site.stored() == ["1", "2"]


@DROPPING
def test_batch_fails(database_url):
    def hook(row, operation, ctx):
        if row.text == "b":
            with ctx.db_session.no_autoflush:
                lose(site, ctx, by_session)

    site = serve(database_url, hook)
    steps = [
        {"collection": "notes", "operation": "create", "data": {"text": text}}
        for text in "abc"
    ]
    assert "mayHaveCommitted" not in site.fail(WRITE, {"steps": steps})
    assert site.stored() == ["1", "2"]


@DROPPING
def test_task_fails(site):
    queued = []
    site.mcp.task_runner(queued.append)
    site.tool(name="job", task=True)(lambda args, ctx: work(site, ctx))
    site.mcp.metadata.create_all(site.engine)
    client = TaskWire(site.app, "ann", capabilities=TASKS)
    task_id = client.call("job")["taskId"]

    with site.app.app_context():
        site.mcp.run_task(queued.pop())

    assert public_error_code(client.get(task_id)["result"]) == "conflict"
    assert site.stored() == ["1", "2"]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_app_that_begins_sqlites_transactions(site):
    """What follows the error is not stored by itself, though the driver autocommits."""

    @sa.event.listens_for(site.engine, "begin")
    def begin(connection):
        connection.connection.driver_connection.isolation_level = None
        connection.exec_driver_sql("BEGIN")

    site.tool(name="careless")(lambda args, ctx: work(site, ctx))
    assert site.fail("careless")["code"] == "conflict"
    assert site.stored() == ["1", "2"]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_own_commit_of_an_aborted_transaction(site):
    """PostgreSQL would answer that commit with a rollback, and no error."""

    @site.tool()
    def careless(args, ctx):
        ctx.collections.notes.create({"text": "before"})

        with pytest.raises(sa.exc.IntegrityError):
            ctx.db_session.execute(star(2, 6))

        ctx.db_session.commit()

    error = site.fail("careless")
    assert (error["code"], "mayHaveCommitted" in error) == ("internal", False)
    assert site.stored() == ["1", "2"]


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
@pytest.mark.parametrize("fail", [by_collection, by_session])
def test_lost_connection(site, fail):
    """The handler ends its own connection, and ignores the errors that follow."""
    on_postgresql = site.engine.dialect.name == "postgresql"
    own_id = sa.func.pg_backend_pid() if on_postgresql else sa.func.connection_id()
    end = "SELECT pg_terminate_backend({}, 5000)" if on_postgresql else "KILL {}"

    @site.tool()
    def careless(args, ctx):
        ctx.collections.notes.create({"text": "before"})
        number = ctx.db_session.scalar(sa.select(own_id))

        with site.engine.connect() as other:
            other.exec_driver_sql(end.format(number))

        with pytest.raises(sa.exc.SQLAlchemyError):
            fail(ctx)

    assert "mayHaveCommitted" not in site.fail("careless")
    assert site.stored() == ["1", "2"]
