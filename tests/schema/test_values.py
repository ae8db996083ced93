"""Dates, times and numbers, as people and models type them, are read alike everywhere.

One table is sent to every kind of schema, to a column and to a filter. To add a kind,
write a function that returns ``send(field, value)``, which gives what the app got.
"""

import datetime as dt
from decimal import Decimal
from types import SimpleNamespace

import flask_restx
import pydantic
import pytest
import sqlalchemy as sa
import wtforms
from flask import request
from flask_restx import fields as restx
from flask_restx import inputs, reqparse
from marshmallow import Schema, fields, pre_load, validate
from sqlalchemy.orm import DeclarativeBase
from wtforms.validators import Optional

from flask_questpie_mcp import JSONSchema
from flask_questpie_mcp.schema.values import to_json
from tests.collections.site import Site
from tests.support.apps import make_app
from tests.support.wire import Wire

from .probe import Probe, takes

REFUSED = object()
DAY, TIME = dt.date(2025, 3, 1), dt.time(14, 30)
MOMENT = dt.datetime.combine(DAY, TIME, dt.timezone.utc)
#: For each field, what was meant and the ways of typing it.
TABLE = {
    "day": {
        DAY: [
            *("2025-03-01", " 2025-03-01 ", "2025-3-1", "2025/03/01", "20250301"),
            *("2025-03-01T00:00:00Z", "2025-03-01 00:00", "2025-03-01T00:00:00-08:00"),
        ],
        REFUSED: [
            *("01/03/2025", "1.3.2025", "2025-02-30", "2025-03-01T14:30:00", "86400"),
            *("tomorrow", "25-03-01", 1740787200, True),
        ],
    },
    "clock": {
        TIME: ["14:30", "14:30:00", " 14:30:00.000 ", "2:30 PM", "2:30pm", "2:30 p.m."],
        dt.time(9): ["9:00", "09:00", "9am"],
        dt.time(0, 30): ["12:30 AM"],
        REFUSED: [
            "14.30",
            "1430",
            "14",
            "14:3",
            "24:30",
            "14:30 PM",
            "14:30 or so",
            14.3,
        ],
    },
    "moment": {
        MOMENT: [
            *("2025-03-01T14:30:00Z", "2025-03-01t14:30:00z", "2025-03-01T14:30Z"),
            *("2025-03-01T14:30:00.000Z", "2025-03-01 14:30:00 UTC"),
            *(
                "2025-03-01T15:30:00+01:00",
                "2025-03-01 06:30 -0800",
                "2025-03-01T16:30+02",
            ),
            *("2025-03-01T14:30:00", "2025-03-01 14:30", "2025/3/1 2:30 PM"),
        ],
        REFUSED: [
            *("2025-03-01T14.30", "2025-03-01 14:30 CET", "01/03/2025 14:30", "14:30"),
            *("1740839400", "2025-03-01T25:00", 1740839400, True),
        ],
    },
    "count": {
        12: [12, 12.0, "12", " 12 ", "+12", "012", "12.0", "12.00", "1.2e1"],
        REFUSED: ["12.000", "12,000", "12 000", "12.5", 12.5, "twelve", "1e999", True],
    },
    "weight": {
        0.5: [0.5, "0.5", ".5", " 0.50 ", "+0.5", "5e-1"],
        REFUSED: ["0,5", "1/2", "50%", "nan", "inf", "1e999", True],
    },
    "price": {
        Decimal("19.99"): ["19.99", 19.99, " 19.990 ", "1999e-2"],
        REFUSED: ["19,99", "$19.99", "1,019.99", "NaN", "1e99999", True],
    },
}
#: Only a filter takes these, for all of the year or the month.
PERIODS = [
    (name, sent) for name in ("day", "moment") for sent in ("2025", 2025, "2025-03")
]
TYPES = {
    "day": dt.date,
    "clock": dt.time,
    "moment": dt.datetime,
    "count": int,
    "weight": float,
    "price": Decimal,
}
KINDS = {}


def kind(function=None, *, has=TABLE):
    def register(function):
        KINDS[function.__name__] = function, set(has)
        return function

    return register(function) if function else register


class Refused(Exception):
    pass


def call(wire, tool, arguments):
    result = wire.call(tool, arguments)

    if result.get("isError"):
        assert result["_meta"]["questpie/error"]["code"] == "invalid_input"
        raise Refused(result["content"][0]["text"])

    return result.get("structuredContent")


def tool(schema, **config):
    probe = Probe(schema, **config)

    def send(name, value):
        call(probe.wire, "probe", {name: value})
        return dict(probe.received.pop())[name]

    return send


def route(view, rule="/", **options):
    app, mcp = make_app(MCP_ROUTES=["view"])
    received = []

    @app.post(rule)
    @mcp.expose("view", access=True, **options)
    def keep(**variables):
        received.append(view(**variables))
        return {}

    def send(name, value):
        call(Wire(app), "view", {name: value})
        return dict(received.pop())[name]

    return send


class Fields(Schema):
    day = fields.Date()
    clock = fields.Time()
    moment = fields.DateTime()
    count = fields.Integer()
    weight = fields.Float()
    price = fields.Decimal()


Model = pydantic.create_model(
    "Model", **{name: (held | None, None) for name, held in TYPES.items()}
)


@kind
def marshmallow(folder):
    return tool(Fields)


@kind
def marshmallow_body(folder):
    return route(lambda: Fields().load(request.json), body=Fields)


@kind
def marshmallow_query(folder):
    return route(lambda: Fields().load(request.args), query=Fields)


@kind
def pydantic_model(folder):
    return tool(Model)


@kind
def pydantic_body(folder):
    return route(lambda: Model.model_validate(request.json), body=Model)


@kind
def type_hints(folder):
    app, mcp = make_app()

    @mcp.tool(access=True, scopes=False)
    def echo(
        day: dt.date | None = None,
        clock: dt.time | None = None,
        moment: dt.datetime | None = None,
        count: int = 0,
        weight: float = 0.0,
        price: Decimal | None = None,
    ):
        return locals()

    return lambda name, value: call(Wire(app), "echo", {name: value})[name]


@kind(has=TABLE.keys() - {"price"})
def json_schema(folder):
    formats = {"day": "date", "clock": "time", "moment": "date-time"}
    nodes = {name: {"type": "string", "format": f} for name, f in formats.items()}
    nodes |= {
        "count": {"type": "integer", "maximum": 10**9},
        "weight": {"type": "number"},
    }
    return tool(JSONSchema({"type": "object", "properties": nodes}))


@kind(has=["day", "moment", "count", "weight"])
def restx_model(folder):
    named = {"day": restx.Date, "moment": restx.DateTime, "weight": restx.Float}
    model = flask_restx.Model("Values", named | {"count": restx.Integer(max=10**9)})
    return route(lambda: request.json, body=model)


@kind(has=TABLE.keys() - {"clock"})
def restx_parser(folder):
    parser = reqparse.RequestParser()
    parser.add_argument("day", type=inputs.date_from_iso8601)
    parser.add_argument("moment", type=inputs.datetime_from_iso8601)

    for name in ("count", "weight", "price"):
        parser.add_argument(name, type=TYPES[name])

    return tool(parser)


@kind
def wtforms_form(folder):
    class Form(wtforms.Form):
        day = wtforms.DateField(validators=[Optional()])
        clock = wtforms.TimeField(validators=[Optional()])
        moment = wtforms.DateTimeLocalField(validators=[Optional()])
        count = wtforms.IntegerField(validators=[Optional()])
        weight = wtforms.FloatField(validators=[Optional()])
        price = wtforms.DecimalField(validators=[Optional()])

    # A form takes an offset only in an app that names its zone.
    return tool(Form, MCP_TIMEZONE="Etc/UTC")


@kind(has=["count"])
def int_converter(folder):
    return route(dict, "/<int:count>")


@kind(has=["weight"])
def float_converter(folder):
    return route(dict, "/<float:weight>")


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "rows"
    id = sa.Column(sa.Integer, primary_key=True)
    day = sa.Column(sa.Date)
    clock = sa.Column(sa.Time)
    moment = sa.Column(sa.DateTime)
    count = sa.Column(sa.Integer)
    weight = sa.Column(sa.Float)
    price = sa.Column(sa.Numeric(6, 2))


def collection(folder, *rows, **options):
    site = Site(f"sqlite:///{folder}/test.sqlite", poolclass=sa.NullPool)
    site.create(Base, *rows)
    options = options or {"fields": ["id", *TABLE], "writable": [*TABLE]}
    access = {"read": True, "create": True}
    return site.collection("rows", Row, access=access, **options)


@kind
def column(folder, **options):
    wire = collection(folder, **options)
    return lambda name, value: call(wire, "rows_create", {"data": {name: value}})[name]


@kind
def column_with_schema(folder):
    schema = Fields.from_dict({"id": fields.Integer(dump_only=True)})
    return column(folder, schema=schema, writable=[*TABLE])


@kind
def where(folder):
    meant = [(name, value) for name in TABLE for value in TABLE[name]]
    rows = [Row(**{name: value}) for name, value in meant if value is not REFUSED]
    wire = collection(folder, *rows)

    def send(name, value):
        (record,) = call(wire, "rows_list", {"where": {name: value}})["docs"]
        return record[name]

    return send


@pytest.fixture(scope="module", params=KINDS)
def reader(request, tmp_path_factory):
    build, has = KINDS[request.param]
    send = build(tmp_path_factory.mktemp("values"))
    return SimpleNamespace(name=request.param, has=sorted(has), send=send)


def outcome(reader, name, sent):
    """What the app got, as the field's Python type. A naive datetime is in UTC."""
    try:
        got = reader.send(name, sent)
    except Refused as e:
        assert str(e).partition(":")[0].endswith(name)
        return REFUSED

    got = pydantic.TypeAdapter(TYPES[name]).validate_python(to_json(got))
    return (
        got.replace(tzinfo=got.tzinfo or dt.timezone.utc) if name == "moment" else got
    )


def test_a_value_is_read_as_it_was_meant_or_refused(reader):
    wrong = [
        (name, sent, got)
        for name in reader.has
        for meant, spellings in TABLE[name].items()
        for sent in spellings
        if (got := outcome(reader, name, sent)) != meant
    ]
    assert wrong == []


def test_only_a_filter_takes_a_period(reader):
    for name, sent in PERIODS:
        if name in reader.has:
            meant = next(iter(TABLE[name])) if reader.name == "where" else REFUSED
            assert outcome(reader, name, sent) == meant


@pytest.mark.parametrize(
    ("field", "sent", "message"),
    [
        (fields.Date(), "01/03/2025", "Not a valid date. Write it as 2025-03-01."),
        (fields.Time(), "14.30", "Not a valid time. Write it as 14:30 or 14:30:00."),
        (
            fields.Integer(),
            "12.000",
            "Not a valid integer. Write it without separators.",
        ),
        (
            fields.Decimal(),
            "$1,234.50",
            "Not a valid number. Write it as 1234.5, with no unit or commas.",
        ),
        (fields.Decimal(places=2), "19.999", "Must have at most 2 decimal places."),
        (fields.Date(error_messages={"invalid": "Which day?"}), "soon", "Which day?"),
    ],
)
def test_a_refusal_names_its_cause(field, sent, message):
    assert takes(field).refuses({"x": sent}) == f"x: {message}"


def test_a_field_that_says_how_to_round_does():
    field = fields.Decimal(places=2, rounding="ROUND_UP")
    assert takes(field).loads({"x": "19.991"}) == {"x": Decimal("20.00")}


def test_a_hook_still_gets_the_apps_own_formats():
    class Italian(Fields):
        @pre_load
        def translate(self, data, **kwargs):
            day = dt.datetime.strptime(data["day"], "%d/%m/%Y").date().isoformat()
            return {"day": day, "price": data["price"].replace(",", ".")}

    loaded = Probe(Italian).loads({"day": "01/03/2025", "price": "19,99"})
    assert loaded == {"day": DAY, "price": Decimal("19.99")}


def test_a_union_reads_no_year_as_seconds():
    model = pydantic.create_model("Model", x=(dt.datetime | dt.date, ...))
    assert Probe(model).refuses({"x": "2025"}).startswith("x: Not a valid datetime.")


@pytest.mark.parametrize("schema", [Fields, Model])
@pytest.mark.parametrize("part", ["body", "query", "form"])
@pytest.mark.parametrize(
    "sent",
    ["2031-03-01T23:00:00-08:00", "2031-03-01T23:00", "2031-03-01T23:00:00.000Z"],
)
def test_a_view_gets_a_datetime_as_it_was_sent(schema, part, sent):
    def view():
        return request.json if part == "body" else request.values.to_dict()

    assert route(view, **{part: schema})("moment", sent) == sent


@pytest.mark.parametrize(
    ("field", "sent", "got"),
    [
        (fields.AwareDateTime(), "2031-03-01T23:00", "2031-03-01T23:00:00+00:00"),
        (fields.NaiveDateTime(), "2031-03-01T23:00+01:00", "2031-03-01T22:00:00"),
        (
            fields.DateTime(validate=validate.Range(MOMENT)),
            "2031-03-01T23:00",
            "2031-03-01T23:00:00+00:00",
        ),
    ],
)
def test_a_view_gets_a_datetime_that_its_field_can_take(field, sent, got):
    assert route(lambda: request.json, body={"x": field})("x", sent) == got


@pytest.mark.parametrize(
    "schema", [{"moment": fields.DateTime()}, Model], ids=["marshmallow", "pydantic"]
)
def test_a_handler_takes_and_gives_naive_datetimes_in_the_apps_zone(schema):
    probe = Probe(schema, schema, MCP_TIMEZONE="Europe/Rome")
    shown = probe.dumps({"moment": dt.datetime(2025, 7, 1, 9)})
    assert shown["moment"] == "2025-07-01T09:00:00+02:00"

    for sent in ("2025-07-01 09:00", "2025-07-01T07:00:00Z"):
        got = dict(probe.loads({"moment": sent}))["moment"]
        assert got.isoformat() == "2025-07-01T09:00:00+02:00"

    probe.received.clear()

    for sent in ("2025-03-30T02:30", "2025-10-26T02:30"):
        assert "Give it with an offset" in probe.refuses({"moment": sent})
