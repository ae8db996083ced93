"""Every budget, at its limit and one past it."""

import json

import mcp_types
import pytest
from marshmallow import fields

from flask_questpie_mcp import ConfigurationError, public_error_code
from tests.support.apps import OPEN, make_app
from tests.support.wire import LEGACY, MODERN, Wire


def size(value):
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def nested(depth):
    """An object whose deepest value is ``depth`` levels below it."""
    value = 0

    for level in range(depth - 1):
        value = [value] if level % 2 else {"a": value}

    return {"v": value}


def with_nodes(count):
    return {"v": [0] * (count - 2)}


def with_bytes(count):
    text = 'é🌍"\n'
    return {"v": text + "x" * (count - size({"v": text}))}


def taking(field=None, **config):
    app, mcp = make_app(**config)
    schema = {"v": field or fields.Raw()}
    mcp.tool("take", **OPEN, input_schema=schema)(lambda args, ctx: {})
    return Wire(app)


def giving(value, version=MODERN, **config):
    app, mcp = make_app(**config)
    mcp.tool("give", **OPEN)(lambda args, ctx: value)
    mcp.prompt("give", **OPEN)(lambda args, ctx: value)
    mcp.resource("give:it", **OPEN)(lambda args, ctx: value)
    return Wire(app, version=version)


@pytest.mark.parametrize(
    ("key", "limit", "make", "stated"),
    [
        ("MCP_MAX_INPUT_BYTES", 65_536, with_bytes, False),
        ("MCP_MAX_INPUT_BYTES", 50, with_bytes, True),
        ("MCP_MAX_INPUT_DEPTH", 16, nested, False),
        ("MCP_MAX_INPUT_DEPTH", 1, nested, True),
        ("MCP_MAX_INPUT_DEPTH", 64, nested, True),
        ("MCP_MAX_VALUE_NODES", 10_000, with_nodes, False),
        ("MCP_MAX_VALUE_NODES", 5, with_nodes, True),
    ],
)
def test_input(key, limit, make, stated):
    """Arguments may reach a limit; past it, the error names the limit."""
    wire = taking(**{key: limit} if stated else {})
    assert wire.value("take", make(limit)) == {}
    code, text = wire.error("take", make(limit + 1))
    assert code == "input_too_large"
    assert key in text and str(limit) in text and "Send less" in text


def test_punctuation_in_text():
    """Brackets and commas in a string are no levels and no values."""
    wire = taking(MCP_MAX_INPUT_DEPTH=1, MCP_MAX_VALUE_NODES=2)
    assert wire.value("take", {"v": "[{," * 100}) == {}


def test_decoded_input():
    """JSON that arrives as text is measured again once it is decoded."""
    wire = taking(fields.Dict(), MCP_MAX_INPUT_DEPTH=4)
    assert wire.value("take", {"v": json.dumps(nested(3))}) == {}
    assert wire.error("take", {"v": json.dumps(nested(4))})[0] == "input_too_large"
    assert wire.error("take", json.dumps(nested(5)))[0] == "input_too_large"


@pytest.mark.parametrize("depth", [100, 400, 900, 990, 5000])
def test_very_deep_input(depth):
    """However near to the parser's own limit, deep arguments are a clear error."""
    wire = taking()
    body = (
        '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"take",'
        f'"arguments":{{"v":{"[" * depth}{"]" * depth}}}}}}}'
    )
    reply = wire.http.post("/mcp", data=body, content_type="application/json").json
    assert public_error_code(reply) in ("input_too_large", "invalid_input")


def test_input_elsewhere():
    """A prompt's arguments and a resource's URI have the input budget too."""
    app, mcp = make_app(MCP_MAX_INPUT_BYTES=100)
    mcp.prompt("p", **OPEN, arguments={"v": fields.String()})(lambda args, ctx: "Hi.")
    mcp.resource("r:{v}", **OPEN)(lambda args, ctx: "Hi.")

    for method, params in (
        ("prompts/get", {"name": "p", "arguments": with_bytes(101)}),
        ("resources/read", {"uri": "r:" + "x" * 100}),
    ):
        assert public_error_code(Wire(app).send(method, params)) == "input_too_large"


@pytest.mark.parametrize(
    ("key", "limit", "make", "stated"),
    [
        ("MCP_MAX_OUTPUT_DEPTH", 64, nested, False),
        ("MCP_MAX_OUTPUT_DEPTH", 3, nested, True),
        ("MCP_MAX_VALUE_NODES", 10_000, with_nodes, False),
        ("MCP_MAX_VALUE_NODES", 5, with_nodes, True),
    ],
)
def test_output_shape(key, limit, make, stated):
    """A structured value may reach a limit; past it, the error names the limit."""
    config = {key: limit} if stated else {}
    assert giving(make(limit), **config).value("give") == make(limit)
    over = make(limit + 1)

    for value in (over, mcp_types.CallToolResult(content=[], structured_content=over)):
        code, text = giving(value, **config).error("give")
        assert code == "output_too_large"
        assert key in text and "Ask for less" in text

    reply = giving(over, **config).send("resources/read", {"uri": "give:it"})
    assert public_error_code(reply) == "output_too_large"


@pytest.mark.parametrize("version", [MODERN, LEGACY])
@pytest.mark.parametrize(
    ("method", "params", "value"),
    [
        ("tools/call", {"name": "give"}, with_bytes(300)),
        ("tools/call", {"name": "give"}, "Grüße " * 50),
        ("prompts/get", {"name": "give"}, "Grüße " * 50),
        ("resources/read", {"uri": "give:it"}, b"\0" * 300),
    ],
)
def test_output_bytes(version, method, params, value):
    """The limit is on the exact bytes of the whole result."""
    result = giving(value, version).result(method, params)
    wire = giving(value, version, MCP_MAX_OUTPUT_BYTES=size(result))
    assert wire.result(method, params) == result
    wire = giving(value, version, MCP_MAX_OUTPUT_BYTES=size(result) - 1)
    assert public_error_code(wire.send(method, params)) == "output_too_large"
    assert "MCP_MAX_OUTPUT_BYTES" in wire.response.text


def test_default_output_bytes():
    """A result may take a mebibyte unless config says otherwise."""
    room = (1 << 20) - size(giving("").call("give"))
    assert not giving("x" * room).call("give").get("isError")
    assert giving("x" * (room + 1)).error("give")[0] == "output_too_large"


def test_cycle():
    """A value that holds itself is too large, not a crash."""
    value = {}
    value["self"] = value
    assert giving(value).error("give")[0] == "output_too_large"


def catalog(**config):
    app, mcp = make_app(**config)

    for n in range(7):
        mcp.tool(f"tool_{n}", **OPEN, description="é" * 100 * n)(lambda args, ctx: {})

    mcp.tool("hidden", access=False, scopes=False, description="x" * 5000)(
        lambda args, ctx: {}
    )
    return Wire(app)


def test_catalog_bytes():
    """The caller's own list is strictly under its limit, or names its largest tools."""
    result = catalog().result("tools/list")
    assert (
        catalog(MCP_MAX_CATALOG_BYTES=size(result) + 1).result("tools/list") == result
    )
    wire = catalog(MCP_MAX_CATALOG_BYTES=size(result))
    reply = wire.send("tools/list")
    largest = ", ".join(
        f"{t['name']} ({size(t)} bytes)" for t in result["tools"][:1:-1]
    )
    assert public_error_code(reply) == "output_too_large"
    assert reply["error"]["message"].endswith(f": {largest}.")
    assert wire.value("tool_0") == {}


@pytest.mark.parametrize("kind", ["tool", "resource"])
def test_count(kind):
    """An app may release as many things as its limit, and no more."""
    key = f"MCP_MAX_{kind.upper()}S"

    def listing(count):
        app, mcp = make_app(**{key: 3})

        for n in range(count):
            name = f"t{n}" if kind == "tool" else f"r:{n}"
            getattr(mcp, kind)(name, **OPEN)(lambda args, ctx: None)

        return Wire(app).result(f"{kind}s/list")[f"{kind}s"]

    assert len(listing(3)) == 3

    with pytest.raises(ConfigurationError, match=f"releases 4 {kind}s, and {key} is 3"):
        listing(4)
