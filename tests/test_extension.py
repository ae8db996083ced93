"""Making the extension, and declaring things on it."""

import subprocess
import sys
from functools import partial

import pytest
from flask import Flask, current_app
from werkzeug.middleware.proxy_fix import ProxyFix

from flask_questpie_mcp import ConfigurationError, JSONSchema, QuestpieMCP
from tests.support.apps import OPEN, make_app
from tests.support.servers import ROOT
from tests.support.wire import Wire


def handler(args, ctx):
    """Do nothing."""


async def coroutine(args, ctx=None):
    pass


def test_installs():
    """The app gains the state, the blueprint and the commands."""
    app, _ = make_app()
    assert "questpie_mcp" in app.extensions
    assert "mcp" in app.blueprints
    assert "stdio" in app.cli.commands["mcp"].commands


def test_two_apps():
    """Apps on one instance share its declarations, and keep their own config."""
    mcp = QuestpieMCP()

    @mcp.tool(**OPEN)
    def where(args, ctx):
        return {"app": current_app.name}

    first, second = Flask("first"), Flask("second")
    first.config.update(MCP_ALLOW_ANONYMOUS=True, MCP_RATE_LIMIT="1/hour")
    second.config.update(MCP_ALLOW_ANONYMOUS=True, MCP_RATE_LIMIT="2/hour")
    mcp.init_app(first)
    assert Wire(first).value("where") == {"app": "first"}
    mcp.init_app(second)

    with first.app_context():
        assert Wire(second).value("where") == {"app": "second"}

    assert Wire(first).error("where")[0] == "busy"
    assert Wire(second).value("where") == {"app": "second"}


def server_name(option):
    """Before Flask 3.1, ``host_matching`` takes every request to be for this name."""
    is_old = "TRUSTED_HOSTS" not in Flask.default_config
    return None if is_old and option == "host_matching" else "example.com"


@pytest.mark.parametrize("option", ["host_matching", "subdomain_matching"])
def test_routed_by_host(option):
    """In an app that routes by host, the endpoint is on the public URL's alone."""
    app = Flask("demo", static_folder=None, **{option: True})
    app.config.update(
        SERVER_NAME=server_name(option),
        MCP_PUBLIC_URL="https://api.example.com/mcp",
        MCP_ALLOW_ANONYMOUS=True,
    )
    assert QuestpieMCP(app).test_client(app).list_tools().tools == []
    assert (
        app.test_client().post("https://www.example.com/mcp", json={}).status_code
        == 404
    )


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize(
    ("option", "other"),
    [
        ("host_matching", {"host": "www.example.com"}),
        ("subdomain_matching", {"subdomain": "www"}),
    ],
)
def test_another_host_keeps_its_own_path(option, other, proxied):
    """The same path on another host is the app's, for every method and origin."""
    app = Flask("demo", static_folder=None, **{option: True})
    app.config.update(
        SERVER_NAME=server_name(option),
        MCP_PUBLIC_URL="https://api.example.com/mcp",
        MCP_ALLOW_ANONYMOUS=True,
    )
    app.add_url_rule("/mcp", "page", lambda: "Page", methods=["POST", "PUT"], **other)
    app.wsgi_app = ProxyFix(app.wsgi_app, x_host=1)
    QuestpieMCP(app)

    def send(host, method="POST", headers=None, **options):
        headers = (headers or {}) | ({"X-Forwarded-Host": host} if proxied else {})
        url = f"https://{'inner.example.com' if proxied else host}/mcp"
        return app.test_client().open(url, method=method, headers=headers, **options)

    origin = {"Origin": "https://elsewhere.example"}
    assert send("www.example.com", data={"a": "form"}).text == "Page"
    assert send("www.example.com", "PUT", origin).text == "Page"
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    assert send("api.example.com", json=listing).json["result"] == {"tools": []}
    assert send("api.example.com", headers=origin, json=listing).status_code == 403


def test_host_unknown():
    """An app that matches hosts must say which one has the endpoint."""
    with pytest.raises(ConfigurationError, match="needs MCP_PUBLIC_URL"):
        QuestpieMCP(Flask("demo", static_folder=None, host_matching=True))


def test_second_extension():
    """An app takes only one extension."""
    app, _ = make_app()

    with pytest.raises(ConfigurationError, match="already has a QuestpieMCP"):
        QuestpieMCP(app)


def test_foreign_app():
    """An instance serves only the apps that it was given."""
    (_, mcp), (other, _) = make_app(), make_app()

    with pytest.raises(ConfigurationError, match="another QuestpieMCP"):
        mcp.test_client(other)

    with pytest.raises(ConfigurationError, match="init_app"):
        mcp.test_client(Flask("plain"))


def test_decorators_keep_the_function():
    """Every decorator gives its function back unchanged."""
    _, mcp = make_app()

    for decorator in (
        mcp.tool(**OPEN),
        mcp.prompt(**OPEN),
        mcp.resource("a:b", **OPEN),
    ):
        assert decorator(handler) is handler

    for decorator in (mcp.token_loader, mcp.user_loader, mcp.on_diagnostic):
        assert decorator(len) is len


@pytest.mark.parametrize(
    "declare",
    [
        lambda mcp: mcp.tool(**OPEN)(handler),
        lambda mcp: mcp.prompt(**OPEN)(handler),
        lambda mcp: mcp.resource("a:b", **OPEN)(handler),
        lambda mcp: mcp.prompts("p", **OPEN, list=len, get=lambda n, a, c: None),
        lambda mcp: mcp.expose_endpoint("index", access=True),
        lambda mcp: mcp.token_loader(len),
        lambda mcp: mcp.principal_loader(lambda: None),
        lambda mcp: mcp.user_loader(len),
        lambda mcp: mcp.before_route(len),
    ],
)
def test_late(declare):
    """Declaring after first use raises."""
    app, mcp = make_app()
    Wire(app).tools()

    with pytest.raises(ConfigurationError, match="before the first request"):
        declare(mcp)


def mirrored(name, type="string"):
    field = {"type": type, "x-mcp-header": name}
    return JSONSchema({"type": "object", "properties": {"a": field}})


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"access": None}, "True, False or a plain function"),
        ({"access": "admin"}, "True, False or a plain function"),
        ({"access": lambda: True}, "function of 'ctx'"),
        ({"access": coroutine}, "plain function"),
        ({"scopes": None}, "or False for none"),
        ({"scopes": True}, "or False for none"),
        ({"scopes": []}, "or False for none"),
        ({"scopes": ['a"b']}, "printable ASCII"),
        ({"name": "two words"}, "can't name a tool"),
        ({"name": "x" * 129}, "can't name a tool"),
        ({"readonly": True}, "read_only"),
        ({"read_only": "yes"}, "bad option"),
        ({"meta": {"a": object()}}, "bad option"),
        ({"timeout_ms": 300_001}, "from 1 to 300,000"),
        ({"workload": {"capabilities": "a"}}, "list of strings"),
        ({"input_schema": int}, "input schema of 'handler'"),
        ({"input_schema": mirrored("A", "object")}, "Clients would drop"),
        ({"input_schema": mirrored("User_Id")}, "Use a hyphen"),
    ],
)
def test_bad_tool(options, fix):
    """A mistake in a tool raises where it is declared, and names the fix."""
    _, mcp = make_app()

    with pytest.raises(ConfigurationError, match=fix):
        mcp.tool(**OPEN | options)(handler)


@pytest.mark.parametrize("options", [{}, {"access": True}, {"scopes": False}])
@pytest.mark.parametrize("kind", ["tool", "prompt", "resource"])
def test_access_is_stated(kind, options):
    """Nothing that releases itself has a default for ``access`` or ``scopes``."""
    _, mcp = make_app()

    with pytest.raises(ConfigurationError, match="must state 'access' and 'scopes'"):
        getattr(mcp, kind)("a:b", **options)


@pytest.mark.parametrize("function", [lambda args: 1, coroutine, "text"])
@pytest.mark.parametrize("kind", ["tool", "prompt", "resource"])
def test_bad_handler(kind, function):
    """A handler that could never be called is refused at once."""
    _, mcp = make_app()
    name = "a:b" if kind == "resource" else "a"
    message = "is async" if function is coroutine else r"takes \(args, ctx\)"

    with pytest.raises(ConfigurationError, match=message):
        getattr(mcp, kind)(name, **OPEN)(function)


@pytest.mark.parametrize(
    ("uri", "options", "fix"),
    [
        ("today", {}, "with a scheme"),
        ("notes://{day", {}, "not a URI template"),
        ("notes://{day}", {"complete": {"dya": handler}}, "mean 'day'"),
        ("notes://{day}", {"complete": {"day": ["a"]}}, r"\(prefix, ctx\)"),
        ("notes://today", {"mime_type": 1}, "must be strings"),
    ],
)
def test_bad_resource(uri, options, fix):
    """A mistake in a resource raises where it is declared."""
    _, mcp = make_app()

    with pytest.raises(ConfigurationError, match=fix):
        mcp.resource(uri, **OPEN, **options)(handler)


@pytest.mark.parametrize("kind", ["tool", "prompt", "resource"])
def test_same_name(kind):
    """A name is declared once."""
    _, mcp = make_app()
    declare = getattr(mcp, kind)("a:b" if kind == "resource" else "a", **OPEN)
    declare(handler)

    with pytest.raises(ConfigurationError, match=f"two {kind}s named"):
        declare(handler)


def test_generated_name_collides():
    """A custom tool can't take the name of a released route."""
    app, mcp = make_app(MCP_ROUTES=["report"])
    app.get("/report", endpoint="report")(lambda: {})
    mcp.expose_endpoint("report", "report", access=True)
    mcp.tool("report", **OPEN)(handler)

    with pytest.raises(ConfigurationError, match="two tools named 'report'"):
        Wire(app).tools()


def test_partial_handler():
    """A partial is described by its function's docstring, not by ``partial``'s."""
    app, mcp = make_app()
    mcp.tool("idle", **OPEN)(partial(handler))
    assert Wire(app).tools()["idle"]["description"] == "Do nothing."


def test_light():
    """Serving a call loads neither the SDK's ASGI stack nor gevent's patches."""
    program = """if True:
        import sys, gevent.monkey
        from tests.support.apps import make_app
        app, mcp = make_app()
        mcp.tool("one", access=True, scopes=False)(lambda args, ctx: {"n": 1})
        assert mcp.test_client(app).call_tool("one").structured_content == {"n": 1}
        assert not {"mcp", "starlette"} & sys.modules.keys()
        assert not gevent.monkey.is_anything_patched()
    """
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
