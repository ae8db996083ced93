"""What is particular to pydantic. test_kinds.py has what all schemas share."""

import datetime as dt
import enum
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Literal
from uuid import UUID

import pydantic
import pytest
from flask import request
from pydantic import BaseModel, Field, create_model
from sqlalchemy import Column, Integer
from sqlalchemy.orm import DeclarativeBase

from flask_questpie_mcp import ConfigurationError
from flask_questpie_mcp.schema.nodes import portability_problems
from tests.support.apps import make_app
from tests.support.wire import Wire

from .probe import Probe

NOON = dt.datetime(2025, 3, 1, 12)


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


class Comment(BaseModel):
    votes: int
    replies: list["Comment"] = []


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def model(annotation):
    return create_model("Model", x=(annotation, ...))


@pytest.mark.parametrize(
    ("annotation", "sent", "loaded", "dumped"),
    [
        (Decimal, "1.10", Decimal("1.10"), "1.10"),
        (int, str(2**60), 2**60, str(2**60)),
        (Level, "HIGH", Level.HIGH, 2),
        (Level | None, None, None, None),
        (UUID, str(UUID(int=1)), UUID(int=1), str(UUID(int=1))),
        (dt.time, "09:30", dt.time(9, 30), "09:30:00"),
        (dt.timedelta, "PT1H", dt.timedelta(hours=1), "PT1H"),
        (
            pydantic.NaiveDatetime,
            "2025-03-01T13:00+01:00",
            NOON,
            f"{NOON.isoformat()}+00:00",
        ),
        (tuple[int, str], '["1", "a"]', (1, "a"), [1, "a"]),
        (set[int], [1, 1], {1}, [1]),
        (dict[str, int], {"a": "1"}, {"a": 1}, {"a": 1}),
        (int | str, "1", "1", "1"),
        (list, [1], [1], [1]),
        (Pet, {"kind": "dog"}, Dog(kind="dog"), {"kind": "dog"}),
        (Comment, {"votes": 1}, Comment(votes=1), {"votes": 1, "replies": []}),
        (pydantic.SecretStr, "s", pydantic.SecretStr("s"), "**********"),
        (
            pydantic.HttpUrl,
            "https://a.test/",
            pydantic.HttpUrl("https://a.test/"),
            "https://a.test/",
        ),
    ],
)
def test_a_type_is_portable_and_is_loaded_and_dumped(annotation, sent, loaded, dumped):
    assert Probe(model(annotation)).loads({"x": sent}).x == loaded
    assert Probe(None, model(annotation)).dumps({"x": loaded}) == {"x": dumped}
    both = Probe(model(annotation), model(annotation))
    assert portability_problems(both.definition) == []


@pytest.mark.parametrize(
    ("annotation", "sent", "text"),
    [
        (Decimal, "1e9999", "x: Number too large or too small."),
        (Pet, {"kind": "cat"}, "x.lives: Missing data for required field."),
        (Pet, {"kind": "dog", "lives": 1}, "x.lives: Unknown field."),
        (Pet, {"kind": "cat", "lives": True}, "x.lives: Not a valid integer."),
        (Comment, 1, "x: Must be an object."),
        (
            Comment,
            {"votes": 1, "replies": [{"votes": 1, "z": 1}]},
            "x.replies.0.z: Unknown field.",
        ),
    ],
)
def test_errors_name_the_path_as_it_was_sent(annotation, sent, text):
    assert Probe(model(annotation)).refuses({"x": sent}) == text


def test_a_validator_message_loses_the_value():
    class Signup(BaseModel):
        name: str

        @pydantic.field_validator("name")
        def free(cls, name):
            raise ValueError(f"{name} is taken.")

    assert Probe(Signup).refuses({"name": "annie"}) == "name: ... is taken."
    assert "private" not in Probe(model(Pet)).refuses({"x": {"kind": "private"}})


@pytest.mark.parametrize(("extra", "kept"), [("allow", {"y": 1}), ("ignore", {})])
def test_a_model_may_admit_unknown_names(extra, kept):
    class Open(BaseModel, extra=extra):
        x: int

    assert Probe(Open).loads({"x": 1, "y": 1}).model_dump() == {"x": 1} | kept


def test_an_object_is_dumped_by_its_attributes_and_the_model_serializers():
    class Card(BaseModel):
        card_number: str = Field(alias="cardNumber")
        pin: str = Field(exclude=True)

        @pydantic.field_serializer("card_number", when_used="json")
        def mask(self, number) -> str:
            return number[-2:]

    row = SimpleNamespace(card_number="1234", pin="0000", owner="ann")
    assert Probe(None, Card).dumps(row) == {"cardNumber": "34"}


def test_a_result_that_does_not_fit_is_internal_and_its_value_is_not_logged(caplog):
    assert Probe(None, model(int)).fails({"x": "a-" + "private-value"}) == "internal"
    assert "at x: pydantic's 'int_parsing'" in caplog.text
    assert "a-private-value" not in caplog.text


def test_a_model_is_a_result_without_a_schema():
    assert Probe().dumps({"pets": [Dog(kind="dog")]}) == {"pets": [{"kind": "dog"}]}


def test_a_collection_refuses_a_model_and_names_the_fix():
    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "rows"
        id = Column(Integer, primary_key=True)

    with pytest.raises(ConfigurationError, match="List the attributes in 'fields'"):
        make_app()[1].collection("rows", Row, access=True, schema=Dog)


def test_a_model_is_the_form_of_a_question():
    class Choice(BaseModel):
        size: Literal["small", "big"] = "small"
        level: Level | None = None

    app, mcp = make_app()

    @mcp.tool(access=True, scopes=False)
    def choose(args, ctx):
        return repr(ctx.ask("choice", "Which?", Choice).data)

    client = mcp.test_client(app)
    form = client.call_tool("choose").input_requests["choice"].params.requested_schema
    assert form["properties"] == {
        "size": {"type": "string", "enum": ["small", "big"], "default": "small"},
        "level": {"type": "string", "enum": ["1", "2"]},
    }
    answer = {"choice": {"action": "accept", "content": {"level": "2"}}}
    result = client.call_tool("choose", input_responses=answer)
    assert result.content[0].text == repr(Choice(level=Level.HIGH))


@pytest.mark.parametrize(
    ("pattern", "listed"),
    [
        ("[a-c]+$", {"pattern": "[a-c]+$"}),
        ("(?i)^ABC$", {"description": "Matches (?i)^ABC$"}),
        ("^(?P<all>[a-c]+)$", {"description": "Matches ^(?P<all>[a-c]+)$"}),
    ],
)
def test_only_a_pattern_that_javascript_compiles_is_listed(pattern, listed):
    probe = Probe(model(Annotated[str, Field(pattern=pattern)]))
    node = probe.definition["inputSchema"]["properties"]["x"]
    assert node == {"type": "string"} | listed
    assert probe.loads({"x": "abc"}).x == "abc"
    assert probe.refuses({"x": "xyz"}).startswith("x: ")


def test_a_result_promises_no_pattern_that_hosts_read_more_narrowly():
    probe = Probe(None, model(Annotated[str, Field(pattern=r"^\w+$")]))
    assert "pattern" not in probe.definition["outputSchema"]["properties"]["x"]
    assert probe.dumps({"x": "é"}) == {"x": "é"}


class Part(BaseModel):
    model_config = pydantic.ConfigDict(strict=True)

    data: bytes = Field(max_length=2)
    more: list[bytes | None] = []


class Hex(BaseModel):
    model_config = pydantic.ConfigDict(val_json_bytes="hex", ser_json_bytes="hex")

    data: bytes


class Mail(BaseModel):
    part: Part
    signed: pydantic.Base64Bytes
    key: Hex


def test_bytes_in_a_model_are_base64():
    """In both directions, unless the model or the field has an encoding of its own."""
    sent = {
        "part": {"data": "+/8=", "more": ["aGk=", None]},
        "signed": "aGk=",
        "key": {"data": "fbff"},
    }
    probe = Probe(Mail, Mail)
    mail = Probe(Mail).loads(sent)
    assert mail.part == Part(data=b"\xfb\xff", more=[b"hi", None])
    assert (mail.signed, mail.key.data) == (b"hi", b"\xfb\xff")
    assert Probe(None, Mail).dumps(mail) == Probe().dumps({"x": mail})["x"] == sent
    assert "not valid base64" in probe.refuses(sent | {"part": {"data": "no!"}})
    assert "at most 2" in probe.refuses(sent | {"part": {"data": "AAAA"}})

    for schema in "inputSchema", "outputSchema":
        part = probe.definition[schema]["properties"]["part"]["properties"]
        assert part["data"] == {"type": "string", "description": "Base64."}


def test_a_views_model_keeps_its_own_encoding():
    """The view parses the text itself, so it is not asked for as base64."""
    app, mcp = make_app(MCP_ROUTES=["view"])

    @app.post("/")
    @mcp.expose(access=True, body=Part)
    def view():
        return Part.model_validate_json(request.data).model_dump(mode="json")

    wire = Wire(app, "ann")
    assert "Base64" not in str(wire.tools()["view"])
    assert wire.value("view", {"data": "é"}) == {"data": "é", "more": []}
