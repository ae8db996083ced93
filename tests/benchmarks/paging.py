"""What a page costs, early and late in a large table, on each database.

    tests/benchmarks/run paging [--rows 1000000] [sqlite] [postgresql] [mariadb]

Each figure is the fastest of 200 whole ``tools/call`` requests through Flask's test
client, first and late pages taking turns. A busy machine would add the same wait to
both and so flatter an average. The late page starts 95% of the way through, by a cursor
that the tool itself gave. Memory is Python's peak during one call for it.

Exits with 1 if a late page costs over twice the first, or if memory grew.
"""

import argparse
import datetime as dt
import sys
import tempfile
import time
import tracemalloc
from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tests.collections.site import Site
from tests.support import databases
from tests.support.wire import headers_for, message

SMALL = 10_000
PAGE = 50
REPEATS = 200
SORTS = ["id", "-created", "score", "-score", "bucket"]
START = dt.datetime(2020, 1, 1)


class Base(DeclarativeBase):
    pass


class Event(Base):
    __tablename__ = "events"
    __table_args__ = tuple(
        sa.Index(f"by_{name}", name, "id") for name in ("created", "score", "bucket")
    )
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    title: Mapped[str] = mapped_column(sa.String(20))
    hidden: Mapped[bool]
    #: Nearly unique; null in a tenth of the rows; one of only four values.
    created: Mapped[dt.datetime]
    score: Mapped[int | None]
    bucket: Mapped[int]


def event(id):
    return {
        "id": id,
        "title": f"Event {id}",
        "hidden": id % 7 == 0,
        "created": START + dt.timedelta(seconds=id * 7919 % 900_001),
        "score": None if id % 10 == 0 else id * 31 % 50_000,
        "bucket": id % 4,
    }


def fill(site, first, last):
    with site.engine.begin() as connection:
        for start in range(first, last + 1, 20_000):
            ids = range(start, min(start + 20_000, last + 1))
            connection.execute(sa.insert(Event), [event(id) for id in ids])

    site.sql("ANALYZE TABLE events" if site.kind == "mariadb" else "ANALYZE")


def late_cursor(site, sort, rows):
    """The cursor after a late row. A rule hides all before it, to spare the walk."""
    column = getattr(Event, sort.lstrip("-"))
    order = [column.desc(), Event.id.desc()] if sort[0] == "-" else [column, Event.id]
    late = site.sql(
        sa.select(Event.id).order_by(*order).offset(rows * 19 // 20).limit(2)
    )
    serve(site, lambda ctx: Event.id.in_([id for (id,) in late]))
    return site.wire().value("events_list", {"sort": [sort], "limit": 1})["nextCursor"]


def serve(site, rule):
    fields = ["id", "title", "created", "score", "bucket"]
    site.serve(["events"]).collection("events", Event, fields=fields, access=rule)


def caller(site, **arguments):
    sent = message("tools/call", {"name": "events_list", "arguments": arguments})
    client, headers = site.app.test_client(), headers_for(sent)

    def call():
        began = time.perf_counter()
        response = client.post("/mcp", json=sent, headers=headers)
        taken = time.perf_counter() - began
        assert len(response.json["result"]["structuredContent"]["docs"]) == PAGE
        return taken * 1000

    return call


def peak_kib(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1024


def measure(site, sort, rows):
    cursor = late_cursor(site, sort, rows)
    serve(site, lambda ctx: ~Event.hidden)
    first = caller(site, sort=[sort], limit=PAGE)
    late = caller(site, sort=[sort], limit=PAGE, cursor=cursor)
    times = [(first(), late()) for _ in range(REPEATS)]
    return *map(min, zip(*times, strict=True)), peak_kib(late)


@contextmanager
def empty_database(kind):
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/events.sqlite"
    else:
        with getattr(databases, kind)() as server, server.database() as url:
            yield url


def run(kind, rows):
    """Print a line for each sort, and give whether all kept to the claims."""
    passed = True

    with empty_database(kind) as url:
        site = Site(url)
        site.create(Base)
        fill(site, 1, SMALL)
        small = {sort: measure(site, sort, SMALL)[2] for sort in SORTS}
        fill(site, SMALL + 1, rows)

        for sort in SORTS:
            first, late, peak = measure(site, sort, rows)
            passed &= late <= 2 * first and peak <= 1.25 * small[sort]
            print(
                f"{kind:<11}{sort:<10}{first:9.2f}{late:9.2f}{late / first:7.2f}"
                f"{small[sort]:11.0f}{peak:11.0f}",
                flush=True,
            )

        site.engine.dispose()

    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    kinds = databases.KINDS
    parser.add_argument("kinds", nargs="*", default=kinds, help=", ".join(kinds))
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    print("database   sort       first ms  late ms  ratio  KiB small  KiB large")
    return all([run(kind, options.rows) for kind in options.kinds])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
