"""A batch with an ``idempotency_key`` is stored once."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import Principal, ToolError
from tests.collections.batching import (
    WRITE,
    create,
    open_batches,
    serve_batches,
    update,
)
from tests.collections.blog import Base, Post, open_blog

ADD = {"steps": [create(title="new", views=1)], "idempotency_key": "k"}


def added(site):
    return len(site.sql(sa.select(Post.id).where(Post.title == "new")))


def test_replay(site):
    wire = open_batches(site).wire()
    assert wire.value(WRITE, ADD) == {"results": [{"id": 5}]}
    reordered = ADD | {"steps": [create(views=1, title="new")]}
    assert wire.value(WRITE, reordered) == {"results": [{"id": 5}], "replayed": True}
    other = ADD | {"steps": [create(title="new")]}
    assert wire.error(WRITE, other)[0] == "conflict"
    assert added(site) == 1
    assert "replayed" not in wire.value(WRITE, ADD | {"idempotency_key": "K"})


def test_key_is_per_principal_and_client(lite):
    open_batches(lite)
    callers = [Principal("1"), Principal("2"), Principal("1", client_id="c")]

    for principal in callers * 2:
        assert (
            not lite.mcp.test_client(lite.app, principal).call_tool(WRITE, ADD).is_error
        )

    assert added(lite) == 3


def test_key_commits_with_the_call(site):
    wire = open_batches(site).wire()
    failing = ADD | {"steps": [*ADD["steps"], update(99, title="a")]}
    assert wire.error(WRITE, failing)[0] == "not_found"
    assert "replayed" not in wire.value(WRITE, ADD)


def test_key_expires(site):
    wire = open_batches(site).wire()
    wire.value(WRITE, ADD)
    ((life,),) = site.sql("SELECT expires_at - created_at FROM mcp_idempotency_keys")
    assert life == pytest.approx(86_400_000, abs=1000)
    site.sql("UPDATE mcp_idempotency_keys SET expires_at = 1")
    assert "replayed" not in wire.value(WRITE, ADD)
    assert wire.value(WRITE, ADD)["replayed"]
    assert added(site) == 2


def test_replay_needs_access(lite):
    open_batches(lite).wire().value(WRITE, ADD)
    assert lite.wire("1|collections:read").error(WRITE, ADD)[0] == "access_denied"
    serve_batches(lite, posts={"access": {"read": True, "update": True}})
    assert lite.wire().error(WRITE, ADD)[0] == "access_denied"


@pytest.mark.parametrize("first_fails", [False, True])
def test_race(site, first_fails):
    """A second call that finds no key yet waits for the first, then follows it."""
    open_batches(site)
    started, second_inserts, inserts = threading.Event(), threading.Event(), []

    @sa.event.listens_for(site.engine, "before_cursor_execute")
    def note(connection, cursor, statement, *rest):
        if re.match(r"INSERT INTO \S*mcp_idempotency_keys", statement):
            inserts.append(statement)

            if len(inserts) == 2:
                second_inserts.set()

    def hold(row, operation, ctx):
        if not started.is_set():
            started.set()
            assert second_inserts.wait(10)

            if first_fails:
                raise ToolError("No.")

    serve_batches(site, posts={"before_write": hold})

    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.wire().call, WRITE, ADD)
        assert started.wait(10)
        second = site.wire().value(WRITE, ADD)

    assert added(site) == 1

    if first_fails:
        assert first.result()["content"][0]["text"].endswith(" No.")
        assert "replayed" not in second
    else:
        assert second == first.result()["structuredContent"] | {"replayed": True}


def test_refused_keys(lite, tmp_path):
    open_batches(lite)
    anyone = {"access": True, "assign": lambda ctx: {"author_id": 1}}
    serve_batches(lite, posts=anyone)
    assert "signed-in" in lite.wire(None).error(WRITE, ADD)[1]

    for key in ("k" * 256, ["k"]):
        error = lite.wire().error(WRITE, ADD | {"idempotency_key": key})
        assert error[0] == "invalid_input"

    other = sa.create_engine(f"sqlite:///{tmp_path}/other.sqlite")
    lite.sessions.configure(binds={Base: other})
    assert "another database" in lite.wire().error(WRITE, ADD)[1]
    assert added(lite) == 0


def test_missing_table(lite, caplog):
    """Only a key needs the table."""
    serve_batches(open_blog(lite))
    assert lite.wire().value(WRITE, {"steps": ADD["steps"]})
    assert lite.wire().error(WRITE, ADD)[0] == "internal"
    assert "flask mcp init-db" in caplog.text
