"""Requests as clients, proxies and browsers really send them."""

import json

import pytest
from flask import request
from marshmallow import fields
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.test import Client

from flask_questpie_mcp import public_error_code
from tests.support.apps import make_app
from tests.support.wire import LEGACY, MODERN, Wire, headers_for, message, validate

JSON = "application/json"
LIMIT = 2 << 20


def build(**config):
    app, mcp = make_app(**config)

    @mcp.tool(access=True, scopes=False, input_schema={"text": fields.Raw()})
    def echo(args, ctx):
        ctx.progress(1)
        return args

    @mcp.tool(access=True, scopes=False)
    def where(args, ctx):
        return {"url": request.url, "address": request.remote_addr}

    return app


def post(app, sent=None, path="/mcp", headers=None, version=MODERN, **options):
    sent = sent or message("tools/call", {"name": "echo"}, version=version)
    headers = headers_for(sent, version) | {"Content-Type": JSON} | (headers or {})
    headers = {name: value for name, value in headers.items() if value is not None}
    response = Client(app).post(path, data=json.dumps(sent), headers=headers, **options)

    if response.is_json:
        validate(response.json, sent["method"], version)

    return response


def post_bytes(app, body, **options):
    return app.test_client().post("/mcp", data=body, content_type=JSON, **options)


@pytest.mark.parametrize("path", ["/mcp", "/mcp/", "/mcp?from=settings"])
def test_path(path):
    """The endpoint answers with or without its slash, and never redirects."""
    response = post(build(), path=path)
    assert response.status_code == 200
    assert response.json["result"]["structuredContent"] == {}


@pytest.mark.parametrize("accept", [JSON, "*/*", "text/html", None])
def test_accept(accept):
    """A client that names no event stream gets JSON, even where there is progress."""
    sent = message("tools/call", {"name": "echo", "_meta": {"progressToken": 1}})
    response = post(build(), sent, headers={"Accept": accept})
    assert (response.status_code, response.mimetype) == (200, JSON)
    assert response.json["result"]["structuredContent"] == {}


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "application/json; charset=utf-8"},
        {"Content-Type": " Application/JSON ;charset=UTF-8"},
        {"MCP-Protocol-Version": f" {MODERN}\t", "Mcp-Name": " echo "},
        {"Mcp-Method": "tools/call ", "Authorization": " bearer   ann "},
    ],
)
def test_untidy_headers(headers):
    """Parameters, padding and case in headers change nothing."""
    assert post(build(), headers=headers).json["result"]["structuredContent"] == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text(encoding):
    """Text arrives as it was sent, in a body that may be indented or have a BOM."""
    params = {"name": "echo", "arguments": {"text": "Grüße 🌍\u2028"}}
    sent = message("tools/call", params, version=LEGACY)
    body = json.dumps(sent, ensure_ascii=False, indent=2).encode(encoding)
    result = post_bytes(build(), body).json["result"]
    assert result["structuredContent"] == params["arguments"]


@pytest.mark.parametrize("arguments", [None, {}, [], "", "{}"])
def test_no_arguments(arguments):
    """Every way of saying "no arguments" means it."""
    assert Wire(build()).value("echo", arguments) == {}


@pytest.mark.parametrize("id", [0, -1, 2**63, "", "0", "a\nb 🌍"])
def test_id(id):
    """The id is echoed as it was sent."""
    echoed = post(build(), message("tools/list", id=id)).json["id"]
    assert (echoed, type(echoed)) == (id, type(id))


def test_whole_float_id():
    """An id written as ``7.0`` is the integer that it stands for."""
    assert post(build(), message("tools/list", id=7.0)).json["id"] == 7


def test_path_prefix():
    """Mounted under a prefix and behind a proxy, a call sees the client's view."""
    app = build()
    site = ProxyFix(DispatcherMiddleware(None, {"/site": app}), x_host=1)
    forwarded = {"X-Forwarded-For": "203.0.113.9", "X-Forwarded-Host": "example.com"}
    sent = message("tools/call", {"name": "where"})
    assert post(site, sent, "/site/mcp", forwarded).json["result"][
        "structuredContent"
    ] == {"url": "http://example.com/site/mcp", "address": "203.0.113.9"}


def test_advertised_url():
    """The challenge's URL comes from ``MCP_PUBLIC_URL``, whatever ``Host`` says."""
    app = build(
        MCP_ALLOW_ANONYMOUS=False,
        MCP_PUBLIC_URL="https://example.com/site/mcp",
        MCP_OAUTH_ISSUER="https://id.example.com",
    )
    response = post(app, base_url="http://other.example")
    url = "https://example.com/.well-known/oauth-protected-resource/site/mcp"
    assert response.www_authenticate["resource_metadata"] == url


def test_unsupervised_path(caplog):
    """A request that reaches the view around the supervisor is not served."""
    assert (
        post(build(), path="/", environ_overrides={"PATH_INFO": "//mcp"}).status_code
        == 404
    )
    assert "without its deadline and limits" in caplog.text


def call_with(value):
    return (
        b'{"jsonrpc":"2.0","id":1,"method":"tools/call",'
        b'"params":{"name":"echo","arguments":{"text":%b}}}' % value
    )


UNREADABLE = {
    "empty": b"",
    "cut": call_with(b"1")[:-1],
    "two": call_with(b"1") * 2,
    "open brackets": b"[" * 10_000,
    "nested brackets": call_with(b"[" * 100_000 + b"]" * 100_000),
    "not UTF-8": call_with(b'"\xff\xfe"'),
    "UTF-16": call_with(b"1").decode().encode("utf-16"),
    "half a pair": call_with(b'"\\ud800"'),
    "NaN": call_with(b"NaN"),
    "overflow": call_with(b"1e999"),
    "5,000 digits": call_with(b"9" * 5000),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable(name):
    """What can't be read as JSON is a parse error, never a 500."""
    response = post_bytes(build(), UNREADABLE[name])
    assert (response.status_code, response.json["error"]["code"]) == (400, -32700)
    assert public_error_code(response.json) == "invalid_input"


def test_too_many_values():
    """A message with far too many values is refused by their count, unparsed."""
    response = post_bytes(build(), b"[" * 100_000)
    assert (response.status_code, response.json["error"]["code"]) == (413, -32600)
    assert public_error_code(response.json) == "input_too_large"


@pytest.mark.parametrize(
    ("sent", "id", "cause"),
    [
        ([message("ping")], None, "Batches"),
        ("ping", None, "JSON-RPC object"),
        ({"id": 1, "method": "ping"}, 1, "jsonrpc"),
        ({"jsonrpc": "2.0", "id": 1}, 1, "'method'"),
        ({"jsonrpc": "2.0", "id": 1, "method": ["ping"]}, 1, "'method'"),
        ({"jsonrpc": "2.0", "id": 1, "method": "ping", "params": [1]}, 1, "'params'"),
        *(
            ({"jsonrpc": "2.0", "id": id, "method": "ping"}, None, "'id'")
            for id in (None, True, 1.5, {}, "x" * 2000)
        ),
    ],
)
def test_not_json_rpc(sent, id, cause):
    """JSON that is no message is refused with its cause, and any sound id."""
    response = post_bytes(build(), json.dumps(sent))
    assert (response.status_code, response.json["id"]) == (400, id)
    assert response.json["error"]["code"] == -32600
    assert cause in response.json["error"]["message"]


def test_authenticated_first():
    """A caller who is not let in hears that, whatever they sent."""
    app = build(MCP_ALLOW_ANONYMOUS=False)
    assert post_bytes(app, b"{").status_code == 401
    known = {"Authorization": "Bearer ann"}
    assert post_bytes(app, b"{", headers=known).status_code == 400


@pytest.mark.parametrize(
    "sent",
    [
        {"method": "notifications/initialized"},
        {"method": "notifications/unheard_of"},
        {"method": "notifications/cancelled", "params": {"requestId": {}}},
        {"id": 1, "result": {}},
    ],
)
def test_no_answer_due(sent):
    """A notification or a response is accepted with an empty 202."""
    response = post_bytes(build(), json.dumps({"jsonrpc": "2.0"} | sent))
    assert (response.status_code, response.data) == (202, b"")


def test_call_without_id():
    """A call sent as a notification does not run."""
    app, mcp = make_app()
    ran = []
    mcp.tool("run", access=True, scopes=False)(lambda args, ctx: ran.append(1))
    sent = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "run"}}
    assert post_bytes(app, json.dumps(sent)).status_code == 202
    assert not ran


@pytest.mark.parametrize("method", ["GET", "DELETE", "PUT", "PATCH", "HEAD"])
def test_method(method):
    """With no session to be had, only POST is allowed."""
    response = build().test_client().open("/mcp", method=method)
    assert response.status_code == 405
    assert "POST" in response.allow
    assert bool(response.data) == (method != "HEAD")


@pytest.mark.parametrize(
    "media_type",
    [None, "text/plain", "application/x-www-form-urlencoded", "text/plain;" + JSON],
)
def test_media_type(media_type):
    """Nothing that a form on another site could send is accepted."""
    response = post(build(), headers={"Content-Type": media_type})
    assert response.status_code == 415
    assert JSON in response.json["error"]["message"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(LIMIT, 200), (LIMIT + 1, 413)])
def test_body_limit(size, status, chunked):
    """A body may take 2 MiB and no more, with or without a length."""
    unsized = {"HTTP_TRANSFER_ENCODING": "chunked", "wsgi.input_terminated": True}
    response = post_bytes(
        build(),
        call_with(b"1").ljust(size),
        environ_overrides=unsized if chunked else {},
    )
    assert response.status_code == status
    assert public_error_code(response.json) == {413: "input_too_large"}.get(status)


def test_http_off():
    """``MCP_HTTP = False`` answers 404, and leaves the rest of the app alone."""
    app = build(MCP_HTTP=False)
    app.get("/mcp/guide")(lambda: "A page.")
    assert post(app, headers={"Authorization": "Bearer ann"}).status_code == 404
    assert app.test_client().get("/mcp/guide").text == "A page."


@pytest.mark.flask3
def test_trusted_hosts():
    """Flask's ``TRUSTED_HOSTS`` guards the endpoint as it does any view."""
    app = build(TRUSTED_HOSTS=["example.com"])
    assert post(app, base_url="http://example.com").status_code == 200
    assert post(app, base_url="http://other.example").status_code == 400
