"""What idle subscription streams cost the calls on one gevent worker.

For each store: time sequential calls over one connection, open the streams, time the
calls again, then change a resource that every stream watches and time the deliveries.
"""

import argparse
import http.client
import json
import resource
import selectors
import socket
import statistics
import subprocess
import time
from contextlib import ExitStack, closing

from flask_questpie_mcp import authenticated
from tests.support.apps import make_app
from tests.support.redis import redis_server
from tests.support.servers import serve
from tests.support.wire import headers_for, message

URI = "news://front"
KEEP_ALIVE_SECONDS = 5


def create_app(uri, streams):
    app, mcp = make_app(
        TESTING=False,
        MCP_STORAGE_URI=uri,
        MCP_MAX_STREAMS=streams,
        MCP_MAX_STREAMS_PER_PRINCIPAL=streams,
    )
    rules = {"access": authenticated, "scopes": False}
    mcp.resource(URI, name="front", **rules)(lambda args, ctx: "News.")
    mcp.tool("ping", **rules)(lambda args, ctx: "pong")
    mcp.tool("touch", **rules)(lambda args, ctx: mcp.resource_updated(URI))
    return app


def post(connection, user, method, params):
    sent = message(method, params)
    headers = {"Authorization": f"Bearer {user}", "Content-Type": "application/json"}
    body = json.dumps(sent).encode()
    connection.request("POST", "/mcp", body, headers_for(sent) | headers)


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))


def call(connection, name):
    """The milliseconds that a call takes."""
    started = time.perf_counter()
    post(connection, "caller", "tools/call", {"name": name})
    result = json.load(connection.getresponse())["result"]
    assert not result.get("isError"), result
    return (time.perf_counter() - started) * 1000


def time_calls(port, count, seconds):
    """At least ``count`` calls, for long enough to overlap a round of keep-alives."""
    times, until = [], time.monotonic() + seconds

    with connect(port) as connection:
        while len(times) < count or time.monotonic() < until:
            times.append(call(connection, "ping"))

    p99 = statistics.quantiles(times, n=100)[-1]
    return f"median {statistics.median(times):.2f} ms, p99 {p99:.2f} ms"


def await_on_all(streams: list[socket.socket], text: bytes):
    seen = dict.fromkeys(streams, b"")

    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream, selectors.EVENT_READ)

        until = time.monotonic() + 60

        while seen:
            assert time.monotonic() < until, f"{len(seen)} streams lack {text}."

            for key, _ in selector.select(1):
                stream = key.fileobj
                chunk = stream.recv(1 << 16)
                assert chunk, "A stream ended."
                seen[stream] += chunk

                if text in seen[stream]:
                    selector.unregister(stream)
                    del seen[stream]


def megabytes(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024


def measure(name, uri, count, calls):
    factory = f"tests.benchmarks.streams:create_app({uri!r}, {count})"
    options = [f"--worker-connections={count + 100}", "--log-level=warning"]

    with serve(factory, "gevent", options=options) as server, ExitStack() as stack:
        port, [pid] = server.port, server.workers
        time_calls(port, 200, 0)
        print(f"{name}\n  calls, no streams: {time_calls(port, calls, 0)}")
        before, streams = megabytes(pid), []

        for n in range(count):
            connection = stack.enter_context(connect(port))
            wanted = {"toolsListChanged": True, "resourceSubscriptions": [URI]}
            post(connection, n, "subscriptions/listen", {"notifications": wanted})
            await_on_all([connection.sock], b"subscriptions/acknowledged")
            streams.append(connection.sock)

        loaded = time_calls(port, calls, KEEP_ALIVE_SECONDS + 1)
        print(f"  calls, {count} streams: {loaded}")
        print(f"  worker memory: {before:.0f} MB, then {megabytes(pid):.0f} MB")

        with connect(port) as connection:
            started = time.perf_counter()
            call(connection, "touch")
            slowest = max(call(connection, "ping") for _ in range(10))

        await_on_all(streams, b"resources/updated")
        print(f"  one change reaches all in {time.perf_counter() - started:.2f} s")
        print(f"  slowest of 10 calls meanwhile: {slowest:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--calls", type=int, default=2000)
    args = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, args.streams + 512), hard))
    measure("memory://", "memory://", args.streams, args.calls)

    with redis_server() as redis:
        measure("redis://", redis.uri, args.streams, args.calls)


if __name__ == "__main__":
    main()
