"""Finding, caching and replacing the issuer's keys."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from flask import redirect, request
from jwt.algorithms import RSAAlgorithm

from flask_questpie_mcp.auth import jwt as verifier
from tests.support.issuer import (
    OPENID,
    RFC_8414,
    Issuer,
    private_key,
    public_jwk,
    running,
)

from .apps import protected_app, respond, status


@pytest.fixture
def app(issuer):
    return protected_app(issuer)[0]


@pytest.fixture(autouse=True)
def advance(monkeypatch):
    """Stops the key cache's clock, and gives the function that moves it on."""
    passed = [time.monotonic() // 1]
    monkeypatch.setattr(verifier, "monotonic", lambda: sum(passed))
    return passed.append


@pytest.mark.parametrize(
    ("path", "metadata_path"),
    [
        ("", RFC_8414),
        ("", OPENID),
        ("/", OPENID),
        ("/realms/a", f"{RFC_8414}/realms/a"),
        ("/realms/a", f"{OPENID}/realms/a"),
        ("/realms/a", f"/realms/a{OPENID}"),
        ("/realms/a/", f"/realms/a{OPENID}"),
    ],
)
def test_discovery(issuer, path, metadata_path):
    """The keys are found through RFC 8414 or OpenID metadata."""
    issuer.url += path
    issuer.metadata_path = metadata_path
    assert status(protected_app(issuer)[0], issuer.token()) == 200


def test_stated_url(issuer):
    """``MCP_OAUTH_JWKS_URL`` takes the place of discovery."""
    app, _ = protected_app(issuer, MCP_OAUTH_JWKS_URL=f"{issuer.origin}/keys")
    assert status(app, issuer.token()) == 200
    assert issuer.requests == ["/keys"]


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"issuer": "https://other.example"}, "https://other.example"),
        ({"jwks_uri": None}, "jwks_uri"),
        ({"jwks_uri": "keys.json"}, "jwks_uri"),
    ],
)
def test_bad_metadata(issuer, app, caplog, metadata, cause):
    """Metadata that is another issuer's, or names no keys, is not followed."""
    issuer.metadata = metadata
    assert status(app, issuer.token()) == 503
    assert "/keys" not in issuer.requests
    assert cause in caplog.text


def test_keys_in_a_file(issuer, app, tmp_path):
    """Metadata can't make the server read keys from its own disk."""
    path = tmp_path / "keys.json"
    path.write_text(app.json.dumps({"keys": issuer.keys}))
    issuer.metadata = {"jwks_uri": path.as_uri()}
    assert status(app, issuer.token()) == 503


def test_redirect(issuer, app):
    """A redirect is not followed."""
    with running(Issuer()) as other:
        issuer.fault = lambda: redirect(other.url + request.path)
        assert status(app, issuer.token()) == 503
        assert other.requests == []


def test_cached(issuer, app):
    """Callers who arrive together share one fetch, and later ones cause none."""
    with ThreadPoolExecutor(8) as pool:
        tokens = [issuer.token(sub=str(n)) for n in range(24)]
        assert set(pool.map(lambda token: status(app, token), tokens)) == {200}

    assert issuer.requests == [RFC_8414, "/keys"]


def test_rotation(issuer, app):
    """A new key works on its first use, and the one that it replaced stops working."""
    assert status(app, issuer.token()) == 200
    issuer.keys = [public_jwk("second")]
    assert status(app, issuer.token("second")) == 200
    assert status(app, issuer.token()) == 401


def test_withdrawn(issuer, app, advance):
    """A withdrawn key stops working within five minutes, even if it was the last."""
    assert status(app, issuer.token()) == 200
    issuer.keys = []
    advance(300)
    assert status(app, issuer.token()) == 401


def test_fetch_rate(issuer, app, advance):
    """Unknown key ids cause three fetches at once, then one in five seconds."""

    def fetches_after_flood():
        for n in range(20):
            assert status(app, issuer.token(headers={"kid": str(n)})) == 401

        return issuer.requests.count("/keys")

    assert fetches_after_flood() == 3
    advance(5)
    assert fetches_after_flood() == 4
    advance(3600)
    assert fetches_after_flood() == 7
    assert status(app, issuer.token()) == 200


@pytest.mark.parametrize(
    "reply",
    [("", 500), "<html>", "[]", b"\xff", {"keys": 1}, {"keys": [], "_": "x" * 2**20}],
    ids=["error", "html", "list", "binary", "no keys", "huge"],
)
def test_down_from_the_start(issuer, advance, reply):
    """With no keys to be had a token is 503, at a bounded cost, until they can be."""
    app, _ = protected_app(issuer, MCP_OAUTH_JWKS_URL=f"{issuer.origin}/keys")
    issuer.fault = lambda: reply

    for _ in range(6):
        response = respond(app, issuer.token())
        assert response.status_code == 503
        assert "WWW-Authenticate" not in response.headers

    assert len(issuer.requests) == 3
    issuer.fault = None
    advance(5)
    assert status(app, issuer.token()) == 200


def test_down_later(issuer, app, advance):
    """While the issuer is down cached keys serve, and an unknown key is 503."""
    assert status(app, issuer.token()) == 200
    issuer.fault = lambda: ("", 500)
    advance(3600)
    assert [status(app, issuer.token()) for _ in range(5)] == [200] * 5
    assert status(app, issuer.token("second")) == 503
    assert status(app, issuer.token("second", headers={"kid": "first"})) == 401


def test_hanging(issuer, app, monkeypatch, caplog):
    """An issuer that never answers is given up on."""
    monkeypatch.setattr(verifier, "TIMEOUT_SECONDS", 0.2)
    done = threading.Event()
    issuer.fault = lambda: str(done.wait(30))

    try:
        assert status(app, issuer.token()) == 503
    finally:
        done.set()

    assert "timed out" in caplog.text


def test_no_key_id(issuer, app):
    """A token that names no key is tried against each."""
    issuer.keys = [public_jwk("first"), public_jwk("second")]
    assert status(app, issuer.token("second", headers={})) == 200
    assert status(app, issuer.token("other", headers={})) == 401


def test_key_without_algorithm(issuer, app):
    """An RSA key serves any RSA algorithm unless it names one."""
    bare = {k: v for k, v in public_jwk("bare", "PS256").items() if k != "alg"}
    issuer.keys = [bare, public_jwk("named", "PS256") | {"alg": "RS256"}]
    assert status(app, issuer.token("bare", "PS256")) == 200
    assert status(app, issuer.token("named", "PS256")) == 401


def test_odd_members(issuer, app):
    """Members of a key set that make no sense don't spoil the others."""
    odd = [1, {}, {"kty": "RSA"}, {"kty": "new"}, {"kty": "RSA", "alg": ["RS256"]}]
    issuer.keys[:0] = [*odd, {"kty": "oct"}, {"kty": "RSA", "alg": "none"}]
    assert status(app, issuer.token()) == 200


def test_unfit_keys(issuer, app):
    """A key for encryption, a short one, or one published whole, signs nothing."""
    short = rsa.generate_private_key(65537, 1024)
    issuer.keys = [
        public_jwk("first") | {"use": "enc"},
        RSAAlgorithm.to_jwk(private_key("second"), as_dict=True) | {"kid": "second"},
        RSAAlgorithm.to_jwk(short.public_key(), as_dict=True) | {"kid": "short"},
    ]
    claims = jwt.decode(issuer.token(), options={"verify_signature": False})

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        weak = jwt.encode(claims, short, "RS256", {"kid": "short"})

    for token in (issuer.token(), issuer.token("second"), weak):
        assert status(app, token) == 401
