"""Generated paths, filters, searches and aggregates, under rules.

Each reply equals what plain Python makes of the rows that the caller can read, and
stays the same when all other data changes.
"""

import datetime as dt
import operator
import random
import unicodedata
from collections import defaultdict
from decimal import ROUND_HALF_UP, Decimal
from functools import reduce

import pytest
import sqlalchemy as sa

from tests.collections.shop import (
    MODELS,
    NAMES,
    SEARCH,
    Category,
    Customer,
    Line,
    Order,
    Product,
    Tag,
    open_shop,
    product_tags,
    serve_shop,
)
from tests.collections.site import walk
from tests.support.wire import text_of

#: Each collection's rule, in one of the forms that a rule can take, and its meaning.
RULES = {
    "customers": (
        {"id": {"notIn": [2, 5, 8, 9, 20]}},
        lambda r: r.id not in (2, 5, 8, 9, 20),
    ),
    "categories": (Category.id != 2, lambda r: r.id != 2),
    "tags": (Tag.id > 1, lambda r: r.id > 1),
    "products": (
        sa.text("products.id % :n > 0").bindparams(n=4) & (Product.id > 0),
        lambda r: r.id % 4,
    ),
    "orders": (Order.id % sa.bindparam("n", 3) > 0, lambda r: r.id % 3),
    "lines": ({"product.id": {"ne": 7}}, lambda r: r.product_id != 7),
}
HIDDEN_FIELDS = {"customers": "email", "products": "stock"}
TESTS = {"eq": operator.eq, "gt": operator.gt, "lte": operator.le}
PERIODS = {
    "year": lambda d: f"{d:%Y}",
    "quarter": lambda d: f"{d:%Y}-Q{(d.month + 2) // 3}",
    "month": lambda d: f"{d:%Y-%m}",
    "week": lambda d: f"{d:%G-W%V}",
    "day": lambda d: f"{d:%Y-%m-%d}",
}
ARITHMETIC = {"*": operator.mul, "+": operator.add, "-": operator.sub}


def serve(site):
    changes = {
        name: {"access": lambda ctx, r=rule: r} for name, (rule, _) in RULES.items()
    }

    for name, field in HIDDEN_FIELDS.items():
        changes[name]["field_access"] = {field: {"read": lambda ctx: False}}

    return serve_shop(site, changes)


def readable_world(site):
    """Return each collection's readable rows, as dicts that hold each other."""
    with site.sessions() as session:
        rows = {
            row: {c.key: getattr(row, c.key) for c in model.__table__.columns}
            for name, model in MODELS.items()
            for row in session.scalars(sa.select(model).order_by(model.id))
            if RULES[name][1](row)
        }
        world = defaultdict(list)

        for row, record in rows.items():
            world[name := NAMES[type(row)]].append(record)
            record.pop(HIDDEN_FIELDS.get(name), None)

            for each in sa.inspect(type(row)).relationships:
                far = getattr(row, each.key)
                many = each.uselist and [rows[r] for r in far if r in rows]
                record[each.key] = many if each.uselist else rows.get(far)

    return world


def paths_of(name, depth=3):
    """Yield each dotted name, with its Python type or its to-many collection."""
    mapper = sa.inspect(MODELS[name])

    for column in mapper.local_table.columns:
        if column.key != HIDDEN_FIELDS.get(name):
            is_enum = isinstance(column.type, sa.Enum)
            yield column.key, sa.Enum if is_enum else column.type.python_type

    for each in mapper.relationships if depth else ():
        far = NAMES[each.mapper.class_]

        if each.uselist:
            yield each.key, far
        else:
            yield from ((f"{each.key}.{p}", t) for p, t in paths_of(far, depth - 1))


def value_at(row, path):
    return reduce(lambda held, name: held and held[name], path.split("."), row)


def as_json(value):
    if isinstance(value, dt.datetime):
        return f"{value.isoformat()}+00:00"

    return str(value) if isinstance(value, Decimal) else value


def plain(text):
    return unicodedata.normalize("NFD", text).encode("ascii", "ignore").decode().lower()


class Generator:
    """Each method returns part of a call, and a function that evaluates it."""

    def __init__(self, world, seed):
        self.world, self.rng = world, random.Random(seed)

    def path(self, name, *types, depth=3):
        found = [path for path, held in paths_of(name, depth) if held in types]
        return self.rng.choice(found or ["id"])

    def where(self, name, level=1):
        rng, depth = self.rng, 3 if level == 1 else 1
        many = [
            (path, far)
            for path, far in paths_of(name, 2 if level == 1 else 1)
            if far in MODELS
        ]

        if level < 3 and many and rng.random() < 0.5:
            (path, far), how = rng.choice(many), rng.choice(["some", "none", "every"])
            inner, holds = self.where(far, level + 1)

            if how != "every" and rng.random() < 0.3:
                inner, holds = {}, lambda row: True

            join = {"some": any, "every": all, "none": lambda each: not any(each)}[how]
            return {path: {how: inner}}, lambda row: join(
                map(holds, value_at(row, path) or ())
            )

        if level < 3 and rng.random() < 0.3:
            (a, first), (b, second) = (self.where(name, level + 1) for _ in "ab")
            return {"NOT": [a, b]}, lambda row: not (first(row) or second(row))

        path = self.path(name, int, Decimal, dt.datetime, depth=depth)
        operand = value_at(rng.choice(self.world[name]), path)
        how = "eq" if operand is None else rng.choice([*TESTS, "ne"])

        def holds(row):
            if operand is None or how == "ne":
                return (value_at(row, path) == operand) is (how == "eq")

            return (v := value_at(row, path)) is not None and TESTS[how](v, operand)

        return {path: {how: as_json(operand)}}, holds

    def selection(self, name):
        """Return the arguments that choose rows, and those rows."""
        arguments, rows = {}, self.world[name]

        if self.rng.random() < 0.7:
            arguments["where"], holds = self.where(name)
            rows = list(filter(holds, rows))

        if name in SEARCH and self.rng.random() < 0.4:
            words = self.rng.sample(
                ["LUIS", "e", "creme", "an", "example", "zz", "o"], 2
            )
            arguments["search"] = " ".join(words)
            texts = lambda row: plain(" ".join(row.get(f, "") for f in SEARCH[name]))  # noqa: E731
            rows = [
                r
                for r in rows
                if all(w.lower() in texts(r).replace("bjrn", "bjorn") for w in words)
            ]

        return arguments, rows

    def group(self, name):
        if name in ("orders", "lines") and self.rng.random() < 0.4:
            path, how = self.path(name, dt.datetime), self.rng.choice(list(PERIODS))
            return (
                f"{how}({path})",
                lambda r: (v := value_at(r, path)) and PERIODS[how](v),
            )

        path = self.path(name, str, int, bool, sa.Enum, Decimal, dt.datetime)
        return path, lambda row: value_at(row, path)

    def measure(self, name):
        rng = self.rng
        how = rng.choice(["sum", "sum", "avg", "min", "max", "count", "count_distinct"])
        numeric = (
            (int, Decimal) if how in ("sum", "avg") else (int, Decimal, dt.datetime)
        )
        paths, sign = [self.path(name, *numeric)], "+"

        if rng.random() < 0.5:
            paths = [self.path(name, *rng.choice([(int,), (Decimal,)])) for _ in "ab"]
            sign = rng.choice(list(ARITHMETIC))

        def evaluate(rows):
            parts = ([value_at(row, path) for path in paths] for row in rows)
            values = [reduce(ARITHMETIC[sign], p) for p in parts if None not in p]

            if how.startswith("count"):
                return len(values if how == "count" else set(values))

            if not values:
                return None

            if how != "avg":
                return {"sum": sum, "min": min, "max": max}[how](values)

            mean = sum(values) / len(values)

            if isinstance(mean, float):
                return pytest.approx(mean)

            places = Decimal(1).scaleb(values[0].as_tuple().exponent - 4)
            return mean.quantize(places, ROUND_HALF_UP)

        return f"{how}({f' {sign} '.join(paths)})", evaluate

    def aggregate(self, name):
        arguments, rows = self.selection(name)
        groups = dict(self.group(name) for _ in range(self.rng.randrange(3)))
        measures = {"count()": len} | dict(self.measure(name) for _ in range(3))
        least = self.rng.randrange(3)
        members = defaultdict(list, {} if groups else {(): []})

        for row in rows:
            members[tuple(key(row) for key in groups.values())].append(row)

        expected = [
            dict(zip(groups, map(as_json, key), strict=True))
            | {term: as_json(evaluate(held)) for term, evaluate in measures.items()}
            for key, held in members.items()
            if len(held) >= least
        ]
        arguments |= {"group_by": list(groups), "measures": list(measures)}
        arguments |= {"having": {"count()": {"gte": least}}, "sort": ["-count()"]}
        return arguments | {"limit": 100}, expected

    def listing(self, name):
        arguments, rows = self.selection(name)
        order = self.path(name, int, Decimal, dt.datetime)
        columns = list({"id": 0, order: 0, self.path(name, str, bool, float): 0})
        expected = [{c: as_json(value_at(row, c)) for c in columns} for row in rows]
        return arguments | {"columns": columns, "sort": [order]}, expected


def random_names(count):
    names = ["lines", "lines", "orders", "products", "customers", "categories"]
    return random.Random(1).choices(names, k=count)


@pytest.fixture
def shop(site):
    return open_shop(site, orders=40)


def count_queries(statements):
    """Turning PostgreSQL's JIT off takes a statement too, which reads no table."""
    return sum(
        not (s.startswith("SELECT set_config(") and "FROM" not in s) for s in statements
    )


def test_aggregates_equal_python(shop):
    wire, generator = serve(shop), Generator(readable_world(shop), 1)
    total = 0

    for name in random_names(50):
        arguments, expected = generator.aggregate(name)

        with shop.statements() as statements:
            groups = wire.value(f"{name}_aggregate", arguments)["groups"]

        def key(group, terms=arguments["group_by"]):
            return repr([group[term] for term in terms])

        assert sorted(groups, key=key) == sorted(expected, key=key), arguments
        counts = [group["count()"] for group in groups]
        assert (counts, count_queries(statements)) == (sorted(counts, reverse=True), 1)
        total += len(groups)

    assert total > 100


def test_listings_equal_python(shop):
    wire, generator = serve(shop), Generator(readable_world(shop), 2)
    total = 0

    for name in random_names(30):
        arguments, expected = generator.listing(name)
        found = walk(wire, f"{name}_list", limit=25, **arguments)
        assert sorted(found, key=lambda r: r["id"]) == expected, arguments
        order = [r[arguments["sort"][0]] for r in found]
        order = [v if "T" in str(v) else Decimal(v) for v in order if v is not None]
        assert order == sorted(order)
        chosen = {k: arguments[k] for k in ("where", "search") if k in arguments}

        with shop.statements() as statements:
            assert wire.value(f"{name}_count", chosen) == {"count": len(expected)}
            wire.value(f"{name}_list", arguments)

        assert count_queries(statements) == 2
        total += len(found)

    assert total > 200


def change_hidden_data(site):
    """Change every hidden row and field, and add and remove some."""
    for statement in [
        sa.update(Customer).values(email="luis zz creme"),
        sa.update(Customer)
        .where(Customer.id.in_([2, 5, 8, 9, 20]))
        .values(first="Luis e an o", country="Peru"),
        sa.update(Category).where(Category.id == 2).values(name="x", parent_id=1),
        sa.update(Product).values(stock=Product.id),
        sa.update(Product)
        .where(Product.id % 4 == 0)
        .values(price=1, name="Creme e o", category_id=3),
        sa.update(Order)
        .where(Order.id % 3 == 0)
        .values(placed=dt.datetime(2020, 1, 1), status="open", customer_id=1),
        sa.delete(Line).where(Line.product_id == 7),
        sa.insert(Line).values(
            [
                {"order_id": n, "product_id": 7, "price": 5, "quantity": n}
                for n in range(1, 40)
            ]
        ),
        sa.delete(product_tags).where(product_tags.c.tag_id == 1),
        sa.insert(product_tags).values([(n, 1) for n in range(2, 28, 3)]),
    ]:
        site.sql(statement)


def test_hidden_data_changes_no_reply(shop):
    wire, generator = serve(shop), Generator(readable_world(shop), 3)
    calls = [
        ("lines_aggregate", {"measures": ["sum(product.stock)"]}),
        ("lines_aggregate", {"having": {"max(product.stock)": 3}}),
        ("orders_list", {"sort": ["customer.email"]}),
        ("orders_count", {"where": {"customer.email": {"contains": "zz"}}}),
    ]

    for name in random_names(20):
        calls.append((f"{name}_aggregate", generator.aggregate(name)[0]))
        calls.append((f"{name}_list", generator.listing(name)[0]))

    def replies():
        return [text_of(wire.call(*call)) for call in calls]

    before = replies()
    change_hidden_data(shop)
    assert replies() == before
    assert sum('"groups":[{' in each or '"docs":[{' in each for each in before) > 20
