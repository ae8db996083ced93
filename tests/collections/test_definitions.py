"""What hosts and directories need of a tool's definition, and of the instructions."""

import json

import pytest
import sqlalchemy as sa
from marshmallow import Schema, fields
from sqlalchemy.orm import declarative_base

from flask_questpie_mcp import JSONSchema, authenticated
from tests.collections.blog import is_ann, open_blog, serve_blog
from tests.support.apps import OPEN, make_app
from tests.support.wire import LEGACY, Wire

HINTS = {"readOnlyHint", "destructiveHint", "openWorldHint"}


@pytest.fixture
def blog(lite):
    return open_blog(lite)


def objects(node):
    if isinstance(node, dict) and node.get("type") == "object":
        yield node

    if isinstance(node, dict | list):
        for each in node.values() if isinstance(node, dict) else node:
            yield from objects(each)


def instructions(wire):
    if wire.version == LEGACY:
        result = wire.result("initialize", {"protocolVersion": LEGACY})
    else:
        result = wire.result("server/discover")

    return result.get("instructions")


@pytest.mark.parametrize("shared", [False, True])
def test_generated_tools_are_complete(blog, shared):
    """Each has a title and every hint, and says of each object whether it is open."""
    serve_blog(blog, MCP_SHARED_TOOLS=shared, MCP_BATCH_WRITES=True)

    for tool in blog.wire().tools().values():
        assert tool["title"] and HINTS <= tool["annotations"].keys()
        assert all("additionalProperties" in each for each in objects(tool))


def test_tool_that_filters_explains_it(blog):
    """It has the operators, and the fields that this caller can read."""
    serve_blog(blog, posts={"field_access": {"status": {"read": is_ann}}})
    ann, bob = (blog.wire(user).tools()["posts_count"] for user in "12")
    assert "startsWith" in bob["inputSchema"]["properties"]["where"]["description"]
    assert "title (text)" in bob["description"]
    assert "author (users)" in bob["description"]
    assert "status" in ann["description"] and "status" not in json.dumps(bob)


def test_declared_objects_stay_open():
    app, mcp = make_app()
    schema = {"extra": fields.List(fields.Dict(allow_none=True))}
    mcp.tool(name="save", input_schema=schema, **OPEN)(lambda args, ctx: None)
    listed = Wire(app).tools()["save"]["inputSchema"]
    assert listed["properties"]["extra"]["items"]["additionalProperties"] is True
    assert listed["additionalProperties"] is False


def test_json_column_stays_open(lite):
    class Note(declarative_base()):
        __tablename__ = "note"
        id = sa.Column(sa.Integer, primary_key=True)
        tags = sa.Column(sa.JSON)

    class NoteSchema(Schema):
        id = fields.Integer(dump_only=True)
        tags = fields.Dict()

    lite.collection("notes", Note, schema=NoteSchema, writable=["tags"], access=True)
    data = lite.wire().tools()["notes_create"]["inputSchema"]["properties"]["data"]
    assert data["properties"]["tags"]["additionalProperties"] is True


def test_unevaluated_properties_keep_their_meaning():
    app, mcp = make_app()
    schema = {"type": "object", "properties": {}, "unevaluatedProperties": False}
    declared = JSONSchema(schema)
    mcp.tool(name="save", input_schema=declared, **OPEN)(lambda args, ctx: None)
    assert Wire(app).tools()["save"]["inputSchema"] == schema


@pytest.mark.parametrize("shared", [False, True])
def test_instructions_name_the_callers_collections(blog, shared):
    """A hidden collection is not named, with single tools or shared ones."""
    serve_blog(blog, users={"access": is_ann}, MCP_SHARED_TOOLS=shared)
    ann, bob = (instructions(blog.wire(user)) for user in "12")
    assert "posts" in bob and "(list, count, " in bob
    assert "users" in ann and "users" not in bob


@pytest.mark.parametrize("options", [{}, {"version": LEGACY}])
def test_instructions_name_the_callers_tools(options):
    """They follow rules, scopes and switches, and are left out if nothing is left."""
    app, mcp = make_app()

    for name in ("sow", "reap", "rest"):
        mcp.tool(name=name, access=authenticated, scopes=name)(lambda args, ctx: None)

    with app.app_context():
        mcp.get_tool("rest").disable()

    assert instructions(Wire(app, "ann", **options)).endswith("\nTools: sow, reap.")
    assert instructions(Wire(app, "ann|sow", **options)).endswith("\nTools: sow.")
    assert instructions(Wire(app, **options)) is None


def test_instructions_stay_short():
    app, mcp = make_app()

    for number in range(60):
        mcp.tool(name=f"{'long' * 9}{number}", **OPEN)(lambda args, ctx: None)

    assert len(instructions(Wire(app))) < 1000


def test_connecting_runs_rules_only_within_the_rate_limit():
    """Past it a client connects without instructions. It uses up none of its calls."""
    app, mcp = make_app(MCP_RATE_LIMIT="2/hour")
    runs = []

    @mcp.tool(access=lambda ctx: not runs.append(ctx), scopes=False)
    def sow():
        return {}

    wire = Wire(app, "ann")
    assert [bool(instructions(wire)) for _ in range(4)] == [True, True, False, False]
    assert len(runs) == 2
    assert wire.value("sow") == wire.value("sow") == {}
