import asyncio
import os

import pytest
from flask import Flask
from mcp import Client, StdioServerParameters, stdio_client

from flask_questpie_mcp import QuestpieMCP
from tests.support.apps import bare_app, make_app
from tests.support.issuer import serve_in_thread
from tests.support.official import connect
from tests.support.servers import ROOT

from .running import flask, invoke

URL = "https://app.example/mcp"

APP = """
import os
from pathlib import Path
from flask import Flask
from flask_questpie_mcp import QuestpieMCP

def create_app(mood="calm"):
    app = Flask(__name__)
    mcp = QuestpieMCP(app)

    @mcp.tool(access=True, scopes=False)
    def whoami(args, ctx):
        return {
            "id": ctx.principal.id,
            "scopes": sorted(ctx.principal.scopes or ()),
            "mood": mood,
            "file": Path("beside.txt").read_text(),
            "env": {k: v for k, v in os.environ.items() if k.startswith("SHOP_")},
        }

    return app
"""
SCRIPT = """
from flask.cli import FlaskGroup
from shop_app import create_app

FlaskGroup(create_app=lambda: create_app("scripted"))()
"""


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "my shop"
    project.mkdir()
    (project / "app.py").write_text(APP)
    (project / "beside.txt").write_text("found")
    return project


def whoami(server, project):
    """Start a server as a client would, in a directory that is another project's."""
    elsewhere = project.parent / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "app.py").write_text("raise SystemExit('the wrong app')")
    (elsewhere / ".env").write_text("SHOP_DB=wrong\nSHOP_STRAY=wrong\n")
    started = {key: server[key] for key in ("command", "args", "env")}

    async def ask():
        transport = stdio_client(StdioServerParameters(**started, cwd=elsewhere))

        async with Client(transport) as client:
            return (await client.call_tool("whoami")).structured_content

    return asyncio.run(asyncio.wait_for(ask(), 120))


def test_stdio_starts_from_elsewhere(project):
    """The printed command serves this app, as this caller, with its own .env."""
    (project / ".env").write_text("SHOP_DB=s3cret\n")
    flags = ["--user", "7", "--scope", "a", "--scope", "b"]
    ran = flask(project, "mcp", "config", "claude-desktop", *flags)
    assert "s3cret" not in ran.out + ran.err
    assert whoami(ran.json["mcpServers"]["my-shop"], project) == {
        "id": "7",
        "scopes": ["a", "b"],
        "mood": "calm",
        "file": "found",
        "env": {"SHOP_DB": "s3cret"},
    }


@pytest.mark.parametrize(
    ("client", "key"), [("vscode", "servers"), ("gemini", "mcpServers")]
)
def test_stdio_keeps_flasks_options(project, client, key):
    """A dotted factory with arguments, an env file and PYTHONPATH all carry over."""
    (project / "shop").mkdir()
    (project / "lib").mkdir()
    (project / "shop/__init__.py").touch()
    (project / "shop/web.py").write_text("from made import create_app")
    (project / "app.py").rename(project / "lib/made.py")
    (project / "staging.env").write_text("SHOP_DB=staging\n")
    ran = flask(
        project,
        *("-e", "staging.env", "--app", "shop.web:create_app('a/../b')"),
        *("mcp", "config", client, "--user", "7"),
        env={"PYTHONPATH": f"lib{os.pathsep}{ROOT}"},
    )
    told = whoami(ran.json[key]["made"], project)
    assert ("PYTHONPATH" in ran.out) == (client != "gemini")
    assert (told["mood"], told["env"]) == ("a/../b", {"SHOP_DB": "staging"})


@pytest.mark.parametrize("program", [["manage.py"], ["-m", "manage"]])
@pytest.mark.parametrize("client", ["cursor", "gemini"])
def test_stdio_through_a_custom_script(project, program, client):
    """An app that has its own command-line script is started by that script."""
    (project / "manage.py").write_text(SCRIPT)
    (project / "app.py").rename(project / "shop_app.py")
    arguments = ["mcp", "config", client, "--user", "7"]
    ran = flask(project, *arguments, program=program, env={"PYTHONPATH": str(ROOT)})
    assert whoami(ran.json["mcpServers"]["shop_app"], project)["mood"] == "scripted"


@pytest.mark.parametrize(
    ("client", "key", "type", "place"),
    [
        ("claude-desktop", "mcpServers", None, "claude_desktop_config.json"),
        ("claude-code", "mcpServers", "stdio", ".mcp.json"),
        ("cursor", "mcpServers", "stdio", ".cursor/mcp.json"),
        ("vscode", "servers", "stdio", ".vscode/mcp.json"),
        ("gemini", "mcpServers", "stdio", ".gemini/settings.json"),
    ],
)
def test_stdio_formats(client, key, type, place):
    """Each client gets its own shape, a plain name, and where to put it."""
    ran = invoke(make_app(MCP_NAME="My shop.web")[0], "config", client, "--anonymous")
    server = ran.json[key]["My-shop-web"]
    assert (server.get("type"), server["args"][-1]) == (type, "--anonymous")
    assert place in ran.err


def test_codex_format():
    """Codex's settings are TOML, and name the token's variable."""
    app, _ = make_app(MCP_PUBLIC_URL=URL)
    assert invoke(app, "config", "codex", "--http").out.splitlines() == [
        "[mcp_servers.demo]",
        f'url = "{URL}"',
        'bearer_token_env_var = "MCP_TOKEN"',
    ]
    stdio = invoke(app, "config", "codex", "--user", 'a\\"🦉').out
    assert '"--user", "a\\\\\\"🦉"]\nenv.FLASK_SKIP_DOTENV = "1"\n' in stdio


def test_opencode_format():
    """opencode has its own names for the transports, and one list for a command."""
    app, _ = make_app(MCP_PUBLIC_URL=URL)
    headers = {"Authorization": "Bearer {env:MCP_TOKEN}"}
    assert invoke(app, "config", "opencode", "--http").json == {
        "mcp": {"demo": {"type": "remote", "url": URL, "headers": headers}}
    }
    local = invoke(app, "config", "opencode", "--anonymous").json["mcp"]["demo"]
    other = invoke(app, "config", "cursor", "--anonymous").json["mcpServers"]["demo"]
    assert local == {
        "type": "local",
        "command": [other["command"], *other["args"]],
        "environment": other["env"],
    }


def test_http_formats():
    """Each client has its own placeholder for the token."""
    app, _ = make_app(MCP_PUBLIC_URL=URL)

    def server(token):
        return {"url": URL, "headers": {"Authorization": f"Bearer {token}"}}

    assert invoke(app, "config", "claude-code", "--http").json == {
        "mcpServers": {"demo": {"type": "http"} | server("${MCP_TOKEN}")}
    }
    assert invoke(app, "config", "cursor", "--http").json == {
        "mcpServers": {"demo": server("${env:MCP_TOKEN}")}
    }
    vscode = invoke(app, "config", "vscode", "--http").json
    (prompt,) = vscode["inputs"]
    assert (prompt["type"], prompt["password"]) == ("promptString", True)
    assert vscode["servers"] == {
        "demo": {"type": "http"} | server(f"${{input:{prompt['id']}}}")
    }


def test_http_settings_connect():
    """The printed URL and header, with a token filled in, reach the server."""
    app, mcp = make_app(MCP_ALLOW_ANONYMOUS=False)
    mcp.tool("me", access=True, scopes=False)(lambda args, ctx: ctx.principal.id)

    async def ask(url, header):
        token = header.replace("${MCP_TOKEN}", "ann").removeprefix("Bearer ")

        async with connect(url, token) as client:
            return (await client.call_tool("me")).content[0].text

    with serve_in_thread(app) as origin:
        ran = invoke(app, "config", "claude-code", "--url", f"{origin}/mcp")
        server = ran.json["mcpServers"]["demo"]
        assert asyncio.run(ask(server["url"], *server["headers"].values())) == "ann"


def test_oauth_needs_only_the_url():
    """With an issuer the client signs in, and Claude Desktop gets a connector's URL."""
    app, _ = make_app(MCP_PUBLIC_URL=URL, MCP_OAUTH_ISSUER="https://issuer.example")
    cursor = invoke(app, "config", "cursor", "--http")
    assert cursor.json == {"mcpServers": {"demo": {"url": URL}}}
    desktop = invoke(app, "config", "claude-desktop", "--http")
    assert (desktop.out, "custom connector" in desktop.err) == (f"{URL}\n", True)


def test_development_address():
    """With no public URL it is the development server's, and anonymous has no token."""
    app, _ = make_app(MCP_URL_PATH="/agents")
    ran = invoke(app, "config", "cursor", "--http", "--anonymous")
    assert ran.json["mcpServers"]["demo"] == {"url": "http://127.0.0.1:5000/agents"}


def test_no_way_in():
    """Settings that could only get 401 come with the fix."""
    app, _ = bare_app()
    assert "token_loader" in invoke(app, "config", "cursor", "--http").err


@pytest.mark.parametrize(
    ("args", "config", "cause"),
    [
        ("cursor --http --user 1", {}, "the token identifies the caller"),
        ("cursor --http", {"MCP_HTTP": False}, "MCP_HTTP is False"),
        ("cursor --url app.example", {}, "Use a full URL"),
        ("claude-desktop --http", {}, "or use stdio"),
        (f"claude-desktop --url {URL}", {"MCP_ALLOW_ANONYMOUS": False}, "OAuth"),
        ("emacs", {}, "claude-desktop"),
    ],
)
def test_settings_that_could_not_work(args, config, cause):
    """Nothing is printed but the cause."""
    ran = invoke(make_app(**config)[0], "config", *args.split())
    assert ran.code != 0 and ran.out == ""
    assert cause in ran.err


@pytest.mark.parametrize(
    ("module", "stated", "folder", "name"),
    [
        ("app", None, "microblog", "microblog"),
        ("app.main", None, "my shop/src", "my-shop"),
        ("wsgi", "app", "microblog", "app"),
        ("apples", None, "microblog", "apples"),
    ],
)
def test_server_name(tmp_path, monkeypatch, module, stated, folder, name):
    """A name that many projects share gives way to the folder's, unless stated."""
    (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / folder)
    app = Flask(module, root_path=".", instance_path=str(tmp_path))
    app.config["MCP_NAME"] = stated
    QuestpieMCP(app)
    ran = invoke(app, "config", "cursor", "--url", URL)
    assert list(ran.json["mcpServers"]) == [name]


@pytest.mark.parametrize(
    ("client", "module", "stated", "name"),
    [
        ("claude-code", "workspace", None, "workspace-app"),
        ("claude-code", "app", None, "workspace-app"),
        ("claude-code", "shop", "Computer use", "Computer-use-app"),
        ("claude-code", "workspaces", None, "workspaces"),
        ("cursor", "workspace", None, "workspace"),
    ],
)
def test_reserved_server_name(tmp_path, monkeypatch, client, module, stated, name):
    """A name that the client reserves gets a suffix, wherever it came from."""
    (tmp_path / "workspace").mkdir()
    monkeypatch.chdir(tmp_path / "workspace")
    app = Flask(module, root_path=".", instance_path=str(tmp_path))
    app.config["MCP_NAME"] = stated
    QuestpieMCP(app)
    ran = invoke(app, "config", client, "--url", URL)
    assert list(ran.json["mcpServers"]) == [name]
