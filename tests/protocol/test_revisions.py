"""Four revisions on one endpoint."""

import mcp_types
import pytest

from tests.support.apps import OPEN, make_app
from tests.support.wire import (
    CAPABILITIES_KEY,
    LEGACY,
    MODERN,
    REVISIONS,
    VERSION_KEY,
    Wire,
    headers_for,
    message,
    text_of,
)

HELLO = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def build(*kinds, **config):
    app, mcp = make_app(**config)

    if "tools" in kinds:
        mcp.tool("one", **OPEN)(lambda args, ctx: {"n": 1})

    if "prompts" in kinds:
        mcp.prompt("one", **OPEN)(lambda args, ctx: "One.")

    if "resources" in kinds:
        complete = {"n": lambda prefix, ctx: ["1"]} if "completions" in kinds else None
        mcp.resource("n://{n}", **OPEN, complete=complete)(lambda args, ctx: "1")

    return app


EVERY_KIND = ("tools", "prompts", "resources", "completions")
COMPLETE = {
    "ref": {"type": "ref/resource", "uri": "n://{n}"},
    "argument": {"name": "n", "value": ""},
}
REQUESTS = {
    "tools/list": ({}, "tools"),
    "tools/call": ({"name": "one"}, "content"),
    "prompts/list": ({}, "prompts"),
    "prompts/get": ({"name": "one"}, "messages"),
    "resources/templates/list": ({}, "resourceTemplates"),
    "resources/read": ({"uri": "n://1"}, "contents"),
    "completion/complete": (COMPLETE, "completion"),
}


@pytest.mark.parametrize("version", REVISIONS)
def test_every_method(version):
    """Each revision gets results of its own shape, with no handshake first."""
    wire = Wire(build(*EVERY_KIND), version=version)

    for method, (params, key) in REQUESTS.items():
        result = wire.result(method, params)
        assert result[key]
        assert ("resultType" in result) == (version == MODERN)
        assert wire.response.mimetype == "application/json"


def test_private():
    """Nothing that depends on the caller may be shared by a cache."""
    wire = Wire(build(*EVERY_KIND))

    for method in ("tools/list", "prompts/list", "resources/list", "server/discover"):
        assert wire.result(method)["cacheScope"] == "private"

    assert wire.result("resources/read", {"uri": "n://1"})["cacheScope"] == "private"


def test_discover():
    """Discovery names the server, its revisions and its instructions."""
    app = build(MCP_NAME="Blog", MCP_VERSION="1.2", MCP_INSTRUCTIONS="Be brief.")
    result = Wire(app).result("server/discover")
    assert result["supportedVersions"] == REVISIONS
    assert result["instructions"] == "Be brief."
    assert result["_meta"] == {
        "io.modelcontextprotocol/serverInfo": {"name": "Blog", "version": "1.2"}
    }


@pytest.mark.parametrize(
    ("asked", "agreed"),
    [
        *((version, version) for version in REVISIONS[1:]),
        *((version, LEGACY) for version in ("2024-11-05", MODERN, "2099-01-01", {})),
    ],
)
def test_initialize(asked, agreed):
    """``initialize`` agrees on the revision asked for, or the newest that has it."""
    wire = Wire(build("tools"), version=LEGACY)
    result = wire.result("initialize", HELLO | {"protocolVersion": asked})
    assert result["protocolVersion"] == agreed
    assert result["serverInfo"] == {"name": "demo", "version": "0"}
    assert "Mcp-Session-Id" not in wire.response.headers


def test_another_worker():
    """A client may initialize with one worker and call another."""
    first, second = (Wire(build("tools"), version=LEGACY) for _ in range(2))
    first.result("initialize", HELLO | {"protocolVersion": LEGACY})
    assert second.value("one") == {"n": 1}


@pytest.mark.parametrize(
    "kinds", [("tools",), ("prompts",), ("resources",), EVERY_KIND]
)
def test_capabilities(kinds):
    """A capability is advertised only if something of its kind is released."""
    expected = dict.fromkeys([*kinds, "logging"], {})
    app = build(*kinds)
    assert Wire(app).result("server/discover")["capabilities"] == expected
    result = Wire(app, version=LEGACY).result("initialize", HELLO)
    assert result["capabilities"] == expected


@pytest.mark.parametrize(("version", "status"), [(MODERN, 404), (LEGACY, 200)])
def test_not_offered(version, status):
    """A method that isn't offered is not found, but tools can always be listed."""
    wire = Wire(build(), version=version)
    assert wire.tools() == {}

    for method in ("prompts/list", "resources/list", "completion/complete", "what"):
        assert wire.send(method)["error"]["code"] == -32601
        assert wire.response.status_code == status


@pytest.mark.parametrize("method", ["ping", "logging/setLevel"])
def test_legacy_only(method):
    """Methods that the modern revision dropped answer only older clients."""
    app, params = build("tools"), {"level": "debug"}
    assert Wire(app, version=LEGACY).result(method, params) == {}
    assert Wire(app).send(method, params)["error"]["code"] == -32601


@pytest.mark.parametrize("in_meta", [True, False])
@pytest.mark.parametrize("version", ["2024-11-05", "2099-01-01"])
def test_unsupported(version, in_meta):
    """An unsupported revision is refused with the list of supported ones."""
    wire = Wire(build(), version=MODERN if in_meta else LEGACY)
    params = {"_meta": {VERSION_KEY: version}} if in_meta else {}
    error = wire.send("tools/list", params, {"MCP-Protocol-Version": version})["error"]
    assert (wire.response.status_code, error["code"]) == (400, -32022)
    assert error["data"]["supported"] == REVISIONS
    assert error["data"]["requested"] == version


@pytest.mark.parametrize("key", [VERSION_KEY, CAPABILITIES_KEY])
@pytest.mark.parametrize("value", [None, 5])
def test_envelope(key, value):
    """A modern request must state its revision and its capabilities."""
    wire = Wire(build())
    error = wire.send("tools/list", {"_meta": {key: value}})["error"]
    assert (wire.response.status_code, error["code"]) == (400, -32602)


@pytest.mark.parametrize(
    "value", [None, "other", "=?base64?b25l!?=", "=?base64?/w==?="]
)
@pytest.mark.parametrize("name", ["MCP-Protocol-Version", "Mcp-Method", "Mcp-Name"])
def test_routing_headers(name, value):
    """A header that a proxy may have routed by must say what the body says."""
    sent = message("tools/call", {"name": "one"})
    headers = {k: v for k, v in (headers_for(sent) | {name: value}).items() if v}
    response = build("tools").test_client().post("/mcp", json=sent, headers=headers)
    assert (response.status_code, response.json["error"]["code"]) == (400, -32020)
    assert response.json["id"] == sent["id"]


@pytest.mark.parametrize("method", ["tools/call", "prompts/get", "resources/read"])
@pytest.mark.parametrize("value", [None, 1, {}])
def test_target_type(method, value):
    """A name or a URI that is no string is an invalid parameter."""
    reply = Wire(build(*EVERY_KIND)).send(method, {"name": value, "uri": value})
    assert reply["error"]["code"] == -32602
    assert "must be a string" in reply["error"]["message"]


def test_newer_block():
    """A revision that has no resource links gets the link's URI as text."""
    app, mcp = make_app()
    link = mcp_types.ResourceLink(name="one", uri="n://1")
    mcp.tool("link", **OPEN)(lambda args, ctx: link)
    mcp.prompt("link", **OPEN)(lambda args, ctx: link)
    old = Wire(app, version="2025-03-26")
    assert text_of(old.call("link")) == "n://1"
    [said] = old.result("prompts/get", {"name": "link"})["messages"]
    assert said["content"] == {"type": "text", "text": "n://1"}
    [block] = Wire(app, version="2025-06-18").call("link")["content"]
    assert block["type"] == "resource_link"
