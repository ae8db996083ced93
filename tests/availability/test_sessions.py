"""However many sessions a principal starts, the store keeps a bounded number."""

import pytest

from flask_questpie_mcp import public_error_code
from tests.support.apps import make_app
from tests.support.redis import redis_server

from .site import in_session

SET_LEVEL = "logging/setLevel", {"level": "error"}
SUBSCRIBE = "resources/subscribe", {"uri": "note://1"}


def app_with(uri="memory://", **config):
    app, mcp = make_app(MCP_STORAGE_URI=uri, MCP_INLINE=True, **config)
    mcp.resource("note://1", name="note", access=True, scopes=False)(lambda a, c: "")
    mcp.tool("log", access=True, scopes=False)(lambda a, ctx: ctx.log("info", "Hi."))
    return app


def end(client):
    return client.http.delete("/mcp", headers=client.headers)


def status_of(client):
    client.send("ping")
    return client.response.status_code


@pytest.mark.integration
@pytest.mark.parametrize(
    ("use", "limit"),
    [
        (lambda client: client.result(*SET_LEVEL), 33),
        (lambda client: client.result(*SUBSCRIBE), 134),
        (end, 101),
    ],
    ids=["setLevel", "subscribe", "DELETE"],
)
def test_the_number_of_keys_stops_growing(use, limit):
    with redis_server() as redis, redis.client() as operator:
        app = app_with(redis.uri)

        for _ in range(limit + 5):
            use(in_session(app, "ann"))

        assert operator.dbsize() == limit
        assert all(operator.ttl(key) > 0 for key in operator.keys())


def test_the_oldest_sessions_of_that_principal_alone_give_way():
    """A log level is forgotten. A subscriber is told to initialize again."""
    app = app_with()
    other, quiet, subscriber = (in_session(app, user) for user in ("bob", "ann", "ann"))
    other.result(*SET_LEVEL)
    quiet.result(*SET_LEVEL)
    subscriber.result(*SUBSCRIBE)

    for _ in range(32):
        (newest := in_session(app, "ann")).result(*SET_LEVEL)

    for client, logs in [(other, 0), (newest, 0), (quiet, 1)]:
        client.call("log")
        assert len(client.notifications) == logs

    assert status_of(subscriber) == 404


def test_an_ended_session_never_comes_back():
    """Past the limit, ending one is declined instead."""
    app = app_with()
    clients = [in_session(app, "ann") for _ in range(101)]
    assert [end(client).status_code for client in clients] == [204] * 100 + [405]
    assert [status_of(client) for client in clients] == [404] * 100 + [200]
    assert end(in_session(app, "bob")).status_code == 204


def test_whatever_writes_to_a_session_counts_against_the_rate_limit():
    app = app_with(MCP_RATE_LIMIT="4/hour")
    client = in_session(app, "ann")
    client.result(*SET_LEVEL)
    client.result(*SUBSCRIBE)
    client.result("resources/unsubscribe", {"uri": "note://1"})
    assert end(client).status_code == 204
    client = in_session(app, "ann")
    assert public_error_code(client.send(*SET_LEVEL)) == "busy"
    assert public_error_code(end(client).json) == "busy"
    assert status_of(client) == 200
