import logging

import pytest
from flask import redirect
from marshmallow import fields
from mcp_types import ImageContent

from flask_questpie_mcp import JSONSchema, ToolError
from tests.support.apps import make_app

from .running import invoke


def call(handler, *args, input=None, **config):
    app, mcp = make_app(**config)
    anything = JSONSchema({"type": "object"})
    mcp.tool("it", access=True, scopes=False, input_schema=anything)(handler)
    return invoke(app, "call", "it", *args, "--anonymous", input=input)


def echo(args, ctx):
    return args


def test_write_is_committed_as_the_user(make_notes):
    """A call acts as its user, and what it writes is there for the next."""
    app, _ = make_notes()
    made = invoke(app, "call", "notes_create", '{"data":{"text":"é"}}', "--user", "bob")
    assert (made.code, made.json) == (0, {"id": 3, "text": "é"})
    docs = invoke(app, "call", "notes_list", "--user", "bob").json["docs"]
    assert [doc["text"] for doc in docs] == ["bob's", "é"]


def test_arguments_from_stdin():
    """A dash reads the arguments from standard input, as an editor saves them."""
    assert call(echo, "-", input='\ufeff{"a": "ü"}\r\n'.encode()).json == {"a": "ü"}


@pytest.mark.parametrize(
    "given", ["{a: 1}", "[1]", "", '{"a": NaN}', '{"a":' + "[" * 100_000, "\udcff"]
)
def test_bad_json(given):
    """Arguments that aren't a JSON object are a usage error with an example."""
    ran = call(echo, given)
    assert (ran.code, ran.out) == (2, "")
    assert "must be a JSON object" in ran.err


@pytest.mark.parametrize("size", [70_000, (2 << 20) - 20, 3 << 20])
def test_oversized_arguments(size):
    """Too much input is refused under one code, however much it is."""
    ran = call(echo, "-", input='{"a": "' + "x" * size + '"}')
    assert (ran.code, ran.out) == (1, "")
    assert "input_too_large" in ran.err


def test_text_and_other_blocks():
    """Without a structured result, text is printed as it is and the rest as JSON."""
    assert call(lambda args, ctx: "two\nlines").out == "two\nlines\n"
    image = ImageContent(data="AA==", mime_type="image/png")
    assert call(lambda args, ctx: image).json["mimeType"] == "image/png"


def test_note_goes_to_stderr(make_notes):
    """A remark for the model stays out of the JSON."""
    app, _ = make_notes(MCP_COLLECTIONS={"notes": ["update"]})
    arguments = '{"id": 1, "data": {"text": null}}'
    ran = invoke(app, "call", "notes_update", arguments, "--user", "ann")
    assert ran.json["id"] == 1
    assert "clear" in ran.err


def test_failure_exits_1():
    """A failed call prints its code and text on stderr alone."""

    def refuse(args, ctx):
        raise ToolError("It is taken.", "conflict")

    ran = call(refuse)
    assert (ran.code, ran.out, ran.err) == (1, "", "Error: conflict: It is taken.\n")


def test_deadline_holds():
    """A handler that outlasts its deadline is a timeout."""
    ran = call(lambda args, ctx: ctx.signal.wait(60), MCP_TIMEOUT_MS=50)
    assert ran.code == 1
    assert ran.err.startswith("Error: timeout")


def test_misspelt_tool(make_notes):
    """The developer is offered the nearest name."""
    ran = invoke(make_notes()[0], "call", "note_list", "--user", "ann")
    assert ran.code == 1
    assert "Did you mean 'notes_list'?" in ran.err


def test_hidden_tool(make_notes):
    """The developer is told why the caller lacks a tool."""
    ran = invoke(make_notes()[0], "call", "notes_list", "--anonymous")
    assert ran.code == 1
    assert "'notes_list' is hidden: its access rule denies." in ran.err


def test_broken_rule_is_logged_once(make_notes):
    """Finding why a tool is hidden doesn't log every other tool's broken rule."""
    app, _ = make_notes({"access": lambda ctx: {"id": "one"}})
    ran = invoke(app, "call", "notes_list", "--user", "ann")
    assert ran.err.count("Must be int, not str") == 1


def test_question():
    """A tool that asks a question fails with the reason."""
    ran = call(lambda args, ctx: ctx.ask("ok", "Sure?", {"ok": fields.Boolean()}))
    assert ran.code == 1
    assert "asks the user for input" in ran.err


@pytest.mark.parametrize("disabled", [False, True])
def test_route_warning_is_shown(monkeypatch, disabled):
    """The cause of a refusal is on stderr once, wherever the app sends its log."""
    logger = logging.getLogger("flask_questpie_mcp")
    monkeypatch.setattr(logger, "disabled", disabled)  # As 'dictConfig' leaves it.
    app, mcp = make_app(MCP_ROUTES=["it"])
    app.add_url_rule("/", "index", lambda: redirect("/login"))
    mcp.expose_endpoint("index", "it", access=True)
    ran = invoke(app, "call", "it", "--user", "ann")
    assert (ran.code, ran.err.count("'@mcp.before_route'")) == (1, 1)
    assert (logger.propagate, logger.handlers) == (True, [])
