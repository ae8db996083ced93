"""The official clients and conformance suite, given only the endpoint's URL."""

import asyncio
import contextlib
import json
import socket
from types import SimpleNamespace
from urllib.parse import urljoin

import httpx2
import pytest
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from tests.auth.oauth.test_sign_in import Desk
from tests.support.issuer import serve_in_thread
from tests.support.official import run_node, start_node
from tests.support.relay import relay
from tests.support.servers import ROOT, serve

from . import flows
from .flows import CALLBACK, Browser, Page, query_of
from .site import OFFERED, ORIGIN, create_site

DOCUMENT = "https://client.example/client.json"
PINNED = {
    DOCUMENT: {
        "client_id": DOCUMENT,
        "client_name": "Desk",
        "redirect_uris": [CALLBACK],
    }
}


def consent(url):
    """Log in as ann and allow the client. Return the callback's URL, unvisited."""
    with httpx2.Client(trust_env=False, timeout=60) as browser:
        login = browser.get(url, follow_redirects=True)
        shown = browser.post(login.url, data={"name": "ann"}, follow_redirects=True)
        page = Page(shown.text)
        return browser.post(urljoin(url, page.action), data=page.consent()).headers[
            "Location"
        ]


class User(Desk):
    async def open(self, url):
        assert self.callback is None, "The user was asked twice."
        self.callback = query_of(await asyncio.to_thread(consent, url))

    async def come_back(self):
        return AuthorizationCodeResult(**self.callback)


async def python_client(url, document=None):
    """Return two results, before and after a refresh, and their access tokens."""
    user, results, issued = User(), [], []
    metadata = OAuthClientMetadata(redirect_uris=[CALLBACK])
    auth = OAuthClientProvider(
        url, metadata, user, user.open, user.come_back, client_metadata_url=document
    )

    async with (
        httpx2.AsyncClient(auth=auth, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        for _ in range(2):
            results.append((await client.call_tool("whoami", {})).structured_content)
            issued.append(user.tokens.access_token)
            auth.context.token_expiry_time = 1

    return results, issued


def python(url, document=None):
    return asyncio.run(python_client(url, document))


def typescript(url, document=None):
    script = ROOT / "tests/clients/typescript_sign_in.js"
    seen = json.loads(run_node("node", script, url, *filter(None, [document])))
    return [each["structuredContent"] for each in seen["results"]], seen["issued"]


@contextlib.contextmanager
def served_site(tmp_path, prefix=""):
    """Serve the site, and give its endpoint. Under a prefix, it gets no other path."""
    front = DispatcherMiddleware(NotFound())

    with serve_in_thread(front) as origin:
        front.mounts[prefix] = create_site(
            f"sqlite:///{tmp_path}/site.sqlite",
            MCP_PUBLIC_URL=f"{origin}{prefix}/mcp",
            MCP_CLIENT_DOCUMENTS=PINNED,
        )
        yield f"{origin}{prefix}/mcp"


@pytest.mark.parametrize(
    "sign_in", [python, pytest.param(typescript, marks=pytest.mark.interop)]
)
@pytest.mark.parametrize(
    ("document", "prefix"),
    [(None, ""), (DOCUMENT, ""), (None, "/apps/notes")],
    ids=["registration", "document", "prefix"],
)
def test_from_url_to_call_and_refresh(
    tmp_path, dispose_engines, sign_in, document, prefix
):
    with served_site(tmp_path, prefix) as url:
        (first, second), issued = sign_in(url, document)

    assert first == second
    assert (first["user"], first["scopes"]) == ("ann", OFFERED)
    assert (first["client"] == DOCUMENT) == (document is not None)
    assert len(set(issued)) == 2


@pytest.mark.integration
def test_two_workers_share_only_the_database(database_url):
    """They take strict turns, so every step of the flow changes worker."""
    # The workers need the relay's URL, and it reads their ports only when it is used.
    workers = [SimpleNamespace(), SimpleNamespace()]

    with relay(*workers) as front, contextlib.ExitStack() as stack:
        app = create_site(database_url, MCP_PUBLIC_URL=front.url)
        env = {"DATABASE": database_url, "URL": front.url}

        for worker in workers:
            server = serve(
                "tests.signin.site:create_worker()", env=env, options=["--keep-alive=0"]
            )
            worker.port = stack.enter_context(server).port

        (first, second), issued = python(front.url)
        app.mcp.revoke_connections("ann")
        headers = {"Authorization": f"Bearer {issued[1]}"}
        ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}

        for _ in workers:
            refused = httpx2.post(
                front.url, json=ping, headers=headers, trust_env=False, timeout=60
            )
            assert refused.status_code == 401

    assert first == second and first["user"] == "ann" and len(set(issued)) == 2


def test_behind_a_tls_proxy(app):
    """The app sees plain HTTP, without ProxyFix, and still names only HTTPS URLs."""
    forwarded = ORIGIN.replace("https", "http") + ":443"
    client, ann = flows.Client(app, forwarded), Browser(app, forwarded).log_in()
    client.register()
    metadata = client.get("/.well-known/oauth-authorization-server").json
    assert metadata["token_endpoint"] == f"{ORIGIN}/mcp/oauth/token"
    answer = query_of(ann.decide(client.url(), {"Origin": ORIGIN}).location)
    assert client.whoami(client.refresh(client.exchange(answer["code"]).json).json)


@pytest.mark.interop
def test_conformance_suite(tmp_path, dispose_engines):
    """Both of the suite's authorization scenarios pass every check."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    with served_site(tmp_path) as url:
        metadata = {
            "redirect_uris": [f"http://127.0.0.1:{port}/callback"],
            "token_endpoint_auth_method": "none",
        }
        registered = httpx2.post(
            f"{url}/oauth/register", json=metadata, trust_env=False
        )
        options = [
            "--url",
            url.removesuffix("/mcp"),
            "--resource",
            url,
            "--port",
            str(port),
        ]
        options += ["--client-id", registered.json()["client_id"]]

        with start_node("conformance", "authorization", *options) as output:
            start = next(line for line in output if line.startswith(f"{url}/oauth/"))
            assert any("Callback server started" in line for line in output)
            httpx2.get(consent(start.strip()), trust_env=False)
            summary = output.read()

    assert "authorization-server-metadata-endpoint: 2 passed, 0 failed" in summary
    assert "authorization-code-grant: 1 passed, 0 failed" in summary
    assert "Total: 3 passed, 0 failed" in summary
