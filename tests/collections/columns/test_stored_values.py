"""Passwords, encrypted text, JSON documents and MySQL's TIMESTAMP."""

import base64
import json
import os

import arrow
import pytest
import sqlalchemy as sa
import sqlalchemy_utils as utils
from sqlalchemy.orm import DeclarativeBase

from flask_questpie_mcp import (
    ConfigurationError,
    Principal,
    public_error_code,
)
from tests.collections.column_table import decorated, encrypted
from tests.collections.site import Site, ids, walk
from tests.support.apps import bare_app, create_all

from .test_column_table import auto_schema

BIG = 2**60


def serve(site, schema=False, access=True, **columns):
    class Base(DeclarativeBase):
        pass

    key = sa.Column(sa.Integer, primary_key=True)
    body = {name: sa.Column(each) for name, each in columns.items()}
    model = type("Row", (Base,), {"__tablename__": "things", "id": key, **body})
    site.create(Base)
    source = (
        {"schema": auto_schema(model, columns)} if schema else {"fields": ["id", *body]}
    )
    site.collection("rows", model, writable=list(columns), access=access, **source)
    return site.wire(), model


@pytest.mark.filterwarnings("ignore:'crypt' is deprecated")
@pytest.mark.parametrize("schema", [False, True])
def test_password(site, schema):
    """It is hashed once when written, and is unknown to every way of reading."""
    hashing = utils.PasswordType(schemes=["pbkdf2_sha256"], pbkdf2_sha256__rounds=1)
    wire, model = serve(site, schema, word=hashing)
    assert wire.value("rows_create", {"data": {"word": "one"}}) == {"id": 1}
    assert wire.value("rows_update", {"id": 1, "data": {"word": "two"}}) == {"id": 1}
    assert wire.value("rows_get", {"id": 1}) == {"id": 1}
    assert "word" not in wire.tools()["rows_list"]["description"]

    with site.sessions() as session:
        assert session.get(model, 1).word == "two"

    for arguments in (
        {"where": {"word": "two"}},
        {"where": {"word": None}},
        {"sort": ["word"]},
        {"columns": ["word"]},
    ):
        assert "Unknown field 'word'" in wire.error("rows_list", arguments)[1]


def test_own_password_type(lite):
    class HashedPassword(sa.TypeDecorator):
        impl, cache_ok = sa.Text, True

        def process_bind_param(self, value, dialect):
            return f"hash({value})"

    wire, _ = serve(lite, word=HashedPassword)
    assert wire.value("rows_create", {"data": {"word": "one"}}) == {"id": 1}
    assert lite.sql("SELECT word FROM things") == [("hash(one)",)]


def test_encrypted_text_is_not_searched(lite):
    """An operator that would compare ciphertext is an error, not an empty page."""
    key = []

    def salted(text):
        return key[0] + os.urandom(8).hex() + text[::-1]

    wire, _ = serve(
        lite,
        library=encrypted(sa.Unicode),
        encoded=decorated(
            sa.Text,
            lambda v: base64.b64encode(v[::-1].encode()).decode(),
            lambda v: base64.b64decode(v).decode()[::-1],
        ),
        late_key=decorated(sa.Text, salted, lambda v: v.removeprefix(key[0])[:15:-1]),
        trimmed=decorated(sa.Text, str.strip, str),
    )
    wire.tools()
    key.append("k")
    data = dict.fromkeys(["library", "encoded", "late_key", "trimmed"], "hello")
    assert wire.value("rows_create", {"data": data}) == {"id": 1, **data}

    for name in ("library", "encoded", "late_key"):
        for arguments in (
            {"where": {name: {"contains": "ell"}}},
            {"where": {name: {"gt": "a"}}},
            {"sort": [name]},
        ):
            assert wire.error("rows_list", arguments)[0] == "invalid_input", arguments

    assert wire.error("rows_list", {"where": {"late_key": "a"}})[0] == "invalid_input"
    where = {"library": "hello", "encoded": "hello", "trimmed": {"contains": "ell"}}
    assert ids(wire.value("rows_list", {"where": where})) == [1]


def test_input_is_never_loaded_as_stored(lite):
    """A type may trust what it loads, so a caller's text must not reach that code."""
    loaded = []
    wire, _ = serve(lite, text=decorated(sa.Text, "<{}>".format, loaded.append))
    wire.call("rows_create", {"data": {"text": "mine"}})
    wire.call("rows_list", {"where": {"text": "mine"}})
    assert "<mine>" in loaded and "mine" not in loaded


def test_rule_filters_take_codes(lite):
    choices = utils.ChoiceType([("a", "Admin"), ("u", "User")])
    rule = {"create": True, "read": lambda ctx: {"role": "u", "land": "FI"}}
    wire, _ = serve(lite, access=rule, role=choices, land=utils.CountryType)

    for role in "au":
        wire.value("rows_create", {"data": {"role": role, "land": "FI"}})

    assert ids(wire.value("rows_list")) == [2]


@pytest.mark.parametrize("schema", [False, True])
def test_json_keeps_unchanged_values(site, schema):
    """What a caller only echoes keeps its type, even where a list has shifted."""
    wire, model = serve(site, schema, doc=sa.JSON, text=sa.JSON)
    doc = {"n": BIG, "s": str(BIG), "f": 1.0, "ids": [BIG + 1], "flag": 1}
    site.add(model(doc=doc, text='{"a": 1}'))
    shown = wire.value("rows_get", {"id": 1})
    changes = {"f": 1, "ids": [7, *shown["doc"]["ids"]], "flag": True, "new": str(BIG)}
    data = {"doc": json.dumps(shown["doc"] | changes), "text": shown["text"]}
    wire.value("rows_update", {"id": 1, "data": data})

    [(stored, text)] = site.sql(sa.select(model.doc, model.text))
    expected = doc | {"ids": [7, BIG + 1], "flag": True, "new": str(BIG)}
    # As text, in which 1.0 is not 1. MySQL keeps the keys in an order of its own.
    assert json.dumps(stored, sort_keys=True) == json.dumps(expected, sort_keys=True)
    assert text == '{"a": 1}'

    wire.value("rows_update", {"id": 1, "data": {"text": {"a": 1}}})
    assert site.sql(sa.select(model.text)) == [({"a": 1},)]


@pytest.mark.parametrize("database_url", ["mariadb"], indirect=True)
def test_timestamp_in_a_session_zone(database_url):
    """Reads, writes, keys, filters and cursors mean the same instant."""
    site = Site(database_url, connect_args={"init_command": "SET time_zone='+05:00'"})

    class Base(DeclarativeBase):
        pass

    class Reading(Base):
        __tablename__ = "readings"
        id = sa.Column(sa.TIMESTAMP, primary_key=True)
        seen = sa.Column(sa.TIMESTAMP, nullable=True)

    site.create(Base)
    names = ["id", "seen"]
    wire = site.collection(
        "rows", Reading, fields=names, writable=names, access=lambda ctx: sa.true()
    )
    first, second = (f"1970-01-02T0{hour}:00:00+00:00" for hour in (0, 1))

    for moment in (first, second):
        data = {"id": moment, "seen": moment}
        assert wire.value("rows_create", {"data": data}) == data

    stored = "SELECT unix_timestamp(seen), @@time_zone FROM readings ORDER BY id"
    assert site.sql(stored) == [(86400, "+05:00"), (90000, "+05:00")]
    assert ids({"docs": walk(wire, "rows_list", sort=["-seen"], limit=1)}) == [
        second,
        first,
    ]

    for test in (second, {"gt": first}, {"in": [second]}):
        assert ids(wire.value("rows_list", {"where": {"seen": test}})) == [second]

    changed = wire.value("rows_update", {"id": first, "data": {"seen": second}})
    assert changed == {"id": first, "seen": second}
    site.sql("UPDATE IGNORE readings SET seen = '0000-00-00'")
    assert wire.value("rows_get", {"id": first})["seen"] is None
    assert wire.value("rows_delete", {"id": first})["id"] == first


@pytest.mark.parametrize("schema", [False, True])
def test_python_objects(lite, schema):
    """``ctx.collections`` takes the objects that the model's attributes hold."""
    choices = utils.ChoiceType([("a", "Admin")])
    columns = {"role": choices, "land": utils.CountryType, "at": utils.ArrowType}
    serve(lite, schema, blob=sa.LargeBinary, **columns)
    data = {
        "role": utils.Choice("a", "Admin"),
        "land": utils.Country("FI"),
        "at": arrow.get("2026-03-01T10:00:00+02:00"),
        "blob": b"\xff",
    }

    with lite.context() as ctx:
        record = ctx.collections.rows.create(data)
        assert ctx.collections.rows.list(data)["docs"] == [record]

    at = "2026-03-01T08:00:00+00:00"
    assert record == {"id": 1, "role": "a", "land": "FI", "at": at, "blob": "/w=="}


def test_objects_that_an_auto_schema_would_garble(lite):
    class Money:
        def __init__(self, text):
            self.text = text

    with pytest.raises(ConfigurationError, match="holds Money objects.*'mcp_field'"):
        serve(lite, True, price=decorated(sa.Text, lambda v: v.text, Money))
        lite.mcp.scopes(lite.app)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_variant_follows_the_bind(database_url, dispose_engines):
    """With several databases, each model gets the variant for its own."""
    app, mcp = bare_app(
        database="sqlite://",
        SQLALCHEMY_BINDS={"other": database_url},
        MCP_COLLECTIONS={"here": ["create"], "there": ["create"]},
    )
    db = app.db
    number = sa.Integer().with_variant(sa.BigInteger, "postgresql")

    for name, bind in {"here": None, "there": "other"}.items():
        key = sa.Column(sa.Integer, primary_key=True)
        body = {"__bind_key__": bind, "id": key, "n": sa.Column(number)}
        model = type(name, (db.Model,), body)
        mcp.collection(name, model, fields=["n"], writable=["n"], access=True)

    create_all(app)

    client, data = mcp.test_client(app, Principal("1")), {"data": {"n": 2**40}}
    assert not client.call_tool("there_create", data).is_error
    assert public_error_code(client.call_tool("here_create", data)) == "invalid_input"
