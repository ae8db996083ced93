"""This project, with a principal, rules, scopes, budgets and the deadline all on.

``BENCHMARK_RULE=sql`` has the row rule return a SQL condition instead of a filter.
"""

import os

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from marshmallow import fields

from flask_questpie_mcp import Principal, QuestpieMCP, authenticated

from . import COLUMNS, FILLER_TEXT, FILLERS, TOKENS, database_path
from .models import Post, readable

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{database_path()}"
app.config["MCP_COLLECTIONS"] = {"posts": ["list"]}
app.config["MCP_INLINE"] = "BENCHMARK_INLINE" in os.environ
db = SQLAlchemy(app)
mcp = QuestpieMCP(app)


@mcp.token_loader
def load_token(token):
    if token in TOKENS:
        return Principal(str(TOKENS[token]), scopes=["tools", "collections:posts:read"])


def as_filter(ctx):
    return {"OR": [{"status": "published"}, {"author_id": int(ctx.principal.id)}]}


def as_sql(ctx):
    return readable(int(ctx.principal.id))


rule = as_sql if os.environ.get("BENCHMARK_RULE") == "sql" else as_filter
mcp.collection("posts", Post, fields=COLUMNS, access={"read": rule})


@mcp.tool(
    access=authenticated,
    scopes="tools",
    input_schema={
        "a": fields.Integer(required=True),
        "b": fields.Integer(required=True),
    },
    output_schema={"sum": fields.Integer(required=True)},
)
def add(args, ctx):
    """Add two integers."""
    return {"sum": args["a"] + args["b"]}


def search(args, ctx):
    return None


for name in FILLERS:
    mcp.tool(
        name,
        access=authenticated,
        scopes="tools",
        description=FILLER_TEXT,
        input_schema={
            "query": fields.String(required=True),
            "limit": fields.Integer(load_default=10),
            "exact": fields.Boolean(load_default=False),
        },
    )(search)
