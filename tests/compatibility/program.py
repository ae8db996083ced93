"""An app written against version 0.1.0, using all of its public API.

Do not update this file to follow the package. If it stops working, so do users' apps.
"""

import datetime
import decimal

import mcp_types
from flask import Flask, abort, g, redirect, request
from flask_sqlalchemy import SQLAlchemy
from marshmallow import Schema, fields, validate

from flask_questpie_mcp import (
    Answer,
    Context,
    Diagnostic,
    JSONSchema,
    Principal,
    QuestpieMCP,
    Signal,
    ToolError,
    authenticated,
    current_principal,
)

CONFIG = {
    "MCP_URL_PATH": "/mcp",
    "MCP_HTTP": True,
    "MCP_PUBLIC_URL": "http://localhost/mcp",
    "MCP_NAME": "library",
    "MCP_VERSION": "1.2",
    "MCP_INSTRUCTIONS": "Look before you lend.",
    "MCP_ALLOW_ANONYMOUS": False,
    "MCP_ALLOWED_ORIGINS": ["https://desk.example"],
    "MCP_COLLECTIONS": {
        "books": ["list", "count", "get", "create", "update", "delete"],
        "members": {
            "operations": {"list": True, "get": lambda ctx: ctx.user is not None},
            "fields": {"include": ["id", "name", "email", "pin"], "exclude": ["pin"]},
            "scopes": {"list": ["members"]},
            "workload": {"get": {"capabilities": ["read"]}},
            "description": "People who borrow books.",
        },
    },
    "MCP_GLOBALS": {"branch": ["get", "update"]},
    "MCP_ROUTES": ["report", "sign_up"],
    "MCP_RESOURCES": {
        "collections": ["books"],
        "globals": ["branch"],
        "routes": ["report"],
    },
    "MCP_MAX_PAGE_SIZE": 50,
    "MCP_STDIO_USER": None,
    "MCP_STDIO_TRUSTED_MAINTENANCE": False,
    "MCP_OAUTH_ISSUER": None,
    "MCP_OAUTH_JWKS_URL": None,
    "MCP_OAUTH_AUDIENCE": None,
    "MCP_STORAGE_URI": "memory://",
    "MCP_RATE_LIMIT": "1000/hour",
    "MCP_MAX_STREAMS": 10,
    "MCP_INLINE": False,
    "MCP_MAX_INPUT_BYTES": 10_000,
    "MCP_MAX_INPUT_DEPTH": 10,
    "MCP_MAX_OUTPUT_BYTES": 100_000,
    "MCP_MAX_OUTPUT_DEPTH": 20,
    "MCP_MAX_VALUE_NODES": 1_000,
    "MCP_TIMEOUT_MS": 60_000,
    "MCP_MAX_CONCURRENCY": 4,
    "MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 2,
    "MCP_MAX_CATALOG_BYTES": 90_000,
    "MCP_MAX_TOOLS": 50,
    "MCP_MAX_RESOURCES": 50,
}

db = SQLAlchemy()


class Member(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.String(40), nullable=False)
    email = db.Column(db.String(80))
    pin = db.Column(db.String(4))


class Book(db.Model):
    """A book on the shelves."""

    id = db.Column(db.Integer, primary_key=True)
    title = db.Column(db.String(300), nullable=False, comment="As on the cover.")
    state = db.Column(db.Enum("open", "private"), nullable=False, default="open")
    price = db.Column(db.Numeric(6, 2))
    added = db.Column(db.DateTime)
    version = db.Column(db.Integer, nullable=False)
    owner_id = db.Column(db.ForeignKey("member.id"), nullable=False)
    owner = db.relationship(Member)
    __mapper_args__ = {"version_id_col": version}


class Branch(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.String(40), nullable=False, default="Main")


class BranchSchema(Schema):
    name = fields.String(data_key="branchName", validate=validate.Length(min=2))


def create_app(database_url, **config):
    """Return the app. ``app.mcp`` is its extension and ``app.seen`` logs its hooks."""
    app = Flask("library")
    app.config.update(SECRET_KEY="fixed", SQLALCHEMY_DATABASE_URI=database_url)
    app.config.update(CONFIG | config)
    db.init_app(app)
    mcp = app.mcp = QuestpieMCP(db_session=db.session)
    app.seen = []

    if not app.config["MCP_OAUTH_ISSUER"]:
        mcp.token_loader(load_token)

    mcp.user_loader(lambda principal: db.session.get(Member, int(principal.id)))

    @mcp.principal_loader
    def load_principal():
        return Principal(id) if (id := request.headers.get("X-Member")) else None

    @mcp.on_diagnostic
    def record(diagnostic: Diagnostic):
        app.seen.append(diagnostic)

    declare_data(app, mcp)
    declare_tools(mcp)
    declare_routes(app, mcp)
    declare_texts(mcp)
    mcp.init_app(app)

    with app.app_context():
        seed()

    return app


def load_token(token):
    id, gated, scopes = token.partition("|")
    return Principal(
        id, scopes=scopes if gated else False, client_id="desk", claims={"floor": 2}
    )


def seed():
    db.create_all()

    if db.session.get(Member, 1):
        return

    db.session.add(Member(id=1, name="Ann", email="ann@example.com", pin="1234"))
    db.session.add(Member(id=2, name="Bob", email="bob@example.com"))

    for id, title in enumerate(["Emma", "Ulysses", "A" * 250, "Éclair", "Diary"], 1):
        book = Book(id=id, title=title, owner_id=2 if id > 3 else 1)
        book.state = "private" if title == "Diary" else "open"
        book.price = None if id == 2 else decimal.Decimal("10.50") - id
        book.added = datetime.datetime(2020, 6 - id, 1, 12, 30)
        db.session.add(book)

    db.session.commit()


def declare_data(app, mcp):
    def own(ctx):
        return Book.owner_id == ctx.user.id

    def tidy(row, operation, ctx):
        if operation != "delete":
            row.title = row.title.strip()

    mcp.collection(
        "books",
        Book,
        fields=["id", "title", "state", "price", "added", "version", "owner_id"],
        writable=["title", "state", "price", "added"],
        assign=lambda ctx: {"owner_id": ctx.user.id},
        access={
            "read": lambda ctx: (Book.state == "open") | own(ctx),
            "create": authenticated,
            "update": own,
            "delete": own,
        },
        relations={"owner": "members"},
        before_write=tidy,
        after_commit=lambda row, operation, ctx: app.seen.append(operation),
    )
    mcp.collection(
        "members",
        Member,
        fields=["id", "name", "email", "pin"],
        access={"read": authenticated},
        field_access={"email": {"read": lambda ctx: ctx.user.name == "Ann"}},
        description="Members.",
    )
    mcp.global_(
        "branch", Branch, schema=BranchSchema, writable=["branchName"], access=True
    )


def declare_tools(mcp):
    @mcp.tool(
        "fine",
        access=authenticated,
        scopes=["fines"],
        input_schema={"days": fields.Integer(required=True)},
        output_schema={"owed": fields.Decimal(as_string=True, required=True)},
        title="Fine",
        description="Work out a fine.",
        read_only=True,
        destructive=False,
        idempotent=True,
        open_world=False,
        icons=[{"src": "https://library.example/fine.png"}],
        meta={"desk": 1},
        timeout_ms=50_000,
        workload={"capabilities": ["read"], "handoff": "clerk"},
    )
    def work_out_fine(args, ctx):
        if args["days"] < 0:
            raise ToolError("Not due yet.", code="conflict")

        return {"owed": decimal.Decimal("0.25") * args["days"]}

    kinds = {"type": "object", "properties": {"kind": {"type": "string"}}}

    @mcp.tool(access=True, scopes=False, input_schema=JSONSchema(kinds))
    def give(args, ctx):
        """Return a result of some kind."""
        block = mcp_types.TextContent(text="A block.")

        if args["kind"] == "abort":
            abort(404)

        return {
            "text": "Text.",
            "nothing": None,
            "list": [1, 2],
            "block": block,
            "failure": mcp_types.CallToolResult(content=[block], is_error=True),
        }[args["kind"]]

    @mcp.tool(access=authenticated, scopes=False)
    def whoami(args, ctx: Context):
        """Describe the call."""
        signal: Signal = ctx.signal
        signal.check()
        ctx.progress(1, total=2, message="Half")
        ctx.log("warning", {"late": 1})
        principal = ctx.principal
        return {
            "principal": [principal.id, principal.client_id, dict(principal.claims)],
            "ungated": principal.scopes is False,
            "current": current_principal() == principal,
            "user": ctx.user.name,
            "call": [ctx.transport, ctx.access_mode, bool(ctx.correlation_id)],
            "has_id": ctx.request_id is not None,
            "capabilities": sorted(ctx.client_capabilities),
            "signal": [signal.cancelled, signal.wait(0), signal.remaining > 0],
            "session": ctx.db_session.get(Member, 2).name,
        }

    @mcp.tool(access=authenticated, scopes=False)
    def reshelve(args, ctx):
        """Use every method of a collection and of a global."""
        books = ctx.collections.books
        id = books.create({"title": "Spare"})["id"]
        books.update(id, {"price": decimal.Decimal(2)}, expected_version=1)
        book = ctx.collections["books"].get(id, columns=["price"], with_=["owner"])
        page = books.list(
            {"id": {"gt": 0}}, sort="-id", columns=["id"], with_=[], limit=1, offset=1
        )
        ctx.globals.branch.update({"branchName": "East"})
        mcp.resource_updated("shelves://a")
        mcp.prompts_changed()
        return {
            "book": book,
            "docs": page["docs"],
            "deleted": books.delete(id, expected_version=2),
            "count": books.count(where={"state": "open"}),
            "branch": ctx.globals.branch.get(),
        }

    @mcp.tool(access=authenticated, scopes=False, input_schema={"id": fields.Int()})
    def lend(args, ctx):
        """Lend a book, after two questions."""
        answer: Answer = ctx.ask("days", "How long?", {"days": fields.Integer()})
        roots = ctx.request_input({"roots": mcp_types.ListRootsRequest()})["roots"]
        return {"action": answer.action, **answer.data, "roots": len(roots.roots)}


def declare_routes(app, mcp):
    @mcp.before_route
    def remember(ctx):
        g.member = ctx.user.name

    @app.route("/<branch>/reports/<int:year>", methods=["POST", "PUT"])
    @mcp.expose(
        access=authenticated,
        method="POST",
        rule="/<branch>/reports/<int:year>",
        body={"title": fields.String(required=True)},
        query={"draft": fields.Boolean()},
        path_values=lambda ctx: {"branch": "main"},
        read_only=True,
    )
    def report(branch, year):
        """Build the yearly report."""
        if year < 2000:
            return {"message": "Too early."}, 404

        return {"for": [branch, year, g.member], **request.json, **request.args}

    @app.post("/members")
    def new_member():
        return redirect(f"/members/{request.form['name']}")

    mcp.expose_endpoint(
        "new_member",
        "sign_up",
        access=authenticated,
        scopes="members",
        form={"name": fields.String(required=True)},
        result=lambda response: {"url": response.location},
        output_schema={"url": fields.String()},
        description="Sign a member up.",
    )

    @app.get("/books/<int:id>")
    def book(id):
        return mcp.context().collections.books.get(id, columns=["title"])


def declare_texts(mcp):
    def shelves(prefix, ctx):
        return [name for name in ("a", "ab", "b") if name.startswith(prefix)]

    @mcp.resource(
        "shelves://{name}",
        access=authenticated,
        scopes=False,
        name="shelf",
        description="What is on a shelf.",
        mime_type="text/markdown",
        complete={"name": shelves},
    )
    def read_shelf(args, ctx):
        return f"# Shelf {args['name']}"

    @mcp.resource("library://logo", access=True, scopes=False)
    def logo(args, ctx):
        """The logo."""
        return b"\x89PNG"

    @mcp.prompt(
        "tour",
        access=authenticated,
        scopes=False,
        description="Give a tour.",
        arguments={"shelf": fields.String(required=True)},
        complete={"shelf": shelves},
    )
    def give_tour(args, ctx):
        return f"Show me shelf {args['shelf']}."

    mcp.prompts(
        "saved",
        access=authenticated,
        scopes=False,
        list=lambda ctx: [{"name": "greet"}],
        get=lambda name, args, ctx: "Say hello." if name == "greet" else None,
    )
