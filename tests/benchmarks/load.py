"""Reads, writes, batches, tasks, sign-ins and faults of all kinds, from 50 principals.

Afterwards, the database is compared with what each caller was told, and the server
must have given back all that it took. A second part checks that the site stays
available while callers hold on to it and workers retire, and a third that one caller
can't affect the others.
"""

import argparse
import json
import sys
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from http.client import HTTPConnection
from pathlib import Path

import sqlalchemy as sa

from tests.support.databases import postgresql
from tests.support.servers import serve

from . import load_shares, load_site
from .load_client import Caller
from .load_memory import MALLOC_ARENA_MAX, MAX_GROWTH, WARM_UP

PRINCIPALS = [f"user{number}" for number in range(50)]
#: The default limits, for SQLAlchemy's default pool.
PROCESS_PERMITS, PRINCIPAL_PERMITS = 10, 8
_SETTLE_SECONDS = 3
_AT_WORK = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()
      AND backend_type = 'client backend' AND state <> 'idle'
"""


def open_connections(port):
    """How many connections from clients the server has not closed."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    established, close_wait = "01", "08"
    return sum(
        row[1].endswith(f":{port:04X}") and row[3] in (established, close_wait)
        for row in rows
    )


def get_json(server, path):
    """Request one of the app's ordinary views."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)

    try:
        connection.request("GET", path)
        return json.load(connection.getresponse())
    finally:
        connection.close()


def apply_load(server, callers, seconds, pause):
    """Return the memory figures after the warm-up, and at the end."""
    stop, memory = threading.Event(), []

    with ThreadPoolExecutor(len(callers)) as pool:
        running = [pool.submit(caller.work, stop, pause) for caller in callers]

        try:
            for share in (WARM_UP, 1 - WARM_UP):
                wait(running, seconds * share, FIRST_EXCEPTION)
                memory.append(get_json(server, "/memory"))
        finally:
            stop.set()

    for each in running:
        each.result()

    return memory


def all_at_once(server, names):
    """Whether calls by these principals can all hold their permits together."""
    arguments = {"key": " ".join(names), "size": len(names)}

    def gather(name):
        caller = Caller(name, server.port)

        try:
            return not caller.call("gather", arguments, "internal")[1]
        finally:
            caller.close()

    with ThreadPoolExecutor(len(names)) as pool:
        return all(pool.map(gather, names))


def audit(server, url, callers):
    """Count each kind of fault. All must be zero."""
    engine = sa.create_engine(url, poolclass=sa.NullPool)

    with engine.connect() as connection:
        at_work = connection.scalar(sa.text(_AT_WORK))
        rows = {r.marker: r for r in connection.execute(sa.text("SELECT * FROM note"))}

    told = {m: stored for caller in callers for m, stored in caller.stored.items()}
    texts = {m: text for caller in callers for m, text in caller.texts.items()}
    kept = {marker for marker, stored in told.items() if stored}
    counts = Counter(told.values())
    print(
        f"  rows: {counts[True]} must be stored, {counts[False]} must not be,"
        f" {counts[None]} may be; {len(rows)} are"
    )
    unclosed, state = open_connections(server.port), get_json(server, "/state")
    return {
        "acknowledged writes lost": len(kept - rows.keys()),
        "failed writes stored": sum(told.get(m, False) is False for m in rows),
        "rows with the wrong text": sum(
            row.text != texts.get(m, "") for m, row in rows.items()
        ),
        "rows with the wrong owner": sum(
            row.owner != m.split()[0] for m, row in rows.items()
        ),
        "unplanned errors logged": state["surprises"],
        "client connections open": unclosed,
        "pool connections lent": state["lent"],
        "database transactions open": at_work,
        "processes short of permits": int(
            not all_at_once(server, PRINCIPALS[:PROCESS_PERMITS])
        ),
        "principals short of permits": sum(
            not all_at_once(server, [name] * PRINCIPAL_PERMITS) for name in PRINCIPALS
        ),
    }


def run(kind, url, seconds, pause):
    """Print one server's figures, and return whether all held."""
    with serve(
        "tests.benchmarks.load_app:create_app()",
        kind,
        env={"BENCHMARK_DATABASE": url, "MALLOC_ARENA_MAX": MALLOC_ARENA_MAX},
        options=[] if kind == "granian" else ["--keep-alive=60", "--log-level=warning"],
    ) as server:
        callers = [Caller(name, server.port) for name in PRINCIPALS]
        warm, last = apply_load(server, callers, seconds, pause)
        outcomes = sum((caller.outcomes for caller in callers), Counter())
        print(f"{kind}: {dict(outcomes.most_common())}")

        for name, before in warm.items():
            after = last[name]
            print(f"  {name}: {before:.1f}, then {after:.1f} ({after - before:+.1f})")

        growth = last["resident MiB"] / warm["resident MiB"] - 1
        print(f"  resident memory grew by {growth:.1%}")
        # Work that outlived its deadline is still ending.
        time.sleep(_SETTLE_SECONDS)
        faults = audit(server, url, callers)

    for name, count in faults.items():
        print(f"  {name}: {count}")

    return growth < MAX_GROWTH and not any(faults.values())


def main():
    kinds, parts = ["gthread", "gevent"], ["faults", "site", "shares"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*kinds, "granian"], default=kinds)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seconds", type=float, default=300, help="for each run")
    parser.add_argument(
        "--pause", type=float, default=0.4, help="mean seconds between a caller's turns"
    )
    options = parser.parse_args()
    held = True

    with postgresql() as server:
        for kind in options.only:
            if "faults" in options.parts:
                with server.database() as url:
                    held &= run(kind, url, options.seconds, options.pause)

            if "site" in options.parts:
                with server.database() as url:
                    held &= load_site.run(kind, url, options.seconds)

            if "shares" in options.parts and kind in load_shares.OPTIONS:
                with server.database() as url:
                    held &= load_shares.run(kind, url, options.seconds)

    print("All held." if held else "FAILED")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
