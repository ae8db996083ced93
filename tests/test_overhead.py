"""An app pays only for what it uses. These count modules and calls, never time."""

import json
import subprocess
import sys
from pathlib import Path

from flask import Flask
from marshmallow import fields
from werkzeug.test import EnvironBuilder

import flask_questpie_mcp
from flask_questpie_mcp import Principal, QuestpieMCP, authenticated
from tests.support.wire import Wire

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


def test_files_of_a_trivial_call():
    """A maintainer can follow a call without opening many files."""
    app, files = Flask("app"), set()
    app.config["MCP_INLINE"] = True  # A profile function sees only its own thread.
    mcp = QuestpieMCP(app)
    mcp.token_loader(lambda token: Principal(token, scopes=["a"]))
    schema = {"n": fields.Integer()}
    mcp.tool("t", access=authenticated, scopes="a", input_schema=schema)(
        lambda args, ctx: args
    )
    wire = Wire(app, "ann")
    assert wire.value("t", {"n": 1}) == {"n": 1}
    sys.setprofile(lambda frame, *event: files.add(frame.f_code.co_filename))

    try:
        wire.value("t", {"n": 1})
    finally:
        sys.setprofile(None)

    package = Path(flask_questpie_mcp.__file__).parent
    ours = {Path(name) for name in files if name.startswith(str(package))}
    ours.add(package / "workers.py")  # MCP_INLINE skips it.
    ours.discard(package / "server/tracing.py")  # Other tests import OpenTelemetry.
    assert package / "server/pipeline.py" in ours
    assert len(ours) <= 21
