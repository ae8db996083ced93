"""MCP Apps on the wire: a tool's ``ui``, a resource's ``meta``, and ``MCP_VIEWS``."""

import json
import re

import pytest
from mcp_types import ResourceLink

from flask_questpie_mcp import ConfigurationError, authenticated
from tests.support.apps import OPEN, make_app
from tests.support.wire import Wire

from .shop import make_sales, make_shop

pytestmark = pytest.mark.usefixtures("dispose_engines")

EXTENSION = "io.modelcontextprotocol/ui"
MIME_TYPE = "text/html;profile=mcp-app"
HTML = "<!doctype html><p>Sunny"


def make_weather(uri="ui://weather", *, tool=None, result="Sunny", **options):
    app, mcp = make_app()
    mcp.tool("weather", **OPEN | {"ui": "ui://weather"} | (tool or {}))(
        lambda args, ctx: result
    )
    mcp.resource(uri, name="view", **OPEN | options)(lambda args, ctx: HTML)
    return app


def read(wire, uri):
    [contents] = wire.result("resources/read", {"uri": uri})["contents"]
    return contents


def view_uris(wire):
    tools = wire.tools().items()
    return {n: t["_meta"]["ui"]["resourceUri"] for n, t in tools if "_meta" in t}


def capabilities(app, version):
    wire = Wire(app, "ann", version=version)

    if version == "2026-07-28":
        return wire.result("server/discover")["capabilities"]

    client = {"name": "test", "version": "1"}
    params = {"protocolVersion": version, "capabilities": {}, "clientInfo": client}
    return wire.result("initialize", params)["capabilities"]


def test_ui_joins_the_tools_own_meta():
    meta = {"ui": {"visibility": ["app"]}, "example.com/cost": 1}
    assert Wire(make_weather(tool={"meta": meta})).tools()["weather"]["_meta"] == {
        "ui": {"visibility": ["app"], "resourceUri": "ui://weather"},
        "ui/resourceUri": "ui://weather",
        "example.com/cost": 1,
    }


@pytest.mark.parametrize("mime_type", [None, MIME_TYPE])
def test_view_is_listed_and_read_with_its_meta_and_type(mime_type):
    meta = {"ui": {"csp": {"connectDomains": ["https://example.com"]}}}
    wire = Wire(make_weather(meta=meta, mime_type=mime_type))
    shared = {"uri": "ui://weather", "mimeType": MIME_TYPE, "_meta": meta}
    assert read(wire, "ui://weather") == shared | {"text": HTML}
    assert wire.result("resources/list")["resources"] == [shared | {"name": "view"}]


def test_template_serves_every_version_of_a_view():
    wire = Wire(make_weather("ui://weather/{hash}", tool={"ui": "ui://weather/new"}))
    assert read(wire, "ui://weather/old")["mimeType"] == MIME_TYPE


def test_view_keeps_its_own_rule():
    app = make_weather(access=authenticated)
    assert "error" in Wire(app).send("resources/read", {"uri": "ui://weather"})
    assert read(Wire(app, "ann"), "ui://weather")["text"] == HTML


def test_route_tool_can_have_a_view():
    app, mcp = make_app(MCP_ROUTES=["weather"])
    mcp.resource("ui://weather", name="view", **OPEN)(lambda args, ctx: HTML)

    @app.get("/weather")
    @mcp.expose(access=True, ui="ui://weather")
    def weather():
        return {"sky": "clear"}

    wire = Wire(app, "ann")
    assert view_uris(wire) == {"weather": "ui://weather"}
    assert wire.value("weather") == {"sky": "clear"}


def test_link_from_a_tool_with_a_view_becomes_text():
    link = ResourceLink(type="resource_link", name="Radar", uri="maps://radar")
    assert Wire(make_weather(result=link)).call("weather")["content"] == [
        {"type": "text", "text": "Radar: maps://radar"}
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool": {"ui": "https://example.com"}}, "starts with 'ui://'"),
        ({"tool": {"ui": "ui://weather/{city}"}}, "starts with 'ui://'"),
        ({"tool": {"ui": True}}, "bad option"),
        ({"tool": {"meta": {"ui": "x"}}}, "must be a dict"),
        ({"tool": {"ui": "ui://wether"}}, "no such resource.*'ui://weather'"),
        ({"mime_type": "text/html"}, "only if its MIME type"),
        ({"meta": ["ui"]}, "must be a JSON object"),
        ({"meta": {"ui": object()}}, "must be a JSON object"),
    ],
)
def test_view_that_no_host_would_show_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        make_weather(**options).extensions["questpie_mcp"].resolve()


@pytest.mark.parametrize("version", ["2025-06-18", "2025-11-25", "2026-07-28"])
def test_capability_is_listed_only_where_there_is_a_view(version):
    for app in (make_weather(), make_shop()[0]):
        offered = capabilities(app, version)
        assert offered["extensions"] == {EXTENSION: {}}
        assert "resources" in offered

    for config in ({"MCP_VIEWS": False}, {"MCP_COLLECTIONS": {"orders": ["get"]}}):
        offered = capabilities(make_shop(**config)[0], version)
        assert not offered.keys() & {"extensions", "resources"}


@pytest.mark.parametrize("prefix", ["orders", "collections"])
def test_list_and_aggregate_get_the_built_in_view(prefix):
    wire = Wire(make_shop(MCP_SHARED_TOOLS=prefix == "collections")[0], "ann")
    uris = view_uris(wire)
    assert uris.keys() == {f"{prefix}_list", f"{prefix}_aggregate"}

    for name, uri in uris.items():
        assert re.fullmatch(rf"ui://questpie/{name}/[0-9a-f]{{8}}\.html", uri)
        view = read(wire, uri)
        assert view["mimeType"] == MIME_TYPE
        assert f'data-tool="{name}"' in view["text"]
        assert not view["_meta"]["ui"].keys() & {"csp", "domain", "permissions"}


def test_host_without_apps_loses_nothing():
    """The tools and their results are the same, and there is no resource to sift."""
    on, off = (Wire(make_shop(MCP_VIEWS=flag)[0], "ann") for flag in (True, False))
    tools = on.tools()

    for name in view_uris(on):
        result = on.call(name)
        del result["_meta"]["questpie/view"]
        assert result == off.call(name)
        del tools[name]["_meta"]

    assert tools == off.tools()
    assert on.result("resources/list")["resources"] == []
    assert on.result("resources/templates/list")["resourceTemplates"] == []


@pytest.mark.parametrize("shared", [False, True])
def test_result_is_described_for_the_view(shared):
    """However the arguments are spelt, and with only the fields that can be read."""
    wire = Wire(make_sales([], MCP_SHARED_TOOLS=shared), "ann")

    def describe(verb, **arguments):
        name = f"collections_{verb}" if shared else f"sales_{verb}"
        arguments |= {"collection": "sales"} if shared else {}
        return wire.call(name, arguments)["_meta"]["questpie/view"]

    buyer = [{"name": "id", "type": "integer"}, {"name": "name", "type": "text"}]
    loose = {"columns": "size", "with": '["buyer"]', "sort": "day desc", "offset": "3"}
    assert describe("list", **loose) == {
        "collection": "sales",
        "columns": [
            {"name": "size", "type": "enum", "choices": ["small", "medium", "large"]},
            {"name": "buyer", "type": "relation", "columns": buyer},
        ],
        "sort": [{"name": "day", "type": "date", "descending": True}],
        "offset": 3,
    }
    described = describe(
        "aggregate",
        group_by=["Month( DAY )"],
        measures=["min(buyer.name)", "SUM(amount*year)"],
        sort=["-sum(amount * year)"],
        limit="10",
    )
    assert [
        (each["type"], each["measure"], each["function"], *each["fields"])
        for each in described["columns"]
    ] == [
        ("period", False, "month", "day"),
        ("text", True, "min", "buyer.name"),
        ("number", True, "sum", "amount", "year"),
    ]
    assert described["sort"] == [described["columns"][2] | {"descending": True}]
    assert described["limited"] and not describe("aggregate", limit=1000)["limited"]


def test_built_in_view_is_the_same_for_any_hash_caller_or_name():
    """So an old URI still works, and a read doesn't reveal which tools exist."""
    app, _ = make_shop(MCP_MAX_OUTPUT_BYTES=1000)
    page = read(Wire(app, "ann"), view_uris(Wire(app, "ann"))["orders_list"])["text"]
    assert read(Wire(app), "ui://questpie/orders_list/old.html")["text"] == page
    other = read(Wire(app), "ui://questpie/secrets_list/old.html")["text"]
    assert other == page.replace("orders_list", "secrets_list")


@pytest.mark.parametrize("name", ['a"b', "<b>", "a%22b", "", "a" * 129, "{tool}"])
def test_only_a_tools_name_can_get_into_the_page(name):
    wire = Wire(make_shop()[0], "ann")
    reply = wire.send("resources/read", {"uri": f"ui://questpie/{name}/1.html"})
    assert reply["error"]["data"]["questpie/error"]["code"] == "not_found"


def test_check_has_nothing_to_say_about_the_built_in_view():
    def findings(views):
        ran = (
            make_shop(MCP_VIEWS=views)[0]
            .test_cli_runner()
            .invoke(args=["mcp", "check", "--json"])
        )
        return json.loads(ran.stdout)["findings"]

    assert findings(True) == findings(False)
