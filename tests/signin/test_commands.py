"""Sign-in's config keys, and what the ``flask mcp`` commands make of it."""

import sys

import pytest
from flask import abort, request
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from flask_questpie_mcp import ConfigurationError
from flask_questpie_mcp.signin import routes
from tests.cli.running import invoke, only
from tests.support.issuer import serve_in_thread
from tests.support.official import run

from .flows import CALLBACK, Client
from .site import ORIGIN, READ, SCOPES, create_site


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"MCP_PUBLIC_URL": None}, "needs MCP_PUBLIC_URL"),
        ({"MCP_PUBLIC_URL": "http://notes.example/mcp"}, "https://"),
        ({"MCP_PUBLIC_URL": f"{ORIGIN}/api"}, "MCP_URL_PATH"),
        ({"MCP_PUBLIC_URL": f"{ORIGIN}/mcp?a"}, "MCP_URL_PATH"),
        ({"SECRET_KEY": None}, "needs SECRET_KEY"),
        ({"MCP_OAUTH_ISSUER": "https://id.example"}, "not both"),
        ({"MCP_SIGN_IN": "false"}, "True or False"),
        ({"MCP_CLIENT_DOCUMENTS": "no"}, "MCP_CLIENT_DOCUMENTS"),
        ({"MCP_SCOPE_DESCRIPTIONS": {READ: 1}}, "MCP_SCOPE_DESCRIPTIONS"),
        ({"MCP_REFRESH_GRACE_SECONDS": -1}, "MCP_REFRESH_GRACE_SECONDS"),
    ],
)
def test_bad_config_fails_at_start(config, message):
    with pytest.raises(ConfigurationError, match=message):
        create_site(**config)


def test_old_authlib_names_the_extra(monkeypatch):
    monkeypatch.setattr(routes, "version", lambda name: "1.5.2")

    with pytest.raises(ConfigurationError, match=r"Authlib 1\.6 .*\[oauth\]"):
        create_site()


@pytest.mark.parametrize("config", [{"MCP_SIGN_IN": False}, {"MCP_HTTP": False}])
def test_off_means_no_routes(app):
    rules = {rule.endpoint for rule in app.url_map.iter_rules()}
    assert rules == {"static", "login", "mcp.endpoint"}
    assert app.mcp.revoke_connections("ann") == 0


@pytest.mark.integration
def test_imports_wait_until_needed():
    program = """
import sys
from tests.signin.site import create_site
create_site(MCP_SIGN_IN=False)
print("flask_questpie_mcp.signin" in sys.modules)
create_site()
print(sorted({"authlib", "jwt", "httpx2", "pydantic"} & set(sys.modules)))
"""
    assert run(sys.executable, "-c", program).split() == ["False", "[]"]


def test_token_commands(app, client, ann):
    created = invoke(app, "token", "create", "--user", "bob", "--scope", READ)
    (token,) = created.out.splitlines()
    assert client.whoami(token)["scopes"] == [READ]
    every = invoke(app, "token", "create", "--user", "ann").out.strip()
    assert client.whoami(every)["scopes"] == SCOPES
    client.connect(ann)

    listed = invoke(app, "token", "list")
    assert len(listed.rows) == 4 and "qmcp_" not in listed.out
    (entry,) = invoke(app, "token", "list", "--user", "bob", "--json").json
    assert invoke(app, "token", "revoke", entry["id"]).out == "Revoked 1 connection.\n"
    assert client.whoami(token) is None
    assert (
        invoke(app, "token", "revoke", "--user", "ann").out
        == "Revoked 2 connections.\n"
    )


def test_token_list_escapes_control_characters(app):
    app.users["zoë\x1b[2J"] = app.users["ann"]
    invoke(app, "token", "create", "--user", "zoë\x1b[2J")
    assert "zoë\\x1b[2J" in invoke(app, "token", "list").out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["create", "--user", "cat"], "no active user"),
        (["create", "--user", "ann", "--scope", READ + "s"], f"Did you mean '{READ}'"),
        (["create", "--user", "ann", "--days", "366"], "--days"),
        (["revoke"], "either an ID or --user"),
        (["revoke", "0" * 32], "No connection"),
    ],
)
def test_token_command_errors(app, rows, args, message):
    ran = invoke(app, "token", *args)
    assert ran.code != 0 and ran.out == "" and message in ran.err
    assert rows()["mcp_tokens"] == []


def block_posts():
    if request.method == "POST" and request.path != "/mcp":
        abort(403)


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({}, None, None),
        ({"create_tables": False}, None, "mcp_tokens"),
        ({"MCP_LOGIN_VIEW": "logn"}, None, "Did you mean 'login'"),
        ({"MCP_SCOPE_DESCRIPTIONS": {"notes": "Notes"}}, None, "nothing needs"),
        ({}, lambda app: setattr(app.login_manager, "login_view", None), "login page"),
        ({}, lambda app: delattr(app, "login_manager"), "who is logged in"),
        ({}, lambda app: app.before_request(block_posts), "POST /mcp/oauth/token"),
    ],
)
def test_check(app, change, message):
    if change:
        change(app)

    found = [
        each["message"] for each in invoke(app, "check", "--json").json["findings"]
    ]
    assert [message in each for each in found] == [True] * (message is not None)


@pytest.mark.parametrize("blocked", [False, True])
def test_doctor(tmp_path, dispose_engines, blocked):
    front = DispatcherMiddleware(None)

    with serve_in_thread(front) as origin:
        url = f"{origin}/mcp"
        front.app = app = create_site(f"sqlite:///{tmp_path}/db", MCP_PUBLIC_URL=url)

        if blocked:
            app.before_request(block_posts)

        token = invoke(app, "token", "create", "--user", "ann").out.strip()
        ran = invoke(app, "doctor", url, "--token", token)

    assert ran.code == blocked
    assert f"{'error' if blocked else 'ok'} sign-in" in " ".join(ran.rows)


@pytest.mark.parametrize(
    ("public_path", "fix"),
    [("/team/mcp", "missing tables"), ("/mcp", "Set MCP_PUBLIC_URL")],
)
def test_doctor_names_a_setup_mistake(dispose_engines, public_path, fix):
    front = DispatcherMiddleware(NotFound())

    with serve_in_thread(front) as origin:
        app = create_site(create_tables=False, MCP_PUBLIC_URL=origin + public_path)
        front.mounts["/team"] = app
        ran = invoke(app, "doctor", f"{origin}/team/mcp", "--json")

    (error,) = [each for each in ran.json["findings"] if each["level"] == "error"]
    assert fix in error["fix"]


@pytest.mark.parametrize("config", [{"MCP_PUBLIC_URL": "http://localhost/mcp"}])
def test_config_blames_a_local_url_and_not_sign_in(app):
    ran = invoke(app, "config", "claude-desktop", "--http")
    assert "can't reach http://localhost/mcp" in ran.err
    assert "MCP_SIGN_IN" not in ran.err


def test_config_needs_only_the_url(app):
    app.mcp.token_loader(lambda token: None)
    ran = invoke(app, "config", "claude-code", "--http")
    assert ran.json["mcpServers"] == {"Notes": {"type": "http", "url": f"{ORIGIN}/mcp"}}
    assert f"{ORIGIN}/mcp/connections" in ran.err
    assert invoke(app, "config", "claude-desktop", "--http").out == f"{ORIGIN}/mcp\n"


def test_scaffold_drafts_no_tool_for_a_sign_in_page(app):
    script = invoke(app, "scaffold").out
    assert '"login"' in script
    assert "mcp_pages" not in script


@pytest.mark.parametrize("config", [{"create_tables": False}])
def test_missing_table_is_logged_with_the_command(app, ann, caplog):
    client = Client(app)
    refresh = {"grant_type": "refresh_token", "client_id": "a", "refresh_token": "b"}

    for send in (
        lambda: client.post("/mcp/oauth/register", json={"redirect_uris": [CALLBACK]}),
        lambda: client.post("/mcp/oauth/token", data=refresh),
        lambda: client.post("/mcp/oauth/revoke", data={"client_id": "a", "token": "b"}),
        lambda: ann.get("/mcp/oauth/authorize?client_id=a"),
        lambda: ann.get("/mcp/connections"),
    ):
        caplog.clear()
        response = send()
        assert response.status_code == 500
        assert "init-db" not in response.text
        assert "flask mcp init-db" in caplog.text

        if response.request.method == "POST":  # The others are pages, for a person.
            assert response.json["error"] == "server_error"
            assert response.headers["Access-Control-Allow-Origin"] == "*"


@pytest.mark.parametrize("config", [{"MCP_SIGN_IN": False}])
def test_token_command_lists_all_that_it_needs(app):
    ran = invoke(app, "token", "create", "--user", "ann")
    needs = ("MCP_SIGN_IN", "MCP_PUBLIC_URL", "SECRET_KEY", "[oauth]", "init-db")
    assert (ran.code, [each for each in needs if each not in ran.err]) == (1, [])


def test_doctor_blames_the_host_and_not_the_token(dispose_engines):
    front = DispatcherMiddleware(NotFound())

    def fix(url, token):
        ran = invoke(app, "doctor", url, "--token", token, "--json")
        return only(ran.json["findings"], "token")["fix"]

    with serve_in_thread(front) as origin:
        url = f"{origin}/mcp"
        front.app = app = create_site(MCP_PUBLIC_URL=url)
        token = invoke(app, "token", "create", "--user", "ann").out.strip()
        elsewhere = url.replace("127.0.0.1", "localhost")
        assert fix(url, token) is None
        assert fix(elsewhere, token).startswith(f"Run this again with {url},")
        invoke(app, "token", "revoke", "--user", "ann")
        assert "current" in fix(url, token)


def test_config_without_a_caller_suggests_http(app):
    ran = invoke(app, "config", "codex")
    assert ran.code == 2 and "--user ID" in ran.err and "pass --http" in ran.err
