"""Sign-in to one of several organisations."""

import asyncio
import contextlib
import re
from types import SimpleNamespace
from urllib.parse import urljoin, urlsplit

import httpx2
import pytest
import sqlalchemy as sa
from flask import abort, request, session
from flask_wtf import CSRFProtect
from mcp import Client as OfficialClient
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

from flask_questpie_mcp import current_principal
from flask_questpie_mcp.catalog import Catalog
from flask_questpie_mcp.db import tables
from tests.auth.oauth.test_sign_in import Desk
from tests.auth.tenant_site import (
    PLACES,
    USERS,
    TenantWire,
    create_site,
    fill,
    move,
    run_recipes,
    url_of,
)
from tests.cli.running import invoke
from tests.support import apps
from tests.support.relay import relay
from tests.support.servers import serve

from . import flows
from .flows import CALLBACK, Page, query_of

pytestmark = pytest.mark.usefixtures("dispose_engines")
everywhere = pytest.mark.parametrize("place", PLACES)
in_urls = pytest.mark.parametrize("place", ["host", "path"])


class AtTenant:
    """Sends an agent's or a browser's requests for ``/mcp`` to a tenant's URL."""

    def __init__(self, app, tenant):
        url = urlsplit(url_of(app, tenant))
        super().__init__(app, f"{url.scheme}://{url.netloc}")
        self.path = url.path

    def open(self, method, url, **options):
        url = self.path + url[4:] if url.startswith("/mcp") else url
        return super().open(method, url, **options)


class Browser(AtTenant, flows.Browser):
    pass


class Client(AtTenant, flows.Client):
    pass


def sign_in_site(place, database="sqlite://", **config):
    return fill(create_site(place, database, MCP_SIGN_IN=True, **config))


def connect(app, tenant, user="ann"):
    """Return a new client and its tokens."""
    client, browser = Client(app, tenant), Browser(app, tenant).log_in(user)
    client.register()
    answer = browser.decide(client.url(resource=url_of(app, tenant)), tenant=tenant)
    return client, client.exchange(query_of(answer.location)["code"]).json


def where(app, tokens, tenant):
    """Return a token's tenant at this tenant's URL, or ``None`` for a 401."""
    wire = TenantWire(app, tokens["access_token"], tenant)
    reply = wire.send("tools/call", {"name": "where"})

    if wire.response.status_code != 401:
        return reply["result"]["structuredContent"]["tenant"]


class Loopback(httpx2.AsyncHTTPTransport):
    """Reaches ``*.localhost``, which not every resolver knows."""

    async def handle_async_request(self, request):
        url = request.url.copy_with(host="127.0.0.1")
        sent = httpx2.Request(
            request.method, url, headers=request.headers, content=await request.aread()
        )
        return await super().handle_async_request(sent)


def loopback_client(**options):
    return httpx2.AsyncClient(transport=Loopback(), trust_env=False, **options)


class Ann(Desk):
    """Logs in, and picks Globex if she is given a choice."""

    async def open(self, url):
        async with loopback_client() as browser:
            login = await browser.get(url, follow_redirects=True)
            shown = await browser.post(
                login.url, data={"name": "ann"}, follow_redirects=True
            )
            assert "Globex Ltd" in shown.text and "tenant&gt;" not in shown.text
            page = Page(shown.text)
            self.choices = [
                a["value"] for a in page.all("input", type="radio", name="tenant")
            ]
            form = page.consent(tenant="globex" if self.choices else None)
            answer = await browser.post(urljoin(url, page.action), data=form)

        self.callback = query_of(answer.headers["Location"])

    async def come_back(self):
        return AuthorizationCodeResult(**self.callback)


async def call_twice(url, user):
    """Return the tenant before and after a refresh."""
    metadata, found = OAuthClientMetadata(redirect_uris=[CALLBACK]), []
    auth = OAuthClientProvider(url, metadata, user, user.open, user.come_back)

    async with (
        loopback_client(auth=auth, timeout=60) as http,
        OfficialClient(streamable_http_client(url, http_client=http)) as client,
    ):
        for _ in range(2):
            result = await client.call_tool("where", {})
            found.append(
                (result.structured_content["tenant"], user.tokens.access_token)
            )
            auth.context.token_expiry_time = 1

    return found


@pytest.mark.integration
@everywhere
def test_official_client_on_two_workers(place, tmp_path):
    """It goes from a bare URL to a call and a refresh, changing worker at each step."""
    database = f"sqlite:///{tmp_path}/db"
    sign_in_site(place, database)
    workers, ann = [SimpleNamespace(), SimpleNamespace()], Ann()

    with relay(*workers) as front, contextlib.ExitStack() as stack:
        host = f"localhost:{urlsplit(front.url).port}"
        url = PLACES[place][0].replace("example.com", host).replace("https", "http")

        for worker in workers:
            server = serve(
                f"tests.auth.tenant_site:create_worker({place!r})",
                env={"DATABASE": database, "URL": url},
                options=["--keep-alive=0"],
            )
            worker.port = stack.enter_context(server).port

        first, second = asyncio.run(call_twice(url.replace("<tenant>", "globex"), ann))

    assert first[0] == second[0] == "globex" and first[1] != second[1]
    assert ann.choices == (["acme", "globex"] if place == "principal" else [])


@in_urls
@pytest.mark.parametrize("prefix", ["", "/books"])
def test_discovery(place, prefix):
    """Each tenant is a resource with an issuer of its own, under a prefix too."""
    template = PLACES[place][0].replace(".com", f".com{prefix}")
    app = sign_in_site(place, MCP_PUBLIC_URL=template)
    url = url_of(app, "acme")
    root = url.partition(".com")[0] + ".com" + prefix

    def request(url, method="GET"):
        path = url.removeprefix(root)
        return app.test_client().open(path, root, method=method, json={})

    challenge = request(url, "DELETE").www_authenticate
    resource = request(challenge["resource_metadata"]).json
    [issuer] = resource["authorization_servers"]
    assert (resource["resource"], issuer) == (url, url.removesuffix("/mcp"))
    server = request(
        f"{issuer}/.well-known/openid-configuration"
        if prefix
        else f"{root}/.well-known/oauth-authorization-server{urlsplit(issuer).path}"
    ).json
    assert (server["issuer"], server["token_endpoint"]) == (
        issuer,
        f"{url}/oauth/token",
    )


@in_urls
def test_grant_stays_at_its_url(place):
    """Another tenant's URL refuses a token, and doesn't end its connection."""
    app = sign_in_site(place)
    client, tokens = connect(app, "acme")
    other = Client(app, "globex")
    other.id = client.id
    assert where(app, tokens, "globex") is None
    assert other.refresh(tokens).json["error"] == "invalid_grant"
    assert where(app, client.refresh(tokens).json, "acme") == "acme"
    asked = client.url(resource=url_of(app, "globex"))
    refused = Browser(app, "acme").log_in().get(asked)
    assert query_of(refused.location)["error"] == "invalid_target"


@in_urls
def test_unknown_looks_like_foreign(place):
    """Nothing shows whether a tenant that the user isn't in exists."""
    app = sign_in_site(place)
    client, tokens = connect(app, "acme")

    def replies(tenant):
        agent, browser = Client(app, tenant), Browser(app, tenant).log_in()
        agent.id = client.id
        responses = [
            agent.call(tokens, "where"),
            agent.call("ann", "where"),
            agent.refresh(tokens),
            agent.get(f"/.well-known/oauth-protected-resource{agent.path}"),
            browser.get(agent.url()),
            browser.get("/mcp/connections"),
        ]
        assert [each.status_code for each in responses] == [
            401,
            401,
            400,
            200,
            403,
            403,
        ]
        text = str([(r.text, r.headers.get("WWW-Authenticate")) for r in responses])
        return re.sub(r'"id":\d+|[\w.-]{32,}', "", text.replace(tenant, ""))

    assert replies("initech") == replies("nowhere")


@everywhere
def test_leaving_ends_connection(place):
    """It stays ended when the user comes back, and their other one goes on."""
    app = sign_in_site(place)
    (client, acme), (_, globex) = connect(app, "acme"), connect(app, "globex")
    move(app, "ann", "acme")
    assert where(app, acme, "acme") is None
    move(app, "ann", "acme", "acme")
    assert where(app, acme, "acme") is None
    assert client.refresh(acme).json["error"] == "invalid_grant"
    assert where(app, globex, "globex") == "globex"


@everywhere
def test_one_catalog_pool_and_indexed_read(place, monkeypatch):
    """Among ten thousand tenants, a token costs one query beside the app's loaders."""
    monkeypatch.setattr("flask_questpie_mcp.signin.tokens._LAST_USED_PRECISION", 10**12)
    app, statements = sign_in_site(place), []
    own = {tenant: connect(app, tenant)[1] for tenant in ("acme", "globex")}
    where(app, own["acme"], "acme")
    monkeypatch.setattr(Catalog, "__init__", None)
    where(app, own["globex"], "globex")

    with app.app_context(), (engine := app.db.engine).begin() as connection:
        for table, keys in [
            (tables.connections, ["id", "tenant", "tenant_key"]),
            (tables.tokens, ["id", "connection_id"]),
        ]:
            row = dict(connection.execute(table.select()).first()._mapping)
            rows = [row | dict.fromkeys(keys, f"org{n}") for n in range(10_000)]
            connection.execute(table.insert(), rows)

        connection.exec_driver_sql("ANALYZE")

    @sa.event.listens_for(engine, "before_cursor_execute")
    def record(connection, cursor, sql, parameters, *others):
        statements.append((sql, parameters))

    for tenant, tokens in own.items():
        statements.clear()
        assert where(app, tokens, tenant) == tenant
        (sql, parameters), (loader, _) = statements
        assert "FROM membership" in loader

    with engine.connect() as connection:
        plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", parameters)
        assert all(row.detail.endswith("(id=?)") for row in plan)


@in_urls
def test_check(place):
    """``flask mcp check`` finds discovery and the endpoint at a tenant's URL."""
    app = sign_in_site(place)
    ran = invoke(app, "check", "--user", "ann", "--tenant", "acme")
    assert ran.code == 0 and "hook" not in ran.out, ran.out


def test_check_logs_no_refusal_of_the_users_that_it_tries(caplog):
    app = sign_in_site("path")
    connect(app, "acme")
    assert invoke(app, "check").code == 0 and "Refused" not in caplog.text
    assert invoke(app, "check", "--user", "ann", "--tenant", "nowhere").code == 1
    assert "the tenant loader doesn't list 'nowhere'" in caplog.text


@in_urls
def test_connections_page_names_its_tenant(place):
    """It leaves out the user's other connections, which must not look revoked."""
    page = Browser(sign_in_site(place), "globex").log_in("ann").get("/mcp/connections")
    assert "This page is for <b><bdi>Globex Ltd" in page.text


def test_check_with_hook():
    """A hook that knows only the real tenants is a warning, and no error."""
    app = sign_in_site("host")
    app.before_request(lambda: None if "acme." in request.host else abort(404))
    ran = invoke(app, "check")
    assert ran.code == 0 and "made-up tenant" in ran.out, ran.out


@pytest.mark.parametrize(
    ("chosen", "hook", "seen"),
    [("acme", False, "acme"), ("globex", False, None), ("globex", True, "globex")],
)
def test_tenant_in_the_session(caplog, chosen, hook, seen):
    """A view reads the chosen tenant from the session, and never the login's other."""
    app = create_site(MCP_SIGN_IN=True, MCP_ROUTES=["current"])

    @app.get("/current")
    @app.mcp.expose(**USERS)
    def current():
        return {"org": session.setdefault("org", "acme")}

    if hook:
        run_recipes(app, "def enter_tenant")

    client, ann = Client(fill(app), chosen), Browser(app, chosen).log_in()

    @sa.event.listens_for(app.db.session, "after_begin")
    def read_for_the_loaders(*args):
        """The manual's recipes do this, before there is a principal."""
        return current_principal() or session.get("org")

    ann.get("/current")
    client.register()
    answer = ann.decide(client.url(resource=url_of(app, chosen)), tenant=chosen)
    tokens = client.exchange(query_of(answer.location)["code"]).json
    agent = TenantWire(app, tokens["access_token"])

    if seen:
        assert agent.value("current") == {"org": seen}
    else:
        assert agent.error("current")[0] == "internal"
        assert "session['org'] names another of the user's tenants" in caplog.text

    assert ann.get("/current").json == {"org": "acme"}


def test_admins_page(monkeypatch):
    """The manual's page lists and ends one tenant's connections, and no other's."""
    app = create_site(MCP_SIGN_IN=True)
    CSRFProtect(app).exempt(app.view_functions["login"])
    run_recipes(app, "def agents")
    monkeypatch.setattr(apps.User, "is_admin_of", lambda _, o: o == "acme", False)
    (client, acme), (_, globex) = connect(fill(app), "acme"), connect(app, "globex")
    client.call(acme, "invoices_create", {"data": {"title": "Anvils"}})
    ann, url = Browser(app, "acme").log_in(), "/admin/acme/agents"
    shown = ann.get(url).text
    assert "invoices_create" in shown
    assert ann.get("/admin/globex/agents").status_code == 404
    [button] = Page(shown).all("button")

    with app.app_context():
        [foreign] = app.mcp.connections(tenant="globex")

    for id in ("", foreign.id, button["value"]):
        assert where(app, acme, "acme") == "acme"
        form = {"id": id, "csrf_token": Page(shown).csrf_token}
        assert ann.post(url, data=form, headers={"Referer": ann.origin}).location

    assert (where(app, acme, "acme"), where(app, globex, "globex")) == (None, "globex")
