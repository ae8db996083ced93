"""A small blog that agents can use. What they may do is in ``agents.py``.

Its database and secrets are kept in the folder named by ``BLOG_DATA``, or else in
``instance`` beside this file. Any config key can be set as ``FLASK_<KEY>``.
"""

import os
import secrets
from pathlib import Path

from flask import Flask

from . import agents, views
from .models import db


def data_folder(data=None):
    data = data or os.environ.get("BLOG_DATA") or Path(__file__).with_name("instance")
    data = Path(data).resolve()
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    return data


def create_app(data=None):
    data = data_folder(data)
    app = Flask(__name__, instance_path=str(data))
    app.config.update(
        SECRET_KEY=_secret_key(data / "secret_key"),
        SQLALCHEMY_DATABASE_URI="sqlite:///blog.sqlite",
        SESSION_COOKIE_SAMESITE="Lax",
        MCP_NAME="blog",
        # By default this is the public URL, whose port may differ from run to run.
        MCP_APP_ID="blog",
        # Where sign-in sends a visitor. 'tour.py' turns it on, once it knows the URL.
        MCP_LOGIN_VIEW="blog.log_in",
        # So that hosts without the Tasks extension can follow 'common_words'.
        MCP_TASK_TOOLS=True,
        # In a host with MCP Apps, "posts by author" is a chart, and a list a table.
        MCP_VIEWS=True,
        # So that thirty changes are one call, and one approval.
        MCP_BATCH_WRITES=True,
        # The operations that are released. Others have no tool.
        MCP_COLLECTIONS={
            "posts": [
                "list",
                "count",
                "aggregate",
                "get",
                "create",
                "update",
                "delete",
            ],
            "users": ["list", "get"],
        },
        MCP_GLOBALS={"site": ["get", "update"]},
        MCP_ROUTES=["yearly_report"],
        MCP_RESOURCES={
            "collections": ["posts", "users"],
            "globals": ["site"],
            "routes": ["yearly_report"],
        },
    )
    app.config.from_prefixed_env()

    db.init_app(app)
    views.login.init_app(app)
    app.register_blueprint(views.blog)
    agents.mcp.init_app(app)
    return app


def _secret_key(path):
    if not path.exists():
        path.write_text(secrets.token_hex())

    return path.read_text()
