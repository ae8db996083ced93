"""The load run's second part: callers who hold on, while workers retire.

An ordinary route is requested throughout, and must never wait for over a second. The
server has the settings that the deployment page recommends, and the default limits.
"""

import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException, HTTPResponse

import sqlalchemy as sa

from tests.support.redis import redis_server
from tests.support.servers import serve
from tests.support.stalling import send_unread

from .load_app import Document
from .load_client import Caller

MAX_WAIT = 1
WORKERS = 4
RETIREMENT = ["--max-requests=500", "--max-requests-jitter=1000"]
OPTIONS = {"gthread": ["--threads=32", "--preload", *RETIREMENT], "gevent": RETIREMENT}
_LISTEN = "subscriptions/listen", {"notifications": {"toolsListChanged": True}}
_DOWNLOAD = "tools/call", {"name": "download"}


def subscribe(port, user, stop):
    """Hold a stream until the server ends it."""
    with (
        send_unread(port, user, *_LISTEN) as connection,
        closing(HTTPResponse(connection)) as response,
    ):
        response.begin()

        if "event-stream" not in response.headers["Content-Type"]:
            outcome = "streams refused"
        else:
            while response.readline() and not stop.is_set():
                pass

            outcome = "streams held to the end" if stop.is_set() else "streams ended"

    stop.wait(10)
    return outcome


def never_read(port, user, stop):
    """Ask for a megabyte, and leave it unread for longer than the server waits."""
    with send_unread(port, user, *_DOWNLOAD):
        stop.wait(15)

    return "replies left unread"


def list_huge_rows(port, user, stop):
    with closing(Caller(user, port)) as caller:
        _, error = caller.call("documents_list", {"limit": 60}, "output_too_large")

    stop.wait(0.5)
    return f"huge lists {error['code']}"


def repeat(action, port, user, delay, stop):
    outcomes = Counter()
    stop.wait(delay)

    while not stop.is_set():
        try:
            outcomes[action(port, user, stop)] += 1
        except (OSError, HTTPException):
            outcomes["connections lost"] += 1
            stop.wait(1)

    return outcomes


def probe(port, seconds):
    """Return how long each request for an ordinary route took, and how many failed."""
    waits, failures, until = [], 0, time.monotonic() + seconds

    while (started := time.monotonic()) < until:
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            try:
                connection.request("GET", "/state")
                failures += connection.getresponse().status != 200
            except (OSError, HTTPException):
                failures += 1

        waits.append(time.monotonic() - started)
        time.sleep(0.02)

    return waits, failures


def add_huge_rows(url):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        Document.metadata.create_all(connection)

        for _ in range(60):
            connection.execute(sa.insert(Document), {"text": "x" * 3_000_000})


def run(kind, url, seconds):
    """Print one server's figures, and return whether the site stayed available."""
    add_huge_rows(url)
    # One user alone wants more than the server's threads, and so do many together.
    users = ["greedy"] * 140 + [f"user{number}" for number in range(140)]
    callers = [(subscribe, user) for user in users]
    callers += [(never_read, user) for user in users[:-100]]
    callers += [(list_huge_rows, f"reader{number}") for number in range(2)]
    stop, retires = threading.Event(), kind in OPTIONS

    with ExitStack() as stack:
        uri = stack.enter_context(redis_server()).uri
        config = f"MCP_STORAGE_URI={uri!r}" + (
            "" if retires else ", MCP_MAX_STREAMS=16"
        )
        factory = f"tests.benchmarks.load_app:create_app({config})"
        env = {"BENCHMARK_DATABASE": url}
        options = {"workers": WORKERS, "options": OPTIONS[kind]} if retires else {}
        site = serve(factory, kind, env=env, **options)
        server = stack.enter_context(site)
        pool = stack.enter_context(ThreadPoolExecutor(len(callers)))
        stack.callback(stop.set)
        running = [
            pool.submit(repeat, action, server.port, user, index % 100 / 20, stop)
            for index, (action, user) in enumerate(callers)
        ]
        waits, failures = probe(server.port, seconds)
        retired = server.log().count("Worker exiting")

    outcomes = sum((each.result() for each in running), Counter())
    print(f"{kind}, site: {retired} workers retired, {dict(outcomes.most_common())}")
    print(
        f"  ordinary route: {len(waits)} requests, {failures} failed, median"
        f" {statistics.median(waits) * 1000:.0f} ms, slowest {max(waits) * 1000:.0f} ms"
    )

    if retires and not retired:
        print("  No worker retired. Run for longer.")

    return (retired > 0 or not retires) and not failures and max(waits) <= MAX_WAIT
