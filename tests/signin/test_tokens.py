"""The token and revocation endpoints, and what a token is good for."""

import logging

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import Principal
from flask_questpie_mcp.store.memory import Rate
from tests.cli.running import invoke

from .flows import VERIFIER, Browser, Client, error_of
from .site import DELETE, READ, WRITE, create_site


def test_token_gives_a_principal(client, ann):
    tokens = client.connect(ann, scope=READ)
    assert client.whoami(tokens) == {
        "user": "ann",
        "scopes": [READ],
        "client": client.id,
    }
    assert client.call(tokens, "notes_list").status_code == 200
    refused = client.call(tokens, "notes_create", {"data": {}})
    assert (refused.status_code, refused.www_authenticate["scope"]) == (403, WRITE)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"code_verifier": "w" * 43}, "invalid_grant"),
        ({"code_verifier": None}, "invalid_request"),
        ({"code_verifier": "é" * 43}, "invalid_request"),
        ({"redirect_uri": "https://other.example/callback"}, "invalid_grant"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"code_verifier": [VERIFIER, VERIFIER]}, "invalid_request"),
        ({"grant_type": "client_credentials"}, "unsupported_grant_type"),
        ({"grant_type": 'é"\x00'}, "unsupported_grant_type"),
    ],
)
def test_bad_exchange_changes_nothing(client, ann, rows, changes, error):
    code = client.code(ann)
    before = rows()
    assert error_of(client.exchange(code, **changes)) == (400, error)
    assert rows() == before
    assert client.exchange(code).status_code == 200


def test_exchange_without_a_redirect_uri(client, ann):
    """OAuth 2.1 has dropped it from the token request."""
    assert client.whoami(client.exchange(client.code(ann), redirect_uri=None).json)


def test_replayed_code_revokes_its_sign_in(client, ann, rows):
    """Only with its verifier, or whoever saw the code could sign the user out."""
    code, other = client.code(ann), client.connect(ann)
    tokens = client.exchange(code).json
    before = rows()
    guess = client.exchange(code, code_verifier="w" * 43)
    assert (error_of(guess), rows()) == ((400, "invalid_grant"), before)
    assert client.whoami(tokens)
    assert error_of(client.exchange(code)) == (400, "invalid_grant")
    assert client.whoami(tokens) is None
    assert error_of(client.refresh(tokens)) == (400, "invalid_grant")
    assert client.whoami(other)


def test_grants_belong_to_their_client(app, client, ann, rows):
    other = Client(app)
    other.register()
    code, tokens = client.code(ann), client.connect(ann)
    before = rows()
    assert error_of(other.exchange(code)) == (400, "invalid_grant")
    assert error_of(other.refresh(tokens)) == (400, "invalid_grant")
    assert other.send("revoke", token=tokens["access_token"]).status_code == 400
    assert rows() == before


def test_kinds_are_not_interchangeable(client, ann):
    code, tokens = client.code(ann), client.connect(ann)
    assert client.whoami(code) is client.whoami(tokens["refresh_token"]) is None

    for each in (code, tokens["access_token"]):
        assert client.refresh({"refresh_token": each}).status_code == 400

    assert client.exchange(tokens["refresh_token"]).status_code == 400


@pytest.mark.parametrize("secret", [None, "wrong", "é"])
def test_confidential_client_needs_its_secret(client, ann, secret):
    client.register(token_endpoint_auth_method="client_secret_basic")
    response = client.exchange(client.code(ann), client_secret=secret)
    assert error_of(response) == (401, "invalid_client")


@pytest.mark.parametrize(
    "id", [None, "unknown", "\x00", "https://client.example/c.json"]
)
def test_unknown_client_gets_401(client, id):
    assert error_of(client.exchange("code", client_id=id)) == (401, "invalid_client")


def test_lifetimes(client, ann, advance):
    """A code has five minutes, an access token an hour, and a refresh token 90 days."""
    code, first = client.code(ann), client.connect(ann)
    advance(301)
    assert error_of(client.exchange(code)) == (400, "invalid_grant")
    assert client.whoami(first)
    advance(3300)
    assert client.whoami(first) is None
    advance(89 * 86_400)
    second = client.refresh(first).json
    advance(89 * 86_400)
    third = client.refresh(second).json
    assert first["expires_in"] == third["expires_in"] == 3600
    advance(91 * 86_400)
    assert error_of(client.refresh(third)) == (400, "invalid_grant")


@pytest.mark.parametrize(
    ("config", "wait"), [({}, 301), ({"MCP_REFRESH_GRACE_SECONDS": 0}, 0)]
)
def test_late_reuse_revokes_the_sign_in(client, ann, advance, wait):
    """Using a rotated token again doesn't extend its grace period."""
    first, other = client.connect(ann), client.connect(ann)
    second = client.refresh(first).json
    assert second["refresh_token"] != first["refresh_token"]

    if wait:
        advance(wait)
        assert client.refresh(first).status_code == 200
        advance(wait)

    assert error_of(client.refresh(first)) == (400, "invalid_grant")
    assert client.whoami(second) is None
    assert error_of(client.refresh(second)) == (400, "invalid_grant")
    assert client.whoami(other)


def test_refresh_narrows_and_never_widens(client, ann):
    tokens = client.connect(ann, scope=f"{READ} {WRITE}")
    narrow = client.refresh(tokens, scope=f"{READ} {DELETE} offline_access").json
    assert client.whoami(narrow)["scopes"] == [narrow["scope"]] == [READ]
    again = client.refresh(narrow, scope="offline_access").json
    assert client.whoami(again)["scopes"] == [READ, WRITE]


def test_refreshes_are_limited(client, ann, advance, monkeypatch):
    """The limit neither signs the user out nor hides a late reuse."""
    rates = "flask_questpie_mcp.signin.oauth._EXCHANGE_RATES"
    monkeypatch.setattr(rates, [Rate(2, 3600)])
    first = client.connect(ann)
    second = client.refresh(first).json
    assert error_of(client.refresh(second)) == (429, "temporarily_unavailable")
    assert client.whoami(second)
    advance(601)
    assert error_of(client.refresh(first)) == (400, "invalid_grant")
    assert client.whoami(second) is None


@pytest.mark.parametrize("kind", ["access_token", "refresh_token"])
def test_public_client_revokes(client, ann, kind):
    tokens = client.connect(ann)

    for _ in range(2):
        assert client.send("revoke", token=tokens[kind]).status_code == 200

    assert client.whoami(tokens) is None
    assert error_of(client.refresh(tokens)) == (400, "invalid_grant")


def test_inactive_user_loses_access(app, client, ann):
    tokens = client.connect(ann)
    app.users["ann"].is_active = False
    assert client.whoami(tokens) is None
    assert error_of(client.refresh(tokens)) == (400, "invalid_grant")


def test_secrets_are_neither_stored_nor_logged(client, ann, rows, caplog):
    caplog.set_level(logging.DEBUG)
    code = client.code(ann)
    first = client.exchange(code)
    assert first.headers["Cache-Control"] == "no-store"
    issued = [first.json, client.refresh(first.json).json]
    seen = caplog.text + str(rows())
    assert "Issue token" in caplog.text

    for secret in (
        code,
        *(t[k] for t in issued for k in ("access_token", "refresh_token")),
    ):
        assert secret not in seen


@pytest.mark.parametrize(
    "config",
    [
        {
            "OAUTH2_SCOPES_SUPPORTED": ["x"],
            "OAUTH2_ACCESS_TOKEN_GENERATOR": lambda **_: "x",
        }
    ],
)
def test_another_authlib_server_has_no_effect(client, ann):
    assert client.whoami(client.connect(ann, scope=READ))["scopes"] == [READ]


def test_other_tokens_go_to_the_token_loader(app, client, ann):
    """One of ours never does, even after it is revoked."""
    app.mcp.token_loader(lambda token: Principal("bob", scopes=[]))
    tokens = client.connect(ann)
    assert client.whoami(tokens)["user"] == "ann"
    assert client.whoami("an-api-key")["user"] == "bob"
    client.send("revoke", token=tokens["access_token"])
    assert client.whoami(tokens) is None


def test_only_the_public_host_serves(app, client, ann, caplog):
    tokens = client.connect(ann)
    elsewhere = Client(app, "https://tenant.example")
    elsewhere.id = client.id
    browser = Browser(app, elsewhere.origin).log_in()
    assert elsewhere.whoami(tokens) is None
    assert "host 'tenant.example'" in caplog.text
    assert "only at https://notes.example" in browser.get("/mcp/connections").text
    assert elsewhere.refresh(tokens).status_code == 404

    for path in (
        client.url(),
        "/mcp/connections",
        "/.well-known/oauth-authorization-server",
    ):
        assert browser.get(path).status_code == 404


def test_token_is_bound_to_the_resource(tmp_path, dispose_engines):
    """Another app on the same host and database refuses it, and doesn't list it."""
    database = f"sqlite:///{tmp_path}/shared.sqlite"
    client = Client(create_site(database))
    client.register()
    tokens = client.connect(Browser(client.app).log_in())
    other = Client(create_site(database, MCP_PUBLIC_URL="https://notes.example/b/mcp"))
    other.id = client.id
    assert other.whoami(tokens) is None
    assert error_of(other.refresh(tokens)) == (400, "invalid_grant")
    assert len(invoke(client.app, "token", "list", "--json").json) == 1
    assert invoke(other.app, "token", "list", "--json").json == []


def test_check_is_one_read(app, client, ann, advance):
    """The last use is written once a minute at most."""
    tokens, statements = client.connect(ann), []
    client.whoami(tokens)

    with app.app_context():
        sa.event.listen(
            app.db.engine,
            "before_cursor_execute",
            lambda conn, cursor, sql, *rest: statements.append(sql.split()[0]),
        )

    client.whoami(tokens)
    client.whoami("not-ours")
    assert statements == ["SELECT"]
    advance(61)
    client.whoami(tokens)
    client.whoami(tokens)
    assert (statements.count("SELECT"), statements.count("UPDATE")) == (3, 1)


@pytest.mark.parametrize("config", [{"MCP_AUDIT": True}])
def test_no_statement_scans_a_table(app, ann):
    """So more tokens or audit records slow nothing."""
    statements = []

    with app.app_context():
        engine = app.db.engine

    @sa.event.listens_for(engine, "before_cursor_execute")
    def record(conn, cursor, sql, parameters, *rest):
        if "mcp_" in sql and sql.startswith(("SELECT", "UPDATE", "DELETE")):
            statements.append((sql, parameters))

    client = Client(app)
    client.register()
    client.call(client.refresh(client.connect(ann)).json, "notes_create", {"data": {}})
    ann.submit(revoke=ann.connections().connection_ids[0])
    app.mcp.revoke_connections("ann")

    with engine.connect() as connection:
        steps = [
            (step.detail, sql)
            for sql, parameters in statements
            for step in connection.exec_driver_sql(
                f"EXPLAIN QUERY PLAN {sql}", parameters
            )
        ]

    assert len(steps) > 20
    assert [step for step in steps if step[0].startswith("SCAN")] == []


def test_crash_in_the_user_loader_is_an_oauth_error(app, client, ann, caplog):
    """The cause is only logged, and the refresh token still works afterwards."""
    tokens = client.connect(ann)
    app.users["ann"].is_active = lambda: {}["a secret"]
    response = client.refresh(tokens)
    assert error_of(response) == (500, "server_error")
    assert "a secret" in caplog.text and "a secret" not in response.text
    app.users["ann"].is_active = True
    assert client.refresh(tokens).status_code == 200


@pytest.mark.parametrize("cause", ["lock", "pool"])
def test_busy_database_asks_for_a_retry(tmp_path, dispose_engines, cause):
    pool = {"pool_size": 1, "max_overflow": int(cause == "lock"), "pool_timeout": 0.01}
    app = create_site(
        f"sqlite:///{tmp_path}/db?timeout=0", SQLALCHEMY_ENGINE_OPTIONS=pool
    )
    client, ann = Client(app), Browser(app).log_in()
    client.register()
    tokens = client.connect(ann)

    with app.app_context():
        engine = app.db.engine

    with engine.connect() as holder:
        holder.exec_driver_sql("BEGIN EXCLUSIVE")
        assert error_of(client.refresh(tokens)) == (503, "temporarily_unavailable")
        assert ann.get("/mcp/connections").status_code == 503
        assert '"busy"' in client.call(tokens).text

    assert client.whoami(client.refresh(tokens).json)
