"""Code that the manual gives its readers to copy does what the page says."""

import hashlib
import runpy
import socket

import pytest
from flask import Flask, request

from flask_questpie_mcp import Principal, authenticated, public_error_code
from tests.support.apps import bare_app, create_all
from tests.support.issuer import serve_in_thread
from tests.support.wire import Wire

from .test_docs import FENCE, ROOT, program_of

AUDIENCE = "https://notes.example.com/mcp"
ANN = {"active": True, "sub": "ann", "aud": AUDIENCE, "scope": "notes:read"}
INTROSPECTED = {"good": ANN, "foreign": ANN | {"aud": ["https://other.example.com"]}}


def run_page(name, tmp_path):
    source = tmp_path / "page.py"
    source.write_text(program_of(ROOT / "docs" / name), "utf-8")
    return runpy.run_path(str(source))


@pytest.fixture
def introspecting_app(tmp_path):
    page = run_page("authentication.md", tmp_path)
    issuer = Flask("issuer")

    @issuer.post("/introspect")
    def introspect():
        if request.form["token"] == "unanswered":
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

        return INTROSPECTED.get(request.form["token"], {"active": False})

    @page["mcp"].tool(access=authenticated, scopes="notes:read")
    def whoami(args, ctx):
        return {"id": ctx.principal.id}

    with serve_in_thread(issuer) as origin:
        page["app"].config["INTROSPECTION_URL"] = f"{origin}/introspect"
        yield page["app"]


def test_introspection_accepts_an_active_token(introspecting_app):
    """The caller is the token's subject, with its scopes."""
    assert Wire(introspecting_app, "good").value("whoami") == {"id": "ann"}


@pytest.mark.parametrize(
    ("token", "status"), [("revoked", 401), ("foreign", 401), ("unanswered", 503)]
)
def test_introspection_refuses(introspecting_app, token, status):
    """A bad token gets 401, and one that the issuer fails to check gets 503."""
    wire = Wire(introspecting_app, token)
    wire.send("tools/list")
    assert wire.response.status_code == status


def test_fraction_column(tmp_path, dispose_engines):
    """The type's ``mcp_field`` converts what is written, compared and shown."""
    app, mcp = bare_app(
        database=f"sqlite:///{tmp_path}/db",
        MCP_COLLECTIONS={"stakes": ["list", "create"]},
    )
    db = app.db

    class Stake(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        share = db.Column(run_page("column-types.md", tmp_path)["FractionType"])

    mcp.collection(
        "stakes", Stake, fields=["id", "share"], writable=["share"], access=True
    )
    create_all(app)
    client = mcp.test_client(app, Principal("ann"))
    client.call_tool("stakes_create", {"data": {"share": "6/8"}})
    found = client.call_tool("stakes_list", {"where": {"share": "3/4"}})
    assert found.structured_content["docs"] == [{"id": 1, "share": "3/4"}]

    refused = client.call_tool("stakes_create", {"data": {"share": "1/0"}})
    assert public_error_code(refused) == "invalid_input"


def test_api_key_header(dispose_engines, tmp_path):
    """A known key is its user. A wrong key, an empty one or none gets 401."""
    app, mcp = bare_app(database=f"sqlite:///{tmp_path}/db")
    db = app.db

    class ApiKey(db.Model):
        digest = db.Column(db.String(64), primary_key=True)
        user_id = db.Column(db.Integer)
        scopes = db.Column(db.String(80))

    digest = hashlib.sha256(b"good").hexdigest()
    create_all(app, ApiKey(digest=digest, user_id=7, scopes="me"))
    page = (ROOT / "docs/authentication.md").read_text("utf-8")
    recipe = FENCE.search(page.partition("### An API key in another header")[2])
    exec(recipe["code"], globals() | {"mcp": mcp, "db": db, "ApiKey": ApiKey})
    mcp.tool("me", access=authenticated, scopes="me")(lambda a, ctx: ctx.principal.id)
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "me"}}

    def post(headers):
        headers |= {"Accept": "application/json, text/event-stream"}
        return app.test_client().post("/mcp", json=call, headers=headers)

    assert post({"X-API-Key": "good"}).json["result"]["content"][0]["text"] == "7"

    for headers in ({"X-API-Key": "bad"}, {"X-API-Key": ""}, {}):
        assert post(headers).status_code == 401
