"""A client over real sockets, each of whose requests goes to the next server."""

import http.client
import itertools
import json
from contextlib import ExitStack

from flask_questpie_mcp import public_error_code
from tests.support.servers import serve
from tests.support.waiting import PATIENCE
from tests.support.wire import LEGACY, MODERN, STREAM, headers_for, message, validate


def serve_app(files, uri, kind="gthread", *, workers=1, options=(), **config):
    stated = "".join(f", {key}={value!r}" for key, value in config.items())
    call = f"create_app({str(files)!r}, MCP_STORAGE_URI={uri!r}{stated})"
    return serve(f"tests.store.app:{call}", kind, workers=workers, options=options)


class Reply:
    """The messages of one response, read as they come."""

    def __init__(self, response, sent, version):
        self.response, self.status, self.id = response, response.status, sent.get("id")
        self._context = sent.get("method"), version
        self.streams = "event-stream" in response.getheader("Content-Type", "")
        # Read at once, which closes the socket: gunicorn waits for that.
        self._body = None if self.streams else response.read()

    def next(self):
        """The next message, or ``None`` at the end."""
        if not self.streams:
            body, self._body = self._body, None
            return validate(json.loads(body), *self._context) if body else None

        # Keep-alives come every five seconds, so the socket would never time out.
        quiet = 0

        while line := self.response.readline():
            if line.startswith(b"data:"):
                return validate(json.loads(line[5:]), *self._context)

            quiet += line.startswith(b":")
            assert quiet < PATIENCE / 5, "No message came."

        return None

    def rest(self):
        return list(iter(self.next, None))

    def last(self):
        return self.rest()[-1]

    def code(self):
        return public_error_code(self.last())

    def text(self):
        return self.last()["result"]["content"][0]["text"]


class Remote(ExitStack):
    def __init__(self, servers, token, version=MODERN):
        super().__init__()
        self.token, self.version, self.session = token, version, None
        self._ports = itertools.cycle([server.port for server in servers])

    def initialize(self, capabilities=None):
        self.version = LEGACY
        params = {
            "protocolVersion": LEGACY,
            "capabilities": {"elicitation": {}}
            if capabilities is None
            else capabilities,
            "clientInfo": {"name": "test", "version": "0"},
        }
        reply = self.request("initialize", params)
        self.session = reply.response.getheader("Mcp-Session-Id")
        return reply.last()["result"]

    def http(self, verb, sent=None):
        headers = {"Accept": STREAM, "MCP-Protocol-Version": self.version}
        headers |= {"Authorization": f"Bearer {self.token}", "Connection": "close"}

        if sent:
            headers["Content-Type"] = "application/json"
            headers |= headers_for(sent, self.version)

        if self.session:
            headers["Mcp-Session-Id"] = self.session

        port = next(self._ports)
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        self.callback(connection.close)
        connection.request(verb, "/mcp", sent and json.dumps(sent).encode(), headers)
        response = self.enter_context(connection.getresponse())
        return Reply(response, sent or {}, self.version)

    def request(self, method, params=None, id=None):
        return self.http("POST", message(method, params, version=self.version, id=id))

    def result(self, method, params=None):
        return self.request(method, params).last()["result"]

    def call(self, name, id=None, **arguments):
        return self.request("tools/call", {"name": name, "arguments": arguments}, id)

    def do(self, name, **arguments):
        """Make a call that must succeed."""
        assert self.call(name, **arguments).code() is None

    def hold(self, id=None):
        """A running call, whose ``pid`` is its worker's."""
        meta = {"io.modelcontextprotocol/logLevel": "error"}
        reply = self.request("tools/call", {"name": "hold", "_meta": meta}, id)
        reply.pid = reply.next()["params"]["data"]
        return reply

    def listen(self, *uris, **lists):
        """A subscription, whose ``agreed`` is what the server acknowledged."""
        wanted = {"resourceSubscriptions": uris} | lists
        reply = self.request("subscriptions/listen", {"notifications": wanted})
        first = reply.next()
        assert first.get("method") == "notifications/subscriptions/acknowledged", first
        reply.agreed = first["params"]["notifications"]
        return reply

    def answer(self, question, text=None, **body):
        body = body or {"result": {"action": "accept", "content": {"text": text}}}
        return self.http("POST", {"jsonrpc": "2.0", "id": question["id"]} | body).status

    def cancel(self, id):
        sent = {"method": "notifications/cancelled", "params": {"requestId": id}}
        return self.http("POST", {"jsonrpc": "2.0"} | sent).status
