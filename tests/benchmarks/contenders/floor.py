"""A bare Flask view: the work and JSON, with no protocol, policy or validation."""

import msgspec
from flask import Flask, Response, request
from flask_sqlalchemy import SQLAlchemy

from . import FILLER_TEXT, FILLERS, database_path
from .models import as_dicts, first, page, readable

QUERY = page(1, 50)
UNRULED = first(50)
TOOLS = [
    {
        "name": name,
        "description": FILLER_TEXT,
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {"type": "string"},
                "limit": {"type": "integer", "default": 10},
                "exact": {"type": "boolean", "default": False},
            },
            "required": ["query"],
            "additionalProperties": False,
        },
    }
    for name in ["add", "posts_list", *FILLERS]
]


def bare_app(builds_rule):
    """:param builds_rule: Whether to build the row rule's SQL for each request."""
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{database_path()}"
    db = SQLAlchemy(app)

    @app.post("/mcp")
    def serve():
        params = msgspec.json.decode(request.get_data())["params"]

        match params.get("name"):
            case "add":
                value = {"sum": params["arguments"]["a"] + params["arguments"]["b"]}
            case "posts_list":
                query = UNRULED.where(readable(1)) if builds_rule else QUERY
                value = {"docs": as_dicts(db.session.execute(query))}
            case _:
                if builds_rule:
                    readable(1)

                value = {"tools": TOOLS}

        return Response(msgspec.json.encode(value), content_type="application/json")

    return app


app = bare_app(builds_rule=False)
with_rule = bare_app(builds_rule=True)
