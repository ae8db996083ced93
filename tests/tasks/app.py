"""An app with task tools, for use in this process and by servers and queue workers."""

import json
import os
import signal
import threading
from functools import partial
from types import SimpleNamespace

import sqlalchemy as sa
from flask import request
from flask_login import UserMixin
from marshmallow import fields

from flask_questpie_mcp import Principal, ToolError
from tests.support.apps import bare_app
from tests.support.waiting import PATIENCE, eventually
from tests.support.wire import Wire

TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}, "elicitation": {}}
SURE = {"sure": fields.Boolean(required=True)}
YES = {"action": "accept", "content": {"sure": True}}


def make_site(url, *, queue=False, **config):
    """With ``queue``, ids collect in ``site.queued`` until ``site.run()``."""
    app, mcp = bare_app(
        "site",
        database=url,
        login=lambda id: db.session.get(User, id),
        **{"SECRET_KEY": "test"} | config,
    )
    db = app.db

    class User(UserMixin, db.Model):
        id = db.Column(db.String(20), primary_key=True)
        is_active = db.Column(db.Boolean, default=True)
        may_import = db.Column(db.Boolean, default=True)

    class Note(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        text = db.Column(db.String(100))

    site = Site(app=app, db=db, mcp=mcp, User=User, Note=Note, queued=[], revoked=set())
    site.started, site.resume = threading.Semaphore(0), threading.Event()
    site.tool = partial(mcp.tool, access=True, scopes=False, task=True)

    @mcp.token_loader
    def load_token(token):
        """A token is ``secret-USER``, then perhaps ``-CLIENT`` and ``-SCOPE``."""
        _, user, client, scope = [*token.split("-"), "cli", "notes"][:4]
        scope = scope if token.count("-") == 3 else "notes"

        if token not in site.revoked:
            return Principal(user, scopes=[scope], client_id=client)

    @mcp.tool(
        access=lambda ctx: ctx.user is not None and ctx.user.may_import,
        scopes="notes",
        task=True,
        input_schema={"text": fields.String(required=True), "steps": fields.String()},
        output_schema={"author": fields.String()},
        timeout_ms=config.get("TIMEOUT_MS"),
    )
    def add_note(args, ctx):
        """Add a note, then take the steps."""
        db.session.add(Note(text=args["text"]))

        for step in args.get("steps", "").split():
            _take_step(site, step, ctx)

        return {"author": ctx.user.id}

    if queue:
        mcp.task_runner(site.queued.append)

    return site


def _take_step(site, step, ctx):
    match step:
        case "flush":
            site.db.session.flush()
        case "commit":
            site.db.session.commit()
        case "read":
            site.db.session.scalar(sa.select(sa.func.count(site.User.id)))
        case "progress":
            ctx.progress(1, 3, "Reading\0")
        case "ask":
            ctx.ask("confirm", "Are you sure?", SURE)
        case "pause":
            site.started.release()

            while not (site.resume.is_set() or ctx.signal.wait(0.005)):
                pass
        case "stall":  # Without looking at its signal.
            site.started.release()
            site.resume.wait(PATIENCE)
        case "refuse":
            raise ToolError("No.", "conflict")
        case "crash":
            raise RuntimeError("A secret.")
        case "kill":
            die()
        case "kill-at-commit":
            sa.event.listen(site.db.session(), "before_commit", die)
        case "kill-after-commit":
            sa.event.listen(site.db.session(), "after_commit", die)
        case _:
            raise AssertionError(step)


def die(*args):
    os.kill(os.getpid(), signal.SIGKILL)


class Site(SimpleNamespace):
    def create_tables(self):
        with self.app.app_context():
            self.db.create_all()
            self.db.session.add_all([self.User(id="ann"), self.User(id="bob")])
            self.db.session.commit()

        return self

    def client(self, token="secret-ann", capabilities=TASKS, **options):
        return TaskWire(self.app, token, capabilities=capabilities, **options)

    def run(self, task_id=None):
        with self.app.app_context():
            self.mcp.run_task(task_id or self.queued.pop(0))

    def sql(self, text):
        with self.app.app_context(), self.db.engine.begin() as connection:
            result = connection.execute(sa.text(text))
            return result.all() if result.returns_rows else None

    def notes(self):
        return [text for (text,) in self.sql("SELECT text FROM note ORDER BY id")]

    def change_user(self, id, **values):
        with self.app.app_context():
            self.db.session.execute(
                sa.update(self.User).filter_by(id=id).values(values)
            )
            self.db.session.commit()

    def wait_until_started(self):
        assert self.started.acquire(timeout=PATIENCE)


class TaskWire(Wire):
    def start(self, steps="", text="note"):
        result = self.call("add_note", {"text": text, "steps": steps})
        assert result["resultType"] == "task", result
        return result["taskId"]

    def get(self, task_id):
        return self.result("tasks/get", {"taskId": task_id})

    def answer(self, task_id, **responses):
        params = {"taskId": task_id, "inputResponses": responses}
        return self.result("tasks/update", params)

    def cancel(self, task_id):
        return self.result("tasks/cancel", {"taskId": task_id})

    def wait(self, task_id):
        """Poll until the task is no longer working."""
        return eventually(lambda: (t := self.get(task_id))["status"] != "working" and t)


def details(task):
    """The error code and flags of a task that ended without success."""
    holder = task["error"]["data"] if "error" in task else None
    return (holder or task.get("result", task)["_meta"]).get("questpie/error", {})


def environment(url, **config):
    """Return the variables that describe a site to another process."""
    return {"SITE_URL": url, "SITE_CONFIG": json.dumps(config)}


def site_from_environment():
    return make_site(os.environ["SITE_URL"], **json.loads(os.environ["SITE_CONFIG"]))


def create_app():
    site = site_from_environment()

    @site.app.before_request
    def arrange_to_die():
        if request.headers.get("X-Die") == "before queueing":
            site.mcp.task_runner(die)

    return site.app
