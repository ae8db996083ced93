"""The blog example as a client's target, with a tap that checks the whole wire."""

import contextlib
import json
import sqlite3
import sys
import tempfile
from pathlib import Path

from examples.blog import create_app
from examples.blog.models import db
from examples.blog.seed import seed
from tests.support.relay import relay
from tests.support.servers import ROOT, serve
from tests.support.wire import VERSION_KEY, messages_in, validate

USER_IDS = {"ann": 1, "bob": 2}
TOOLS = {
    *("posts_list", "posts_count", "posts_get", "posts_create", "posts_update"),
    *("users_list", "users_get", "site_get", "yearly_report", "posts_delete"),
    "collections_write",
    *("posts_aggregate", "common_words", "mcp_task_get", "mcp_task_cancel"),
}


class Blog:
    """A newly seeded blog. A target is a server's entry in a client's settings."""

    def __init__(self, folder):
        app = create_app(folder)
        self.tokens = seed(app)
        self.folder = folder
        self.env = {"BLOG_DATA": str(folder)}
        self.server = None

        with app.app_context():
            self._database = db.engine.url.database
            db.engine.dispose()

        _copy_database(self._database, folder / "seeded.sqlite")

    def reset(self):
        """Restore the seeded rows, so that tests can share a server."""
        _copy_database(self.folder / "seeded.sqlite", self._database)
        return self

    @contextlib.contextmanager
    def served(self, kind, workers=1):
        store = {"FLASK_MCP_STORAGE_URI": "memory://"} if workers == 1 else {}

        with serve(
            "examples.blog:create_app()", kind, workers=workers, env=self.env | store
        ) as self.server:
            yield self

    def target(self, user):
        """Reach the blog as ``user``: over HTTP if it is served, or else over stdio."""
        return self._over_http(user) if self.server else self._over_stdio(user)

    @contextlib.contextmanager
    def _over_http(self, user):
        with relay(self.server) as front:
            bearer = f"Bearer {self.tokens[user]}"
            yield {"url": front.url, "headers": {"Authorization": bearer}}

        sent, received = [], []

        for connection in front.connections:
            for asked, content_type, answered in connection.exchanges():
                sent += messages_in("application/json", asked)
                received += messages_in(content_type, answered)

        _validate_all(sent, received)

    @contextlib.contextmanager
    def _over_stdio(self, user):
        log = tempfile.mkdtemp(dir=self.folder)
        tap = 'tee -a "$0/sent" | "$@" | tee -a "$0/received"'
        flask = [sys.executable, "-m", "flask", "--app", str(ROOT / "examples/blog")]
        stdio = ["mcp", "stdio", "--user", str(USER_IDS[user])]
        args = ["-c", tap, log, *flask, *stdio]
        yield {"command": "sh", "args": args, "env": self.env}
        _validate_all(_lines(Path(log, "sent")), _lines(Path(log, "received")))


@contextlib.contextmanager
def open_blog(folder, kind, workers=1):
    """Yield a blog that is reached over ``"stdio"``, or on this kind of server."""
    blog = Blog(folder)

    with contextlib.nullcontext() if kind == "stdio" else blog.served(kind, workers):
        yield blog


def _copy_database(source, target):
    with (
        contextlib.closing(sqlite3.connect(source)) as reading,
        contextlib.closing(sqlite3.connect(target)) as writing,
    ):
        reading.backup(writing)


def _lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _validate_all(sent, received):
    """Check all that the server said, by the revision that it agreed to."""
    requests = [each for each in sent if {"id", "method"} <= each.keys()]
    methods = {each["id"]: each["method"] for each in requests}
    agreed = [each.get("result", {}).get("protocolVersion") for each in received]
    stated = [r.get("params", {}).get("_meta", {}).get(VERSION_KEY) for r in requests]
    version = next(filter(None, agreed + stated))
    answered = {each.get("id") for each in received if "method" not in each}
    assert answered and answered <= methods.keys(), received

    for each in received:
        validate(each, methods.get(each.get("id")), version)
