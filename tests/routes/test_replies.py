"""What a view's reply means to the caller."""

import itertools

import pytest
from flask import Response, abort, redirect, send_file, stream_with_context, url_for
from marshmallow import fields

from flask_questpie_mcp import ToolError
from tests.support.wire import text_of

MAYBE = "Some changes may have been committed. Check before you try again."


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ('{"isError": true, "content": 1}', {"isError": True, "content": 1}),
        ("[1]", {"value": [1]}),
        ('"text"', {"value": "text"}),
        ("null", {"value": None}),
        ('{"n": NaN, "id": 9007199254740993}', {"n": None, "id": "9007199254740993"}),
    ],
)
@pytest.mark.parametrize("kind", ["application/json", "application/vnd.api+json"])
def test_json_is_the_result(site, body, value, kind):
    """Any 2xx JSON is structured content, made safe for JavaScript hosts."""
    site.route("/")(lambda: Response(body, 201, mimetype=kind))
    assert site.value() == value


def test_output_schema(site):
    """With an output schema, the view's JSON is advertised and must fit."""
    replies = [{"on": "2026-03-01"}, {"on": 1}]
    site.route("/", output_schema={"on": fields.Date()})(lambda: replies.pop(0))
    assert list(site.wire.tools()["view"]["outputSchema"]["properties"]) == ["on"]
    assert site.value() == {"on": "2026-03-01"}
    assert site.error()[0] == "internal"


def test_no_content(site):
    """204 is a success."""
    site.route("/", "DELETE")(lambda: ("", 204))
    result = site.wire.call("view")
    assert (result.get("isError", False), result["content"]) == (False, [])


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "invalid_input"),
        (401, "access_denied"),
        (403, "access_denied"),
        (404, "not_found"),
        (409, "conflict"),
        (410, "not_found"),
        (422, "invalid_input"),
        (429, "busy"),
        (402, "tool_error"),
    ],
)
def test_refusals(site, status, code):
    """A 4xx has its code, and the view's message."""
    site.route("/")(lambda: ({"message": "Nö.", "trace": "secret"}, status))
    assert site.error() == (code, "Nö.")


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (lambda: ({"error": "Taken."}, 409), "Taken."),
        (lambda: ({"title": ["Too long."]}, 409), '{"title": ["Too long."]}'),
        (lambda: ({"message": "x" * 5000}, 409), "x" * 999 + "…"),
        (
            lambda: abort(409, "<b>secret</b>"),
            "The call conflicts with what is stored.",
        ),
        (
            lambda: Response("{", 409, mimetype="application/json"),
            "The call conflicts with what is stored.",
        ),
    ],
    ids=["error", "fields", "long", "html", "broken"],
)
def test_refusal_texts(site, reply, text):
    """Only JSON is quoted, and only so much of it."""
    site.route("/")(reply)
    assert site.error() == ("conflict", text)


@pytest.mark.parametrize("code", ["tool_error", "not_found"])
def test_tool_error_in_a_view(site, code):
    """A view's ToolError arrives as it was raised."""

    @site.route("/")
    def view():
        raise ToolError("Out of stock.", code)

    assert site.error() == (code, "Out of stock.")


@pytest.mark.parametrize("testing", [True, False])
@pytest.mark.parametrize(
    ("reply", "logged"),
    [
        (lambda: {}["secret"], "KeyError"),
        (lambda: ({"message": "secret"}, 503), "answered 503"),
        (lambda: "<p>secret</p>", "'result' function"),
        (lambda: redirect("/secret"), "'result' function"),
        (lambda: Response("secret", mimetype="application/json"), "JSONDecodeError"),
    ],
)
def test_anything_else_is_internal(make_site, caplog, testing, reply, logged):
    """A crash, a 5xx, a page or a redirect is explained only in the log."""
    site = make_site(TESTING=testing)
    site.route("/")(reply)
    code, text = site.error()
    assert (code, "secret" in text) == ("internal", False)
    assert logged in caplog.text


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_page_after_a_post_suggests_a_form(site, caplog, method):
    """The log names ``form=`` before ``result``, unless the request was a GET."""
    site.route("/", method)(lambda: "<form></form>")
    assert site.error()[0] == "internal"
    advice, found, _ = caplog.text.rpartition("'result' function")
    assert found and ("'form='" in advice) == (method == "POST")


def test_error_handlers_apply(site):
    """The app's error handlers turn its exceptions into replies, as for a browser."""
    site.route("/")(lambda: {}["missing"])
    site.app.errorhandler(KeyError)(lambda error: ({"message": "No such key."}, 404))
    assert site.error() == ("not_found", "No such key.")


def test_result_explains_a_reply(site):
    """'result' gives a redirect or a page its meaning, success or failure."""

    def result(response):
        if response.location:
            return {"created": response.location}

        raise ToolError(response.get_data(as_text=True), "invalid_input")

    @site.route("/<int:ok>", "POST", result=result)
    def view(ok):
        return [("Try again.", 200), redirect("/posts/1"), ({}, 404)][ok]

    assert site.value(ok=1) == {"created": "/posts/1"}
    assert site.error(ok=0) == ("invalid_input", f"Try again. {MAYBE}")
    assert site.error(ok=2)[0] == "not_found"


def test_result_shapes_json(site):
    """'result' sees a JSON reply too."""
    site.route("/", result=lambda response: response.json["a"])(lambda: {"a": "text"})
    assert text_of(site.wire.call("view")) == "text"


@pytest.mark.parametrize(
    "target",
    [
        lambda: url_for("login", next="/"),
        lambda: url_for("login", _external=True),
        lambda: "https://sso.test/sign-in/",
    ],
)
def test_redirect_to_login(site, target):
    """Being sent to log in is a denial, whatever 'result' would make of it."""
    site.app.add_url_rule("/enter", "login", lambda: "")
    site.route("/", result=lambda response: "done")(lambda: redirect(target()))
    assert site.error()[0] == "access_denied"


@pytest.mark.parametrize("name", ["login", "sign-in", "help/login"])
def test_a_users_text_is_no_login_view(site, name):
    """A view may redirect to the page that it created, whatever that is called."""
    site.app.add_url_rule("/wiki/<path:name>", "page", lambda name: "")
    site.route("/<path:name>", "POST", result=lambda response: response.location)(
        lambda name: redirect(url_for("page", name=name))
    )
    assert text_of(site.wire.call("view", {"name": name})) == f"/wiki/{name}"


def test_file_and_stream(site, tmp_path):
    """A file or a stream is read whole, and closed."""
    (path := tmp_path / "report.json").write_text('{"from": "file"}')
    closed = []

    @site.route("/<kind>")
    def view(kind):
        if kind == "file":
            return send_file(path)

        chunks = stream_with_context(iter(['{"from":', '"stream"}']))
        response = Response(chunks, mimetype="application/json")
        response.call_on_close(lambda: closed.append(True))
        return response

    assert site.value(kind="file") == {"from": "file"}
    assert (site.value(kind="stream"), closed) == ({"from": "stream"}, [True])


def test_endless_stream(site):
    """A reply that never ends is cut off."""
    site.route("/")(lambda: Response(itertools.repeat(b"x" * 2**20)))
    assert site.error()[0] == "output_too_large"


@pytest.mark.parametrize(
    "body", [f'"{"x" * 3000}"', "[" * 100_000], ids=["long", "deep"]
)
def test_output_budget(make_site, body):
    """A view's JSON is under the same budgets as any result."""
    site = make_site(MCP_MAX_OUTPUT_BYTES=2000)
    site.route("/")(lambda: Response(body, mimetype="application/json"))
    assert site.error()[0] == "output_too_large"


@pytest.mark.parametrize(
    ("method", "reply", "flagged"),
    [
        ("POST", lambda: redirect("/"), True),
        ("DELETE", lambda: "<p>Gone.</p>", True),
        ("PUT", lambda: {"n": "not a boolean"}, True),
        ("POST", lambda: {"n": True, "text": "x" * 3000}, True),
        ("POST", lambda: Response(itertools.repeat(b"x" * 2**20)), True),
        ("GET", lambda: redirect("/"), False),
        ("POST", lambda: redirect("/login"), False),
        ("POST", lambda: abort(409), False),
    ],
    ids="redirect page misfit large endless get login refusal".split(),
)
def test_failure_after_an_accepted_write(make_site, method, reply, flagged):
    """A view that accepted a write may have stored it, with or without SQLAlchemy."""
    site = make_site(MCP_MAX_OUTPUT_BYTES=2000)
    output = {"n": fields.Boolean(), "text": fields.String()}
    site.route("/", method, output_schema=output)(lambda: reply())
    result = site.wire.call("view")
    assert result["_meta"]["questpie/error"].get("mayHaveCommitted", False) is flagged
    assert text_of(result).endswith(MAYBE) is flagged


@pytest.mark.parametrize(("said", "end"), [("Not Found", "."), ("Really?", "")])
def test_commit_notice_is_its_own_sentence(site, said, end):
    """The notice of a commit doesn't run on from a message that has no full stop."""

    def result(response):
        raise ToolError(said)

    site.route("/", "POST", result=result)(lambda: "")
    assert site.error()[1] == f"{said}{end} {MAYBE}"
