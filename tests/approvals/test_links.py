"""An approval's link: who can decide it, and which call it then lets through."""

from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import g, session
from flask_login import current_user
from werkzeug.datastructures import FileStorage

from flask_questpie_mcp import ConfigurationError, Principal, current_principal
from flask_questpie_mcp.db.tables import approvals, audit
from tests.collections.batching import WRITE, delete, open_batches, update
from tests.collections.blog import Post, User, me
from tests.signin.flows import Browser, Client, Page
from tests.signin.site import create_site
from tests.support.apps import OPEN
from tests.support.wire import LEGACY, Wire, headers_for, message, text_of

from .office import ORIGIN, Person, link_of, serve_office
from .test_tools import CALLS, views

RETITLE = "posts_update", {"id": 2, "data": {"title": "A new title", "views": 1}}


def title(site):
    return site.sql(sa.select(Post.title).where(Post.id == 2))[0][0]


@pytest.mark.parametrize("options", [{}, {"version": LEGACY}])
def test_approved_call_runs_once(office, ann, options):
    agent = Wire(office.app, "1", **options)
    url = link_of(agent.call(*RETITLE))
    reordered = {"data": {"views": 1, "title": "A new title"}, "id": 2}
    assert link_of(agent.call("posts_update", reordered)) == url
    assert ann.waiting() == [url]

    ann.decide(url)
    assert title(office) == "Ann's draft" and "Approved" in ann.read(url)
    assert agent.value("posts_update", reordered)["title"] == "A new title"
    assert ann.waiting() == [] and "Approved and used" in ann.read(url)
    assert link_of(agent.call(*RETITLE)) != url
    done = sa.select(audit.c.outcome).where(audit.c.approved_by == "1")
    assert office.sql(done) == [("ok",)]


def test_declined_call_stays_refused(office, ann, advance):
    url = link_of(office.wire().call(*RETITLE))
    second_tab = ann.form(url)
    ann.decide(url, "decline")
    assert ann.http.post(url, data=second_tab).status_code == 409
    assert office.wire().error(*RETITLE)[0] == "access_denied"
    advance(86_401)
    assert link_of(office.wire().call(*RETITLE)) != url


@pytest.mark.parametrize("decided", [False, True])
def test_lasts_a_day(office, ann, advance, decided):
    url = link_of(office.wire().call(*RETITLE))
    form = ann.form(url)

    if decided:
        ann.decide(url)

    advance(86_401)
    assert ann.http.post(url, data=form).status_code == 410
    assert "expired" in ann.get(url).text and "A new title" not in ann.get(url).text
    assert link_of(office.wire().call(*RETITLE)) != url


@pytest.mark.parametrize(
    ("token", "name", "arguments"),
    [
        ("2/desk", "by_tool", {"id": 2}),
        ("1/other", "by_tool", {"id": 2}),
        ("1/desk/acme", "by_tool", {"id": 2}),
        ("1/desk", "by_route", {"id": 2}),
        ("1/desk", "by_tool", {"id": 1}),
    ],
)
def test_covers_one_call(office, ann, token, name, arguments):
    """Another user, client, tenant, tool or arguments must ask for themselves."""
    ann.decide(url := link_of(office.wire("1/desk").call("by_tool", {"id": 2})))
    assert link_of(office.wire(token).call(name, arguments)) != url
    assert office.wire("1/desk").value("by_tool", {"id": 2}) == {"id": 2}


def test_only_the_users_own_form_decides(office, ann):
    url = link_of(office.wire().call(*RETITLE))
    other = link_of(office.wire().call("posts_delete", {"id": 2}))
    form, bob = ann.form(url), Person(office.app, "2")
    refused = [
        (404, bob.get(url)),
        (404, bob.http.post(url, data=form)),
        (404, ann.get(f"{url[:-32]}{'0' * 32}")),
        (404, ann.get(f"{url}%00")),
        (403, ann.http.post(url, data={"decision": "approve"})),
        (403, ann.http.post(url, data=ann.form(other))),
        (403, Person(office.app).http.post(url, data=form)),
        (403, ann.http.post(url, data=form, headers={"Origin": "https://a.example"})),
        (403, ann.http.post(url, data=form, headers={"Authorization": "Bearer 1"})),
        (400, ann.http.post(url, data=form | {"decision": "yes"})),
    ]
    assert [each.status_code for _, each in refused] == [code for code, _ in refused]
    assert not any("A new title" in each.text for _, each in refused)
    assert bob.waiting() == [] and link_of(office.wire().call(*RETITLE)) == url
    assert ann.get(url).headers["X-Frame-Options"] == "DENY"


def test_revoked_connection(dispose_engines):
    """Its requests can't be approved, and its approvals don't pass to the next one."""
    app = create_site()
    app.mcp.tool("send", confirm=True, **OPEN)(lambda args, ctx: {})
    app.mcp.tool("post", confirm=True, **OPEN)(lambda args, ctx: {})
    ann, client = Browser(app).log_in(), Client(app)
    client.register()
    tokens = client.connect(ann)
    send, post = (
        link_of(client.call(tokens, n).json["result"]) for n in ("send", "post")
    )
    assert "Desk" in (shown := ann.get(send)).text
    ann.post(
        send, data={"csrf_token": Page(shown.text).csrf_token, "decision": "approve"}
    )
    assert "/login" in Browser(app).get(post).location

    app.mcp.revoke_connections("ann")
    assert client.call(tokens, "send").status_code == 401
    assert ann.get(post).status_code == 410 and "revoked" in ann.get(post).text
    assert post not in ann.get("/mcp/connections").text
    assert link_of(client.call(client.connect(ann), "send").json["result"]) != send


def test_twenty_may_wait(office, ann, advance):
    def ask(id, token="1"):
        return office.wire(token).call("by_tool", {"id": id})

    urls = [link_of(ask(id)) for id in range(20)]
    assert "20 requests are waiting" in text_of(ask(20, "1/other"))
    assert link_of(ask(0)) == urls[0] and link_of(ask(20, "2"))
    ann.decide(urls[0], "decline")
    assert link_of(ask(20))
    advance(86_401)
    assert link_of(ask(21))


def test_stored_change_is_encrypted_then_deleted(office, ann):
    url = link_of(office.wire().call("by_tool", {"id": 1, "note": "a secret"}))
    assert "secret" not in str(office.sql(approvals.select()))
    ann.decide(url)
    assert office.sql(sa.select(approvals.c.shown)) == [(None,)]


def test_new_secret_key_asks_again(office):
    url = link_of(office.wire().call(*RETITLE))
    serve_office(office, SECRET_KEY="another")
    assert Person(office.app).get(url).status_code == 404
    assert link_of(office.wire().call(*RETITLE)) != url


def another(ctx, requester):
    return ctx.principal.id != requester.id


def test_approver_decides_in_place_of_the_caller(office):
    """The form is not offered, and an answer that is sent anyway counts for nothing."""
    serve_office(office, posts={"approver": another})
    ann, bob = Person(office.app), Person(office.app, "2")
    agent = Wire(office.app, "1", capabilities={"elicitation": {}})
    call = {
        "name": "posts_update",
        "arguments": {"id": 1, "data": {"title": "A new title"}},
    }
    yes = {"confirm": {"action": "accept", "content": {"confirm": True}}}
    url = link_of(agent.result("tools/call", call | {"inputResponses": yes}))
    assert ann.get(url).status_code == 403 and "Someone else" in ann.get(url).text
    assert (ann.waiting(), bob.waiting()) == ([], [url])

    bob.decide(url)
    assert "Tell the person who asked" in bob.read(url)
    assert "Go back to the assistant" in ann.read(url)
    assert agent.value(**call)["title"] == "A new title"
    assert office.sql(
        sa.select(audit.c.approved_by).where(audit.c.outcome == "ok")
    ) == [("2",)]


@pytest.mark.parametrize(
    ("call", "meanwhile"),
    [
        (RETITLE, None),
        (("users_update", {"id": 1, "data": {"email": "a@example.com"}}), None),
        (("users_create", {"data": {"name": "cy", "email": "a@example.com"}}), None),
        (RETITLE, "UPDATE posts SET status = 'published', title = 'Clean'"),
    ],
    ids=["row", "field", "new value", "earlier value"],
)
def test_approver_must_read_all_of_it(office, call, meanwhile):
    options = {"confirm": ["create", "update"], "approver": another}
    serve_office(office, posts=options, users=options)
    url, bob = link_of(office.wire().call(*call)), Person(office.app, "2")

    if meanwhile:
        office.sql(meanwhile)

    assert (page := bob.get(url)).status_code == 403 and bob.waiting() == []
    assert "draft" not in page.text and "example.com" not in page.text


@pytest.mark.parametrize("rule", [lambda ctx, who: 1, lambda ctx, who: 1 / 0])
def test_broken_approver_admits_nobody(office, rule):
    serve_office(office, tools={"approver": rule})
    url = link_of(office.wire().call("by_tool", {"id": 1}))
    assert Person(office.app, "2").get(url).status_code == 404


def test_approver_is_in_the_same_tenant(office):
    members = {"1": {"a": "Acme", "b": "Beta"}, "2": {"b": "Beta"}, "3": {"a": "Acme"}}
    mcp = serve_office(
        office, tools={"approver": lambda ctx, who: ctx.tenant == "a" and me(ctx) != 1}
    )
    mcp.tenant_loader(lambda principal: members[principal.id])
    url = link_of(office.wire("1/desk/a").call("by_tool", {"id": 1}))
    outsider, colleague = Person(office.app, "2"), Person(office.app, "3")
    assert outsider.get(url).status_code == 404 and outsider.waiting() == []
    assert "Acme" in colleague.read(url) and colleague.waiting() == [url]
    del members["1"]["a"]
    assert colleague.get(url).status_code == 410


@pytest.mark.parametrize(
    "change",
    [
        None,
        {"orgs": {"b": "B"}},
        {"is_active": False},
        {"boss": False},
        {"password": ""},
    ],
    ids=["deleted", "left", "suspended", "demoted", "new password"],
)
def test_approval_ends_with_its_approvers_right(office, change):
    """The call asks again, and another approver's answer then counts."""
    users = {
        id: SimpleNamespace(orgs={"a": "A"}, boss=id != "1", password=id)
        for id in "123"
    }
    mcp = serve_office(office, tools={"approver": lambda ctx, who: ctx.user.boss})
    mcp.user_loader(lambda principal: users.get(principal.id))
    mcp.tenant_loader(lambda user: user.orgs)
    call, colleague = ("by_tool", {"id": 1}), Person(office.app, "3")
    Person(office.app, "2").decide(url := link_of(office.wire().call(*call)))

    users["2"] = change and SimpleNamespace(**vars(users["2"]) | change)
    assert (again := link_of(office.wire().call(*call))) != url
    assert "was replaced" in colleague.read(url)
    colleague.decide(again)
    assert office.wire().value(*call) == {"id": 1}


@pytest.mark.parametrize("name", CALLS)
def test_approver_is_judged_after_their_own_hooks(site, name):
    """Those of the page's tenant or of the caller count for nothing, and may write."""
    options = {"approver": lambda ctx, who: g.is_boss}
    mcp = serve_office(open_batches(site), posts=options, tools=options)
    mcp.tenant_loader(lambda principal: {"a": "A", "b": "B"})

    @site.app.before_request
    def find_role():
        who = current_principal() or Principal("2", tenant="a")
        g.is_boss = (who.id, who.tenant) == ("2", "a")
        site.sql(sa.update(User).values(email=who.id))

    bob, call = Person(site.app, "2"), (name, CALLS[name])
    assert bob.get(link_of(site.wire("1/desk/b").call(*call))).status_code == 404
    url = link_of((agent := Wire(site.app, "1/desk/a", version=LEGACY)).call(*call))
    assert bob.waiting() == [url]
    bob.decide(url)
    assert agent.value(*call) and views(site) == 6 and link_of(agent.call(*call)) != url
    outcomes = sa.select(audit.c.outcome).where(audit.c.outcome != "approval_required")
    assert site.sql(outcomes) == [("ok",)]


def test_busy_check_leaves_the_approval(office):
    serve_office(office, tools={"approver": another})

    @office.app.before_request
    def limit():
        if office.fails and current_principal().id == "2":
            return "Too many", 429

    call = "by_tool", {"id": 1}
    Person(office.app, "2").decide(link_of(office.wire().call(*call)))
    office.fails = True
    assert office.wire().error(*call)[0] == "busy"
    office.fails = False
    assert office.wire().value(*call)


def test_approver_is_checked_again_as_they_were_logged_in(dispose_engines):
    """Their rule sees their claims and session, and the handler none of them."""
    app, seen = create_site(), []

    def note():
        names = g.get("loaded"), current_user.id, current_principal().id
        seen.append({*names, session["_user_id"], *current_principal().claims["names"]})
        return True

    @app.mcp.principal_loader
    def load_principal():
        id = session.get("_user_id")
        return id and Principal(id, claims={"names": [id]})

    @app.mcp.user_loader
    def load_user(principal):
        g.loaded = principal.id
        return app.users[principal.id]

    options = {"confirm": True, "approver": lambda ctx, who: note()}
    app.mcp.tool("send", **options, **OPEN)(lambda args, ctx: note())
    client, bob = Client(app), Browser(app).log_in("bob")
    client.register()
    tokens = client.connect(Browser(app).log_in())
    url = link_of(client.call(tokens, "send").json["result"])
    form = {"csrf_token": Page(bob.get(url).text).csrf_token, "decision": "approve"}
    bob.post(url, data=form)
    seen.clear()
    client.call(tokens, "send")
    assert seen == [{"bob"}, {"ann"}]


def test_approver_sees_a_value_that_the_caller_can_only_write(office):
    """One who can't read that field can't decide."""
    rules = {"body": {"read": lambda ctx: me(ctx) == 2}}
    serve_office(office, posts={"field_access": rules, "approver": another})
    call = "posts_update", {"id": 1, "data": {"body": "The new text"}}
    url, bob = link_of(office.wire().call(*call)), Person(office.app, "2")
    assert "The new text" in bob.read(url)
    refused = Person(office.app, "3").get(url)
    assert refused.status_code == 403 and "The new text" not in refused.text


def test_link_is_at_the_tenants_url(office):
    """The same user can't decide it at the URL of another of their tenants."""
    config = {
        "MCP_PUBLIC_URL": f"{ORIGIN}/<tenant>/mcp",
        "MCP_URL_PATH": "/<tenant>/mcp",
    }
    serve_office(office, **config).tenant_loader(lambda user: {"a": "A", "b": "B"})
    sent, ann = (
        message("tools/call", {"name": "by_tool", "arguments": {"id": 1}}),
        Person(office.app),
    )

    def call(tenant):
        headers = headers_for(sent) | {"Authorization": "Bearer 1"}
        reply = office.app.test_client().post(
            f"/{tenant}/mcp", json=sent, headers=headers
        )
        return reply.json["result"]

    assert (url := link_of(call("a"))).startswith(f"{ORIGIN}/a/mcp/approvals/")
    assert ann.get(url.replace("/a/", "/b/")).status_code == 404
    ann.decide(url)
    assert link_of(call("b")) and call("a")["structuredContent"] == {"id": 1}


def test_another_app_has_its_own(office, ann):
    ann.decide(url := link_of(office.wire().call(*RETITLE)))
    serve_office(office, MCP_APP_ID="other")
    assert Person(office.app).get(url).status_code == 404
    assert link_of(office.wire().call(*RETITLE)) != url


def test_batch_that_nobody_could_approve(office):
    serve_office(office, posts={"approver": another}, users={"confirm": ["update"]})
    rename = {
        "collection": "users",
        "operation": "update",
        "id": 1,
        "data": {"name": "a"},
    }
    code, text = office.wire().error(WRITE, {"steps": [delete(2), rename]})
    assert code == "invalid_input" and "different people" in text


@pytest.mark.parametrize(
    "options", [{"approver": another, "confirm": None}, {"approver": lambda ctx: True}]
)
@pytest.mark.parametrize("kind", ["posts", "tools"])
def test_bad_approver(lite, kind, options):
    with pytest.raises(ConfigurationError, match=r"\(ctx, requester\)"):
        serve_office(lite, **{kind: options})


def test_activity_says_what_waited_and_who_approved(office):
    mcp = serve_office(office, posts={"approver": another})
    users = {id: SimpleNamespace(name=f"User {id}") for id in "12"}
    mcp.user_loader(lambda principal: users.get(principal.id))
    call = WRITE, {"steps": [update(1, views=6)]}
    Person(office.app, "2").decide(link_of(office.wire().call(*call)))
    assert office.wire().value(*call)
    page = Person(office.app).read(f"{ORIGIN}/mcp/connections")
    assert "Tried to change records" in page and "Asked for approval" in page
    assert "Approved by User 2" in page and "Not done" not in page

    del users["2"]
    assert "Approved by 2" in Person(office.app).read(f"{ORIGIN}/mcp/connections")


def test_upload_is_shown_by_its_name_and_size(office):
    """Text that is sent in the call is still shown whole."""

    @serve_office(office, MCP_UPLOADS=True).tool(confirm=True, **OPEN)
    def attach(files: list[FileStorage]):
        return {"sizes": [len(each.read()) for each in files]}

    agent, ann = office.wire(), Person(office.app)
    made = agent.value("mcp_upload", {"filename": "a.pdf"})
    office.app.test_client().put(made["url"], data=b"x" * 1500, buffered=True)
    files = [{"upload": made["upload"]}, {"filename": "b.txt", "text": "Dear Bob"}]
    page = ann.read(url := link_of(agent.call("attach", {"files": files})))
    assert "a.pdf (1,500 bytes)" in page and "Dear Bob" in page

    ann.decide(url)
    assert agent.value("attach", {"files": files}) == {"sizes": [1500, 8]}


def test_tools_that_serve_others_are_not_offered(office):
    """A person decides on the tool that takes the file, or that starts the task."""

    @serve_office(office, MCP_UPLOADS=True, MCP_TASK_TOOLS=True).tool(**OPEN)
    def attach(file: FileStorage): ...

    assert {"mcp_upload", "mcp_task_get"} <= office.wire().tools().keys()
    page = Person(office.app).read(f"{ORIGIN}/mcp/connections")
    assert "by_task" in page and "mcp_" not in page
