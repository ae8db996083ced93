"""Custom resources and URI templates."""

import json

import pytest
from flask import abort

from flask_questpie_mcp import ToolError, authenticated, public_error_code
from tests.support.apps import OPEN, make_app
from tests.support.wire import LEGACY, MODERN, Wire


def read(wire, uri):
    [contents] = wire.result("resources/read", {"uri": uri})["contents"]
    assert contents.pop("uri") == uri
    return contents


def test_listings():
    """URIs and templates are listed apart, each to those who may read it."""
    app, mcp = make_app()

    @mcp.resource("notes://today", **OPEN, mime_type="text/markdown")
    def today(args, ctx):
        """Today's notes."""

    @mcp.resource("notes://{day}", access=authenticated, scopes=False, name="Day")
    def day(args, ctx):
        pass

    assert Wire(app).result("resources/list")["resources"] == [
        {
            "uri": "notes://today",
            "name": "today",
            "description": "Today's notes.",
            "mimeType": "text/markdown",
        }
    ]
    assert Wire(app).result("resources/templates/list")["resourceTemplates"] == []
    assert Wire(app, "ann").result("resources/templates/list")["resourceTemplates"] == [
        {"uriTemplate": "notes://{day}", "name": "Day"}
    ]


@pytest.mark.parametrize(
    ("value", "stated", "contents"),
    [
        ("Grüße", None, {"mimeType": "text/plain", "text": "Grüße"}),
        ("", "text/csv", {"mimeType": "text/csv", "text": ""}),
        (b"\xff", None, {"mimeType": "application/octet-stream", "blob": "/w=="}),
        (b"\xff", "image/png", {"mimeType": "image/png", "blob": "/w=="}),
        ([{"a": 1}], None, {"mimeType": "application/json", "text": '[{"a":1}]'}),
        (0, None, {"mimeType": "application/json", "text": "0"}),
    ],
)
def test_contents(value, stated, contents):
    """A handler returns text, bytes or JSON."""
    app, mcp = make_app()
    mcp.resource("a:b", **OPEN, mime_type=stated)(lambda args, ctx: value)
    assert read(Wire(app), "a:b") == contents


@pytest.mark.parametrize(
    ("template", "uri", "text"),
    [
        ("n://{a}/{b}", "n://1/caf%C3%A9%20x", '{"a":"1","b":"café x"}'),
        ("n:///{+path}", "n:///a/b.txt", '{"path":"a/b.txt"}'),
        ("n://find{?q,page}", "n://find?q=a%26b", '{"q":"a&b"}'),
    ],
)
def test_variables(template, uri, text):
    """A template's variables arrive decoded, as text."""
    app, mcp = make_app()
    mcp.resource(template, **OPEN)(lambda args, ctx: args)
    assert json.loads(read(Wire(app), uri)["text"]) == json.loads(text)


def test_precedence():
    """A fixed URI wins over a template, unless it is hidden from the caller."""
    app, mcp = make_app()
    mcp.resource("n://{id}", **OPEN)(lambda args, ctx: "any")
    mcp.resource("n://own", access=authenticated, scopes=False)(lambda a, c: "own")
    assert read(Wire(app, "ann"), "n://own")["text"] == "own"
    assert read(Wire(app), "n://own")["text"] == "any"


def missing(args, ctx):
    raise ToolError("There is no such note.", "not_found")


@pytest.mark.parametrize(("version", "code"), [(MODERN, -32602), (LEGACY, -32002)])
@pytest.mark.parametrize(
    "uri", ["n://unknown/1", "n://hidden", "n://none", "n://404", "n://raises", "x:%00"]
)
def test_not_found(version, code, uri):
    """Hidden, unknown and missing resources give one and the same error."""
    app, mcp = make_app()
    mcp.resource("n://hidden", access=authenticated, scopes=False)(lambda a, c: "Hi.")
    mcp.resource("n://none", **OPEN)(lambda args, ctx: None)
    mcp.resource("n://404", **OPEN)(lambda args, ctx: abort(404))
    mcp.resource("n://raises", **OPEN)(missing)
    mcp.resource("x:{id}", **OPEN)(lambda args, ctx: "Hi.")
    error = Wire(app, version=version).send("resources/read", {"uri": uri})["error"]
    del error["data"]["questpie/error"]["correlationId"]
    assert error == {
        "code": code,
        "message": "The resource is unknown, or not open to you.",
        "data": {"uri": uri, "questpie/error": {"code": "not_found"}},
    }


def test_scopes():
    """A token that lacks only a scope is told which."""
    app, mcp = make_app()
    mcp.resource("a:b", access=True, scopes="notes")(lambda args, ctx: "Hi.")
    wire = Wire(app, "ann|")
    assert wire.result("resources/list")["resources"] == []
    reply = wire.send("resources/read", {"uri": "a:b"})
    assert (wire.response.status_code, public_error_code(reply)) == (
        403,
        "access_denied",
    )
    assert wire.response.www_authenticate["scope"] == "notes"
    assert read(Wire(app, "ann|notes"), "a:b")["text"] == "Hi."
