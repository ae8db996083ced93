"""``mcp.get_tool``: changes that every worker sees."""

import pytest
from flask import Flask

from flask_questpie_mcp import ConfigurationError, QuestpieMCP
from tests.support.apps import make_app
from tests.support.wire import Wire


def listings(cluster, client, name):
    """The tool as each worker lists it, or ``None``."""
    return [
        {tool["name"]: tool for tool in client.result("tools/list")["tools"]}.get(name)
        for _ in cluster.servers
    ]


def codes(cluster, client, name):
    return {client.call(name).code() for _ in cluster.servers}


def worker(access=True, **config):
    app, mcp = make_app(**config)
    mcp.tool("ping", access=access, scopes=False)(lambda args, ctx: "pong")
    return Wire(app), mcp


def test_disable_and_enable(cluster, connect):
    """A disabled tool is unknown on every worker, and subscribers hear of it."""
    client = connect()
    stream = client.listen(toolsListChanged=True)

    for verb, code in (("disable", "access_denied"), ("enable", None)):
        client.do("change", tool="switched", verb=verb)
        assert stream.next()["method"] == "notifications/tools/list_changed"
        assert codes(cluster, client, "switched") == {code}
        listed = {tool is not None for tool in listings(cluster, client, "switched")}
        assert listed == {verb == "enable"}


def test_update(cluster, connect):
    """New words show on every worker, and one change leaves the other in place."""
    client = connect()

    for words in ({"title": "Été"}, {"description": 'Say "ok".\n'}):
        client.do("change", tool="reworded", verb="update", words=words)

    for tool in listings(cluster, client, "reworded"):
        assert (tool["title"], tool["description"]) == ("Été", 'Say "ok".\n')


def test_remove(cluster, connect):
    """A removed tool can't be enabled again."""
    client = connect()
    client.do("change", tool="removed", verb="remove")
    client.do("change", tool="removed", verb="enable")
    assert codes(cluster, client, "removed") == {"access_denied"}
    assert not any(listings(cluster, client, "removed"))


def test_worker_started_later(redis):
    """A worker that starts after a tool was disabled refuses it too."""
    worker(MCP_STORAGE_URI=redis.uri)[1].get_tool("ping").disable()
    later, _ = worker(MCP_STORAGE_URI=redis.uri)
    assert later.error("ping")[0] == "access_denied"


def test_operator_undoes_a_removal(redis):
    """Deleting the field that the manual names brings a removed tool back."""
    wire, mcp = worker(MCP_STORAGE_URI=redis.uri)
    mcp.get_tool("ping").remove()

    with redis.client() as operator:
        [key] = operator.keys("questpie-mcp:v1:*:record:tools")
        operator.hdel(key, "ping:removed")

    assert "ping" in wire.tools()


def test_rule_still_holds(storage_uri):
    """Enabling a tool doesn't get past its rule."""
    wire, mcp = worker(access=False, MCP_STORAGE_URI=storage_uri)
    mcp.get_tool("ping").enable()
    assert wire.error("ping")[0] == "access_denied"


def test_unknown_name():
    """A name that is no tool's raises, with the nearest one."""
    with pytest.raises(ConfigurationError, match="Did you mean 'ping'"):
        worker()[1].get_tool("pong")


def test_no_store():
    """With no store a change works before first use, and raises after it."""
    wire, mcp = worker()
    mcp.get_tool("ping").disable()
    assert wire.tools() == {}

    with pytest.raises(ConfigurationError, match="MCP_STORAGE_URI"):
        mcp.get_tool("ping").enable()


def test_default_before_init_app(storage_uri):
    """A change made before there is an app is a default, which the store overrides."""
    mcp, app = QuestpieMCP(), Flask("late")
    mcp.tool("ping", access=True, scopes=False)(lambda args, ctx: "pong")
    mcp.get_tool("ping").disable()
    app.config.update(MCP_STORAGE_URI=storage_uri, MCP_ALLOW_ANONYMOUS=True)
    mcp.init_app(app)
    assert Wire(app).tools() == {}
    mcp.get_tool("ping").enable()
    assert "ping" in Wire(app).tools()
