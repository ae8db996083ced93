"""Path variables are typed arguments, and no value leads to another view."""

import json
import uuid

import pytest
from flask import abort, request
from hypothesis import given, settings
from hypothesis import strategies as st
from werkzeug.routing import BaseConverter, ValidationError

from tests.support.wire import Wire

from .conftest import Routed

ID = "12345678-1234-5678-1234-567812345678"


def echo(**values):
    return {key: repr(value) for key, value in values.items()}


def test_types_come_from_converters(site):
    """Each converter gives its argument's type, and the view its own kind of value."""
    site.route(
        "/<int(max=9):n>/<int(signed=True, fixed_digits=3):z>/<float:f>/<uuid:u>"
        "/<any(b, a):k>/<string(length=2):s>/<path:p>"
    )(echo)
    schema = site.schema()
    types = schema["properties"]
    sent = {"n": "7", "z": -4, "f": 1e-7, "u": ID, "k": "a", "s": "é?", "p": "x/y z"}

    assert schema["required"] == list(sent)
    assert types["n"] == {"type": "integer", "minimum": 0, "maximum": 9}
    assert types["z"] == {"type": "integer"}
    assert (types["f"]["type"], types["u"]["format"]) == ("number", "uuid")
    assert types["k"]["enum"] == ["a", "b"]
    assert site.value(**sent) == echo(**sent | {"n": 7, "u": uuid.UUID(ID)})

    for name, bad in [
        *(("n", value) for value in (10, -1, 1.9, True, None)),
        *[("f", -1), ("u", "x"), ("k", "c"), ("s", "abc"), ("p", "")],
    ]:
        code, text = site.error(**sent | {name: bad})
        assert (code, text.startswith(f"{name}: ")) == ("invalid_input", True), text

    assert site.error()[1].startswith("n: Missing")


@pytest.mark.parametrize(
    "text", ["a b", "50%", "a%2Fb", "a?b=c#d", "日本語", "..a", "a\\b", "<name>", "+"]
)
def test_text_stays_text(site, text):
    """A value arrives as it was sent, never read as URL syntax."""
    site.route("/users/<name>")(lambda name: {"name": name, "query": request.args})
    assert site.value(name=text) == {"name": text, "query": {}}


def crowded_site(rule):
    site = Routed()
    site.reached = []
    site.route(rule)(lambda name: {"name": name})

    for other in ("", "me", "a/delete", "folder/", "<int:id>", "<name>/admin"):
        site.app.add_url_rule(f"/users/{other}", f"other {other}", lambda **_: {})

    site.app.before_request(lambda: site.reached.append(request.endpoint))
    site.app.errorhandler(Exception)(lambda error: {"swallowed": True})
    return site


@pytest.mark.parametrize("rule", ["/users/<name>", "/users/<path:name>"])
@pytest.mark.parametrize(
    "name",
    ["me", "7", "", ".", "..", "a/delete", "x/admin", "../mcp", "/", "a\n", "x" * 5000],
    ids=lambda name: repr(name[:10]),
)
def test_another_endpoint_is_never_reached(rule, name):
    """A value that spells another route is refused before any hook sees it."""
    site = crowded_site(rule)
    code, text = site.error(name=name)
    assert (code, text[:6]) == ("invalid_input", "name: ")
    assert all(endpoint.startswith("mcp.") for endpoint in site.reached)


@pytest.mark.parametrize("rule", ["/users/<name>", "/users/<path:name>"])
def test_any_value_arrives_whole_or_is_refused(rule):
    """Whatever is sent, this view gets exactly it, or no view runs."""
    site = crowded_site(rule)
    pieces = ["me", "a", "delete", "admin", "folder", "7", "/", ".", "%2F", "?", "é"]

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=5))
    def check(parts):
        name = "".join(parts)
        result = site.wire.call("view", {"name": name})

        if result.get("isError"):
            assert result["_meta"]["questpie/error"]["code"] == "invalid_input"
        else:
            assert result["structuredContent"] == {"name": name}

        assert not any(str(each).startswith("other") for each in site.reached)

    check()


@pytest.mark.parametrize(
    "other", [{"endpoint": "other"}, {"endpoint": "echo", "defaults": {"admin": True}}]
)
def test_a_rule_that_differs_only_in_its_converter(site, other):
    """Another route is out of reach even if its variables have the same names."""
    site.mcp.expose("view", access=True, rule="/users/<id>")(echo)
    site.app.get("/users/<id>")(echo)
    view = echo if other["endpoint"] == "echo" else lambda id: {}
    site.app.add_url_rule("/users/<int:id>", view_func=view, **other)
    assert site.value(id="ann") == echo(id="ann")
    assert site.error(id="7")[0] == "invalid_input"


def test_one_view_with_two_converters(site):
    """A value may take the view's own rule that reads it as another type."""
    site.mcp.expose("view", access=True, rule="/users/<id>")(echo)
    site.app.get("/users/<id>")(echo)
    site.app.get("/users/<int:id>")(echo)
    assert site.value(id="7") == echo(id=7)


def test_a_shadowed_view(site, caplog):
    """If an earlier view has the same path, the call fails and that one doesn't run."""
    site.app.add_url_rule("/report", "earlier", lambda: {})
    site.route("/report")(echo)
    assert site.error()[0] == "internal"
    assert "leads to another of the app's routes" in caplog.text


def test_a_catch_all_cannot_reach_the_mcp_endpoint(site):
    """A path that spells the MCP endpoint is refused."""
    site.route("/<path:page>", "POST")(echo)
    assert site.error(page="mcp")[0] == "invalid_input"


def test_defaults(site):
    """A value that Flask would redirect to a shorter URL is sent straight there."""

    @site.app.get("/pages/", defaults={"n": 1})
    @site.app.get("/pages/<int:n>")
    @site.mcp.expose(access=True, rule="/pages/<int:n>")
    def view(n):
        return {"n": n, "path": request.path}

    assert site.value(n=1) == {"n": 1, "path": "/pages/"}
    assert site.value(n=2) == {"n": 2, "path": "/pages/2"}


def test_custom_converter(site):
    """An app's converter takes text, runs once, and decides what is not found."""
    loaded = []

    class Colour(BaseConverter):
        regex = "[a-z]+"

        def to_python(self, value):
            loaded.append(value)

            if value == "gold":
                abort(403)

            if value != "red":
                raise ValidationError

            return 0xF00

    site.app.url_map.converters["colour"] = Colour
    site.route("/<colour:c>/show")(echo)

    assert site.value(c="red") == {"c": "3840"}
    assert loaded == ["red"]
    assert site.error(c="blue")[0] == "not_found"
    assert site.error(c="gold")[0] == "access_denied"
    assert site.error(c="RED")[0] == "invalid_input"


def tenant(ctx):
    return {"tenant": ctx.principal.id}


def test_path_values(make_site):
    """A variable that the app fills is neither offered nor accepted."""
    site = make_site(MCP_RESOURCES={"routes": ["view"]})
    site.route("/<tenant>/items/<int:id>", path_values=tenant)(echo)
    read = site.wire.result("resources/read", {"uri": "questpie://schema/routes/view"})

    assert list(site.schema()["properties"]) == site.schema()["required"] == ["id"]
    assert json.loads(read["contents"][0]["text"])["inputSchema"] == site.schema()
    assert site.value(id=1) == echo(tenant="ann", id=1)
    assert Wire(site.app, "bob").value("view", {"id": 1})["tenant"] == "'bob'"
    assert site.error(id=1, tenant="bob") == ("invalid_input", "tenant: Unknown field.")


def test_a_value_cannot_spill_into_a_filled_variable(site):
    """Where two variables share a segment, the caller's can't lengthen the app's."""
    site.route("/<tenant>-<name>/show", path_values=tenant)(echo)
    assert site.value(name="x") == echo(tenant="ann", name="x")
    assert site.error(name="corp-x")[0] == "invalid_input"


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (lambda ctx: {"tenant": None}, "access_denied"),
        (lambda ctx: abort(403), "access_denied"),
        (lambda ctx: {"tenatn": "ann"}, "internal"),
        (lambda ctx: None, "internal"),
    ],
)
def test_broken_path_values_fail_closed(site, values, code):
    """If the app can't fill the variable, the caller can't either."""
    site.route("/<tenant>/items", path_values=values)(echo)
    assert site.schema()["properties"] == {}
    assert site.error(tenant="bob")[0] == code


def test_subdomain(make_site):
    """A subdomain's variable is filled as a path's is."""
    site = make_site(SERVER_NAME="shop.test")
    site.app.subdomain_matching = True
    site.mcp.expose("view", access=True, path_values=tenant)(
        site.app.get("/", subdomain="<tenant>")(lambda tenant: {"host": request.host})
    )
    assert site.value() == {"host": "ann.shop.test"}


def test_host(site):
    """With host matching, the request goes to the rule's host."""
    site.app.url_map.host_matching = True

    for rule in site.app.url_map.iter_rules():
        rule.host = "localhost"

    site.app.url_map = site.app.url_map_class(
        [rule.empty() for rule in site.app.url_map.iter_rules()], host_matching=True
    )
    site.mcp.expose("view", access=True)(site.app.get("/", host="<shop>.test")(echo))
    assert site.value(shop="a") == echo(shop="a")
