"""Any subclass of ``str`` is text: SQLAlchemy's names, ``Markup`` and the like."""

import pytest
import sqlalchemy as sa
from flask import abort
from markupsafe import Markup
from marshmallow import fields, validate
from sqlalchemy.orm import DeclarativeBase, sessionmaker
from sqlalchemy.sql.elements import quoted_name

from flask_questpie_mcp import JSONSchema, Principal, ToolError
from tests.support.apps import make_app
from tests.support.wire import LEGACY, Wire, text_of


class Text(str):
    pass


@pytest.fixture(params=[Text, Markup, lambda text: quoted_name(text, None)])
def s(request):
    return request.param


def test_tool(s):
    app, mcp = make_app()
    field = fields.String(
        data_key=s("size"),
        required=True,
        validate=validate.OneOf([s("a")], [s("Small")]),
        metadata={"title": s("T"), "description": s("D"), "examples": [s("a")]},
    )
    mcp.tool(
        s("echo"),
        access=True,
        scopes=[s("read")],
        title=s("Echo"),
        description=s("Echo it."),
        meta={s("k"): s("v")},
        icons=[{"src": s("https://example.com/a.png")}],
        input_schema={s("x"): field},
        output_schema=JSONSchema({s("type"): s("object"), "required": [s("x")]}),
    )(lambda args, ctx: {s("x"): s(args["x"])})

    wire = Wire(app, "ann")
    assert wire.tools()["echo"]["inputSchema"]["required"] == ["size"]
    assert wire.value("echo", {"size": "a"}) == {"x": "a"}
    assert wire.error("echo", {"sise": "a"})[1].endswith("Did you mean 'size'?")


def test_resource_and_prompt(s):
    app, mcp = make_app()
    shared = {"access": True, "scopes": False, "name": s("a"), "description": s("A.")}
    mcp.resource(s("a://b"), mime_type=s("text/x"), **shared)(lambda a, c: s("hi"))
    mcp.prompt(arguments={s("x"): fields.String()}, **shared)(lambda a, c: s("hi"))

    wire = Wire(app)
    assert wire.result("resources/list")["resources"][0]["uri"] == "a://b"
    assert wire.result("resources/read", {"uri": "a://b"})["contents"] == [
        {"uri": "a://b", "mimeType": "text/x", "text": "hi"}
    ]
    assert wire.result("prompts/list")["prompts"][0]["arguments"][0]["name"] == "x"
    (message,) = wire.result("prompts/get", {"name": "a"})["messages"]
    assert message["content"]["text"] == "hi"


def test_route(s):
    app, mcp = make_app(MCP_ROUTES=[s("find")])
    query = {s("q"): fields.String(required=True)}

    @app.get("/<id>")
    @mcp.expose(
        s("find"),
        access=True,
        description=s("Find."),
        query=query,
        path_values=lambda ctx: {s("id"): s("1")},
    )
    def find(id):
        abort(409, s("Taken."))

    wire = Wire(app, "ann")
    assert wire.tools()["find"]["inputSchema"]["required"] == ["q"]
    assert wire.error("find", {"q": "a"})[0] == "conflict"


def test_collection(s):
    class Base(DeclarativeBase):
        pass

    class Note(Base):
        __table__ = sa.Table(
            "note",
            Base.metadata,
            sa.Column("id", sa.Integer, primary_key=True),
            sa.Column("kind", sa.Enum(s("a"), s("b")), comment=s("Its kind.")),
        )

    engine = sa.create_engine(
        "sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False}
    )
    Base.metadata.create_all(engine)
    entry = {"operations": [s("list"), s("create")], "description": s("Notes.")}

    app, mcp = make_app(
        db_session=sessionmaker(engine),
        MCP_COLLECTIONS={s("notes"): entry},
        MCP_RESOURCES={"collections": [s("notes")]},
    )
    names = Note.__table__.columns.keys()
    mcp.collection(s("notes"), Note, access=True, fields=names, writable=names[1:])

    wire = Wire(app, "ann")
    assert list(wire.tools()) == ["notes_list", "notes_create"]
    assert wire.value("notes_create", {"data": {"kind": "a"}})["kind"] == "a"
    assert '"kind":"a"' in text_of(wire.call("notes_list", {"sort": ["kind"]}))
    assert wire.result("resources/read", {"uri": "questpie://schema/collections"})

    engine.dispose()


def test_while_running(s):
    """Settings, principals, errors, notifications and questions."""
    app, mcp = make_app(MCP_NAME=s("demo"), MCP_INSTRUCTIONS=s("Be brief."))
    mcp.token_loader(lambda token: Principal(s("ann"), scopes=[s("read")]))

    @mcp.tool(access=True, scopes="read")
    def fail(args, ctx):
        ctx.progress(1, 2, s("Half."))
        ctx.log(s("error"), s("Failing."))
        raise ToolError(s("No."), s("conflict"))

    @mcp.tool(access=True, scopes=False)
    def ask(args, ctx):
        ctx.ask(s("q"), s("Well?"), {s("x"): fields.String()})

    wire = Wire(app, "ann", capabilities={"elicitation": {}})
    assert wire.result("server/discover")["instructions"] == "Be brief."
    assert wire.error("fail") == ("conflict", "No.")
    assert Wire(app, "ann", version=LEGACY).error("fail") == ("conflict", "No.")
    assert wire.call("ask")["inputRequests"]["q"]["params"]["message"] == "Well?"

    meta = {"progressToken": 1, "io.modelcontextprotocol/logLevel": "info"}
    wire.result("tools/call", {"name": "fail", "_meta": meta})
    assert wire.notifications[0]["params"]["message"] == "Half."
    assert wire.notifications[1]["params"]["data"] == "Failing."


def test_test_client(s):
    app, mcp = make_app()
    schema = {"x": fields.String()}
    mcp.tool("echo", access=True, scopes=False, input_schema=schema)(lambda a, c: a)
    result = mcp.test_client(app).call_tool(s("echo"), {s("x"): s("a")})
    assert result.structured_content == {"x": "a"}
