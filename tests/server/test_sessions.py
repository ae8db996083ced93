"""Legacy sessions, where each request reaches a different worker than the last."""

from contextlib import suppress

import pytest

from tests.support.apps import make_app
from tests.support.waiting import eventually
from tests.support.wire import LEGACY, Wire


@pytest.fixture
def client(connect):
    return connect(legacy=True)


def levels(client):
    *logs, _ = client.call("chatter").rest()
    return [log["params"]["level"] for log in logs]


def stopped(cluster, client):
    with suppress(FileNotFoundError):
        return "stopped" in cluster.mark(client, "journal").read_text()


def test_any_worker(cluster, client):
    """A session that one worker started is served by all."""
    results = [client.call("worker").last()["result"] for _ in cluster.servers]
    pids = {result["structuredContent"]["pid"] for result in results}
    assert pids == {server.workers[0] for server in cluster.servers}


def test_no_store_no_session():
    """With no store, ``initialize`` starts no session."""
    wire = Wire(make_app()[0], version=LEGACY)
    wire.result("initialize", {"protocolVersion": LEGACY, "capabilities": {}})
    assert "Mcp-Session-Id" not in wire.response.headers


def test_log_level(cluster, connect, client):
    """The level that a session set holds on every worker, and for no other session."""
    assert levels(client) == ["info", "error"]
    client.result("logging/setLevel", {"level": "error"})
    assert all(levels(client) == ["error"] for _ in cluster.servers)
    assert levels(connect(legacy=True)) == ["info", "error"]


def test_questions(client):
    """A handler's questions go out on its stream, and are answered through others."""
    call = client.call("introduce")

    for asked, text in (("First name?", "Zoë"), ("Last name?", "Ng")):
        question = call.next()
        assert question["params"]["message"] == asked
        assert client.answer(question, text) == 202

    assert call.text() == "Zoë Ng"


def test_same_handler_for_modern(connect):
    """The same handler serves a modern client, whose retries reach other workers."""
    client, params = connect(), {"name": "introduce"}
    params["_meta"] = {
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}
    }

    for key, text in (("first", "Zoë"), ("last", "Ng")):
        params["requestState"] = client.result("tools/call", params)["requestState"]
        params["inputResponses"] = {
            key: {"action": "accept", "content": {"text": text}}
        }

    assert client.request("tools/call", params).text() == "Zoë Ng"


def test_malformed_answer(client):
    """An answer that doesn't fit the form is asked for again."""
    call = client.call("introduce")
    client.answer(call.next(), result={"action": "accept", "content": {}})
    again = call.next()
    assert again["params"]["message"] == "First name?"
    client.answer(again, result={"action": "decline"})
    assert call.text() == "decline"


def test_error_for_an_answer(client):
    """A client that answers with an error fails the call."""
    call = client.call("introduce")
    client.answer(call.next(), error={"code": -32603, "message": "No user."})
    assert call.code() == "tool_error"


def test_client_without_the_capability(connect):
    """A client that declared no elicitation is not asked."""
    client = connect()
    client.initialize(capabilities={})
    [reply] = client.call("introduce").rest()
    assert reply["result"]["isError"]
    assert "a client that declares elicitation" in reply["result"]["content"][0]["text"]


def test_waiting_holds_no_permit(cluster, connect):
    """More questions than there are permits can be open at once."""
    client = connect(servers=cluster.servers[:1], legacy=True)
    calls = [client.call("introduce") for _ in range(cluster.process_limit + 1)]

    for call in calls:
        client.answer(call.next(), result={"action": "cancel"})
        assert call.text() == "cancel"


@pytest.mark.parametrize("id", [0, "a:b"])
def test_cancel(cluster, client, id):
    """A cancellation stops the call that it names, and no other."""
    call, other = client.hold(id), client.hold("0")
    assert client.cancel(id) == 202
    assert call.rest() == []
    eventually(lambda: stopped(cluster, client))
    cluster.mark(client, "released").touch()
    assert other.text() == "released"


def test_cancel_with_every_permit_taken(cluster, connect):
    """A cancellation gets through although each worker, and the caller, is full."""
    calls = []

    for server in cluster.servers:
        for _ in range(cluster.process_limit // cluster.principal_limit):
            client = connect(servers=[server], legacy=True)
            calls += [(client, client.hold()) for _ in range(cluster.principal_limit)]

    late = connect()
    assert {late.call("worker").code() for _ in cluster.servers} == {"busy"}
    elsewhere = connect(servers=cluster.servers[:1])
    owner, call = calls.pop()
    elsewhere.token, elsewhere.session = owner.token, owner.session
    elsewhere.version = LEGACY
    assert elsewhere.cancel(call.id) == 202
    assert call.rest() == []

    for client, call in calls:
        cluster.mark(client, "released").touch()
        assert call.text() == "released"


def test_cancel_a_question(client):
    """A call that waits for an answer can be cancelled."""
    call = client.call("introduce")
    call.next()
    client.cancel(call.id)
    assert call.rest() == []


def test_subscribe(client):
    """A session's stream follows its subscriptions, made before or after it opened."""
    client.result("resources/subscribe", {"uri": "note://early"})
    stream = client.http("GET")
    client.result("resources/subscribe", {"uri": "note://late"})

    for uri in ("note://early", "note://late"):
        client.do("touch", uris=[uri])
        assert stream.next()["params"] == {"uri": uri}

    client.result("resources/unsubscribe", {"uri": "note://early"})
    client.do("touch", uris=["note://early"])
    client.do("touch", uris=["note://late"])
    assert stream.next()["params"] == {"uri": "note://late"}
    client.do("reword_prompts")
    assert stream.next()["method"] == "notifications/prompts/list_changed"


def test_subscribe_denied(client):
    """Subscribing to a denied resource fails just as for an unknown one."""
    denied, unknown = (
        client.request("resources/subscribe", {"uri": uri}).last()["error"]
        for uri in ("secret://plan", "absent://plan")
    )
    assert (denied["code"], denied["message"]) == (unknown["code"], unknown["message"])


def test_newer_stream_replaces(client):
    """A session's second stream ends its first, so nothing is said twice."""
    first, second = client.http("GET"), client.http("GET")
    assert first.rest() == []
    client.do("reword_prompts")
    assert second.next()["method"] == "notifications/prompts/list_changed"


def test_end(cluster, client):
    """Ending a session closes its stream and questions, and it is 404 everywhere."""
    stream, call = client.http("GET"), client.call("introduce")
    call.next()
    assert client.http("DELETE").status == 204
    assert stream.rest() == []
    assert call.rest() == []
    assert {client.request("ping").status for _ in cluster.servers} == {404}


def test_changed_id(client):
    """A session id that was tampered with is unknown."""
    client.session = "x" + client.session
    assert client.request("ping").status == 404


@pytest.mark.parametrize("steals", [True, False], ids=["stolen id", "own session"])
def test_another_principal(cluster, connect, client, steals):
    """No other caller can answer, cancel, watch or end what a session does."""
    client.result("resources/subscribe", {"uri": "note://own"})
    running, asking = client.hold(), client.call("introduce")
    question = asking.next()
    other = connect(legacy=True)

    if steals:
        other.session = client.session
        assert other.http("GET").status == other.http("DELETE").status == 404
    else:
        stream = other.http("GET")
        client.do("touch", uris=["note://own"])
        other.result("resources/subscribe", {"uri": "note://other"})
        client.do("touch", uris=["note://other"])
        assert stream.next()["params"] == {"uri": "note://other"}

    statuses = {other.answer(question, "Eve")}
    statuses |= {other.cancel(running.id), other.cancel(asking.id)}
    assert statuses == {404 if steals else 202}
    client.answer(question, "Zoë")
    client.answer(asking.next(), "Ng")
    assert asking.text() == "Zoë Ng"
    cluster.mark(client, "released").touch()
    assert running.text() == "released"
