"""What real hosts send, which is not always what the specifications describe."""

import secrets

import pytest

from .flows import CALLBACK, Browser, Client, Page, error_of, query_of
from .site import OFFERED, ORIGIN, READ, WRITE

METADATA = "/.well-known/oauth-authorization-server"
CURSOR = "cursor://anysphere.cursor-mcp/oauth/callback"
DOCUMENT = "https://client.example/client.json"
VS_CODE = ["http://127.0.0.1:33418/", "https://vscode.dev/redirect"]


def pinned(**members):
    document = {
        "client_id": DOCUMENT,
        "client_name": "Host",
        "redirect_uris": [CALLBACK],
    }
    return {"MCP_CLIENT_DOCUMENTS": {DOCUMENT: document | members}}


@pytest.mark.parametrize(
    ("registered", "used"),
    [
        (["http://localhost/callback"], "http://localhost:53124/callback"),
        (["http://127.0.0.1/callback"], "http://127.0.0.1:53124/callback"),
        (["http://[::1]/callback"], "http://[::1]:53124/callback"),
        (VS_CODE, "http://127.0.0.1:50001/"),
        (VS_CODE, "https://vscode.dev/redirect"),
        (["http://127.0.0.1:9/callback/x1Y"], "http://127.0.0.1:9/callback/x1Y"),
        ([CURSOR], CURSOR),
        ([CURSOR, *VS_CODE], CURSOR),
        (["com.example.app:/cb"], "com.example.app:/cb"),
    ],
)
def test_redirect_uris_of_native_apps(client, ann, registered, used):
    """A loopback port is ignored, and an app's own scheme is accepted."""
    client.register(redirect_uris=registered, application_type="web")
    client.redirect_uri = used
    location = ann.decide(client.url()).location
    assert location.startswith(f"{used}?code=")
    assert client.whoami(client.exchange(query_of(location)["code"]).json)


@pytest.mark.parametrize(
    "used",
    [
        "https://localhost:5/callback",
        "http://127.0.0.1:5/callback",
        "http://localhost:5/other",
        "http://localhost:5/callback/",
        "http://localhost:5/callback?x=1",
        "http://localhost:5@other.example/callback",
        "http://localhost.other.example/callback",
        "http://localhost:99999/callback",
        "https://client.example:8443/callback",
        CURSOR + "/",
        "cursor://anysphere.cursor-mcp:1/oauth/callback",
    ],
)
def test_only_a_loopback_port_is_ignored(client, ann, used):
    client.register(redirect_uris=["http://localhost/callback", CALLBACK, CURSOR])
    response = ann.get(client.url(redirect_uri=used))
    assert (response.status_code, response.location) == (400, None)


def test_token_request_repeats_the_port(client, ann):
    client.register(redirect_uris=["http://localhost/callback"])
    code = client.code(ann, redirect_uri="http://localhost:5/callback")
    response = client.exchange(code, redirect_uri="http://localhost:6/callback")
    assert error_of(response) == (400, "invalid_grant")


@pytest.mark.parametrize("decision", ["allow", "deny"])
def test_consent_is_left_by_a_get(client, ann, decision):
    """claude.ai's callback takes only GET, which a 307 would not send."""
    assert ann.decide(client.url(), decision=decision).status_code == 303


def test_form_action_cannot_block_the_callback(client, ann):
    """The page sets none. In case the app does, a browser gets a refresh."""
    policies = ann.get(client.url()).headers.getlist("Content-Security-Policy")
    assert policies == ["frame-ancestors 'none'"]
    response = ann.decide(client.url(), {"Sec-Fetch-Mode": "navigate"})
    assert response.status_code == 200
    assert response.headers["Refresh"].startswith(f"0; url={CALLBACK}?code=")


def test_advertised_authentication(client):
    """claude.ai uses documents only beside 'none'. ChatGPT would prefer a JWT."""
    metadata = client.get(METADATA).json
    assert metadata["client_id_metadata_document_supported"] is True
    assert "none" in metadata["token_endpoint_auth_methods_supported"]
    assert "private_key_jwt" not in metadata["token_endpoint_auth_methods_supported"]


@pytest.mark.parametrize(
    "config",
    [
        pinned(),
        pinned(
            token_endpoint_auth_method="private_key_jwt",
            token_endpoint_auth_methods_supported=["none", "private_key_jwt"],
        ),
        pinned(
            grant_types=[
                "authorization_code",
                "urn:ietf:params:oauth:grant-type:jwt-bearer",
            ]
        ),
    ],
    ids=["plain", "ChatGPT", "claude.ai"],
)
def test_pinned_documents(client, ann):
    """A pinned document is used without a fetch, whatever else it lists."""
    client.id = DOCUMENT
    assert client.whoami(client.refresh(client.connect(ann)).json)["client"] == DOCUMENT


def test_unsupported_metadata_is_dropped(client):
    grants = ["authorization_code", "urn:ietf:params:oauth:grant-type:device_code"]
    response = client.register(
        grant_types=grants, scope="claudeai", unheard_of={"a": 1}
    )
    assert response.status_code == 201
    assert response.json["grant_types"] == ["authorization_code", "refresh_token"]
    assert not {"scope", "unheard_of"} & response.json.keys()


@pytest.mark.parametrize("method", ["client_secret_post", "client_secret_basic", None])
def test_secret_comes_by_either_method(client, ann, method):
    client.register(token_endpoint_auth_method=method)
    basic = {
        "auth": (client.id, client.secret),
        "client_id": None,
        "client_secret": None,
    }
    assert client.exchange(client.code(ann)).status_code == 200
    assert client.exchange(client.code(ann), **basic).status_code == 200


def test_client_with_a_grant_is_never_pruned(app, client, ann, advance):
    """Claude Code reuses its id for ever, even after its connection has ended."""
    unused = Client(app)
    unused.register()
    client.connect(ann)
    advance(400 * 86_400)
    assert app.test_cli_runner().invoke(args=["mcp", "prune"]).exit_code == 0
    assert client.whoami(client.connect(ann))
    assert error_of(unused.exchange("any")) == (401, "invalid_client")


@pytest.mark.parametrize(
    ("scope", "granted"),
    [
        (None, OFFERED),
        ("", OFFERED),
        ("claudeai", OFFERED),
        (" offline_access", OFFERED),
        ("openid profile email offline_access", OFFERED),
        (f" {READ}\t offline_access  {WRITE}", [READ, WRITE]),
    ],
)
def test_unknown_scopes_are_dropped(client, ann, scope, granted):
    """What is left, or else everything, is shown, and comes with a refresh token."""
    client.register(scope=READ, grant_types=["authorization_code"])
    assert sorted(Page(ann.get(client.url(scope=scope)).text).ticked) == granted
    tokens = client.connect(ann, scope=scope)
    assert tokens["scope"].split() == client.whoami(tokens)["scopes"] == granted
    assert client.refresh(tokens).json["scope"].split() == granted


@pytest.mark.parametrize(
    "resource",
    [
        None,
        [f"{ORIGIN}/mcp", f"{ORIGIN}/mcp"],
        f"{ORIGIN}/mcp/",
        f"{ORIGIN}/mcp?project=1",
        "HTTPS://Notes.Example:443/mcp",
    ],
)
def test_spellings_of_the_resource(client, ann, resource):
    tokens = client.exchange(
        client.code(ann, resource=resource), resource=resource
    ).json
    assert client.whoami(client.refresh(tokens, resource=resource).json)


def test_issuer_is_the_bare_origin(client):
    """Gemini CLI drops an issuer's path, and compares the resource exactly."""
    challenge = client.call("unknown").www_authenticate
    resource = client.get(challenge["resource_metadata"]).json
    assert resource["resource"] == f"{ORIGIN}/mcp"
    assert resource["authorization_servers"] == [ORIGIN]
    assert client.get(METADATA).json["issuer"] == ORIGIN


def test_every_redirect_names_the_issuer(client, ann):
    assert client.get(METADATA).json["authorization_response_iss_parameter_supported"]

    for response in (
        ann.decide(client.url()),
        ann.decide(client.url(), decision="deny"),
        ann.get(client.url(response_type="token")),
        ann.get(client.url(code_challenge=None)),
    ):
        assert query_of(response.location).items() >= {("iss", ORIGIN), ("state", "s")}


def test_one_refresh_token_is_used_many_times(client, ann, advance):
    """Five uses at once, and one after 7¾ minutes, leave every successor valid."""
    first = client.connect(ann)
    successors = [client.refresh(first).json for _ in range(5)]
    advance(465)
    successors.append(client.refresh(first).json)
    advance(600)
    assert all(client.whoami(each) for each in successors)
    assert all(client.refresh(each).status_code == 200 for each in successors)


@pytest.mark.parametrize("length", [521, 2048, 5000])
def test_long_state_survives_the_login(app, client, length):
    state = ("é &+%/" + secrets.token_urlsafe(length))[:length]
    browser = Browser(app)
    login = browser.get(browser.get(client.url(state=state)).location).location
    back = browser.post(login, data={"name": "ann"}).location
    location = browser.decide(browser.get(back).location).location
    assert query_of(location)["state"] == state


@pytest.mark.parametrize("endpoint", ["token", "register", "revoke"])
@pytest.mark.parametrize("slash", ["", "/"])
def test_endpoints_never_redirect(client, endpoint, slash):
    response = client.post(f"/mcp/oauth/{endpoint}{slash}")
    assert response.status_code in (400, 401)
    assert response.access_control_allow_origin == "*"


def test_cors_is_for_clients_only(app, client, ann):
    """The pages don't allow it, even in an app that allows it everywhere."""
    for path in (METADATA, "/mcp/oauth/token", "/mcp/oauth/register"):
        response = client.open("OPTIONS", path)
        assert (response.status_code, response.access_control_allow_origin) == (
            204,
            "*",
        )
        assert "Authorization" in response.access_control_allow_headers

    def allow_any_origin(response):
        response.access_control_allow_origin = "*"
        return response

    app.after_request_funcs[None].append(allow_any_origin)

    for path in (client.url(), "/mcp/connections"):
        assert ann.get(path).access_control_allow_origin is None
