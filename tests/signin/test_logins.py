"""Sign-in uses the app's own login, whichever that is, and no other credential."""

import pytest
from flask import abort, redirect, request, session
from flask_login import current_user

from flask_questpie_mcp import ConfigurationError, Principal, authenticated
from tests.support.apps import User, bare_app

from .flows import Browser, Client, Page, connect_through_login, query_of
from .site import ORIGIN, READ, SIGN_IN, WRITE


def app_without_login(tmp_path, **config):
    app, mcp = bare_app(instance_path=tmp_path, **SIGN_IN | config)

    @mcp.tool(access=authenticated, scopes=False)
    def whoami(args, ctx):
        return {"user": ctx.user.id}

    return app, mcp


def test_flask_login(app):
    client, tokens = connect_through_login(app, {"name": "bob"})
    assert client.whoami(tokens)["user"] == "bob"


def test_plain_session(tmp_path):
    """The app needs neither Flask-Login nor a database."""
    app, mcp = app_without_login(tmp_path, MCP_LOGIN_VIEW="enter")
    mcp.principal_loader(
        lambda: Principal(session["user_id"]) if session.get("user_id") else None
    )
    mcp.user_loader(lambda principal: type("User", (), {"id": int(principal.id)}))

    @app.post("/enter")
    def enter():
        session.clear()
        session["user_id"] = request.form["id"]
        return redirect(request.args["next"])

    client, tokens = connect_through_login(app, {"id": "7"})
    assert client.whoami(tokens) == {"user": 7}
    assert mcp.revoke_connections(7) == 1
    assert client.whoami(tokens) is None


@pytest.mark.flask3
def test_flask_security(tmp_path, dispose_engines):
    """Its login works, and its API token doesn't count as one."""
    from flask_security import Security, SQLAlchemyUserDatastore, hash_password
    from flask_security.models import fsqla_v3 as models

    app, mcp = app_without_login(
        tmp_path,
        database="sqlite://",
        SECURITY_PASSWORD_HASH="plaintext",
        SECURITY_PASSWORD_SALT="test",
        SECURITY_EMAIL_VALIDATOR_ARGS={"check_deliverability": False},
        WTF_CSRF_ENABLED=False,
    )
    db = app.db
    models.FsModels.set_db_info(db)

    class Role(db.Model, models.FsRoleMixin):
        pass

    class User(db.Model, models.FsUserMixin):
        pass

    datastore = SQLAlchemyUserDatastore(db, User, Role)
    Security(app, datastore)
    form = {"email": "ann@example.com", "password": "password"}

    with app.app_context():
        db.create_all()
        user = datastore.create_user(
            email=form["email"], password=hash_password("password")
        )
        db.session.commit()
        key = {"Authentication-Token": user.get_auth_token()}

    client, tokens = connect_through_login(app, form)
    assert client.whoami(tokens) == {"user": 1}
    assert (
        Browser(app).get("/mcp/connections", headers=key).location.startswith("/login")
    )

    with app.app_context():
        assert mcp.revoke_connections(db.session.get(User, 1)) == 1


def test_visitor_gets_no_code(app, client, rows):
    """Flask-Login's anonymous user is truthy, which Authlib would take for a user."""
    app.config["LOGIN_DISABLED"] = True
    visitor, before = Browser(app), rows()
    assert visitor.get(client.url()).location.startswith("/mcp/oauth/resume/")
    assert visitor.post(client.url(), data={"decision": "allow"}).status_code == 403
    assert query_of(visitor.get("/mcp/connections").location) == {
        "next": "/mcp/connections"
    }
    assert rows() == before


@pytest.mark.parametrize("second_factor", [False, True])
def test_login_that_drops_next(app, second_factor):
    """Sign-in resumes once, and not before the app has all that it asks for."""

    @app.before_request
    def require_code():
        if request.blueprint == "mcp_pages" and second_factor and "_user_id" in session:
            return None if "code" in session else redirect("/code")

    app.add_url_rule("/home", "home", lambda: "Home")
    app.add_url_rule("/code", "code", lambda: "Enter your code")
    client, browser = Client(app), Browser(app)
    client.register()

    def visit(url):
        while (response := browser.get(url)).location:
            url = response.location

        return response.text

    assert "Log in" in visit(client.url()) and visit("/home") == "Home"
    browser.log_in()

    if second_factor:
        assert visit("/code") == "Enter your code"

        with browser.http.session_transaction(base_url=ORIGIN) as stored:
            stored["code"] = True

    assert browser.get("/home", headers={"Sec-Fetch-Dest": "empty"}).text == "Home"
    assert "Allow “<bdi>Desk" in visit("/home")
    assert visit("/home") == "Home" and "Log in" in visit("/login")


def test_only_the_user_switches_account(ann):
    form = {"switch_account": "", "csrf_token": "forged"}
    assert ann.post("/mcp/connections", data=form).status_code == 403
    assert ann.get("/mcp/connections").status_code == 200


def test_request_resumes_only_in_its_browser(app, client, bob):
    response = bob.get(Browser(app).get(client.url()).location)
    assert (response.status_code, "has expired" in response.text) == (400, True)


@pytest.mark.parametrize("through_principal_loader", [False, True])
def test_api_key_is_not_a_login(app, client, through_principal_loader):
    app.login_manager.request_loader(lambda r: app.users.get(r.headers.get("X-Key")))

    app.users["None"] = User("None")

    if through_principal_loader:
        app.mcp.principal_loader(lambda: Principal(current_user.id))

    for path in (client.url(), "/mcp/connections"):
        for name in ("ann", "None"):
            assert Browser(app).get(path, headers={"X-Key": name}).location


def test_bearer_token_is_not_a_login(app, client):
    @app.mcp.principal_loader
    def load():
        return request.authorization and Principal(request.authorization.token)

    for path in (client.url(), "/mcp/connections"):
        assert Browser(app).get(path, headers={"Authorization": "bearer ann"}).location


def test_granting_needs_a_fresh_login(app, client, ann):
    """Revoking doesn't."""
    app.login_manager.refresh_view = "login"
    client.connect(ann)
    consent = Page(ann.get(client.url()).text)

    with ann.http.session_transaction(base_url=ORIGIN) as stored:
        stored["_fresh"] = False

    assert ann.post(consent.action, data=consent.consent()).status_code == 403
    assert ann.submit(name="Script", days=1).status_code == 403
    assert ann.get("/mcp/connections?confirm").location.startswith("/login")
    assert ann.submit(revoke=ann.connections().connection_ids[0]).status_code == 303
    login = ann.get(ann.get(client.url()).location).location
    back = ann.post(login, data={"name": "ann"}).location
    assert "code" in query_of(ann.decide(ann.get(back).location).location)


def test_users_grant_no_more_than_they_hold(app, client):
    app.mcp.principal_loader(lambda: Principal("ann", scopes=["collections:read"]))
    ann, held = Browser(app), [READ]
    assert Page(ann.get(client.url()).text).ticked == held
    assert Page(ann.get(client.url(scope=WRITE)).text).ticked == []
    code = query_of(ann.decide(client.url(), scope=[*held, WRITE]).location)["code"]
    assert client.exchange(code).json["scope"].split() == held
    assert ann.submit(name="Script", days=1, scope=WRITE).status_code == 400


def test_hooks_that_skip_the_endpoint_still_guard_the_pages(app, client, ann):
    """A second factor, say, which the app demands in a hook."""
    app.before_request_funcs[None].append(
        lambda: None if request.blueprint == "mcp" else abort(423)
    )
    assert ann.get(client.url()).status_code == 423
    assert client.register().status_code == 201


def test_app_without_a_login_page(app, client):
    app.login_manager.login_view = None
    response = Browser(app).get(client.url(), follow_redirects=True)
    assert (response.status_code, "Log in first" in response.text) == (403, True)


def test_app_without_any_login(tmp_path):
    app, _ = app_without_login(tmp_path, TESTING=True)

    with pytest.raises(ConfigurationError, match="principal_loader"):
        Browser(app).get("/mcp/connections")


def test_user_whose_principal_id_is_unknown(app):
    """Revoking nothing, silently, would leave a thief connected."""
    app.mcp.principal_loader(lambda: None)
    app.mcp.user_loader(lambda principal: app.users.get(principal.id.partition(":")[2]))

    with pytest.raises(ConfigurationError, match="Pass that id"):
        app.mcp.revoke_connections(User("ann"))
