"""``subscriptions/listen`` over HTTP, with the change made on another worker."""

import time

import pytest

from tests.support.apps import make_app
from tests.support.wire import Wire, headers_for, message

SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
LISTEN = {"notifications": {"toolsListChanged": True}}


def updated(stream):
    received = stream.next()
    assert received["method"] == "notifications/resources/updated"
    return received["params"]["uri"]


def test_advertised(connect):
    """With a store, clients are told that they can subscribe."""
    capabilities = connect().result("server/discover")["capabilities"]
    assert capabilities["tools"] == capabilities["prompts"] == {"listChanged": True}
    assert capabilities["resources"] == {"subscribe": True}


def test_every_worker_delivers(cluster, connect):
    """A change reaches the subscribers on each worker, tagged with their requests."""
    client = connect()
    streams = [client.listen("note://é") for _ in cluster.servers]
    connect().do("touch", uris=["note://é"])

    for stream in streams:
        params = stream.next()["params"]
        assert params == {"uri": "note://é", "_meta": {SUBSCRIPTION_ID: stream.id}}


def test_only_what_was_asked_for(connect):
    """A subscriber hears of no other resource, and of no list that it didn't name."""
    client = connect()
    notes, prompts = client.listen("note://1"), client.listen(promptsListChanged=True)
    client.do("touch", uris=["note://10"])
    client.do("reword_prompts")
    client.do("touch", uris=["note://1"])
    assert updated(notes) == "note://1"
    assert prompts.next()["method"] == "notifications/prompts/list_changed"


def test_checked_when_subscribed(cluster, connect):
    """A URI that a rule or a scope denies is left out, just as an unknown one is."""
    client = connect("|other")
    uris = ["secret://plan", "mail://inbox", "absent://x", "note://1"]
    stream = client.listen(*uris)
    assert stream.agreed == {"resourceSubscriptions": ["note://1"]}
    cluster.mark(client, "cleared").touch()

    for uri in uris:
        client.do("touch", uris=[uri])

    assert updated(stream) == "note://1"
    assert connect("|mail").listen(*uris).agreed["resourceSubscriptions"] == uris[1::2]


def test_checked_when_delivered(cluster, connect):
    """Once a rule denies a resource, its subscriber hears no more of it."""
    client = connect()
    cluster.mark(client, "cleared").touch()
    stream = client.listen("secret://plan", "note://1")
    client.do("touch", uris=["secret://plan"])
    assert updated(stream) == "secret://plan"
    cluster.mark(client, "cleared").unlink()

    for _ in range(2):
        client.do("touch", uris=["secret://plan"])
        client.do("touch", uris=["note://1"])
        assert updated(stream) == "note://1"


def test_revoked(cluster, connect):
    """A subscriber whose token was revoked is told nothing, and its stream ends."""
    client = connect()
    stream = client.listen("note://1")
    cluster.mark(client, "revoked").touch()
    connect().do("touch", uris=["note://1"])
    assert [each.get("id") for each in stream.rest()] == [stream.id]


def test_expired(connect):
    """A stream ends when its token expires, with a result that closes it."""
    expires = time.time() + 0.5
    stream = connect(f"@{expires}").listen("note://1")
    [last] = stream.rest()
    assert last["result"]["_meta"][SUBSCRIPTION_ID] == stream.id
    assert time.time() >= expires


def test_failed_call_announces_nothing(connect):
    """A change announced by a call that then fails is never delivered."""
    client = connect()
    stream = client.listen("note://1", "note://2")
    assert client.call("touch", uris=["note://1"], fail=True).code() == "internal"
    client.do("touch", uris=["note://2"])
    assert updated(stream) == "note://2"


def test_streams_hold_no_permit(cluster, connect):
    """With more streams than permits, calls work and every stream hears."""
    client = connect(servers=cluster.servers[-1:])
    streams = [client.listen("note://1") for _ in range(3 * cluster.process_limit)]
    client.do("touch", uris=["note://1"])
    assert {updated(stream) for stream in streams} == {"note://1"}


@pytest.mark.parametrize(
    ("wanted", "code"),
    [
        (None, "invalid_input"),
        ({"resourceSubscriptions": "note://1"}, "invalid_input"),
        ({"resourceSubscriptions": [1]}, "invalid_input"),
        ({"resourceSubscriptions": ["note://1"] * 513}, "input_too_large"),
    ],
)
def test_bad_filter(connect, wanted, code):
    """A malformed or oversized filter is refused, and opens no stream."""
    reply = connect().request("subscriptions/listen", {"notifications": wanted})
    assert not reply.streams
    assert reply.code() == code


def listen_in_process(app, **options):
    sent = message("subscriptions/listen", LISTEN)
    return app.test_client().post(
        "/mcp", json=sent, headers=headers_for(sent), **options
    )


def app_with_a_tool(**config):
    app, mcp = make_app(**config)
    mcp.tool("ping", access=True, scopes=False)(lambda args, ctx: "pong")
    return app


def test_stream_limit(storage_uri):
    """Past ``MCP_MAX_STREAMS`` a stream is ``busy``, until one is closed."""
    app = app_with_a_tool(MCP_STORAGE_URI=storage_uri, MCP_MAX_STREAMS=1)

    with listen_in_process(app, multithread=True) as first:
        assert first.mimetype == "text/event-stream"
        refusal = listen_in_process(app, multithread=True).json["error"]
        assert refusal["data"]["questpie/error"]["code"] == "busy"

    with listen_in_process(app, multithread=True) as second:
        assert second.mimetype == "text/event-stream"


def test_one_request_at_a_time():
    """A server that a stream would block refuses it, and says why."""
    response = listen_in_process(app_with_a_tool(MCP_STORAGE_URI="memory://"))
    assert "one request at a time" in response.json["error"]["message"]


def test_no_store():
    """With no store, subscriptions are neither advertised nor served."""
    wire = Wire(app_with_a_tool())
    assert wire.result("server/discover")["capabilities"]["tools"] == {}
    assert wire.send("subscriptions/listen", LISTEN)["error"]["code"] == -32601
