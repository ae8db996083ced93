"""A bare Flask view: the work and JSON, with no protocol, policy or validation."""

import msgspec
from flask import Flask, Response, request
from flask_sqlalchemy import SQLAlchemy

from flask_questpie_mcp.concurrency import Event, switch_to

from . import FILLER_TEXT, FILLERS, database_path
from .models import as_dicts, page

QUERY = page(1, 50)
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
            value = {"docs": as_dicts(db.session.execute(QUERY))}
        case _:
            value = {"tools": TOOLS}

    return Response(msgspec.json.encode(value), content_type="application/json")


def in_worker(environ, start_response):
    """The same, on a second thread: the least that any deadline can cost on gthread."""
    done, chunks = Event(), []

    def work():
        chunks.extend(app(environ, start_response))
        done.set()

    switch_to(work)
    done.wait(60)
    return chunks
