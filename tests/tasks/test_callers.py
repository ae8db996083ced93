"""Who a task runs as, who can see it, and what is stored about them."""

import pytest
from flask import abort, g, request, session
from flask_login import current_user, login_user

from flask_questpie_mcp import Principal, current_principal

from .app import TASKS, details


def test_only_its_owner_sees_it(new_site):
    site = new_site(queue=True)
    task_id = site.client().start()

    def error(token, method, task_id):
        params = {"taskId": task_id, "inputResponses": {}}
        error = site.client(token).send(method, params)["error"]
        return error["code"], error["message"]

    unknown = error("secret-ann", "tasks/get", "nothing")
    assert unknown[0] == -32602

    for token in ("secret-bob", "secret-ann-other", "secret-ann-cli-noscope"):
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            assert error(token, method, task_id) == unknown

    assert site.client().get(task_id)["status"] == "working"
    site.change_user("ann", may_import=False)
    assert error("secret-ann", "tasks/get", task_id) == unknown


def test_anonymous_task_is_guarded_by_its_id(new_site):
    site = new_site(MCP_ALLOW_ANONYMOUS=True)
    site.tool("who")(lambda args, ctx: {"principal": ctx.principal})
    task_id = site.client(None).call("who")["taskId"]
    task = site.client().wait(task_id)
    assert task["result"]["structuredContent"] == {"principal": None}
    assert task_id not in str(site.sql("SELECT * FROM mcp_tasks"))


@pytest.mark.parametrize("column", ["is_active", "may_import"])
def test_user_and_rule_are_checked_again(new_site, column):
    site = new_site(queue=True)
    task_id = site.client().start()
    site.change_user("ann", **{column: False})
    site.run()
    site.change_user("ann", **{column: True})
    task = site.client().get(task_id)
    assert (task["status"], details(task)["code"]) == ("failed", "access_denied")
    assert site.notes() == []


def test_disabled_tool_does_not_run(new_site):
    site = new_site(queue=True, MCP_STORAGE_URI="memory://")
    task_id = site.client().start()
    site.mcp.get_tool("add_note").disable()
    site.run()
    assert details(site.client().get(task_id))["code"] == "access_denied"


def test_pool_asks_the_token_loader_again(new_site):
    site = new_site(MCP_MAX_TASK_WORKERS=1)
    site.client("secret-bob").start("pause", "bob's")
    site.wait_until_started()
    task_id = site.client().start()
    site.revoked.add("secret-ann")
    site.resume.set()
    site.client("secret-bob").wait(site.client("secret-bob").start(text="last"))
    site.revoked.clear()
    assert details(site.client().get(task_id))["code"] == "access_denied"
    assert site.notes() == ["bob's", "last"]


def test_token_that_now_names_another_user_is_refused(new_site):
    site, users = new_site(MCP_MAX_TASK_WORKERS=1), {"a": "ann", "b": "bob", "c": "ann"}
    site.mcp.token_loader(lambda token: Principal(users[token], scopes=False))
    site.client("b").start("pause", "bob's")
    site.wait_until_started()
    task_id = site.client("a").start()
    users["a"] = "bob"
    site.resume.set()
    assert details(site.client("c").wait(task_id))["code"] == "access_denied"
    assert site.notes() == ["bob's"]


@pytest.mark.parametrize("checks_expiry", [False, True])
def test_queue_leaves_a_tokens_expiry_to_the_user_loader(new_site, checks_expiry):
    """A queue's worker has the principal's claims, but never the token."""
    site, clock = new_site(queue=True), [0]
    expiry = {"secret-ann": 1, "refreshed": 3}

    @site.mcp.token_loader
    def load_token(token):
        if clock[0] < expiry[token]:
            return Principal("ann", scopes=False, claims={"exp": expiry[token]})

    @site.mcp.user_loader
    def load_user(principal):
        if not checks_expiry or clock[0] < principal.claims["exp"]:
            return site.db.session.get(site.User, principal.id)

    task_id = site.client().start()
    clock[0] = 2
    site.run()
    status = site.client("refreshed").get(task_id)["status"]
    expected = ("failed", []) if checks_expiry else ("completed", ["note"])
    assert (status, site.notes()) == expected


def test_hooks_see_the_first_request_without_credentials(new_site):
    site, seen = new_site(queue=True), []

    @site.app.before_request
    def record():
        headers = {
            k: v for k, v in request.headers if k.startswith(("X-", "Au", "Coo"))
        }
        seen.append((request.url, request.remote_addr, headers, current_principal().id))

    client = site.client()
    client.http.environ_base["REMOTE_ADDR"] = "192.0.2.1"
    client.headers |= {"Host": "acme.example", "X-Tenant-Key": "é", "X-Author": "a"}
    client.headers |= {
        "X-Api-Key": "secret",
        "X-Copy": "secret-ann",
        "X-CSRF": "secret",
        "X-Forwarded-Access": "Bearer secret-ann",
        "X-Original-URI": "/mcp?a=1&api_key=secret",
        "Referer": "https://acme.example/#access_token=secret",
    }
    client.start()
    assert "secret" not in str(site.sql("SELECT * FROM mcp_tasks"))
    site.run()
    headers = {"X-Tenant-Key": "é", "X-Author": "a"}
    assert seen[1] == ("http://acme.example/mcp", "192.0.2.1", headers, "ann")


def test_token_is_removed_from_nested_claims(new_site):
    site = new_site(queue=True)

    @site.mcp.token_loader
    def load_token(token):
        upstream = {"header": f"Bearer {token}", "all": [token, "x"]}
        claims = {"token_id": 7, "upstream": upstream}
        return Principal("ann", scopes=False, claims=claims)

    site.tool("claims")(lambda args, ctx: dict(ctx.principal.claims))
    task_id = site.client().call("claims")["taskId"]
    assert "secret" not in str(site.sql("SELECT * FROM mcp_tasks"))
    site.run()
    claims = site.client().get(task_id)["result"]["structuredContent"]
    assert claims == {"token_id": 7, "upstream": {"all": ["x"]}}


def test_logged_in_caller(new_site):
    """The session is there, and the user loader can rely on an earlier hook."""
    site = new_site(queue=True)

    @site.app.get("/login")
    def login():
        login_user(site.db.session.get(site.User, "ann"))
        session.update(tenant=("acme", 1), github={"access_token": "secret"})
        session["accounts"] = [{"name": "work", "refresh_token": "secret"}]
        return ""

    @site.app.login_manager.user_loader
    def load_user(id):
        assert g.tenant
        return site.db.session.get(site.User, id)

    @site.app.before_request
    def find_tenant():
        if request.path == "/mcp":
            g.tenant = session["tenant"]
            g.name = current_user.id

    site.tool("who")(lambda args, ctx: f"{g.tenant} {g.name} {ctx.user.id}")
    client = site.client(None)
    client.http.get("/login")
    first, second = (client.call("who")["taskId"] for _ in range(2))
    assert "secret" not in str(site.sql("SELECT * FROM mcp_tasks"))
    site.run()
    assert client.get(first)["result"]["content"][0]["text"] == "('acme', 1) ann ann"
    site.change_user("ann", is_active=False)
    site.run()
    site.change_user("ann", is_active=True)
    assert details(client.get(second))["code"] == "access_denied"


def test_hook_can_refuse_the_run(new_site):
    site, closed = new_site(queue=True), []
    site.app.before_request(lambda: abort(403) if closed else None)
    task_id = site.client().start()
    closed.append(True)
    site.run()
    closed.clear()
    assert site.client().get(task_id)["status"] == "failed"
    assert site.notes() == []


def test_hidden_tool_is_unknown_even_if_it_needs_the_extension(new_site):
    site = new_site()
    site.tool("hidden", task="required", access=False)(lambda args, ctx: {})

    for capabilities in ({}, TASKS):
        client = site.client(capabilities=capabilities)
        assert client.error("hidden") == client.error("missing")
