"""What a request that is held open does while it waits."""

import threading

from flask import abort
from sqlalchemy import create_engine, text
from sqlalchemy.orm import scoped_session, sessionmaker

from flask_questpie_mcp.server import streams
from tests.support.apps import make_app
from tests.support.wire import LEGACY, Wire, headers_for, message, messages_in


def events_of(response):
    for chunk in response.response:
        yield from messages_in(response.content_type, chunk.decode())


def listen(app):
    wanted = {"notifications": {"resourceSubscriptions": ["note://1"]}}
    sent = message("subscriptions/listen", wanted)
    return app.test_client().post(
        "/mcp", json=sent, headers=headers_for(sent), multithread=True
    )


def app_with_a_note(uri, access=True, **options):
    app, mcp = make_app(MCP_STORAGE_URI=uri, **options)
    mcp.resource("note://1", name="note", access=access, scopes=False)(lambda a, c: "")
    return app, mcp


def test_no_database_connection(storage_uri, tmp_path):
    """A rule that queries leaves no connection with the stream."""
    engine = create_engine(f"sqlite:///{tmp_path}/db")
    session, during = scoped_session(sessionmaker(engine)), []

    def rule(ctx):
        ctx.db_session.execute(text("SELECT 1"))
        during.append(engine.pool.checkedout())
        return True

    app, mcp = app_with_a_note(storage_uri, rule, db_session=session)

    with listen(app) as response:
        events = events_of(response)
        next(events)
        assert engine.pool.checkedout() == 0
        mcp.resource_updated("note://1")
        assert next(events)["params"]["uri"] == "note://1"
        assert engine.pool.checkedout() == 0

    engine.dispose()
    assert during == [1, 1]


def test_forbidden_channel(redis, caplog):
    """If Redis lets the app use keys but no channel, the log says why it is busy."""
    with redis.client() as operator:
        operator.execute_command("ACL", "SETUSER", "default", "resetchannels")

    app, _ = app_with_a_note(redis.uri)
    assert listen(app).json["error"]["data"]["questpie/error"]["code"] == "busy"
    assert "Redis refused the channel questpie-mcp:v1:" in caplog.text


def test_busy_app_delays_a_delivery(storage_uri):
    """A change is still delivered if the app's hooks are too busy at first."""
    app, mcp = app_with_a_note(storage_uri)
    refusals = []

    @app.before_request
    def shed_load():
        if refusals:
            abort(refusals.pop())

    with listen(app) as response:
        events = events_of(response)
        next(events)
        refusals += [429, 429]
        mcp.resource_updated("note://1")
        assert next(events)["params"]["uri"] == "note://1"

    assert refusals == []


def test_checks_take_turns():
    """Subscribers woken together all hear, and are checked two at a time."""
    running, counts, heard = [], [], []
    pair, checking = threading.Barrier(2, timeout=30), threading.Event()

    def rule(ctx):
        if checking.is_set():
            running.append(None)
            counts.append(len(running))
            pair.wait()
            running.pop()

        return True

    def hear(response):
        with response:
            *_, last = zip(range(2), events_of(response), strict=False)
            heard.append(last[1]["params"]["uri"])

    app, mcp = app_with_a_note("memory://", rule, MCP_MAX_STREAMS_PER_PRINCIPAL=12)
    threads = [threading.Thread(target=hear, args=[listen(app)]) for _ in range(12)]
    checking.set()
    mcp.resource_updated("note://1")

    for thread in threads:
        thread.start()

    for thread in threads:
        thread.join()

    assert heard == ["note://1"] * 12
    assert max(counts) == 2


def test_unanswered_question(storage_uri, monkeypatch):
    """A question that is never answered ends its call with ``timeout``."""
    monkeypatch.setattr(streams, "QUESTION_SECONDS", 0.05)
    app, mcp = make_app(MCP_STORAGE_URI=storage_uri)
    mcp.tool("ask", access=True, scopes=False)(lambda a, ctx: ctx.ask("k", "Sure?", {}))
    wire = Wire(app, version=LEGACY)
    hello = {"protocolVersion": LEGACY, "capabilities": {"elicitation": {}}}
    wire.result("initialize", hello)
    wire.headers["Mcp-Session-Id"] = wire.response.headers["Mcp-Session-Id"]
    sent = message("tools/call", {"name": "ask"}, version=LEGACY)
    headers = headers_for(sent, LEGACY) | wire.headers

    with wire.http.post("/mcp", json=sent, headers=headers, multithread=True) as reply:
        question, last = events_of(reply)

    assert question["method"] == "elicitation/create"
    assert last["result"]["_meta"]["questpie/error"]["code"] == "timeout"
