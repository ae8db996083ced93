"""Arguments that a client repeats in headers, for proxies to route by."""

import pytest

from flask_questpie_mcp import JSONSchema
from tests.support.apps import make_app
from tests.support.wire import LEGACY, Wire

SCHEMA = {
    "type": "object",
    "properties": {
        "region": {"type": "string", "x-mcp-header": "Region"},
        "target": {
            "type": "object",
            "properties": {"shard": {"type": "integer", "x-mcp-header": "Shard"}},
        },
    },
}


@pytest.fixture
def app():
    app, mcp = make_app()

    for name, access in (("echo", True), ("hidden", False)):
        mcp.tool(name, access=access, scopes=False, input_schema=JSONSchema(SCHEMA))(
            lambda args, ctx: args
        )

    return app


def call(wire, arguments, mirrored, name="echo"):
    headers = {f"Mcp-Param-{key}": value for key, value in mirrored.items()}
    return wire.send("tools/call", {"name": name, "arguments": arguments}, headers)


def test_advertised(app):
    """The annotation reaches the client as it was written."""
    listed = Wire(app).tools()["echo"]["inputSchema"]["properties"]
    assert listed["region"] == SCHEMA["properties"]["region"]
    assert (
        listed["target"]["properties"] == SCHEMA["properties"]["target"]["properties"]
    )


@pytest.mark.parametrize(
    ("arguments", "mirrored", "read"),
    [
        ({}, {}, {}),
        ({"region": None}, {}, {}),
        ({"region": "eu"}, {"Region": " eu "}, {"region": "eu"}),
        ({"region": "é"}, {"Region": "=?base64?w6k=?="}, {"region": "é"}),
        ({"target": {"shard": 7}}, {"Shard": "7"}, {"target": {"shard": 7}}),
        ({"target": {"shard": "7"}}, {"Shard": "7"}, {"target": {"shard": 7}}),
        ('{"region": "eu"}', {"Region": "eu"}, {"region": "eu"}),
    ],
)
def test_agree(app, arguments, mirrored, read):
    """A call whose headers say what its body says runs."""
    assert call(Wire(app), arguments, mirrored)["result"]["structuredContent"] == read


@pytest.mark.parametrize(
    ("arguments", "mirrored"),
    [
        ({"region": "eu"}, {}),
        ({"region": "eu"}, {"Region": "us"}),
        ({"region": "eu"}, {"Region": "=?base64?!?="}),
        ({}, {"Region": "eu"}),
        ({"target": {"shard": 7}}, {"Shard": "8"}),
        ('{"region": "eu"}', {}),
        ({"target": '{"shard": 7}'}, {}),
        ({"target": '{"shard": 7}'}, {"Shard": "8"}),
    ],
)
def test_differ(app, arguments, mirrored):
    """No value reaches the handler that a proxy saw otherwise, or did not see."""
    wire = Wire(app)
    assert call(wire, arguments, mirrored)["error"]["code"] == -32020
    assert wire.response.status_code == 400


def test_legacy(app):
    """An older client, which knows no such headers, needs none."""
    assert Wire(app, version=LEGACY).value("echo", {"region": "eu"}) == {"region": "eu"}


def test_hidden(app):
    """A wrong header does not tell a hidden tool from an unknown one."""
    wire = Wire(app)

    for name in ("hidden", "unknown"):
        assert call(wire, {"region": "eu"}, {}, name)["error"]["code"] == -32602
        assert wire.response.status_code == 200
