"""Which JWTs are accepted, and what is read from them."""

import base64
import hmac
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from flask_login import login_user

from flask_questpie_mcp import authenticated
from tests.support.apps import User
from tests.support.issuer import RESOURCE, Issuer, private_key, public_jwk, running
from tests.support.wire import Wire

from .apps import protected_app, respond, status


@pytest.fixture
def app(issuer):
    return protected_app(issuer)[0]


def segment(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


@pytest.mark.parametrize(
    "algorithm", ["RS256", "PS384", "ES256", "ES384", "EdDSA", "Ed25519", "Ed448"]
)
def test_good_token(issuer, app, algorithm):
    """A token signed by any asymmetric algorithm gives its subject as the principal."""
    issuer.keys = [public_jwk("first", algorithm)]
    token = issuer.token(algorithm=algorithm, client_id="desk")
    who = Wire(app, token).value("whoami")
    assert who == {"id": "ann", "scopes": ["notes"], "client": "desk"}


@pytest.mark.parametrize("claim", ["scope", "scp"])
@pytest.mark.parametrize("value", ["a b", " a  b ", ["a", "b"], ["a", 1, {}, "b"]])
def test_scopes(issuer, app, claim, value):
    """Scopes are read from ``scope`` or ``scp``, as a string or a list."""
    token = issuer.token(**{"scope": None, claim: value})
    assert Wire(app, token).value("whoami")["scopes"] == ["a", "b"]


@pytest.mark.parametrize("value", [None, "", False, True, 7, {"notes": True}])
def test_no_scopes(issuer, value):
    """A token with no readable scopes holds none, as opposed to being ungated."""
    app, mcp = protected_app(issuer)
    mcp.tool("read", access=authenticated, scopes="notes")(lambda args, ctx: "ok")
    assert respond(app, issuer.token(scope=value), "read").status_code == 403


@pytest.mark.parametrize("claim", ["client_id", "azp", "appid", "cid"])
def test_client(issuer, app, claim):
    """The client's id is read under each name that issuers give it."""
    token = issuer.token(**{claim: "desk"})
    assert Wire(app, token).value("whoami")["client"] == "desk"


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"aud": None}, '"aud"'),
        ({"aud": "https://other.example/mcp"}, "https://other.example/mcp"),
        ({"aud": ["a", "b"]}, "MCP_OAUTH_AUDIENCE"),
        ({"aud": RESOURCE + "/more"}, "MCP_OAUTH_AUDIENCE"),
        ({"aud": "https://app.example/MCP"}, "MCP_OAUTH_AUDIENCE"),
        ({"aud": "https://app.example:8443/mcp"}, "MCP_OAUTH_AUDIENCE"),
        ({"aud": "http://app.example/mcp"}, "MCP_OAUTH_AUDIENCE"),
        ({"aud": RESOURCE + "?tenant=2"}, "MCP_OAUTH_AUDIENCE"),
        ({"aud": []}, "MCP_OAUTH_AUDIENCE"),
        ({"nonce": "n"}, "Send the access token"),
        ({"at_hash": "h"}, "Send the access token"),
        ({"c_hash": "h", "typ": "Bearer"}, "Send the access token"),
        ({"token_use": "id"}, "Send the access token"),
        ({"typ": "ID"}, "Send the access token"),
        ({"typ": "Refresh"}, "Send the access token"),
        ({"headers": {"typ": "logout+jwt"}}, "Send the access token"),
        ({"aud": {RESOURCE: 1}}, "MCP_OAUTH_AUDIENCE"),
        ({"iss": None}, "MCP_OAUTH_ISSUER"),
        ({"iss": "https://other.example"}, "https://other.example"),
        ({"exp": None}, '"exp"'),
        ({"exp": 1}, "expired"),
        ({"exp": "99999999999"}, "Refused"),
        ({"exp": [1]}, "Refused"),
        ({"exp": float("inf")}, "Refused"),
        ({"exp": 10**400}, "Refused"),
        ({"nbf": 99999999999}, "not yet valid"),
        ({"sub": None}, '"sub"'),
        ({"sub": ""}, "Refused"),
        ({"sub": 7}, "Subject"),
    ],
)
def test_bad_claims(issuer, app, caplog, claims, cause):
    """A wrong claim is 401. The log names the cause, and the reply doesn't."""
    token = issuer.token(**claims)
    response = respond(app, token)
    assert response.status_code == 401
    assert response.www_authenticate["error"] == "invalid_token"
    assert cause in caplog.text
    assert token.rpartition(".")[2] not in caplog.text
    assert cause not in response.text + response.headers["WWW-Authenticate"]


@pytest.mark.parametrize(
    "claims",
    [{"typ": "Bearer"}, {"scp": "notes"}, {"headers": {"typ": "application/at+JWT"}}],
)
def test_access_token_with_nonce(issuer, app, claims):
    """A nonce is allowed in a token that says it is an access token."""
    assert status(app, issuer.token(nonce="n", **claims)) == 200


@pytest.mark.parametrize(
    "spelling",
    [f"{RESOURCE}/", "HTTPS://App.Example/mcp", "https://app.example:443/mcp"],
)
def test_audience_spellings(issuer, app, spelling):
    """Spellings of one URL match, in the token and in the config."""
    assert status(app, issuer.token(aud=spelling)) == 200
    app, _ = protected_app(issuer, MCP_OAUTH_AUDIENCE=spelling)
    assert status(app, issuer.token()) == 200


def test_cognito(issuer):
    """A Cognito access token with no ``aud`` must be for the configured app client."""
    issuer.url = "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_pool"
    keys = f"{issuer.origin}/keys"
    app, _ = protected_app(issuer, MCP_OAUTH_JWKS_URL=keys, MCP_OAUTH_AUDIENCE="desk")
    claims = {"aud": None, "token_use": "access", "client_id": "desk"}
    assert status(app, issuer.token(**claims)) == 200

    for change in (
        {"client_id": "other"},
        {"aud": "https://other.example"},
        {"token_use": None},
        {"token_use": "id", "aud": "desk"},
    ):
        assert status(app, issuer.token(**claims | change)) == 401


@pytest.mark.parametrize("in_key", [None, "EdDSA", "Ed25519"])
def test_both_names_of_ed25519(issuer, app, in_key):
    """Either name of the algorithm matches an Ed25519 key, and only that key."""
    names = ["EdDSA", "Ed25519"]
    issuer.keys = [public_jwk(name, name) | {"alg": in_key} for name in names]

    for name in names:
        assert status(app, issuer.token(name, name)) == 200
        assert status(app, issuer.token("other", name, {"kid": name})) == 401


def test_clock_skew(issuer, app):
    """The issuer's clock may be a little ahead, but an expired token gets no grace."""
    now = int(time.time())
    assert status(app, issuer.token(iat=now + 30, nbf=now + 30)) == 200
    assert status(app, issuer.token(exp=now - 1)) == 401


def test_among_audiences(issuer, app):
    """A token may name other audiences beside this one."""
    assert status(app, issuer.token(aud=["account", RESOURCE])) == 200


@pytest.mark.parametrize("audience", ["6e74172b", ["api://notes", "6e74172b"]])
def test_stated_audience(issuer, audience):
    """``MCP_OAUTH_AUDIENCE``, one or several, takes the public URL's place."""
    app, _ = protected_app(issuer, MCP_OAUTH_AUDIENCE=audience)
    assert status(app, issuer.token(aud="6e74172b")) == 200
    assert status(app, issuer.token(aud="6e74")) == 401
    assert status(app, issuer.token(aud=RESOURCE)) == 401


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://login.microsoftonline.com/tenant/v2.0", 200),
        ("https://tenant.ciamlogin.com/tenant/v2.0", 200),
        ("https://login.microsoftonline.us/tenant/v2.0", 200),
        ("https://login.partner.microsoftonline.cn/tenant/v2.0", 200),
        ("https://sts.windows.net/tenant/", 200),
        ("https://notciamlogin.com/tenant/v2.0", 403),
        ("https://login.microsoftonline.com.example/tenant", 403),
        ("https://id.example", 403),
    ],
)
def test_qualified_scopes(issuer, url, expected):
    """Entra's bare scope names, and no other issuer's, count as the full ones."""
    issuer.url = url
    app, mcp = protected_app(issuer, MCP_OAUTH_JWKS_URL=f"{issuer.origin}/keys")
    mcp.tool("read", access=True, scopes=f"{RESOURCE}/notes")(lambda args, ctx: "ok")
    token = issuer.token(scope=None, scp="notes")
    assert respond(app, token, "read").status_code == expected


def test_another_key(issuer, app):
    """A token signed by another key under the right key's id is refused."""
    assert status(app, issuer.token("other", headers={"kid": "first"})) == 401


def test_changed_claims(issuer, app):
    """A signature doesn't carry over to other claims."""
    header, _, signature = issuer.token().split(".")
    claims = issuer.token(sub="root").split(".")[1]
    assert status(app, f"{header}.{claims}.{signature}") == 401


@pytest.mark.parametrize("algorithm", ["none", "None", "HS256", None, ["RS256"], {}])
def test_not_asymmetric(issuer, app, algorithm):
    """A token is refused if unsigned, or signed with the public key as a secret."""
    public = private_key("first").public_key()
    secret = public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    header = segment({"alg": algorithm, "kid": "first"})
    signed = f"{header}.{issuer.token().split('.')[1]}"
    signature = segment(hmac.digest(secret, signed.encode(), "sha256"))
    assert status(app, f"{signed}.{signature}") == 401
    assert status(app, f"{signed}.") == 401


def test_keys_named_by_token(issuer, app):
    """A key that the token carries, or points to, is neither used nor fetched."""
    with running(Issuer()) as other:
        other.keys = [public_jwk("other")]
        headers = {"kid": "other", "jku": f"{other.url}/keys", "jwk": other.keys[0]}
        assert status(app, issuer.token("other", headers=headers)) == 401
        assert status(app, other.token("other")) == 401
        assert other.requests == []


@pytest.mark.parametrize(
    "token",
    [
        "opaque",
        "..",
        "a.b.c",
        "a.b.c.d.e",
        "é.é.é",
        f"{segment([])}.{segment({})}.",
        f"{segment({'alg': 'RS256'})}.{segment([])}.",
        f"{segment({'alg': 'RS256', 'kid': {}})}.{segment({})}.",
        f"{segment({'alg': 'RS256', 'crit': 1})}.{segment({})}.",
        f"{segment(b'[' * 5000)}.{segment({})}.",
        f"{segment({'alg': 'RS256'})}.{segment(b'[' * 5000)}.",
    ],
    ids=lambda token: token[:40],
)
def test_malformed(issuer, app, token):
    """What isn't a JWT is 401, and costs the issuer no request."""
    assert status(app, token) == 401
    assert issuer.requests == []


def test_log_stays_one_line(issuer, app, caplog):
    """A token's text can't add lines to the log, or fill it."""
    assert status(app, issuer.token(iss="x\nERROR forged" * 500)) == 401
    [message] = [line for line in caplog.messages if "Refused" in line]
    assert "\n" not in message and len(message) < 500


def test_no_fallback(issuer):
    """A bad token is 401 even beside a good cookie, with anonymous callers allowed."""
    app, mcp = protected_app(issuer, login=User, MCP_ALLOW_ANONYMOUS=True)
    mcp.tool("name", access=True, scopes=False)(lambda a, ctx: {"id": ctx.user.id})
    app.get("/login")(lambda: str(login_user(User("7"))))
    wire = Wire(app)
    wire.http.get("/login")
    assert wire.value("name") == {"id": "7"}

    for token in (issuer.token(exp=1), "opaque", ""):
        wire.send("tools/call", {"name": "name"}, {"Authorization": f"Bearer {token}"})
        assert wire.response.status_code == 401


def test_subject_is_not_a_local_id(issuer):
    """Flask-Login's user loader is never given a JWT's subject."""
    asked = []
    app, _ = protected_app(issuer, login=asked.append)
    assert status(app, issuer.token(sub="1")) == 200
    assert asked == []


def test_user_loader(issuer):
    """The user loader sees the claims, and a subject that it doesn't know is 401."""
    app, mcp = protected_app(issuer)
    users = {"ann@example.com": User("7")}
    mcp.user_loader(lambda principal: users.get(principal.claims["email"]))
    mcp.tool("name", access=True, scopes=False)(lambda a, ctx: {"id": ctx.user.id})
    assert Wire(app, issuer.token(email="ann@example.com")).value("name") == {"id": "7"}
    assert status(app, issuer.token(email="bob@example.com")) == 401


def test_secret_in_key_set(issuer, app):
    """A shared secret that the issuer publishes signs nothing."""
    secret = b"s" * 32
    issuer.keys = [{"kty": "oct", "kid": "first", "k": segment(secret)}]
    claims = jwt.decode(issuer.token(), options={"verify_signature": False})
    assert status(app, jwt.encode(claims, secret, "HS256", {"kid": "first"})) == 401
    assert status(app, issuer.token()) == 401
