"""Results with too many values, which are refused before all are converted."""

from types import SimpleNamespace

import pytest
from marshmallow import Schema, fields, missing, post_dump

from .probe import Probe

ITEM = {"a": fields.Integer(), "b": fields.List(fields.Integer())}


def items(count):
    """Each is four values: itself, 'a', 'b' and the one in 'b'."""
    return [{"a": 1, "b": [2], "undeclared": [3] * 50} for _ in range(count)]


@pytest.mark.parametrize(
    ("schema", "wrap"),
    [
        ({"x": fields.List(fields.Nested(ITEM))}, lambda rows: {"x": rows}),
        ({"x": fields.Nested(ITEM, many=True, attribute="y")}, lambda r: {"y": r}),
        (Schema.from_dict(ITEM)(many=True), lambda rows: rows),
    ],
)
def test_limit_is_exact(schema, wrap):
    """Only what is dumped counts, and reaching the limit passes."""
    assert Probe(None, schema, MCP_MAX_VALUE_NODES=42).dumps(wrap(items(10)))
    under = Probe(None, schema, MCP_MAX_VALUE_NODES=41)
    assert under.fails(wrap(items(10))) == "output_too_large"


@pytest.mark.parametrize("rows", [items(30), [SimpleNamespace()] * 101])
def test_refused_undumped(rows):
    """Lists and dicts that are too many for the limit are never dumped."""
    dumped = []
    item = ITEM | {"seen": fields.Function(dumped.append, metadata={"json_schema": {}})}
    schema = {"x": fields.List(fields.Nested(item))}
    probe = Probe(None, schema, MCP_MAX_VALUE_NODES=100)
    assert probe.fails({"x": rows}) == "output_too_large"
    assert not dumped


def test_what_a_schema_drops_does_not_count():
    """A hook or a field may leave a large value small."""

    class First(Schema):
        x = fields.List(fields.Integer())

        @post_dump
        def first(self, data, **kwargs):
            return {"x": data["x"][:1]}

    class Hidden(fields.Integer):
        def _serialize(self, *args, **kwargs):
            return missing

    nested = Probe(None, {"y": fields.Nested(First)}, MCP_MAX_VALUE_NODES=20)
    assert nested.dumps({"y": {"x": [1] * 99}}) == {"y": {"x": [1]}}
    schema = {"x": fields.Nested({"a": Hidden()}, many=True)}
    probe = Probe(None, schema, MCP_MAX_VALUE_NODES=20)
    assert probe.dumps({"x": [{"a": 1}] * 15}) == {"x": [{}] * 15}


def test_conversion_stops_at_the_limit():
    """Without a schema, what lies past the limit is not looked at."""
    probe = Probe(MCP_MAX_VALUE_NODES=100)
    assert probe.fails([[1] * 60, [1] * 60, object()]) == "output_too_large"
    assert probe.fails([[1] * 60, object()]) == "internal"
