"""Messages with so many values that they are refused without being decoded."""

import json
import tracemalloc
from random import Random

import pytest
from marshmallow import fields

from tests.support.apps import make_app
from tests.support.wire import Wire, headers_for, message


@pytest.fixture
def app():
    app, mcp = make_app(MCP_MAX_INPUT_BYTES=1 << 20)
    options = {"scopes": False, "input_schema": {"v": fields.Raw()}}
    mcp.tool("take", access=True, **options)(lambda args, ctx: {"n": len(args["v"])})
    mcp.tool("hidden", access=False, **options)(lambda args, ctx: None)
    return app


@pytest.mark.parametrize("item", [0, [], {}, "a,b", [[[[]]]]])
def test_arguments(app, item):
    """Far too many arguments fail the call just as a few too many do."""
    few, many = (Wire(app).error("take", {"v": [item] * n}) for n in (10_000, 60_000))
    assert many == few
    assert many[0] == "input_too_large"


def test_hidden_tool(app):
    """A hidden tool stays unknown, however many arguments it is sent."""
    arguments = {"v": [0] * 60_000}
    assert Wire(app).error("hidden", arguments) == Wire(app).error("absent", {})


def test_elsewhere(app):
    """Bulk outside the arguments is 413, with the request's id."""
    sent = message("tools/list", {"_meta": {"v": [[]] * 60_000}}, id=7)
    response = app.test_client().post("/mcp", json=sent, headers=headers_for(sent))
    assert (response.status_code, response.json["id"]) == (413, 7)


def test_text(app):
    """Commas, brackets, quotes and backslashes in strings are not values."""
    random = Random(0)
    texts = ["".join(random.choices(',[{"\\', k=40)) for _ in range(9_998)]
    assert Wire(app).value("take", {"v": texts}) == {"n": 9_998}


def test_never_built(app):
    """The values take no memory, beyond a few copies of their bytes."""
    sent = message("tools/call", {"name": "take", "arguments": {"v": [[]] * 400_000}})
    body, headers = json.dumps(sent).encode(), headers_for(sent)
    Wire(app).tools()
    tracemalloc.start()

    try:
        response = app.test_client().post(
            "/mcp", data=body, headers=headers, content_type="application/json"
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert response.json["result"]["isError"]
    assert peak < 8 * len(body)
