"""What a client is told in order to get a token, or a better one."""

import pytest
from mcp.shared.auth import ProtectedResourceMetadata

from flask_questpie_mcp import ConfigurationError, authenticated, public_error_code
from tests.support.apps import make_app
from tests.support.issuer import RESOURCE
from tests.support.wire import LEGACY, MODERN, REVISIONS, Wire

from .apps import protected_app, respond

WELL_KNOWN = "/.well-known/oauth-protected-resource"
METADATA_URL = f"https://app.example{WELL_KNOWN}/mcp"


@pytest.fixture
def app(issuer):
    return mail_app(issuer)


def mail_app(issuer, **config):
    app, mcp = protected_app(issuer, **config)

    def ok(args, ctx):
        return "ok"

    mcp.tool("public", access=True, scopes=False)(ok)
    mcp.tool("send", access=authenticated, scopes=["mail:read", "mail:send"])(ok)
    mcp.tool("secret", access=lambda ctx: False, scopes="admin")(ok)
    mcp.resource("mail://inbox", access=authenticated, scopes="mail:read")(ok)
    mcp.prompt("draft", access=authenticated, scopes="mail:read")(ok)
    return app


def test_metadata(issuer, app):
    """Anyone may read the metadata, whose URLs come from config and not the request."""
    response = app.test_client().get(f"{WELL_KNOWN}/mcp", headers={"Host": "inner"})
    ProtectedResourceMetadata.model_validate(response.json)
    assert response.json == {
        "resource": RESOURCE,
        "resource_name": "protected",
        "authorization_servers": [issuer.url],
        "bearer_methods_supported": ["header"],
        "scopes_supported": ["admin", "mail:read", "mail:send"],
    }
    assert issuer.requests == []


@pytest.mark.parametrize("scopes", [False, "offline_access"])
def test_no_scopes_to_advertise(issuer, scopes):
    """Neither the metadata nor the challenge has an empty list of scopes."""
    app, mcp = protected_app(issuer)
    mcp.tool("sync", access=authenticated, scopes=scopes)(lambda args, ctx: "ok")
    assert "scopes_supported" not in app.test_client().get(f"{WELL_KNOWN}/mcp").json
    assert "scope" not in respond(app, None).www_authenticate.parameters


def test_no_issuer():
    """Without an issuer there is no metadata, and the challenge points to none."""
    app, _ = make_app(MCP_ALLOW_ANONYMOUS=False, MCP_PUBLIC_URL=RESOURCE)
    assert app.test_client().get(f"{WELL_KNOWN}/mcp").status_code == 404
    response = respond(app, None)
    assert response.status_code == 401
    assert "resource_metadata" not in response.headers["WWW-Authenticate"]


def test_issuer_needs_public_url(issuer):
    """An issuer with no public URL is a mistake that names the missing key."""
    with pytest.raises(ConfigurationError, match="MCP_PUBLIC_URL"):
        protected_app(issuer, MCP_PUBLIC_URL=None)


def test_path_prefix(issuer):
    """Behind a prefix, the URL in the challenge is one that the app answers."""
    public = "https://app.example/team/mcp"
    app, _ = protected_app(issuer, MCP_PUBLIC_URL=public)
    url = respond(app, None).www_authenticate["resource_metadata"]
    assert url == f"https://app.example{WELL_KNOWN}/team/mcp"
    assert app.test_client().get(url).json["resource"] == public


@pytest.mark.parametrize("version", REVISIONS)
def test_no_token(app, version):
    """A request with no token is 401, with the scopes and the metadata's URL."""
    wire = Wire(app, version=version)
    assert public_error_code(wire.send("tools/list")) == "access_denied"
    assert wire.response.status_code == 401
    challenge = wire.response.www_authenticate
    assert challenge.type == "bearer"
    assert challenge.parameters == {
        "scope": "admin mail:read mail:send",
        "resource_metadata": METADATA_URL,
    }


def test_too_many_scopes_for_a_header(issuer):
    """Clients then read the scopes from the metadata."""
    app, mcp = protected_app(issuer)
    scopes = [f"scope{number}" for number in range(500)]
    mcp.tool("all", access=True, scopes=scopes)(lambda args, ctx: "ok")
    challenge = respond(app, None).www_authenticate
    assert challenge.parameters == {"resource_metadata": METADATA_URL}


@pytest.mark.parametrize("version", [MODERN, LEGACY])
@pytest.mark.parametrize(
    ("method", "key", "hidden"),
    [
        ("tools/call", "name", "send"),
        ("prompts/get", "name", "draft"),
        ("resources/read", "uri", "mail://inbox"),
    ],
)
def test_anonymous_caller_is_offered_sign_in(issuer, version, method, key, hidden):
    """Hidden and unknown names get the same 401, and public tools still work."""
    app = mail_app(issuer, MCP_ALLOW_ANONYMOUS=True)
    wire, seen = Wire(app, version=version), set()
    assert not wire.call("public").get("isError")

    for name in (hidden, "absent"):
        error = wire.send(method, {key: name})["error"]
        del error["data"]["questpie/error"]["correlationId"]
        assert wire.response.status_code == 401
        assert wire.response.www_authenticate["resource_metadata"] == METADATA_URL
        seen.add((str(error), wire.response.headers["WWW-Authenticate"]))

    assert len(seen) == 1


def test_bad_token(issuer, app):
    """A bad token's challenge says ``invalid_token`` and nothing more."""
    challenge = respond(app, issuer.token(exp=1)).www_authenticate
    assert challenge.parameters == {
        "error": "invalid_token",
        "resource_metadata": METADATA_URL,
    }


@pytest.mark.parametrize("form", ["bearer {}", "BEARER {}", " Bearer   {} "])
def test_header_forms(issuer, app, form):
    """The scheme's case and stray spaces don't matter."""
    wire = Wire(app)
    wire.headers["Authorization"] = form.format(issuer.token())
    assert wire.value("whoami")["id"] == "ann"


def test_token_in_url(issuer, app):
    """A token in the query string counts for nothing."""
    response = app.test_client().post(
        "/mcp",
        query_string={"access_token": issuer.token()},
        json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"},
    )
    assert response.status_code == 401


@pytest.mark.parametrize("version", REVISIONS)
@pytest.mark.parametrize(
    ("method", "params", "needed"),
    [
        ("tools/call", {"name": "send"}, "mail:read mail:send"),
        ("resources/read", {"uri": "mail://inbox"}, "mail:read"),
        ("prompts/get", {"name": "draft"}, "mail:read"),
    ],
)
def test_step_up(issuer, app, version, method, params, needed):
    """Where scopes alone stand in the way, 403 names all that are needed."""
    wire = Wire(app, issuer.token(scope="mail:send"), version=version)
    assert public_error_code(wire.send(method, params)) == "access_denied"
    assert wire.response.status_code == 403
    assert wire.response.www_authenticate.parameters == {
        "error": "insufficient_scope",
        "scope": needed,
        "resource_metadata": METADATA_URL,
    }
    wire = Wire(app, issuer.token(scope=needed), version=version)
    assert "result" in wire.send(method, params)


def test_no_step_up_past_a_rule(issuer, app):
    """A tool that a rule denies looks like an unknown one, whatever scopes it needs."""
    hidden, unknown = (respond(app, issuer.token(), n) for n in ("secret", "absent"))
    assert hidden.status_code == unknown.status_code != 403
    assert hidden.json["error"]["code"] == unknown.json["error"]["code"] == -32602
    assert "WWW-Authenticate" not in hidden.headers


def test_token_loader_replaces_jwt_checks(issuer):
    """With a ``token_loader``, the issuer is still advertised but never asked."""
    app, mcp = protected_app(issuer)
    mcp.token_loader(lambda token: None)
    response = respond(app, issuer.token())
    assert response.status_code == 401
    assert response.www_authenticate["resource_metadata"] == METADATA_URL
    assert issuer.requests == []
