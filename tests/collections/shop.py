"""A shop with a few hundred orders, generated from a fixed seed."""

import datetime as dt
import random
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from flask_questpie_mcp import authenticated

from .site import ALL


class Base(DeclarativeBase):
    type_annotation_map = {str: sa.String(60), Decimal: sa.Numeric(10, 2)}


class Row(Base):
    __abstract__ = True
    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)


product_tags = sa.Table(
    "product_tags",
    Base.metadata,
    sa.Column("product_id", sa.ForeignKey("products.id"), primary_key=True),
    sa.Column("tag_id", sa.ForeignKey("tags.id"), primary_key=True),
)


class Customer(Row):
    __tablename__ = "customers"
    first: Mapped[str]
    last: Mapped[str]
    email: Mapped[str]
    country: Mapped[str | None]
    orders: Mapped[list["Order"]] = relationship(back_populates="customer")


class Category(Row):
    __tablename__ = "categories"
    name: Mapped[str]
    parent_id: Mapped[int | None] = mapped_column(sa.ForeignKey("categories.id"))
    parent: Mapped["Category | None"] = relationship(remote_side="Category.id")


class Tag(Row):
    __tablename__ = "tags"
    label: Mapped[str]


class Product(Row):
    __tablename__ = "products"
    name: Mapped[str]
    price: Mapped[Decimal]
    stock: Mapped[int]
    weight: Mapped[float | None] = mapped_column(sa.Double)
    active: Mapped[bool] = mapped_column(default=True)
    category_id: Mapped[int | None] = mapped_column(sa.ForeignKey("categories.id"))
    category: Mapped[Category | None] = relationship()
    lines: Mapped[list["Line"]] = relationship(back_populates="product")
    tags: Mapped[list[Tag]] = relationship(secondary=product_tags)


class Order(Row):
    __tablename__ = "orders"
    placed: Mapped[dt.datetime]
    status: Mapped[str] = mapped_column(
        sa.Enum("open", "shipped", "cancelled", name="order_status"), default="open"
    )
    customer_id: Mapped[int] = mapped_column(sa.ForeignKey("customers.id"))
    customer: Mapped[Customer] = relationship(back_populates="orders")
    lines: Mapped[list["Line"]] = relationship(back_populates="order")


class Line(Row):
    """One product on an order, at the price that was paid."""

    __tablename__ = "order_lines"
    quantity: Mapped[int]
    price: Mapped[Decimal]
    order_id: Mapped[int] = mapped_column(sa.ForeignKey("orders.id"))
    product_id: Mapped[int] = mapped_column(sa.ForeignKey("products.id"))
    order: Mapped[Order] = relationship(back_populates="lines")
    product: Mapped[Product] = relationship(back_populates="lines")


MODELS = {
    "customers": Customer,
    "categories": Category,
    "tags": Tag,
    "products": Product,
    "orders": Order,
    "lines": Line,
}
NAMES = {model: name for name, model in MODELS.items()}
SEARCH = {"customers": ["first", "last", "email"], "products": ["name"]}
CATEGORIES = [("Drinks", None), ("Kitchen", None), ("Tea", 1), ("Coffee", 1)]
CATEGORIES += [("Cups", 2), ("Kettles", 2)]


def shop_rows(orders=150):
    """Return each table's rows. Their keys count from 1."""
    rng = random.Random(7)
    people = [("Luís", "Gonçalves"), ("Bjørn", "Hansen"), ("Zoë", "Strauß")]
    people += [
        (first, last)
        for first in ("Ada", "Ben", "Cleo", "Dev", "Eva", "Luis")
        for last in ("Ito", "Khan", "Lund", "Moss", "Nowak")
    ]
    countries = ["Brazil", "Norway", "Germany", "Japan", None]
    customers = [
        {"first": first, "last": last, "email": f"c{n % 30}@example.com"}
        | {"country": countries[n % 5]}
        for n, (first, last) in enumerate(people)
    ]
    products = [
        {
            "name": f"{style} {CATEGORIES[category - 1][0]}",
            "price": Decimal(rng.randrange(199, 4999)).scaleb(-2),
            "stock": rng.randrange(40),
            "weight": rng.choice([None, 0.25, 0.1, 1.5]),
            "active": True,
            "category_id": None if (style, category) == ("Plain", 6) else category,
        }
        for style in ("Plain", "Crème", "Nordic", "Travel", "Royal", "Vintage", "Mini")
        for category in (3, 4, 5, 6)
    ]
    start = dt.datetime(2024, 10, 1)
    placed = [
        {
            "placed": start + dt.timedelta(hours=rng.randrange(24 * 400)),
            "status": rng.choice(["open", "cancelled", *["shipped"] * 6]),
            "customer_id": rng.randint(1, len(customers) - 3),
        }
        for _ in range(orders)
    ]
    lines = [
        {"order_id": order, "product_id": product, "quantity": rng.randint(1, 5)}
        | {"price": products[product - 1]["price"]}
        for order in range(1, orders + 1)
        for product in rng.sample(range(1, len(products) - 3), rng.randrange(5))
    ]
    return {
        Customer: customers,
        Category: [{"name": name, "parent_id": id} for name, id in CATEGORIES],
        Tag: [{"label": label} for label in ("sale", "gift", "new")],
        Product: products,
        product_tags: [{"product_id": n, "tag_id": 1 + n % 2} for n in range(1, 20, 3)],
        Order: placed,
        Line: lines,
    }


def open_shop(site, orders=150):
    site.create(Base)

    for model, rows in shop_rows(orders).items():
        site.sql(sa.insert(model).values(rows))

    return site


def serve_shop(site, changes=None, release=None, **config):
    """Declare every column and relationship. ``changes`` has options by collection."""
    released = dict.fromkeys(MODELS, (*ALL, "aggregate")) | (release or {})
    mcp = site.serve(released, **config)

    for name, model in MODELS.items():
        mapper = sa.inspect(model)
        fields = [column.key for column in mapper.local_table.columns]
        options = {
            "fields": fields,
            "writable": fields[1:],
            "access": authenticated,
            "search": SEARCH.get(name, ()),
            "relations": {r.key: NAMES[r.mapper.class_] for r in mapper.relationships},
        }
        mcp.collection(name, model, **options | (changes or {}).get(name, {}))

    return site.wire()
