"""Twenty jobs that a shop's staff would give an agent.

Each takes at most three calls and 10 KB of results, and equals plain SQL. A job's calls
use only its question and earlier replies. It returns its answer, if it has one.
"""

import json
from decimal import Decimal

import sqlalchemy as sa

from .shop import open_shop, serve_shop

JOBS = {}
REVENUE = "sum(price * quantity)"
SOLD = {"order.status": {"ne": "cancelled"}}
SALES = """FROM order_lines l JOIN orders o ON o.id = l.order_id
    JOIN products p ON p.id = l.product_id JOIN customers c ON c.id = o.customer_id
    LEFT JOIN categories k ON k.id = p.category_id WHERE o.status != 'cancelled'"""
TOTAL = "sum(l.price * l.quantity)"
#: What is stored, without the keys that the database chooses for new rows.
TABLES = [
    *(
        f"SELECT * FROM {name} ORDER BY 1, 2"
        for name in ("customers", "products", "product_tags")
    ),
    "SELECT placed, status, customer_id, product_id, quantity, price FROM orders o"
    " LEFT JOIN order_lines ON order_id = o.id ORDER BY 1, 2, 3, 4",
]


def job(*sql):
    """``sql`` is the query that gives the answer, or the statements that do the job."""
    return lambda function: JOBS.setdefault(function, sql)


class Agent:
    def __init__(self, wire):
        self.wire, self.calls, self.bytes = wire, 0, 0

    def call(self, tool, **arguments):
        result = self.wire.call(tool, arguments)
        assert not result.get("isError"), result
        self.calls += 1
        self.bytes += len(json.dumps(result))
        return result["structuredContent"]

    def rows(self, tool, **arguments):
        result = self.call(tool, **arguments)
        assert "limit" in arguments or not (
            result.get("more") or result.get("nextCursor")
        )
        return [tuple(row.values()) for row in result.get("docs", result.get("groups"))]

    def ids(self, name, **arguments):
        return [id for (id,) in self.rows(f"{name}_list", columns=["id"], **arguments)]

    def count(self, name, where):
        return self.call(f"{name}_count", where=where)["count"]

    def top(self, group_by, measure, limit, where=SOLD):
        terms = {"group_by": group_by, "measures": [measure], "sort": [f"-{measure}"]}
        return self.rows("lines_aggregate", where=where, limit=limit, **terms)

    def write(self, *steps):
        self.call("collections_write", steps=steps)


def step(collection, operation, **arguments):
    return {"collection": collection, "operation": operation, **arguments}


@job(f"SELECT p.name, {TOTAL} {SALES} GROUP BY 1 ORDER BY 2 DESC LIMIT 5")
def top_five_products_by_revenue(agent):
    return agent.top(["product.name"], REVENUE, 5)


@job(f"SELECT c.id, c.last, {TOTAL} {SALES} GROUP BY 1, 2 ORDER BY 3 DESC LIMIT 3")
def three_best_customers(agent):
    return agent.top(["order.customer.id", "order.customer.last"], REVENUE, 3)


@job(
    f"SELECT (SELECT name FROM categories WHERE id = k.parent_id), {TOTAL} {SALES}"
    " GROUP BY 1 ORDER BY 2 DESC"
)
def revenue_by_department(agent):
    return agent.top(["product.category.parent.name"], REVENUE, 10)


@job(
    f"SELECT p.name, sum(l.quantity) {SALES} AND c.country = 'Norway'"
    " AND k.name = 'Tea' GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3"
)
def best_selling_teas_in_norway(agent):
    where = {"order.customer.country": "Norway", "product.category.name": "Tea"}
    return agent.top(["product.name"], "sum(quantity)", 3, SOLD | where)


@job(
    f"SELECT substr(CAST(o.placed AS CHAR(30)), 1, 7), {TOTAL}, count(DISTINCT o.id)"
    f" {SALES} AND o.placed >= '2025-01-01' GROUP BY 1 ORDER BY 1"
)
def revenue_and_orders_by_month_this_year(agent):
    return agent.rows(
        "lines_aggregate",
        where=SOLD | {"order.placed": {"gte": "2025-01-01"}},
        group_by=["month(order.placed)"],
        measures=[REVENUE, "count_distinct(order_id)"],
    )


@job(
    "SELECT substr(CAST(placed AS CHAR(30)), 1, 7), count(*) FROM orders"
    " WHERE status = 'cancelled' GROUP BY 1 HAVING count(*) > 1 ORDER BY 1"
)
def months_with_several_cancellations(agent):
    return agent.rows(
        "orders_aggregate",
        where={"status": "cancelled"},
        group_by=["month(placed)"],
        having={"count()": {"gt": 1}},
    )


@job(
    "SELECT k.name, sum(p.price * p.stock) FROM products p JOIN categories k"
    " ON k.id = p.category_id GROUP BY 1 ORDER BY 1"
)
def value_of_the_stock_by_category(agent):
    return agent.rows(
        "products_aggregate",
        where={"category_id": {"isNull": False}},
        group_by=["category.name"],
        measures=["sum(price * stock)"],
    )


@job(
    "SELECT name FROM products WHERE id NOT IN (SELECT product_id FROM order_lines)"
    " ORDER BY id"
)
def products_never_sold(agent):
    return agent.rows("products_list", where={"lines": {"none": {}}}, columns=["name"])


@job(
    "SELECT email FROM customers WHERE id IN (SELECT customer_id FROM orders"
    " GROUP BY 1 HAVING max(placed) < '2025-08-01') ORDER BY id"
)
def customers_who_stopped_ordering(agent):
    orders = {"some": {}, "none": {"placed": {"gte": "2025-08-01"}}}
    return agent.rows("customers_list", where={"orders": orders}, columns=["email"])


@job(
    "SELECT email, id FROM customers WHERE email IN"
    " (SELECT email FROM customers GROUP BY 1 HAVING count(*) > 1) ORDER BY 1, 2"
)
def customers_who_share_an_email(agent):
    having = {"count()": {"gt": 1}}
    shared = agent.rows("customers_aggregate", group_by=["email"], having=having)
    where = {"email": {"in": [email for email, _ in shared]}}
    return agent.rows(
        "customers_list", where=where, columns=["email", "id"], sort=["email"]
    )


@job(f"SELECT o.id, {TOTAL} {SALES} AND c.last = 'Gonçalves' GROUP BY 1 ORDER BY 1")
def what_luis_goncalves_spent_on_each_order(agent):
    [id] = agent.ids("customers", search="luis goncalves")
    where = SOLD | {"order.customer_id": id}
    return agent.rows(
        "lines_aggregate", where=where, group_by=["order_id"], measures=[REVENUE]
    )


@job(
    f"SELECT o.id, c.last, p.name, l.quantity {SALES} AND o.status = 'open'"
    " AND c.country = 'Japan' ORDER BY o.placed, l.id"
)
def packing_list_for_japan(agent):
    return agent.rows(
        "lines_list",
        where={"order.status": "open", "order.customer.country": "Japan"},
        columns=["order_id", "order.customer.last", "product.name", "quantity"],
        sort=["order.placed"],
    )


@job(
    f"SELECT p.name, count(*) {SALES} AND p.name != 'Royal Tea' AND o.id IN"
    " (SELECT order_id FROM order_lines JOIN products ON products.id = product_id"
    " WHERE name = 'Royal Tea') GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3"
)
def most_often_bought_with_royal_tea(agent):
    where = {
        "order.lines": {"some": {"product.name": "Royal Tea"}},
        "product.name": {"ne": "Royal Tea"},
    }
    return agent.top(["product.name"], "count()", 3, SOLD | where)


@job(
    "SELECT name, stock FROM products WHERE stock < 25 AND id IN (SELECT product_id"
    " FROM product_tags JOIN tags ON id = tag_id WHERE label = 'sale') ORDER BY 2, id"
)
def sale_products_that_are_running_low(agent):
    where = {"stock": {"lt": 25}, "tags": {"some": {"label": "sale"}}}
    return agent.rows(
        "products_list", where=where, columns=["name", "stock"], sort=["stock"]
    )


@job(
    "UPDATE products SET price = 9.99"
    " WHERE category_id = (SELECT id FROM categories WHERE name = 'Tea')"
)
def reprice_all_tea(agent):
    where = {"category.name": "Tea"}
    chosen = {"where": where, "expected_count": agent.count("products", where)}
    agent.write(step("products", "update", data={"price": "9.99"}, **chosen))


@job(
    "UPDATE products SET price = price + 1"
    " WHERE category_id = (SELECT id FROM categories WHERE name = 'Cups')"
)
def raise_the_price_of_cups_by_one(agent):
    cups = agent.rows(
        "products_list", where={"category.name": "Cups"}, columns=["id", "price"]
    )
    agent.write(
        *(
            step("products", "update", id=id, data={"price": str(Decimal(price) + 1)})
            for id, price in cups
        )
    )


@job(
    "DELETE FROM orders WHERE status = 'shipped'"
    " AND id NOT IN (SELECT order_id FROM order_lines)"
)
def delete_shipped_orders_that_have_no_lines(agent):
    where = {"status": "shipped", "lines": {"none": {}}}
    count = agent.count("orders", where)
    agent.write(step("orders", "delete", where=where, expected_count=count))


@job(
    "INSERT INTO orders (id, placed, status, customer_id) SELECT 151,"
    " '2025-12-01 09:30:00.000000', 'open', id FROM customers WHERE last = 'Strauß'",
    "INSERT INTO order_lines (id, quantity, price, order_id, product_id)"
    " SELECT (SELECT max(id) FROM order_lines) + row_number() OVER (ORDER BY id),"
    " 2, price, 151, id FROM products WHERE name LIKE 'Crème%'",
)
def order_two_of_each_creme_product_for_zoe_strauss(agent):
    [customer] = agent.ids("customers", search="Zoe Strauss")
    products = agent.rows("products_list", search="creme", columns=["id", "price"])
    order = {"customer_id": customer, "placed": "2025-12-01T09:30:00Z"}
    line = {"order_id": {"step": 0}, "quantity": 2}
    agent.write(
        step("orders", "create", data=order),
        *(
            step("lines", "create", data=line | {"product_id": id, "price": price})
            for id, price in products
        ),
    )


@job(
    "INSERT INTO product_tags SELECT p.id, t.id FROM products p, tags t"
    " WHERE t.label = 'new' AND p.name LIKE 'Nordic%'"
)
def tag_the_nordic_range_as_new(agent):
    tags = agent.ids("tags", where={"label": "new"})
    products = agent.ids("products", search="nordic")
    link = {"relation": "tags", "ids": tags}
    agent.write(*(step("products", "link", id=id, **link) for id in products))


@job(
    "UPDATE orders SET customer_id = 31 WHERE customer_id = 1",
    "DELETE FROM customers WHERE id = 1",
)
def merge_the_customers_of_one_email_into_the_newer(agent):
    old, new = agent.ids("customers", where={"email": "c0@example.com"})
    where = {"customer_id": old}
    chosen = {"where": where, "expected_count": agent.count("orders", where)}
    agent.write(
        step("orders", "update", data={"customer_id": new}, **chosen),
        step("customers", "delete", id=old),
    )


def comparable(rows):
    """SQL gives decimals as floats on SQLite, and sums as decimals on MariaDB."""

    def cell(value):
        try:
            return round(float(value), 2)
        except (TypeError, ValueError):
            return value

    return [tuple(map(cell, row)) for row in rows]


def stored_after(site, *statements):
    """Return what the tables would hold after these statements, and undo them."""
    with site.engine.connect() as connection:
        for statement in statements:
            connection.execute(sa.text(statement))

        return [comparable(connection.execute(sa.text(each))) for each in TABLES]


def test_jobs(site):
    linkable = {"products": {"linkable": {"tags": True}}}
    wire = serve_shop(open_shop(site), linkable, MCP_BATCH_WRITES=True)
    assert len(JOBS) == 20

    for run, sql in JOBS.items():
        agent = Agent(wire)

        if sql[0].startswith("SELECT"):
            expected = comparable(site.sql(*sql))
            assert comparable(run(agent)) == expected != [], run.__name__
        else:
            before, expected = stored_after(site), stored_after(site, *sql)
            run(agent)
            assert stored_after(site) == expected != before, run.__name__

        assert agent.calls <= 3 and agent.bytes <= 10_000, run.__name__
