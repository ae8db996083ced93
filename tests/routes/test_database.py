"""A view owns its commit, under the call's guard, and needs only one connection."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from flask import abort, request

from tests.db.site import DEADLINE_MS, STYLES, Note, Site, once_free
from tests.db.slow import SLOW, slow_site
from tests.support.waiting import PATIENCE
from tests.support.wire import Wire, text_of


def expose(site, **options):
    """Release a function of the request's ``ctx`` as the route ``view``."""

    def decorator(work):
        def view():
            return work(site.mcp.context()) or {}

        site.app.post("/view")(site.mcp.expose(access=True, **options)(view))

    return decorator


def read_in_a_hook(site):
    """Have each request hold a connection, as one that loads its user does."""

    @site.app.before_request
    def load():
        database = site.app.extensions["questpie_mcp"].database
        database.session().execute(sa.select(Note))


@pytest.fixture
def sqlite_url(tmp_path, dispose_engines):
    return f"sqlite:///{tmp_path}/site.sqlite"


@pytest.mark.parametrize("style", STYLES)
def test_the_view_owns_its_commit(sqlite_url, style):
    """With one connection in all, what the view commits is stored, and no more."""
    site = Site(sqlite_url, style, MCP_ROUTES=["view"])
    read_in_a_hook(site)

    @expose(site)
    def work(ctx):
        ctx.db_session.add(Note(text="committed"))
        ctx.db_session.commit()
        ctx.db_session.add(Note(text="only flushed"))
        ctx.db_session.flush()

    assert site.wire.value("view") == {}
    assert site.engine.pool.checkedout() == 0
    assert site.stored() == ["committed"]


def test_outer_rows_survive_a_thread_local_session(sqlite_url):
    """The inner teardown's 'remove()' doesn't detach the MCP request's own objects."""
    site = Site(sqlite_url, "scoped_session", MCP_ROUTES=["view"])
    site.app.teardown_appcontext(lambda error: site.factory.remove())
    loaded, texts = [], []

    with site.engine.begin() as connection:
        connection.execute(sa.insert(Note).values(id=1, text="user"))

    site.app.before_request(lambda: loaded.append(site.factory.get(Note, 1)))
    site.app.after_request(lambda response: texts.append(loaded.pop().text) or response)
    expose(site)(lambda ctx: None)

    assert site.wire.value("view") == {}
    assert texts == ["user", "user"]


@pytest.mark.parametrize("testing", [True, False])
def test_late_view_stores_nothing(database_url, testing):
    """A view that commits after the deadline is refused."""
    site = Site(database_url, MCP_ROUTES=["view"], TESTING=testing)

    @expose(site, timeout_ms=DEADLINE_MS)
    def work(ctx):
        ctx.db_session.add(Note(text="late"))
        ctx.db_session.flush()
        ctx.signal.wait()
        ctx.db_session.commit()

    error = site.fail("view")
    assert (error["code"], "mayHaveCommitted" in error) == ("timeout", False)
    assert site.stored() == []


def test_slow_view_is_stopped(database_url):
    """A view's query is stopped at the deadline, as a handler's is."""
    site = slow_site(database_url, MCP_ROUTES=["view"])
    slow = sa.text(SLOW[site.engine.dialect.name])
    expose(site, timeout_ms=DEADLINE_MS)(lambda ctx: ctx.db_session.execute(slow))
    assert site.fail("view")["code"] == "timeout"
    assert text_of(once_free(site.wire, "steady")) == "done"


def test_unexplained_reply_after_a_commit(sqlite_url):
    """If the call fails after the view has committed, its error says so."""
    site = Site(sqlite_url, MCP_ROUTES=["view"])

    @expose(site)
    def work(ctx):
        ctx.db_session.add(Note(text="a"))
        ctx.db_session.commit()
        return "<p>Saved.</p>"

    error = site.fail("view")
    assert (error["code"], error["mayHaveCommitted"]) == ("internal", True)
    assert site.stored() == ["a"]


@pytest.mark.parametrize("testing", [True, False])
def test_unhandled_constraint(sqlite_url, testing):
    """A constraint error that the view lets out is a conflict, in production too."""
    site = Site(sqlite_url, MCP_ROUTES=["view"], TESTING=testing)

    @expose(site)
    def work(ctx):
        ctx.db_session.add_all([Note(text="a"), Note(text="a")])
        ctx.db_session.commit()

    assert site.fail("view")["code"] == "conflict"


def test_every_permit_at_once_leaves_the_pool_healthy(database_url):
    """On the default pool, ten route calls hold ten connections, and the site works."""
    pool = {"pool_size": 5, "max_overflow": 10}
    site = Site(database_url, pool=pool, MCP_ROUTES=["view"], MCP_MAX_CONCURRENCY=None)
    all_inside, go_on = threading.Barrier(11, timeout=PATIENCE), threading.Event()
    read_in_a_hook(site)
    site.app.add_url_rule("/health", "health", lambda: "fine")

    @expose(site)
    def work(ctx):
        all_inside.wait()
        go_on.wait(PATIENCE)

    with ThreadPoolExecutor(10) as callers:
        calls = [
            callers.submit(Wire(site.app, f"user{n}").value, "view") for n in range(10)
        ]

        try:
            all_inside.wait()
            assert site.engine.pool.checkedout() == 10
            assert site.wire.error("view")[0] == "busy"
            assert site.app.test_client().get("/health").text == "fine"
        finally:
            go_on.set()

    assert [call.result() for call in calls] == [{}] * 10
    assert site.engine.pool.checkedout() == 0


@pytest.mark.parametrize("hook", ["before_request", "after_request"])
@pytest.mark.parametrize("write", [None, "add", "flush", "commit"])
def test_a_hooks_commit_is_not_the_views(sqlite_url, hook, write):
    """A failure says 'mayHaveCommitted' only if the view's own write was stored."""
    site = Site(sqlite_url, "scoped_session", MCP_ROUTES=["view"])

    @getattr(site.app, hook)
    def last_seen(response=None):
        if request.endpoint == "view":
            site.factory.add(Note(text="seen"))
            site.factory.commit()

        return response

    @expose(site)
    def work(ctx):
        ctx.db_session.execute(sa.select(Note)).all()

        if write:
            ctx.db_session.add(Note(text="view"))

        if write in ("flush", "commit"):
            getattr(ctx.db_session, write)()

        abort(404)

    details = site.wire.call("view")["_meta"]["questpie/error"]
    assert details["code"] == "not_found" and "seen" in site.stored()
    assert details.get("mayHaveCommitted", False) == ("view" in site.stored())


@pytest.mark.parametrize("end", ["commit", "fail", "rollback", "nothing"])
@pytest.mark.parametrize("early", [False, True])
def test_after_commit_follows_the_views_commit(database_url, end, early):
    """As for a browser, it is dropped unless that commit succeeds."""
    site, ran = Site(database_url, MCP_ROUTES=["view"]), []

    @expose(site)
    def work(ctx):
        session = ctx.db_session

        if early:
            ctx.after_commit(lambda: ran.append(1))

        session.add(Note(text="a", stars=6 if end == "fail" else 0))

        if not early:
            ctx.after_commit(lambda: ran.append(1))

        try:
            if end in ("commit", "fail"):
                session.commit()
        except sa.exc.DBAPIError:
            session.rollback()

        if end == "rollback":
            session.rollback()
            session.commit()

    assert site.wire.value("view") == {}
    assert (ran, site.stored()) == (([1], ["a"]) if end == "commit" else ([], []))
