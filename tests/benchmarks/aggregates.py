"""What a grouped sum costs on PostgreSQL, beside the SQL that one would write by hand.

    tests/benchmarks/run aggregates [--rows 1000000]

It sums order lines by their order's customer's country, under a row rule on each of the
three tables. There are 5 lines to an order and 10 orders to a customer, and only keys
and foreign keys are indexed. The tool's figure is a whole ``tools/call`` request
through Flask's test client. Each is the fastest of 9, taking turns. Memory is Python's
peak during one call.

Exits with 1 if the tool takes over 1.5 times as long, or if memory grew.
"""

import argparse
import sys
import time

from tests.collections.shop import Base, serve_shop
from tests.collections.site import Site

from .paging import empty_database, peak_kib

SMALL = 10_000
REPEATS = 9
RULES = {
    "lines": {"quantity": {"lt": 5}},
    "orders": {"status": {"ne": "cancelled"}},
    "customers": {"last": {"ne": "Blocked"}},
}
ARGUMENTS = {
    "group_by": ["order.customer.country"],
    "measures": ["sum(price * quantity)"],
    "sort": ["-sum(price * quantity)"],
    "limit": 10,
}
BY_HAND = """
SELECT c.country, sum(l.price * l.quantity) AS total
FROM order_lines l
LEFT JOIN orders o ON o.id = l.order_id AND o.status != 'cancelled'
LEFT JOIN customers c ON c.id = o.customer_id AND c.last != 'Blocked'
WHERE l.quantity < 5
GROUP BY c.country ORDER BY total DESC, c.country LIMIT 10
"""
FILL = """
TRUNCATE customers, products CASCADE;
INSERT INTO products (id, name, price, stock, active) VALUES (1, 'Tea', 1, 1, true);
INSERT INTO customers (id, first, last, email, country)
SELECT n, 'A', CASE WHEN mod(n, 17) = 0 THEN 'Blocked' ELSE 'B' END, '', mod(n, 40)
FROM generate_series(1, {rows} / 50) n;
INSERT INTO orders (id, placed, status, customer_id)
SELECT n, now(), CAST(CASE WHEN mod(n, 9) = 0 THEN 'cancelled' ELSE 'open' END
    AS order_status), 1 + mod(n * 31, {rows} / 50)
FROM generate_series(1, {rows} / 5) n;
INSERT INTO order_lines (id, quantity, price, order_id, product_id)
SELECT n, 1 + mod(n / 3, 5), mod(n, 4999) / 100.0, 1 + mod(n / 5, {rows} / 5), 1
FROM generate_series(1, {rows}) n;
CREATE INDEX IF NOT EXISTS by_order ON order_lines (order_id);
CREATE INDEX IF NOT EXISTS by_customer ON orders (customer_id);
VACUUM ANALYZE
"""


def timed(function):
    began = time.perf_counter()
    function()
    return (time.perf_counter() - began) * 1000


def measure(site, wire, rows):
    """Print a line, and return the ratio of the times and the peak memory."""
    with site.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as db:
        for statement in FILL.format(rows=rows).split(";"):
            db.exec_driver_sql(statement)

    def tool():
        groups = wire.value("lines_aggregate", ARGUMENTS)["groups"]
        return [tuple(group.values()) for group in groups]

    def by_hand():
        return [(country, str(total)) for country, total in site.sql(BY_HAND)]

    assert tool() == by_hand()
    times = [(timed(tool), timed(by_hand)) for _ in range(REPEATS)]
    ours, theirs = map(min, zip(*times, strict=True))
    peak = peak_kib(tool)
    print(f"{rows:>9}{ours:9.1f}{theirs:9.1f}{ours / theirs:7.2f}{peak:7.0f}")
    return ours / theirs, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows

    with empty_database("postgresql") as url:
        site = Site(url)
        site.create(Base)
        rules = {name: {"access": lambda ctx, r=r: r} for name, r in RULES.items()}
        wire = serve_shop(site, rules)
        print("     rows  tool ms   SQL ms  ratio    KiB")
        _, small = measure(site, wire, SMALL)
        ratio, large = measure(site, wire, rows)
        site.engine.dispose()

    return ratio <= 1.5 and large <= 1.25 * small


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
