"""The authorization endpoint: who may consent, to what, and what they are shown."""

import pytest
from jinja2 import DictLoader

from flask_questpie_mcp import authenticated
from flask_questpie_mcp.signin import connections

from .flows import CALLBACK, CHALLENGE, Browser, Client, Page, query_of
from .site import DELETE, ORIGIN, READ, STRICT_CSP, WRITE, create_site, harden

MARKUP = '<script>alert(1)</script><img src=x onerror="alert(1)">'


@pytest.mark.parametrize("read_only", [True, False])
def test_unscoped_tool_that_writes_is_marked(app, ann, read_only):
    """No checkbox withholds it, so both forms must say what it can do."""

    @app.mcp.tool(access=True, scopes=False, read_only=read_only)
    def tidy(args, ctx):
        """Tidy up."""

    client = Client(app)
    client.register()

    for url in (client.url(), "/mcp/connections"):
        always = ann.get(url).text.partition("It can always use")[2]
        assert "<code>tidy</code>" in always
        assert ("Can change data" in always) != read_only


@pytest.mark.parametrize("config", [{}, {"MCP_SHARED_TOOLS": True}])
def test_page_says_who_gets_what(client, ann):
    html = ann.get(client.url()).text

    for text in (
        "Allow “<bdi>Desk</bdi>” to use Notes as you?",
        "has not verified it",
        "Access goes to <strong>client.example</strong>",
        "Logged in as <bdi>ann</bdi>",
        "Read notes",
        "Create and change notes",
        "Delete notes",
        "<code>whoami</code>",
    ):
        assert text in html

    assert html.count("Can change data") == 2 and "collections_write" not in html
    buttons = Page(html).all("button", name="decision")
    assert {button["value"] for button in buttons} == {"allow", "deny"}


@pytest.mark.parametrize(
    ("uri", "shown"),
    [("http://localhost:5/", "localhost:5"), ("x://bank.example/", "x://")],
)
def test_local_redirect_has_a_warning(client, ann, uri, shown):
    client.register(redirect_uris=[uri])
    html = ann.get(client.url(redirect_uri=None)).text
    assert f"a program on this device, at <strong>{shown}</strong>" in html


@pytest.mark.parametrize("config", [{"MCP_SCOPE_DESCRIPTIONS": {READ: "See <all>"}}])
def test_scopes_in_plain_words(app, client, ann):
    for n, scope in enumerate(["mail:send", "files:read", "routes:run_report:invoke"]):
        app.mcp.tool(f"t{n}", access=authenticated, scopes=scope)(lambda args, ctx: {})

    html = ann.get(client.url()).text

    for text in ("See &lt;all&gt;", "Mail send", "Read files", "Use “run report”"):
        assert text in html


def test_hidden_tools_are_not_named(app, client, ann, bob):
    def is_bob(ctx):
        return ctx.principal.id == "bob"

    app.mcp.tool("purge_all", access=is_bob, scopes=False)(lambda args, ctx: {})
    app.mcp.tool("peek_all", access=is_bob, scopes=READ)(lambda args, ctx: {})
    hers = ann.get(client.url()).text + ann.get("/mcp/connections").text
    his = bob.get(client.url()).text

    for name in ("purge_all", "peek_all"):
        assert (hers.count(name), his.count(name)) == (0, 1)


def test_unticked_scope_is_not_granted_by_a_broad_one(client, ann):
    ticked = [READ, DELETE, "collections:read", "collections:write"]
    code = query_of(ann.decide(client.url(), scope=ticked).location)["code"]
    tokens = client.exchange(code).json
    assert tokens["scope"].split() == [DELETE, READ]
    assert client.call(tokens, "notes_create", {"data": {}}).status_code == 403


@pytest.mark.parametrize("ticked", [[], [WRITE, "made:up"]])
def test_only_offered_scopes_are_granted(client, ann, ticked):
    code = query_of(ann.decide(client.url(scope=READ), scope=ticked).location)["code"]
    tokens = client.refresh(client.exchange(code).json, scope=READ).json
    assert client.whoami(tokens)["scopes"] == []


def test_denial_stores_nothing(client, ann, rows):
    before = rows()
    answer = query_of(ann.decide(client.url(), decision="deny").location)
    assert (answer["error"], "code" in answer) == ("access_denied", False)
    assert rows() == before


@pytest.mark.parametrize("method", ["none", "client_secret_post"])
@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"code_challenge": None, "code_challenge_method": None}, "invalid_request"),
        ({"code_challenge_method": None}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"code_challenge": CHALLENGE + "\n"}, "invalid_request"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"resource": [f"{ORIGIN}/mcp", f"{ORIGIN}/api"]}, "invalid_target"),
        ({"resource": "https://["}, "invalid_target"),
        ({"response_type": "token"}, "unsupported_response_type"),
    ],
)
def test_invalid_request_is_reported_to_the_client(client, ann, method, changes, error):
    """Every client needs PKCE with S256, and this server as its resource."""
    client.register(token_endpoint_auth_method=method)
    location = ann.get(client.url(**changes)).location
    assert location.startswith(CALLBACK)
    assert query_of(location)["error"] == error


def test_error_redirects_no_browser(client, ann):
    """Otherwise a link to this site could lead to any URL that someone registered."""
    url = client.url(response_type="phone us")
    response = ann.get(url, headers={"Sec-Fetch-Mode": "navigate"})
    assert (response.status_code, response.location) == (400, None)
    assert "phone us" not in response.text
    assert Page(response.text).all("a")[0]["href"].startswith(f"{CALLBACK}?error=")


@pytest.mark.parametrize(
    "changes",
    [
        {"redirect_uri": "https://other.example/callback"},
        {"redirect_uri": "https://other.example/callback", "response_type": "token"},
        {"redirect_uri": [CALLBACK, "https://other.example/callback"]},
        {"client_id": "unknown\x00"},
        {"client_id": None},
    ],
)
def test_untrusted_redirect_is_not_followed(client, ann, changes):
    response = ann.get(client.url(**changes))
    assert (response.status_code, response.location) == (400, None)
    assert "Nothing was shared" in response.text
    assert "other.example" not in response.text


def test_forged_consent(app, client, ann, bob, rows):
    """The form works only for its user, in its browser, for its request."""
    page = Page(ann.get(client.url(scope=READ)).text)
    form, before = page.consent(), rows()
    second_browser = Browser(app).log_in("ann")
    second_browser.get(client.url())

    for response in (
        ann.post(page.action, data=page.consent(csrf_token=None)),
        ann.post(page.action, data=page.consent(csrf_token="é.é.é")),
        ann.post(
            page.action, data=page.consent(csrf_token=ann.connections().csrf_token)
        ),
        ann.post(client.url(), data=form),
        ann.post(page.action, data=form, headers={"Origin": "https://other.example"}),
        ann.post(page.action, data=form, headers={"Sec-Fetch-Site": "same-site"}),
        bob.post(page.action, data=form),
        second_browser.post(page.action, data=form),
        Browser(app).post(page.action, data=form),
    ):
        assert (response.status_code, response.location) == (403, None)
        assert "othing changed" in response.text

    assert ann.post(page.action, data=page.consent(decision=None)).status_code == 400
    assert ann.get(client.url(**form)).status_code == 200
    assert rows() == before
    assert ann.post(page.action, data=form).status_code == 303


def test_markup_in_a_name_is_text(client, ann):
    client.register(client_name=MARKUP)
    client.connect(ann)

    for response in (
        ann.get(client.url(state=MARKUP)),
        ann.decide(client.url(state=MARKUP), {"Sec-Fetch-Mode": "navigate"}),
        ann.submit(name=MARKUP, days=1),
    ):
        page = Page(response.text)
        assert "&lt;script&gt;" in response.text
        assert page.all("script") == page.all("img") == []


def test_beside_csrf_protect_and_a_csp(app):
    """The app's policy stays, ours is added, and a new worker takes a client's POST."""
    client = Client(harden(app))
    assert client.register().status_code == 201
    ann = Browser(app).log_in()
    assert client.whoami(client.connect(ann))

    for path in (client.url(), "/mcp/connections", client.url(client_id="unknown")):
        headers = ann.get(path).headers
        policies = [STRICT_CSP, "frame-ancestors 'none'"]
        assert headers.getlist("Content-Security-Policy") == policies
        assert (headers["X-Frame-Options"], headers["Cache-Control"]) == (
            "DENY",
            "no-store",
        )


def test_connections_per_user_are_bounded(client, ann, bob, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)
    assert client.code(ann) and client.code(ann)
    client.register()
    assert ann.decide(client.url()).status_code == 409
    assert ann.submit(name="Script", days=1).status_code == 400
    assert client.connect(bob)


def test_another_apps_connections_do_not_count(tmp_path, dispose_engines, monkeypatch):
    """The user could neither see nor revoke them here."""
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)

    for origin in ("https://notes.example", "https://other.example"):
        app = create_site(f"sqlite:///{tmp_path}/db", MCP_PUBLIC_URL=f"{origin}/mcp")
        ann = Browser(app, origin).log_in()
        assert ann.submit(name="Script", days=1).status_code == 200


def test_templates_can_be_overridden(dispose_engines):
    app = create_site()
    app.jinja_loader = DictLoader(
        {"mcp/base.html": "Ours {% block content %}{% endblock %}"}
    )
    html = Browser(app).log_in().get("/mcp/connections").text
    assert html.startswith("Ours") and "Connected clients" in html
