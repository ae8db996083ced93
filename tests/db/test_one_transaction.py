"""A call's writes are stored together when it succeeds, and otherwise not at all."""

import pytest
import sqlalchemy as sa
from flask import abort
from marshmallow import fields
from mcp_types import CallToolResult
from sqlalchemy import orm

from flask_questpie_mcp import ConfigurationError, ToolError
from tests.support.apps import make_app
from tests.support.wire import Wire

from .site import LITE, STYLES, Note, Site


@pytest.fixture(params=STYLES)
def styled(request, sqlite_url):
    return Site(sqlite_url, request.param, MCP_MAX_OUTPUT_BYTES=2000)


def raising(error):
    def end(ctx):
        raise error

    return end


def test_commits_once(styled):
    """Whatever holds the session, a call's flushes end in exactly one commit."""
    commits = []
    sa.event.listen(styled.engine, "commit", commits.append)

    @styled.tool()
    def add(args, ctx):
        ctx.db_session.add(Note(text="a"))
        ctx.db_session.flush()
        ctx.db_session.add(Note(text="b"))

    assert not styled.wire.call("add").get("isError")
    assert len(commits) == 1
    assert styled.engine.pool.checkedout() == 0
    assert styled.stored() == ["a", "b"]


@pytest.mark.parametrize("style", ["flask-sqlalchemy", LITE, "scoped_session"])
def test_commits_the_apps_own_session(sqlite_url, style):
    """A handler that goes to the session as a view would is committed too."""
    site = Site(sqlite_url, style)

    @site.tool()
    def add(args, ctx):
        session = site.factory if site.db is None else site.db.session
        session.add(Note(text="a"))

    assert not site.wire.call("add").get("isError")
    assert site.stored() == ["a"]


@pytest.mark.parametrize(
    ("end", "code"),
    [
        (raising(ValueError()), "internal"),
        (raising(ToolError("No.")), "tool_error"),
        (lambda ctx: abort(404), "not_found"),
        (lambda ctx: CallToolResult(content=[], is_error=True), "tool_error"),
        (lambda ctx: object(), "internal"),
        (lambda ctx: "x" * 3000, "output_too_large"),
        (lambda ctx: ctx.signal.cancel(), "cancelled"),
    ],
)
def test_failure_stores_nothing(styled, end, code):
    """However a call fails, up to its output's budget, its flushed rows are undone."""

    @styled.tool()
    def add(args, ctx):
        ctx.db_session.add(Note(text="a"))
        ctx.db_session.flush()
        return end(ctx)

    error = styled.fail("add")
    assert error["code"] == code
    assert "mayHaveCommitted" not in error
    assert styled.stored() == []


def test_misfit_output_stores_nothing(site):
    """The commit comes after the output has been checked against its schema."""

    @site.tool(output_schema={"id": fields.Integer(required=True)})
    def add(args, ctx):
        ctx.db_session.add(Note(text="a"))
        ctx.db_session.flush()
        return {}

    assert site.fail("add")["code"] == "internal"
    assert site.stored() == []


def test_question_rolls_back(sqlite_url):
    """A call that stops to ask for input keeps nothing that it wrote before."""
    site = Site(sqlite_url)

    @site.tool()
    def add(args, ctx):
        ctx.db_session.add(Note(text="a"))
        ctx.db_session.flush()
        ctx.ask("sure", "Sure?", {"yes": fields.Boolean()})

    wire = Wire(site.app, "ann", capabilities={"elicitation": {"form": {}}})
    assert wire.call("add")["resultType"] == "input_required"
    assert site.stored() == []


def test_read_only_is_never_committed(styled):
    """A read-only call's writes are dropped, even if a hook commits afterwards."""
    sessions = []

    @styled.tool(read_only=True)
    def peek(args, ctx):
        sessions.append(ctx.db_session)
        ctx.db_session.add(Note(text="a"))
        ctx.db_session.flush()

    @styled.app.after_request
    def commit(response):
        sessions[0].commit()
        return response

    assert not styled.wire.call("peek").get("isError")
    assert styled.stored() == []


def test_no_session_for_a_call_that_uses_none(styled, monkeypatch):
    """Neither success nor failure makes a session that the handler didn't ask for."""
    made, init = [], orm.Session.__init__

    def counted(self, *args, **kwargs):
        made.append(self)
        init(self, *args, **kwargs)

    monkeypatch.setattr(orm.Session, "__init__", counted)
    styled.tool(name="fine")(lambda args, ctx: "fine")
    styled.tool(name="broken")(lambda args, ctx: abort(400))
    styled.tool(name="uses")(lambda args, ctx: ctx.db_session.is_active)

    assert not styled.wire.call("fine").get("isError")
    assert styled.fail("broken")["code"] == "invalid_input"
    assert made == []
    assert styled.wire.value("uses") == {"value": True}
    assert len(made) == 1


def test_each_call_has_its_own_session(styled):
    """A reused worker starts with a new session, though the app never removes one."""
    sessions = []

    @styled.tool()
    def look(args, ctx):
        sessions.append(ctx.db_session)
        return ctx.db_session is sessions[-1]

    for _ in range(5):
        assert styled.wire.value("look") == {"value": True}

    assert len(set(map(id, sessions))) == 5


def test_listing_returns_its_connection(styled):
    """A rule that reads the database leaves no connection lent after the reply."""

    def rule(ctx):
        return ctx.db_session.scalar(sa.select(1)) == 1

    styled.mcp.tool("ruled", access=rule, scopes=False)(lambda args, ctx: None)
    assert list(styled.wire.tools()) == ["ruled"]
    assert styled.engine.pool.checkedout() == 0


def test_outer_app_contexts_session_is_left_alone(sqlite_url):
    """A call made inside an app context neither commits nor closes its session."""
    site = Site(sqlite_url)
    app, mcp = make_app(db_session=site.db.session, SQLALCHEMY_DATABASE_URI=sqlite_url)
    site.db.init_app(app)

    @mcp.tool(access=True, scopes=False)
    def add(args, ctx):
        ctx.db_session.add(Note(text="inner"))

    with app.app_context():
        site.db.session.add(pending := Note(text="outer"))
        assert not Wire(app).call("add").get("isError")
        assert pending in site.db.session.new

    assert site.stored() == ["inner"]


def test_no_database(caplog):
    """In an app with no database, asking for the session names the fix in the log."""
    app, mcp = make_app()
    mcp.tool("look", access=True, scopes=False)(lambda args, ctx: ctx.db_session)
    assert Wire(app).error("look")[0] == "internal"
    assert "db_session=" in caplog.text


def test_a_plain_session_is_refused():
    """One session can't serve calls that run side by side."""
    with pytest.raises(ConfigurationError, match="or a sessionmaker.*MCP_INLINE"):
        make_app(db_session=orm.Session())
