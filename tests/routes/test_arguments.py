"""One flat object of arguments reaches the view as a path, a query and a body."""

import marshmallow as ma
import pydantic
import pytest
from flask import request
from jsonschema import Draft202012Validator
from marshmallow import fields

from flask_questpie_mcp import JSONSchema


class Post(ma.Schema):
    title = fields.String(required=True)
    views = fields.Integer(load_default=0)
    summary = fields.String(allow_none=True, data_key="blurb")


def echo(**path):
    return {
        "path": path,
        "query": request.args.to_dict(flat=False),
        "form": request.form.to_dict(flat=False),
        "json": request.get_json(silent=True),
    }


def test_flat_object(site):
    """Each argument goes to its own part, and no default is filled in on the way."""
    query = {"tags": fields.List(fields.String()), "draft": fields.Boolean()}
    site.route("/<int:id>", "PUT", body=Post, query=query)(echo)
    names = ["id", "tags", "draft", "title", "views", "blurb", "clear"]

    assert list(site.schema()["properties"]) == names
    assert site.schema()["required"] == ["id", "title"]
    assert site.value(id=1, tags=["a&b=c", "é"], draft=False, title="T") == {
        "path": {"id": 1},
        "query": {"tags": ["a&b=c", "é"], "draft": ["false"]},
        "form": {},
        "json": {"title": "T"},
    }


@pytest.mark.parametrize(
    "schema", [{"x": fields.Boolean()}, pydantic.create_model("Flag", x=(bool, ...))]
)
@pytest.mark.parametrize(("given", "meant"), [("No", False), (0, False), ("on", True)])
def test_word_for_a_boolean_reaches_the_view_as_one(site, schema, given, meant):
    site.route("/", "POST", body=schema)(echo)
    assert site.value(x=given)["json"]["x"] is meant


def test_arguments_as_models_send_them(site):
    """Numbers and lists in strings, and nulls for what is optional, come out clean."""
    site.route("/", "POST", body=Post, query={"ids": fields.List(fields.Int())})(echo)
    sloppy = site.value(ids="[1, 2]", title="8", views="3", blurb=None, clear=None)
    assert sloppy == site.value(ids=[1, 2], title="8", views=3)
    assert sloppy["json"] == {"title": "8", "views": 3}


def test_clear(site):
    """Only 'clear' sends a null, and only for a field that may be null."""
    site.route("/", "PATCH", body=Post(partial=True))(echo)
    assert site.schema()["properties"]["clear"]["items"]["enum"] == ["blurb"]
    assert site.value(title=None, blurb=None)["json"] == {}
    assert site.value(blurb=None, clear=["blurb"])["json"] == {"blurb": None}
    assert site.error(clear=["title"])[0] == "invalid_input"
    assert "also given" in site.error(blurb="x", clear=["blurb"])[1]


def test_required_null(site):
    """A null is kept where the field is required, since it can only be meant."""
    body = {"parent": fields.Integer(required=True, allow_none=True)}
    site.route("/", "POST", body=body)(echo)
    assert list(site.schema()["properties"]) == ["parent"]
    assert site.value(parent=None)["json"] == {"parent": None}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({}, "title: Missing"),
        ({"title": "T", "views": 1.9}, "views: "),
        ({"title": "T", "page": "x"}, "page: "),
        ({"title": "T", "pgae": 1}, "pgae: Unknown field. Did you mean 'page'?"),
    ],
)
def test_bad_arguments_never_reach_the_view(site, arguments, said):
    """What the schemas refuse is answered without a request."""
    site.route("/", "POST", body=Post, query={"page": fields.Int()})(lambda: 1 / 0)
    code, text = site.error(**arguments)
    assert (code, text[: len(said)]) == ("invalid_input", said)


def test_no_transform_runs_twice(site):
    """The view's own load is the only one whose changes count."""

    class Price(ma.Schema):
        amount = fields.Integer()
        day = fields.Date()

        @ma.pre_load
        def to_cents(self, data, **kwargs):
            data["amount"] *= 100
            return data

        @ma.post_load
        def add_fee(self, data, **kwargs):
            return {"total": data["amount"] + 1, "year": data["day"].year}

    site.route("/", "POST", body=Price)(lambda: Price().load(request.json))
    assert site.value(amount=2, day="2026-03-01") == {"total": 201, "year": 2026}


def test_list_body_is_loaded_only_by_the_view(site):
    """Checking a body of many records runs none of their 'post_load' hooks."""
    made = []

    class Made(Post):
        @ma.post_load
        def make(self, data, **kwargs):
            made.append(data["title"])
            return data

    schema = Made(many=True)
    site.route("/", "POST", body=schema)(lambda: schema.load(request.json))
    site.value(body=[{"title": "a"}, {"title": "b"}])
    assert made == ["a", "b"]
    assert site.error(body=[{"title": "a"}, {"title": 1}])[1].startswith("body.1.title")
    assert site.error(body={"title": "a"})[1] == "body: Invalid type."


def test_validators_see_nested_values_loaded(site):
    """A validator gets a nested value as its 'post_load' makes it, as in the view."""

    class Span(ma.Schema):
        end = fields.Integer()

        @ma.post_load
        def make(self, data, **kwargs):
            return range(data["end"])

    body = {"span": fields.Nested(Span, validate=ma.validate.Length(max=3))}
    site.route("/", "POST", body=body)(echo)
    assert site.value(span={"end": 3})["json"] == {"span": {"end": 3}}
    assert site.error(span={"end": 4})[0] == "invalid_input"


def test_form(site):
    """Form fields are URL-encoded, lists as repeats, with no 'clear'."""
    form = {"name": fields.String(allow_none=True), "ids": fields.List(fields.Int())}
    site.route("/", "POST", form=form)(echo)
    assert list(site.schema()["properties"]) == ["name", "ids"]
    assert site.value(name="a&b +é", ids=[1, 2])["form"] == {
        "name": ["a&b +é"],
        "ids": ["1", "2"],
    }
    assert site.value(name=None)["form"] == {}


def test_colliding_body(site):
    """A body that shares a name with the path goes under 'body', still mended."""

    class WithId(Post):
        id = fields.Integer()

    site.route("/<int:id>", "PUT", body=WithId)(echo)
    assert list(site.schema()["properties"]) == ["id", "body", "clear"]
    assert site.schema()["required"] == ["id", "body"]

    sent = site.value(id=1, body='{"id": "2", "title": "T"}', clear=["blurb"])
    assert sent["path"] == {"id": 1}
    assert sent["json"] == {"id": 2, "title": "T", "blurb": None}
    assert site.error(id=1, body=[1]) == ("invalid_input", "body: Must be an object.")
    assert site.error(id=1, title="T")[0] == "invalid_input"


def test_body_with_a_field_named_clear(site):
    """A body's own 'clear' keeps its meaning."""
    body = {"clear": fields.Boolean(), "note": fields.String(allow_none=True)}
    site.route("/", "POST", body=body)(echo)
    sent = site.value(body={"clear": True}, clear=["note"])
    assert sent["json"] == {"clear": True, "note": None}


def test_body_with_a_field_named_body(site):
    """A field that happens to be called 'body' is an ordinary argument."""
    site.route("/", "POST", body={"body": fields.String()})(echo)
    assert site.value(body='{"a": 1}')["json"] == {"body": '{"a": 1}'}


TITLES = {
    "type": "array",
    "items": {"$ref": "#/$defs/post"},
    "$defs": {"post": {"type": "object", "required": ["title"]}},
}


@pytest.mark.parametrize("body", [Post(many=True), JSONSchema(TITLES)])
def test_body_that_is_not_an_object(site, body):
    """A list is the argument 'body', and is sent as the whole body."""
    site.route("/", "POST", body=body)(echo)
    assert site.schema()["properties"]["body"]["type"] == "array"
    assert site.value(body=[{"title": "T"}])["json"] == [{"title": "T"}]
    assert site.value(body=[])["json"] == []
    assert site.error(body=[{}])[0] == site.error()[0] == "invalid_input"


def test_a_list_body_keeps_its_dialect(site):
    """It is validated by the draft that it names, though it goes under 'body'."""
    cards = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": {"type": "object", "dependencies": {"card": ["expiry"]}},
    }
    site.route("/", "POST", body=JSONSchema(cards))(echo)
    whole = [{"card": "1", "expiry": "2"}]
    assert site.value(body=whole)["json"] == whole
    assert site.error(body=[{"card": "1"}])[0] == "invalid_input"


@pytest.mark.parametrize("section", ["$defs", "definitions"])
@pytest.mark.parametrize(("kind", "sent"), [("array", [1]), ("object", {"id": 1})])
def test_references_under_body(site, section, kind, sent):
    """A body's references still lead to its definitions when it goes under 'body'."""
    count = {"$ref": f"#/{section}/count"}
    body = {"type": kind, section: {"count": {"type": "integer"}}}
    body |= {"items": count} if kind == "array" else {"properties": {"id": count}}
    site.route("/<id>", "POST", body=JSONSchema(body))(echo)
    assert Draft202012Validator(site.schema()).is_valid({"id": "a", "body": sent})
    assert site.value(id="a", body=sent)["json"] == sent


@pytest.mark.parametrize(
    ("body", "valid", "invalid"),
    [
        ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]], [1]),
        (
            {
                "type": "object",
                "properties": {
                    "id": {"type": "integer"},
                    "parent": {"$ref": "#/properties/id"},
                },
            },
            {"parent": 1},
            {"parent": "x"},
        ),
    ],
)
def test_references_into_a_body_move_with_it(site, body, valid, invalid):
    site.route("/<id>", "POST", body=JSONSchema(body))(echo)
    listed = Draft202012Validator(site.schema())
    assert listed.is_valid({"id": "a", "body": valid})
    assert not listed.is_valid({"id": "a", "body": invalid})
    assert site.value(id="a", body=valid)["json"] == valid
    assert site.error(id="a", body=invalid)[0] == "invalid_input"


def test_open_body(site):
    """A body that takes any field gets whatever no other part claims."""
    site.route("/<int:id>", "POST", body=JSONSchema({"type": "object"}))(echo)
    assert site.value(id=1, anything=[1])["json"] == {"anything": [1]}


def test_open_body_is_sent_as_it_was_checked(site):
    """A field that the body's schema doesn't name is mended too."""
    counts = JSONSchema({"type": "object", "additionalProperties": {"type": "integer"}})
    site.route("/<name>", "POST", body=counts)(echo)
    sent = site.value(name="7", apples="8")
    assert (sent["path"], sent["json"]) == ({"name": "7"}, {"apples": 8})


def test_no_body_is_sent_unless_declared(site):
    """The view never sees the MCP message as its own body."""
    site.route("/", "POST")(
        lambda: [request.content_type, request.get_data(True, True)]
    )
    assert site.value() == {"value": [None, ""]}
    assert site.error(extra=1)[0] == "invalid_input"
