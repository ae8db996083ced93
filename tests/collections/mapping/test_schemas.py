"""Collections whose fields come from the app's marshmallow schema."""

import datetime as dt
import enum

import marshmallow as ma
import pytest
import sqlalchemy as sa
from flask import has_request_context
from marshmallow import fields, validate
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from flask_questpie_mcp import ConfigurationError, current_principal
from tests.collections.site import ids, walk


class Base(DeclarativeBase):
    pass


class Plan(enum.Enum):
    free = 1
    paid = 2


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sa.String(8))
    plan: Mapped[Plan]
    seats: Mapped[int] = mapped_column(default=1)
    card: Mapped[str | None] = mapped_column(sa.String(16))
    pin: Mapped[str | None] = mapped_column(sa.String(4))
    since: Mapped[dt.datetime | None]


class Masked(fields.String):
    def _serialize(self, value, *args, **kwargs):
        return value and f"*{value[-2:]}"


class AccountSchema(ma.Schema):
    id = fields.Integer(dump_only=True)
    title = fields.String(
        attribute="name",
        data_key="displayName",
        required=True,
        validate=validate.Length(min=3),
        metadata={"description": "Shown to others."},
    )
    plan = fields.Enum(Plan, load_default=Plan.free)
    seats = fields.Integer(load_default=99)
    card = Masked(allow_none=True)
    pin = fields.String(load_only=True)
    since = fields.DateTime()

    @ma.validates_schema
    def check_card(self, data, **kwargs):
        if data.get("plan") is Plan.paid and not data.get("card"):
            raise ma.ValidationError("This plan needs a card.")


def serve(site, schema=AccountSchema):
    site.create(Base)
    writable = ["displayName", "plan", "card", "pin", "since"]
    return site.collection(
        "accounts", Account, schema=schema, writable=writable, access=True
    )


def test_round_trip(site):
    """Names, formats and defaults are the schema's, in results and in queries."""
    wire = serve(site)
    data = {"displayName": "Ann", "pin": "1234", "since": "2026-03-01T10:00:00+02:00"}
    record = wire.value("accounts_create", {"data": data})
    assert record == {
        "id": 1,
        "displayName": "Ann",
        "plan": "free",
        "seats": 1,
        "card": None,
        "since": "2026-03-01T08:00:00+00:00",
    }
    assert site.sql("SELECT name, pin FROM accounts") == [("Ann", "1234")]
    where = {"plan": "free", "displayName": {"gt": "A"}, "since": record["since"]}
    assert ids(wire.value("accounts_list", {"where": where})) == [1]
    wire.value("accounts_create", {"data": {"displayName": "Bob"}})
    found = walk(wire, "accounts_list", sort=["plan", "-displayName"], limit=1)
    assert [each["id"] for each in found] == [2, 1]


def test_update_applies_no_default(lite):
    """An update of one field leaves the others, though they have defaults."""
    wire = serve(lite)
    data = {"displayName": "Ann", "plan": "paid", "card": "4242"}
    made = wire.value("accounts_create", {"data": data})
    changed = wire.value("accounts_update", {"id": 1, "data": {"displayName": "Anna"}})
    assert changed == made | {"displayName": "Anna"}
    create, update = (
        wire.tools()[f"accounts_{verb}"]["inputSchema"]["properties"]["data"]
        for verb in ("create", "update")
    )
    assert create["required"] == ["displayName"]
    assert create["properties"]["displayName"]["description"] == "Shown to others."
    assert "default" not in update["properties"]["plan"]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ({"displayName": "A"}, "data.displayName: Shorter than minimum length 3."),
        ({"displayName": "A" * 9}, "data.displayName: Longer than maximum length 8."),
        ({"displayName": "Ann", "plan": "paid"}, "data: This plan needs a card."),
        ({}, "data.displayName: Missing data for required field."),
    ],
)
def test_validators(lite, data, text):
    """The schema's validators run, and the column's limits hold as well."""
    assert serve(lite).error("accounts_create", {"data": data}) == (
        "invalid_input",
        text,
    )


def test_clear(lite):
    """Only a field that the schema lets be null can be cleared."""
    wire = serve(lite)
    wire.value("accounts_create", {"data": {"displayName": "Ann", "card": "4242"}})
    assert wire.value("accounts_update", {"id": 1, "clear": ["card"]})["card"] is None
    assert (
        wire.error("accounts_update", {"id": 1, "clear": ["since"]})[0]
        == "invalid_input"
    )


def test_nothing_shows_through(lite):
    """A masked or load-only field can't be learnt by filtering or sorting."""
    wire = serve(lite)
    data = {"displayName": "Ann", "card": "424299"}
    assert wire.value("accounts_create", {"data": data})["card"] == "*99"

    for name in ("card", "pin"):
        for arguments in ({"where": {name: {"startsWith": "4"}}}, {"sort": [name]}):
            assert wire.error("accounts_list", arguments)[0] == "invalid_input"


def test_schema_that_makes_an_instance(lite):
    """A ``post_load`` hook that returns an instance of the model works too."""

    class Making(AccountSchema):
        @ma.post_load
        def make(self, data, **kwargs):
            return Account(**data)

    wire = serve(lite, Making)
    made = wire.value("accounts_create", {"data": {"displayName": "Ann"}})
    changed = wire.value("accounts_update", {"id": 1, "data": {"card": "4242"}})
    assert (made["plan"], changed) == ("free", made | {"card": "*42"})


def test_python_values(lite):
    """``ctx.collections`` takes Python's own values through a schema."""
    serve(lite)
    data = {"displayName": "Ann", "plan": Plan.free, "since": dt.datetime(2026, 3, 1)}

    with lite.context() as ctx:
        record = ctx.collections.accounts.create(data)
        assert ctx.collections.accounts.list(data)["docs"] == [record]


class Hooked(AccountSchema):
    @ma.post_dump
    def hide(self, data, **kwargs):
        return {}


class Computed(AccountSchema):
    card = fields.Function(lambda account: "hidden")


@pytest.mark.parametrize(
    ("schema", "fix"), [(Hooked, "dump hook"), (Computed, "hybrid")]
)
def test_dumping_that_would_be_skipped(lite, schema, fix):
    """A schema whose own way of dumping would not run is refused."""
    with pytest.raises(ConfigurationError, match=fix):
        serve(lite, schema)
        lite.mcp.scopes(lite.app)


class OwnName(ma.Schema):
    """Each user may choose only their own name, and only Ann sees a card."""

    id = fields.Integer(dump_only=True)
    name = fields.String()
    card = fields.String()

    def __init__(self, **options):
        user = current_principal().id if has_request_context() else None
        super().__init__(**options | {"exclude": ["card"] if user == "bob" else []})
        self.fields["name"].validators = [validate.Equal(user)] if user else []


class Holder(ma.Schema):
    items = fields.List(fields.Nested(OwnName))


def test_a_schemas_own_init_runs_for_each_caller(lite):
    lite.create(Base, Account(name="x", plan=Plan.free))
    mcp = lite.serve(["accounts"])
    mcp.collection("accounts", Account, schema=OwnName, writable=["name"], access=True)

    @mcp.tool(access=True, scopes=False, input_schema=OwnName, output_schema=Holder)
    def echo(args, ctx):
        return {"items": [args | {"card": "1"}]}

    for user, other, shown in [("ann", "bob", {"card": "1"}), ("bob", "ann", {})]:
        wire, own = lite.wire(user), {"name": user}
        assert wire.value("echo", own) == {"items": [own | shown]}
        assert wire.error("echo", {"name": other})[0] == "invalid_input"
        assert wire.value("accounts_update", {"id": 1, "data": own})["name"] == user
        refused = wire.error("accounts_update", {"id": 1, "data": {"name": other}})
        assert refused[0] == "invalid_input"
