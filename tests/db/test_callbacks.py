"""What must follow a commit runs once after the real one, and never without it."""

from contextlib import suppress
from functools import partial

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import ToolError

from .site import Note, Site


@pytest.fixture
def site(sqlite_url):
    site = Site(sqlite_url, pool={"pool_size": 2})
    site.heard = []

    def hear(note, operation, ctx):
        if note.text == "broken":  # The text is unique, so this flush fails.
            ctx.db_session.add(Note(text=note.text))
            ctx.db_session.flush()

        site.heard.append((note.text, site.stored()))

    site.mcp.collection(
        "notes",
        Note,
        fields=["id", "text"],
        writable=["text"],
        access=True,
        after_commit=hear,
    )
    return site


def create(ctx, text):
    ctx.collections.notes.create({"text": text})


def test_after_the_extensions_commit(site):
    """A callback can read its row, and finds the whole call stored."""

    @site.tool()
    def add(args, ctx):
        create(ctx, "a")
        create(ctx, "b")
        assert not site.heard

    assert not site.wire.call("add").get("isError")
    assert site.heard == [("a", ["a", "b"]), ("b", ["a", "b"])]


def test_after_a_handlers_commit(site):
    """Callbacks run for the rows that a failed call had committed, and no others."""

    @site.tool()
    def add(args, ctx):
        create(ctx, "kept")
        ctx.db_session.commit()
        create(ctx, "lost")
        raise ToolError("No.")

    site.fail("add")
    assert site.heard == [("kept", ["kept"])]


@pytest.mark.parametrize("end", ["rollback", "close"])
def test_dropped_with_the_transaction(site, end):
    """A later commit of the same session doesn't run an undone write's callback."""
    with site.app.test_request_context():
        ctx, session = site.mcp.context(), site.db.session()
        create(ctx, "lost")
        getattr(session, end)()
        create(ctx, "kept")
        session.commit()
        session.commit()

    assert site.heard == [("kept", ["kept"])]


def test_savepoints(site):
    """A callback shares the fate of its savepoint, and of those around it."""

    @site.tool()
    def add(args, ctx):
        session = ctx.db_session

        with session.begin_nested():
            create(ctx, "kept")

        with suppress(ValueError), session.begin_nested():
            with session.begin_nested():
                create(ctx, "lost")

            raise ValueError

        assert not site.heard

    assert not site.wire.call("add").get("isError")
    assert site.heard == [("kept", ["kept"])]


def test_begin_block(site):
    """A view that commits by leaving 'with session.begin()' has its callbacks run."""
    with site.app.test_request_context(), site.db.session.begin():
        create(site.mcp.context(), "a")

    assert site.heard == [("a", ["a"])]


def test_failure_is_only_logged(site, caplog):
    """A callback that breaks the session spoils neither the call nor the next one."""

    @site.tool()
    def add(args, ctx):
        create(ctx, "broken")
        create(ctx, "a")

    assert not site.wire.call("add").get("isError")
    assert site.heard == [("a", ["a", "broken"])]
    assert "'after_commit' hook failed" in caplog.text


def test_owed_even_when_late(site):
    """A call that is stopped during its commit still runs the callbacks."""

    @site.tool()
    def add(args, ctx):
        create(ctx, "a")
        sa.event.listen(ctx.db_session, "after_commit", lambda s: ctx.signal.cancel())
        ctx.db_session.commit()

    assert site.fail("add")["mayHaveCommitted"]
    assert site.heard == [("a", ["a"])]


@pytest.mark.parametrize("read_only", [False, True])
def test_handlers_rollback_drops_what_came_before(site, read_only):
    @site.tool(read_only=read_only)
    def retry(args, ctx):
        for attempt in ("first", "second"):
            ctx.db_session.rollback()
            ctx.after_commit(partial(site.heard.append, attempt))
            ctx.db_session.execute(sa.select(Note))

    assert not site.wire.call("retry").get("isError")
    assert site.heard == ["second"]
