import json
from contextlib import closing
from http.client import HTTPConnection

from tests.support.servers import serve
from tests.support.wire import LEGACY, Wire

#: Far longer than anything here should take, and shorter than the waits under test.
PATIENCE = 20


def serve_site(kind, *options, **config):
    arguments = ", ".join(f"{key}={value!r}" for key, value in config.items())
    factory = f"tests.availability.app:create_app({arguments})"
    return serve(factory, kind, options=options)


def in_session(app, user):
    client = Wire(app, user, version=LEGACY)
    hello = {"protocolVersion": LEGACY, "capabilities": {"elicitation": {}}}
    client.result("initialize", hello)
    client.headers["Mcp-Session-Id"] = client.response.headers["Mcp-Session-Id"]
    return client


def visit(server):
    """Request the ordinary route, and return the id of the worker that answered."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as client:
        client.request("GET", "/")
        return json.load(client.getresponse())["pid"]
