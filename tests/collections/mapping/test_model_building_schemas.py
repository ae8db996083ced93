"""A schema that builds the model runs the model's own code once."""

from uuid import uuid4

import flask_marshmallow
import marshmallow as ma
import pytest
import sqlalchemy as sa
from marshmallow import fields
from marshmallow_sqlalchemy import SQLAlchemyAutoSchema
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, relationship, validates

from flask_questpie_mcp import ConfigurationError

hashed = []


def digest(text):
    hashed.append(text)
    return f"hash({text})"


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id = sa.Column(sa.Integer, primary_key=True)
    name = sa.Column(sa.String(20))
    role = sa.Column(sa.String(20))
    pin = sa.Column(sa.String(40))
    secret = sa.Column(sa.String(40))
    salt = sa.Column(sa.String(40))
    boss_id = sa.Column(sa.ForeignKey("users.id"))
    boss = relationship("User", remote_side=id)

    def __init__(self, **values):
        super().__init__(role="member", **values)

    @validates("pin")
    def hash_pin(self, key, value):
        return digest(value)

    @validates("name")
    def check_name(self, key, value):
        if value == "root" or (self.name == "Fixed" and value != "Fixed"):
            raise ValueError(value)

        return value

    @hybrid_property
    def password(self):
        return self.secret

    @password.setter
    def password(self, value):
        self.secret, self.salt = digest(value), f"salt({value})"


class Building(ma.Schema):
    id = fields.Integer(dump_only=True)
    name = fields.String()
    pin = fields.String(load_only=True)
    password = fields.String(load_only=True)

    @ma.post_load
    def build(self, data, **kwargs):
        return User(**data)


class Auto(SQLAlchemyAutoSchema):
    class Meta:
        model, load_instance = User, True
        fields = ["id", "name", "pin", "password"]

    password = fields.String(load_only=True)


class AutoWithHook(Auto):
    @ma.post_load
    def unchanged(self, loaded, **kwargs):
        return loaded


class FlaskAuto(flask_marshmallow.sqla.SQLAlchemyAutoSchema):
    Meta = type("Meta", (Auto.Meta,), {})
    password = fields.String(load_only=True)


SCHEMAS = pytest.mark.parametrize("schema", [Building, Auto, AutoWithHook, FlaskAuto])


def serve(site, schema, **options):
    hashed.clear()
    site.create(Base)
    options = {"writable": ["name", "pin", "password"], "access": True, **options}
    return site.collection("users", User, schema=schema, **options)


@SCHEMAS
def test_hashed_once(lite, schema):
    """On create and on a partial update, which leaves the other columns alone."""
    wire = serve(lite, schema)
    stored = "SELECT name, role, pin, secret, salt FROM users"
    wire.value("users_create", {"data": {"name": "Ann", "pin": "1", "password": "a"}})
    assert lite.sql(stored) == [("Ann", "member", "hash(1)", "hash(a)", "salt(a)")]

    lite.sql("UPDATE users SET role = 'admin'")
    wire.value("users_update", {"id": 1, "data": {"pin": "2"}})
    wire.value("users_update", {"id": 1, "data": {"password": "b"}})
    wire.value("users_update", {"id": 1, "data": {"name": "Anna"}})
    assert lite.sql(stored) == [("Anna", "admin", "hash(2)", "hash(b)", "salt(b)")]
    assert sorted(hashed) == ["1", "2", "a", "b"]


@SCHEMAS
def test_validators_still_reject(lite, schema):
    """Also one that looks at the row as it is stored."""
    wire = serve(lite, schema)
    wire.value("users_create", {"data": {"name": "Fixed"}})
    assert wire.error("users_create", {"data": {"name": "root"}})[0] == "invalid_input"
    renaming = {"id": 1, "data": {"name": "Other"}}
    assert wire.error("users_update", renaming)[0] == "invalid_input"


def test_assign_overrides_the_instance(lite):
    wire = serve(lite, Building, assign=lambda ctx: {"role": "guest"})
    wire.value("users_create", {"data": {"pin": "1"}})
    assert lite.sql("SELECT role, pin FROM users") == [("guest", "hash(1)")]


def test_existing_row_is_not_created(lite, caplog):
    """A hook that finds a row can't turn ``create`` into an unchecked update."""

    class Finding(Building):
        @ma.post_load
        def build(self, data, **kwargs):
            with lite.sessions() as session:
                return session.get(User, 1)

    wire = serve(lite, Finding)
    lite.add(User(name="Ann"))
    assert wire.error("users_create", {"data": {"name": "Bob"}})[0] == "internal"
    assert "loaded an existing row" in caplog.text


class Related(SQLAlchemyAutoSchema):
    class Meta:
        model, include_relationships = User, True


class Linked(FlaskAuto):
    class Meta:
        model = User

    url = flask_marshmallow.fields.URLFor("user")


@pytest.mark.parametrize(
    ("schema", "fix"), [(Related, "in 'relations'"), (Linked, "with 'exclude'")]
)
def test_fields_that_are_not_columns(lite, schema, fix):
    with pytest.raises(ConfigurationError, match=fix):
        serve(lite, schema)
        lite.mcp.scopes(lite.app)


class Member(Base):
    """Its constructor needs every field, and makes values of its own."""

    __tablename__ = "members"
    id = sa.Column(sa.Integer, primary_key=True)
    name = sa.Column(sa.String(20))
    email = sa.Column(sa.String(20))
    domain = sa.Column(sa.String(20))
    pin = sa.Column(sa.String(60))
    token = sa.Column(sa.String(40))

    def __init__(self, name, email, pin):
        self.name, self.email = name, email.lower()
        self.domain = self.email.partition("@")[2]
        self.token = uuid4().hex
        self.pin = f"hash({pin}{self.token if pin == 'salted' else ''})"


def serve_members(site, build):
    class Members(ma.Schema):
        id = fields.Integer(dump_only=True)
        name = fields.String(required=True)
        email = fields.String(required=True)
        pin = fields.String(required=True, load_only=True)

        @ma.post_load
        def make(self, data, **kwargs):
            return build(data)

    site.create(Base, Member("Ann", "ann@a.example", "1"))
    options = {"writable": ["name", "email", "pin"], "access": True}
    return site.collection("members", Member, schema=Members, **options)


@pytest.mark.parametrize(
    "build",
    [lambda d: Member(**d), lambda d: Member(d["name"], d["email"], d["pin"])],
    ids=["keywords", "items"],
)
def test_constructor_that_needs_every_field(site, build):
    """An update changes what was sent and what follows from it, and nothing else."""
    wire, stored = serve_members(site, build), "SELECT * FROM members"
    [(*_, token)] = site.sql(stored)
    wire.value("members_update", {"id": 1, "data": {"name": "Anna"}})
    assert site.sql(stored) == [
        (1, "Anna", "ann@a.example", "a.example", "hash(1)", token)
    ]

    for data in [{"email": "ANN@B.example"}, {"pin": "2"}]:
        wire.value("members_update", {"id": 1, "data": data})

    assert site.sql(stored) == [
        (1, "Anna", "ann@b.example", "b.example", "hash(2)", token)
    ]


def test_value_that_may_be_a_salt_is_not_guessed(lite, caplog):
    wire = serve_members(lite, lambda data: Member(**data))
    salted = {"id": 1, "data": {"pin": "salted"}}
    assert wire.error("members_update", salted)[0] == "internal"
    assert "whether to store the new 'token'" in caplog.text
    assert lite.sql("SELECT pin FROM members") == [("hash(1)",)]
