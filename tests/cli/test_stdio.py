"""As whom ``flask mcp stdio`` acts, and what it lets that caller do."""

import json

import pytest

from flask_questpie_mcp import authenticated, public_error_code
from tests.auth.site import everywhere, make_site
from tests.support.wire import MODERN, REVISIONS, Wire, message, validate


def run(app, flags, *messages):
    lines = "".join(json.dumps(each) + "\n" for each in messages)
    return app.test_cli_runner().invoke(args=f"mcp stdio {flags}", input=lines)


def ask(app, flags, method, params=None):
    result = run(app, flags, message(method, params))
    assert result.exit_code == 0, result.output
    return validate(json.loads(result.stdout), method, MODERN)


def who(app, flags):
    return ask(app, flags, "tools/call", {"name": "who"})["result"]["structuredContent"]


def build(**config):
    app, mcp = make_site(
        MCP_ROUTES={
            "released": ["execute"],
            "ruled_out": {"operations": {"execute": lambda ctx: False}},
        },
        **config,
    )
    mcp.tool("scoped", access=authenticated, scopes=["a", "b"])(lambda args, ctx: {})
    mcp.tool("shut", access=False, scopes=False)(lambda args, ctx: {})

    for name in ("released", "ruled_out", "unreleased"):
        app.get(f"/{name}", endpoint=name)(lambda: {})
        mcp.expose_endpoint(name, name, access=authenticated)

    return app


@pytest.mark.parametrize(
    ("flags", "tools"),
    [
        ("--anonymous", {"who"}),
        ("--user ann", {"who", "private", "scoped", "released"}),
        ("--user ann --scope a", {"who", "private"}),
        ("--user ann --scope a --scope b", {"who", "private", "scoped"}),
        ("--trusted-maintenance", {"who", "private", "scoped", "released"}),
    ],
)
def test_tools(flags, tools):
    """Any scope turns gating on, and maintenance skips only functions and scopes."""
    app = build()
    listed = ask(app, flags, "tools/list")["result"]["tools"]
    assert {tool["name"] for tool in listed} == tools

    for name in ("private", "scoped", "shut", "released", "ruled_out", "unreleased"):
        reply = ask(app, flags, "tools/call", {"name": name})
        assert public_error_code(reply) == (None if name in tools else "access_denied")


def test_maintenance_has_budgets():
    """Maintenance is held to the budgets."""
    params = {"name": "who", "arguments": {"text": "x" * 70_000}}
    reply = ask(build(), "--trusted-maintenance", "tools/call", params)
    assert public_error_code(reply) == "input_too_large"


def test_user():
    """The named user is loaded, and is Flask-Login's ``current_user``."""
    assert who(build(), "--user ann") == everywhere("ann")
    assert who(build(), "--trusted-maintenance") == everywhere(None)


@pytest.mark.parametrize("id", ["ghost", "banned"])
def test_no_such_user(id):
    """A user who is missing or inactive stops the command before it serves."""
    result = run(build(), f"--user {id}", message("tools/list"))
    assert result.exit_code == 1 and "jsonrpc" not in result.output
    assert f"no active user for '{id}'" in result.output


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("", {"MCP_ALLOW_ANONYMOUS": True}),
        ("--user ''", {}),
        ("--user ann --anonymous", {}),
        ("--anonymous --trusted-maintenance", {}),
        ("--anonymous --scope a", {}),
        ("--scope a", {"MCP_STDIO_TRUSTED_MAINTENANCE": True}),
        ("", {"MCP_STDIO_USER": "ann", "MCP_STDIO_TRUSTED_MAINTENANCE": True}),
    ],
)
def test_unclear(flags, config):
    """Anything but exactly one authority is a usage error."""
    result = run(build(**config), flags, message("tools/list"))
    assert result.exit_code == 2 and "jsonrpc" not in result.output
    assert "--user" in result.output


def test_config():
    """Config stands in for the flags, and any flag replaces both of its keys."""
    app = build(MCP_STDIO_USER="ann")
    assert who(app, "") == everywhere("ann")
    assert who(app, "--anonymous") == everywhere(None)
    app = build(MCP_STDIO_TRUSTED_MAINTENANCE=True)
    assert "result" in ask(app, "", "tools/call", {"name": "private"})
    assert "error" in ask(app, "--anonymous", "tools/call", {"name": "private"})


@pytest.mark.parametrize(
    "config", [{"MCP_STDIO_USER": "ann"}, {"MCP_STDIO_TRUSTED_MAINTENANCE": True}]
)
def test_http_ignores_it(config):
    """What config grants to stdio, it grants to no HTTP request."""
    app = build(MCP_ALLOW_ANONYMOUS=True, **config)
    who(app, "")
    assert [*Wire(app).tools()] == ["who"]


def test_any_deployment():
    """stdio works with HTTP off, and behind the app's check of ``Host``."""
    app = build(MCP_HTTP=False, TRUSTED_HOSTS=["example.com"])
    assert who(app, "--user ann") == everywhere("ann")


@pytest.mark.parametrize("version", [*REVISIONS[1:], "2024-11-05"])
def test_handshake(version):
    """Every older revision is spoken, the oldest too, and a notification is silent."""
    hello = {"protocolVersion": version, "capabilities": {}}
    sent = [
        message("initialize", hello, version=version),
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        message("tools/call", {"name": "who"}, version=version),
    ]
    first, second = map(
        json.loads, run(build(), "--user ann", *sent).stdout.splitlines()
    )
    assert (
        validate(first, "initialize", version)["result"]["protocolVersion"] == version
    )
    assert (
        "ann" in validate(second, "tools/call", version)["result"]["content"][0]["text"]
    )
