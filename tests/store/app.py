"""The app that the workers serve. Tests steer and watch it through files."""

import os
import time
from pathlib import Path

from gevent.monkey import get_original
from marshmallow import fields

from flask_questpie_mcp import Principal, authenticated
from tests.support.apps import bare_app, load_token

_native_sleep = get_original("time", "sleep")


def create_app(files, **config):
    app, mcp = bare_app("workers", SECRET_KEY="test", **config)
    files = Path(files)

    @mcp.token_loader
    def load(token):
        """As ``load_token``; ``ann@123`` expires then, and a file revokes a user."""
        token, _, expires = token.partition("@")
        who = load_token(token)
        claims = {"exp": float(expires)} if expires else {}

        if who and not (files / f"{who.id}.revoked").exists():
            return Principal(who.id, scopes=who.scopes, claims=claims)

    def tool(name=None, timeout_ms=None, **schema):
        return mcp.tool(
            name,
            access=authenticated,
            scopes=False,
            input_schema=schema or None,
            timeout_ms=timeout_ms,
        )

    def record(ctx, event):
        with open(files / f"{ctx.principal.id}.journal", "a") as journal:
            journal.write(f"{event} {os.getpid()}\n")

    def exists(ctx, name):
        return (files / f"{ctx.principal.id}.{name}").exists()

    @tool()
    def worker(args, ctx):
        return {"pid": os.getpid()}

    @tool()
    def brief(args, ctx):
        record(ctx, "start")
        time.sleep(0.02)
        record(ctx, "end")

    @tool()
    def hold(args, ctx):
        ctx.log("error", os.getpid())

        while not exists(ctx, "released"):
            if ctx.signal.wait(0.02):
                record(ctx, "stopped")
                return "stopped"

        return "released"

    # Long enough for a new worker to reach the handler.
    @tool(timeout_ms=3000, yields=fields.Boolean(load_default=True))
    def stubborn(args, ctx):
        record(ctx, "start")

        while not exists(ctx, "released"):
            (time.sleep if args["yields"] else _native_sleep)(0.02)

    @tool()
    def chatter(args, ctx):
        for level in ("debug", "info", "error"):
            ctx.log(level, level)

    @tool()
    def introduce(args, ctx):
        form = {"text": fields.String(required=True)}
        first = ctx.ask("first", "First name?", form)

        if first.action != "accept":
            return first.action

        last = ctx.ask("last", "Last name?", form)
        return f"{first.data['text']} {last.data['text']}"

    @tool(uris=fields.List(fields.String()), fail=fields.Boolean())
    def touch(args, ctx):
        for uri in args["uris"]:
            mcp.resource_updated(uri)

        assert not args.get("fail")

    @tool()
    def reword_prompts(args, ctx):
        mcp.prompts_changed()

    @tool(tool=fields.String(), verb=fields.String(), words=fields.Dict())
    def change(args, ctx):
        getattr(mcp.get_tool(args["tool"]), args["verb"])(**args.get("words", {}))

    for name in ("switched", "reworded", "removed"):
        tool(name)(lambda args, ctx: "ok")

    def text(args, ctx):
        return "text"

    def cleared(ctx):
        return exists(ctx, "cleared")

    mcp.resource("note://{id}", name="note", access=authenticated, scopes=False)(text)
    mcp.resource("secret://plan", name="secret", access=cleared, scopes=False)(text)
    mcp.resource("mail://inbox", name="mail", access=True, scopes="mail")(text)
    mcp.prompt("greet", access=authenticated, scopes=False)(text)
    return app
