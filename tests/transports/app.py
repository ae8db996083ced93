"""The app that runs in real servers and behind ``flask mcp stdio``."""

import os
import subprocess
import sys
import threading
import time
from collections import Counter
from itertools import count

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from marshmallow import fields
from sqlalchemy import text

from flask_questpie_mcp import QuestpieMCP, ToolError, authenticated
from tests.support.apps import OPEN, load_token

PERMITS = 4


def create_app(directory):
    """Its pool has six connections, so a process has four permits."""
    print("Printed at start-up.")
    app = Flask("served")
    app.config.update(
        SECRET_KEY="test",
        SQLALCHEMY_DATABASE_URI=f"sqlite:///{directory}/db",
        SQLALCHEMY_ENGINE_OPTIONS={"pool_size": 6, "max_overflow": 0},
        MCP_ALLOW_ANONYMOUS=True,
    )
    app.config.from_prefixed_env()
    db, mcp, events = SQLAlchemy(app), QuestpieMCP(app), Counter()
    mcp.token_loader(load_token)

    with app.app_context():
        db.session.execute(text("CREATE TABLE IF NOT EXISTS note (n INTEGER)"))
        db.session.close()
        db.engine.dispose()

    def rows():
        return db.session.scalar(text("SELECT count(*) FROM note"))

    def wait_for(event, times=1):
        # A lock made here would predate the patching of a preloaded gevent worker.
        for _ in range(6000):
            if events[event] >= times:
                return

            time.sleep(0.01)

    @app.get("/status")
    @app.get("/status/<event>/<int:times>")
    def status(event="", times=0):
        wait_for(event, times)
        return {"rows": rows(), "threads": threading.active_count(), "events": events}

    @app.get("/release")
    @mcp.tool(**OPEN)
    def release(args=None, ctx=None):
        events["released"] += 1
        return {}

    @mcp.tool(**OPEN, input_schema={"text": fields.String()})
    def echo(args, ctx):
        return args

    @mcp.tool(access=authenticated, scopes="profile")
    def who(args, ctx):
        return [ctx.principal and ctx.principal.id, ctx.access_mode, ctx.transport]

    @mcp.tool(**OPEN)
    def wait(args, ctx):
        ctx.progress(1)
        wait_for("released")
        return {"rows": rows()}

    @mcp.tool(**OPEN, timeout_ms=400)
    def stuck(args, ctx):
        """Hold a connection well past the deadline, then try to store a row."""
        rows()
        events["stuck"] += 1
        wait_for("released")

        try:
            db.session.execute(text("INSERT INTO note VALUES (1)"))
            db.session.commit()
        finally:
            events["unstuck"] += 1

    @mcp.tool(**OPEN)
    def tick(args, ctx):
        """Write a row, and report until told to stop."""
        db.session.execute(text("INSERT INTO note VALUES (1)"))
        ctx.log("info", "Begun.")

        for n in count():
            ctx.progress(n)

            if ctx.signal.wait(0.02):
                break

        try:
            ctx.signal.check()
        except ToolError as error:
            events[error.code] += 1

    @mcp.tool(**OPEN)
    def silent(args, ctx):
        """Write a row, and wait to be stopped, for less than a quiet spell."""
        db.session.execute(text("INSERT INTO note VALUES (1)"))
        events["silent"] += 1
        events["abandoned"] += ctx.signal.wait(4)
        events["silenced"] += 1

    @mcp.tool(**OPEN)
    def outcome(args, ctx):
        return status("cancelled", 1)

    @mcp.tool(**OPEN)
    def noisy(args, ctx):
        print("Printed by Python: é.")
        os.write(1, b"Printed by C.\n")
        child = "import sys; print('Printed by a child:', repr(sys.stdin.read()))"
        subprocess.run([sys.executable, "-S", "-c", child], check=True)
        return {}

    return app
