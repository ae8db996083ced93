"""Deadlines, streams and bodies on real servers, with threads and with gevent."""

import json
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from flask_questpie_mcp import public_error_code
from tests.support.servers import KINDS, serve
from tests.support.wire import MODERN, headers_for, message, validate
from tests.transports.app import PERMITS

pytestmark = pytest.mark.integration

PATIENCE = 60


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("served"))
    factory = f"tests.transports.app:create_app({directory!r})"

    with serve(factory, request.param) as server:
        yield server


@contextmanager
def send(server, method, path, body=None, headers=()):
    with closing(
        HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    ) as connection:
        connection.request(method, path, body, dict(headers))

        with connection.getresponse() as response:
            yield response


def get(server, path):
    with send(server, "GET", path) as response:
        return json.load(response)


def post(server, params, token="ann", wrap=bytes):
    sent = message("tools/call", params)
    headers = headers_for(sent) | {
        "Content-Type": "application/json",
        "Authorization": f"Bearer {token}",
    }
    return send(server, "POST", "/mcp", wrap(json.dumps(sent).encode()), headers)


def code(server, name, token="ann"):
    with post(server, {"name": name}, token) as response:
        return public_error_code(validate(json.load(response), "tools/call", MODERN))


def in_chunks(body, size):
    return (body[start : start + size] for start in range(0, len(body), size))


def test_stuck(server):
    """With every permit stuck past its deadline, agents are busy but not the site."""
    # On a loaded machine a call may time out before its handler has begun.
    for n in range(50):
        if get(server, "/status")["events"].get("stuck") == PERMITS:
            break

        assert code(server, "stuck", f"user{n}") in ("timeout", "busy")

    before = get(server, "/status")
    assert before["events"]["stuck"] == PERMITS
    assert {code(server, "stuck", f"other{n}") for n in range(40)} == {"busy"}
    after = get(server, "/status")
    assert after["events"] == before["events"]
    assert after["threads"] <= before["threads"] + PERMITS
    get(server, "/release")
    assert get(server, f"/status/unstuck/{PERMITS}")["rows"] == 0
    assert any(code(server, "echo") is None for _ in range(1000))


def test_closed_stream(server):
    """Reports arrive while the handler runs, and hanging up stops and undoes it."""
    meta = {"progressToken": "t", "io.modelcontextprotocol/logLevel": "info"}

    with post(server, {"name": "tick", "_meta": meta}) as response:
        assert response.getheader("Content-Type") == "text/event-stream"
        events = (
            json.loads(line[5:]) for line in response if line.startswith(b"data:")
        )
        heard = [validate(next(events), "tools/call", MODERN) for _ in range(3)]

    assert [each["params"] for each in heard] == [
        {"level": "info", "data": "Begun."},
        {"progressToken": "t", "progress": 0},
        {"progressToken": "t", "progress": 1},
    ]
    status = get(server, "/status/cancelled/1")
    assert (status["events"]["cancelled"], status["rows"]) == (1, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="Needs Linux's POLLRDHUP.")
@pytest.mark.parametrize("kind", ["gthread", "gevent", "development"])
def test_abandoned_before_any_reply(kind, tmp_path):
    """A client that gives up on a silent call stops and undoes it too."""
    sent = message("tools/call", {"name": "silent"})
    headers = headers_for(sent) | {"Content-Type": "application/json"}

    with serve(f"tests.transports.app:create_app({str(tmp_path)!r})", kind) as server:
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/mcp", json.dumps(sent), headers)
            get(server, "/status/silent/1")

        status = get(server, "/status/silenced/1")

    assert (status["events"]["abandoned"], status["rows"]) == (1, 0)


def test_chunked(server):
    """A body that comes in chunks is read whole."""
    params = {"name": "echo", "arguments": {"text": "Grüße " * 3000}}

    with post(server, params, wrap=lambda body: in_chunks(body, 999)) as response:
        assert json.load(response)["result"]["structuredContent"] == params["arguments"]


@pytest.mark.parametrize("wrap", [bytes, lambda body: in_chunks(body, 1 << 16)])
def test_too_large(server, wrap):
    """A client that is still sending an oversized body gets to read the 413."""
    params = {"name": "echo", "arguments": {"text": "x" * (6 << 20)}}

    with post(server, params, wrap=wrap) as response:
        assert response.status == 413
        assert public_error_code(json.load(response)) == "input_too_large"


def test_one_connection(server):
    """Refusals and empty replies leave a connection fit for the next request."""
    ping = json.dumps(message("ping", version="2025-11-25"))
    notice = '{"jsonrpc": "2.0", "method": "notifications/initialized"}'

    with closing(
        HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    ) as connection:
        for method, body, media_type, status in [
            ("HEAD", None, "", 405),
            ("OPTIONS", None, "", 204),
            ("POST", ping, "text/plain", 415),
            ("POST", notice, "application/json", 202),
            ("POST", ping, "application/json", 200),
        ]:
            connection.request(method, "/mcp", body, {"Content-Type": media_type})

            with connection.getresponse() as response:
                response.read()
                assert response.status == status
