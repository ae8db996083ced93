"""One connection for each user, client and tenant, and what its tokens may do."""

import re

import pytest
from flask import g, session

from flask_questpie_mcp import Principal, authenticated
from flask_questpie_mcp.server.endpoint import endpoint_of
from flask_questpie_mcp.signin import connections

from .flows import Browser, Page, query_of
from .site import DELETE, OFFERED, ORIGIN, READ, WRITE


def allow(client, browser, asked=None, **form):
    answer = query_of(browser.decide(client.url(scope=asked), **form).location)
    return client.exchange(answer["code"]).json


def scopes(client, tokens):
    return client.whoami(tokens)["scopes"]


def test_signing_in_again_adds_tokens(app, client, ann):
    """Both laptops stay signed in, each as its own login, and end together."""

    @app.mcp.tool(access=True, scopes=False)
    def laptop(args, ctx):
        return {"user": session["laptop"]}

    def connect(name):
        with ann.http.session_transaction(base_url=ORIGIN) as stored:
            stored["laptop"] = name

        return client.connect(ann)

    first = connect("home")
    (id,) = ann.connections().connection_ids
    second = connect("work")
    assert ann.connections().connection_ids == [id]
    assert "home" in client.call(first, "laptop").text
    assert "work" in client.call(second, "laptop").text

    ann.submit(revoke=id)
    assert client.whoami(first) is client.whoami(second) is None


def test_latest_consent_caps_every_token(client, ann):
    reading, writing = client.connect(ann, scope=READ), client.connect(ann)
    assert (scopes(client, reading), scopes(client, writing)) == ([READ], OFFERED)

    ann.decide(client.url(), access="read")  # The client never fetches its tokens.
    refreshed = client.refresh(writing).json
    assert scopes(client, writing) == refreshed["scope"].split() == [READ]
    assert client.call(refreshed, "notes_create", {"data": {}}).status_code == 403


def test_earlier_choices_stand(client, ann):
    """A step-up keeps what was granted, and what was withheld stays unticked."""
    allow(client, ann, f"{READ} {DELETE}", scope=[READ])
    html = ann.get(client.url(scope=WRITE)).text
    assert Page(html).ticked == [READ] and ">New<" in html

    assert allow(client, ann, WRITE, scope=[READ, WRITE])["scope"] == f"{READ} {WRITE}"
    html = ann.get(client.url()).text
    assert Page(html).ticked == [READ, WRITE]
    assert ">New<" not in html and html.count("You said no before") == 1


def test_step_up_asks_for_more(client, ann):
    client.connect(ann, scope=READ)
    assert client.connect(ann, scope=WRITE)["scope"] == f"{READ} {WRITE}"


def test_missing_scope_names_the_page_that_grants_it(client, ann):
    tokens, call = client.connect(ann, scope=READ), ("notes_create", {"data": {}})
    text = client.call(tokens, *call).json["error"]["message"]
    (id,) = ann.connections().connection_ids
    assert (
        url := text.split()[-1]
    ) == f"{client.origin}/mcp/connections?connection={id}"
    assert Page(ann.get(url).text).ticked == [READ]
    ann.submit(change=id, scope=[READ, WRITE])
    assert client.call(tokens, *call).status_code == 200


@pytest.mark.parametrize("cause", ["expired", "logged out"])
def test_starting_again_keeps_the_ticks(client, ann, cause):
    page = Page(ann.get(client.url()).text)
    form = page.consent(scope=[READ, WRITE], csrf_token="old")

    if cause == "logged out":
        ann.http.delete_cookie("session", domain="notes.example")

    (link,) = Page(ann.post(page.action, data=form).text).all("a")
    assert Page(ann.log_in().get(link["href"]).text).ticked == [READ, WRITE]
    assert allow(client, ann, scope=[READ, WRITE])["scope"] == f"{READ} {WRITE}"


def test_broad_scope_is_offered_as_what_it_covers(client, ann):
    assert client.connect(ann, scope="collections:write")["scope"] == WRITE


def test_only_what_the_user_can_do_is_offered(app, client, ann, bob):
    """A rule that fails on the page may yet pass in a call, after the app's hooks."""
    for name, rule in {
        "purge": lambda ctx: ctx.principal.id == "bob",
        "hooked": lambda ctx: g.is_staff,
    }.items():
        app.mcp.tool(name, access=rule, scopes=f"site:{name}")(lambda args, ctx: {})

    assert set(Page(ann.get(client.url()).text).ticked) == {*OFFERED, "site:hooked"}
    assert "purge" not in ann.get("/mcp/connections").text
    assert "site:purge" in Page(bob.get(client.url()).text).ticked


def test_only_reading_enables_no_change(app, client, ann):
    """A scope counts as reading unless it is what lets some tool write."""
    for name, needed, read_only in [
        ("look", "mail", True),
        ("send", "mail", False),
        ("copy", [READ, WRITE], False),
    ]:
        declare = app.mcp.tool(
            name, access=authenticated, scopes=needed, read_only=read_only
        )
        declare(lambda args, ctx: {})

    assert allow(client, ann, access="read")["scope"] == READ


class TestOnEachDatabase:
    @pytest.fixture
    def config(self, database_url):
        return {"database": database_url}

    def test_page_changes_permissions(self, client, ann, bob):
        """They apply to the tokens that the client has, and to their successors."""
        tokens = client.connect(ann, scope=READ)
        (id,) = ann.connections().connection_ids
        assert bob.submit(change=id, scope=OFFERED).status_code == 404
        assert scopes(client, tokens) == [READ]

        shown = ann.get(ann.submit(change=id, scope=[READ, WRITE, "made:up"]).location)
        assert Page(shown.text).ticked == scopes(client, tokens) == [READ, WRITE]
        assert scopes(client, client.refresh(tokens).json) == [READ, WRITE]

        ann.submit(change=id, scope=OFFERED, access="read")
        assert (
            scopes(client, tokens) == Page(ann.get(client.url()).text).ticked == [READ]
        )


def test_widening_needs_a_fresh_login(app, client, ann):
    app.login_manager.refresh_view = "login"
    tokens = client.connect(ann, scope=f"{READ} {WRITE}")
    (id,) = ann.log_in(stale="1").connections().connection_ids
    assert ann.submit(change=id, scope=OFFERED).status_code == 403
    assert ann.submit(change=id, scope=READ).status_code == 303
    assert scopes(client, tokens) == [READ]


def test_later_work_loses_what_is_taken_back(app, client, ann):
    seen = []
    app.mcp.tool("keep", access=True, scopes=False)(
        lambda args, ctx: seen.append(ctx.principal)
    )
    client.call(client.connect(ann), "keep")
    ann.submit(change=ann.connections().connection_ids[0], scope=READ)
    callers = endpoint_of(app).callers
    assert callers.is_revoked(seen[0])

    with app.test_request_context():
        assert callers.resume(seen[0], has_user=True).principal.scopes == {READ}


def test_client_that_revokes_ends_every_sign_in(client, ann):
    first, second = client.connect(ann), client.connect(ann)
    client.send("revoke", token=second["refresh_token"])
    assert client.whoami(first) is None


def test_sign_ins_are_bounded(client, ann, advance, monkeypatch):
    """The least recently used one ends, and the connection keeps its id."""
    monkeypatch.setattr(connections, "MAX_SIGN_INS", 2)
    first = client.connect(ann)
    ids = ann.connections().connection_ids
    later = [advance(1) or client.connect(ann) for _ in range(2)]
    assert client.whoami(first) is None and all(map(client.whoami, later))
    assert ann.connections().connection_ids == ids


@pytest.fixture
def orgs(app):
    orgs = {"a": "Acme <Ltd>", "b": "Bolt"}
    app.mcp.tenant_loader(lambda user: orgs)
    return orgs


def test_each_tenant_has_its_own_connection(app, orgs, client, ann):
    html = ann.get(client.url()).text
    radios = Page(html).all("input", name="tenant")
    assert [("checked" in each, each["value"]) for each in radios] == [
        (False, "a"),
        (False, "b"),
    ]
    assert "Acme &lt;Ltd&gt;" in html

    for tenant in (None, "c", ["a", "b"]):
        refused = ann.decide(client.url(), tenant=tenant, scope=[READ])
        assert (refused.status_code, Page(refused.text).ticked) == (400, [READ])
        assert ann.submit(name="Script", days=1, tenant=tenant).status_code == 400

    in_a, in_b = (
        allow(client, ann, tenant="a"),
        allow(client, ann, tenant="b", scope=READ),
    )
    assert (scopes(client, in_a), scopes(client, in_b)) == (OFFERED, [READ])
    assert app.mcp.revoke_connections(tenant="b") == 1
    assert client.whoami(in_a) and not client.whoami(in_b)


def test_leaving_a_tenant_ends_its_connection(orgs, client, ann):
    html = ann.submit(name="Script", days=1, tenant="b").text
    (token,) = re.findall(r"qmcp_access_[\w-]+", html)
    del orgs["b"]
    assert ann.connections().connection_ids == [] and not client.whoami(token)
    assert "only in <strong><bdi>Acme" in ann.get(client.url()).text
    orgs["b"] = "Bolt"
    assert not client.whoami(token)


def test_login_may_name_the_tenant(app, client):
    """That needs no loader."""
    app.mcp.principal_loader(lambda: Principal("ann", tenant="a"))
    client.connect(Browser(app))

    with app.app_context():
        assert [each.tenant for each in app.mcp.connections()] == ["a"]
