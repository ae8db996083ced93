"""The view runs in a request of its own, which is the caller's."""

import pytest
from flask import g, request, session, url_for
from marshmallow import fields
from werkzeug.middleware.proxy_fix import ProxyFix

from flask_questpie_mcp import Grant, Principal, ToolError, Workload, current_principal
from tests.support.wire import Wire


def call(site, **headers):
    reply = site.wire.send("tools/call", {"name": "view"}, headers)
    return reply["result"]["structuredContent"]


def test_hooks_run_in_order(site):
    """'before_route' comes first, then the app's hooks, with a 'g' of their own."""
    steps = []

    def note(step):
        if request.path == "/":
            steps.append(step)

    @site.app.before_request
    def before():
        note(("before", g.get("outer")))
        g.outer = True

    site.mcp.before_route(lambda ctx: note(("route", ctx.principal.id)))
    site.app.after_request(lambda response: note("after") or response)
    site.app.teardown_request(lambda error: note("teardown"))
    site.route("/")(lambda: note("view") or {})

    assert site.value() == {}
    assert steps == [("route", "ann"), ("before", None), "view", "after", "teardown"]

    steps.clear()
    site.app.test_client().get("/")
    assert steps == [("before", None), "view", "after", "teardown"]


def test_a_hook_refuses(site):
    """A hook that answers for the view's path decides, as for a browser."""
    site.app.before_request(lambda: ({}, 403) if request.path == "/admin" else None)
    site.route("/admin")(lambda: 1 / 0)
    assert site.error()[0] == "access_denied"


def test_before_route_refuses(site):
    """If 'before_route' raises, the view doesn't run."""

    @site.mcp.before_route
    def refuse(ctx):
        raise ToolError("No account.", "access_denied")

    site.route("/")(lambda: 1 / 0)
    assert site.error() == ("access_denied", "No account.")


def test_the_view_knows_the_call(site):
    """A view has the caller's principal and context, and can report progress."""

    @site.route("/")
    def view():
        site.mcp.context().progress(1, 2)
        return {"id": current_principal().id}

    params = {"name": "view", "_meta": {"progressToken": "t"}}
    assert site.wire.result("tools/call", params)["structuredContent"] == {"id": "ann"}
    assert [each["params"]["progress"] for each in site.wire.notifications] == [1]


def test_a_view_may_ask(site):
    """A question from a view passes the app's catch-all error handler."""
    site.app.errorhandler(Exception)(lambda error: ({}, 500))
    site.route("/")(lambda: site.mcp.context().ask("k", "Sure?", {"y": fields.Bool()}))
    wire = Wire(site.app, "ann", capabilities={"elicitation": {"form": {}}})
    assert wire.call("view")["resultType"] == "input_required"


def test_headers_are_the_callers(site):
    """The caller's headers arrive, but for those that would alter the reply's form."""
    site.route("/")(lambda: dict(request.headers))
    unwanted = {"Accept-Encoding": "gzip", "If-None-Match": "*", "Range": "bytes=0-1"}
    seen = call(site, **{"Accept-Language": "de"} | unwanted)

    assert seen["Accept-Language"] == "de"
    assert seen["Authorization"] == "Bearer ann"
    assert seen["Accept"].startswith("application/json")
    assert not seen.keys() & {*unwanted, "Mcp-Name", "Content-Type"}


def test_behind_a_proxy(site):
    """The address, scheme and prefix that middleware worked out hold for the view."""
    site.app.wsgi_app = ProxyFix(site.app.wsgi_app, x_host=1, x_prefix=1)

    @site.route("/here")
    def view():
        return [request.remote_addr, request.url, url_for("view")]

    forwarded = {"For": "192.0.2.7", "Proto": "https", "Host": "a.test", "Prefix": "/x"}
    seen = call(site, **{f"X-Forwarded-{k}": v for k, v in forwarded.items()})
    assert seen["value"] == ["192.0.2.7", "https://a.test/x/here", "/x/here"]


def test_cookies_neither_arrive_nor_leave(site):
    """A token's call has no browser session, and the view's cookies are dropped."""

    @site.route("/", result=lambda r: r.json | {"set": "Set-Cookie" in r.headers})
    def view():
        session["user_id"] = 1
        return dict(request.cookies)

    site.wire.http.set_cookie("theme", "dark")
    assert site.value() == {"set": False}
    assert "Set-Cookie" not in site.wire.response.headers


@pytest.mark.parametrize("testing", [True, False])
def test_teardown_hears_of_a_crash(make_site, testing):
    """An app that commits in its teardown unless there was an error is told of it."""
    site, errors = make_site(TESTING=testing), []
    site.app.teardown_appcontext(lambda e: errors.append(type(e)) if "x" in g else None)

    @site.route("/")
    def view():
        g.x = 1
        raise KeyError

    assert site.error()[0] == "internal"
    assert errors == [KeyError]


def test_workload(site):
    """A route that opts in runs for a workload, as its bound principal."""
    site.route("/", workload={"capabilities": ["read"]})(
        lambda: {"id": current_principal().id}
    )
    workload = Workload(
        envelope="job",
        authorize=lambda request: Grant(None),
        bind=lambda grant, tool: Principal("robot"),
    )
    sent = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    reply = site.mcp.workload_server(site.app, workload).handle(
        sent | {"params": {"name": "view"}}
    )
    assert reply["result"]["structuredContent"] == {"id": "robot"}
