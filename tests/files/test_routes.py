"""``result="link"``."""

import io
import threading

import pytest
import sqlalchemy as sa
from flask import Response, abort, flash, send_file

from flask_questpie_mcp import ConfigurationError
from flask_questpie_mcp.db import tables
from tests.support.apps import OPEN
from tests.support.waiting import PATIENCE
from tests.support.wire import Wire

from .app import run


@pytest.fixture
def get(make):
    """Exposes a view, and opens the link that its tool gives."""

    def get(view, method="GET", **request):
        app = make(MCP_ROUTES=["report"], MCP_COLLECTIONS={}, MCP_UPLOADS=False)
        app.add_url_rule("/<int:id>", "report", view, methods=[method])
        app.mcp.expose_endpoint("report", "report", result="link", **OPEN)
        app.mcp.scopes(app)
        url = Wire(app, "ann").value("report", {"id": 7})["url"]
        return app.test_client().get(url, **request)

    return get


def test_a_large_file_is_an_attachment(get):
    """It keeps its bytes, type and name, even if the view would show it inline."""
    content = b"<script></script>" * 1_100_000

    def view(id):
        return send_file(io.BytesIO(content), download_name=f"é{id}.html")

    response = get(view, buffered=True)
    assert response.data == content
    assert (response.mimetype, response.content_length) == ("text/html", len(content))
    disposition = response.headers["Content-Disposition"]
    assert disposition == "attachment; filename*=UTF-8''%C3%A97.html"


def test_a_file_with_no_name_gets_its_types_extension(get):
    """Without one, a person's device doesn't know how to open it."""
    response = get(lambda id: Response(b"1", mimetype="application/pdf"), buffered=True)
    assert response.headers["Content-Disposition"] == "attachment; filename=report.pdf"


def breaks_after(event):
    def view(id):
        def chunks():
            yield b"first"
            event.wait(PATIENCE)
            raise OSError("secret")

        return Response(chunks())

    return view


def test_a_reply_is_streamed_and_a_failure_breaks_it_off(get):
    """The client has the start while the view still runs, and never a clean end."""
    with get(breaks_after(arrived := threading.Event())) as response:
        assert next(response.response) == b"first"
        arrived.set()

        with pytest.raises(ConnectionAbortedError):
            next(response.response)


def test_http_1_0_gets_only_a_whole_reply(get):
    """It could not tell a broken one."""
    (now := threading.Event()).set()
    old = {"SERVER_PROTOCOL": "HTTP/1.0"}
    response = get(breaks_after(now), environ_overrides=old, buffered=True)
    assert (response.status_code, "secret" in response.text) == (500, False)


@pytest.mark.parametrize(
    ("view", "status"),
    [
        (lambda id: abort(404), 404),
        (lambda id: ("", 302, {"Location": "/login"}), 403),
        (lambda id: flash("No report.", "error") or "<p>A page</p>", 400),
    ],
)
def test_a_views_refusal_is_no_file(get, view, status):
    """The link answers with the error that the tool would have given."""
    response = get(view, buffered=True)
    assert response.status_code == status
    assert "Content-Disposition" not in response.headers


@pytest.mark.parametrize("read_only", [False, True])
def test_a_confirmed_link_asks_only_before_it_is_made(make, read_only):
    """There is no link without the answer, and its download is audited."""
    app = make(MCP_ROUTES=["report"], MCP_AUDIT=True)
    options = {"result": "link", "confirm": True, "read_only": read_only} | OPEN
    app.get("/")(app.mcp.expose("report", **options)(lambda: "figures"))
    wire = Wire(app, "ann", capabilities={"elicitation": {"form": {}}})
    asked = wire.call("report")
    assert run(app, tables.links.select()) == []
    yes = {"action": "accept", "content": {"confirm": True}}
    params = {
        "name": "report",
        "requestState": asked["requestState"],
        "inputResponses": dict.fromkeys(asked["inputRequests"], yes),
    }
    url = wire.result("tools/call", params)["structuredContent"]["url"]
    assert app.test_client().get(url, buffered=True).text == "figures"
    assert run(app, sa.select(tables.audit.c.outcome)) == [("ok",)] * 2


def test_only_a_get_route_gives_a_link(get):
    """A link must not repeat a write."""
    with pytest.raises(ConfigurationError, match="needs a GET route"):
        get(lambda id: "", "POST")
