"""What each built-in field advertises, loads and dumps."""

import datetime as dt
import enum
import ipaddress as ip
from decimal import Decimal
from uuid import UUID

import pytest
from jsonschema import Draft202012Validator
from marshmallow import Schema, fields, validate

from flask_questpie_mcp import ConfigurationError

from .probe import Probe, input_node, output_node, returns, takes
from .samples import Author, Color, Level

UTC = dt.timezone.utc
ID = "12345678-1234-5678-1234-567812345678"
NOON = dt.datetime(2026, 3, 1, 12)
NOON_TEXT = "2026-03-01T12:00:00+00:00"
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
DATE_TIME = {"type": "string", "format": "date-time"}

# The field, part of its input schema, a value as JSON, and the same in Python.
FIELDS = [
    (fields.String(), STRING, "é", "é"),
    (fields.Email(), {"format": "email"}, "a@example.com", "a@example.com"),
    (fields.URL(), {"format": "uri"}, "https://example.com", "https://example.com"),
    (fields.URL(relative=True), {"format": "uri-reference"}, "/a", "/a"),
    (fields.UUID(), {"type": "string", "format": "uuid"}, ID, UUID(ID)),
    (fields.Integer(), INTEGER, 8, 8),
    (fields.Integer(strict=True), INTEGER, 8, 8),
    (fields.Float(), {"type": "number"}, 1.5, 1.5),
    (fields.Decimal(), {"type": ["string", "number"]}, "1.50", Decimal("1.50")),
    (fields.Decimal(2, as_string=True), {}, "1.50", Decimal("1.50")),
    (fields.Boolean(), {"type": "boolean"}, True, True),
    (fields.DateTime(), DATE_TIME, NOON_TEXT, NOON.replace(tzinfo=UTC)),
    (fields.AwareDateTime(), DATE_TIME, NOON_TEXT, NOON.replace(tzinfo=UTC)),
    (fields.NaiveDateTime(), DATE_TIME, NOON_TEXT, NOON),
    (fields.DateTime("timestamp"), {"type": "number"}, 1772366400, NOON),
    (fields.DateTime("timestamp_ms"), {"minimum": 0}, 1772366400000, NOON),
    (fields.DateTime("rfc"), STRING, "Sun, 01 Mar 2026 12:00:00 -0000", NOON),
    (
        fields.DateTime("%d.%m.%Y %H"),
        {"description": "In the format %d.%m.%Y %H."},
        "01.03.2026 12",
        NOON,
    ),
    (fields.Date(), {"format": "date"}, "2026-03-01", NOON.date()),
    (fields.Time(), STRING, "12:00:00", NOON.time()),
    (fields.TimeDelta(), {"description": "In seconds."}, 90, dt.timedelta(0, 90)),
    (fields.TimeDelta("days"), {"description": "In days."}, 2, dt.timedelta(2)),
    (fields.IP(), STRING, "::1", ip.ip_address("::1")),
    (fields.IPv4(), {"format": "ipv4"}, "192.0.2.1", ip.ip_address("192.0.2.1")),
    (fields.IPv6(), {"format": "ipv6"}, "::1", ip.ip_address("::1")),
    (fields.IPInterface(), STRING, "::1/64", ip.ip_interface("::1/64")),
    (fields.IPv4Interface(), STRING, "192.0.2.1/24", ip.ip_interface("192.0.2.1/24")),
    (fields.IPv6Interface(), STRING, "::1/64", ip.ip_interface("::1/64")),
    (fields.Enum(Color), {"enum": ["RED", "GREEN"]}, "RED", Color.RED),
    (fields.Enum(Color, by_value=True), {"enum": ["r", "g"]}, "r", Color.RED),
    (
        fields.Enum(Level, by_value=fields.Integer),
        {"type": "integer", "description": "One of: 1, 2."},
        2,
        Level.HIGH,
    ),
    (fields.Constant("v1"), {"enum": ["v1"], "default": "v1"}, "v1", "v1"),
    (fields.Raw(), {}, {"a": [1]}, {"a": [1]}),
    (fields.List(fields.Integer), {"type": "array", "items": INTEGER}, [1], [1]),
    (
        fields.Tuple((fields.String, fields.Integer)),
        {"items": {"anyOf": [STRING, INTEGER]}, "minItems": 2, "maxItems": 2},
        ["a", 1],
        ("a", 1),
    ),
    (
        fields.Tuple((fields.Integer, fields.Integer)),
        {"items": INTEGER},
        [1, 2],
        (1, 2),
    ),
    (fields.Dict(), {"type": "object"}, {"a": None}, {"a": None}),
    (
        fields.Dict(fields.Integer, fields.String),
        {"propertyNames": {"pattern": "^-?[0-9]+$"}, "additionalProperties": STRING},
        {"1": "a"},
        {1: "a"},
    ),
    (
        fields.Dict(fields.Enum(Color), fields.Date),
        {"propertyNames": {"type": "string", "enum": ["RED", "GREEN"]}},
        {"RED": "2026-03-01"},
        {Color.RED: NOON.date()},
    ),
    (
        fields.Nested(Author),
        {"required": ["id"]},
        {"id": 1, "fullName": "Ann"},
        {"id": 1, "name": "Ann"},
    ),
    (fields.Nested(Author, many=True), {"type": "array"}, [{"id": 1}], [{"id": 1}]),
    (fields.Nested(Author(many=True)), {"type": "array"}, [{"id": 1}], [{"id": 1}]),
    (fields.Nested({"n": fields.Int()}), {"properties": {"n": INTEGER}}, {}, {}),
    (fields.Pluck(Author, "name"), STRING, "Ann", {"name": "Ann"}),
    (fields.Pluck(Author, "id", many=True), {"items": INTEGER}, [1], [{"id": 1}]),
]


@pytest.mark.parametrize(
    ("field", "keywords", "json", "python"),
    FIELDS,
    ids=[type(row[0]).__name__ for row in FIELDS],
)
def test_round_trip(field, keywords, json, python):
    """A field loads and dumps the JSON that it advertises."""
    node = input_node(field)
    assert keywords.items() <= node.items()
    Draft202012Validator(node).validate(json)
    assert takes(field).loads({"x": json}) == {"x": python}
    assert returns(field).dumps({"x": python}) == {"x": json}
    Draft202012Validator(output_node(field)).validate(json)


@pytest.mark.parametrize(
    "field", [row[0] for row in FIELDS], ids=lambda f: type(f).__name__
)
def test_odd_values(field):
    """Whatever a field is sent, it loads it or says why not, and never crashes."""
    probe = takes(field)
    odd = [True, -1, 1.9, 1e308, 10**400, "", "nan", "mro", "\0", [], [[]], {"a": {}}]

    for value in odd:
        result = probe.wire.call("probe", {"x": value})

        if result.get("isError"):
            assert result["_meta"]["questpie/error"]["code"] == "invalid_input", value


@pytest.mark.parametrize(
    "field",
    [fields.Decimal(), fields.Float(as_string=True), fields.Int(as_string=True)],
)
def test_numbers_dumped_as_strings(field):
    """A number that is dumped as a string is advertised as one."""
    assert output_node(field) == STRING
    assert float(returns(field).dumps({"x": 2})["x"]) == 2


def test_bounded_integer_result():
    """An integer result is advertised as a possible string only if it can be large."""
    assert output_node(fields.Integer())["type"] == ["integer", "string"]
    assert output_node(fields.Int(validate=validate.Range(0, 9)))["type"] == "integer"


def test_own_boolean_words():
    """A boolean that takes only its own words advertises those."""
    field = fields.Boolean(truthy={"ja"}, falsy={"nein"})
    assert input_node(field) == {"type": "string", "enum": ["ja", "nein"]}
    assert takes(field).loads({"x": "ja"}) == {"x": True}


def test_flags():
    """Flags by value may be combined."""
    Mode = enum.Flag("Mode", "READ WRITE")
    field = fields.Enum(Mode, by_value=True)
    assert input_node(field)["description"] == "A sum of: 1 (READ), 2 (WRITE)."
    assert takes(field).loads({"x": 3}) == {"x": Mode.READ | Mode.WRITE}
    assert returns(field).dumps({"x": Mode.READ | Mode.WRITE}) == {"x": 3}


def test_enum_that_json_cannot_name():
    """An enum whose values no JSON can equal is refused when declared."""
    Rate = enum.Enum("Rate", {"LOW": Decimal("0.1")})

    with pytest.raises(ConfigurationError, match="'by_value' must be a field"):
        takes(fields.Enum(Rate, by_value=True))

    field = fields.Enum(Rate, by_value=fields.Decimal)
    assert takes(field).loads({"x": "0.1"}) == {"x": Rate.LOW}


def test_delimited_list():
    """webargs' list in one string is advertised, and read, as a string."""
    field = pytest.importorskip("webargs.fields").DelimitedList(fields.Integer())
    assert input_node(field)["type"] == "string"
    assert takes(field).loads({"x": "1,2"}) == {"x": [1, 2]}


def test_length_of_a_delimited_list():
    """Its length counts items, so it is not advertised as the string's."""
    kind = pytest.importorskip("webargs.fields").DelimitedList
    field = kind(fields.Integer(), validate=validate.Length(1, 3))
    assert input_node(field) == {
        "type": "string",
        "description": "Separated by ','. Fewest items: 1. Most items: 3.",
    }
    assert returns(field).dumps({"x": [10, 20]}) == {"x": "10,20"}


class Point(fields.Field):
    def _deserialize(self, value, attr, data, **kwargs):
        return complex(*value)


@pytest.mark.parametrize("field", [Point(), fields.Function(deserialize=str)])
def test_unknown_field(field):
    """A field that can't be described is refused by name, with the fix."""
    with pytest.raises(ConfigurationError, match=r"'probe'.*'a\.x'.*json_schema"):
        Probe({"a": fields.Nested({"x": field})})


def test_stated_schema():
    """A stated schema is advertised, and arguments are read by it."""
    stated = {"type": "array", "items": {"type": "integer", "maximum": 2**63}}
    field = Point(metadata={"json_schema": stated, "description": "X and Y."})
    assert input_node(field) == {**stated, "description": "X and Y."}
    assert takes(field).loads({"x": '[1, "2"]'}) == {"x": 1 + 2j}


def test_added_keywords():
    """A stated schema that has no type adds to what the field says."""
    field = fields.Integer(metadata={"json_schema": {"multipleOf": 5}})
    assert input_node(field) == {"type": "integer", "multipleOf": 5}
    assert returns(field).dumps({"x": 10}) == {"x": 10}
    assert returns(field).fails({"x": 11}) == "internal"


def test_computed_fields():
    """Method and Function fields go by their stated schemas, in their own direction."""

    class Name(Schema):
        upper = fields.Method("shout", metadata={"json_schema": STRING})
        size = fields.Function(len, metadata={"json_schema": INTEGER})
        code = fields.Function(deserialize=chr, metadata={"json_schema": INTEGER})

        def shout(self, record):
            return record["name"].upper()

    assert Probe(Name).definition["inputSchema"]["properties"] == {"code": INTEGER}
    assert Probe(Name).loads({"code": "65"}) == {"code": "A"}
    assert Probe(None, Name).dumps({"name": "ann"}) == {"upper": "ANN", "size": 1}


def test_metadata():
    """Titles, descriptions, examples and headers are advertised, and nothing else."""
    shown = {"title": "T", "description": "D.", "examples": ["a"], "x-mcp-header": "X"}
    field = fields.String(allow_none=True, metadata={**shown, "secret": 1})
    assert input_node(field) == {"type": "string", **shown}
