"""The forms that ``ctx.ask`` sends."""

import pytest
from marshmallow import fields, validate

from flask_questpie_mcp import ConfigurationError, JSONSchema
from tests.schema.samples import Author, Color
from tests.support import wire as raw
from tests.support.apps import make_app
from tests.support.wire import Wire


def asking(schema, **config):
    app, mcp = make_app(**config)

    @mcp.tool(access=True, scopes=False)
    def ask(args, ctx):
        return ctx.ask("q", "Well?", schema).data

    return Wire(app, capabilities={"elicitation": {}})


def form_of(schema):
    return asking(schema).call("ask")["inputRequests"]["q"]["params"]["requestedSchema"]


def answer(schema, content):
    responses = {"q": {"action": "accept", "content": content}}
    params = {"name": "ask", "inputResponses": responses}
    return asking(schema).result("tools/call", params)


TITLED = [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}]
SIZES = (["s", "l"], ["Small", "Large"])


@pytest.mark.parametrize(
    ("field", "control"),
    [
        (
            fields.Str(
                load_default="a", validate=validate.Length(1), metadata={"title": "T"}
            ),
            {"type": "string", "title": "T", "default": "a", "minLength": 1},
        ),
        (fields.Email(), {"type": "string", "format": "email"}),
        (fields.Date(allow_none=True), {"type": "string", "format": "date"}),
        (fields.UUID(), {"type": "string"}),
        (fields.Str(validate=validate.Regexp("a")), {"type": "string"}),
        (
            fields.Integer(load_default=3, validate=validate.Range(1, 5)),
            {"type": "integer", "default": 3, "minimum": 1, "maximum": 5},
        ),
        (fields.Decimal(load_default="1.5"), {"type": "number", "default": 1.5}),
        (fields.Boolean(load_default=False), {"type": "boolean", "default": False}),
        (fields.Boolean(validate=validate.Equal(True)), {"type": "boolean"}),
        (
            fields.Enum(Color, load_default=Color.RED, allow_none=True),
            {"type": "string", "enum": ["RED", "GREEN"], "default": "RED"},
        ),
        (
            fields.Str(validate=validate.OneOf(*SIZES)),
            {"type": "string", "oneOf": TITLED},
        ),
        (
            fields.Integer(validate=validate.OneOf([1, 2]), load_default=1),
            {"type": "string", "enum": ["1", "2"], "default": "1"},
        ),
        (
            fields.List(fields.Enum(Color), validate=validate.Length(max=1)),
            {
                "type": "array",
                "maxItems": 1,
                "items": {"type": "string", "enum": ["RED", "GREEN"]},
            },
        ),
        (
            fields.List(
                fields.Str(validate=validate.OneOf(*SIZES)), load_default=["s"]
            ),
            {"type": "array", "items": {"anyOf": TITLED}, "default": ["s"]},
        ),
        (
            fields.List(fields.Str, validate=validate.ContainsOnly(*SIZES)),
            {"type": "array", "items": {"anyOf": TITLED}},
        ),
    ],
)
def test_control(field, control):
    """A field becomes one of the controls that the specification lists."""
    assert form_of({"x": field}) == {"type": "object", "properties": {"x": control}}


def test_required():
    """A form names its required fields."""
    assert form_of(Author)["required"] == ["id"]


def test_no_fields():
    """A question without a schema is a plain confirmation."""
    assert form_of(None) == {"type": "object", "properties": {}}


def test_raw_form():
    """A raw form is sent as given."""
    control = {"type": "string", "enum": ["s"], "enumNames": ["Small"]}
    form = {"type": "object", "properties": {"x": control}}
    assert form_of(JSONSchema(form)) == form


def test_answer_is_loaded():
    """An answer is read as arguments are, so a choice gets its own type back."""
    schema = {
        "n": fields.Integer(validate=validate.OneOf([1, 2])),
        "plan": fields.String(load_default="free"),
    }
    assert answer(schema, {"n": "2"})["structuredContent"] == {"n": 2, "plan": "free"}


def test_rule_that_a_form_cannot_show():
    """An answer that breaks a rule which the form left out is asked for again."""
    result = answer({"x": fields.String(validate=validate.Regexp("a"))}, {"x": "b"})
    assert result["resultType"] == "input_required"


@pytest.mark.parametrize(
    "schema",
    [
        {"x": fields.Nested(Author)},
        {"x": fields.List(fields.String)},
        {"x": fields.Raw()},
        JSONSchema({"type": "object", "properties": {"x": {"type": "object"}}}),
    ],
)
def test_not_flat(schema, caplog):
    """A field that no form can show is the app's mistake, and is named in the log."""
    assert asking(schema).error("ask")[0] == "internal"
    assert (
        f"{ConfigurationError.__name__}: The schema of the question 'q'" in caplog.text
    )
    assert "'x', which a form can't show" in caplog.text


def ask_on_2025_06_18(schema, content):
    """Answer on a session of that revision. Return the form and the handler's data."""
    wire = asking(schema, MCP_STORAGE_URI="memory://")
    wire.version = version = "2025-06-18"
    hello = {"protocolVersion": version, "capabilities": {"elicitation": {}}}
    wire.result("initialize", hello)
    sent = raw.message("tools/call", {"name": "ask"}, version=version)
    headers = raw.headers_for(sent, version)
    headers["Mcp-Session-Id"] = wire.response.headers["Mcp-Session-Id"]

    with wire.http.post("/mcp", json=sent, headers=headers, multithread=True) as reply:
        events = (
            raw.validate(each, "tools/call", version)
            for chunk in reply.response
            for each in raw.messages_in(reply.content_type, chunk.decode())
        )
        question = next(events)
        result = {"action": "accept", "content": content}
        response = {"jsonrpc": "2.0", "id": question["id"], "result": result}
        wire.http.post("/mcp", json=response, headers=headers).close()
        data = next(events)["result"]["structuredContent"]

    return question["params"]["requestedSchema"], data


def test_legacy_controls():
    """Revision 2025-06-18 has no multi-select, and has titles in 'enumNames'."""
    choice = fields.String(validate=validate.OneOf(*SIZES), required=True)
    several = fields.List(choice, required=True, metadata={"title": "Sizes"})
    schema = {"x": several, "x_s": choice}
    form, data = ask_on_2025_06_18(schema, {"x_s_": False, "x_l": True, "x_s": "s"})
    unticked = {"type": "boolean", "default": False}
    assert form == {
        "type": "object",
        "properties": {
            "x_s_": unticked | {"title": "Sizes: Small"},
            "x_l": unticked | {"title": "Sizes: Large"},
            "x_s": {"type": "string", "enum": SIZES[0], "enumNames": SIZES[1]},
        },
        "required": ["x_s"],
    }
    assert data == {"x": ["l"], "x_s": "s"}
    assert ask_on_2025_06_18(schema, {"x_s": "s"})[1] == {"x": [], "x_s": "s"}


@pytest.mark.parametrize(
    ("content", "chosen"),
    [({}, ["r"]), ({"x_GREEN": True}, ["r", "g"]), ({"x_RED": False}, [])],
)
def test_legacy_defaults(content, chosen):
    """A box that the answer leaves out keeps its default."""
    schema = {"x": fields.List(fields.Enum(Color), load_default=[Color.RED])}
    form, data = ask_on_2025_06_18(schema, content)
    assert form["properties"]["x_RED"]["default"] is True
    assert data == {"x": chosen}
