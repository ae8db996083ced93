"""Write ``behaviour.json`` and ``stored.json`` by running the program on the release.

From the repository's root, with ``redis-server`` installed:

    release=$(mktemp -d)
    git archive 9bff1ab flask_questpie_mcp | tar -x -C "$release"
    PYTHONPATH="$release:." python tests/compatibility/record.py

Run it only to record something more. Never record a later version over these files.
"""

import json
import tempfile
import time
from pathlib import Path

import redis

import flask_questpie_mcp
from tests.compatibility.observations import OBSERVATIONS
from tests.compatibility.program import create_app
from tests.support.redis import redis_server
from tests.support.wire import LEGACY, Wire

HERE = Path(__file__).parent
CAPABILITIES = {"elicitation": {"form": {}}, "roots": {}}
LEND = {"name": "lend", "arguments": {"id": 1}}
#: A position of each type, a NULL, and a title too long to travel in a cursor.
LISTINGS = [
    {},
    {"sort": ["title"]},
    {"sort": ["-price"], "where": {"state": "open"}},
    {"sort": ["price"]},
    {"sort": ["added", "-title"], "where": {"title": {"ne": "É"}, "id": {"gt": 1}}},
]


def cursors(app):
    client, found = Wire(app, "1"), []

    for listing in LISTINGS:
        arguments = listing | {"limit": 1, "columns": ["id"]}

        while cursor := client.value("books_list", arguments).get("nextCursor"):
            arguments = arguments | {"cursor": cursor}
            docs = client.value("books_list", arguments)["docs"]
            found.append({"arguments": arguments, "docs": docs})

    return found


def request_state(app):
    answers = {"days": {"action": "accept", "content": {"days": 14}}}
    client = Wire(app, "1", capabilities=CAPABILITIES)
    result = client.result("tools/call", LEND | {"inputResponses": answers})
    return result["requestState"]


def start_session(app):
    client = Wire(app, "1", version=LEGACY)
    hello = {"protocolVersion": LEGACY, "capabilities": CAPABILITIES}
    client.result("initialize", hello | {"clientInfo": {"name": "a", "version": "1"}})
    client.headers["Mcp-Session-Id"] = client.response.headers["Mcp-Session-Id"]
    return client


def redis_state(database_url, server):
    """Leave a record of each kind in Redis, and return them with the session ids."""
    app = create_app(database_url, MCP_STORAGE_URI=server.uri)
    connection, found = server.client(), {}

    @app.mcp.tool(access=True, scopes=False)
    def dump(args, ctx):
        # From inside a call, so that its permit is among the keys.
        found["keys"] = {
            key: _dump(connection, key) for key in sorted(connection.keys())
        }

    live, ended = start_session(app), start_session(app)
    live.result("logging/setLevel", {"level": "error"})
    live.result("resources/subscribe", {"uri": "shelves://a"})
    ended.http.delete("/mcp", headers=ended.headers).close()
    app.mcp.get_tool("give").disable()
    app.mcp.get_tool("sign_up").remove()
    app.mcp.get_tool("fine").update(title="Fee", description="Work out a fee.")
    Wire(app, "2").call("dump")

    return found | {
        "message": _published(server, app),
        "session": live.headers["Mcp-Session-Id"],
        "ended_session": ended.headers["Mcp-Session-Id"],
    }


def _dump(connection, key):
    kind = connection.type(key)
    read = {
        "hash": connection.hgetall,
        "string": connection.get,
        "zset": lambda key: connection.zrange(key, 0, -1),
    }[kind]
    return {"type": kind, "value": read(key)}


def _published(server, app):
    with redis.Redis.from_url(server.uri).pubsub() as listener:
        listener.psubscribe("*")
        listener.get_message(timeout=10)
        app.mcp.resource_updated("shelves://a")
        heard = listener.get_message(timeout=10)

    return {"channel": heard["channel"].decode(), "hex": heard["data"].hex()}


def main():
    if Path(flask_questpie_mcp.__file__).is_relative_to(HERE.resolve().parents[1]):
        raise SystemExit(f"This is the working copy, not the release.\n\n{__doc__}")

    with tempfile.TemporaryDirectory() as folder, redis_server() as server:
        behaviour = {
            observe.__name__: observe(create_app(f"sqlite:///{folder}/{index}"))
            for index, observe in enumerate(OBSERVATIONS)
        }
        url = f"sqlite:///{folder}/stored"
        stored = {
            "cursors": cursors(create_app(url)),
            "request_state": request_state(create_app(url)),
            **redis_state(url, server),
            "time": int(time.time()),
        }

    for name, content in {"behaviour": behaviour, "stored": stored}.items():
        (HERE / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
