"""Arguments, as models send them."""

import datetime as dt
import json
from decimal import Decimal

import pytest
import sqlalchemy as sa
from marshmallow import fields
from sqlalchemy.orm import sessionmaker

from tests.support.apps import make_app
from tests.support.wire import Wire

from .probe import Probe, takes
from .samples import Author, Color, Level

UTC = dt.timezone.utc
EAST = dt.timezone(dt.timedelta(hours=2))
EIGHT = dt.datetime(2026, 3, 1, 8)


@pytest.mark.parametrize(
    ("field", "sent", "loaded"),
    [
        (fields.Nested({"title": fields.String()}), '{"title": "a"}', {"title": "a"}),
        (fields.Nested(Author), '{"id": "8"}', {"id": 8}),
        (fields.Nested(Author, many=True), ['{"id": 8}'], [{"id": 8}]),
        (fields.Pluck(Author, "id", many=True), "[8.0]", [{"id": 8}]),
        (fields.Integer(strict=True), "8", 8),
        (fields.Float(), "1.5", 1.5),
        (fields.Boolean(), "false", False),
        (fields.List(fields.Integer), '[1, "2"]', [1, 2]),
        (fields.Tuple((fields.String, fields.Integer)), '["1", "2"]', ("1", 2)),
        (fields.Dict(values=fields.List(fields.Int)), '{"a": "[1]"}', {"a": [1]}),
        (fields.Enum(Level, by_value=True), "2", Level.HIGH),
        (fields.TimeDelta(), "60", dt.timedelta(minutes=1)),
        (fields.Integer(allow_none=True), "null", None),
    ],
)
def test_json_in_a_string(field, sent, loaded):
    """A string is decoded where something else is expected."""
    assert takes(field).loads({"x": sent}) == {"x": loaded}


@pytest.mark.parametrize("field", [fields.String(), fields.Raw()])
@pytest.mark.parametrize("text", ['{"a": 1}', "8", "null", '"a"', ""])
def test_text_stays_text(field, text):
    """A string is left alone wherever it may be what was meant."""
    assert takes(field).loads({"x": text}) == {"x": text}


def test_decoded_once():
    """JSON that was encoded twice is refused."""
    twice = json.dumps(json.dumps({"id": 1}))
    assert (
        takes(fields.Nested(Author)).refuses({"x": twice}) == "x: Invalid input type."
    )


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"MCP_MAX_INPUT_DEPTH": 3}, "[[[[1]]]]"),
        ({"MCP_MAX_VALUE_NODES": 10}, str([0] * 10)),
    ],
)
def test_budgets_apply_again(config, text):
    """A string can't carry a value past the budgets."""
    probe = takes(fields.List(fields.Raw), **config)
    assert next(iter(config)) in probe.refuses({"x": text}, "input_too_large")


@pytest.mark.parametrize("text", ["[" * 50_000, "9" * 5000, "[1e999]", '["\\ud800"]'])
def test_undecodable_text(text):
    """A string that only looks like JSON is plain bad input."""
    assert takes(fields.List(fields.Raw)).refuses({"x": text}) == "x: Not a valid list."


def test_null_for_an_optional_argument():
    """A null is as good as absent, unless the field takes null or is required."""
    assert takes(fields.Integer()).loads({"x": None}) == {}
    assert takes(fields.Integer(load_default=20)).loads({"x": None}) == {"x": 20}
    assert takes(fields.Integer(allow_none=True)).loads({"x": None}) == {"x": None}
    nested = {"x": {"id": 1, "fullName": None}}
    assert takes(fields.Nested(Author)).loads(nested) == {"x": {"id": 1}}
    required = takes(fields.Integer(required=True))
    assert required.refuses({"x": None}) == "x: Field may not be null."


@pytest.mark.parametrize("sent", [1.9, "1.9", True, "true", "", [1]])
def test_not_an_integer(sent):
    """An integer is never made by cutting something else to fit."""
    assert takes(fields.Integer()).refuses({"x": sent}) == "x: Not a valid integer."
    assert takes(fields.Enum(Level, by_value=fields.Int)).refuses({"x": sent})


@pytest.mark.parametrize("sent", [2.0, "2.0", " 2 ", "2e0"])
def test_whole_number(sent):
    """A whole number is an integer, however it is written."""
    loaded = takes(fields.Integer(strict=True)).loads({"x": sent})["x"]
    assert (loaded, type(loaded)) == (2, int)


def test_rounded_integer():
    """A float too large to be exact is refused, since it may name another row."""
    assert "as a string" in takes(fields.Integer()).refuses({"x": 9007199254740993.0})


def test_decimal_digits():
    """A decimal keeps every digit that was sent."""
    digits = "0.12345678901234567890"
    assert str(takes(fields.Decimal()).loads({"x": digits})["x"]) == digits
    assert takes(fields.Decimal()).loads({"x": 0.1}) == {"x": Decimal("0.1")}


def test_decimal_exponent():
    """A few characters can't stand for a number with a billion digits."""
    assert "too large" in takes(fields.Decimal()).refuses({"x": "1e999999999"})


@pytest.mark.parametrize(
    "sent",
    [
        "2026-03-01T10:00:00+02:00",
        "2026-03-01T08:00:00Z",
        "2026-03-01t08:00:00z",
        "2026-03-01T08:00:00",
        "2026-03-01 08:00",
    ],
)
def test_offsets(sent):
    """An offset is converted, never stripped, and none means UTC."""
    assert takes(fields.NaiveDateTime()).loads({"x": sent}) == {"x": EIGHT}
    aware = takes(fields.AwareDateTime()).loads({"x": sent})["x"]
    assert aware == EIGHT.replace(tzinfo=UTC)
    # SQLite drops the offset of whatever it is given.
    plain = takes(fields.DateTime()).loads({"x": sent})["x"]
    assert (plain.replace(tzinfo=None), plain.utcoffset()) == (EIGHT, dt.timedelta())


def test_own_zone():
    """A field that names a zone reads times without an offset in that zone."""
    naive = takes(fields.NaiveDateTime(timezone=EAST))
    assert naive.loads({"x": "2026-03-01T06:00:00Z"}) == {"x": EIGHT}
    assert naive.loads({"x": "2026-03-01T08:00:00"}) == {"x": EIGHT}
    aware = takes(fields.AwareDateTime(default_timezone=EAST))
    assert aware.loads({"x": "2026-03-01T08:00:00"}) == {
        "x": EIGHT.replace(tzinfo=EAST)
    }


def test_date_for_a_datetime():
    """A bare date is its midnight."""
    loaded = takes(fields.NaiveDateTime()).loads({"x": "2026-03-01"})
    assert loaded == {"x": dt.datetime(2026, 3, 1)}


def test_datetime_beyond_the_calendar():
    """A moment that has no date in UTC is bad input."""
    text = takes(fields.DateTime()).refuses({"x": "0001-01-01T00:00:00+02:00"})
    assert text == "x: Not a valid datetime."


@pytest.mark.parametrize("by_value", [False, True])
@pytest.mark.parametrize("sent", ["RED", "r"])
def test_enum_spellings(by_value, sent):
    """An enum member is known by its name and by its value."""
    field = fields.Enum(Color, by_value=by_value)
    assert takes(field).loads({"x": sent}) == {"x": Color.RED}


def test_default_is_optional():
    """A field with a default is advertised with it, and not as required."""
    probe = takes(fields.Enum(Color, load_default=Color.RED))
    assert "required" not in probe.definition["inputSchema"]
    assert probe.definition["inputSchema"]["properties"]["x"]["default"] == "RED"
    assert probe.loads({}) == {"x": Color.RED}


def test_update_of_one_field():
    """A partial schema neither promises nor fills in the other fields' defaults."""

    class Change(Author):
        plan = fields.String(load_default="free")

    probe = Probe(Change(partial=True))
    assert "default" not in probe.definition["inputSchema"]["properties"]["plan"]
    assert probe.loads({"fullName": "Ann", "id": None, "plan": None}) == {"name": "Ann"}


@pytest.mark.parametrize("sent", [{"n": 2**31}, {"n": 10**30}, {"text": "a\0b"}])
def test_values_that_a_column_cannot_hold(database_url, sent):
    """A value that the database refuses is bad input or no match, never a crash."""
    engine = sa.create_engine(database_url)
    columns = sa.Column("n", sa.Integer), sa.Column("text", sa.String(20))
    notes = sa.Table("notes", sa.MetaData(), *columns)
    notes.create(engine)
    app, mcp = make_app(db_session=sessionmaker(engine))
    schema = {"n": fields.Integer(), "text": fields.String()}

    @mcp.tool(access=True, scopes=False, input_schema=schema)
    def find(args, ctx):
        return ctx.db_session.scalars(sa.select(notes).filter_by(**args)).all()

    result = Wire(app).call("find", sent)
    engine.dispose()

    if result.get("isError"):
        assert result["_meta"]["questpie/error"]["code"] == "invalid_input"
    else:
        assert result["structuredContent"] == {"value": []}
