"""One order, described with every kind of schema, for the table in test_kinds.py.

To add a kind, write a function that releases the tool ``order``, and passes what the
app's code receives to ``keep``.
"""

import dataclasses
import datetime as dt
import enum
from typing import Annotated, Literal, TypedDict

import apiflask
import flask_openapi3
import flask_restx
import flask_smorest
import pydantic
import wtforms
from flask import Flask, request
from flask_restx import fields as restx
from flask_restx import inputs, reqparse
from flask_wtf import FlaskForm
from marshmallow import Schema, fields, validate
from pydantic import Field
from wtforms.validators import DataRequired, Length, NumberRange, Optional

from flask_questpie_mcp import JSONSchema

KINDS = {}


def kind(*, app=Flask, lacks=()):
    """:param lacks: The fields that this kind of schema has no way to declare."""

    def register(release):
        KINDS[release.__name__] = app, release, set(lacks)

    return register


class Size(enum.Enum):
    SMALL = "small"
    BIG = "big"


class AddressSchema(Schema):
    floor = fields.Integer(required=True)


class OrderSchema(Schema):
    name = fields.String(
        required=True,
        validate=validate.Length(max=10),
        metadata={"description": "Who it is for."},
    )
    count = fields.Integer(validate=validate.Range(1, 99))
    weight = fields.Float(validate=validate.Range(0, min_inclusive=False))
    gift = fields.Boolean()
    size = fields.Enum(Size, by_value=True)
    rate = fields.Integer(validate=validate.OneOf([10, 20]))
    due = fields.DateTime()
    codes = fields.List(fields.Integer())
    address = fields.Nested(AddressSchema)


Name = Annotated[str, Field(max_length=10, description="Who it is for.")]
Count = Annotated[int, Field(ge=1, lt=100)]
Weight = Annotated[float, Field(gt=0)]


class Address(pydantic.BaseModel):
    floor: int


class Order(pydantic.BaseModel):
    name: Name
    count: Count = 1
    weight: Weight | None = None
    gift: bool | None = None
    size: Size = Size.SMALL
    rate: Literal[10, 20] = 10
    due: dt.datetime | None = None
    codes: list[int] = []
    address: Address | None = None


class StrictOrder(Order, strict=True):
    pass


class AddressDict(TypedDict):
    floor: int


class Named(TypedDict):
    name: Name


class OrderDict(Named, total=False):
    count: Count
    weight: Weight
    gift: bool
    size: Size
    rate: Literal[10, 20]
    due: dt.datetime
    codes: list[int]
    address: AddressDict


@dataclasses.dataclass
class OrderData:
    name: Name
    count: Count = 1
    weight: Weight | None = None
    gift: bool | None = None
    size: Size = Size.SMALL
    rate: Literal[10, 20] = 10
    due: dt.datetime | None = None
    codes: list[int] = dataclasses.field(default_factory=list)
    address: Address | None = None


ORDER_JSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 10, "description": "Who it is for."},
        "count": {"type": "integer", "minimum": 1, "maximum": 99},
        "gift": {"type": "boolean"},
        "size": {"type": "string", "enum": ["small", "big"]},
        "codes": {"type": "array", "items": {"type": "integer"}},
        "address": {
            "type": "object",
            "properties": {"floor": {"type": "integer"}},
            "required": ["floor"],
            "additionalProperties": False,
        },
    },
    "required": ["name"],
    "additionalProperties": False,
}


def tool(mcp, keep, schema):
    mcp.tool("order", access=True, scopes=False, input_schema=schema)(
        lambda args, ctx: keep(args)
    )


@kind()
def marshmallow(app, mcp, keep):
    tool(mcp, keep, OrderSchema)


# It is advertised as written, and its formats are not asserted.
@kind(lacks=["weight", "rate", "due"])
def json_schema(app, mcp, keep):
    tool(mcp, keep, JSONSchema(ORDER_JSON))


@kind()
def pydantic_model(app, mcp, keep):
    tool(mcp, keep, Order)


@kind()
def strict_pydantic_model(app, mcp, keep):
    tool(mcp, keep, StrictOrder)


@kind()
def dataclass(app, mcp, keep):
    tool(mcp, keep, OrderData)


@kind()
def typed_dict(app, mcp, keep):
    tool(mcp, keep, OrderDict)


@kind()
def signature(app, mcp, keep):
    @mcp.tool(access=True, scopes=False)
    def order(
        name: Name,
        count: int = Field(1, ge=1, le=99),
        weight: Weight | None = None,
        gift: bool | None = None,
        size: Size = Size.SMALL,
        rate: Literal[10, 20] = 10,
        due: dt.datetime | None = None,
        codes: tuple[int, ...] = (),
        address: AddressDict | None = None,
    ):
        return keep(locals())


@kind()
def pydantic_route(app, mcp, keep):
    @app.post("/orders")
    @mcp.expose(access=True, body=Order)
    def order():
        return keep(Order.model_validate(request.json))


@kind()
def smorest(app, mcp, keep):
    blueprint = flask_smorest.Blueprint("orders", __name__)

    @blueprint.post("/orders")
    @mcp.expose(access=True)
    @blueprint.arguments(OrderSchema)
    def order(data):
        return keep(data)

    app.register_blueprint(blueprint)


def apiflask_view(app, mcp, keep, schema):
    @app.post("/orders")
    @mcp.expose(access=True, infer=True)
    @app.input(schema)
    def order(json_data):
        return keep(json_data)


@kind(app=apiflask.APIFlask)
def apiflask_marshmallow(app, mcp, keep):
    apiflask_view(app, mcp, keep, OrderSchema)


@kind(app=apiflask.APIFlask)
def apiflask_pydantic(app, mcp, keep):
    apiflask_view(app, mcp, keep, Order)


@kind(app=flask_openapi3.OpenAPI)
def openapi3(app, mcp, keep):
    @app.post("/orders")
    @mcp.expose(access=True, infer=True)
    def order(body: Order):
        return keep(body)


@kind(lacks=["rate"])
def restx_model(app, mcp, keep):
    api = flask_restx.Api(app)
    address = api.model("Address", {"floor": restx.Integer(required=True)})
    name = restx.String(required=True, max_length=10, description="Who it is for.")
    model = api.inherit(
        "Order",
        api.model("Named", {"id": restx.Integer(readonly=True), "name": name}),
        {
            "count": restx.Integer(min=1, max=99),
            "weight": restx.Float(min=0, exclusiveMin=True),
            "gift": restx.Boolean,
            "size": restx.String(enum=["small", "big"]),
            "due": restx.DateTime(),
            "codes": restx.List(restx.Integer),
            "address": restx.Nested(address),
        },
    )

    @api.route("/orders")
    class Orders(flask_restx.Resource):
        @mcp.expose("order", access=True, infer=True)
        @api.expect(model)
        def post(self):
            return keep(api.payload)


def short_text(value):
    if len(value) > 10:
        raise ValueError(f"{value} is too long.")

    return value


def order_parser():
    parser = reqparse.RequestParser()
    parser.add_argument("name", type=short_text, required=True, help="Who it is for.")
    parser.add_argument("count", type=inputs.int_range(1, 99))
    parser.add_argument("gift", type=bool)
    parser.add_argument("size", choices=["small", "big"])
    parser.add_argument("rate", type=int, choices=[10, 20])
    parser.add_argument("due", type=inputs.datetime_from_iso8601)
    parser.add_argument("codes", type=int, action="append")
    return parser


def parser_view(app, mcp, keep, method):
    api, parser = flask_restx.Api(app), order_parser()

    @mcp.expose("order", access=True, infer=True)
    @api.expect(parser)
    def view(self):
        return keep(parser.parse_args())

    api.add_resource(type("Orders", (flask_restx.Resource,), {method: view}), "/orders")


@kind(lacks=["weight", "address"])
def restx_parser_in_a_query(app, mcp, keep):
    parser_view(app, mcp, keep, "get")


@kind(lacks=["weight", "address"])
def restx_parser_in_a_body(app, mcp, keep):
    parser_view(app, mcp, keep, "post")


@kind(lacks=["weight", "address"])
def restx_parser_in_a_tool(app, mcp, keep):
    tool(mcp, keep, order_parser())


class AddressForm(wtforms.Form):
    floor = wtforms.IntegerField(validators=[DataRequired()])


class OrderForm(FlaskForm):
    name = wtforms.StringField(
        validators=[DataRequired(), Length(max=10)], description="Who it is for."
    )
    count = wtforms.IntegerField(validators=[Optional(), NumberRange(1, 99)])
    weight = wtforms.FloatField(validators=[Optional(), NumberRange(0.001)])
    gift = wtforms.BooleanField()
    size = wtforms.SelectField(choices=["small", "big"], default="small")
    rate = wtforms.RadioField(choices=["10", "20"], coerce=int, default=10)
    due = wtforms.DateTimeLocalField(format="%d/%m/%Y %H:%M %z")
    codes = wtforms.FieldList(wtforms.IntegerField())
    address = wtforms.FormField(AddressForm, default={"floor": 1})


@kind()
def wtforms_tool(app, mcp, keep):
    tool(mcp, keep, OrderForm)


@kind()
def wtforms_route(app, mcp, keep):
    @app.post("/orders")
    @mcp.expose(access=True, form=OrderForm)
    def order():
        form = OrderForm()
        return keep(form.data) if form.validate_on_submit() else "The form again."
