"""What each built-in validator advertises, and that the exact rule is enforced."""

import datetime as dt
import re
from decimal import Decimal

import pytest
from marshmallow import fields as f
from marshmallow import validate as v

from .probe import input_node, output_node, returns, takes
from .samples import Color

DAY = dt.date(2026, 3, 1)
HOUR = dt.timedelta(hours=1)

# The field, part of its input schema, a value that passes, and one that does not.
RULES = [
    (f.Int(validate=v.Range(1, 5)), {"minimum": 1, "maximum": 5}, 5, 6),
    (f.Int(validate=v.Range(0, min_inclusive=False)), {"minimum": 1}, 1, 0),
    (f.Int(validate=v.Range(max=5, max_inclusive=False)), {"maximum": 4}, 4, 5),
    (f.Int(validate=v.Range(0.5, 2.5)), {"minimum": 1, "maximum": 2}, 2, 3),
    (f.Int(validate=v.Range(0, float("inf"))), {"minimum": 0}, 9, -1),
    (
        f.Float(validate=v.Range(0, min_inclusive=False)),
        {"minimum": 0, "description": "More than 0."},
        0.1,
        0,
    ),
    (
        f.Decimal(validate=v.Range(Decimal("0.01"))),
        {"type": "number", "minimum": 0.01},
        "0.01",
        0.009,
    ),
    (f.TimeDelta("minutes", validate=v.Range(max=HOUR)), {"maximum": 60}, 60, 61),
    (
        f.Date(validate=v.Range(DAY)),
        {"description": "At least 2026-03-01."},
        "2026-03-01",
        "2026-02-28",
    ),
    (
        f.DateTime(validate=v.Range(dt.datetime(2026, 3, 1))),
        {"description": "At least 2026-03-01T00:00:00+00:00."},
        "2026-03-01T00:00:00Z",
        "2026-03-01T01:00:00+02:00",
    ),
    (f.Str(validate=v.Length(1, 2)), {"minLength": 1, "maxLength": 2}, "😀😀", "abc"),
    (f.Str(validate=v.Length(equal=1)), {"minLength": 1, "maxLength": 1}, "a", ""),
    (f.List(f.Int, validate=v.Length(1)), {"minItems": 1}, [1], []),
    (f.Dict(validate=v.Length(max=0)), {"maxProperties": 0}, {}, {"a": 1}),
    (f.Str(validate=v.OneOf({"b", "a"})), {"enum": ["a", "b"]}, "a", "c"),
    (
        f.Str(validate=v.OneOf("a"), allow_none=True),
        {"anyOf": [{"type": "string", "enum": ["a"]}, {"type": "null"}]},
        None,
        "c",
    ),
    (
        f.Int(validate=v.OneOf([1, 2], ["Low", "High"])),
        {"type": "integer", "description": "1: Low; 2: High. One of: 1, 2."},
        1,
        3,
    ),
    (f.Date(validate=v.OneOf([DAY])), {"enum": ["2026-03-01"]}, str(DAY), "2026-03-02"),
    (
        f.Decimal(validate=v.OneOf([Decimal("1.5")])),
        {"description": "One of: 1.5."},
        1.5,
        2,
    ),
    (f.Enum(Color, validate=v.OneOf([Color.RED])), {"enum": ["RED"]}, "RED", "GREEN"),
    (f.Bool(validate=v.Equal(True)), {"description": "One of: true."}, True, False),
    (
        f.Str(validate=v.NoneOf(["root"])),
        {"not": {"type": "string", "enum": ["root"]}},
        "a",
        "root",
    ),
    (
        f.List(f.Str, validate=v.ContainsOnly(["a"])),
        {"items": {"type": "string", "enum": ["a"]}},
        ["a", "a"],
        ["a", "b"],
    ),
    (
        f.List(f.Int, validate=v.ContainsNoneOf([0])),
        {"items": {"type": "integer", "description": "Not one of: 0."}},
        [1],
        [1, 0],
    ),
    (
        f.Str(validate=v.ContainsOnly("01")),
        {"description": "Made only of: 0, 1."},
        "10",
        "2",
    ),
    (f.Str(validate=v.Regexp("[a-z]+")), {"pattern": "^[a-z]+"}, "a1", "1a"),
    (
        f.Str(validate=[v.Regexp("a"), v.Regexp(".*z")]),
        {"pattern": "^a", "allOf": [{"pattern": "^.*z"}]},
        "az",
        "ab",
    ),
    (f.Str(validate=v.Email()), {"format": "email"}, "a@example.com", "a"),
    (
        f.Str(validate=v.URL(schemes={"https"})),
        {"format": "uri", "description": "Schemes: https."},
        "https://example.com",
        "http://example.com",
    ),
    (
        f.Int(validate=[v.And(v.Range(0, 9), v.And(v.Range(2))), v.Range(max=20)]),
        {"minimum": 2, "maximum": 9},
        2,
        1,
    ),
    (f.Str(validate=[v.OneOf("ab"), v.OneOf("bc")]), {"enum": ["b"]}, "b", "a"),
    (f.Str(validate=v.Predicate("isupper")), {"type": "string"}, "A", "a"),
]


@pytest.mark.parametrize(("field", "keywords", "good", "bad"), RULES)
def test_rule(field, keywords, good, bad):
    """A validator is advertised as far as it can be, and enforced exactly."""
    probe = takes(field)
    assert keywords.items() <= input_node(field).items()
    assert probe.loads({"x": good}).keys() == {"x"}
    assert probe.refuses({"x": bad}).startswith("x: ")


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        (f.Int(validate=v.Range(1, 5)), 5, 6),
        (f.Int(validate=v.OneOf([1, 2**60])), 2**60, 2),
        (f.Str(validate=v.Length(max=2)), "ab", "abc"),
        (f.Str(validate=v.OneOf(["a"])), "a", "b"),
        (f.Str(validate=v.NoneOf(["a"])), "b", "a"),
        (f.Str(validate=[v.Regexp("a"), v.Regexp(".*z")]), "az", "ab"),
        (f.List(f.Str, validate=v.ContainsOnly(["a"])), ["a"], ["b"]),
        (f.Dict(f.Str(validate=v.Length(max=1))), {"a": 1}, {"ab": 1}),
    ],
)
def test_rule_on_results(field, good, bad):
    """A result that breaks an advertised rule is not sent."""
    probe = returns(field)
    assert probe.dumps({"x": good}).keys() == {"x"}
    assert probe.fails({"x": bad}) == "internal"


def test_equal_decimals():
    """A decimal choice still fits when the result has more zeros."""
    probe = returns(f.Decimal(validate=v.OneOf([Decimal("1.5")])))
    assert probe.dumps({"x": Decimal("1.50")}) == {"x": "1.50"}


def test_no_choices():
    """Having no choices is not advertised as an empty enum, which hosts refuse."""
    assert input_node(f.Str(validate=v.OneOf([]))) == {"type": "string", "not": {}}


@pytest.mark.parametrize(
    ("regex", "pattern"),
    [
        (r"^\d{3}-\d{2,}$", r"^\d{3}-\d{2,}$"),
        (r"a|b", r"^(?:a|b)"),
        (r"^a|b", r"^(?:^a|b)"),
        (r"\A[\w\-.]+?\Z", r"^[\w\-.]+?$"),
        (r"(?!x)(?:[^/|]\.)*", r"^(?!x)(?:[^/|]\.)*"),
    ],
)
def test_portable_pattern(regex, pattern):
    """A pattern is anchored as Python's match anchors it."""
    assert input_node(f.Str(validate=v.Regexp(regex)))["pattern"] == pattern


@pytest.mark.parametrize(
    "regex",
    [
        r"(?P<n>a)",
        r"(?=a)?",
        r"(?i)a",
        re.compile("a", re.I),
        r"a\-b",
        r"a{,3}",
        r"[]a]",
        r"[\w-]{",
    ],
)
def test_python_pattern(regex):
    """A pattern that JavaScript would refuse or misread is only described."""
    node = input_node(f.Str(validate=v.Regexp(regex)))
    assert "pattern" not in node
    assert repr(re.compile(regex)) in node["description"]


@pytest.mark.parametrize("field", [f.Str(validate=v.Regexp(r"\w+$")), f.Email()])
def test_results_that_hosts_would_refuse(field):
    """A result promises no rule that JavaScript reads more narrowly than Python."""
    assert not output_node(field).keys() & {"pattern", "format"}
