"""The embedded pool and the app's own queue: their bounds, and a broker that fails."""

import threading

import sqlalchemy as sa

from .app import YES, make_site

NOTE = {"text": "note"}


def broken(task_id):
    raise ConnectionError("redis://:secret@broker")


def test_thousand_waiting_tasks_hold_nothing(new_site):
    """And a poll is one statement, which reads by primary key."""
    pragma = lambda driver, record: driver.execute("PRAGMA synchronous=0")  # noqa: E731
    site = new_site(queue=True, MCP_MAX_TASKS_PER_PRINCIPAL=1000)
    client, statements = site.client(), []

    with site.app.app_context():
        engine = site.db.engine

    engine.dispose()
    sa.event.listen(engine, "connect", pragma)
    task_id = client.start()
    threads = threading.active_count()
    environ = client.response.request.environ
    body = environ["wsgi.input"]

    for _ in range(999):  # Directly, since checking each reply's schema is slow.
        body.seek(0)
        list(site.app(dict(environ), lambda *started: None))

    assert len(set(site.queued)) == 1000
    assert client.error("add_note", NOTE)[0] == "busy"
    assert threading.active_count() <= threads + 2
    assert engine.pool.checkedout() == 0

    @sa.event.listens_for(engine, "before_cursor_execute")
    def record(connection, cursor, sql, values, context, many):
        statements.append((sql, values))

    client.get(task_id)
    [(sql, values)] = [each for each in statements if "mcp_" in each[0]]

    with engine.connect() as connection:
        plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", values).all()

    assert all(step.detail.startswith("SEARCH") for step in plan)


def test_pool_is_bounded_and_counted(new_site):
    """Of three permits, tasks take at most one, and the rest stay free for polling."""
    site = new_site(MCP_MAX_CONCURRENCY=3, MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1)
    client = site.client()
    ids = [client.start("pause", text) for text in "abc"]
    site.wait_until_started()
    statuses = site.sql("SELECT status FROM mcp_tasks ORDER BY status")
    assert statuses == [("queued",), ("queued",), ("running",)]
    site.resume.set()
    assert [client.wait(each)["status"] for each in ids] == ["completed"] * 3
    assert site.notes() == ["a", "b", "c"]


def test_callers_take_turns_in_the_pool(new_site):
    site = new_site(MCP_MAX_TASK_WORKERS=1)
    ann = site.client()
    ann.start("pause", "a1")
    site.wait_until_started()
    last = [ann.start(text=text) for text in ("a2", "a3")][-1]
    site.client("secret-bob").start(text="b1")
    site.resume.set()
    ann.wait(last)
    assert site.notes() == ["a1", "a2", "b1", "a3"]


def test_cancelled_tasks_cannot_fill_the_pool(new_site, monkeypatch):
    monkeypatch.setattr("flask_questpie_mcp.tasks.queue._MAX_STALE_JOBS", 1)
    site = new_site(MCP_MAX_TASK_WORKERS=1, MCP_MAX_TASKS_PER_PRINCIPAL=2)
    ann = site.client()
    ann.start("pause")
    site.wait_until_started()

    for _ in range(3):
        ann.cancel(ann.start())

    assert ann.error("add_note", NOTE)[0] == "busy"
    site.client("secret-bob").start()


def test_task_that_no_worker_takes_says_so(new_site):
    site = new_site(queue=True)
    task_id = site.client().start()
    site.sql("UPDATE mcp_tasks SET updated_at = updated_at - 5000")
    assert site.client().get(task_id)["statusMessage"] == "Waiting for a worker."


def test_poll_adopts_a_task_whose_process_has_gone(new_site, sqlite_url):
    task_id = new_site(queue=True).client().start()
    assert make_site(sqlite_url).client().wait(task_id)["status"] == "completed"


def test_broker_down(new_site, caplog):
    site = new_site()
    site.mcp.task_runner(broken)
    result = site.client().call("add_note", NOTE)
    assert result["_meta"]["questpie/error"].keys() == {"code", "correlationId"}
    assert result["_meta"]["questpie/error"]["code"] == "busy"
    assert "secret" not in str(result)
    assert "ConnectionError" in caplog.text
    assert site.sql("SELECT id FROM mcp_tasks") == []


def test_broker_fails_after_delivering(new_site):
    site = new_site()
    site.mcp.task_runner(lambda task_id: (site.run(task_id), broken(task_id)))
    client = site.client()
    assert client.get(client.start())["status"] == "completed"


def test_broker_answers_after_the_deadline(new_site):
    site, done = new_site(MCP_TIMEOUT_MS=500), threading.Event()
    site.mcp.task_runner(lambda task_id: site.resume.wait())
    site.app.teardown_request(lambda error: done.set())
    code, text = site.client().error("add_note", NOTE)
    assert code == "timeout"
    site.resume.set()
    assert done.wait(60)
    assert site.sql("SELECT id FROM mcp_tasks") == []


def test_broker_down_for_an_answer(new_site):
    site = new_site(queue=True)
    client = site.client()
    task_id = client.start("ask")
    site.run()
    site.mcp.task_runner(broken)
    params = {"taskId": task_id, "inputResponses": {"confirm": YES}}
    assert "error" in client.send("tasks/update", params)
    assert list(client.get(task_id)["inputRequests"]) == ["confirm"]
    site.mcp.task_runner(site.mcp.run_task)
    client.answer(task_id, confirm=YES)
    assert client.get(task_id)["status"] == "completed"


def test_expired_task_is_unknown(new_site):
    site = new_site(queue=True)
    task_id = site.client().start()
    site.sql("UPDATE mcp_tasks SET expires_at = 1")
    site.run()
    assert (
        site.client().send("tasks/get", {"taskId": task_id})["error"]["code"] == -32602
    )
    assert site.notes() == []


def test_worker_outlasts_a_locked_database(new_site):
    """Otherwise its message would be lost while another task is writing to SQLite."""
    options = {"connect_args": {"timeout": 0.05}}
    site = new_site(queue=True, SQLALCHEMY_ENGINE_OPTIONS=options)
    client = site.client()
    ids = [client.start("flush pause"), client.start("pause")]
    site.run_in_background()

    with site.app.app_context():
        sa.event.listen(site.db.engine, "handle_error", lambda error: site.resume.set())

    site.run()
    assert [client.wait(each)["status"] for each in ids] == ["completed"] * 2
