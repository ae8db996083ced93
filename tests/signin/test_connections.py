"""The connections page, personal tokens and revocation."""

import re
from itertools import islice

import pytest
from marshmallow import fields

from flask_questpie_mcp import Principal
from flask_questpie_mcp.server import streams
from flask_questpie_mcp.server.endpoint import endpoint_of
from tests.support.wire import LEGACY, headers_for, message

from .flows import Browser, Client, Page
from .site import ORIGIN, READ, WRITE, create_site

TOKEN = re.compile(r"qmcp_access_[\w-]+")


def test_page_lists_own_connections(client, ann, bob):
    """A pending code is not yet a connection."""
    client.code(ann)
    assert "No client is connected yet" in ann.get("/mcp/connections").text
    tokens = client.connect(ann, scope=READ)
    assert "Never used" in ann.get("/mcp/connections").text
    client.whoami(tokens)
    html = ann.get("/mcp/connections").text

    for text in (
        "Desk",
        "client.example",
        "Read notes</li>",
        "just now",
        f"{ORIGIN}/mcp",
    ):
        assert text in html

    assert bob.connections().connection_ids == []


def test_revoking(client, ann, bob, rows):
    tokens, kept = client.connect(ann, scope=READ), client.connect(bob)
    (id,), before = ann.connections().connection_ids, rows()
    assert bob.submit(revoke=id).status_code == 404
    assert ann.submit(revoke="\x00").status_code == 404
    assert (
        ann.submit(revoke=id, csrf_token=bob.connections().csrf_token).status_code
        == 403
    )
    assert rows() == before

    assert "Access revoked" in ann.get(ann.submit(revoke=id).location).text
    assert client.whoami(tokens) is None
    assert client.refresh(tokens).status_code == 400
    assert client.whoami(kept)


@pytest.mark.parametrize("config", [{"MCP_AUDIT": True}])
def test_page_shows_own_activity(client, ann, bob):
    client.call(client.connect(ann), "notes_create", {"data": {"text": "secret"}})
    activity = ann.get("/mcp/connections").text.partition("Recent activity")[2]
    assert all(
        text in activity for text in ("notes_create", "Desk", "notes #1", "Done")
    )
    assert "secret" not in activity
    assert "Nothing has been changed yet" in bob.get("/mcp/connections").text


@pytest.mark.parametrize("config", [{"MCP_AUDIT": True}])
def test_activity_is_paged_and_by_connection(client, ann):
    (personal,) = TOKEN.findall(ann.submit(name="Script", days=7, scope=WRITE).text)
    client.call(personal, "notes_update", {"id": 9, "data": {"text": "a"}})
    tokens = client.connect(ann)

    for _ in range(25):
        client.call(tokens, "notes_create", {"data": {}})

    def read(url):
        html = ann.get(url).text
        older = Page(html).all("a", rel="next")
        return html + "".join(read(each["href"]) for each in older)

    everything = read("/mcp/connections")
    assert re.findall(r"notes #(\d+)", everything) == [str(25 - n) for n in range(25)]
    assert everything.count("Tried to change notes") == 1
    own = read(f"/mcp/connections?connection={ann.connections().connection_ids[0]}")
    assert own.count("Added 1 record to notes") == 25 and "Tried" not in own


def test_repeated_token_form(client, ann, advance):
    """It makes one token, which a double click still shows. A revoked one stays so."""
    form = {"name": "Script", "days": 7, "csrf_token": ann.connections().csrf_token}
    (token,) = TOKEN.findall(ann.submit(**form).text)
    assert TOKEN.findall(ann.submit(**form).text) == [token]

    advance(61)
    late = ann.submit(**form).text
    assert "already created" in late and token not in late

    (id,) = ann.connections().connection_ids
    ann.submit(revoke=id)
    assert "not been created again" in ann.submit(**form).text
    assert ann.connections().connection_ids == [] and client.whoami(token) is None


def test_repeated_revocation(client, ann):
    """It is announced once, and doesn't end a connection that was made since."""
    client.connect(ann)
    (id,) = ann.connections().connection_ids
    location = ann.submit(revoke=id).location
    assert ["Access revoked" in ann.get(location).text for _ in "12"] == [True, False]
    tokens = client.connect(ann)
    assert "That connection is gone" in ann.submit(revoke=id).text
    assert client.whoami(tokens)


def test_busy_database_says_that_nothing_was_revoked(tmp_path, dispose_engines):
    app = create_site(f"sqlite:///{tmp_path}/db?timeout=0")
    client, ann = Client(app), Browser(app).log_in()
    client.register()
    client.connect(ann)

    with app.app_context():
        engine = app.db.engine

    with engine.connect() as holder:
        holder.exec_driver_sql("BEGIN IMMEDIATE")
        response = ann.submit(revoke=ann.connections().connection_ids[0])

    assert (response.status_code, "still has access" in response.text) == (503, True)
    assert Page(response.text).all("a", href="/mcp/connections")


@pytest.mark.parametrize("config", [{"MCP_AUDIT": True}])
def test_activity_names_clients_that_are_not_listed(app, client, ann):
    app.mcp.token_loader(lambda _: Principal("ann", scopes=WRITE, client_id="backup"))
    (personal,) = TOKEN.findall(ann.submit(name="Script", days=7, scope=WRITE).text)

    for token in (client.connect(ann), personal, "the-apps-own"):
        client.call(token, "notes_create", {"data": {"text": "a"}})

    app.mcp.revoke_connections("ann")
    html = ann.get("/mcp/connections").text

    for name in (
        "Desk (no longer connected)",
        "A personal token (no longer valid)",
        "backup",
    ):
        assert f"<bdi>{name}</bdi>" in html


def test_personal_token(client, ann, advance, rows):
    """It is shown once, has its scopes, and expires. A reload makes no second one."""
    form = {"name": "Script", "days": 7, "scope": [READ, WRITE]}
    (token,) = TOKEN.findall(ann.submit(**form).text)
    assert client.whoami(token)["scopes"] == [READ, WRITE]
    assert token not in ann.get("/mcp/connections").text + str(rows())
    assert "already have a token" in ann.submit(**form).text
    advance(7 * 86_400 + 1)
    assert client.whoami(token) is None
    assert ann.connections().connection_ids == []


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"name": " \x00"}, 400),
        ({"days": 366}, 400),
        ({"days": 0}, 400),
        ({"days": "never"}, 400),
        ({"scope": "made:up"}, 400),
        ({"csrf_token": None}, 403),
    ],
)
def test_invalid_personal_token(ann, rows, changes, status):
    response = ann.submit(**{"name": "Script", "days": 7, "scope": WRITE} | changes)
    assert response.status_code == status
    assert rows()["mcp_tokens"] == []

    if status == 400:
        assert Page(response.text).all("p", role="alert")


@pytest.mark.parametrize("spelling", ["user", "id", "principal"])
def test_revoke_connections(app, client, ann, bob, spelling):
    """It ends grants, personal tokens and pending codes, of that user only."""
    tokens, code, kept = client.connect(ann), client.code(ann), client.connect(bob)
    (personal,) = TOKEN.findall(ann.submit(name="Script", days=1).text)
    user = {"user": app.users["ann"], "id": "ann", "principal": Principal("ann")}[
        spelling
    ]
    assert app.mcp.revoke_connections(user) == 2
    assert client.whoami(tokens) is client.whoami(personal) is None
    assert (
        client.exchange(code).status_code == client.refresh(tokens).status_code == 400
    )
    assert client.whoami(kept)
    assert app.mcp.revoke_connections(user) == 0


@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
def test_revoking_inside_the_apps_transaction(database_url, ending):
    """It neither waits for that transaction, nor commits it, nor depends on it."""
    app = create_site(database_url)
    client = Client(app)
    client.register()
    tokens = client.connect(Browser(app).log_in())

    with app.app_context():
        app.db.session.add(app.Note(text="a new password"))
        app.db.session.flush()
        assert app.mcp.revoke_connections("ann") == 1
        getattr(app.db.session, ending)()
        assert app.db.session.query(app.Note).count() == (ending == "commit")

    assert client.whoami(tokens) is None


def test_revocation_ends_a_stream_on_another_worker(
    tmp_path, monkeypatch, dispose_engines
):
    """The workers share only the database."""
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    database = f"sqlite:///{tmp_path}/shared.sqlite"
    first, second = (create_site(database, MCP_STORAGE_URI="memory://") for _ in "12")
    client = Client(first)
    client.register()
    token = client.connect(Browser(first).log_in())["access_token"]
    sent = message(
        "subscriptions/listen", {"notifications": {"toolsListChanged": True}}
    )

    with first.test_client().post(
        f"{ORIGIN}/mcp",
        json=sent,
        headers=headers_for(sent) | {"Authorization": f"Bearer {token}"},
        environ_overrides={"wsgi.multithread": True},
    ) as response:
        chunks = response.iter_encoded()
        assert all(next(chunks) for _ in range(4))
        second.mcp.revoke_connections("ann")
        assert len(list(islice(chunks, 50))) < 5


@pytest.mark.parametrize("config", [{"MCP_STORAGE_URI": "memory://"}])
def test_revocation_ends_a_waiting_question(app, client, ann, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)

    @app.mcp.tool(access=True, scopes=False)
    def ask(args, ctx):
        return ctx.ask("sure", "Sure?", {"sure": fields.Boolean()}).data

    headers = {"Authorization": f"Bearer {client.connect(ann)['access_token']}"}

    def post(method, params):
        sent = message(method, params, version=LEGACY)
        return client.http.post(
            f"{ORIGIN}/mcp",
            json=sent,
            headers=headers_for(sent, LEGACY) | headers,
            environ_overrides={"wsgi.multithread": True},
        )

    hello = {"protocolVersion": LEGACY, "capabilities": {"elicitation": {}}}

    with post("initialize", hello) as response:
        headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]

    with post("tools/call", {"name": "ask"}) as response:
        chunks = response.iter_encoded()
        assert any(b"Sure?" in chunk for chunk in chunks)
        app.mcp.revoke_connections("ann")
        assert b"access_denied" in b"".join(islice(chunks, 50))


def test_principal_outlives_its_token_but_not_its_connection(app, client, ann, advance):
    """Long work holds only the principal, and asks whether to go on."""
    seen = []
    app.mcp.tool("keep", access=True, scopes=False)(
        lambda args, ctx: seen.append(ctx.principal)
    )
    client.call(client.connect(ann), "keep")
    callers = endpoint_of(app).callers
    advance(7200)
    assert not callers.is_revoked(seen[0])
    app.mcp.revoke_connections("ann")
    assert callers.is_revoked(seen[0])
    assert not callers.is_revoked(Principal("ann"))
