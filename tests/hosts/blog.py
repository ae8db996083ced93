"""The blog example, deployed in the sandbox for one of three ways to connect."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

from flask import Flask
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from examples.blog import create_app
from examples.blog.models import Post, db
from examples.blog.seed import password_file, seed
from tests.support.issuer import serve_in_thread
from tests.support.servers import ROOT

WAYS = ["token", "sign-in", "stdio"]

# The project can import the example only through its PYTHONPATH.
_WSGI = "from examples.blog import create_app\n\napp = create_app()\n"


@dataclass(frozen=True)
class Blog:
    app: Flask
    way: str
    url: str
    #: Bob's, as the hosts act for him.
    token: str
    password: str

    def settings(self, client):
        """What ``flask mcp config`` prints for a client."""
        how = ["--user", "2"] if self.way == "stdio" else ["--url", self.url]
        return subprocess.check_output(
            [sys.executable, "-m", "flask", "mcp", "config", client, *how],
            cwd=self.app.instance_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            encoding="utf-8",
        )

    def posts(self):
        """The title and author of each stored post."""
        with self.app.app_context():
            return {p.title: p.author.name for p in db.session.scalars(db.select(Post))}


@contextlib.contextmanager
def deploy(way, **config):
    """Serve a newly seeded blog. A config key that is ``None`` is left unset."""
    folder, front = Path(mkdtemp()), DispatcherMiddleware(NotFound())
    config = {"MCP_STORAGE_URI": "memory://"} | config

    with serve_in_thread(front) as origin:
        if way == "sign-in":
            config |= {"MCP_SIGN_IN": True, "MCP_PUBLIC_URL": f"{origin}/mcp"}
            # Or the server would try to fetch Codex's document from its maker's site.
            config["MCP_CLIENT_DOCUMENTS"] = False

        env = {"BLOG_DATA": str(folder)} | {
            f"FLASK_{key}": json.dumps(value)
            for key, value in config.items()
            if value is not None
        }
        (folder / ".env").write_text("".join(f"{k}='{v}'\n" for k, v in env.items()))
        (folder / "wsgi.py").write_text(_WSGI)

        with mock.patch.dict(os.environ, env):
            front.app = app = create_app()

        token, password = seed(app)["bob"], password_file(app).read_text()
        yield Blog(app, way, f"{origin}/mcp", token, password)
