"""A connection is the login that granted it, and ends with its user or password."""

import re
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import flash, g, request, session
from flask_login import LoginManager, UserMixin, login_fresh, login_user
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column, sessionmaker

from flask_questpie_mcp import Principal, authenticated
from tests.cli.running import invoke
from tests.support.apps import bare_app

from .flows import Browser, Client, error_of
from .site import SIGN_IN

CONFIG = SIGN_IN | {"MCP_LOGIN_VIEW": "login", "MCP_TASK_TOOLS": True}

pytestmark = pytest.mark.usefixtures("dispose_engines")


def org_app(url="sqlite://", password="password_hash", flask_login=False, **config):
    """Users 1 and 2 log in with an ``org``. Without Flask-Login, by a plain session."""
    app, mcp = bare_app("site", database=url, **CONFIG | config)
    app.mcp, db = mcp, app.db
    columns = {"id": db.Column(db.Integer, primary_key=True, autoincrement=False)}
    columns[password] = db.Column(db.String(20), default="first")
    columns["is_active"] = db.Column(db.Boolean, default=True)
    app.User = type("User", (UserMixin, db.Model)[not flask_login :], columns)
    app.Note = type(
        "Note", (db.Model,), {"id": db.Column(db.Integer, primary_key=True)}
    )
    app.queued = []
    mcp.task_runner(app.queued.append)

    if flask_login:
        LoginManager(app).user_loader(lambda id: db.session.get(app.User, int(id)))
    else:
        mcp.user_loader(lambda principal: db.session.get(app.User, int(principal.id)))

        @mcp.principal_loader
        def load_principal():
            if "user_id" in session:
                claims = {"guest": session["org"] == "lobby", "roles": {"reader"}}
                return Principal(session["user_id"], claims=claims)

    @app.post("/login")
    def login():
        session.update(user_id=request.form["name"], org=request.form.get("org"))
        session.update(csrf_token="token", auth_readonly=True)
        flash("Welcome")

        if flask_login:
            login_user(db.session.get(app.User, int(request.form["name"])))

        return ""

    @app.before_request
    def find_tenant():
        g.org = session.get("org")

    @app.post("/switch")
    @mcp.expose(access=authenticated, scopes=False)
    def switch():
        session["org"] = "other"
        return {"user": session["user_id"], "org": g.org}

    def whoami(args, ctx):
        return {"user": ctx.user.id, "org": g.org}

    def is_member(ctx):
        return ctx.principal is not None and not ctx.principal.claims.get("guest")

    mcp.tool("whoami", access=authenticated, scopes=False)(whoami)
    mcp.tool("later", access=authenticated, scopes=False, task=True)(whoami)
    mcp.tool("members", access=is_member, scopes=False)(whoami)

    with app.app_context():
        db.create_all()

        if db.session.get(app.User, 1) is None:
            db.session.add_all([app.User(id=1), app.User(id=2)])
            db.session.commit()

    return app


def connect(app, name="2", org="acme"):
    client = Client(app)
    client.register()
    return client, client.connect(Browser(app).log_in(name, org=org))


def result(client, tokens, name, arguments=None):
    return client.call(tokens, name, arguments).json["result"]["structuredContent"]


def sql(app, text):
    with app.app_context(), app.db.engine.begin() as connection:
        quote = connection.dialect.identifier_preparer.quote
        found = connection.execute(sa.text(text.replace("USERS", quote("user"))))
        return found.all() if found.returns_rows else None


def count(app):
    return len(sql(app, "SELECT id FROM mcp_connections"))


def delete_user(app, id=2):
    with app.app_context():
        app.db.session.delete(app.db.session.get(app.User, id))
        app.db.session.commit()


def add_user(app, id=2):
    with app.app_context():
        app.db.session.add(app.User(id=id))
        app.db.session.commit()


def personal_token(app, name="2", org="acme"):
    page = Browser(app).log_in(name, org=org).submit(name="Script", days=1).text
    return "qmcp_access_" + page.split("qmcp_access_")[1][:43]


def test_token_has_its_logins_session_and_claims(database_url):
    app = org_app(database_url)
    client, tokens = connect(app)

    for token in (tokens, client.refresh(tokens).json, personal_token(app)):
        assert client.whoami(token) == {"user": 2, "org": "acme"}
        assert "result" in client.call(token, "members").json

    for token in (connect(app, org="lobby")[1], personal_token(app, "1", "lobby")):
        assert "error" in client.call(token, "members").json

    assert not re.search(r"\bacme\b", str(sql(app, "SELECT * FROM mcp_connections")))


def test_consent_names_only_the_tools_that_the_claims_allow():
    app = org_app()
    client = Client(app)
    client.register()
    assert "members" in Browser(app).log_in("2").get(client.url()).text
    assert "members" not in Browser(app).log_in("2", org="lobby").get(client.url()).text


def test_session_lacks_only_freshness_csrf_tokens_and_flashes():
    app = org_app(flask_login=True)
    app.mcp.tool("keys", access=True, scopes=False)(
        lambda args, ctx: {"keys": sorted(session), "fresh": login_fresh()}
    )
    keys = ["_id", "_user_id", "auth_readonly", "org", "user_id"]
    assert result(*connect(app), "keys") == {"keys": keys, "fresh": False}


def test_client_is_never_sent_a_cookie_that_logs_the_user_in():
    app = org_app(flask_login=True, REMEMBER_COOKIE_REFRESH_EACH_REQUEST=True)
    client, tokens = connect(app)

    for response in (client.refresh(tokens), client.call(tokens)):
        assert response.status_code == 200 and "Set-Cookie" not in response.headers


def test_route_has_the_session_and_its_writes_are_dropped():
    app = org_app(MCP_ROUTES=["switch"])
    client, tokens = connect(app)

    for _ in range(2):
        response = client.call(tokens, "switch")
        assert response.json["result"]["structuredContent"] == {
            "user": "2",
            "org": "acme",
        }
        assert "Set-Cookie" not in response.headers


def test_user_loader_has_the_session_even_in_a_refresh():
    app = org_app()
    app.mcp.user_loader(lambda p: session.get("org") and SimpleNamespace(id=p.id))
    client, tokens = connect(app)
    assert client.whoami(client.refresh(tokens).json) == {"user": "2", "org": "acme"}


def test_hooks_of_a_refused_token_see_no_session():
    app, seen = org_app(), []
    app.before_request(lambda: seen.append(dict(session)))
    client, tokens = connect(app)
    sql(app, "UPDATE USERS SET is_active = 0")
    assert client.whoami(tokens) is None
    assert seen[-1] == {}
    sql(app, "UPDATE USERS SET is_active = 1")
    assert client.whoami(tokens)


def test_claim_that_cant_be_saved_fails_only_where_it_is_read(caplog):
    app = org_app()
    app.mcp.principal_loader(lambda: Principal("2", claims={"guest": object()}))
    client, tokens = connect(app)
    assert client.whoami(tokens)["user"] == 2
    assert '"code":"internal"' in client.call(tokens, "members").text
    assert "claims['guest'] was" in caplog.text


def test_session_value_that_cant_be_saved_fails_only_where_it_is_read(caplog):
    """A server-side session may hold any object."""
    app = org_app()

    @app.before_request
    def add_cart():
        if request.blueprint == "mcp_pages":
            session["cart"] = object()

    @app.after_request
    def hide_cart_from_the_cookie(response):
        if request.blueprint == "mcp_pages":
            del session["cart"]

        return response

    app.mcp.tool("cart", access=True, scopes=False)(lambda a, ctx: session.get("cart"))
    client, tokens = connect(app)
    assert result(client, tokens, "later")["status"] == "working"
    assert '"code":"internal"' in client.call(tokens, "cart").text
    assert "session['cart'] was" in caplog.text


@pytest.mark.parametrize("changed", [False, True])
def test_task_has_the_login_and_stops_with_its_password(changed):
    app = org_app()
    client, tokens = connect(app)
    task = {"taskId": result(client, tokens, "later")["taskId"]}

    if changed:
        sql(app, "UPDATE USERS SET password_hash = 'second'")

    with app.app_context():
        app.mcp.run_task(app.queued.pop())

    if changed:
        assert sql(app, "SELECT status FROM mcp_tasks") == [("failed",)]
    else:
        assert result(client, tokens, "mcp_task_get", task)["org"] == "acme"


@pytest.mark.parametrize(
    "column", ["password_hash", "hashed_password", "password", "_password"]
)
def test_changed_password_ends_every_kind_of_token(column):
    app = org_app(password=column)
    (client, tokens), (_, others) = connect(app), connect(app, "1")
    unused, unused_tokens = connect(app)
    code = client.code(Browser(app).log_in("2"))
    command = invoke(app, "token", "create", "--user", "2").out.strip()
    personal = personal_token(app)
    sql(app, f"UPDATE USERS SET {column} = 'second' WHERE id = 2")

    assert [client.whoami(each) for each in (tokens, command, personal)] == [None] * 3
    assert error_of(unused.refresh(unused_tokens)) == (400, "invalid_grant")
    assert error_of(client.exchange(code)) == (400, "invalid_grant")
    assert count(app) == 1 and client.whoami(others)


def test_password_changed_through_the_orm_ends_connections_at_once(database_url):
    """So streams and running tasks stop too. Revoking beside it doesn't wait."""
    app = org_app(database_url)
    connect(app), connect(app, "1")

    with app.app_context():
        first, second = (app.db.session.get(app.User, id) for id in (1, 2))
        first.is_active, second.password_hash = False, "second"
        app.db.session.commit()
        assert count(app) == 1
        first.password_hash = "second"
        app.db.session.flush()
        assert app.mcp.revoke_connections("1") == 1
        app.db.session.commit()


def test_credential_loader_replaces_the_default():
    app, stamps = org_app(), {2: "a"}
    app.mcp.credential_loader(lambda user: stamps[user.id])
    client, tokens = connect(app)

    with app.app_context():
        app.db.session.get(app.User, 2).password_hash = "rehashed"
        app.db.session.commit()

    assert client.whoami(tokens)
    stamps[2] = "b"
    assert client.whoami(tokens) is None


def test_adding_a_credential_loader_ends_nothing(tmp_path):
    url, stamps = f"sqlite:///{tmp_path}/site.sqlite", ["a"]
    _, tokens = connect(org_app(url, password="other"))
    app = org_app(url, password="other")
    app.mcp.credential_loader(lambda user: stamps[-1])
    assert Client(app).whoami(tokens)
    stamps.append("b")
    assert Client(app).whoami(tokens) is None


class WriteOnly:
    def __init__(self, password):
        self._password = password

    @property
    def password(self):
        raise ValueError("The password can't be read.")


@pytest.mark.parametrize("kind", [dict, SimpleNamespace, WriteOnly])
def test_user_who_is_not_mapped(kind):
    app, stored = org_app(), {"password": b"first"}
    app.mcp.user_loader(lambda principal: kind(**stored))
    client, tokens = connect(app)
    assert client.call(tokens, "later").status_code == 200
    stored["password"] = b"second"
    assert client.call(tokens, "later").status_code == 401


@pytest.mark.parametrize("flask_login", [False, True])
def test_deleting_a_user_ends_their_connections(database_url, flask_login):
    """They have no password, and the process that deletes has never seen a user."""
    app = org_app(database_url, "other", flask_login)
    (client, tokens), (_, others) = connect(app), connect(app, "1")
    delete_user(org_app(database_url, "other", flask_login))
    assert count(app) == 1
    add_user(app)
    assert client.whoami(tokens) is None and client.whoami(others)


@pytest.mark.parametrize("how", ["found missing", "replaced"])
def test_user_who_was_deleted_unseen(how):
    app = org_app(password="other")
    client, tokens = connect(app)
    sql(app, "DELETE FROM USERS WHERE id = 2")

    if how == "replaced":
        add_user(app)
    else:
        assert client.whoami(tokens) is None
        sql(app, "INSERT INTO USERS (id, is_active) VALUES (2, 1)")

    assert client.whoami(tokens) is None


@pytest.mark.parametrize("flask_login", [False, True])
def test_new_user_has_none_of_their_ids_activity(database_url, flask_login):
    """The records stay, and are the deleted user's until another gets the id."""
    app = org_app(database_url, flask_login=flask_login, MCP_AUDIT=True)

    def users_of(*user):
        with app.app_context():
            return sorted(each.principal_id for each in app.mcp.audit_records(*user))

    for name in "12":
        result(*connect(app, name), "whoami")

    delete_user(app)
    assert users_of(2) == ["2"]
    add_user(org_app(database_url, flask_login=flask_login, MCP_AUDIT=True))
    assert (users_of(1), users_of(2), users_of()) == (["1"], [], ["1", "2"])
    page = Browser(app).log_in("2").get("/mcp/connections").text
    assert "Nothing has been changed yet." in page


@pytest.mark.parametrize("flask_login", [False, True])
def test_other_model_with_a_users_id_leaves_their_activity(flask_login):
    app = org_app(flask_login=flask_login, MCP_AUDIT=True)

    class Mailbox(app.db.Model):
        id = sa.Column(sa.Integer, primary_key=True)
        password = sa.Column(sa.String(20))
        is_authenticated = sa.Column(sa.Boolean)

    result(*connect(app), "whoami")

    with app.app_context():
        app.db.create_all()
        app.db.session.add(Mailbox(id=2))
        app.db.session.commit()
        assert len(app.mcp.audit_records(2)) == 1


def test_tool_that_deletes_a_user_ends_their_connections(database_url):
    app = org_app(database_url, "other")
    app.mcp.tool("leave", access=authenticated, scopes=False)(
        lambda args, ctx: ctx.db_session.delete(ctx.user) or {}
    )
    assert result(*connect(app), "leave") == {}
    assert count(app) == 0


def test_deletion_that_is_undone_ends_nothing(database_url):
    app = org_app(database_url)
    client, tokens = connect(app)

    with app.app_context():
        db_session = app.db.session
        db_session.delete(db_session.get(app.User, 2))
        db_session.flush()
        db_session.rollback()
        db_session.add(app.User(id=3))
        savepoint = db_session.begin_nested()
        db_session.delete(db_session.get(app.User, 2))
        db_session.flush()
        savepoint.rollback()
        db_session.commit()

    assert client.whoami(tokens)


def test_script_without_an_app_context_ends_connections(tmp_path):
    class Base(DeclarativeBase):
        pass

    class Person(Base):
        __tablename__ = "person"
        id = mapped_column(sa.Integer, primary_key=True)

    engine = sa.create_engine(f"sqlite:///{tmp_path}/site.sqlite")
    app, mcp = bare_app(db_session=sessionmaker(engine), **CONFIG)

    @mcp.user_loader
    def load_user(principal):
        with Session(engine) as db_session:
            return db_session.get(Person, int(principal.id))

    Base.metadata.create_all(engine)

    with Session(engine) as db_session:
        db_session.add(person := Person(id=2))
        db_session.commit()
        invoke(app, "init-db")
        invoke(app, "token", "create", "--user", "2")
        assert len(invoke(app, "token", "list", "--json").json) == 1
        db_session.delete(person)
        db_session.commit()

    assert invoke(app, "token", "list", "--json").json == []


def test_other_models_cost_no_statement():
    app, statements = org_app(flask_login=True), []
    connect(app)

    with app.app_context():
        sa.event.listen(
            app.db.engine, "before_cursor_execute", lambda *a: statements.append(a[2])
        )
        app.db.session.add(note := app.Note(id=2))
        app.db.session.commit()
        app.db.session.delete(note)
        app.db.session.commit()

    assert statements and not [each for each in statements if "mcp_" in each]


def test_users_can_be_deleted_before_the_tables_exist(caplog):
    app = org_app()
    sql(app, "DROP TABLE mcp_connections")
    app.extensions["questpie_mcp"].tables._found.clear()
    delete_user(app)
    assert len(sql(app, "SELECT id FROM USERS")) == 1 and caplog.text == ""


@pytest.mark.parametrize("change", ["deleted", "password", "password after a use"])
def test_connection_of_format_1_ends_too(change):
    app = org_app(flask_login=True)
    client, tokens = connect(app)
    sql(app, "UPDATE mcp_connections SET login = NULL, user_key = NULL, version = 1")
    sql(app, "UPDATE mcp_tokens SET version = 1")

    if change == "deleted":
        delete_user(app)
        add_user(app)
    elif change == "password":
        with app.app_context():
            app.db.session.get(app.User, 2).password_hash = "second"
            app.db.session.commit()
    else:
        assert client.whoami(client.refresh(tokens).json) == {"user": 2, "org": None}
        assert set(sql(app, "SELECT version FROM mcp_tokens")) == {(1,)}
        sql(app, "UPDATE USERS SET password_hash = 'second'")

    assert client.whoami(tokens) is None


def test_format_1_cant_read_a_token_that_has_a_login():
    app = org_app()
    client, tokens = connect(app)
    client.refresh(tokens), personal_token(app)
    assert set(sql(app, "SELECT version FROM mcp_tokens")) == {(2,)}


def test_connection_that_is_used_moves_to_the_new_key(caplog):
    app = org_app()
    (client, used), (_, idle) = connect(app), connect(app)
    app.config.update(SECRET_KEY="new", SECRET_KEY_FALLBACKS=["test"])
    assert client.whoami(used)["org"] == "acme"
    app.config.update(SECRET_KEY_FALLBACKS=[])
    assert client.whoami(used)["org"] == "acme"
    assert client.whoami(idle) is None and "SECRET_KEY_FALLBACKS" in caplog.text
    app.config.update(SECRET_KEY_FALLBACKS=["test"])
    assert client.whoami(idle)["org"] == "acme"


@pytest.mark.parametrize(
    ("password", "has_loader", "warns"),
    [("password_hash", False, False), ("other", False, True), ("other", True, False)],
)
@pytest.mark.parametrize("has_users", [False, True])
def test_check_says_when_users_have_no_credential(
    password, has_loader, warns, has_users
):
    app = org_app(password=password)

    if has_loader:
        app.mcp.credential_loader(lambda user: user.other)

    if not has_users:
        sql(app, "DELETE FROM USERS")

    assert ("credential_loader" in invoke(app, "check").out) == warns
