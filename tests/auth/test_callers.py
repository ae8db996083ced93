"""Who calls: by cookie, by token, or as the app's own loader finds."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError
from threading import Barrier

import pytest
from flask import abort, g, redirect, request, session
from flask_login import LoginManager, current_user, login_user

from flask_questpie_mcp import (
    ConfigurationError,
    Principal,
    current_principal,
)
from tests.auth.site import everywhere, make_site
from tests.support.apps import OPEN, User, bare_app, make_app
from tests.support.wire import Wire


def logged_in(app, id, token=None):
    wire = Wire(app, token)
    wire.http.get(f"/login/{id}")
    return wire


def refusal(wire):
    """The status, and the error that the challenge names."""
    assert wire.error("who") == ("access_denied", "Authentication is required.")
    assert wire.response.www_authenticate.type == "bearer"
    return wire.response.status_code, wire.response.www_authenticate.get("error")


def test_cookie():
    """Flask-Login's user is the caller, with no set-up."""
    assert logged_in(make_site()[0], "ann").value("who") == everywhere("ann")


def test_token():
    """A token's user is loaded by Flask-Login's loader, and is ``current_user``."""
    assert Wire(make_site()[0], "ann").value("who") == everywhere("ann")


def test_anonymous_caller():
    """Without a principal a request gets 401, unless anonymous callers are let in."""
    assert refusal(Wire(make_site()[0])) == (401, None)
    wire = Wire(make_site(MCP_ALLOW_ANONYMOUS=True)[0])
    assert wire.value("who") == everywhere(None)
    assert [*wire.tools()] == ["who"]


def test_token_wins():
    """A request with a token is judged by that alone."""
    assert logged_in(make_site()[0], "bob", "ann").value("who") == everywhere("ann")


@pytest.mark.parametrize("token", ["bad", "ghost", "banned", " "])
def test_bad_token(token):
    """A bad token, or one for no active user, is never a cookie's user or anonymous."""
    app, _ = make_site(MCP_ALLOW_ANONYMOUS=True)
    wire = logged_in(app, "bob", token)
    assert refusal(wire) == (401, "invalid_token")


def test_bad_token_and_hooks():
    """Hooks run in pairs, with no user, and can't make a bad token's 401 a page."""
    app, _ = make_site()
    app.before_request(lambda: setattr(g, "visitor", current_user.get_id()))
    app.before_request(
        lambda: redirect("/login") if "Page" in request.headers else None
    )

    @app.after_request
    def stamp(response):
        response.headers["Visitor"] = repr(g.visitor)
        return response

    wire = logged_in(app, "bob", "bad")
    assert refusal(wire) == (401, "invalid_token")
    assert wire.response.headers["Visitor"] == "None"
    wire.headers["Page"] = "1"
    assert refusal(wire) == (401, "invalid_token")


@pytest.mark.parametrize("id", ["ghost", "banned"])
def test_stale_cookie(id):
    """A session whose user is gone or inactive is refused."""
    assert refusal(logged_in(make_site()[0], id)) == (401, None)


def test_token_without_checking():
    """Where no token checking is set up, the app's own login reads the header."""
    app, mcp = bare_app(SECRET_KEY="test")
    LoginManager(app).request_loader(lambda request: User(request.authorization.token))
    mcp.tool("who", **OPEN)(lambda args, ctx: {"id": ctx.user.id})
    assert Wire(app, "ann").value("who") == {"id": "ann"}


def test_known_before_hooks():
    """The app's hooks see a token's user, and none of the request's cookies."""
    app, _ = make_site()
    seen = []

    @app.before_request
    def look():
        seen.append((current_principal(), current_user.get_id(), {*request.cookies}))

    logged_in(app, "bob", "ann").value("who")
    assert seen[0] == (None, None, set())
    assert seen[1] == (Principal("ann", scopes=False), "ann", set())


def test_no_cookie_issued():
    """A token can't be traded for a session, whereas a browser keeps its own."""
    app, mcp = make_site()

    @mcp.tool(**OPEN)
    def remember(args, ctx):
        login_user(ctx.user, remember=True)
        session["visits"] = 1
        return {}

    by_token, by_cookie = Wire(app, "ann"), logged_in(app, "bob")
    by_token.value("remember")
    assert "Set-Cookie" not in by_token.response.headers
    by_cookie.value("remember")
    assert "Set-Cookie" in by_cookie.response.headers


def test_principal_loader():
    """The loader runs after the app's hooks, and replaces Flask-Login's finding."""
    app, mcp = make_site()

    @app.before_request
    def read_key():
        g.owner = request.headers.get("Api-Key")

    mcp.principal_loader(lambda: Principal(g.owner) if g.owner else None)
    wire = logged_in(app, "bob")
    assert refusal(wire) == (401, None)
    wire.headers["Api-Key"] = "ann"
    assert wire.value("who") == everywhere("ann")
    wire.headers["Api-Key"] = "banned"
    assert refusal(wire) == (401, None)


def test_user_loader():
    """The extension's own loader gives ``ctx.user``, once for each call."""
    app, mcp = make_site()
    asked = []

    @mcp.user_loader
    def load(principal):
        asked.append(principal.id)
        return None if principal.id == "bob" else User(principal.id.upper())

    assert Wire(app, "ann").value("who") == everywhere("ANN") | {"principal": "ann"}
    assert refusal(logged_in(app, "bob")) == (401, None)
    assert asked == ["ann", "bob"]


def test_no_user_loader(caplog):
    """With no loader at all, reading ``ctx.user`` fails and the log names the fix."""
    app, mcp = make_app()
    mcp.tool("who", **OPEN)(lambda args, ctx: ctx.user)
    assert Wire(app, "ann").error("who")[0] == "internal"
    assert "@mcp.user_loader" in caplog.text


@pytest.mark.parametrize(
    ("found", "fix"),
    [(Principal("ann"), "scopes=False"), (User("ann"), "a Principal or None")],
)
def test_bad_token_loader(found, fix):
    """A token loader must give a principal that states its scopes."""
    app, mcp = make_site()
    mcp.token_loader(lambda token: found)

    with pytest.raises(ConfigurationError, match=fix):
        Wire(app, "ann").tools()


@pytest.mark.parametrize("loader", ["token_loader", "user_loader", "principal_loader"])
@pytest.mark.parametrize("crash", [{}.__getitem__, lambda text: abort(500, text)])
def test_broken_loader(loader, crash, caplog):
    """In production, a loader that raises is a 500 that reveals nothing."""
    app, mcp = make_site(TESTING=False, MCP_ALLOW_ANONYMOUS=True)
    mcp.token_loader(lambda token: Principal("ann", scopes=False))
    getattr(mcp, loader)(lambda *args: crash("hunter2"))
    wire = Wire(app, None if loader == "principal_loader" else "hunter2")
    assert wire.error("who")[0] == "internal"
    assert wire.response.status_code == 500
    assert wire.response.json["error"]["code"] == -32603
    assert "hunter2" not in wire.response.text and "Traceback" in caplog.text


def test_broken_loader_keeps_hooks_paired(caplog):
    """The hooks see an anonymous caller, and the loader's own error is logged."""
    app, mcp = make_site(TESTING=False)
    mcp.token_loader(lambda token: int(token))
    app.before_request(lambda: setattr(g, "started", current_principal()))
    app.after_request(lambda response: g.started or response)
    app.register_error_handler(Exception, lambda error: ({}, 500))
    assert Wire(app, "ann").error("who")[0] == "internal"
    assert [record.exc_info[0] for record in caplog.records] == [ValueError]


def test_outer_app_context():
    """Under a test's app context, each call is its own caller and leaves no trace."""
    app, _ = make_site(MCP_ALLOW_ANONYMOUS=True)
    wires = {"ann": Wire(app, "ann"), "bob": logged_in(app, "bob"), None: Wire(app)}

    with app.app_context():
        for id, wire in wires.items():
            assert wire.value("who") == everywhere(id)

        assert not [*g]


def test_nested_request():
    """A request that a handler makes of the app inherits nothing of its caller's."""
    app, mcp = make_site(MCP_ALLOW_ANONYMOUS=True)
    mcp.tool("nested", **OPEN)(lambda args, ctx: Wire(app).value("who"))
    assert Wire(app, "ann").value("nested") == everywhere(None)


def test_side_by_side():
    """Callers who run at once share no ``g`` and no user."""
    app, mcp = make_site()
    ids = ["ann", "bob", "cat", "dan"]
    all_inside = Barrier(len(ids))

    @mcp.tool(**OPEN)
    def meet(args, ctx):
        g.mine = ctx.principal.id
        all_inside.wait(30)
        return [g.mine, current_user.id, current_principal().id]

    with ThreadPoolExecutor(len(ids)) as pool:
        results = pool.map(lambda id: Wire(app, id).value("meet")["value"], ids)

    assert [*results] == [[id] * 3 for id in ids]


def test_context_in_a_view():
    """An ordinary view gets a ``ctx`` for whoever is logged in."""
    app, mcp = make_site()

    @app.get("/me")
    def me():
        ctx = mcp.context()
        return [ctx.user and ctx.user.id, ctx.transport, ctx.signal.remaining]

    assert logged_in(app, "ann").http.get("/me").json == ["ann", "http", None]
    assert app.test_client().get("/me").json == [None, "http", None]


def test_principal():
    """A principal is frozen, and keeps its claims out of its ``repr``."""
    principal = Principal("1", scopes="a b", claims={"secret": "hunter2"})
    assert principal.scopes == {"a", "b"}
    assert Principal("1").scopes is False
    assert "hunter2" not in repr(principal)

    with pytest.raises(FrozenInstanceError):
        principal.id = "2"


@pytest.mark.parametrize(
    ("id", "scopes"), [(1, False), ("", False), (None, False), ("1", True), ("1", 0)]
)
def test_bad_principal(id, scopes):
    """An id is a string, and only ``False`` itself turns scopes off."""
    with pytest.raises(ConfigurationError, match="A Principal's"):
        Principal(id, scopes=scopes)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_principal_can_be_copied(clone):
    """A copy is equal and read-only, and a token loader may return it from a cache."""
    ann = Principal("ann", scopes=False, client_id="desk", claims={"roles": ["a"]})
    assert clone(ann) == ann and hash(clone(ann)) == hash(ann)
    assert clone(Principal("bob", scopes="a b")) == Principal("bob", scopes="a b")

    with pytest.raises(TypeError):
        clone(ann).claims["roles"] = []

    app, mcp = make_site()
    mcp.token_loader(lambda token: clone(ann))
    assert Wire(app, "token").value("who") == everywhere("ann")
