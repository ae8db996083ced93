"""Real workers on Redis, while workers and Redis fail."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from flask_questpie_mcp.store.redis import LEASE_SECONDS
from tests.support.waiting import eventually

from .remote import Remote, serve_app

ONE_EACH = {"MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 1}


def code_of(server, token, tool="worker"):
    with Remote([server], token) as client:
        return client.call(tool).code()


def journal(files, user):
    """Each event, with the worker that it happened in."""
    lines = (files / f"{user}.journal").read_text().splitlines()
    return [(event, int(pid)) for event, pid in map(str.split, lines)]


def leases(redis):
    """When each lease runs out."""
    with redis.client() as client:
        keys = client.keys("*:permits:*")
        return [at for k in keys for _, at in client.zrange(k, 0, -1, withscores=True)]


def test_limit_across_four_workers(tmp_path, redis):
    """With four workers, a principal never has more calls running than its limit."""
    config = {"MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 2}
    codes = set()

    # A sync worker has one call at a time, so only the store can refuse any.
    with (
        serve_app(
            tmp_path, redis.uri, "sync", workers=4, options=["--preload"], **config
        ) as server,
        ThreadPoolExecutor(8) as pool,
    ):

        def all_took_part():
            codes.update(
                pool.map(lambda _: code_of(server, "ann", "brief"), range(100))
            )
            return {pid for _, pid in journal(tmp_path, "ann")} == set(server.workers)

        eventually(all_took_part)

    steps = [1 if event == "start" else -1 for event, _ in journal(tmp_path, "ann")]
    assert max(accumulate(steps)) == 2
    assert codes == {None, "busy"}
    assert leases(redis) == []


def test_killed_worker(tmp_path, redis):
    """A killed worker's permit comes back within 15 seconds."""
    options = ["--preload"]

    with (
        serve_app(
            tmp_path, redis.uri, workers=2, options=options, **ONE_EACH
        ) as server,
        Remote([server], "ann") as client,
    ):
        pid = client.hold().pid
        assert pid in server.workers
        os.kill(pid, signal.SIGKILL)
        killed = time.monotonic()
        assert code_of(server, "ann") == "busy"
        assert code_of(server, "bob") is None
        eventually(lambda: code_of(server, "ann") is None, pause=0.25)
        assert time.monotonic() - killed < 15


def test_timed_out_calls_keep_their_leases(tmp_path, redis):
    """Work past its deadline keeps its permit past a lease's term, until it ends.

    One of the calls is on a gevent worker, and never lets another greenlet run.
    """
    with (
        serve_app(tmp_path, redis.uri, "gthread", **ONE_EACH) as threads,
        serve_app(tmp_path, redis.uri, "gevent", **ONE_EACH) as greenlets,
        Remote([threads], "ann") as ann,
        Remote([greenlets], "bob") as bob,
        ThreadPoolExecutor(1) as pool,
    ):
        assert code_of(threads, "ann") is code_of(greenlets, "bob") is None
        assert ann.call("stubborn").code() == "timeout"
        blocked = pool.submit(bob.call, "stubborn", yields=False)

        try:
            eventually((tmp_path / "bob.journal").exists)
            lapsed = max(leases(redis)) + LEASE_SECONDS * 1000

            def outlived_a_term():
                assert code_of(threads, "ann") == code_of(threads, "bob") == "busy"
                return min(leases(redis)) > lapsed

            eventually(outlived_a_term, pause=0.25)
        finally:
            for user in ("ann", "bob"):
                (tmp_path / f"{user}.released").touch()

        assert blocked.result().code() == "timeout"
        eventually(
            lambda: code_of(threads, "ann") is code_of(threads, "bob") is None, 5
        )


@pytest.mark.parametrize("kind", ["gthread", "gevent-preload"])
def test_redis_goes_and_comes_back(tmp_path, redis, kind):
    """With Redis stopped or frozen calls are soon ``busy``, and service resumes."""
    with (
        serve_app(tmp_path, redis.uri, kind, **ONE_EACH) as server,
        Remote([server], "old") as legacy,
        Remote([server], "ann") as modern,
        ThreadPoolExecutor(6) as pool,
    ):

        def attempt(client):
            started = time.monotonic()
            return client.call("worker").code(), time.monotonic() - started

        legacy.initialize()
        legacy.do("worker")
        stream = modern.listen("note://1", "note://2")

        faults = [(redis.stop, redis.start), (redis.freeze, redis.thaw)]

        for earlier, (fail, mend) in enumerate(faults):
            fail()

            for _ in range(3):
                codes, times = zip(
                    *pool.map(attempt, [legacy, modern] * 3), strict=True
                )
                assert set(codes) == {"busy"}
                assert max(times) < 2

            eventually(lambda n=earlier: server.log().count("Lost the messages") > n)
            mend()
            eventually(lambda: attempt(modern)[0] is attempt(legacy)[0] is None, 8)
            # A change may have been missed, so everything is announced as changed.
            uris = [stream.next()["params"]["uri"] for _ in range(2)]
            assert uris == ["note://1", "note://2"]

        modern.do("touch", uris=["note://2"])
        assert stream.next()["params"]["uri"] == "note://2"


def test_running_work_outlasts_a_restart(tmp_path, redis):
    """A call goes on while Redis restarts, and is counted again afterwards."""
    with (
        serve_app(tmp_path, redis.uri, **ONE_EACH) as server,
        Remote([server], "ann") as client,
    ):
        call = client.hold()
        redis.stop()
        redis.start()
        eventually(lambda: leases(redis))
        assert eventually(lambda: code_of(server, "bob") is None)
        assert code_of(server, "ann") == "busy"
        redis.freeze()
        (tmp_path / "ann.released").touch()
        assert call.text() == "released"
        redis.thaw()
        eventually(lambda: code_of(server, "ann") is None, 8)


def test_answer_during_a_gap(tmp_path, redis):
    """An answer sent while the asking worker can't hear Redis still reaches it."""
    with (
        serve_app(tmp_path, redis.uri) as server,
        Remote([server], "ann") as client,
        redis.client() as operator,
    ):
        client.initialize()
        call = client.call("introduce")
        question = call.next()
        # Taking the right away closes the worker's subscription, and keeps it closed.
        operator.execute_command("ACL", "SETUSER", "default", "-subscribe")
        assert operator.client_kill_filter(_type="pubsub") == 1
        assert client.answer(question, "Zoë") == 202
        operator.execute_command("ACL", "SETUSER", "default", "+subscribe")
        client.answer(call.next(), "Ng")
        assert call.text() == "Zoë Ng"
        assert operator.keys("*answer*") == []
