"""An app's own tests, with ``mcp.test_client`` and with Flask's."""

import mcp_types
import pytest
from flask import g, request
from marshmallow import fields
from mcp import MCPError

from flask_questpie_mcp import (
    ConfigurationError,
    JSONSchema,
    Principal,
    authenticated,
    public_error_code,
)
from tests.support.apps import OPEN, make_app

CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "who"}}


def build(**config):
    app, mcp = make_app(**config)

    @mcp.tool(access=authenticated, scopes="profile")
    def who(args, ctx):
        g.seen = ctx.principal.id
        return {"id": ctx.principal.id}

    mcp.resource("notes://{day}", **OPEN)(lambda args, ctx: args["day"])
    mcp.prompt("greet", **OPEN, arguments={"to": fields.String()})(
        lambda args, ctx: f"Greet {args['to']}."
    )
    return app, mcp


def test_results():
    """Each method gives the ``mcp_types`` result of its request."""
    app, mcp = build()
    client = mcp.test_client(app, Principal("ann"))
    assert [tool.name for tool in client.list_tools().tools] == ["who"]
    assert client.call_tool("who").structured_content == {"id": "ann"}
    assert client.read_resource("notes://måndag").contents[0].text == "måndag"
    prompt = client.get_prompt("greet", {"to": "Bo"})
    assert prompt.messages[0].content.text == "Greet Bo."
    assert isinstance(client.request("prompts/list"), mcp_types.ListPromptsResult)


def test_failures():
    """A failed call is a result, and a JSON-RPC error is the SDK's exception."""
    app, mcp = build()
    result = mcp.test_client(app, Principal("ann")).call_tool("who", {"extra": 1})
    assert result.is_error and public_error_code(result) == "invalid_input"

    for principal in (None, Principal("ann", scopes=[])):
        with pytest.raises(MCPError) as caught:
            mcp.test_client(app, principal).call_tool("who")

        assert public_error_code(caught.value) == "access_denied"


def test_no_principal():
    """Without a principal the client is let in only where anyone would be."""
    app, mcp = build(MCP_ALLOW_ANONYMOUS=False)

    with pytest.raises(MCPError, match="Authentication is required"):
        mcp.test_client(app).list_tools()


def test_not_a_principal():
    """A bare id is not taken for a principal."""
    app, mcp = build()

    with pytest.raises(ConfigurationError, match="takes a Principal"):
        mcp.test_client(app, "ann")


@pytest.mark.parametrize(
    "config",
    [
        {"MCP_HTTP": False},
        {"MCP_URL_PATH": "/api/agents"},
        {"TRUSTED_HOSTS": [".example.com"]},
        {"SERVER_NAME": "example.com", "APPLICATION_ROOT": "/site"},
        {"MCP_PUBLIC_URL": "https://example.com/site/mcp"},
    ],
)
def test_any_deployment(config):
    """The client finds the endpoint under a deployment's own config."""
    app, mcp = build(**config)
    assert not mcp.test_client(app, Principal("ann")).call_tool("who").is_error


def test_hook_refuses():
    """An answer from one of the app's hooks raises ``access_denied``."""
    app, mcp = build()
    app.before_request(lambda: ("Closed.", 423))

    with pytest.raises(MCPError, match="423") as caught:
        mcp.test_client(app).list_tools()

    assert public_error_code(caught.value) == "access_denied"


def test_questions():
    """A test sees a tool's question, and can answer it."""
    app, mcp = make_app()

    @mcp.tool(**OPEN)
    def sure(args, ctx):
        return ctx.ask("ok", "Sure?", {"why": fields.String()}).data

    client = mcp.test_client(app)
    assert client.call_tool("sure").input_requests["ok"].params.message == "Sure?"
    answer = mcp_types.ElicitResult(action="accept", content={"why": "old"})
    result = client.call_tool("sure", input_responses={"ok": answer})
    assert result.structured_content == {"why": "old"}


def test_answer_is_for_the_question_that_was_asked():
    """The client hands back the state of its last question, as a real one does."""
    (app, mcp), drafts = make_app(), [1, 2]

    @mcp.tool(**OPEN)
    def empty(args, ctx):
        return ctx.ask("ok", f"Delete {len(drafts)}?", {}).action

    client, yes = mcp.test_client(app), {"ok": {"action": "accept"}}
    client.call_tool("empty")
    drafts.append(3)
    asked = client.call_tool("empty", input_responses=yes).input_requests
    assert asked["ok"].params.message == "Delete 3?"
    assert client.call_tool("empty", input_responses=yes).content[0].text == "accept"


def test_mirrored_headers():
    """The client repeats the arguments that a tool wants in headers."""
    app, mcp = make_app()
    region = {"type": "string", "x-mcp-header": "Region"}
    schema = JSONSchema({"type": "object", "properties": {"region": region}})
    mcp.tool("echo", **OPEN, input_schema=schema)(lambda args, ctx: args)
    result = mcp.test_client(app).call_tool("echo", {"region": "Öland"})
    assert result.structured_content == {"region": "Öland"}


def test_flask_client():
    """A bare post from Flask's client is enough, and ``with`` keeps its context."""
    app, _ = build()

    with app.test_client() as client:
        for name in ("ann", "bob"):
            headers = {"Authorization": f"Bearer {name}"}
            response = client.post("/mcp", json=CALL, headers=headers)
            assert response.json["result"]["structuredContent"] == {"id": name}
            assert (request.path, g.seen) == ("/mcp", name)
