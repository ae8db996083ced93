"""Results, with and without an output schema."""

import collections
import dataclasses
import datetime as dt
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from ipaddress import ip_interface
from types import MappingProxyType, SimpleNamespace
from uuid import UUID

import pytest
import sqlalchemy as sa
from flask import g
from markupsafe import Markup
from marshmallow import fields
from mcp_types import CallToolResult

from tests.support.apps import make_app
from tests.support.wire import Wire, text_of

from .probe import Probe, output_node, returns, takes
from .samples import Author, Color, Comment, Level

EAST = dt.timezone(dt.timedelta(hours=2))
NOON = dt.datetime(2026, 3, 1, 12)
NOON_TEXT = "2026-03-01T12:00:00+00:00"
NAN = float("nan")


@dataclasses.dataclass
class Price:
    amount: Decimal


@pytest.mark.parametrize(
    ("value", "sent"),
    [
        (Decimal("1.10"), "1.10"),
        (Decimal("0E-10"), "0.0000000000"),
        (Decimal("1E+999999"), "1E+999999"),
        (Decimal("NaN"), None),
        (2**53, 2**53),
        (2**53 + 1, "9007199254740993"),
        (-(2**53) - 1, "-9007199254740993"),
        (NOON, NOON_TEXT),
        (NOON.replace(tzinfo=EAST), "2026-03-01T12:00:00+02:00"),
        (
            NOON.replace(tzinfo=dt.timezone(dt.timedelta(seconds=30))),
            "2026-03-01T11:59:30+00:00",
        ),
        (b"\xff\x00", "/wA="),
        (memoryview(b"a"), "YQ=="),
        (NAN, None),
        (float("-inf"), None),
        ("é\ud800", "é\ufffd"),
        ("\ud83d\ude00", "😀"),
        (Markup("<b>"), "<b>"),
        (SimpleNamespace(__html__=lambda: "lazy"), "lazy"),
        (Level.HIGH, 2),
        ({10, 9}, [9, 10]),
        ((1, collections.deque([2])), [1, [2]]),
        (Price(Decimal("2.50")), {"amount": "2.50"}),
        (MappingProxyType({"a": 1}), {"a": 1}),
        ({1: 1, None: 2, Color.RED: 3}, {"1": 1, "null": 2, "r": 3}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_value(value, sent):
    """A Python value arrives as JSON that a JavaScript host reads without loss."""
    probe = Probe()
    assert probe.dumps({"x": value, "xs": [value]}) == {"x": sent, "xs": [sent]}
    assert json.loads(text_of(probe.wire.call("probe")))["x"] == sent


def test_query_rows():
    """They keep the names of their columns."""
    query = "SELECT 1 AS id, 'a' AS keys"
    engine = sa.create_engine("sqlite://", poolclass=sa.NullPool)

    with closing(sqlite3.connect(":memory:")) as raw, engine.connect() as connection:
        raw.row_factory = sqlite3.Row
        rows = [raw.execute(query).fetchone(), connection.execute(sa.text(query)).one()]

    assert Probe().dumps({"rows": rows}) == {"rows": [{"id": 1, "keys": "a"}] * 2}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (fields.Decimal(), Decimal("0.10000000000000000001")),
        (fields.Integer(strict=True), 2**70 + 1),
        (fields.UUID(), UUID(int=5)),
        (fields.NaiveDateTime(), NOON.replace(microsecond=5)),
        (fields.AwareDateTime(), NOON.replace(tzinfo=EAST)),
        (fields.Date(), NOON.date()),
        (fields.Time(), dt.time(1, 2, 3, 4)),
        (fields.TimeDelta(), dt.timedelta(days=-1, seconds=5)),
        (fields.Enum(Color), Color.GREEN),
        (fields.Enum(Level), Level.HIGH),
        (fields.IPInterface(), ip_interface("192.0.2.1/24")),
    ],
)
def test_accepted_back(field, value):
    """What a tool returns, with a schema or without, is accepted as an argument."""
    for probe in (Probe(), returns(field)):
        assert takes(field).loads(probe.dumps({"x": value})) == {"x": value}


def test_large_integer_as_a_number():
    """An integer beyond 2**53 is exact when sent as a number, too."""
    assert takes(fields.Integer()).loads({"x": 2**70 + 1}) == {"x": 2**70 + 1}


def test_decimal():
    """A decimal is a string with its digits, as the schema says."""
    assert output_node(fields.Decimal()) == {"type": "string"}
    assert returns(fields.Decimal()).dumps({"x": Decimal("1.10")}) == {"x": "1.10"}


@pytest.mark.parametrize(
    ("field", "wrap"),
    [
        (fields.DateTime(), lambda at: at),
        (fields.List(fields.DateTime), lambda at: [at]),
        (fields.Tuple((fields.Int, fields.DateTime)), lambda at: [1, at]),
        (fields.Dict(values=fields.DateTime), lambda at: {"k": at}),
        (fields.Nested(Comment), lambda at: {"replies": [{"replies": [{"at": at}]}]}),
    ],
)
def test_naive_datetime(field, wrap):
    """A naive datetime gets UTC's offset, wherever it is."""
    assert returns(field).dumps({"x": wrap(NOON)}) == {"x": wrap(NOON_TEXT)}


def test_naive_datetime_of_a_zone():
    """A naive datetime gets its field's offset, if the field names a zone."""
    probe = returns(fields.NaiveDateTime(timezone=EAST))
    assert probe.dumps({"x": NOON}) == {"x": "2026-03-01T12:00:00+02:00"}


def test_boolean_from_a_database():
    """The 0 and 1 that some databases give for a boolean become one."""
    assert returns(fields.Boolean()).dumps({"x": 1})["x"] is True


def test_nan():
    """NaN is null where the schema allows that, and otherwise a failure."""
    assert returns(fields.Float(allow_none=True)).dumps({"x": NAN}) == {"x": None}
    assert returns(fields.Float(allow_nan=True)).dumps({"x": NAN}) == {"x": None}
    assert returns(fields.Float()).fails({"x": NAN}) == "internal"


@pytest.mark.parametrize("name", ["content", "isError", "data", "docs", "value"])
def test_names_of_the_protocol(name):
    """A record is a record, and is filtered, whatever its fields are called."""
    record = {name: "yes", "secret": 1}
    assert Probe().dumps(record) == record
    assert Probe(None, {name: fields.String()}).dumps(record) == {name: "yes"}


def test_objects_are_dumped():
    """An output schema reads attributes as well as keys."""
    author = SimpleNamespace(id=1, name="Ann", password="secret")
    assert Probe(None, Author).dumps(author) == {"id": 1, "fullName": "Ann"}


@pytest.mark.parametrize("name", ["items", "keys", "values"])
def test_names_of_a_dicts_methods(name):
    """A key that a dict lacks is absent at any depth, whatever it is called."""
    tree = {name: fields.String()}
    tree["below"] = fields.List(fields.Nested(lambda: tree))
    tree["named"] = fields.Dict(values=fields.Nested(lambda: tree))
    value = {"below": [{"named": {"a": {}}}, {name: "here"}]}
    assert Probe(None, tree).dumps(value) == value
    assert returns(fields.List(fields.Nested(tree))).dumps({"x": [{}]}) == {"x": [{}]}
    renamed = fields.String(attribute=f"a.{name}", dump_default="none")
    assert returns(renamed).dumps(SimpleNamespace(a={})) == {"x": "none"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Author, {}),
        (Author, None),
        (Author, {"id": 1, "name": None}),
        (Author, {"id": "one"}),
        (Comment, [{"votes": 1}]),
        (Comment, "text"),
        (Comment(many=True), {"votes": 1}),
        ({"id": fields.UUID()}, {"id": "nonsense"}),
    ],
)
def test_invalid_result(schema, value):
    """A value that does not fit the output schema is an internal error."""
    assert Probe(None, schema).fails(value) == "internal"


def test_invalid_result_is_logged(caplog):
    """The log says where a result does not fit, and how to fix it."""
    Probe(None, Author(many=True)).fails([{"id": 1}, {"id": 2, "name": None}])
    assert "at 1.fullName: Is None or NaN" in caplog.text
    assert "allow_none=True" in caplog.text


def test_result_built_by_hand():
    """A CallToolResult is held to the output schema, and can add no field to it."""

    def result(value):
        return CallToolResult(content=[], structured_content=value)

    probe = Probe(None, Author)
    assert probe.dumps(result({"id": 1})) == {"id": 1}
    assert probe.fails(result({"id": 1, "password": "secret"})) == "internal"
    assert probe.fails(result(None)) == "internal"
    many = Probe(None, Author(many=True))
    assert many.dumps(result({"value": [{"id": 1}]})) == {"value": [{"id": 1}]}
    assert many.fails(result({"value": [{}]})) == "internal"


def test_unknown_type():
    """An object that is not JSON is never sent as its attributes or its repr."""
    assert Probe().fails({"x": SimpleNamespace(password="secret")}) == "internal"


def test_depth():
    """A value may be 64 levels deep, and no more."""
    value = 1

    for _ in range(64):
        value = {"a": value}

    assert Probe().dumps(value) == value
    assert Probe().fails({"a": value}) == "output_too_large"


def test_cycle():
    """A value that contains itself is refused at once."""
    value = []
    value += [value, value]
    assert Probe().fails(value) == "output_too_large"


def test_two_callers_at_once():
    """Calls that share a tool's schemas share no arguments, user or 'g'."""
    app, mcp = make_app()
    both = threading.Barrier(2, timeout=10)

    @mcp.tool(access=True, scopes=False, input_schema=Author, output_schema=Author)
    def sign(args, ctx):
        g.name = ctx.principal.id
        both.wait()
        return {"id": args["id"], "name": g.name}

    with ThreadPoolExecutor() as pool:
        ann = pool.submit(Wire(app, "ann").value, "sign", {"id": 1})
        bob = pool.submit(Wire(app, "bob").value, "sign", {"id": 2})

    assert ann.result() == {"id": 1, "fullName": "ann"}
    assert bob.result() == {"id": 2, "fullName": "bob"}
