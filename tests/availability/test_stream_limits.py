"""Streams leave threads for the site, and one principal leaves streams for others."""

import pytest

from flask_questpie_mcp import public_error_code
from tests.store.remote import Remote
from tests.support.waiting import eventually
from tests.support.wire import Wire, headers_for, message

from .app import create_app
from .site import in_session, serve_site, visit

LISTEN = "subscriptions/listen", {"notifications": {}}


def open_stream(stack, client, method=None, params=None):
    """Open a stream, by default with GET. Return ``None``, or the refusal's text."""
    sent = message(method, params, version=client.version)
    response = client.http.open(
        "/mcp",
        method="POST" if method else "GET",
        json=sent,
        headers=headers_for(sent, client.version) | client.headers,
        multithread=True,
    )
    stack.enter_context(response)

    if response.is_json:
        assert public_error_code(response.json) == "busy"
        assert response.status_code == (200 if method else 405)
        return response.text


@pytest.mark.integration
def test_by_default_streams_take_half_of_the_threads_and_a_user_half_of_those(stack):
    server = stack.enter_context(serve_site("gthread", "--threads=8"))

    def streams_of(user):
        client = stack.enter_context(Remote([server], user))
        return sum(client.request(*LISTEN).streams for _ in range(10))

    assert [streams_of(user) for user in ("ann", "bob", "cy")] == [2, 2, 0]
    assert visit(server)


@pytest.mark.parametrize(
    ("config", "share"),
    [
        ({}, 4),
        ({"MCP_MAX_STREAMS": 4}, 2),
        ({"MCP_MAX_STREAMS_PER_PRINCIPAL": 6}, 6),
    ],
)
def test_a_principal_has_a_share_whatever_its_token_or_revision(stack, config, share):
    app = create_app(**config)
    assert open_stream(stack, in_session(app, "ann")) is None

    for number in range(share - 1):
        assert open_stream(stack, Wire(app, f"ann|{number}"), *LISTEN) is None

    for refusal in (
        open_stream(stack, Wire(app, "ann"), *LISTEN),
        open_stream(stack, in_session(app, "ann")),
    ):
        assert f"{share} streams" in refusal
        assert "MCP_MAX_STREAMS_PER_PRINCIPAL" in refusal

    assert open_stream(stack, Wire(app, "bob"), *LISTEN) is None
    stack.close()
    assert open_stream(stack, Wire(app, "ann"), *LISTEN) is None


def test_questions_have_a_share_of_their_own(stack):
    """A user whose clients hold all of its subscriptions can still be asked."""
    client = in_session(create_app(MCP_MAX_STREAMS_PER_PRINCIPAL=1), "ann")
    ask = "tools/call", {"name": "confirm"}
    assert open_stream(stack, client) is None
    assert open_stream(stack, client, *ask) is None
    assert "MCP_MAX_STREAMS_PER_PRINCIPAL" in open_stream(stack, client, *ask)


def test_streams_of_all_kinds_together_leave_one_for_others(stack):
    app, ask = create_app(MCP_MAX_STREAMS=4), ("tools/call", {"name": "confirm"})

    for _ in range(2):
        assert open_stream(stack, in_session(app, "ann")) is None

    assert open_stream(stack, in_session(app, "ann"), *ask) is None
    assert "3 streams" in open_stream(stack, in_session(app, "ann"), *ask)
    assert open_stream(stack, in_session(app, "bob")) is None


@pytest.mark.integration
def test_a_subscriber_that_hangs_up_frees_its_stream_before_the_next_keep_alive(stack):
    site = serve_site("gevent", MCP_MAX_STREAMS_PER_PRINCIPAL=1)
    client = stack.enter_context(Remote([stack.enter_context(site)], "ann"))
    client.listen()
    assert not client.request(*LISTEN).streams
    client.close()
    eventually(lambda: client.request(*LISTEN).streams, seconds=4.5)
