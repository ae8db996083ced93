"""A task from its call to its result, on each database."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from tests.support.waiting import eventually

from .app import YES, details

pytestmark = pytest.mark.usefixtures("database_url")

not_on_sqlite = pytest.mark.parametrize(
    "database_url", ["postgresql", "mariadb"], indirect=True
)


def test_embedded_runner(new_site):
    site = new_site(MCP_AUDIT=True)
    client = site.client()
    task = client.wait(client.start(text="né 😀"))
    assert task["status"] == "completed"
    assert task["result"]["structuredContent"] == {"author": "ann"}
    assert site.notes() == ["né 😀"]
    assert site.sql("SELECT tool, outcome FROM mcp_audit") == [("add_note", "ok")]
    assert site.sql("SELECT request, slot FROM mcp_tasks") == [(None, None)]
    client.cancel(task["taskId"])
    assert client.get(task["taskId"]) == task


def test_delivered_many_times_runs_once(new_site):
    site = new_site(queue=True)
    task_id = site.client().start()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(site.run, [task_id] * 4))

    site.run(task_id)
    site.run("no such task")
    assert site.notes() == ["note"]


def test_failures(new_site):
    """The tool's own error is its result. Only a commit in stages stores anything."""
    site = new_site(queue=True)
    client = site.client()

    for steps, status, code, stored in [
        ("flush refuse", "completed", "conflict", False),
        ("flush crash", "failed", "internal", False),
        ("commit crash", "failed", "internal", True),
    ]:
        task_id = client.start(steps)
        site.run()
        task = client.get(task_id)
        assert (task["status"], details(task)["code"]) == (status, code)
        assert details(task).get("mayHaveCommitted", False) == stored
        assert bool(site.notes()) == stored
        assert "secret" not in str(task)


def test_result_and_writes_commit_together(new_site):
    site = new_site(queue=True)
    task_id = site.client().start("flush")

    def fail(session):
        raise RuntimeError

    sa.event.listen(site.db.session, "before_commit", fail)
    site.run()
    assert site.client().get(task_id)["status"] == "failed"
    assert site.notes() == []


def test_cancel(new_site):
    """Queued, running with a write, and running after a commit."""
    site = new_site(queue=True)
    client = site.client()
    client.cancel(task_id := client.start())
    site.run()
    assert client.get(task_id)["status"] == "cancelled"

    for steps, stored in [("flush pause", False), ("commit pause", True)]:
        task_id = client.start(steps)
        thread = site.run_in_background()
        client.cancel(task_id)
        assert client.get(task_id)["status"] == "cancelled"
        thread.join()
        task = client.get(task_id)
        assert details(task).get("mayHaveCommitted", False) == stored
        assert ("statusMessage" in task) == bool(site.notes()) == stored


def test_run_that_lost_its_lease_stores_nothing(new_site):
    site = new_site(queue=True)
    client = site.client()
    task_id = client.start("stall")
    thread = site.run_in_background()
    site.sql("UPDATE mcp_tasks SET due_at = 1")
    assert details(client.get(task_id))["mayHaveCommitted"]
    site.resume.set()
    thread.join()
    task = client.get(task_id)
    assert task["status"] == "failed"
    assert "mayHaveCommitted" not in details(task)
    assert site.notes() == []


def test_timeout(new_site, clock):
    site = new_site(queue=True, TIMEOUT_MS=300)
    task_id = site.client().start("flush pause")
    thread = site.run_in_background()
    clock.start()
    thread.join()
    task = site.client().get(task_id)
    assert (task["status"], details(task)["code"]) == ("failed", "timeout")
    assert site.notes() == []


@not_on_sqlite
def test_heartbeat_under_snapshot_isolation(new_site):
    """The lease is renewed, and that doesn't conflict with the run's transaction."""
    options = {"isolation_level": "REPEATABLE READ"}
    site = new_site(
        queue=True, MCP_TASK_LEASE_MS=400, SQLALCHEMY_ENGINE_OPTIONS=options
    )
    task_id = site.client().start("read flush pause")
    thread = site.run_in_background()
    [(first,)] = site.sql("SELECT ends_at FROM mcp_task_leases")
    eventually(
        lambda: site.sql("SELECT ends_at FROM mcp_task_leases")[0][0] > first + 400
    )
    site.resume.set()
    thread.join()
    assert site.client().get(task_id)["status"] == "completed"


def test_progress(new_site):
    site = new_site(queue=True, MCP_TASK_LEASE_MS=1000)
    task_id = site.client().start("progress pause")
    site.run_in_background()
    eventually(lambda: site.sql("SELECT progress FROM mcp_task_leases")[0][0])
    assert site.client().get(task_id)["statusMessage"] == "Reading  (1 of 3)"


def test_questions(new_site):
    """It runs again from the top, and a question that is asked again has a new key."""
    site = new_site()
    client = site.client()
    task_id = client.start("flush ask")
    assert list(client.wait(task_id)["inputRequests"]) == ["confirm"]
    client.answer(task_id, other=YES)
    assert client.get(task_id)["status"] == "input_required"
    client.answer(task_id, confirm={"action": "accept", "content": {"sure": []}})
    [key] = client.wait(task_id)["inputRequests"]
    assert key != "confirm"
    assert site.notes() == []
    client.answer(task_id, **{key: YES})
    assert client.wait(task_id)["status"] == "completed"
    assert site.notes() == ["note"]


def test_changed_question_is_asked_again(new_site):
    site, drafts = new_site(), [1, 2]

    @site.tool()
    def empty(args, ctx):
        ctx.ask("confirm", f"Delete {len(drafts)} drafts?", {})
        drafts.clear()

    client = site.client()
    task_id = client.call("empty")["taskId"]
    client.wait(task_id)
    drafts += [3, 4, 5]
    client.answer(task_id, confirm={"action": "accept"})
    [(key, asked)] = client.wait(task_id)["inputRequests"].items()
    assert (asked["params"]["message"], len(drafts)) == ("Delete 5 drafts?", 5)
    client.answer(task_id, **{key: {"action": "accept"}})
    assert (client.wait(task_id)["status"], drafts) == ("completed", [])


def test_limit_holds_in_a_race(new_site):
    site = new_site(queue=True, MCP_MAX_TASKS_PER_PRINCIPAL=3)
    barrier = threading.Barrier(6)

    def start(_):
        barrier.wait()
        return site.client().call("add_note", {"text": "a"})

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(start, range(6)))

    codes = [details(each).get("code") for each in results]
    assert (codes.count(None), codes.count("busy")) == (3, 3)
    site.client("secret-bob").start()
    site.client().cancel(site.queued[0])
    site.client().start()

    # Tasks that no worker ever took don't lock their owner out.
    site.sql("UPDATE mcp_tasks SET due_at = 1")
    site.client().start()
    task = site.client().get(site.queued[1])
    assert (task["status"], details(task)["code"]) == ("failed", "timeout")


def test_large_and_deep_result(new_site):
    site = new_site(queue=True)
    deep = {"z": 1, "a": "\0é" * 40_000}

    for _ in range(40):
        deep = {"next": deep}

    site.tool("big", read_only=True)(lambda args, ctx: deep)
    task_id = site.client().call("big")["taskId"]
    site.run()
    assert str(site.client().get(task_id)["result"]["structuredContent"]) == str(deep)
