"""Schemas of marshmallow-oneofschema."""

import datetime as dt
from dataclasses import dataclass

import pytest
from jsonschema import Draft202012Validator
from marshmallow import Schema, fields, post_load
from marshmallow_oneofschema import OneOfSchema

from flask_questpie_mcp import ConfigurationError
from flask_questpie_mcp.schema.nodes import portability_problems

from .probe import Probe, takes


@dataclass
class Circle:
    size: int
    drawn: dt.datetime | None = None


@dataclass
class Label:
    size: str
    text: str = ""


class CircleSchema(Schema):
    size = fields.Integer(required=True)
    drawn = fields.DateTime(allow_none=True)

    @post_load
    def build(self, data, **kwargs):
        return Circle(**data)


class LabelSchema(Schema):
    size = fields.String(required=True)
    text = fields.String(load_default="none")


class Shape(OneOfSchema):
    type_schemas = {"Circle": CircleSchema, "Label": LabelSchema}


def test_described():
    """The variants are one portable object, whose description tells them apart."""
    definition = Probe(Shape, Shape).definition
    assert portability_problems(definition) == []

    schema = definition["inputSchema"]
    assert schema["required"] == ["type", "size"]
    assert schema["properties"]["type"]["enum"] == ["Circle", "Label"]
    assert schema["properties"]["text"] == {"type": "string"}
    assert "If type is 'Label': size (required), text." in schema["description"]

    validator = Draft202012Validator(schema)
    assert validator.is_valid({"type": "Circle", "size": 1})
    assert validator.is_valid({"type": "Label", "size": "big", "text": "a"})
    assert not validator.is_valid({"type": "Label", "size": "big", "other": 1})


def test_loaded_by_variant():
    """Arguments are coerced and loaded by the variant that they name, at any depth."""
    assert Probe(Shape).loads({"type": "Circle", "size": "2"}) == Circle(2)
    sent = ['{"type": "Circle", "size": 2.0}', {"type": "Label", "size": "2"}]
    assert takes(fields.Nested(Shape, many=True)).loads({"x": sent}) == {
        "x": [Circle(2), {"size": "2", "text": "none"}]
    }


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        ({"size": 1}, "type: Missing data for required field."),
        ({"type": "hunter2"}, "type: Must be one of: Circle, Label."),
        ({"type": ["a"]}, "type: Must be one of: Circle, Label."),
        ({"type": "Circle", "size": 1.5}, "size: Not a valid integer."),
        ({"type": "Circle", "size": 1, "text": "a"}, "text: Unknown field."),
        (
            {"type": "Label", "size": "a", "txet": "a"},
            "txet: Unknown field. Did you mean 'text'?",
        ),
    ],
)
def test_refused(sent, text):
    assert Probe(Shape).refuses(sent) == text


def test_dumped():
    probe = Probe(None, Shape(many=True))
    assert probe.dumps([Circle(1, dt.datetime(2026, 3, 1)), Label("a")])["value"] == [
        {"type": "Circle", "size": 1, "drawn": "2026-03-01T00:00:00+00:00"},
        {"type": "Label", "size": "a", "text": ""},
    ]
    assert probe.fails([object()]) == "internal"


def test_no_variants():
    with pytest.raises(ConfigurationError, match="no 'type_schemas'"):
        Probe(OneOfSchema)
