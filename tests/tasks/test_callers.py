"""Who a task runs as, who can see it, and what is stored about them."""

from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from http import HTTPStatus
from types import SimpleNamespace
from uuid import UUID

import pytest
from flask import abort, g, request, session
from flask.sessions import SecureCookieSession, SessionInterface
from flask_login import current_user, login_user
from markupsafe import Markup
from marshmallow import fields

from flask_questpie_mcp import Principal
from tests.support.waiting import eventually

from .app import TASKS, YES, details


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


def test_queue_asks_the_token_loader_again(new_site):
    site = new_site(queue=True)
    task_id = site.client().start()
    site.revoked.add("secret-ann")
    site.run()
    assert (
        details(site.client("secret-ann-cli").get(task_id))["code"] == "access_denied"
    )
    assert site.notes() == []


def test_answer_brings_a_new_token(new_site):
    """The first may expire while the user thinks."""
    site = new_site(queue=True)
    task_id = site.client().start("ask")
    site.run()
    site.revoked.add("secret-ann")
    refreshed = site.client("secret-ann-cli")
    refreshed.answer(task_id, confirm=YES)
    site.run()
    assert refreshed.get(task_id)["status"] == "completed"


@pytest.mark.parametrize(("role", "status"), [("admin", "completed"), ("", "failed")])
def test_run_has_the_first_claims_if_the_present_ones_allow_it(new_site, role, status):
    site, claims = new_site(queue=True), {"org": "acme", "role": "admin"}
    site.mcp.token_loader(lambda token: Principal("ann", scopes=False, claims=claims))
    site.tool("org", access=lambda ctx: ctx.principal.claims["role"] == "admin")(
        lambda args, ctx: ctx.principal.claims["org"]
    )
    task_id = site.client().call("org")["taskId"]
    claims.update(org="other", role=role)
    site.run()
    claims.update(role="admin")
    task = site.client().get(task_id)
    assert task["status"] == status and ("acme" in str(task)) == bool(role)


def test_api_key_is_checked_again(new_site):
    """So what the loader puts in ``g`` is there too."""
    site, keys = new_site(queue=True), {"key": "acme"}

    @site.mcp.principal_loader
    def load_principal():
        g.org = keys.get(request.headers.get("X-API-Key"))
        return g.org and Principal("ann")

    site.tool("org")(lambda args, ctx: g.org)
    client = site.client(None)
    client.headers["X-API-Key"] = "key"
    first, second = (client.call("org")["taskId"] for _ in range(2))
    site.run()
    keys.clear()
    site.run()
    keys["key"] = "acme"
    assert client.get(first)["result"]["content"][0]["text"] == "acme"
    assert details(client.get(second))["code"] == "access_denied"


def logged_in_client(site, **values):
    @site.app.get("/login")
    def login():
        login_user(site.db.session.get(site.User, "ann"))
        session.update(values)
        return ""

    client = site.client(None)
    client.http.get("/login")
    return client


READ_ONLY = object()
PLAIN = [
    ("acme", 1, 1.5, None, True, b"\xff", Markup("<b>"), HTTPStatus.OK),
    {1: {"a"}, (2,): frozenset("b")},
    [Decimal("1.10"), UUID(int=1), date(2031, 3, 1), timedelta(hours=1)],
    [datetime(2031, 3, 1, 0, 0, 0, 1), datetime(2031, 3, 1, tzinfo=timezone.utc)],
]


def test_run_sees_all_that_the_first_request_saw(new_site):
    site, seen = new_site(queue=True), []

    @site.app.before_request
    def record():
        if request.path != "/login":
            names = ("X-Auth-Org", "X-Service-Key", "Referer")
            seen.append(
                {
                    "where": (request.host, request.remote_addr),
                    "headers": [request.headers.get(name) for name in names],
                    "cookie": request.cookies.get("org"),
                    "session": session.get("auth_readonly"),
                    "environ": repr(request.environ.get("site.plain")),
                    "user": current_user.id,
                }
            )

    client = logged_in_client(site, auth_readonly="secret")
    client.http.set_cookie("org", "secret")
    client.http.environ_base |= {"REMOTE_ADDR": "192.0.2.1", "site.plain": PLAIN}
    client.headers |= {"X-Auth-Org": "é", "X-Service-Key": "secret"}
    client.headers |= {"Referer": "https://acme.example/#access_token=secret"}
    client.start()
    assert "secret" not in str(site.sql("SELECT * FROM mcp_tasks"))
    site.run()
    assert seen[1:] == [seen[0]]
    assert seen[0]["cookie"] == seen[0]["session"] == "secret"


def test_middleware_runs_again_on_what_it_first_got(new_site):
    site = new_site(queue=True)
    state = site.app.extensions["questpie_mcp"]
    inner = state.wsgi_app

    def middleware(environ, start_response):
        environ["site.org"] = SimpleNamespace(name=environ.pop("HTTP_X_ORG"))
        return inner(environ, start_response)

    state.wsgi_app = middleware
    site.tool("org")(lambda args, ctx: request.environ["site.org"].name)
    client = site.client()
    client.headers["X-Org"] = "acme"
    task_id = client.call("org")["taskId"]
    site.run()
    assert client.get(task_id)["result"]["content"][0]["text"] == "acme"


@pytest.mark.parametrize(
    ("read", "status"),
    [
        (lambda environ: None, "completed"),
        (lambda environ: environ.get("site.mode") is READ_ONLY, "failed"),
        (lambda environ: dict(environ)["site.mode"] == READ_ONLY, "failed"),
    ],
)
def test_reading_what_could_not_be_saved_fails_the_run(new_site, caplog, read, status):
    site = new_site(queue=True)

    @site.app.before_request
    def find_mode():
        with suppress(Exception):
            read(request.environ)

    client = site.client()
    client.http.environ_base["site.mode"] = READ_ONLY
    task_id = client.start()
    site.run()
    assert client.get(task_id)["status"] == status
    assert ("environ['site.mode']" in caplog.text) == (status == "failed")
    assert len(site.notes()) == (status == "completed")


def test_run_leaves_a_stored_session_alone(new_site):
    """It sees the session as it was, though the user has since changed theirs."""
    site, stored = new_site(queue=True), {}

    class Interface(SessionInterface):
        def open_session(self, app, request):
            return SecureCookieSession(stored)

        def save_session(self, app, session, response):
            stored.clear()
            stored.update(session)

    site.app.session_interface = Interface()
    site.tool("take")(lambda args, ctx: [session.pop("org"), "new" in session])
    client = logged_in_client(site, org="acme")
    task_id = client.call("take")["taskId"]
    stored.update(org="other", new=True)
    site.run()
    assert stored["org"] == "other"
    assert client.get(task_id)["result"]["structuredContent"]["value"] == [
        "acme",
        False,
    ]


@pytest.mark.parametrize("key", ["test", None])
def test_database_reveals_nothing_that_was_sent_or_returned(new_site, key):
    site = new_site(queue=True, MCP_TASK_LEASE_MS=400)
    site.app.secret_key = key

    @site.tool(input_schema={"text": fields.String()})
    def echo(args, ctx):
        answer = ctx.ask("word", "A secret?", {"word": fields.String()})
        ctx.progress(1, 2, "secret")
        eventually(lambda: site.sql("SELECT progress FROM mcp_task_leases")[0][0])
        dump()
        return args | answer.data

    def dump():
        tables = ("mcp_tasks", "mcp_task_leases")
        dumps.extend(site.sql(f"SELECT * FROM {table}") for table in tables)

    client, dumps = site.client(), []
    task_id = client.call("echo", {"text": "secret"})["taskId"]
    site.run()
    dump()
    client.answer(task_id, word={"action": "accept", "content": {"word": "secret"}})
    site.run()
    dump()
    result = client.get(task_id)["result"]["structuredContent"]
    assert result == {"text": "secret", "word": "secret"}
    assert "secret" not in str(dumps)


@pytest.mark.parametrize(
    ("fallbacks", "status"), [(["test"], "completed"), ([], "failed")]
)
def test_waiting_task_needs_the_key_that_it_began_under(
    new_site, caplog, fallbacks, status
):
    site = new_site(queue=True)
    task_id = site.client().start()
    site.app.config.update(SECRET_KEY="new", SECRET_KEY_FALLBACKS=fallbacks)
    site.run()
    task = site.client().get(task_id)
    assert task["status"] == status and "mayHaveCommitted" not in str(task)
    assert ("SECRET_KEY_FALLBACKS" in caplog.text) == (status == "failed")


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
