"""Which view a declaration means, what its tool is called, and who may use it."""

from functools import wraps

import pytest
from flask import Blueprint, Flask, request
from flask.views import MethodView, View
from marshmallow import fields

from flask_questpie_mcp import ConfigurationError, QuestpieMCP, authenticated
from tests.support.apps import make_app
from tests.support.wire import Wire


def stamped(view):
    @wraps(view)
    def wrapper(*args, **values):
        return view(*args, **values) | {"stamped": True}

    return wrapper


def test_any_place_among_decorators():
    """Wherever the mark is, the call passes all of the view's decorators."""
    app, mcp = make_app(MCP_ROUTES=["above", "below"])

    @app.get("/above")
    @mcp.expose(access=True)
    @stamped
    def above():
        return {}

    @app.get("/below")
    @stamped
    @mcp.expose(access=True)
    def below():
        return {}

    assert Wire(app).value("above") == Wire(app).value("below") == {"stamped": True}


def test_definition():
    """A route's tool has the view's name and docstring, and a tool's options."""
    app, mcp = make_app(MCP_ROUTES=["report"])

    @app.get("/report")
    @mcp.expose(access=True, title="Report", read_only=True)
    def report():
        """Build the report."""

    assert Wire(app).tools()["report"] == {
        "name": "report",
        "title": "Report",
        "description": "Build the report.",
        "inputSchema": {
            "type": "object",
            "properties": {},
            "additionalProperties": False,
        },
        "annotations": {
            "readOnlyHint": True,
            "destructiveHint": False,
            "openWorldHint": True,
        },
    }


def test_default_title_and_hints():
    """Without options it has a title, and the hints that a client would assume."""
    app, mcp = make_app(MCP_ROUTES=["send_report"])

    @app.post("/report")
    @mcp.expose(access=True)
    def send_report():
        pass

    tool = Wire(app).tools()["send_report"]
    assert tool["title"] == "Send report"
    assert tool["annotations"] == {
        "readOnlyHint": False,
        "destructiveHint": True,
        "openWorldHint": True,
    }


def test_classes_in_a_blueprint():
    """Methods are named by endpoint and verb, and pass the class's decorators."""
    names = ["shop_item_get", "shop_item_delete", "shop_plain_get"]
    app, mcp = make_app(MCP_ROUTES=[*names, "shop_item_put"])
    shop = Blueprint("shop", __name__, url_prefix="/shop/<region>")

    class Item(MethodView):
        decorators = [stamped]

        @mcp.expose(access=True)
        def get(self, region, id):
            """Read an item."""
            return {"got": [region, id]}

        @stamped
        @mcp.expose(access=True)
        def delete(self, region, id):
            return {"deleted": id}

        def put(self, region, id):
            raise AssertionError

    class Plain(View):
        @mcp.expose(access=True)
        def dispatch_request(self, region):
            return {"region": region}

    shop.add_url_rule("/<int:id>", view_func=Item.as_view("item"))
    shop.add_url_rule("/plain", view_func=Plain.as_view("plain"))
    app.register_blueprint(shop)
    wire, item = Wire(app), {"region": "eu", "id": 3}

    assert set(wire.tools()) == set(names)
    assert wire.tools()["shop_item_get"]["description"] == "Read an item."
    assert wire.value("shop_item_get", item) == {"got": ["eu", 3], "stamped": True}
    assert wire.value("shop_item_delete", item)["deleted"] == 3
    assert wire.value("shop_plain_get", {"region": "eu"}) == {"region": "eu"}


def test_expose_endpoint():
    """A view that can't be edited is exposed by its endpoint, under its own name."""
    app, mcp = make_app(MCP_ROUTES=["status", "pong", "renamed"])
    vendor = Blueprint("vendor", __name__)

    @vendor.get("/status")
    def status():
        return {"up": True}

    app.add_url_rule("/pong", "pong", lambda: {"pong": True})
    mcp.expose_endpoint("vendor.status", access=True)
    mcp.expose_endpoint("vendor.status", "renamed", access=True)
    mcp.expose_endpoint("pong", access=True)
    app.register_blueprint(vendor)

    assert Wire(app).value("status") == Wire(app).value("renamed") == {"up": True}
    assert Wire(app).value("pong") == {"pong": True}


@pytest.mark.parametrize(
    ("choice", "outcome"),
    [
        ({"method": "post", "rule": "/b"}, "POST /b"),
        ({"rule": "/a"}, "GET /a"),
        ({"method": "POST"}, "POST /b"),
        ({}, ConfigurationError("more than one route.*GET /b, POST /b")),
        ({"method": "GET"}, ConfigurationError("more than one route")),
        ({"method": "PUT"}, ConfigurationError("no such route.*GET /a")),
        ({"rule": "/c"}, ConfigurationError("no such route")),
    ],
)
def test_choosing_among_routes(site, choice, outcome):
    """'method' and 'rule' choose; what stays unclear is an error that lists them."""

    @site.app.get("/a")
    @site.app.route("/b", methods=["GET", "POST"])
    @site.mcp.expose(access=True, **choice)
    def view():
        return {"at": f"{request.method} {request.path}"}

    if isinstance(outcome, str):
        assert site.value() == {"at": outcome}
    else:
        with pytest.raises(ConfigurationError, match=str(outcome)):
            site.mcp.scopes()


def test_the_mcp_endpoint_cannot_be_exposed(site):
    """A tool can't be made of the endpoint itself."""
    rule = next(r for r in site.app.url_map.iter_rules() if r.rule == "/mcp")
    site.mcp.expose_endpoint(rule.endpoint, "view", access=True, method="POST")

    with pytest.raises(ConfigurationError, match="MCP endpoint"):
        site.mcp.scopes()


@pytest.mark.parametrize("path", ["approvals/<id>", "oauth/authorize", "connections"])
def test_sign_ins_pages_cannot_be_exposed(make_site, path):
    """A token's call has its login's session, and must not approve or grant with it."""
    site = make_site(
        MCP_SIGN_IN=True, MCP_PUBLIC_URL="http://localhost/mcp", SECRET_KEY="k" * 32
    )
    rule = next(r for r in site.app.url_map.iter_rules() if r.rule == f"/mcp/{path}")
    site.mcp.expose_endpoint(rule.endpoint, "view", access=True, method="POST")

    with pytest.raises(ConfigurationError, match="can't be exposed"):
        site.mcp.scopes()


def test_released_but_not_routed(site):
    """A view hidden by a decorator without 'wraps' is an error that names the way."""

    @site.mcp.expose(access=True)
    def view():
        return {}

    site.app.add_url_rule("/", "index", lambda: view())

    with pytest.raises(ConfigurationError, match="expose_endpoint"):
        site.mcp.scopes()


def test_misspelt_endpoint(site):
    """An endpoint that the app lacks is an error that offers the nearest."""
    site.app.add_url_rule("/", "reports", lambda: {})
    site.mcp.expose_endpoint("reprots", "view", access=True)

    with pytest.raises(ConfigurationError, match="Did you mean 'reports'"):
        site.mcp.scopes()


def test_two_routes_of_one_name(site):
    """Two views can't share a tool's name."""
    for endpoint in "ab":
        site.app.add_url_rule(f"/{endpoint}", endpoint, lambda: {})
        site.mcp.expose_endpoint(endpoint, "view", access=True)

    with pytest.raises(ConfigurationError, match="two routes named 'view'"):
        site.mcp.scopes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"body": {}, "form": {}}, "both 'body' and 'form'"),
        ({"method": ["GET"]}, "'method' of 'view' must be a string"),
        ({"path_values": {"a": 1}}, r"takes \(ctx\)"),
        ({"result": lambda: None}, r"takes \(response\)"),
        ({"timeout_ms": 0}, "timeout_ms"),
        ({"scopes": True}, "'scopes' of 'view'"),
    ],
)
def test_mistakes_raise_at_once(site, options, message):
    """What can be known without the app's routes is refused at the decorator."""
    with pytest.raises(ConfigurationError, match=message):
        site.mcp.expose("view", access=True, **options)(lambda: {})


def test_a_class_is_refused(site):
    """Marking a whole class, which says nothing of its methods, is an error."""
    with pytest.raises(ConfigurationError, match="one method of a view class"):
        site.mcp.expose(access=True)(MethodView)


def test_path_and_query_collide(site):
    """Two arguments of one name are an error, not a silent choice."""
    site.route("/<id>", query={"id": fields.String()})(lambda id: {})

    with pytest.raises(ConfigurationError, match="two arguments named 'id'"):
        site.mcp.scopes()


@pytest.mark.parametrize("release", [[], {"view": {"operations": {"execute": False}}}])
def test_omission_exposes_nothing(make_site, release):
    """A route that config doesn't release is neither listed nor callable."""
    site = make_site(MCP_ROUTES=release)
    site.route("/")(lambda: {})
    assert site.mcp.scopes() == []
    assert "error" in site.wire.send("tools/call", {"name": "view"})


def test_rules_and_default_scope():
    """A caller needs the declared rule, the release's rule and the route's scope."""
    rules = {"execute": lambda ctx: getattr(ctx.principal, "id", None) != "bob"}
    app, mcp = make_app(MCP_ROUTES={"view": {"operations": rules}})

    @app.get("/")
    @mcp.expose(access=authenticated)
    def view():
        return {}

    assert mcp.scopes() == ["routes:view:invoke"]
    assert Wire(app, "ann|routes:view:invoke").value("view") == {}

    for token in (None, "bob", "ann|other"):
        assert Wire(app, token).tools() == {}
        assert Wire(app, token).error("view")[0] == "access_denied"


def test_release_overrides(make_site):
    """Config's scopes and description replace the declaration's."""
    entry = {"operations": ["execute"], "scopes": "ops", "description": "Reworded."}
    site = make_site(MCP_ROUTES={"view": entry})
    site.route("/", scopes="declared", description="Declared.")(lambda: {})
    assert site.mcp.scopes() == ["ops"]
    assert site.wire.tools()["view"]["description"] == "Reworded."


def test_two_apps_on_one_extension():
    """Each app has the routes that it registered, and calls its own."""
    mcp, apps = QuestpieMCP(), [Flask("first"), Flask("second")]

    for app in apps:
        app.config.update(MCP_ROUTES=["view"], MCP_ALLOW_ANONYMOUS=True)
        mcp.init_app(app)
        view = mcp.expose("view", access=True)(lambda name=app.name: {"app": name})
        app.add_url_rule("/", "index", view)

    assert [Wire(app).value("view")["app"] for app in apps] == ["first", "second"]
