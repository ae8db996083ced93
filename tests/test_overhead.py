"""An app pays only for what it uses. These count modules and calls, never time."""

import json
import subprocess
import sys

import pytest
from flask import Flask
from werkzeug.test import EnvironBuilder

from flask_questpie_mcp import Principal, QuestpieMCP
from tests.support.official import run

START_UP = """
import json, sys
import flask, flask_sqlalchemy, marshmallow

app = flask.Flask("app")
app.config.update(SQLALCHEMY_DATABASE_URI="sqlite://", MCP_COLLECTIONS={"a": ["get"]})
db = flask_sqlalchemy.SQLAlchemy(app)

class Note(db.Model):
    id = db.Column(db.Integer, primary_key=True)

before = len(sys.modules)
from flask_questpie_mcp import QuestpieMCP, authenticated

mcp = QuestpieMCP(app)
mcp.collection("a", Note, fields=["id"], access=authenticated)
schema = {"n": marshmallow.fields.Integer()}
mcp.tool("t", access=True, scopes=False, input_schema=schema)(lambda args, ctx: {})
print(json.dumps([before, list(sys.modules)]))
"""

HEAVY = {
    *("pydantic", "mcp", "mcp_types", "gevent", "jwt", "cryptography", "authlib"),
    *("httpx2", "limits", "redis", "opentelemetry", "jsonschema", "jsonschema_rs"),
}


def test_start_up_imports():
    before, after = json.loads(
        subprocess.check_output([sys.executable, "-c", START_UP])
    )
    assert HEAVY.isdisjoint(after)
    assert len(after) <= 1.35 * before


CONFIRM = """
import sys
from tests.support.apps import OPEN, make_app
from tests.support.wire import Wire

app, mcp = make_app()
mcp.tool("send", confirm=True, **OPEN)(lambda args, ctx: {})
asked = Wire(app, "ann", capabilities={"elicitation": {}}).call("send")
assert "inputRequests" in asked
assert Wire(app, "ann").call("send")["isError"]
print(*sys.modules)
"""


@pytest.mark.integration
def test_confirm_needs_no_sign_in():
    """Asking imports neither sign-in nor its library."""
    names = run(sys.executable, "-c", CONFIRM).split()
    assert "flask_questpie_mcp.approvals" in names
    assert {"authlib", "flask_questpie_mcp.signin"}.isdisjoint(names)


def count_calls(app):
    environ, events = EnvironBuilder().get_environ(), []
    assert list(app(dict(environ), lambda *started: None)) == [b'{"a":1}\n']
    sys.setprofile(lambda frame, event, argument: events.append(event))

    try:
        list(app(dict(environ), lambda *started: None))
    finally:
        sys.setprofile(None)

    return events.count("call")


def test_ordinary_view():
    """Also after a route tool has run."""
    plain, extended = Flask("plain"), Flask("extended")

    for app in (plain, extended):
        app.add_url_rule("/", "hello", lambda: {"a": 1})

    extended.config["MCP_ROUTES"] = ["hello"]
    mcp = QuestpieMCP(extended)
    mcp.expose_endpoint("hello", access=True)
    assert not mcp.test_client(extended, Principal("1")).call_tool("hello").is_error
    assert count_calls(extended) <= 1.03 * count_calls(plain)
