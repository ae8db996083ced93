"""The extension works beside what real apps have: middleware, forks and extensions."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import flask_limiter
import flask_login
import flask_principal
import flask_seasurf
import flask_talisman
import pytest
import sqlalchemy as sa
from flask import Flask, redirect, request, session
from marshmallow import Schema, fields
from werkzeug.middleware.proxy_fix import ProxyFix

from flask_questpie_mcp import (
    ConfigurationError,
    Principal,
    QuestpieMCP,
    current_principal,
)
from tests.signin.flows import Browser, Client
from tests.signin.site import SIGN_IN, create_site
from tests.support.apps import OPEN, User, create_all, load_token, make_app
from tests.support.wire import Wire

pytestmark = pytest.mark.filterwarnings(
    "ignore:datetime.datetime.utcnow:DeprecationWarning:flask_seasurf"
)


def expose(app, mcp, view, method="GET", **options):
    app.route("/view", methods=[method], endpoint="view")(
        mcp.expose(name="view", description="A view.", access=True, **options)(view)
    )


def test_middleware_keeps_its_attributes():
    """The app still reads and sets them through 'app.wsgi_app'."""
    app = Flask("app")
    app.wsgi_app = own = ProxyFix(app.wsgi_app, x_for=2)
    QuestpieMCP(app)
    app.get("/")(lambda: {"proxies": app.wsgi_app.x_for})
    assert app.test_client().get("/").json == {"proxies": 2}
    app.wsgi_app.x_for = 3
    assert own.x_for == 3
    assert not hasattr(app.wsgi_app, "missing")


@pytest.fixture
def vendored(tmp_path, monkeypatch):
    """A copy of Flask-Login under another name, with the original not installed."""
    shutil.copytree(Path(flask_login.__file__).parent, tmp_path / "own_login")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "flask_login", None)
    yield importlib.import_module("own_login")

    for name in [name for name in sys.modules if name.startswith("own_login")]:
        del sys.modules[name]


def test_vendored_flask_login(vendored):
    """Its 'current_user' is the caller, by token or cookie, and its refusal is seen."""
    app = Flask("app")
    app.config.update(SECRET_KEY="test", MCP_ALLOW_ANONYMOUS=True, MCP_ROUTES=["view"])
    manager = type("Manager", (vendored.LoginManager,), {})(app)
    manager.user_loader(User)
    manager.unauthorized_handler(lambda: {"id": "nobody"})
    mcp = QuestpieMCP(app)
    mcp.token_loader(load_token)
    view = vendored.login_required(lambda: {"id": vendored.current_user.id})
    expose(app, mcp, view)
    assert Wire(app, "ann").value("view") == {"id": "ann"}
    assert Wire(app, None).error("view")[0] == "access_denied"


@pytest.mark.parametrize("has_manager", [True, False])
def test_switch_account_without_flask_login(
    vendored, has_manager, tmp_path, dispose_engines
):
    """The button logs out of a vendored copy, or a login that has the same key."""
    app = Flask("app", instance_path=str(tmp_path))
    app.config.update(SIGN_IN, MCP_LOGIN_VIEW="login")
    mcp = QuestpieMCP(app)

    if has_manager:
        vendored.LoginManager(app).user_loader(User)
    else:
        mcp.principal_loader(
            lambda: Principal(session["_user_id"]) if "_user_id" in session else None
        )

    @app.post("/login")
    def login():
        if has_manager:
            vendored.login_user(User("ann"), remember=True)
        else:
            session["_user_id"] = "ann"

        return ""

    ann = Browser(app).log_in()
    page = ann.get("/mcp/connections").text
    token = re.search(r'id="mcp-switch".*?value="(.*?)"', page, re.S)[1]
    form = {"switch_account": "", "csrf_token": token}
    assert ann.post("/mcp/connections", data=form).status_code == 303
    assert ann.get("/mcp/connections").location == "/login?next=/mcp/connections"


def test_nested_app_context():
    """The caller is still known inside 'app.app_context()', and not after the call."""
    app, mcp = make_app()

    @mcp.tool(**OPEN)
    def me(args, ctx):
        with app.app_context(), app.app_context():
            return {"id": current_principal().id}

    assert Wire(app, "ann").value("me") == {"id": "ann"}

    with app.app_context():
        assert current_principal() is None


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_seasurf(scheme):
    """It blocks no call, and still guards the view from browsers."""
    app, mcp = make_app(MCP_ROUTES=["view"], CSRF_DISABLE=False)
    app.config["PREFERRED_URL_SCHEME"] = scheme
    flask_seasurf.SeaSurf(app)
    body = Schema.from_dict({"text": fields.String()})
    expose(app, mcp, lambda: request.json, "POST", body=body)
    assert Wire(app, "ann").value("view", {"text": "a"}) == {"text": "a"}
    assert app.test_client().post("/view", json={}).status_code == 403


def test_seasurf_and_sign_in(tmp_path, dispose_engines):
    """A client can register, be given consent and get tokens."""
    app = create_site(CSRF_DISABLE=False)
    flask_seasurf.SeaSurf(app).exempt(app.view_functions["login"])
    client = Client(app)
    client.register()
    assert client.connect(Browser(app).log_in())["access_token"]


def test_talisman():
    """A command's request is not redirected to HTTPS."""
    app, mcp = make_app(MCP_ROUTES=["view"])
    flask_talisman.Talisman(app)
    expose(app, mcp, lambda: {"url": request.url})
    ran = app.test_cli_runner().invoke(args=["mcp", "call", "view", "--anonymous"])
    assert (ran.exit_code, "https://localhost/view" in ran.output) == (0, True)


@pytest.mark.parametrize("status", [403, None])
def test_flask_principal(status, caplog):
    """The log names the loader that a permission needs, and with it the call works."""
    app, mcp = make_app(MCP_ROUTES=["view"], login=User)
    principals = flask_principal.Principal(app)
    need = flask_principal.UserNeed("ann")
    guard = flask_principal.Permission(need).require(status)
    expose(app, mcp, guard(lambda: {"allowed": True}))
    assert Wire(app, "ann").error("view")
    assert "'identity_loader'" in caplog.text

    @principals.identity_loader
    def load_identity():
        identity = flask_principal.Identity(flask_login.current_user.id)
        identity.provides.add(flask_principal.UserNeed(identity.id))
        return identity

    caplog.clear()
    assert Wire(app, "ann").value("view") == {"allowed": True}
    assert Wire(app, "bob").error("view")
    assert "identity_loader" not in caplog.text


@pytest.mark.parametrize("stores", [True, False])
def test_flask_principal_and_a_redirect(stores, caplog, tmp_path):
    """A view that stores and then redirects wasn't refused, so nothing is logged."""
    app, mcp = make_app(MCP_ROUTES=["view"], login=User)
    flask_principal.Principal(app)
    engine = sa.create_engine(f"sqlite:///{tmp_path}/app.db", poolclass=sa.NullPool)
    table = sa.Table("shelf", sa.MetaData(), sa.Column("id", sa.Integer))
    table.create(engine)

    def view():
        with engine.begin() as connection:
            connection.execute(table.insert() if stores else table.select())

        return redirect("/")

    expose(app, mcp, view, "POST", form={})
    assert Wire(app, "ann").value("view")["stored"] is stores
    assert ("'identity_loader'" in caplog.text) is not stores


def test_default_limit_of_flask_limiter(caplog):
    """The model reads 'busy', and the log names once an exemption that works."""
    app, mcp = make_app()
    limiter = flask_limiter.Limiter(
        lambda: "all", app=app, default_limits=["1/day"], storage_uri="memory://"
    )
    mcp.tool("work", **OPEN)(lambda args, ctx: {})
    wire = Wire(app, "ann")
    assert wire.value("work") == {}
    assert wire.error("work")[0] == wire.error("work")[0] == "busy"
    assert caplog.text.count("limiter.exempt(app.blueprints['mcp'])") == 1
    limiter.exempt(app.blueprints["mcp"])
    assert wire.value("work") == {}


def unimported(source, **names):
    """Run code whose annotations name what is imported only under TYPE_CHECKING."""
    # Before Python 3.14, such code needs this line.
    future = "from __future__ import annotations\n" * (sys.version_info < (3, 14))
    exec(future + source, {"__name__": __name__, "OPEN": OPEN, **names})


ANNOTATED = """
def rule(ctx: Context) -> Verdict:
    return True

@mcp.tool(access=rule, scopes=False)
def typed(count: int, ctx: Context) -> dict:
    return {"count": count}

@mcp.tool(**OPEN)
def plain(args: Arguments, ctx: Context) -> Result:
    return {}

@app.get("/view/<int:id>")
@mcp.expose(description="A view.", access=rule)
def view(id: Id) -> ResponseReturnValue:
    return {"id": id}

class Note(app.db.Model):
    id = sa.Column(sa.Integer, primary_key=True)
    text = sa.Column(sa.String(9))

    def __init__(self, text: Text | None = None) -> None:
        self.text = text

mcp.collection("notes", Note, fields=["id", "text"], writable=["text"], access=rule)
"""


def test_annotations_for_type_checkers_only(tmp_path, dispose_engines):
    """Rules, handlers, views and models may all have them."""
    app, mcp = make_app(
        database=f"sqlite:///{tmp_path}/app.db",
        MCP_ROUTES=["view"],
        MCP_COLLECTIONS={"notes": ["create", "get"]},
    )
    unimported(ANNOTATED, app=app, mcp=mcp, sa=sa)
    create_all(app)
    wire = Wire(app, "ann")
    assert wire.value("typed", {"count": 2}) == {"count": 2}
    assert wire.value("plain") == {}
    assert wire.value("view", {"id": 3}) == {"id": 3}
    assert wire.value("notes_create", {"data": {"text": "a"}})["text"] == "a"
    assert app.test_cli_runner().invoke(args=["mcp", "check"]).exit_code == 0


def test_argument_of_an_unimported_type():
    """An argument's type is needed, so the error names it."""
    app, mcp = make_app()

    with pytest.raises(ConfigurationError, match="'Order'.*TYPE_CHECKING"):
        unimported("@mcp.tool(**OPEN)\ndef work(order: Order): ...", mcp=mcp)
        mcp.scopes(app)
