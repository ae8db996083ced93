import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa
from flask import abort
from marshmallow import fields

from flask_questpie_mcp import Principal, ToolError, public_error_code
from tests.cli.running import invoke
from tests.support.apps import bare_app, create_all


class Shop:
    def __init__(self, url, **config):
        self.app, self.mcp = bare_app(
            SECRET_KEY="x" * 32,
            database=url,
            MCP_AUDIT=True,
            MCP_COLLECTIONS={"notes": ["list", "create", "update", "delete"]},
            **config,
        )
        self.db = db = self.app.db

        class Note(db.Model):
            id = sa.Column(sa.Integer, primary_key=True)
            text = sa.Column(sa.String(50), unique=True)

        self.mcp.collection(
            "notes", Note, fields=["id", "text"], writable=["text"], access=True
        )
        self.tool = self.mcp.tool(access=True, scopes=False)

        create_all(self.app)

    def call(self, name, arguments=None, user="ann", **options):
        client = self.mcp.test_client(self.app, Principal(user, client_id="editor"))
        return client.call_tool(name, arguments, **options)

    def records(self, *options):
        return invoke(self.app, "audit", "--json", *options).json[::-1]

    def summary(self, *options):
        return [(r["tool"], r["outcome"], r["writes"]) for r in self.records(*options)]

    def notes(self):
        return self.call("notes_list").structured_content["docs"]


@pytest.fixture
def shop(database_url):
    return Shop(database_url)


def test_writes_are_recorded_without_values(shop):
    seen = []
    shop.mcp.on_diagnostic(seen.append)
    shop.call("notes_create", {"data": {"text": "a secret"}})
    shop.call("notes_list")
    shop.call("notes_update", {"id": 1, "data": {"text": "another secret"}})
    shop.call("notes_delete", {"id": 1})

    assert shop.summary() == [
        (f"notes_{operation}", "ok", {"notes": [1]})
        for operation in ("create", "update", "delete")
    ]
    first = shop.records()[0]
    assert (first["principal_id"], first["client_id"]) == ("ann", "editor")
    assert (seen[0].principal_id, seen[0].client_id) == ("ann", "editor")
    assert first["correlation_id"] == seen[0].correlation_id
    assert "secret" not in str(shop.records())
    assert "ann editor notes_delete ok" in invoke(shop.app, "audit").rows[1]


def test_failures_are_recorded_and_list_no_writes(shop):
    @shop.tool
    def half(args, ctx):
        ctx.collections.notes.create({"text": "b"})
        raise ToolError("No.")

    @shop.tool
    def committed(args, ctx):
        ctx.collections.notes.create({"text": "c"})
        ctx.db_session.commit()
        abort(404)

    for _ in range(2):
        shop.call("notes_create", {"data": {"text": "a"}})

    shop.call("notes_create", {"data": 1})
    shop.call("half")
    shop.call("committed")
    kept = shop.notes()[-1]["id"]

    assert shop.summary()[1:] == [
        ("notes_create", "conflict", {}),
        ("notes_create", "invalid_input", {}),
        ("half", "tool_error", {}),
        ("committed", "not_found", {"notes": [kept]}),
    ]
    assert [r["may_have_committed"] for r in shop.records()] == [False] * 4 + [True]


def test_no_write_without_its_record(shop):
    shop.call("notes_create", {"data": {"text": "a"}})

    with shop.app.app_context(), shop.db.engine.begin() as connection:
        connection.exec_driver_sql("DROP TABLE mcp_audit")

    result = shop.call("notes_create", {"data": {"text": "b"}})
    assert public_error_code(result) == "internal"
    assert [note["text"] for note in shop.notes()] == ["a"]


def test_users_are_told_apart_exactly(shop):
    for user in ("ann", "Ann", "ann ", "\x1b[2Jbob"):
        shop.call("notes_create", {"data": {}}, user)

    assert shop.summary("--user", "Ann") == [("notes_create", "ok", {"notes": [2]})]
    assert "\x1b" not in invoke(shop.app, "audit").out


def test_timeout(database_url, clock):
    shop, ended = Shop(database_url), threading.Event()
    shop.app.teardown_request(lambda error: ended.set())

    @shop.mcp.tool(access=True, scopes=False, timeout_ms=200)
    def slow(args, ctx):
        clock.start()
        ctx.signal.wait()

    assert public_error_code(shop.call("slow")) == "timeout"
    assert ended.wait(30)
    assert shop.summary() == [("slow", "timeout", {})]


def test_route(database_url):
    shop = Shop(database_url, MCP_ROUTES=["add"])

    @shop.app.post("/add")
    @shop.mcp.expose(access=True)
    def add():
        note = shop.mcp.context().collections.notes.create({"text": "a"})
        shop.db.session.commit()
        return note

    shop.call("add")
    assert shop.summary() == [("add", "ok", {"notes": [1]})]


def test_a_question_is_not_a_call_of_its_own(shop):
    @shop.tool
    def asks(args, ctx):
        ctx.collections.notes.create({"text": "a"})
        return ctx.ask("sure", "Sure?", {"yes": fields.Boolean()}).action

    shop.call("asks")
    assert shop.records() == []
    shop.call("asks", input_responses={"sure": {"action": "decline"}})
    assert [record["outcome"] for record in shop.records()] == ["ok"]


def test_calls_that_commit_and_fail_at_once_are_all_recorded(shop):
    """Each is held until all are about to insert, which is when a gap lock hurts."""
    together = threading.Barrier(4)

    @shop.tool
    def committed(args, ctx):
        ctx.collections.notes.create({})
        ctx.db_session.commit()
        raise ToolError("No.")

    def hold(connection, cursor, sql, *rest):
        if re.match(r"INSERT INTO \S*mcp_audit", sql):
            together.wait(30)

    with shop.app.app_context():
        sa.event.listen(shop.db.engine, "before_cursor_execute", hold)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda user: shop.call("committed", user=user), "abcd"))

    assert sorted(record["principal_id"] for record in shop.records()) == list("abcd")


def test_writes_that_were_undone_are_not_recorded(shop):
    @shop.tool
    def bulk(args, ctx):
        with suppress(ToolError):  # The second row would repeat the first's text.
            ctx.collections.notes.update(
                data={"text": "same"}, where={"id": {"gt": 0}}, expected_count=2
            )

    @shop.tool
    def rolled_back(args, ctx):
        ctx.collections.notes.update(1, {"text": "c"})
        ctx.db_session.rollback()
        ctx.collections.notes.update(2, {"text": "d"})

        with ctx.db_session.begin_nested() as savepoint:
            ctx.collections.notes.delete(1)
            savepoint.rollback()

    @shop.tool
    def half_committed(args, ctx):
        ctx.collections.notes.update(1, {"text": "e"})
        ctx.db_session.commit()
        ctx.collections.notes.update(2, {"text": "f"})
        raise ToolError("No.")

    for text in "ab":
        shop.call("notes_create", {"data": {"text": text}})

    for tool in ("bulk", "rolled_back", "half_committed"):
        shop.call(tool)

    assert shop.summary()[2:] == [
        ("bulk", "ok", {}),
        ("rolled_back", "ok", {"notes": [2]}),
        ("half_committed", "tool_error", {"notes": [1]}),
    ]
    assert [note["text"] for note in shop.notes()] == ["e", "d"]
