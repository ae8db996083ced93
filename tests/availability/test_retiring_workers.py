"""A gunicorn worker that is told to stop doesn't wait for idle clients."""

import os
import signal

import pytest

from tests.store.remote import Remote
from tests.support.stalling import peek, send_unread
from tests.support.waiting import eventually

from .site import PATIENCE, serve_site, visit


@pytest.mark.integration
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("gthread", "max-requests"),
        ("gthread", "reload"),
        ("gevent", "max-requests"),
        ("gevent-preload", "shutdown"),
    ],
)
def test_streams_end_with_their_worker(stack, kind, cause):
    """Subscriptions end cleanly, a question is ``busy``, and the worker exits."""
    options = ["--max-requests=12", "--graceful-timeout=100", "--keep-alive=100"]
    server = stack.enter_context(serve_site(kind, *options))
    (worker,) = server.workers
    modern = stack.enter_context(Remote([server], "ann"))
    legacy = stack.enter_context(Remote([server], "bob"))
    legacy.initialize()
    subscription = modern.listen(toolsListChanged=True)
    session_stream = legacy.http("GET")
    question = legacy.call("confirm")
    assert question.next()["method"] == "elicitation/create"

    # These two keep their connections open to the end.
    for method, params in [
        ("subscriptions/listen", {"notifications": {}}),
        ("tools/call", {"name": "large"}),
    ]:
        peek(stack.enter_context(send_unread(server.port, "cy", method, params)))

    if cause == "max-requests":
        assert {visit(server) for _ in range(6)} == {worker}
    else:
        os.kill(server.pid, signal.SIGHUP if cause == "reload" else signal.SIGTERM)

    assert "result" in subscription.last()
    assert session_stream.rest() == []
    assert question.code() == "busy"
    eventually(lambda: f"Worker exiting (pid: {worker})" in server.log(), PATIENCE)
    assert "Traceback" not in server.log()

    if cause != "shutdown":
        assert visit(server) != worker
        assert modern.listen(toolsListChanged=True).agreed
