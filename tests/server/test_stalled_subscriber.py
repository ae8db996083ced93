"""A subscriber that never reads."""

import subprocess

import pytest

from tests.store.remote import Remote, serve_app
from tests.support.waiting import eventually

URIS = [f"note://{n}{'x' * 2000}" for n in range(30)]


def megabytes(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024


@pytest.mark.parametrize("kind", ["gthread", "gevent"])
def test_dropped_with_bounded_memory(tmp_path, redis, kind):
    """It loses its stream, and what it failed to read doesn't pile up."""
    with (
        serve_app(tmp_path, redis.uri, kind, MCP_MAX_STREAMS=1) as server,
        Remote([server], "ann") as deaf,
    ):

        def announce():
            with Remote([server], "bob") as client:
                client.do("touch", uris=URIS)

        def has_room():
            announce()
            sizes.append(megabytes(server.workers[0]))

            with Remote([server], "bob") as client:
                return client.request(
                    "subscriptions/listen", {"notifications": {}}
                ).streams

        deaf.listen(*URIS)
        announce()
        sizes = []
        assert not has_room()

        # 24 MB, which is several times what the sockets' buffers hold.
        for _ in range(400):
            announce()

        eventually(has_room, pause=0.5)
        assert max(sizes) - sizes[0] < 10
