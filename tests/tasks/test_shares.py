"""However a caller uses tasks, others can still call and start tasks of their own."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flask_questpie_mcp import public_error_code
from tests.support.waiting import PATIENCE, eventually

from .test_polling_tools import polling_client


def with_pool(new_site, size, **options):
    pool = {"pool_size": size, "max_overflow": 0}
    site = new_site(SQLALCHEMY_ENGINE_OPTIONS=pool, **options)

    @site.tool()
    def linger(args, ctx):
        site.db.session.close()
        site.started.release()
        site.resume.wait(PATIENCE)

    site.mcp.tool("quick", access=True, scopes=False)(lambda args, ctx: {})
    return site


@pytest.mark.parametrize(("pool", "running"), [(2, 1), (6, 1), (15, 4)])
def test_polled_tasks_leave_permits(new_site, monkeypatch, pool, running):
    """Four polls wait, as streams. The fifth is answered at once."""
    site, waiting = with_pool(new_site, pool, MCP_TASK_TOOLS=True), queue.Queue()

    def wait(signal, seconds):
        waiting.put(None)
        return site.resume.wait(PATIENCE)

    monkeypatch.setattr("flask_questpie_mcp.concurrency.Deadline.wait", wait)
    monkeypatch.setattr("flask_questpie_mcp.transports.http.in_greenlet", lambda: True)
    ann, bob = polling_client(site), polling_client(site, "secret-bob")
    tasks = [{"taskId": ann.value("linger")["taskId"]} for _ in range(5)]

    for _ in range(running):
        site.wait_until_started()

    with ThreadPoolExecutor(4) as threads:
        try:
            for task in tasks[:4]:
                threads.submit(polling_client(site).call, "mcp_task_get", task)
                waiting.get(timeout=PATIENCE)

            assert ann.value("mcp_task_get", tasks[4])["status"] == "working"
            assert ann.value("quick") == bob.value("quick") == {}
        finally:
            site.resume.set()


def test_a_caller_leaves_a_task_worker(new_site):
    site = with_pool(new_site, 15)
    ann, bob = site.client(), site.client("secret-bob")

    for _ in range(8):
        ann.call("linger")

    assert bob.wait(bob.start())["status"] == "completed"


def test_tasks_of_the_apps_own_runner_count_against_their_caller(new_site):
    """Of four permits, two tasks and a call are one caller's share."""
    site = with_pool(new_site, 6, queue=True)
    ann, bob = site.client(), site.client("secret-bob")

    @site.mcp.tool(access=True, scopes=False)
    def nested(args, ctx):
        return [public_error_code(each.call("quick")) for each in (site.client(), bob)]

    for _ in range(5):
        ann.call("linger")

    threads = [threading.Thread(target=site.run) for _ in range(5)]

    for thread in threads:
        thread.start()

    try:
        site.wait_until_started()
        site.wait_until_started()
        assert ann.value("nested") == {"value": ["busy", None]}
    finally:
        site.resume.set()

        for thread in threads:
            thread.join()

    eventually(
        lambda: site.sql("SELECT DISTINCT status FROM mcp_tasks") == [("completed",)]
    )
