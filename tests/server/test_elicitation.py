"""Questions to a modern client, which answers by calling again."""

import time
from contextlib import closing

import pytest
from marshmallow import fields, validate
from mcp_types import (
    CreateMessageRequest,
    CreateMessageRequestParams,
    ElicitRequest,
    ElicitRequestURLParams,
    ListRootsRequest,
)
from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

from flask_questpie_mcp import public_error_code
from tests.support.apps import OPEN, make_app
from tests.support.wire import LEGACY, Wire, headers_for, message, messages_in

FORMS = {"elicitation": {"form": {}}}
AGE = {"age": fields.Integer(required=True, validate=validate.Range(min=0))}
SAMPLE = CreateMessageRequest(
    params=CreateMessageRequestParams(messages=[], max_tokens=5)
)
VISIT = ElicitRequest(
    params=ElicitRequestURLParams(message="Pay.", url="https://example.com/pay")
)


def accept(**content):
    return {"action": "accept", "content": content}


def interview(args, ctx):
    first = ctx.ask("first", "How old?", AGE)
    second = ctx.ask("second", "And now?", AGE)
    return f"{first.action} {first.data}, {second.action} {second.data}"


def worker(token="ann", capabilities=FORMS, handler=interview, **config):
    """A client of a new app, which shares only its config with any other."""
    app, mcp = make_app(**config)

    for name in ("interview", "other"):
        mcp.tool(name, **OPEN, input_schema={"id": fields.Integer()})(handler)

    mcp.prompt("interview", **OPEN)(handler)
    mcp.resource("a:b", **OPEN)(handler)
    return Wire(app, token, capabilities=capabilities)


def call(wire, answers=None, state=None, **params):
    params = {
        "name": "interview",
        "inputResponses": answers,
        "requestState": state,
    } | params
    return wire.send("tools/call", {k: v for k, v in params.items() if v is not None})


def half_way():
    """The state of a call whose first question has been answered."""
    return call(worker(), {"first": accept(age=7)})["result"]["requestState"]


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("tools/call", {"name": "interview"}),
        ("prompts/get", {"name": "interview"}),
        ("resources/read", {"uri": "a:b"}),
    ],
)
def test_rounds(method, params):
    """Each round may reach another worker, and brings only its own answer."""
    result = worker().result(method, params)

    for key, answer in (("first", accept(age="7")), ("second", {"action": "decline"})):
        assert result["resultType"] == "input_required"
        assert [*result["inputRequests"]] == [key]
        retry = {
            "inputResponses": {key: answer},
            "requestState": result["requestState"],
        }
        result = worker().result(method, params | retry)

    assert result["resultType"] == "complete"
    assert "accept {'age': 7}, decline None" in str(result)


def test_question():
    """The question is a form, with the schema's types and bounds."""
    request = call(worker())["result"]["inputRequests"]["first"]
    assert request["method"] == "elicitation/create"
    assert request["params"]["message"] == "How old?"
    schema = request["params"]["requestedSchema"]
    assert schema["properties"] == {"age": {"type": "integer", "minimum": 0}}
    assert schema["required"] == ["age"]


def test_without_state():
    """A retry needs no state, and answers that nobody asked for are ignored."""
    answers = {"first": accept(age=1), "second": {"action": "cancel"}, "third": 3}
    assert "cancel None" in str(call(worker(), answers)["result"]["content"])


def asking(kind, subject):
    """A handler whose one question depends on ``subject[0]``."""

    def handler(args, ctx):
        said = subject[0]
        prompt = CreateMessageRequestParams(
            messages=[], max_tokens=5, system_prompt=said
        )
        link = ElicitRequestURLParams(message="Pay.", url=f"https://a.example/?{said}")

        match kind:
            case "message":
                ctx.ask("q", f"Delete {said} drafts?", {})
            case "form":
                ctx.ask("q", "Which?", {said: fields.Boolean()})
            case "url":
                ctx.request_input({"q": ElicitRequest(params=link)})
            case "sampling":
                ctx.request_input({"q": CreateMessageRequest(params=prompt)})

        return f"Did {said}."

    return handler


@pytest.mark.parametrize("kind", ["message", "form", "url", "sampling"])
def test_answer_counts_only_for_the_question_shown(kind):
    """If the question is another by the time of the answer, it is asked again."""
    subject = ["two"]
    capabilities = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
    wire = worker(capabilities=capabilities, handler=asking(kind, subject))
    reply = {"role": "assistant", "model": "m", "content": {"type": "text", "text": ""}}
    answers = {"q": reply if kind == "sampling" else accept()}
    state = call(wire)["result"]["requestState"]
    subject[0] = "five"
    result = call(wire, answers, state)["result"]
    assert "five" in str(result["inputRequests"]["q"])
    result = call(wire, answers, result["requestState"])["result"]
    assert result["content"][0]["text"] == "Did five."


def test_what_a_question_is_about():
    """The same words about other rows are another question."""
    ids = [1, 2]
    wire = worker(handler=lambda args, ctx: ctx.ask("q", "Two?", {}, about=ids).action)
    state = call(wire)["result"]["requestState"]
    assert call(wire, {"q": accept()}, state)["result"]["resultType"] == "complete"
    ids[1] = 3
    assert [*call(wire, {"q": accept()}, state)["result"]["inputRequests"]] == ["q"]


def test_earlier_answer_lapses_with_its_question():
    """That also holds for an answer that the state has kept from an earlier round."""
    subject = ["two"]

    def handler(args, ctx):
        asking("message", subject)(args, ctx)
        ctx.ask("why", "Why?", {})

    wire = worker(handler=handler)
    state = call(wire)["result"]["requestState"]
    state = call(wire, {"q": accept()}, state)["result"]["requestState"]
    subject[0] = "five"
    assert [*call(wire, {"why": accept()}, state)["result"]["inputRequests"]] == ["q"]


def test_one_key_for_several_questions():
    """Each question of a loop gets an answer of its own."""
    wire = worker(
        handler=lambda args, ctx: [ctx.ask("q", f"{n}?", {}).action for n in "aba"]
    )
    result = call(wire)["result"]

    for message_, action in [("a?", "accept"), ("b?", "decline")]:
        [(key, asked)] = result["inputRequests"].items()
        assert asked["params"]["message"] == message_
        result = call(wire, {key: {"action": action}}, result["requestState"])["result"]

    assert result["structuredContent"] == {"value": ["accept", "decline", "accept"]}


def test_earlier_answers_stand():
    """An answer in the state can't be swapped in a later round."""
    answers = {"first": accept(age=99), "second": accept(age=8)}
    result = call(worker(), answers, half_way())["result"]
    assert result["content"][0]["text"] == "accept {'age': 7}, accept {'age': 8}"


@pytest.mark.parametrize(
    "answer",
    [accept(), accept(age=-1), accept(age="old"), {"action": "maybe"}, "yes", [], None],
)
def test_malformed_answer(answer):
    """A malformed answer is asked for again, and earlier ones are kept."""
    result = call(worker(), {"second": answer}, half_way())["result"]
    assert [*result["inputRequests"]] == ["second"]
    result = call(worker(), {"second": accept(age=8)}, result["requestState"])["result"]
    assert result["resultType"] == "complete"


@pytest.mark.parametrize(
    "retry",
    [
        lambda state: call(worker(), state="x" + state),
        lambda state: call(worker(), state="é"),
        lambda state: call(worker(), state={"first": accept(age=7)}),
        lambda state: call(worker("bob"), state=state),
        lambda state: call(worker(None), state=state),
        lambda state: call(worker(), state=state, name="other"),
        lambda state: call(worker(), state=state, arguments={"id": 2}),
        lambda state: call(worker(SECRET_KEY="another"), state=state),
        lambda state: call(worker(MCP_NAME="another"), state=state),
        lambda state: call(worker(), ["yes"], state),
    ],
)
def test_bad_state(retry):
    """State is good only unchanged, and for its own caller, call and app."""
    assert retry(half_way())["error"]["code"] == -32602


def test_expiry(monkeypatch):
    """State lasts ten minutes."""
    state, now = half_way(), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 500)
    assert "result" in call(worker(), state=state)
    monkeypatch.setattr(time, "time", lambda: now + 602)
    assert call(worker(), state=state)["error"]["code"] == -32602


def test_rotated_key():
    """State signed with a key that is now a fallback still serves."""
    wire = worker(SECRET_KEY="new", SECRET_KEY_FALLBACKS=["test"])
    assert [*call(wire, state=half_way())["result"]["inputRequests"]] == ["second"]


def test_no_secret_key(caplog):
    """With no key to sign by, a question fails and the log names the fix."""
    assert public_error_code(call(worker(SECRET_KEY=None))) == "internal"
    assert "need SECRET_KEY" in caplog.text


def test_large_answer():
    """Answers have the input budget."""
    reply = call(worker(MCP_MAX_INPUT_BYTES=100), {"first": accept(age="7" * 100)})
    assert public_error_code(reply) == "input_too_large"


def test_several():
    """``request_input`` asks for several things at once, then only what is missing."""

    def gather(args, ctx):
        found = ctx.request_input({"roots": ListRootsRequest(), "reply": SAMPLE})
        return [str(found["roots"].roots[0].uri), found["reply"].content.text]

    wire = worker(capabilities={"roots": {}, "sampling": {}}, handler=gather)
    assert [*call(wire)["result"]["inputRequests"]] == ["roots", "reply"]
    result = call(wire, {"roots": {"roots": [{"uri": "file:///a"}]}})["result"]
    assert [*result["inputRequests"]] == ["reply"]
    reply = {
        "role": "assistant",
        "model": "m",
        "content": {"type": "text", "text": "Hi"},
    }
    result = call(wire, {"reply": reply}, result["requestState"])["result"]
    assert result["structuredContent"] == {"value": ["file:///a", "Hi"]}


@pytest.mark.parametrize(
    ("asked", "declared", "lacking"),
    [
        (None, {}, {"elicitation": {}}),
        (None, {"elicitation": {"url": {}}}, {"elicitation": {"form": {}}}),
        (VISIT, FORMS, {"elicitation": {"url": {}}}),
        (SAMPLE, FORMS, {"sampling": {}}),
        (ListRootsRequest(), FORMS, {"roots": {}}),
    ],
)
def test_missing_capability(asked, declared, lacking):
    """A client is never asked what it has not said that it can answer."""

    def handler(args, ctx):
        return ctx.request_input({"first": asked}) if asked else interview(args, ctx)

    wire = worker(capabilities=declared, handler=handler)

    for answers in (None, {"first": {"action": "accept"} if asked is None else 0}):
        error = call(wire, answers)["error"]
        assert (wire.response.status_code, error["code"]) == (400, -32021)
        assert error["data"]["requiredCapabilities"] == lacking


def test_legacy_without_store():
    """An older client on HTTP can't be asked without a store, and is told so."""
    wire = worker()
    wire.version = LEGACY
    code, text = wire.error("interview")
    assert code == "tool_error" and "the server needs MCP_STORAGE_URI" in text


def test_rolls_back(tmp_path):
    """A round that ends in a question stores nothing, whatever its handler catches."""
    engine = create_engine(f"sqlite:///{tmp_path}/db")

    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE run (n INTEGER)"))

    def handler(args, ctx):
        ctx.db_session.execute(text("INSERT INTO run VALUES (1)"))

        try:
            ctx.ask("first", "How old?", AGE)
        except Exception:
            return "Never mind."

        return ctx.db_session.scalar(text("SELECT count(*) FROM run"))

    wire = worker(handler=handler, db_session=sessionmaker(engine))
    assert call(wire)["result"]["resultType"] == "input_required"
    result = call(wire, {"first": accept(age=7)})["result"]
    assert result["structuredContent"] == {"value": 1}
    engine.dispose()


def converse(version, handler, answer):
    """Answer a legacy call's question. Return its parameters, and the last message."""
    wire = worker(handler=handler, MCP_STORAGE_URI="memory://")
    wire.version = version
    capabilities = {"elicitation": {"form": {}, "url": {}}}
    wire.send("initialize", {"protocolVersion": version, "capabilities": capabilities})
    sent = message("tools/call", {"name": "interview"}, version=version)
    headers = headers_for(sent, version) | wire.headers
    headers["Mcp-Session-Id"] = wire.response.headers["Mcp-Session-Id"]
    options = {"headers": headers, "multithread": True}
    asked = None

    with closing(wire.http.post("/mcp", json=sent, **options)) as response:
        for chunk in response.response:
            for last in messages_in(response.content_type, chunk.decode()):
                if "method" in last:
                    asked = last["params"]
                    reply = {"jsonrpc": "2.0", "id": last["id"]}
                    reply["result"] = answer(asked)
                    wire.http.post("/mcp", json=reply, **options).close()

    return asked, last


@pytest.mark.parametrize("kind", ["message", "url"])
def test_older_client_is_asked_a_changed_question(kind):
    subject, seen = ["two"], []

    def answer(asked):
        seen.append(str(asked))
        subject[0] = "five"
        return accept()

    _, last = converse(LEGACY, asking(kind, subject), answer)
    assert ["five" in each for each in seen] == [False, True]
    assert last["result"]["content"][0]["text"] == "Did five."


def test_url_question_on_older_revisions():
    """2025-11-25 needs an ``elicitationId``, and 2025-06-18 has no URL questions."""

    def pay(args, ctx):
        return ctx.request_input({"pay": VISIT})["pay"].action

    asked, last = converse(LEGACY, pay, lambda asked: {"action": "accept"})
    assert asked["elicitationId"] and last["result"]["content"][0]["text"] == "accept"
    asked, last = converse("2025-06-18", pay, None)
    assert asked is None and last["result"]["isError"]
