"""Config keys: their defaults, their limits, and what a slip in one is told."""

import pytest
from flask import Flask

from flask_questpie_mcp import ConfigurationError, QuestpieMCP
from tests.support.apps import bare_app, make_app
from tests.support.wire import Wire, headers_for, message

CEILINGS = {
    "MCP_MAX_INPUT_BYTES": 1 << 20,
    "MCP_MAX_INPUT_DEPTH": 64,
    "MCP_MAX_OUTPUT_DEPTH": 64,
    "MCP_MAX_VALUE_NODES": 100_000,
    "MCP_MAX_OUTPUT_BYTES": 4 << 20,
    "MCP_TIMEOUT_MS": 300_000,
    "MCP_MAX_CONCURRENCY": 1024,
    "MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 1024,
    "MCP_MAX_CATALOG_BYTES": 100_000,
    "MCP_MAX_TOOLS": 2048,
    "MCP_MAX_RESOURCES": 2048,
}


@pytest.mark.parametrize(("key", "ceiling"), CEILINGS.items())
def test_ceiling(key, ceiling):
    """A budget may be set to its ceiling, and no higher."""
    app, _ = make_app(**{key: ceiling})
    assert Wire(app).tools() == {}

    with pytest.raises(ConfigurationError, match=f"{key} .* to {ceiling:,}, not"):
        make_app(**{key: ceiling + 1})


@pytest.mark.parametrize("value", [0, -1, 1.5, "100", True])
def test_budget_type(value):
    """A budget is a positive integer, so that nothing can mean "no limit"."""
    with pytest.raises(ConfigurationError, match="MCP_TIMEOUT_MS must be an integer"):
        make_app(MCP_TIMEOUT_MS=value)


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("MCP_ALLOW_ANONYMOUS", "false", "True or False"),
        ("MCP_HTTP", "no", "True or False"),
        ("MCP_STDIO_TRUSTED_MAINTENANCE", "0", "True or False"),
        ("MCP_NAME", ["a"], "a string"),
        ("MCP_URL_PATH", "mcp", "such as '/mcp'"),
        ("MCP_URL_PATH", "/<org>/mcp", "plain path"),
        ("MCP_PUBLIC_URL", "example.com/mcp", "whole URL"),
        ("MCP_PUBLIC_URL", "https://[/mcp", "whole URL"),
        ("MCP_PUBLIC_URL", "https://example.com:port/mcp", "whole URL"),
        ("MCP_PUBLIC_URL", 'https://example.com/"', "whole URL"),
        ("MCP_OAUTH_ISSUER", "https://id.example.com", "needs MCP_PUBLIC_URL"),
        ("MCP_ALLOWED_ORIGINS", "https://a.example", "list of strings"),
        ("MCP_ALLOWED_ORIGINS", ["*"], "in full"),
        ("MCP_ALLOWED_ORIGINS", ["https://*.example"], "in full"),
        ("MCP_ALLOWED_ORIGINS", ["https://a.example/app"], "in full"),
        ("MCP_ALLOWED_ORIGINS", ["https://["], "in full"),
        ("MCP_RATE_LIMIT", "often", "120/minute"),
        ("MCP_COLLECTIONS", ["posts"], "dict of names to operations"),
        ("MCP_COLLECTIONS", {"posts": "list"}, "list of strings"),
        ("MCP_COLLECTIONS", {"posts": True}, "list of strings"),
        ("MCP_COLLECTIONS", {"posts": {"operation": []}}, "mean 'operations'"),
        ("MCP_COLLECTIONS", {"posts": {"operations": {"get": "yes"}}}, "True, False"),
        ("MCP_ROUTES", "report", "list of strings"),
        ("MCP_RESOURCES", {"collection": []}, "mean 'collections'"),
        ("MCP_RESOURCES", ["posts"], "must be a dict"),
    ],
)
def test_bad_value(key, value, fix):
    """A bad value is refused at set-up, by a message that names the key and the fix."""
    with pytest.raises(ConfigurationError, match=key) as caught:
        make_app(**{key: value})

    assert fix in str(caught.value)


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        ({"fields": ["id"]}, "must be a dict"),
        ({"fields": {"only": []}}, "include, exclude"),
        ({"fields": {"include": None}}, "list of strings"),
        ({"scopes": []}, "or False for none"),
        ({"scopes": {"gett": "a"}}, "mean 'get'"),
        ({"workload": {"capabilities": []}}, "at least one capability"),
        ({"description": 1}, "must be a string"),
    ],
)
def test_bad_entry(entry, fix):
    """A slip inside a release entry is an error, never a wider release."""
    with pytest.raises(ConfigurationError, match=fix):
        make_app(MCP_COLLECTIONS={"posts": {"operations": ["get"], **entry}})


def test_warnings(caplog):
    """Unknown keys, names and operations each warn once, with the nearest match."""
    app, mcp = make_app(
        MCP_TIMEOUT=5, MCP_ROUTES=["reprot"], MCP_GLOBALS={"site": ["updat"]}
    )

    @app.get("/report")
    @mcp.expose(access=True)
    def report():
        return {}

    assert Wire(app).tools() == Wire(app).tools() == {}

    for match in ("'MCP_TIMEOUT_MS'", "'report'", "'update'"):
        assert caplog.text.count(f"Did you mean {match}?") == 1


def test_late_key_warns(caplog):
    """A key that is set after the config was read doesn't fail in silence."""
    app, _ = make_app()
    app.config["MCP_HTTP"] = False
    Wire(app).tools()
    assert caplog.text.count("MCP_HTTP is set too late") == 1


def test_closed_by_default():
    """With no config, a request without a principal is refused."""
    app, _ = bare_app()
    wire = Wire(app)
    assert "error" in wire.send("tools/list")
    assert wire.response.status_code == 401


def test_read_once():
    """Config is read in ``init_app``; a later change opens nothing."""
    app, _ = make_app(MCP_ALLOW_ANONYMOUS=False)
    app.config["MCP_ALLOW_ANONYMOUS"] = True
    wire = Wire(app)
    wire.send("tools/list")
    assert wire.response.status_code == 401


@pytest.mark.parametrize("path", ["/api/agents", "/api/agents/"])
def test_url_path(path):
    """The endpoint is at ``MCP_URL_PATH`` and nowhere else."""
    app, _ = make_app(MCP_URL_PATH=path)
    sent = message("tools/list")
    statuses = [
        app.test_client().post(url, json=sent, headers=headers_for(sent)).status_code
        for url in ("/api/agents", "/api/agents/", "/mcp")
    ]
    assert statuses == [200, 200, 404]


def test_from_the_environment(monkeypatch):
    """Values that ``from_prefixed_env`` has read as JSON serve as they were meant."""
    monkeypatch.setenv("FLASK_MCP_ALLOW_ANONYMOUS", "true")
    monkeypatch.setenv("FLASK_MCP_VERSION", "2")
    monkeypatch.setenv("FLASK_MCP_TIMEOUT_MS", "60000")
    app = Flask("demo")
    app.config.from_prefixed_env()
    QuestpieMCP(app)
    meta = Wire(app).result("tools/list")["_meta"]
    assert meta["io.modelcontextprotocol/serverInfo"] == {
        "name": "demo",
        "version": "2",
    }


@pytest.mark.parametrize("key", ["MCP_ALLOW_ANONYMOUS", "MCP_CLIENT_DOCUMENTS"])
def test_pythons_spelling_in_the_environment(monkeypatch, key):
    """Flask leaves ``False`` as text, so the error says what to write."""
    monkeypatch.setenv(f"FLASK_{key}", "False")
    app = Flask("demo")
    app.config.from_prefixed_env()

    with pytest.raises(ConfigurationError, match=f"FLASK_{key}=true or =false"):
        QuestpieMCP(app)
