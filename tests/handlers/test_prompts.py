"""Prompts, their providers, and completion."""

from itertools import count

import pytest
from flask import abort
from marshmallow import fields
from mcp_types import GetPromptResult, PromptMessage, TextContent

from flask_questpie_mcp import JSONSchema, authenticated, public_error_code
from tests.support.apps import OPEN, make_app
from tests.support.wire import Wire

PRIVATE = {"access": authenticated, "scopes": False}
ARGUMENTS = {
    "topic": fields.String(required=True, metadata={"description": "What about."}),
    "words": fields.Integer(load_default=100),
}
SAID = PromptMessage(role="assistant", content=TextContent(text="Hi."))


def said(wire, name, arguments=None):
    result = wire.result("prompts/get", {"name": name, "arguments": arguments})
    return [(each["role"], each["content"]["text"]) for each in result["messages"]]


def names(wire):
    return [each["name"] for each in wire.result("prompts/list")["prompts"]]


def error_of(wire, method, params):
    error = wire.send(method, params)["error"]
    del error["data"]["questpie/error"]["correlationId"]
    return wire.response.status_code, error


def provide(mcp, name, texts, **access):
    mcp.prompts(
        name,
        **access or OPEN,
        list=lambda ctx: [{"name": key, "description": name} for key in texts],
        get=lambda key, args, ctx: texts.get(key),
    )


@pytest.fixture
def essay():
    app, mcp = make_app()

    @mcp.prompt(**OPEN, arguments=ARGUMENTS)
    def essay(args, ctx):
        """Write an essay."""
        return f"{args['topic']!r} in {args['words']!r}"

    return Wire(app)


def test_listing(essay):
    """A prompt's arguments are listed from its schema."""
    assert essay.result("prompts/list")["prompts"] == [
        {
            "name": "essay",
            "description": "Write an essay.",
            "arguments": [
                {"name": "topic", "description": "What about.", "required": True},
                {"name": "words", "required": False},
            ],
        }
    ]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"topic": "7", "words": "7"}, "'7' in 7"),
        ({"topic": "", "words": ""}, "'' in 100"),
        ({"topic": "a", "words": None}, "'a' in 100"),
    ],
)
def test_arguments(essay, arguments, text):
    """Arguments come as text from a form, and are read by their types."""
    assert said(essay, "essay", arguments) == [("user", text)]


@pytest.mark.parametrize(
    "field", [fields.Decimal(), fields.Time(), fields.Date("%d.%m.%Y"), fields.IP()]
)
def test_blank_for_a_value_written_as_text(field):
    """An argument left blank is absent, even if its type is written as a string."""
    app, mcp = make_app()
    mcp.prompt("echo", **OPEN, arguments={"x": field})(lambda args, ctx: repr(args))
    assert said(Wire(app), "echo", {"x": ""}) == [("user", "{}")]


def test_bad_arguments(essay):
    """Bad arguments are invalid parameters, named by their paths."""
    reply = essay.send("prompts/get", {"name": "essay", "arguments": {"words": "many"}})
    assert (reply["error"]["code"], public_error_code(reply)) == (
        -32602,
        "invalid_input",
    )
    assert "topic: " in reply["error"]["message"]
    assert "words: " in reply["error"]["message"]


def test_raw_schema():
    """A raw schema serves too, even one with a property that may be anything."""
    app, mcp = make_app()
    schema = JSONSchema({"type": "object", "properties": {"a": True}})
    mcp.prompt("echo", **OPEN, arguments=schema)(lambda args, ctx: args["a"])
    assert said(Wire(app), "echo", {"a": "Hi."}) == [("user", "Hi.")]


@pytest.mark.parametrize(
    ("value", "roles"),
    [
        (TextContent(text="Hi."), ["user"]),
        (["Hi.", {"role": "assistant", "content": "Hi."}], ["user", "assistant"]),
        ([SAID.model_dump(exclude_none=True)], ["assistant"]),
        (SAID, ["assistant"]),
        ({"description": "A chat.", "messages": [SAID]}, ["assistant"]),
        (GetPromptResult(messages=[SAID]), ["assistant"]),
    ],
)
def test_messages(value, roles):
    """A handler returns messages as text, dicts or ``mcp_types`` models."""
    app, mcp = make_app()
    mcp.prompt("chat", **OPEN)(lambda args, ctx: value)
    assert said(Wire(app), "chat") == [(role, "Hi.") for role in roles]


@pytest.mark.parametrize("value", [7, {"role": "system", "content": "Hi."}])
def test_not_a_message(value):
    """What the specification has no message for is not sent."""
    app, mcp = make_app()
    mcp.prompt("chat", **OPEN)(lambda args, ctx: value)
    reply = Wire(app).send("prompts/get", {"name": "chat"})
    assert public_error_code(reply) == "internal"


def test_provider():
    """A provider is asked on every request, with the caller's arguments."""
    app, mcp = make_app()
    texts = {}
    mcp.prompts(
        "saved",
        **OPEN,
        list=lambda ctx: [{"name": n, "arguments": [{"name": "to"}]} for n in texts],
        get=lambda name, args, ctx: texts[name] + args["to"],
    )
    wire = Wire(app)
    assert names(wire) == []
    texts["greet"] = "Greet "
    assert names(wire) == ["greet"]
    assert said(wire, "greet", {"to": "Bo"}) == [("user", "Greet Bo")]


def test_first_wins():
    """A name belongs to the first source that has it and is open to the caller."""
    app, mcp = make_app()
    provide(mcp, "first", {"a": "first", "b": "first"}, **PRIVATE)
    mcp.prompts("rows", **OPEN, list=lambda c: [], get=lambda n, a, c: abort(404))
    provide(mcp, "last", {"a": "last", "b": "last", "c": "last"})
    mcp.prompt("a", **PRIVATE, description="declared")(lambda args, ctx: "declared")

    for token, owners in (("ann", ["declared", "first", "last"]), (None, ["last"] * 3)):
        wire = Wire(app, token)
        listed = wire.result("prompts/list")["prompts"]
        assert [each["description"] for each in listed] == owners
        assert [said(wire, name)[0][1] for name in "abc"] == owners


def test_hidden_is_unknown():
    """A hidden prompt, a denied provider's and ``None`` read as an unknown name."""
    app, mcp = make_app()
    mcp.prompt("hidden", access=False, scopes=False, arguments=ARGUMENTS)(
        lambda a, c: ""
    )
    mcp.prompt("none", **OPEN)(lambda args, ctx: None)
    provide(mcp, "shut", {"denied": "Hi."}, access=False, scopes=False)
    provide(mcp, "gated", {"scoped": "Hi."}, access=True, scopes="prompts")
    wire = Wire(app, "ann|")
    assert names(wire) == ["none"]
    unknown = error_of(wire, "prompts/get", {"name": "unknown"})
    assert unknown[1]["code"] == -32602

    for name in ("hidden", "none", "denied", "scoped"):
        assert error_of(wire, "prompts/get", {"name": name}) == unknown


def asking(target, argument="topic", value=""):
    ref = (
        {"type": "ref/resource", "uri": target}
        if ":" in target
        else {"type": "ref/prompt", "name": target}
    )
    return {"ref": ref, "argument": {"name": argument, "value": value}}


@pytest.fixture
def completing():
    app, mcp = make_app()
    complete = {
        "topic": lambda prefix, ctx: [f"{prefix}{ctx.principal.id}"],
        "words": lambda prefix, ctx: count(),
    }
    mcp.prompt("essay", **PRIVATE, arguments=ARGUMENTS, complete=complete)(
        lambda args, ctx: ""
    )
    mcp.resource("n://{topic}/{words}", **PRIVATE, complete=complete)(lambda a, c: "")
    provide(mcp, "saved", {"greet": "Hi."}, **PRIVATE)
    return app


@pytest.mark.parametrize("target", ["essay", "n://{topic}/{words}"])
def test_completion(completing, target):
    """A completer gets the prefix and the caller, and returns at most 100 values."""
    wire = Wire(completing, "ann")

    def complete(*argument):
        return wire.result("completion/complete", asking(target, *argument))[
            "completion"
        ]

    assert complete("topic", "by ") == {
        "values": ["by ann"],
        "total": 1,
        "hasMore": False,
    }
    assert complete("words") == {"values": [*map(str, range(100))], "hasMore": True}
    assert complete("other")["values"] == []


@pytest.mark.parametrize(
    ("hidden", "unknown"),
    [("essay", "other"), ("greet", "other"), ("n://{topic}/{words}", "n://{other}")],
)
def test_hidden_completion(completing, hidden, unknown):
    """Completion does not tell a hidden thing from an unknown one."""
    method, wire = "completion/complete", Wire(completing)
    assert error_of(wire, method, asking(hidden)) == error_of(
        wire, method, asking(unknown)
    )
    assert "completion" in Wire(completing, "ann").result(method, asking(hidden))


@pytest.mark.parametrize(
    "params", [{}, asking("essay", value=None), asking("essay") | {"ref": "essay"}]
)
def test_malformed_completion(completing, params):
    """A request that names nothing to complete has invalid parameters."""
    reply = Wire(completing, "ann").send("completion/complete", params)
    assert reply["error"]["code"] == -32602


@pytest.mark.parametrize(
    ("completer", "expected"),
    [
        (lambda prefix, ctx, given: given.values(), ["fr"]),
        (lambda prefix, ctx, arguments=None: arguments.values(), ["fr"]),
        (lambda prefix, ctx, cities=("Oslo",): cities, ["Oslo"]),
    ],
)
def test_completer_gets_the_other_arguments(completer, expected):
    """A third parameter gets the declared arguments that are already filled in."""
    app, mcp = make_app()
    uri, complete = "n://{country}/{city}", {"city": completer}
    mcp.resource(uri, access=True, scopes=False, name="n", complete=complete)(
        lambda args, ctx: ""
    )
    wire, params = Wire(app), asking(uri, "city")
    params["context"] = {"arguments": {"country": "fr", "other": "x"}}
    result = wire.result("completion/complete", params)
    assert result["completion"]["values"] == expected

    for context in ([1], {"arguments": [1]}, {"arguments": {"country": {}}}):
        reply = wire.send("completion/complete", params | {"context": context})
        assert reply["error"]["code"] == -32602
