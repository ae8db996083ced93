"""Once a call should have stopped, nothing in it can commit."""

import threading
from contextlib import suppress
from contextvars import copy_context

import pytest
import sqlalchemy as sa
from flask import request

from flask_questpie_mcp import ToolError
from tests.support.waiting import PATIENCE

from .site import DEADLINE_MS, STYLES, Note, Site


def test_late_handler_cannot_commit(site, clock):
    """A handler that ignores its deadline is refused, and leaves no row behind."""
    refused = []

    @site.tool(timeout_ms=DEADLINE_MS)
    def stubborn(args, ctx):
        ctx.db_session.add(Note(text="late"))
        ctx.db_session.flush()
        clock.start()
        ctx.signal.wait()

        try:
            ctx.db_session.commit()
        except ToolError as e:
            refused.append(e.code)

    error = site.fail("stubborn")
    assert (error["code"], refused) == ("timeout", ["timeout"])
    assert "mayHaveCommitted" not in error
    assert site.stored() == []


@pytest.mark.parametrize("style", STYLES)
def test_persistent_handler_cannot_commit(sqlite_url, style):
    """Catching the refusal and trying again, with or without a rollback, is no use."""
    site = Site(sqlite_url, style)

    @site.tool()
    def stubborn(args, ctx):
        session = ctx.db_session
        session.add(Note(text="late"))
        session.flush()
        ctx.signal.cancel()

        for step in (session.commit, session.commit, session.rollback):
            with suppress(Exception):
                step()

        session.add(Note(text="later"))
        session.commit()

    assert site.fail("stubborn")["code"] == "cancelled"
    assert site.stored() == []


def test_engine_begin_is_guarded(site):
    """A transaction beside the session is refused too, and its row doesn't linger."""

    @site.tool()
    def core(args, ctx):
        with site.engine.begin() as connection:
            connection.execute(sa.insert(Note).values(text="late"))
            ctx.signal.cancel()

    assert site.fail("core")["code"] == "cancelled"
    assert site.stored() == []


def test_any_engine_is_guarded(site, database_url):
    """So is an engine that the extension never heard of, from its first connection."""

    @site.tool()
    def core(args, ctx):
        engine = sa.create_engine(database_url).execution_options(logging_token="own")

        with engine.begin() as connection:
            connection.execute(sa.insert(Note).values(text="late"))
            ctx.signal.cancel()

    assert site.fail("core")["code"] == "cancelled"
    assert site.stored() == []


def test_refused_row_is_not_left_for_the_next_user(site):
    """After a refused commit, the very same driver connection has nothing to commit."""

    @site.tool()
    def core(args, ctx):
        with site.engine.connect() as connection:
            connection.execute(sa.insert(Note).values(text="late"))
            ctx.signal.cancel()

            with suppress(ToolError):
                connection.commit()

            connection.connection.driver_connection.commit()

    assert site.fail("core")["code"] == "cancelled"
    assert site.stored() == []


@pytest.mark.parametrize("database_url", ["mariadb"], indirect=True)
@pytest.mark.parametrize("late", [False, True])
def test_two_phase_commit_is_guarded(site, late):
    """A two-phase commit goes through in time, and is refused when late."""

    @site.tool()
    def core(args, ctx):
        with sa.orm.Session(site.engine, twophase=True) as session:
            session.add(Note(text="a"))
            session.flush()

            if late:
                ctx.signal.cancel()

            session.commit()

        raise ToolError("Afterwards.")

    assert site.fail("core").get("mayHaveCommitted", False) is not late
    assert site.stored() == ([] if late else ["a"])


def test_savepoint_is_not_a_commit(site):
    """A released savepoint, even as the first statement, is undone with the call."""

    @site.tool()
    def nested(args, ctx):
        with ctx.db_session.begin_nested():
            ctx.db_session.add(Note(text="a"))

        raise ToolError("No.")

    assert "mayHaveCommitted" not in site.fail("nested")
    assert site.stored() == []


def test_savepoint_recovers_from_an_error(site):
    """A handler can try a write under a savepoint and carry on without it."""

    @site.tool()
    def nested(args, ctx):
        for text in "aab":
            with suppress(sa.exc.IntegrityError), ctx.db_session.begin_nested():
                ctx.db_session.add(Note(text=text))

    assert not site.wire.call("nested").get("isError")
    assert site.stored() == ["a", "b"]


def test_cancelled_inside_a_savepoint(site, caplog):
    """A savepoint can still be rolled back once statements are refused."""

    @site.tool()
    def nested(args, ctx):
        with ctx.db_session.begin_nested():
            ctx.db_session.execute(sa.insert(Note).values(text="a"))
            ctx.signal.cancel()
            ctx.signal.check()

    assert site.fail("nested")["code"] == "cancelled"
    assert site.stored() == []
    assert "rollback failed" not in caplog.text


@pytest.mark.parametrize("code", ["tool_error", "cancelled"])
def test_failure_after_a_commit_says_so(site, code):
    """An error after the handler's own commit warns that rows may be stored."""

    @site.tool()
    def half(args, ctx):
        ctx.db_session.add(Note(text="kept"))
        ctx.db_session.commit()
        ctx.db_session.add(Note(text="lost"))
        ctx.db_session.flush()

        if code == "tool_error":
            raise ToolError("No.")

        ctx.signal.cancel()

    error = site.fail("half")
    assert (error["code"], error["mayHaveCommitted"]) == (code, True)
    assert "may have been committed" in error["text"]
    assert site.stored() == ["kept"]


def test_deadline_during_the_commit_says_so(sqlite_url, clock):
    """A commit that began in time is seen through, and the timeout warns of it."""
    site = Site(sqlite_url)

    @site.tool(timeout_ms=DEADLINE_MS)
    def add(args, ctx):
        ctx.db_session.add(Note(text="a"))

        @sa.event.listens_for(ctx.db_session, "after_commit")
        def linger(session):
            clock.start()
            answered.wait(PATIENCE)

    answered = threading.Event()
    site.wire.tools()
    error = site.wire.call("add")["_meta"]["questpie/error"]
    answered.set()
    assert (error["code"], error["mayHaveCommitted"]) == ("timeout", True)
    assert site.stored() == ["a"]


@pytest.mark.parametrize(
    "hook", ["before_request", "after_request", "teardown_request"]
)
def test_hooks_still_commit(sqlite_url, hook):
    """The app's hooks store their own rows around a stopped call, and only those."""
    site = Site(sqlite_url)

    def audit(passed=None):
        if "Mcp-Name" in request.headers:
            site.db.session.add(Note(text="audit"))
            site.db.session.commit()

        return passed if hook == "after_request" else None

    getattr(site.app, hook)(audit)

    @site.tool()
    def add(args, ctx):
        ctx.db_session.add(Note(text="lost"))
        ctx.db_session.flush()
        ctx.signal.cancel()

    error = site.fail("add")
    assert error["code"] == "cancelled"
    assert "mayHaveCommitted" not in error
    assert site.stored() == ["audit"]


def test_other_requests_are_not_guarded(sqlite_url):
    """While a stopped call lingers, an ordinary view commits as ever."""
    site, release = Site(sqlite_url), threading.Event()

    @site.tool()
    def linger(args, ctx):
        ctx.signal.cancel()
        release.wait(PATIENCE)

    @site.app.post("/notes")
    def add():
        site.db.session.add(Note(text="view"))
        site.db.session.commit()
        return {}

    assert site.wire.error("linger")[0] == "cancelled"
    status = site.app.test_client().post("/notes").status_code
    release.set()
    assert (status, site.stored()) == (200, ["view"])


def test_background_work_outlives_the_guard(sqlite_url):
    """Work that copied a call's context may commit after that call has ended."""
    site, contexts = Site(sqlite_url), []

    @site.tool()
    def start(args, ctx):
        contexts.append(copy_context())
        ctx.signal.cancel()

    def job():
        with site.engine.begin() as connection:
            connection.execute(sa.insert(Note).values(text="job"))

    assert site.fail("start")["code"] == "cancelled"
    contexts[0].run(job)
    assert site.stored() == ["job"]


def test_inline_call_cannot_commit_late(sqlite_url):
    """With no worker, the deadline is still checked before the commit."""
    site = Site(sqlite_url, MCP_INLINE=True)

    @site.tool(timeout_ms=DEADLINE_MS)
    def slow(args, ctx):
        ctx.db_session.add(Note(text="late"))
        ctx.db_session.flush()
        threading.Event().wait(ctx.signal.remaining + 0.01)

    assert site.fail("slow")["code"] == "timeout"
    assert site.stored() == []


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_aborted_transaction_is_not_a_success(site, caplog):
    """PostgreSQL drops all writes after a swallowed error, so the call must fail."""

    @site.tool()
    def careless(args, ctx):
        for _ in range(2):
            with suppress(sa.exc.IntegrityError):
                ctx.db_session.execute(sa.insert(Note).values(text="a"))

    error = site.fail("careless")
    assert error["code"] == "internal"
    assert "mayHaveCommitted" not in error
    assert "begin_nested" in caplog.text
    assert site.stored() == []
