"""The messages for invalid arguments."""

import pytest
from marshmallow import Schema, ValidationError, fields, validate, validates_schema

from .probe import Probe, takes
from .samples import Author


def test_all_at_once():
    """Every problem is named by its path, in one reply."""
    probe = Probe(
        {
            "a": fields.Integer(validate=validate.Range(5)),
            "b": fields.String(required=True),
            "c": fields.List(fields.Nested(Author)),
        }
    )
    assert probe.refuses({"a": 1.9, "c": [{"id": 1}, {"id": "x"}]}).splitlines() == [
        "a: Not a valid integer.",
        "b: Missing data for required field.",
        "c.1.id: Not a valid integer.",
    ]


def test_at_most_eight():
    """A flood of problems gets a short reply that says there are more."""
    text = takes(fields.List(fields.Integer)).refuses({"x": ["no"] * 1000})
    assert len(text.splitlines()) == 8
    assert text.endswith("(More problems follow.)")


@pytest.mark.parametrize(
    ("field", "sent", "text"),
    [
        (fields.Dict(values=fields.Int), {"k": "x"}, "x.k: Not a valid integer."),
        (
            fields.Dict(fields.Int),
            {"k": 1},
            "x.k: Not a valid key. Not a valid integer.",
        ),
        (fields.Tuple((fields.Int, fields.Str)), [1, 2], "x.1: Not a valid string."),
        (fields.Pluck(Author, "id"), "a", "x: Not a valid integer."),
        (fields.Pluck(Author, "id", many=True), [1, "a"], "x.1: Not a valid integer."),
    ],
)
def test_paths(field, sent, text):
    """A path leads through the JSON that was sent."""
    assert takes(field).refuses({"x": sent}) == text


def test_misspelt_name():
    """A misspelt name gets the nearest one, at any depth."""
    probe = takes(fields.Nested(Author, many=True))
    text = probe.refuses({"x": [{"id": 1, "fullname": "Ann"}]})
    assert text == "x.0.fullname: Unknown field. Did you mean 'fullName'?"


def test_only_visible_names_are_offered():
    """A field that the caller can't send is never offered."""
    probe = Probe({"salary": fields.Integer(dump_only=True)})
    assert probe.refuses({"salery": 1}) == "salery: Unknown field."


def test_odd_names():
    """An unknown name can't make a reply long, or add lines to it."""
    assert len(Probe().refuses({"a" * 10_000: 1})) < 100
    assert Probe().refuses({"a\nb": 1}) == "'a\\nb': Unknown field."


def refuse(value):
    raise ValidationError(f"{value!r} is taken.")


@pytest.mark.parametrize(
    "field",
    [
        fields.Integer(error_messages={"invalid": "Not {input}."}),
        fields.String(
            validate=validate.OneOf(["a"], error="{input} is not {choices}.")
        ),
        fields.String(validate=refuse),
        fields.Email(),
    ],
)
def test_values_are_not_quoted(field):
    """Not even a message that the app wrote repeats the value."""
    assert "hunter2" not in takes(field).refuses({"x": "hunter2"})
    assert "hunter2" not in takes(fields.List(field)).refuses({"x": ["hunter2"]})


def test_long_quotation():
    """A message that is mostly the value is dropped whole."""
    field = fields.List(fields.String, validate=refuse)
    sent = [f"secret{n}" for n in range(3000)]
    assert takes(field).refuses({"x": sent}) == "x: Invalid value."


def test_bounds_are_kept():
    """A bound is still named when the value happens to equal it."""
    field = fields.Integer(validate=validate.Range(1000, min_inclusive=False))
    assert takes(field).refuses({"x": 1000}) == "x: Must be greater than 1000."


def test_whole_schema():
    """A problem of the arguments as a whole is placed at 'arguments'."""

    class Login(Schema):
        password = fields.String()

        @validates_schema
        def check(self, data, **kwargs):
            raise ValidationError(f"{data['password']} is too weak.")

    assert (
        Probe(Login).refuses({"password": "hunter2"}) == "arguments: ... is too weak."
    )


@pytest.mark.parametrize(
    ("known", "sent", "is_near"),
    [
        ("title", "titel", True),
        ("author_id", "authorId", True),
        ("name", "NAME", True),
        ("tags", "tag", True),
        ("billing_address", "biling_adress", True),
        ("created_at", "updated_at", False),
        ("min_price", "max_price", False),
        ("comments_create", "comments_delete", False),
        ("username", "name", False),
        ("x", "y", False),
    ],
)
def test_only_near_matches_are_suggested(known, sent, is_near):
    hint = f" Did you mean {known!r}?" if is_near else ""
    probe = Probe({known: fields.String()})
    assert probe.refuses({sent: "a"}) == f"{sent}: Unknown field.{hint}"
