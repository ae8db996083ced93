"""A reply counts against its caller until it has been written."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from flask_questpie_mcp import public_error_code
from tests.store.remote import Remote
from tests.support.stalling import peek, send_unread
from tests.support.waiting import eventually
from tests.support.wire import LEGACY, Wire, headers_for, message, messages_in

from .app import create_app
from .site import serve_site, visit

TOOLS = ["large", "large_after_a_log", "large_log"]
ONE_CALL = {"MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 1}


def request(tool, user="ann"):
    """The body and headers of a call. An older client gets logs without asking."""
    sent = message("tools/call", {"name": tool}, version=LEGACY)
    own = {"Authorization": f"Bearer {user}", "Content-Type": "application/json"}
    return json.dumps(sent), headers_for(sent, LEGACY) | own


def start(app, tool):
    body, headers = request(tool)
    return app.test_client().post("/mcp", data=body, headers=headers)


def code_for(app, user):
    return public_error_code(Wire(app, user).call("small"))


@pytest.mark.parametrize("tool", TOOLS)
def test_the_permit_returns_just_before_the_last_chunk(tool):
    app = create_app(**ONE_CALL)

    with start(app, tool) as response:
        assert code_for(app, "bob") is None
        codes = [code_for(app, "ann") for _ in response.response]

    assert set(codes[:-1]) == {"busy"}
    assert codes[-1] is None


@pytest.mark.parametrize("tool", TOOLS)
def test_the_permit_returns_if_the_client_leaves(tool):
    app = create_app(**ONE_CALL)
    start(app, tool).close()
    eventually(lambda: code_for(app, "ann") is None)


def test_unread_replies_of_many_users_stay_within_the_process_limit():
    app = create_app(MCP_MAX_CONCURRENCY=1)

    with start(app, "large"):
        assert code_for(app, "bob") == "busy"


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["gthread", "gevent"])
def test_a_user_who_never_reads_holds_its_share_for_a_while(stack, kind):
    """The site answers, a sequential caller is never busy, and the writes end."""
    options = ["--threads=6"] if kind == "gthread" else []
    site = serve_site(kind, *options, MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1)
    server = stack.enter_context(site)

    for tool in TOOLS * 4:
        call = "tools/call", {"name": tool}, LEGACY
        peek(stack.enter_context(send_unread(server.port, tool, *call)))

    assert visit(server)
    stalled = [stack.enter_context(Remote([server], tool)) for tool in TOOLS]
    assert [client.call("small").code() for client in stalled] == ["busy"] * 3

    for tool in TOOLS * 10:
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as client:
            client.request("POST", "/mcp", *request(tool))
            reply = client.getresponse()
            text = reply.read().decode()

        last = messages_in(reply.headers["Content-Type"], text)[-1]
        assert public_error_code(last) is None
        assert len(text) > 1_000_000

    for client in stalled:
        eventually(lambda c=client: c.call("small").code() is None, pause=0.2)

    assert "Traceback" not in server.log()
