"""What the release handed to clients or left in Redis still opens."""

import json
from itertools import islice
from pathlib import Path

import pytest
from itsdangerous import TimestampSigner

from tests.support.redis import redis_server
from tests.support.wire import LEGACY, STREAM, Wire

from .record import CAPABILITIES, LEND

STORED = json.loads(Path(__file__).with_name("stored.json").read_text())


@pytest.fixture(autouse=True)
def at_the_time_of_recording(monkeypatch):
    monkeypatch.setattr(TimestampSigner, "get_timestamp", lambda self: STORED["time"])


@pytest.fixture(scope="module")
def server():
    with redis_server() as server:
        yield server


@pytest.fixture
def redis(server):
    """A connection to a Redis that holds what the release wrote."""
    with server.client() as connection:
        connection.flushall()
        lease_ends = (connection.time()[0] + 600) * 1000

        for key, record in STORED["keys"].items():
            match record:
                case {"type": "hash", "value": value}:
                    connection.hset(key, mapping=value)
                case {"type": "string", "value": value}:
                    connection.set(key, value, ex=3600)
                case {"type": "zset", "value": value}:
                    connection.zadd(key, dict.fromkeys(value, lease_ends))

        yield connection


@pytest.fixture
def app(make_app, server, redis):
    return make_app(MCP_STORAGE_URI=server.uri)


def in_session(app, name, user="1"):
    client = Wire(app, user, version=LEGACY)
    client.headers["Mcp-Session-Id"] = STORED[name]
    return client


def test_cursors_give_the_same_pages(make_app):
    client = Wire(make_app(), "1")
    pages = [client.value("books_list", c["arguments"]) for c in STORED["cursors"]]
    assert [page["docs"] for page in pages] == [c["docs"] for c in STORED["cursors"]]


def test_request_state_gives_the_earlier_answer(make_app):
    client = Wire(make_app(), "1", capabilities=CAPABILITIES)
    answers = {"roots": {"roots": []}}
    params = {"requestState": STORED["request_state"], "inputResponses": answers}
    result = client.result("tools/call", LEND | params)
    assert result["structuredContent"] == {"action": "accept", "days": 14, "roots": 0}


def test_a_session_keeps_its_capabilities_and_log_level(app):
    client = in_session(app, "session")
    assert client.value("whoami")["capabilities"] == ["elicitation", "roots"]
    assert client.notifications == []  # The tool's warning is below "error".


@pytest.mark.parametrize(("name", "user"), [("ended_session", "1"), ("session", "2")])
def test_a_session_that_has_ended_or_is_anothers_is_unknown(app, name, user):
    client = in_session(app, name, user)
    client.send("tools/list")
    assert client.response.status_code == 404


def test_a_subscriber_hears_what_the_release_publishes(app, redis):
    client, sent = in_session(app, "session"), STORED["message"]

    with client.http.get(
        "/mcp", headers=client.headers | {"Accept": STREAM}, multithread=True
    ) as response:
        redis.publish(sent["channel"], bytes.fromhex(sent["hex"]))
        assert any(b"shelves://a" in chunk for chunk in islice(response.response, 3))


def test_changes_to_tools_hold(app):
    app.mcp.get_tool("sign_up").enable()
    tools = Wire(app, "1").tools()
    assert not tools.keys() & {"give", "sign_up"}
    assert tools["fine"]["title"] == "Fee"
    assert tools["fine"]["description"] == "Work out a fee."


def test_a_permit_held_by_the_release_counts(make_app, server, redis):
    app = make_app(MCP_STORAGE_URI=server.uri, MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1)
    assert Wire(app, "2").error("fine", {"days": 1})[0] == "busy"
    assert Wire(app, "1").value("fine", {"days": 1})


def test_a_rate_window_opened_by_the_release_goes_on(app, redis):
    (key,) = (key for key in STORED["keys"] if ":rate:" in key and key.endswith(":2"))
    Wire(app, "2").value("fine", {"days": 1})
    assert int(redis.get(key)) == int(STORED["keys"][key]["value"]) + 1
