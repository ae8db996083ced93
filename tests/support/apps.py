"""The apps that tests start from. ``Wire(app, "ann")`` is a client for a user."""

from flask import Flask
from flask_login import LoginManager, UserMixin

from flask_questpie_mcp import Principal, QuestpieMCP

#: The options of a tool, prompt or resource that anyone may use.
OPEN = {"access": True, "scopes": False}


def bare_app(
    name="demo",
    *,
    database=None,
    db_session=None,
    login=None,
    instance_path=None,
    **config,
):
    """An app and its extension, with no config or loader but what is given.

    :param database: A URL for Flask-SQLAlchemy, which becomes ``app.db``.
    :param db_session: A session factory, for an app with plain SQLAlchemy.
    :param login: A user loader for Flask-Login, such as ``User``.
    """
    app = Flask(name, instance_path=instance_path and str(instance_path))
    app.config.update(config)

    if database is not None:
        # A server whose app has no database must run without SQLAlchemy loaded.
        from flask_sqlalchemy import SQLAlchemy

        app.config["SQLALCHEMY_DATABASE_URI"] = database
        app.db = SQLAlchemy(app)

    if login is not None:
        LoginManager(app).user_loader(login)

    return app, QuestpieMCP(app, db_session=db_session)


def make_app(name="demo", **options):
    """A ``bare_app`` that lets in anonymous callers, and those of ``load_token``."""
    usual = {"TESTING": True, "SECRET_KEY": "test", "MCP_ALLOW_ANONYMOUS": True}
    app, mcp = bare_app(name, **usual | options)
    mcp.token_loader(load_token)
    return app, mcp


def load_token(token):
    """The token ``ann`` is the user ``ann``, whom scopes don't gate; ``ann|a,b`` is the
    same user with just those scopes; ``bad`` is refused.
    """
    if token == "bad":
        return None

    id, gated, scopes = token.partition("|")
    return Principal(id, scopes=scopes.replace(",", " ") if gated else False)


def create_all(app, *rows):
    """Create the tables of ``app.db``, and commit these rows."""
    with app.app_context():
        app.db.create_all()
        app.db.session.add_all(rows)
        app.db.session.commit()


class User(UserMixin):
    """A user who needs no table. The one called ``banned`` is inactive."""

    # Hides the mixin's property, so that a test can deactivate a user.
    is_active = True

    def __init__(self, id):
        self.id = self.name = id
        self.is_active = id != "banned"
