"""Dynamic registration is open to anyone, so it is strict and bounded."""

import pytest

from flask_questpie_mcp.signin import clients

from .flows import CALLBACK, Client, error_of

URL = "/mcp/oauth/register"


@pytest.mark.parametrize(
    "uri",
    [
        "javascript://x/%0Aalert(1)",
        "JavaScript:/x",
        "data:text/html,x",
        "file:///etc/passwd",
        "ms-settings://x",
        "x-safari-https://client.example/",
        "http://client.example/callback",
        "http://localhost.client.example/",
        "http://localhost:1@client.example/",
        "https://user@client.example/",
        "https://client.example\\@other.example/",
        "https://client%2eexample/",
        "https://client.example/#fragment",
        "https://client.example/\r\nSet-Cookie: a=b",
        "https://clíent.example/",
        "https:///callback",
        "https://[/",
        "/callback",
        "https://client.example/" + "a" * 2048,
    ],
    ids=lambda uri: ascii(uri[:45]),
)
def test_unsafe_redirect_uri(app, rows, uri):
    response = Client(app).register(redirect_uris=[CALLBACK, uri])
    assert error_of(response) == (400, "invalid_redirect_uri")
    assert rows()["mcp_clients"] == []


@pytest.mark.parametrize(
    "changes",
    [
        {"redirect_uris": None},
        {"redirect_uris": []},
        {"redirect_uris": 5},
        {"redirect_uris": [CALLBACK] * 21},
        {"client_name": ["a"]},
        {"client_name": "\ud83d"},
        {"client_name": "a" * 20_000},
        {"grant_types": ["client_credentials"]},
        {"token_endpoint_auth_method": "private_key_jwt"},
    ],
)
def test_invalid_metadata(app, rows, changes):
    response = Client(app).register(**changes)
    assert response.status_code == 400
    assert response.json["error_description"]
    assert rows()["mcp_clients"] == []


@pytest.mark.parametrize("body", [b"", b"[1]", b"\xff", b'{"a":' + b"[" * 9000])
def test_body_is_not_metadata(client, body):
    assert error_of(client.post(URL, data=body)) == (400, "invalid_client_metadata")


def test_large_body_is_not_read(client):
    assert error_of(client.post(URL, data=b" " * 100_000)) == (413, "invalid_request")


def test_only_a_confidential_client_gets_a_secret(client, rows):
    assert client.secret is None
    client.register(token_endpoint_auth_method="client_secret_post")
    assert client.secret and client.secret not in str(rows())


def test_client_cannot_choose_its_id(client):
    client.register(client_id="https://claude.example/client.json")
    assert client.id.isalnum()


def test_name_is_one_short_line(client):
    response = client.register(client_name=" Desk\n\u202e\x00top " + "x" * 200)
    assert response.json["client_name"] == "Desk top " + "x" * 71


def test_rate_is_limited_by_address(app):
    client = Client(app)
    assert [client.register().status_code for _ in range(60)] == [201] * 60
    refused = client.register()
    assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)
    other = {"environ_base": {"REMOTE_ADDR": "192.0.2.7"}}
    assert (
        client.post(URL, json={"redirect_uris": [CALLBACK]}, **other).status_code == 201
    )


def test_unused_clients_are_bounded(app, client, ann, rows, advance, monkeypatch):
    """The oldest unused ones make room. One with a grant stays."""
    monkeypatch.setattr(clients, "MAX_UNUSED", 2)
    client.connect(ann)
    ids = []

    for _ in range(4):
        advance(1)
        ids.append(Client(app).register().json["client_id"])

    assert {row["client_id"] for row in rows()["mcp_clients"]} == {client.id, *ids[2:]}
