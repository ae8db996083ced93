"""The load run's app: each principal's notes, and tools that go wrong on demand."""

import logging
import os
import threading
import time

from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy
from marshmallow import fields
from sqlalchemy import func, select
from sqlalchemy.orm import Mapped, mapped_column

from flask_questpie_mcp import (
    Principal,
    QuestpieMCP,
    ToolError,
    authenticated,
    current_principal,
)

from .load_memory import measure_memory

#: The deadline of the tool ``hurry``.
HURRY_SECONDS = 0.15

db = SQLAlchemy()
mcp = QuestpieMCP()
private = {"access": authenticated, "scopes": False}
plan = {"marker": fields.String(), "fate": fields.String(), "seconds": fields.Float()}
barriers = {}


class Note(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(index=True)
    #: Names the request that wrote the row.
    marker: Mapped[str] = mapped_column(unique=True)
    text: Mapped[str] = mapped_column(default="")


class Document(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


class PlannedCrash(Exception):
    pass


class Surprises(logging.Handler):
    """Prints whatever is logged as an error, but for the crashes that were planned."""

    count = 0

    def emit(self, record):
        if not (record.exc_info and isinstance(record.exc_info[1], PlannedCrash)):
            self.count += 1
            print(self.format(record))


mcp.token_loader(lambda token: Principal(token, scopes=False))
mcp.principal_loader(lambda: None)
mcp.user_loader(lambda principal: principal.id)
mcp.collection(
    "notes",
    Note,
    fields=["id", "owner", "marker", "text"],
    writable=["marker", "text"],
    assign=lambda ctx: {"owner": ctx.principal.id},
    access=lambda ctx: Note.owner == ctx.principal.id,
)
mcp.collection("documents", Document, fields=["id", "text"], access=authenticated)


@mcp.tool(**private)
def download(args, ctx):
    """Return a megabyte."""
    return "x" * 1_000_000


@mcp.tool(**private, input_schema=plan)
def write(args, ctx):
    """Write a note, then end in the way that 'fate' names."""
    note = ctx.collections.notes.create({"marker": args["marker"]})

    match args["fate"]:
        case "crash":
            raise PlannedCrash
        case "refuse":
            raise ToolError("Refused.")
        case "overflow":
            return {"text": "x" * (1 << 20)}
        case "commit and crash":
            ctx.db_session.commit()
            raise PlannedCrash
        case "stream":
            for step in range(100):
                ctx.progress(step)

                if ctx.signal.wait(0.02):
                    break

    return note


mcp.tool("write_later", **private, input_schema=plan, task="required")(write)


@mcp.tool(**private, input_schema=plan, timeout_ms=int(HURRY_SECONDS * 1000))
def hurry(args, ctx):
    """Write a note, then take some time, with no look at the signal."""
    note = ctx.collections.notes.create({"marker": args["marker"]})

    if args["fate"] == "query":
        ctx.db_session.execute(select(func.pg_sleep(args["seconds"])))
    else:
        time.sleep(args["seconds"])

    if args["fate"] == "sleep and commit":
        ctx.db_session.commit()

    return note


@mcp.tool(**private, input_schema=plan)
def linger(args, ctx):
    ctx.signal.wait(args["seconds"])
    return {}


mcp.tool("linger_later", **private, input_schema=plan, task="required")(linger)


@mcp.tool(**private, input_schema={"key": fields.String(), "size": fields.Integer()})
def gather(args, ctx):
    """Succeed only if this many calls hold their permits at once."""
    barriers.setdefault(args["key"], threading.Barrier(args["size"])).wait(10)
    return {}


def create_app(**config):
    app = Flask(__name__)
    app.config.update(
        SQLALCHEMY_DATABASE_URI=os.environ["BENCHMARK_DATABASE"],
        MCP_COLLECTIONS={
            "notes": ["list", "get", "create", "update", "delete"],
            "documents": ["list"],
        },
        MCP_ROUTES=["add_note"],
        MCP_BATCH_WRITES=True,
        SECRET_KEY="benchmark",
        MCP_SIGN_IN=True,
        MCP_PUBLIC_URL="http://127.0.0.1/mcp",
        MCP_LOGIN_VIEW="state",
        **config,
    )
    db.init_app(app)
    mcp.init_app(app)
    surprises = Surprises(logging.ERROR)
    logging.getLogger().addHandler(surprises)

    @app.post("/notes")
    @mcp.expose(**private, body={"marker": fields.String()})
    def add_note():
        note = Note(owner=current_principal().id, marker=request.json["marker"])
        db.session.add(note)
        db.session.commit()
        return {"id": note.id, "owner": note.owner}

    @app.post("/tokens/<name>")
    def replace_token(name):
        mcp.revoke_connections(name)
        scopes = ["collections:read", "collections:write", "collections:notes:delete"]
        return mcp.create_token(name, name="Load", scopes=scopes, days=1)

    @app.get("/state")
    def state():
        lent = db.engine.pool.checkedout()
        db.session.execute(select(1))
        return {"lent": lent, "surprises": surprises.count}

    app.add_url_rule("/memory", view_func=measure_memory)

    with app.app_context():
        # A preloaded worker inherits this connection. Others start at the same time.
        with db.engine.begin() as connection:
            connection.exec_driver_sql("SELECT pg_advisory_xact_lock(1)")
            db.metadata.create_all(connection)

    return app
