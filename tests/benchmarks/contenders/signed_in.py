"""An app as it is deployed: a secret key, Flask-Login, stored tokens and PostgreSQL.

It serves a filtered page of posts with their authors, by MCP or by a hand-written view.
Both look the token's hash up in the database, and then load its user.
"""

from hashlib import sha256

from flask import Flask, request
from flask_login import LoginManager, UserMixin, current_user, login_required
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import ForeignKey, String, Text, insert, select
from sqlalchemy.orm import Mapped, mapped_column, relationship, selectinload

from flask_questpie_mcp import QuestpieMCP, authenticated

from . import COLUMNS, database_path

db = SQLAlchemy()


class User(UserMixin, db.Model):
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str] = mapped_column(String(100))


class Post(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str] = mapped_column(String(200))
    body: Mapped[str] = mapped_column(Text)
    status: Mapped[str] = mapped_column(String(20))
    views: Mapped[int]
    author_id: Mapped[int] = mapped_column(ForeignKey(User.id))
    author: Mapped[User] = relationship()


class ApiToken(db.Model):
    """The view's own tokens."""

    hash: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[int]


def base_app(url):
    app = Flask(__name__)
    app.config.update(SECRET_KEY="benchmark", SQLALCHEMY_DATABASE_URI=url)
    db.init_app(app)
    LoginManager(app).user_loader(lambda id: db.session.get(User, int(id)))
    return app


def with_view():
    app = base_app(database_path())

    @app.login_manager.request_loader
    def load_from_token(request):
        token = db.session.get(ApiToken, hashed(request.authorization.token))
        return token and db.session.get(User, token.user_id)

    @app.post("/mcp")
    @login_required
    def list_posts():
        arguments = request.json["params"]["arguments"]
        posts = db.session.scalars(
            select(Post)
            .options(selectinload(Post.author))
            .where((Post.status == "published") | (Post.author_id == current_user.id))
            .where(Post.views >= arguments["where"]["views"]["gte"])
            .order_by(Post.id)
            .limit(arguments["limit"])
        )
        return {
            "docs": [
                {name: getattr(post, name) for name in COLUMNS}
                | {"author": {"id": post.author.id, "name": post.author.name}}
                for post in posts
            ]
        }

    return app


def with_mcp(url=None):
    app = base_app(url or database_path())
    app.config.update(
        MCP_SIGN_IN=True,
        MCP_PUBLIC_URL="http://127.0.0.1/mcp",
        MCP_LOGIN_VIEW="login",
        MCP_COLLECTIONS={"posts": ["list"], "users": ["get"]},
    )
    app.add_url_rule("/login", "login", lambda: "Log in")
    mcp = QuestpieMCP(app)

    def readable(ctx):
        return {"OR": [{"status": "published"}, {"author_id": ctx.user.id}]}

    mcp.collection("users", User, fields=["id", "name"], access={"read": authenticated})
    mcp.collection(
        "posts",
        Post,
        fields=COLUMNS,
        relations={"author": "users"},
        access={"read": readable},
    )
    return app


def hashed(token):
    return sha256(token.encode()).hexdigest()


def fill_database(url, posts):
    """Create the tables and rows. Return a token of user 1 that both apps accept."""
    app = with_mcp(url)

    with app.app_context():
        db.create_all()
        db.session.add_all(User(id=id, name=f"User {id}") for id in range(5))
        db.session.execute(insert(Post), posts)
        db.session.commit()
        command = "mcp token create --user 1 --scope collections:read --name Benchmark"
        token = app.test_cli_runner().invoke(args=command).stdout.strip()
        db.session.add(ApiToken(hash=hashed(token), user_id=1))
        db.session.commit()
        db.session.remove()
        db.engine.dispose()

    return token
