"""A client that speaks raw JSON-RPC, and checks all that it sees against the spec."""

import itertools
import json

from mcp_types import jsonrpc_message_adapter, methods
from werkzeug.test import Client
from werkzeug.wsgi import ClosingIterator

from . import spec

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
REVISIONS = [MODERN, LEGACY, "2025-06-18", "2025-03-26"]
STREAM = "application/json, text/event-stream"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"

_ids = itertools.count(1)


def message(method, params=None, *, version=MODERN, capabilities=None, id=None):
    params = dict(params or {})

    if version == MODERN:
        envelope = {VERSION_KEY: version, CAPABILITIES_KEY: capabilities or {}}
        params["_meta"] = envelope | params.get("_meta", {})

    id = next(_ids) if id is None else id
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def headers_for(sent, version=MODERN):
    headers = {"Accept": STREAM, "MCP-Protocol-Version": version}

    if version == MODERN:
        headers["Mcp-Method"] = sent["method"]
        params = sent["params"]
        name = params.get("name", params.get("uri", params.get("taskId")))

        if isinstance(name, str):
            headers["Mcp-Name"] = name

    return headers


def validate(received, method, version):
    """Check one message from the server, sent in answer to ``method``."""
    jsonrpc_message_adapter.validate_python(received)
    spec.check(received, method, version)

    if "result" in received:
        if not spec.is_about_a_task(received["result"], method):
            methods.validate_server_result(method, version, received["result"])
    elif "method" in received:
        parse = (
            methods.parse_server_request
            if "id" in received
            else methods.parse_server_notification
        )
        parse(received["method"], version, received.get("params"))

    return received


def check_test_clients(monkeypatch):
    """Check every JSON-RPC message that a Flask test client receives, however read."""
    run = Client.run_wsgi_app

    def run_and_check(client, environ, buffered=False):
        stream = environ["wsgi.input"]
        body = stream.getvalue() if hasattr(stream, "getvalue") else b""
        version = environ.get("HTTP_MCP_PROTOCOL_VERSION")
        chunks, status, headers = run(client, environ, buffered)
        kind = headers.get("Content-Type", "")

        pending = bytearray()

        def check(chunk):
            pending.extend(chunk)

            # A large message comes in two chunks.
            if kind.startswith("text/event-stream"):
                is_whole = pending.endswith(b"\n\n")
            else:
                is_whole = len(pending) >= headers.get("Content-Length", 0, type=int)

            if not is_whole:
                return chunk

            text = pending.decode(errors="replace")
            pending.clear()

            if '{"jsonrpc":"2.0"' in text[:40]:
                for each in messages_in(kind, text):
                    method = json.loads(body)["method"] if "result" in each else None
                    spec.check(each, method, version)

            return chunk

        checked = ClosingIterator(map(check, chunks), getattr(chunks, "close", None))
        return checked, status, headers

    monkeypatch.setattr(Client, "run_wsgi_app", run_and_check)


def messages_in(content_type, text):
    """The messages of a whole reply, whether JSON or an event stream."""
    if content_type.startswith("text/event-stream"):
        lines = text.split("\n")
        return [json.loads(line[5:]) for line in lines if line.startswith("data:")]

    return [json.loads(text)] if text else []


def text_of(result):
    return "\n".join(block["text"] for block in result["content"])


class Wire:
    """Calls an app through Flask's test client, and gives plain dicts."""

    def __init__(self, app, token=None, *, version=MODERN, capabilities=None):
        self.http = app.test_client()
        self.version = version
        self.capabilities = capabilities
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def send(self, method, params=None, headers=None):
        """The last message of the reply. Sets ``response`` and ``notifications``."""
        sent = message(
            method, params, version=self.version, capabilities=self.capabilities
        )
        headers = headers_for(sent, self.version) | self.headers | (headers or {})

        with self.http.post("/mcp", json=sent, headers=headers) as self.response:
            received = messages_in(self.response.content_type, self.response.text)

        *self.notifications, last = [
            validate(each, method, self.version) for each in received
        ]
        return last

    def result(self, method, params=None):
        reply = self.send(method, params)
        assert "result" in reply, reply
        return reply["result"]

    def tools(self):
        """The listed tools, by name."""
        return {tool["name"]: tool for tool in self.result("tools/list")["tools"]}

    def call(self, name, arguments=None):
        """The result of a call, failed or not."""
        return self.result("tools/call", {"name": name, "arguments": arguments})

    def value(self, name, arguments=None):
        """The structured result of a call that must succeed."""
        result = self.call(name, arguments)
        assert not result.get("isError"), result
        return result["structuredContent"]

    def error(self, name, arguments=None):
        """The code and the text of a call that must fail."""
        reply = self.send("tools/call", {"name": name, "arguments": arguments})

        if "error" in reply:
            error = reply["error"]
            return error["data"]["questpie/error"]["code"], error["message"]

        result = reply["result"]
        assert result.get("isError"), result
        assert len(result["content"]) == 1
        assert "structuredContent" not in result
        return result["_meta"]["questpie/error"]["code"], text_of(result)
