"""The official client against an Authlib server, told only the endpoint's URL."""

import asyncio
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

from flask_questpie_mcp import authenticated
from tests.support.issuer import RFC_8414, serve_in_thread

from .apps import protected_app
from .authorization import add_authorization_server


@pytest.fixture(autouse=True)
def plain_http(monkeypatch):
    """Authlib 1.6.0 takes only 'localhost' for loopback, not its address."""
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")


class Desk:
    """The user's side: somewhere to keep tokens, and a browser."""

    tokens = client = callback = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client

    async def open(self, url):
        async with httpx2.AsyncClient(trust_env=False) as browser:
            response = await browser.get(url)

        self.callback = dict(parse_qsl(urlsplit(response.headers["Location"]).query))

    async def come_back(self):
        return AuthorizationCodeResult(**self.callback)


async def read_then_write(url, mode):
    desk = Desk()
    metadata = OAuthClientMetadata(
        # Never visited: the browser reads the code from the redirect.
        redirect_uris=["https://desk.example/callback"],
        grant_types=["authorization_code"],
        token_endpoint_auth_method="none",
    )
    auth = OAuthClientProvider(url, metadata, desk, desk.open, desk.come_back)

    async with (
        httpx2.AsyncClient(auth=auth, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        listed = [tool.name for tool in (await client.list_tools()).tools]
        results = [await client.call_tool(name, {}) for name in ("read", "write")]

    return listed, [result.structured_content for result in results]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_sign_in_and_step_up(issuer, mode):
    """From a 401 the client signs in and calls, and from a 403 it gets more scope."""
    willing = iter([{"notes:read"}, {"notes:read", "notes:write"}])
    codes = add_authorization_server(
        issuer, lambda asked: sorted(next(willing).intersection(asked))
    )
    statuses = []

    def recorded(environ, start_response):
        def start(status, *rest):
            statuses.append(int(status[:3]))
            return start_response(status, *rest)

        return app(environ, start)

    def scopes(args, ctx):
        return {ctx.principal.id: sorted(ctx.principal.scopes)}

    with serve_in_thread(recorded) as origin:
        url = f"{origin}/mcp"
        app, mcp = protected_app(issuer, MCP_PUBLIC_URL=url)
        mcp.tool("read", access=authenticated, scopes="notes:read")(scopes)
        mcp.tool("write", access=authenticated, scopes="notes:write")(scopes)
        listed, results = asyncio.run(read_then_write(url, mode))

    assert sorted(listed) == ["read", "whoami"]
    assert results == [{"ann": ["notes:read"]}, {"ann": ["notes:read", "notes:write"]}]
    assert [status for status in statuses if status in (401, 403)] == [401, 403]
    assert issuer.requests[:4] == [RFC_8414, "/register", "/authorize", "/token"]
    assert [(c.resource, c.code_challenge_method) for c in codes] == [(url, "S256")] * 2
