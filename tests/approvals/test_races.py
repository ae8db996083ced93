"""Calls that race for one approval, and what a waiting one holds, on each database."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
import sqlalchemy as sa

from tests.collections.batching import open_batches
from tests.collections.blog import Post
from tests.support.servers import serve
from tests.support.wire import headers_for, message

from .office import Person, link_of, serve_office

CALLS = {
    "posts_create": {"data": {"title": "Once"}},
    "by_tool": {"id": 1},
    "by_route": {"id": 1},
}


@pytest.mark.integration
def test_one_of_racing_repeats_runs(site, database_url):
    """Racing first calls, too, share one link."""
    serve_office(open_batches(site))
    barrier, worker = threading.Barrier(4), "tests.approvals.office:create_worker()"

    def send(port, name):
        sent = message("tools/call", {"name": name, "arguments": CALLS[name]})
        headers = headers_for(sent) | {"Authorization": "Bearer 1"}
        headers["Accept"] = "application/json"

        with httpx2.Client(trust_env=False, timeout=60) as http:
            barrier.wait()
            url = f"http://127.0.0.1:{port}/mcp"
            return http.post(url, json=sent, headers=headers).json()["result"]

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        servers = [serve(worker, env={"DATABASE": database_url}) for _ in range(2)]
        ports = [stack.enter_context(each).port for each in servers] * 2

        for name in [*CALLS] * 3:
            [url] = set(map(link_of, pool.map(send, ports, [name] * 4)))
            Person(site.app).decide(url)
            errors = [
                result["_meta"]["questpie/error"]["code"]
                for result in pool.map(send, ports, [name] * 4)
                if result.get("isError")
            ]
            assert len(errors) == 3 and {*errors} <= {"conflict", "approval_required"}

    assert site.sql(sa.select(Post.views).where(Post.id == 1)) == [(5 + 6,)]
    assert len(site.sql(sa.select(Post.id).where(Post.title == "Once"))) == 3


def test_waiting_holds_nothing(site):
    """With one permit, the agent goes on, and others can write the shown row."""
    serve_office(open_batches(site), MCP_MAX_CONCURRENCY=1)

    for id in (1, 2):
        link_of(site.wire().call("posts_delete", {"id": id}))

    assert site.engine.pool.checkedout() == 0
    site.sql("UPDATE posts SET title = 'Free'")
    assert site.wire().value("posts_get", {"id": 1})["title"] == "Free"
