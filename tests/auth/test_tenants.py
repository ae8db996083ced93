"""Which tenant a caller acts in, who is refused, and what ends when they leave."""

import gc
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import islice
from urllib.parse import urlsplit

import pytest
import sqlalchemy as sa
from flask import Flask, request
from flask_login import LoginManager
from marshmallow import fields
from mcp import MCPError
from werkzeug.test import EnvironBuilder

from flask_questpie_mcp import (
    ConfigurationError,
    Grant,
    Principal,
    QuestpieMCP,
    Workload,
    current_principal,
)
from flask_questpie_mcp.server import streams
from tests.cli.running import invoke
from tests.support.apps import OPEN, User, bare_app, make_app
from tests.support.issuer import Issuer, running
from tests.support.waiting import PATIENCE, eventually
from tests.support.wire import LEGACY, Wire, headers_for, message

from .tenant_site import (
    PLACES,
    USERS,
    TenantWire,
    create_site,
    fill,
    load_token,
    move,
    url_of,
)

pytestmark = pytest.mark.usefixtures("dispose_engines")
everywhere = pytest.mark.parametrize("place", PLACES)
in_urls = pytest.mark.parametrize("place", ["host", "path"])

NO_ACCESS = "You have no access to this organisation, or it doesn't exist."


@pytest.mark.parametrize(
    ("place", "token", "url", "tenant"),
    [
        ("principal", "ann@acme", "", "acme"),
        ("principal", "ann@globex", "", "globex"),
        ("principal", "bob", "", "initech"),
        ("host", "ann", "globex", "globex"),
        ("host", "ann@acme", "ACME", "acme"),
        ("path", "ann", "globex", "globex"),
        ("path", "ann@acme", "acme", "acme"),
    ],
)
def test_resolution(place, token, url, tenant):
    """The tenant is the URL's, the principal's or the only one, in hooks too."""
    app, seen = fill(create_site(place)), []
    app.before_request(lambda: seen.append(current_principal().tenant))
    assert TenantWire(app, token, url).value("where") == {"tenant": tenant}
    assert seen == [tenant]


def test_without_loader():
    """Without a loader, the tenant is whatever the principal says."""
    app, mcp = make_app()
    mcp.token_loader(load_token)
    mcp.tool("where", **OPEN)(lambda args, ctx: {"tenant": ctx.tenant})
    found = [Wire(app, each).value("where")["tenant"] for each in ("a@b", "a", None)]
    assert found == ["b", None, None]


@in_urls
def test_anonymous_has_none(place):
    """A URL alone puts nobody in a tenant."""
    app = fill(create_site(place, MCP_ALLOW_ANONYMOUS=True))
    TenantWire(app, "ann").value("invoices_create", {"data": {"title": "Anvils"}})
    assert TenantWire(app, None).value("invoices_list")["docs"] == []


@pytest.mark.parametrize(
    ("place", "token", "url", "text"),
    [
        ("principal", "ann", "", "No organisation is chosen."),
        ("principal", "eve", "", "No organisation is chosen."),
        ("principal", "ann@initech", "", NO_ACCESS),
        ("principal", "ann@nowhere", "", NO_ACCESS),
        ("host", "ann@acme", "globex", NO_ACCESS),
        ("host", "bob", "acme", NO_ACCESS),
        ("path", "ann@acme", "globex", NO_ACCESS),
        ("path", "ann", "Acme", NO_ACCESS),
        ("path", "ann", "a%22%0D%0Ab%00%FF", NO_ACCESS),
    ],
)
def test_refusals(place, token, url, text):
    """A wrong, forged or missing tenant gets 401, and is told why."""
    wire = TenantWire(fill(create_site(place)), token, url)
    code, said = wire.error("where")
    assert (wire.response.status_code, code) == (401, "access_denied")
    assert said.startswith(text)
    assert 'error="invalid_token"' in wire.response.headers["WWW-Authenticate"]


@pytest.mark.parametrize(
    "host", ["example.com", "a.acme.example.com", "acme.other.com"]
)
def test_host_without_tenant(host):
    """Another host serves no tenant, not even the token's, and names the right URL."""
    wire = Wire(fill(create_site("host")), "ann@acme")
    assert (
        PLACES["host"][0]
        in wire.send("ping", headers={"Host": host})["error"]["message"]
    )
    assert wire.response.status_code == 404


def test_origin_of_another_tenant():
    """One tenant's page may not call another's endpoint."""
    wire = TenantWire(fill(create_site("host")), "ann")

    for tenant, status in [("acme", 200), ("globex", 403)]:
        wire.send("tools/list", headers={"Origin": f"https://{tenant}.example.com"})
        assert wire.response.status_code == status


@in_urls
def test_login_and_ordinary_views(place):
    """A cookie's caller, and ``mcp.context()`` in a view, get the URL's tenant."""
    app = fill(create_site(place))
    app.mcp.principal_loader(lambda: Principal("ann"))
    app.get("/o/<org>/page")(lambda org: app.mcp.context().tenant)
    assert TenantWire(app, None, "globex").value("where") == {"tenant": "globex"}

    def page(org):
        return app.test_client().get(f"/o/{org}/page", f"https://{org}.example.com")

    assert page("globex").text == "globex"
    assert page("initech").status_code == 403


@in_urls
def test_jwt_audience(place):
    """A JWT counts only at the tenant whose URL is its audience."""
    with running(Issuer()) as issuer:
        url, path = PLACES[place]
        app, mcp = bare_app(
            MCP_OAUTH_ISSUER=issuer.url, MCP_PUBLIC_URL=url, MCP_URL_PATH=path
        )
        mcp.tenant_loader(lambda principal: {"acme": "Acme", "globex": "Globex"})
        mcp.tool("where", **USERS)(lambda args, ctx: {"tenant": ctx.tenant})
        token = issuer.token(aud=url_of(app, "acme"))
        assert TenantWire(app, token).value("where") == {"tenant": "acme"}
        assert TenantWire(app, token, "globex").error("where")[0] == "access_denied"


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("https://app-<tenant>.example.com/mcp", "/mcp"),
        ("https://<org>.example.com/mcp", "/mcp"),
        ("https://example.<tenant>/mcp", "/mcp"),
        ("https://example.com/<tenant>/mcp", "/mcp"),
        ("https://example.com/mcp?o=<tenant>", "/mcp"),
        ("https://<tenant>.example.com/<tenant>/mcp", "/<tenant>/mcp"),
        ("https://<tenant>.example.com/mcp", "/<tenant>/mcp"),
        ("https://example.com/o-<tenant>/mcp", "/o-<tenant>/mcp"),
        (None, "/<tenant>/mcp"),
    ],
)
def test_misplaced(url, path):
    """``<tenant>`` is one whole label or segment, and an error shows where it goes."""
    with pytest.raises(ConfigurationError, match="/o/<tenant>/mcp"):
        bare_app(MCP_PUBLIC_URL=url, MCP_URL_PATH=path)


def test_url_needs_loader():
    """Without a loader, anyone could name any tenant."""
    app, mcp = bare_app(MCP_PUBLIC_URL=PLACES["host"][0])

    with pytest.raises(ConfigurationError, match="tenant_loader"):
        mcp.scopes(app)


@pytest.mark.parametrize("listed", [["acme"], {1: "Acme"}, {"": "Acme"}, None])
def test_bad_loader(listed):
    """A loader that returns anything but names by string lets nobody in."""
    app, mcp = make_app()
    mcp.tenant_loader(lambda user: listed)
    mcp.principal_loader(lambda: Principal("ann"))

    with app.test_request_context(), pytest.raises(ConfigurationError, match="dict"):
        mcp.context()


@pytest.mark.parametrize("tenant", [7, "", b"acme"])
def test_tenant_is_text(tenant):
    """A principal's tenant is a string that is not empty."""
    with pytest.raises(ConfigurationError, match="tenant must be a string"):
        Principal("ann", tenant=tenant)


ROUTED = {
    "plain": ("host", {}, "/list", {}),
    "subdomain": (
        "host",
        {"subdomain_matching": True},
        "/list",
        {"subdomain": "<org>"},
    ),
    "host": (
        "host",
        {"host_matching": True, "static_host": "example.com"},
        "/list",
        {"host": "<org>"},
    ),
    "path": ("path", {}, "/o/<org>/list", {}),
}


@pytest.mark.parametrize("routed", ROUTED)
def test_route_tools(routed):
    """A route runs on the tenant's host and under its path, which no agent chooses."""
    place, matching, rule, options = ROUTED[routed]
    app = Flask("books", **matching)
    app.config.update(
        MCP_PUBLIC_URL=PLACES[place][0],
        MCP_URL_PATH=PLACES[place][1],
        MCP_ROUTES={"listing": ["execute"]},
        SERVER_NAME="example.com" if routed == "subdomain" else None,
    )
    mcp = QuestpieMCP(app)
    mcp.token_loader(load_token)
    mcp.tenant_loader(lambda user: {"acme": "Acme", "globex": "Globex"})

    @app.get(rule, **options)
    @mcp.expose(**USERS)
    def listing(org=None):
        return {"url": request.url}

    expected = {"url": url_of(app, "globex").replace("/mcp", "/list")}
    wire = TenantWire(app, "ann", "globex")
    assert wire.value("listing") == expected
    assert wire.tools()["listing"]["inputSchema"]["properties"] == {}
    assert wire.error("listing", {"org": "acme"})[0] == "invalid_input"
    ran = invoke(app, "call", "listing", "--user", "ann", "--tenant", "globex")
    assert expected["url"] in ran.out


@everywhere
@pytest.mark.parametrize("named", [None, "initech"])
def test_workloads(place, named):
    """A job's hooks, views and batches run at its principal's tenant's URL."""
    opts_in = {"workload": {"capabilities": ["books"]}}
    app = create_site(
        place,
        MCP_ROUTES={"listing": ["execute"]},
        MCP_COLLECTIONS={"invoices": {"operations": ["create"], **opts_in}},
    )
    urls, events = [], []
    app.before_request(lambda: urls.append(request.url))

    @app.get("/list")
    @app.mcp.expose(**USERS, **opts_in)
    def listing():
        return {}

    workload = Workload(
        envelope=None,
        authorize=lambda request: Grant(None),
        bind=lambda grant, tool: Principal("bob", tenant=named),
        audit=events.append,
    )
    server = app.mcp.workload_server(fill(app), workload)

    def call(name, **arguments):
        params = {"name": name, "arguments": arguments}
        return server.handle(message("tools/call", params))

    assert not call("listing")["result"].get("isError")
    url = url_of(app, "initech")
    assert urls == [url, f"https://{urlsplit(url).netloc}/list"]
    step = {"collection": "invoices", "operation": "create", "data": {"title": "A"}}
    assert not call("collections_write", steps=[step])["result"].get("isError")

    move(app, "bob", "initech")
    del urls[:], events[:]
    assert "unknown" in call("listing")["error"]["message"]
    assert (urls, [each.reason for each in events]) == ([], ["user"])


@in_urls
def test_links_of_callers_without_a_tenant(place):
    """An anonymous caller's link is where it called, and maintenance's works too."""
    config = {"MCP_COLLECTIONS": {"invoices": ["list", "export"]}}
    app = fill(create_site(place, access=True, MCP_ALLOW_ANONYMOUS=True, **config))
    ran = invoke(app, "call", "invoices_export", "--trusted-maintenance")

    for tenant, link in [
        ("acme", TenantWire(app, None).value("invoices_export")),
        ("no-tenant", json.loads(ran.out)),
    ]:
        assert link["url"].startswith(f"{url_of(app, tenant)}/files/")
        assert '"id","title"' in app.test_client().get(link["url"], buffered=True).text


@everywhere
def test_test_client(place):
    """The test client calls its principal's tenant, or their only one."""
    app = fill(create_site(place))

    def where(*args, **options):
        client = app.mcp.test_client(app, Principal(*args, **options))
        return client.call_tool("where").structured_content["tenant"]

    assert (where("ann", tenant="globex"), where("bob")) == ("globex", "initech")

    with pytest.raises(MCPError, match="No organisation is chosen"):
        where("ann")


@everywhere
def test_commands(place):
    """``--tenant`` chooses among the user's, and is needed if they have several."""
    app = fill(create_site(place))

    def call(*options):
        return invoke(app, "call", "where", *options)

    assert "globex" in call("--user", "ann", "--tenant", "globex").out
    assert "initech" in call("--user", "bob").out

    for options in (
        ["--user", "ann"],
        ["--user", "ann", "--tenant", "initech"],
        ["--trusted-maintenance", "--tenant", "acme"],
    ):
        refused = call(*options)
        assert refused.code != 0 and "--tenant" in refused.err


@everywhere
def test_commands_name_the_choices(place):
    """Without ``--tenant``, the error lists the user's tenants, if they have any."""
    app = fill(create_site(place))
    listed = invoke(app, "tools", "--user", "ann").err
    assert "acme (Acme Ltd)" in listed and "globex (Globex Ltd)" in listed
    assert "initech" not in listed
    assert "lists no tenant" in invoke(app, "tools", "--user", "eve").err


@in_urls
def test_config_command(place):
    """A client's settings have one tenant's URL."""
    app = fill(create_site(place))
    assert "--tenant" in invoke(app, "config", "cursor", "--http").err
    ran = invoke(app, "config", "cursor", "--http", "--tenant", "acme")
    assert url_of(app, "acme") in ran.out


def test_sessions():
    """A legacy session is unknown in the user's other tenant."""
    app = fill(create_site(MCP_STORAGE_URI="memory://"))
    info = {"name": "desk", "version": "1"}
    acme, globex = (Wire(app, f"ann@{t}", version=LEGACY) for t in ("acme", "globex"))
    hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": info}
    acme.result("initialize", hello)
    session = {"Mcp-Session-Id": acme.response.headers["Mcp-Session-Id"]}

    for wire, status in [(acme, 200), (globex, 404)]:
        wire.send("tools/list", headers=session)
        assert wire.response.status_code == status


def test_answers():
    """The state of a question is not valid in the user's other tenant."""
    app = fill(create_site())
    schema = {"sure": fields.Boolean()}
    app.mcp.tool("ask", **USERS)(lambda args, ctx: ctx.ask("q", "Sure?", schema).data)
    acme, globex = (
        Wire(app, f"ann@{tenant}", capabilities={"elicitation": {"form": {}}})
        for tenant in ("acme", "globex")
    )
    again = {
        "name": "ask",
        "requestState": acme.call("ask")["requestState"],
        "inputResponses": {"q": {"action": "accept", "content": {"sure": True}}},
    }
    assert "not valid" in globex.send("tools/call", again)["error"]["message"]
    assert acme.result("tools/call", again)["structuredContent"] == {"sure": True}


def listen(app, token=None):
    sent = message(
        "subscriptions/listen", {"notifications": {"toolsListChanged": True}}
    )
    headers = headers_for(sent) | Wire(app, token).headers
    return app.test_client().post("/mcp", json=sent, headers=headers, multithread=True)


@pytest.mark.parametrize("joins", [None, "acme"])
def test_leaving_ends_stream(monkeypatch, joins):
    """An idle stream ends, even if the user's only tenant is now another."""
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.001)
    app = fill(create_site(MCP_STORAGE_URI="memory://"))

    with listen(app, "bob") as response:
        chunks = iter(response.response)
        assert b'"result"' not in b"".join(islice(chunks, 5))
        move(app, "bob", "initech", joins)
        assert b'"result"' in b"".join(islice(chunks, 5))


def test_stream_of_a_request_loader(monkeypatch):
    """With no loader by id, a stream still lasts just as long as its membership."""
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.001)
    app, mcp = bare_app(SECRET_KEY="test", MCP_STORAGE_URI="memory://")
    ann = User("ann")
    ann.orgs = {"acme": "Acme"}
    LoginManager(app).request_loader(lambda request: ann)
    mcp.tenant_loader(lambda user: user.orgs)

    with listen(app) as response:
        chunks = iter(response.response)
        assert [*islice(chunks, 1, 4)] == [b":\n\n"] * 3
        ann.orgs = {"globex": "Globex"}
        assert b'"result"' in b"".join(islice(chunks, 5))


def test_idle_streams_take_turns(monkeypatch):
    """However many are checked, only two at a time can hold a database connection."""
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.001)
    app, mcp = bare_app(MCP_STORAGE_URI="memory://")
    mcp.token_loader(load_token)
    slow, loading, answered = set(), [], threading.Event()

    @mcp.tenant_loader
    def load_tenants(principal):
        loading.append(principal.id)

        if principal.id in slow:
            answered.wait(PATIENCE)

        return {"acme": "Acme"}

    with (
        listen(app, "ann") as ann,
        listen(app, "bob") as bob,
        listen(app, "eve") as eve,
        ThreadPoolExecutor() as pool,
    ):
        loading.clear()
        slow.update(["ann", "bob"])

        try:
            for each in (ann, bob):
                pool.submit(list, islice(each.response, 2))

            eventually(lambda: len(loading) == 2)
            assert [*islice(eve.response, 1, 2)] == [b":\n\n"]
            assert sorted(loading) == ["ann", "bob"]
        finally:
            answered.set()


@everywhere
def test_leaving_ends_tasks(place, tmp_path):
    """Running and waiting tasks fail, and stay out of the user's next tenant."""
    app = create_site(
        place,
        f"sqlite:///{tmp_path}/db",
        MCP_TASK_TOOLS=True,
        MCP_MAX_TASK_WORKERS=1,
        MCP_TASK_LEASE_MS=2000,
    )
    runs = []

    @app.mcp.tool(**USERS, task=True, timeout_ms=PATIENCE * 2000)
    def job(args, ctx):
        runs.append(ctx.tenant)
        ctx.signal.wait(PATIENCE * 2)

    def endings():
        with app.app_context():
            ended = sa.text("SELECT outcome FROM mcp_tasks WHERE slot IS NULL")
            return len(rows := app.db.session.scalars(ended).all()) == 2 and rows

    wire = TenantWire(fill(app), "bob", "initech")
    wire.call("job"), wire.call("job")
    eventually(lambda: runs)
    move(app, "bob", "initech", "acme")
    assert all("access_denied" in each for each in eventually(endings))
    assert runs == ["initech"]


@pytest.mark.integration
def test_ten_thousand():
    """Serving many tenants leaves nothing behind for each."""
    app, mcp = bare_app(MCP_PUBLIC_URL=PLACES["host"][0], MCP_INLINE=True)
    mcp.token_loader(load_token)
    mcp.tenant_loader(lambda principal: {principal.tenant: "Org"})
    mcp.tool("where", **USERS)(lambda args, ctx: {"tenant": ctx.tenant})
    sent = message("tools/call", {"name": "where"})
    body = json.dumps(sent).encode()
    usual = EnvironBuilder(
        method="POST", json=sent, headers=headers_for(sent)
    ).get_environ()

    def serve(numbers):
        for n in numbers:
            own = urlsplit(url_of(app, f"org{n}"))
            environ = usual | {
                "HTTP_HOST": own.netloc,
                "PATH_INFO": own.path,
                "HTTP_AUTHORIZATION": "Bearer ann",
                "CONTENT_LENGTH": str(len(body)),
                "wsgi.input": BytesIO(body),
            }
            assert b'"org%d"' % n in b"".join(app(environ, lambda *args: None))

        gc.collect()
        return sys.getallocatedblocks()

    before = serve(range(500))
    assert serve(range(500, 10_000)) - before < 2000
