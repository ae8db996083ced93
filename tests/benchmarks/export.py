"""What an export from PostgreSQL costs, beside a hand-written streaming view.

    tests/benchmarks/run export [--rows 1000000]

Both write the same six columns as CSV, under the same row rule, and are read through
Flask's test client. The view uses a server-side cursor and the ``csv`` module. The
export's figure includes the tool call. CPU is this process's. Memory is the peak size
of a process that has done only one export. A tenth of the rows come first, twice.

Exits with 1 if the export takes over 1.5 times as long, if memory grew, or if its rows
differ from those of plain SQL.
"""

import argparse
import csv
import datetime as dt
import io
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal
from itertools import zip_longest
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryFile

import sqlalchemy as sa
from flask import Response
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tests.collections.site import Site

from .paging import empty_database

FIELDS = ["id", "customer", "note", "total", "issued", "paid"]
FILL = """
INSERT INTO invoices (id, owner_id, customer, note, total, issued, paid)
SELECT n, 1, 'Customer ' || mod(n, 5000),
    CASE WHEN mod(n, 4) > 0 THEN 'N' || md5(n::text) END,
    mod(n, 99991) / 100.0 - 50, DATE '2020-01-01' + mod(n, 2000), mod(n, 3) = 0
FROM generate_series({first}, {last}) n
"""


class Base(DeclarativeBase):
    pass


class Invoice(Base):
    __tablename__ = "invoices"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner_id: Mapped[int]
    customer: Mapped[str] = mapped_column(sa.String(80))
    note: Mapped[str | None] = mapped_column(sa.Text)
    total: Mapped[Decimal] = mapped_column(sa.Numeric(10, 2))
    issued: Mapped[dt.date]
    paid: Mapped[bool]


def serve(url):
    site = Site(url)
    mcp = site.serve(
        {"invoices": ["list", "export"]}, MCP_PUBLIC_URL="http://localhost/mcp"
    )
    rule = {"read": lambda ctx: {"owner_id": int(ctx.principal.id)}}
    mcp.collection("invoices", Invoice, access=rule, fields=FIELDS)
    own = sa.select(*(getattr(Invoice, name) for name in FIELDS))
    own = own.where(Invoice.owner_id == 1).order_by(Invoice.id)

    @site.app.get("/invoices.csv")
    def by_hand():
        def chunks():
            yield ",".join(FIELDS) + "\r\n"

            with site.sessions() as session:
                result = session.execute(own.execution_options(yield_per=5000))

                for rows in result.partitions():
                    csv.writer(text := io.StringIO()).writerows(rows)
                    yield text.getvalue()

        return Response(chunks(), mimetype="text/csv")

    return site


def download(site, url, file):
    """Write the view's file, or else the export's. Return the seconds and their CPU."""
    file.seek(0)
    began, cpu = time.perf_counter(), time.process_time()
    url = url or site.wire().value("invoices_export")["url"]

    with site.app.test_client().get(url) as response:
        file.writelines(response.response)

    file.truncate()
    return time.perf_counter() - began, time.process_time() - cpu


def peak_mib(url):
    with TemporaryFile() as file:
        download(serve(url), None, file)

    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def rows_of(file):
    file.seek(0)
    lines = (line.decode().removeprefix("\ufeff") for line in file)
    return ([*row[:-1], row[-1].lower()] for row in csv.reader(lines))


def measure(site, url, first, last, repeats):
    """Print a line, and return whether the time and the rows pass, and the memory."""
    with site.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as db:
        db.exec_driver_sql(FILL.format(first=first, last=last))
        db.exec_driver_sql("VACUUM ANALYZE invoices")

    with TemporaryFile() as exported, TemporaryFile() as written:
        times = [
            (*download(site, None, exported), *download(site, "/invoices.csv", written))
            for _ in range(repeats)
        ]
        pairs = zip_longest(rows_of(exported), rows_of(written))
        is_equal = sum(1 if a == b else -last for a, b in pairs) == last + 1

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        peak = pool.submit(peak_mib, url).result()

    ours, our_cpu, theirs, their_cpu = map(min, zip(*times, strict=True))
    print(
        f"{last:>9}{ours:10.2f}{theirs:8.2f}{ours / theirs:7.2f}"
        f"{our_cpu / their_cpu:11.2f}{peak:6.0f}{is_equal!s:>7}"
    )
    return is_equal and ours <= 1.5 * theirs, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows

    with empty_database("postgresql") as url:
        site = serve(url)
        site.create(Base)
        site.mcp.metadata.create_all(site.engine)
        print("     rows  export s  view s  ratio  CPU ratio   MiB  equal")
        _, small = measure(site, url, 1, rows // 10, repeats=2)
        passes, large = measure(site, url, rows // 10 + 1, rows, repeats=1)
        site.engine.dispose()

    return passes and large <= 1.1 * small


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
