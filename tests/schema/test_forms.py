"""The forms that ``ctx.ask`` sends."""

import pytest
from marshmallow import fields, validate

from flask_questpie_mcp import ConfigurationError, JSONSchema
from flask_questpie_mcp.schema.forms import legacy_answer, legacy_form
from tests.support.apps import make_app
from tests.support.wire import Wire

from .samples import Author, Color


def asking(schema):
    app, mcp = make_app()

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


def test_legacy_controls():
    """Revision 2025-06-18 has no multi-select, and gives titles in 'enumNames'."""
    choice = fields.String(validate=validate.OneOf(*SIZES), required=True)
    several = fields.List(choice, required=True, metadata={"title": "Sizes"})
    form = form_of({"x": several, "x_s": choice})
    unticked = {"type": "boolean", "default": False}
    assert legacy_form(form) == {
        "type": "object",
        "properties": {
            "x_s_": unticked | {"title": "Sizes: Small"},
            "x_l": unticked | {"title": "Sizes: Large"},
            "x_s": {"type": "string", "enum": SIZES[0], "enumNames": SIZES[1]},
        },
        "required": ["x_s"],
    }
    sent = {"x_s_": False, "x_l": True, "x_s": "s"}
    assert legacy_answer(form, sent) == {"x": ["l"], "x_s": "s"}
    assert legacy_answer(form, {"x_s": "s"}) == {"x": [], "x_s": "s"}


def test_legacy_defaults():
    """A box that the answer leaves out keeps its default."""
    form = form_of({"x": fields.List(fields.Enum(Color), load_default=[Color.RED])})
    assert legacy_form(form)["properties"]["x_RED"]["default"] is True
    assert legacy_answer(form, {}) == {}
    assert legacy_answer(form, {"x_GREEN": True}) == {"x": ["RED", "GREEN"]}
