"""A program written for the release behaves as it did there."""

import json
from pathlib import Path

import pytest

from tests.support.issuer import Issuer, running
from tests.support.wire import Wire

from .observations import OBSERVATIONS

RECORDED = json.loads(Path(__file__).with_name("behaviour.json").read_text())


def without_additions(now, then):
    """Drop the keys that the release didn't have."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {k: without_additions(now[k], then[k]) for k in then if k in now}

    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then))

    return now


@pytest.mark.parametrize("observe", OBSERVATIONS, ids=lambda each: each.__name__)
def test_all_that_the_release_did_still_holds(make_app, observe):
    then = RECORDED[observe.__name__]
    assert without_additions(observe(make_app()), then) == then


def test_an_upgrade_releases_no_new_tool(make_app):
    assert Wire(make_app(), "1").tools().keys() == RECORDED["tools"].keys()


def test_the_oauth_keys_check_tokens_and_publish_metadata(make_app):
    with running(Issuer()) as issuer:
        app = make_app(
            MCP_OAUTH_ISSUER=issuer.url,
            MCP_OAUTH_JWKS_URL=f"{issuer.url}/keys",
            MCP_OAUTH_AUDIENCE=["library"],
        )
        client = Wire(app, issuer.token(sub="1", aud="library", scope="fines"))
        assert client.value("fine", {"days": 4}) == {"owed": "1.00"}

    metadata = client.http.get("/.well-known/oauth-protected-resource/mcp").json
    assert metadata["authorization_servers"] == [issuer.url]


@pytest.mark.parametrize(
    ("config", "count"),
    [({"MCP_STDIO_USER": "1"}, 4), ({"MCP_STDIO_TRUSTED_MAINTENANCE": True}, 5)],
)
def test_the_stdio_keys_name_the_caller(make_app, config, count):
    result = make_app(**config).test_cli_runner().invoke(args="mcp call books_count")
    assert json.loads(result.stdout) == {"count": count}
