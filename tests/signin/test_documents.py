"""Client ID metadata documents, fetched from a TLS server of the test's own."""

import datetime
import json
import socket
import socketserver
import ssl
import threading
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from flask_questpie_mcp import ConfigurationError
from flask_questpie_mcp.signin import clients

from .flows import CALLBACK, Browser, Client, error_of
from .site import create_site

URL = "https://desk.test/client.json"
DOCUMENT = {"client_id": URL, "client_name": "Desk", "redirect_uris": [CALLBACK]}


def response(document=DOCUMENT, status=200, header="Content-Type: application/json"):
    return f"HTTP/1.1 {status} X\r\n{header}\r\n\r\n{json.dumps(document)}".encode()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=desk.test")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("desk.test")]), False)
        .sign(key, hashes.SHA256())
    )
    pem, path = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "desk.pem"
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    path.write_bytes(signed.public_bytes(pem) + key.private_bytes(pem, *plain))
    return path


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        server = self.server

        with suppress(OSError), server.tls.wrap_socket(self.request, True) as secure:
            server.requests.append(secure.recv(4096).decode())
            secure.sendall(server.response)

            while server.drip and not server.closing.wait(0.01):
                secure.sendall(server.drip)


@pytest.fixture
def publisher(certificate, fetcher_sockets, monkeypatch):
    """Every name resolves to this server, and every connection goes to it."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.tls.load_cert_chain(certificate)
        server.response, server.drip, server.closing = (
            response(),
            b"",
            threading.Event(),
        )
        server.requests, server.lookups, server.dialled = [], [], []
        server.addresses = ["127.0.0.1"]

        def resolve(host, *rest):
            server.lookups.append(host)
            return [(0, 0, 0, "", (address, 443)) for address in server.addresses]

        def connect(address, timeout):
            server.dialled.append(address)
            return socket.create_connection(server.server_address, timeout)

        fetcher_sockets.getaddrinfo, fetcher_sockets.create_connection = (
            resolve,
            connect,
        )
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def public(publisher, monkeypatch):
    """The publisher, with its address counted as a public one."""
    monkeypatch.setattr(clients, "is_public", "127.0.0.1".__eq__)
    return publisher


@pytest.fixture
def client(app):
    client = Client(app)
    client.id = URL
    return client


def test_client_signs_in_by_its_document(public, client, ann):
    """The name is resolved once, and the connection goes to the checked address."""
    public.response = response(DOCUMENT | {"logo_uri": "https://desk.test/logo.png"})
    html = ann.get(client.url()).text
    assert "published by <strong>desk.test</strong>" in html and "logo.png" not in html
    assert client.whoami(client.refresh(client.connect(ann)).json)["client"] == URL
    assert (public.lookups, public.dialled) == (["desk.test"], [("127.0.0.1", 443)])
    assert public.requests[0].startswith(
        "GET /client.json HTTP/1.1\r\nHost: desk.test\r\n"
    )


def test_nothing_is_fetched_for_a_stranger(public, app, client):
    Browser(app).get(client.url(), follow_redirects=True)
    assert error_of(client.exchange("code")) == (401, "invalid_client")
    assert public.lookups == []


@pytest.mark.parametrize(
    "url",
    [
        "http://desk.test/client.json",
        "https://desk.test",
        "https://desk.test/",
        "https://user@desk.test/client.json",
        "https://desk.test:443/client.json",
        "https://desk.test/client.json?a",
        "https://desk.test/client.json#a",
        "https://desk.test/a/../client.json",
        "https://desk.test/a/%2E%2e/client.json",
        "https://desk.test/a b\r\nX: y",
        "https://desk/client.json",
        "https://127.0.0.1/client.json",
        "https://[/client.json",
        "https://desk.test/" + "a" * 2048,
    ],
    ids=lambda url: ascii(url[:45]),
)
def test_invalid_url_is_not_fetched(public, client, ann, url):
    assert ann.get(client.url(client_id=url)).status_code == 400
    assert public.lookups == []


def test_loopback_address_is_refused(publisher, client, ann):
    refused = ann.get(client.url())
    assert (refused.status_code, publisher.dialled) == (502, [])
    assert "not public" not in refused.text


def test_log_says_how_to_pin_an_unreachable_document(publisher, client, ann, caplog):
    assert ann.get(client.url()).status_code == 502
    assert (
        f"pin a copy with MCP_CLIENT_DOCUMENTS = {{{URL!r}: document}}" in caplog.text
    )


def test_one_private_address_refuses_the_name(public, client, ann):
    public.addresses = ["127.0.0.1", "::1"]
    assert (ann.get(client.url()).status_code, public.dialled) == (502, [])


def test_which_addresses_are_public():
    """This only classifies text. Nothing is resolved or connected to."""
    special = """0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.0.0.9
        192.88.99.1 192.168.0.1 198.18.0.1 224.0.0.1 240.0.0.1 :: ::1 ::10.0.0.1
        ::ffff:10.0.0.1 64:ff9b::a00:1 2001::1 2001:db8::1 2002:a00:1:: 3fff::1 fc00::1
        fe80::1%1 fec0::1 ff0e::1"""
    assert list(filter(clients.is_public, special.split())) == []
    assert all(map(clients.is_public, ["11.0.0.1", "2600::1"]))


def test_certificate_must_match_the_name(public, client, ann):
    assert ann.get(client.url(client_id="https://other.test/c.json")).status_code == 502
    assert public.requests == []


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (response(status=302, header=f"Location: {URL}"), 502),
        (response(status=203), 502),
        (b"not HTTP\r\n", 502),
        (response(status=404), 400),
        (response([1]), 400),
        (response(DOCUMENT | {"client_id": URL + "x"}), 400),
        (response(DOCUMENT | {"client_name": None}), 400),
        (response(DOCUMENT | {"redirect_uris": [CALLBACK, "javascript://x/y"]}), 400),
        (
            response(DOCUMENT | {"token_endpoint_auth_method": "client_secret_post"}),
            400,
        ),
        (response(DOCUMENT | {"token_endpoint_auth_method": "private_key_jwt"}), 400),
        (response(DOCUMENT | {"padding": "x" * 20_000}), 400),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_unusable_response(public, client, ann, sent, status):
    """It gets an error page and no redirect, and is not cached."""
    public.response = sent
    refused = ann.get(client.url())
    assert (refused.status_code, refused.location, len(public.dialled)) == (
        status,
        None,
        1,
    )
    public.response = response()
    assert ann.get(client.url()).status_code == 200


@pytest.mark.parametrize(
    ("start", "drip", "seconds"),
    [
        (b"HTTP/1.1 200 X\r\nSlow: ", b"x", 0.2),
        (b"HTTP/1.1 200 X\r\n\r\n", b" ", 0.2),
        (b"", b"HTTP/1.1 100 X\r\n\r\n" * 1000, 600),
    ],
    ids=["slow header", "slow body", "endless"],
)
def test_whole_fetch_is_bounded(public, client, ann, monkeypatch, start, drip, seconds):
    monkeypatch.setattr(clients, "TIMEOUT_SECONDS", seconds)
    public.response, public.drip = start, drip
    assert ann.get(client.url()).status_code == 502


def test_slow_resolver_is_not_awaited(
    public, fetcher_sockets, client, ann, monkeypatch
):
    monkeypatch.setattr(clients, "TIMEOUT_SECONDS", 0.05)
    fetcher_sockets.getaddrinfo = lambda *args: public.closing.wait()
    assert ann.get(client.url()).status_code == 502


@pytest.mark.parametrize(
    ("policy", "seconds"),
    [("no-store", 300), ("max-age=900", 900), ("", 3600), ("max-age=9999999", 86_400)],
)
def test_cache_control_within_bounds(public, client, ann, advance, policy, seconds):
    public.response = response(header=f"Cache-Control: {policy}")
    ann.get(client.url())
    public.response = response(DOCUMENT | {"client_name": "Renamed"})
    advance(seconds - 30)
    assert "Renamed" not in ann.get(client.url()).text
    advance(31)
    assert "Renamed" in ann.get(client.url()).text


@pytest.mark.parametrize(("status", "page"), [(403, 200), (503, 200), (410, 400)])
def test_last_good_copy(public, client, ann, advance, status, page):
    """It serves until the document is withdrawn. No failure ends a grant."""
    tokens = client.connect(ann)
    public.response = response(status=status)
    advance(30 * 86_400)
    assert (ann.get(client.url()).status_code, len(public.dialled)) == (page, 2)
    assert client.refresh(tokens).status_code == 200


def test_fetches_are_limited_per_user(publisher, client, ann, bob):
    for _ in range(12):
        ann.get(client.url())

    bob.get(client.url())
    assert len(publisher.lookups) == 11


@pytest.mark.parametrize("config", [{"MCP_CLIENT_DOCUMENTS": False}])
def test_documents_can_be_turned_off(public, client, ann):
    metadata = client.get("/.well-known/oauth-authorization-server").json
    assert metadata["client_id_metadata_document_supported"] is False
    assert (ann.get(client.url()).status_code, public.lookups) == (400, [])


def test_invalid_pinned_document_fails_at_start():
    with pytest.raises(ConfigurationError, match="MCP_CLIENT_DOCUMENTS.*its own URL"):
        create_site(MCP_CLIENT_DOCUMENTS={URL + "x": DOCUMENT})
