"""Schemas of strings, integers and booleans, which are loaded without marshmallow."""

import random
from collections import OrderedDict
from itertools import count

import pytest
from marshmallow import (
    EXCLUDE,
    INCLUDE,
    RAISE,
    Schema,
    ValidationError,
    fields,
    post_dump,
    post_load,
    validate,
    validates_schema,
)

from .probe import Probe, returns, takes

KINDS = [
    (fields.String, ["", "a", "abc"], [validate.Length(1, 2), validate.Regexp("ab")]),
    (fields.Integer, [-1, 0, 1, 7], [validate.Range(0, 5), validate.OneOf([0, 7])]),
    (fields.Boolean, [True, False], [validate.OneOf([True])]),
]


def random_field(rng):
    kind, values, validators = rng.choice(KINDS)
    options = rng.choice([{}, {"required": True}, {"load_default": rng.choice(values)}])

    if rng.random() < 0.4:
        options["validate"] = rng.choice(validators)

    return kind(**options), values


@pytest.mark.parametrize("seed", range(20))
def test_same_as_marshmallow(seed):
    """A handler gets what marshmallow loads, in its order, and nothing it refuses."""
    rng = random.Random(seed)
    chosen = {name: random_field(rng) for name in "abc"}
    declared = Schema.from_dict({name: field for name, (field, _) in chosen.items()})
    schema = declared(unknown=rng.choice([RAISE, EXCLUDE, INCLUDE]))
    probe, choices = Probe(schema), chosen | {"other": (None, [1])}

    for _ in range(15):
        names = rng.sample(list(choices), rng.randint(1, 4))
        given = {name: rng.choice(choices[name][1]) for name in names}

        try:
            expected = schema.load(given)
        except ValidationError:
            probe.refuses(given)
        else:
            assert repr(probe.loads(given)) == repr(expected)


def test_hooks_run():
    """A schema's hooks see arguments that its fields alone would pass."""

    class Span(Schema):
        start = fields.Integer()
        end = fields.Integer()

        @validates_schema
        def in_order(self, data, **kwargs):
            if data["start"] > data["end"]:
                raise ValidationError("Ends before it starts.")

        @post_load
        def as_range(self, data, **kwargs):
            return range(data["start"], data["end"])

    probe = Probe(Span)
    assert probe.loads({"start": 1, "end": 3}) == range(1, 3)
    assert "Ends before it starts." in probe.refuses({"start": 3, "end": 1})


def test_overrides_run():
    """What a subclass of the schema or of a field does is done."""

    class Tagged(Schema):
        x = fields.String()

        def load(self, data, **kwargs):
            return super().load(data, **kwargs) | {"tagged": True}

    class Ordered(Schema):
        dict_class = OrderedDict
        x = fields.String()

    class Lower(fields.String):
        def _deserialize(self, value, *args, **kwargs):
            return value.lower()

    assert Probe(Tagged).loads({"x": "a"}) == {"x": "a", "tagged": True}
    assert type(Probe(Ordered).loads({"x": "a"})) is OrderedDict
    assert takes(Lower()).loads({"x": "A"}) == {"x": "a"}


def test_field_options_hold():
    """Renaming, computed defaults and a boolean's own truths take effect."""
    assert takes(fields.String(attribute="y")).loads({"x": "a"}) == {"y": "a"}
    assert takes(fields.String(data_key="y")).refuses({"x": "a"})
    assert takes(fields.Integer(load_default=count(5).__next__)).loads({})["x"] >= 5
    assert takes(fields.Boolean(truthy={"yes"})).refuses({"x": True})
    assert Probe({"a.b": fields.Integer()}).loads({"a.b": 1}) == {"a": {"b": 1}}


def test_partial_takes_no_default():
    """A partial schema leaves out what is absent."""
    schema = Schema.from_dict({"x": fields.Integer(load_default=1)})(partial=True)
    assert Probe(schema).loads({}) == {}


def test_own_validator_runs_once():
    """The app's validator is asked once, whatever it answers."""
    seen = []

    def even(value):
        seen.append(value)

        if value % 2:
            raise ValidationError("Odd.")

    probe = takes(fields.Integer(validate=even))
    probe.loads({"x": 2})
    probe.refuses({"x": 3})
    assert seen == [2, 3]


def test_results_are_still_dumped():
    """A result is cut, ordered, converted and checked, however close it came."""
    probe = Probe(None, {"a": fields.Integer(), "b": fields.String()})
    assert probe.dumps({"a": 1, "b": "x", "secret": "y"}) == {"a": 1, "b": "x"}
    assert list(probe.dumps({"b": "x", "a": 1})) == ["a", "b"]
    assert probe.dumps({"a": "1", "b": 2}) == {"a": 1, "b": "2"}
    assert returns(fields.Integer(as_string=True)).dumps({"x": 1}) == {"x": "1"}
    assert returns(fields.String(data_key="y")).dumps({"x": "a"}) == {"y": "a"}
    assert returns(fields.String(load_only=True)).dumps({"x": "secret"}) == {}
    bounded = returns(fields.Integer(validate=validate.Range(0, 5)))
    assert bounded.fails({"x": 6}) == "internal"


def test_dump_hooks_run():
    """A schema's hook sees a result that its fields alone would pass."""

    class Masked(Schema):
        card = fields.String()

        @post_dump
        def mask(self, data, **kwargs):
            return {"card": data["card"][-2:]}

    assert Probe(None, Masked).dumps({"card": "1234"}) == {"card": "34"}
