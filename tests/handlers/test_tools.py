"""How a custom tool is listed, and what each kind of value that it returns becomes."""

import json
from dataclasses import dataclass
from decimal import Decimal

import pytest
from markupsafe import Markup
from marshmallow import Schema, fields, post_load, validate
from mcp_types import (
    AudioContent,
    CallToolResult,
    EmbeddedResource,
    Icon,
    ImageContent,
    TextContent,
    TextResourceContents,
)

from tests.support.apps import OPEN, make_app
from tests.support.wire import REVISIONS, Wire, text_of

TEXT = TextContent(text="Hello.")
COUNT = {"n": fields.Integer(required=True, validate=validate.Range(min=0))}


@dataclass
class Point:
    x: int
    y: Decimal


def giving(value, version=REVISIONS[0], **options):
    app, mcp = make_app()
    mcp.tool("give", **OPEN, **options)(lambda args, ctx: value)
    return Wire(app, version=version)


def test_defaults():
    """A tool has its function's name and docstring, no arguments, and no claims."""
    app, mcp = make_app()

    @mcp.tool(**OPEN)
    def tidy(args, ctx):
        """Tidy up.

        All of it.
        """

    listed = Wire(app).tools()["tidy"]
    assert listed.pop("inputSchema")["properties"] == {}
    assert listed == {"name": "tidy", "description": "Tidy up.\n\nAll of it."}
    assert Wire(app).error("tidy", {"all": True})[0] == "invalid_input"


def test_options():
    """Each option is listed under its name in the specification."""
    listed = giving(
        None,
        title="Give",
        description="Gives.",
        read_only=True,
        destructive=False,
        idempotent=True,
        open_world=False,
        icons=[Icon(src="https://example.com/a.png", mime_type="image/png")],
        meta={"example.com/team": "a"},
    ).tools()["give"]
    del listed["inputSchema"]
    assert listed == {
        "name": "give",
        "title": "Give",
        "description": "Gives.",
        "annotations": {
            "readOnlyHint": True,
            "destructiveHint": False,
            "idempotentHint": True,
            "openWorldHint": False,
        },
        "icons": [{"src": "https://example.com/a.png", "mimeType": "image/png"}],
        "_meta": {"example.com/team": "a"},
    }


def test_loaded_once():
    """The handler gets what the schema loads, and the schema loads it once."""

    class Doubled(Schema):
        n = fields.Integer()

        @post_load
        def double(self, data, **kwargs):
            return Point(data["n"] * 2, Decimal(0))

    app, mcp = make_app()
    mcp.tool("x", **OPEN, input_schema=Doubled)(lambda args, ctx: args.x)
    assert Wire(app).value("x", {"n": "4"}) == {"value": 8}


def test_context():
    """``ctx`` says how the call came, and what its client can do."""
    app, mcp = make_app()
    mcp.tool("how", **OPEN)(
        lambda args, ctx: [ctx.transport, ctx.access_mode, ctx.client_capabilities]
    )
    wire = Wire(app, capabilities={"roots": {}})
    assert wire.value("how")["value"] == ["http", "user", {"roots": {}}]


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (None, []),
        ("", [""]),
        ('{"a": 1}', ['{"a": 1}']),
        (Markup("<b>"), ["<b>"]),
        (TEXT, ["Hello."]),
        ([TEXT, TEXT], ["Hello.", "Hello."]),
    ],
)
def test_text(value, texts):
    """Text and blocks are content, with no structured value."""
    result = giving(value).call("give")
    assert result["content"] == [{"type": "text", "text": text} for text in texts]
    assert not result.keys() & {"structuredContent", "isError"}


def test_undecodable_text():
    """Half a surrogate pair, as in a file's name, costs only that character."""
    assert text_of(giving("caf\udce9.txt").call("give")) in (
        "caf?.txt",
        "caf\ufffd.txt",
    )


@pytest.mark.parametrize("version", REVISIONS)
def test_media(version):
    """Blocks of every kind go out under their wire names."""
    blocks = [
        ImageContent(data="AA==", mime_type="image/png"),
        AudioContent(data="AA==", mime_type="audio/wav"),
        EmbeddedResource(resource=TextResourceContents(uri="a:b", text="Hi.")),
    ]
    assert giving(blocks, version).call("give")["content"] == [
        {"type": "image", "data": "AA==", "mimeType": "image/png"},
        {"type": "audio", "data": "AA==", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "a:b", "text": "Hi."}},
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({}, "{}"),
        ({"é": None}, '{"é":null}'),
        ([], '{"value":[]}'),
        (["a"], '{"value":["a"]}'),
        (0, '{"value":0}'),
        (False, '{"value":false}'),
        (Point(1, Decimal("2.50")), '{"x":1,"y":"2.50"}'),
        ({"content": [], "isError": True}, '{"content":[],"isError":true}'),
        ({"type": "text", "text": "a"}, '{"type":"text","text":"a"}'),
    ],
)
def test_structured(value, text):
    """Any other value is structured, with the same JSON as text, whatever its keys."""
    result = giving(value).call("give")
    assert result["content"] == [{"type": "text", "text": text}]
    assert result["structuredContent"] == json.loads(text)
    assert "isError" not in result


@pytest.mark.parametrize("value", [object(), [TEXT, "and more"], {"f": len}])
def test_not_json(value):
    """A value that has no JSON form is the server's fault, and is not described."""
    wire = giving(value)
    assert wire.error("give")[0] == "internal"
    assert "object at" not in wire.response.text


def test_whole_result():
    """A ``CallToolResult`` is sent as it is given."""
    given = CallToolResult(
        content=[TEXT], structured_content={"n": 1}, meta={"example.com/a": 1}
    )
    result = giving(given, output_schema=COUNT).call("give")
    assert (text_of(result), result["structuredContent"]) == ("Hello.", {"n": 1})
    assert result["_meta"]["example.com/a"] == 1


def test_whole_error():
    """A ``CallToolResult`` that is an error keeps to the error contract."""
    given = CallToolResult(content=[TEXT, TEXT], structured_content={}, is_error=True)
    error = giving(given, output_schema=COUNT).error("give")
    assert error == ("tool_error", "Hello.\nHello.")


def test_output_schema():
    """The value is dumped through the output schema, which keeps back the rest."""
    wire = giving({"n": 1, "password": "hunter2"}, output_schema=COUNT)
    assert wire.tools()["give"]["outputSchema"]["properties"].keys() == {"n"}
    assert wire.value("give") == {"n": 1}
    assert "hunter2" not in wire.response.text


@pytest.mark.parametrize(
    "value",
    [
        {},
        {"n": None},
        None,
        CallToolResult(content=[TEXT]),
        CallToolResult(content=[], structured_content={"n": "one"}),
    ],
)
def test_misfit(value):
    """A result that breaks the advertised schema is never sent."""
    assert giving(value, output_schema=COUNT).error("give")[0] == "internal"


def test_view_style_error_warns(caplog):
    """A ``(body, status)`` pair is a value like any other, but seldom meant as one."""
    app, mcp = make_app()
    mcp.tool("find", access=True, scopes=False)(lambda a, c: ({"error": "no"}, 404))
    assert Wire(app).value("find") == {"value": [{"error": "no"}, 404]}
    assert "raise ToolError" in caplog.text
