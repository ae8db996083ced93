"""Real web servers and queue workers, killed with SIGKILL at each stage of a task."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import partial

import httpx2
import pytest

from tests.support.redis import redis_server
from tests.support.servers import ROOT, serve
from tests.support.waiting import eventually
from tests.support.wire import headers_for, message

from . import queues
from .app import TASKS, YES, details, environment

pytestmark = [
    pytest.mark.integration,
    pytest.mark.parametrize("database_url", ["postgresql"], indirect=True),
]

CONFIG = {"MCP_TASK_LEASE_MS": 2000, "MCP_MAX_TASKS_PER_PRINCIPAL": 20}
#: A task's steps, with how it must end and whether its note must be stored.
STAGES = {
    "flush kill": ("failed", False),
    "commit kill": ("failed", True),
    "kill-at-commit": ("failed", False),
    "kill-after-commit": ("completed", True),
    "flush": ("completed", True),
}


def check_stages(site, ids):
    for steps, (status, is_stored) in STAGES.items():
        task = site.client().wait(ids[steps])
        assert (task["status"], site.notes().count(steps)) == (status, is_stored), steps
        assert status == "completed" or details(task)["mayHaveCommitted"]


@contextlib.contextmanager
def worker(arguments, env):
    process = subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )

    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def celery(url):
    task = queues.celery_task(url)
    command = ["celery", "--app=tests.tasks.queues:celery", f"--broker={url}", "worker"]
    command += ["--concurrency=2", "--without-mingle", "--without-gossip"]

    with task.app:
        yield command, task.delay


@contextlib.contextmanager
def rq(url):
    queue = queues.rq_queue(url)
    command = ["rq.cli", "worker", "mcp", f"--url={url}", "--config=tests.tasks.queues"]

    with queue.connection:
        yield command, partial(queue.enqueue, queues.run_mcp_task, job_timeout=-1)


@pytest.mark.interop
@pytest.mark.parametrize("recipe", [celery, rq])
def test_queue_worker(new_site, database_url, recipe):
    site = new_site(**CONFIG)
    client = site.client()

    with redis_server() as redis, recipe(redis.uri) as (command, enqueue):
        site.mcp.task_runner(lambda task_id: enqueue(f"kill:{task_id}"))
        lost = client.start(text="lost")
        # Each message is delivered twice.
        site.mcp.task_runner(lambda task_id: (enqueue(task_id), enqueue(task_id)))
        ids = {steps: client.start(steps, steps) for steps in STAGES}
        asking = client.start("ask", "asked")
        # RQ's work horse can outlive the test, and waits this long for its database.
        config = CONFIG | {"MCP_TASK_WAIT_MS": 60_000}
        env = environment(database_url, **config) | {"BROKER_URL": redis.uri}

        with worker(command, env):
            assert client.wait(asking)["status"] == "input_required"
            client.answer(asking, confirm=YES)
            assert client.wait(asking)["status"] == "completed"
            check_stages(site, ids)

        site.sql("UPDATE mcp_tasks SET due_at = due_at - 3600000")  # An hour passes.
        assert "mayHaveCommitted" not in details(client.get(lost))
        assert client.get(lost)["status"] == "failed"

        before = site.sql("SELECT count(*) FROM mcp_tasks")
        redis.stop()
        assert client.error("add_note", {"text": "down"})[0] == "busy"
        assert site.sql("SELECT count(*) FROM mcp_tasks") == before


def post(server, method, params, **headers):
    """Return the result, or ``None`` if the process died first."""
    sent = message(method, params, capabilities=TASKS)
    headers |= headers_for(sent) | {"Authorization": "Bearer secret-ann"}

    with contextlib.suppress(httpx2.TransportError):
        reply = httpx2.post(server.url, json=sent, headers=headers, timeout=60)
        return reply.json()["result"]


def test_web_process(new_site, database_url):
    site = new_site(queue=True, **CONFIG)
    client = site.client()
    env = environment(database_url, MCP_MAX_TASK_WORKERS=1, **CONFIG)
    statuses = partial(site.sql, "SELECT status FROM mcp_tasks ORDER BY created_at")

    def start(steps, **headers):
        params = {"name": "add_note", "arguments": {"text": steps, "steps": steps}}
        return (post(server, "tools/call", params, **headers) or {}).get("taskId")

    with serve(
        "tests.tasks.app:create_app()", env=env, options=["--preload"]
    ) as server:
        asking, running, queued = map(start, ["ask", "flush stall", "read"])
        eventually(
            lambda: statuses() == [("input_required",), ("running",), ("queued",)]
        )
        os.kill(server.workers[0], signal.SIGKILL)

        # The next worker takes over what had not started.
        post(server, "tasks/get", {"taskId": queued})
        post(
            server,
            "tasks/update",
            {"taskId": asking, "inputResponses": {"confirm": YES}},
        )
        ended = [client.wait(each)["status"] for each in (asking, running, queued)]
        assert ended == ["completed", "failed", "completed"]
        assert sorted(site.notes()) == ["ask", "read"]

        assert start("", **{"X-Die": "before queueing"}) is None
        assert statuses()[-1] == ("queued",)
        ids = {steps: client.start(steps, steps) for steps in STAGES}

        for task_id in ids.values():
            waiting = statuses().count(("queued",))
            eventually(partial(is_taken, server, task_id, statuses, waiting))

        check_stages(site, ids)


def is_taken(server, task_id, statuses, waiting):
    """Have the server adopt a task, and return once it is no longer running it."""
    task = post(server, "tasks/get", {"taskId": task_id})
    return task is not None and statuses().count(("queued",)) < waiting
