"""What is reported as not portable."""

import enum

import pytest
import sqlalchemy as sa
from marshmallow import Schema, fields, validate
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from flask_questpie_mcp.schema.nodes import portability_problems
from tests.support.apps import make_app
from tests.support.wire import Wire

from .probe import Probe, input_node


def tool(x=None, *, name="add", description="Add.", **root):
    schema = {"type": "object", "properties": {"x": x or {}}, **root}
    return {"name": name, "description": description, "inputSchema": schema}


@pytest.mark.parametrize(
    "definition",
    [
        tool(name="a" * 40, description="a" * 2047),
        tool({"anyOf": [{"type": "string"}, {"type": "array", "items": {}}]}),
        tool({"type": "object", "default": {"$ref": 1}}),
        tool(properties={"prefixItems": {}, "items": {}}),
    ],
)
def test_portable(definition):
    """A portable tool has no problems, even if its data looks like keywords."""
    assert portability_problems(definition) == []


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        (tool(name="messages.reply"), "The name"),
        (tool(name="a" * 41), "The name"),
        (tool(description="a" * 2048), "under 2048"),
        (tool({"description": "a" * 5000}), "under 5000"),
        (tool(properties={"user-id": {}}), "'user-id'"),
        (tool({"properties": {"2fa": {}}}), "'2fa'"),
        (tool(oneOf=[{}]), "'oneOf' at its root"),
        (tool(**{"$schema": "urn:a"}), "'$schema' at its root"),
        (tool({"items": {"anyOf": [{"$ref": "#"}]}}), "'$ref' at 'x'"),
        (tool({"prefixItems": [{}]}), "'prefixItems'"),
        (tool({"items": [{}]}), "a list for 'items'"),
        (tool({"type": ["array", "null"]}), "without 'items'"),
        (tool({"type": "integer", "enum": [1]}), "'enum' at 'x'"),
        (tool({"type": ["string", "null"], "enum": ["a", None]}), "'enum' at 'x'"),
        (tool({"items": {"enum": ["a"]}}), "'enum' at 'x'"),
        (tool({"exclusiveMinimum": 0}), "use 'minimum'"),
        ({**tool(), "outputSchema": {"type": "object"}}, "output schema should be"),
    ],
)
def test_not_portable(definition, words):
    """Each fault is reported once, with its place."""
    (problem,) = portability_problems(definition)
    assert words in problem


def stating(node):
    return fields.Raw(metadata={"json_schema": node})


@pytest.mark.parametrize(
    ("field", "node"),
    [
        (
            fields.Integer(validate=validate.OneOf([10, 20]), allow_none=True),
            {"type": ["integer", "null"], "description": "One of: 10, 20."},
        ),
        (
            fields.String(
                validate=validate.OneOf("a"), load_default=None, metadata={"title": "T"}
            ),
            {
                "anyOf": [{"type": "string", "enum": ["a"]}, {"type": "null"}],
                "title": "T",
            },
        ),
        (stating({"enum": ["a"]}), {"type": "string", "enum": ["a"]}),
        (
            stating({"enum": ["1", 1]}),
            {"type": ["integer", "string"], "description": 'One of: "1", 1.'},
        ),
        (
            stating({"oneOf": [{"enum": [1]}, {"enum": [2]}]}),
            {
                "anyOf": [
                    {"type": "integer", "description": "One of: 1."},
                    {"type": "integer", "description": "One of: 2."},
                ]
            },
        ),
        (
            fields.Dict(fields.Integer(validate=validate.OneOf([1]))),
            {
                "type": "object",
                "propertyNames": {"type": "string", "enum": ["1"]},
                "additionalProperties": True,
            },
        ),
    ],
)
def test_exported_enums_hold_only_strings(field, node):
    assert input_node(field) == node
    assert portability_problems(Probe({"x": field}, {"x": field}).definition) == []


def test_described_choices_are_enforced():
    """A choice that moved to the description holds for arguments and for results."""
    schema = {"x": fields.Integer(validate=validate.OneOf([10, 20]))}
    probe = Probe(schema, schema)
    assert probe.refuses({"x": 15}) == "x: Must be one of: 10, 20."
    assert probe.dumps({"x": 10}) == {"x": 10}
    assert probe.fails({"x": 15}) == "internal"


def test_collections_and_routes():
    class Base(DeclarativeBase):
        pass

    class Level(enum.IntEnum):
        LOW = 1

    class Job(Base):
        __tablename__ = "job"
        id: Mapped[Level] = mapped_column(primary_key=True)
        size: Mapped[int] = mapped_column(comment="In GB.")
        state: Mapped[str | None] = mapped_column(sa.Enum("new", "done"))

    class JobSchema(Schema):
        id = fields.Enum(Level, by_value=True)
        size = fields.Integer(validate=validate.OneOf([10, 20]))
        state = fields.String(validate=validate.OneOf(["new"]), allow_none=True)

    app, mcp = make_app(
        db_session=sessionmaker(sa.create_engine("sqlite://")),
        MCP_COLLECTIONS=dict.fromkeys("ab", ["get", "create", "update"]),
        MCP_ROUTES=["post"],
    )
    names = ["id", "size", "state"]
    mcp.collection("a", Job, access=True, fields=names, writable=names)
    mcp.collection("b", Job, access=True, schema=JobSchema, writable=names)
    app.post("/")(mcp.expose("post", access=True, body=JobSchema)(lambda: {}))

    tools = Wire(app, "ann").tools()
    assert [portability_problems(each) for each in tools.values()] == [[]] * 7
    data = tools["b_create"]["inputSchema"]["properties"]["data"]["properties"]
    assert data["size"]["description"] == "In GB. One of: 10, 20."
    clear = tools["post"]["inputSchema"]["properties"]["clear"]
    assert clear["items"]["enum"] == ["state"]
