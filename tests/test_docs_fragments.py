"""The fragments of access.md, queries.md and batches.md, each in an app that fits it.

A page's fragments are unpacked whole, so a new one fails here until it has a test.
"""

import json
import re
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import Principal, authenticated
from tests.support.apps import create_all, make_app
from tests.support.wire import Wire

from .test_docs import FENCE, ROOT, prose_of

pytestmark = pytest.mark.usefixtures("dispose_engines")

USERS = {
    "ann": SimpleNamespace(id=1, role="author", shop_id=1),
    "bob": SimpleNamespace(id=2, role="editor", shop_id=None),
}


def fragments(page, language):
    blocks = FENCE.finditer((ROOT / "docs" / page).read_text("utf-8"))
    return [block["code"] for block in blocks if block["language"] == language]


@pytest.fixture
def serve(tmp_path):
    """Makes an app that releases these collections' operations."""

    def make(**release):
        app, mcp = make_app(
            database=f"sqlite:///{tmp_path}/db",
            MCP_COLLECTIONS=release,
            MCP_BATCH_WRITES=True,
        )
        mcp.user_loader(lambda principal: USERS[principal.id])
        return app, mcp, app.db

    return make


def run(fragment, omitted="", **names):
    """Run a fragment with ``omitted`` in place of its ``...``, and return its names."""
    exec(fragment.replace("...,", omitted), names)
    return names


def ids(wire, collection, arguments=None):
    return [row["id"] for row in wire.value(f"{collection}_list", arguments)["docs"]]


def test_rule_for_each_action(serve):
    """Users read what is published or theirs, update their own, and editors delete."""
    posts, _, _, _ = fragments("access.md", "py")
    app, mcp, db = serve(posts=["list", "create", "update", "delete"])

    class Post(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        status = db.Column(db.String(20))
        author_id = db.Column(db.Integer)

    omitted = 'fields=["id", "status"], writable=["status"], assign=own,'
    run(posts, omitted, mcp=mcp, Post=Post, authenticated=authenticated)
    create_all(app, *(Post(status=s, author_id=2) for s in ("published", "draft")))
    ann, bob, draft = Wire(app, "ann"), Wire(app, "bob"), {"data": {"status": "draft"}}
    assert ann.value("posts_create", draft)["id"] == 3
    assert (ids(ann, "posts"), ids(bob, "posts")) == ([1, 3], [1, 2])
    assert ann.error("posts_update", {"id": 1} | draft)[0] == "access_denied"
    assert ann.error("posts_update", {"id": 2} | draft)[0] == "not_found"
    assert bob.value("posts_update", {"id": 1} | draft)["status"] == "draft"
    assert ann.error("posts_delete", {"id": 3})[0] == "access_denied"
    assert bob.value("posts_delete", {"id": 2})["deleted"]


@pytest.mark.parametrize(
    ("claims", "seen"),
    [({"org": "acme"}, [1, 2, 3]), ({}, [1, 2]), ({"org": {"ne": "acme"}}, None)],
)
def test_filter_through_relationships(serve, claims, seen):
    """A task is public, the team's or the organisation's. A claim is no operator."""
    _, readable, _, _ = fragments("access.md", "py")
    app, mcp, db = serve(tasks=["list"])

    class Member(db.Model):
        team_id = db.Column(db.ForeignKey("team.id"), primary_key=True)
        user_id = db.Column(db.Integer, primary_key=True)

    class Team(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        org = db.Column(db.String(20))
        members = db.relationship(Member)

    class Task(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        public = db.Column(db.Boolean, default=False)
        team_id = db.Column(db.ForeignKey("team.id"))
        team = db.relationship(Team)

    mcp.collection("tasks", Task, fields=["id"], access=run(readable)["readable"])
    mcp.token_loader(lambda id: Principal(id, scopes=False, claims=claims))
    create_all(
        app,
        Task(id=1, public=True),
        Task(id=2, team=Team(members=[Member(user_id=1)])),
        Task(id=3, team=Team(org="acme")),
        Task(id=4, team=Team(org="globex", members=[Member(user_id=2)])),
        Task(id=5, team=Team()),
    )
    ann = Wire(app, "ann")
    assert (ids(ann, "tasks") if ann.tools() else None) == seen


def test_sql_condition(serve):
    """It compares two columns, and admits nothing for a user who has no shop."""
    _, _, in_stock, _ = fragments("access.md", "py")
    app, mcp, db = serve(products=["list"])

    class Product(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        shop_id = db.Column(db.Integer)
        stock = db.Column(db.Integer, default=2)
        reserved = db.Column(db.Integer)

    rule = run(in_stock, Product=Product)["in_stock"]
    mcp.collection("products", Product, fields=["id"], access=rule)
    rows = [(1, 1), (1, 2), (2, 0), (None, 0)]
    create_all(app, *(Product(shop_id=shop, reserved=n) for shop, n in rows))
    assert ids(Wire(app, "ann"), "products") == [1]
    assert ids(Wire(app, "bob"), "products") == []


def test_collection_for_a_foreign_key(serve):
    """An unreleased collection lets callers set a key that refers to it."""
    _, _, _, countries = fragments("access.md", "py")
    app, mcp, db = serve(cities=["get", "create"])

    class Country(db.Model):
        id = db.Column(db.Integer, primary_key=True)

    class City(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        country_id = db.Column(db.ForeignKey("country.id"))

    key = ["country_id"]
    mcp.collection("cities", City, fields=["id", *key], writable=key, access=True)
    run(countries, mcp=mcp, Country=Country)
    create_all(app, Country(id=1))
    ann = Wire(app, "ann")
    assert ann.value("cities_create", {"data": {"country_id": 1}})["country_id"] == 1
    assert ann.error("cities_create", {"data": {"country_id": 2}})[0] == "invalid_input"


@pytest.fixture
def library(serve):
    app, mcp, db = serve(books=["list", "aggregate"], authors=["list"], awards=["list"])

    class Award(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        author_id = db.Column(db.ForeignKey("author.id"))

    class Book(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        year = db.Column(db.Integer)
        author_id = db.Column(db.ForeignKey("author.id"))

    class Author(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        name = db.Column(db.String(40))
        books = db.relationship(Book, backref="author")
        awards = db.relationship(Award)

    for name, model, fields, relations in [
        ("awards", Award, ["id"], {}),
        ("books", Book, ["id", "year"], {"author": "authors"}),
        ("authors", Author, ["id", "name"], {"books": "books", "awards": "awards"}),
    ]:
        mcp.collection(name, model, fields=fields, relations=relations, access=True)

    [index] = fragments("queries.md", "py")
    run(index, db=db, Book=Book)
    austen = [Book(id=year, year=year) for year in (1794, 1811, 1813)]
    eliot = [Book(id=year, year=year) for year in (1859, 1871)]
    create_all(
        app,
        Author(id=1, name="Jane Austen", books=austen),
        Author(id=2, name="George Eliot", books=eliot),
        Author(id=3, name="Pearl Buck", books=[Book(year=1931)], awards=[Award()]),
    )
    return app


def test_queries(library):
    """The page's calls filter by a path and by related rows, and group by a path."""
    typical, related, grouped = map(json.loads, fragments("queries.md", "json"))
    ann = Wire(library, "ann")
    assert ids(ann, "books", typical) == [1813, 1811]
    assert ids(ann, "authors", related) == [2]
    assert ann.value("books_aggregate", grouped)["groups"] == [
        {"author.name": "Jane Austen", "count()": 3, "max(year)": 1813},
        {"author.name": "George Eliot", "count()": 2, "max(year)": 1871},
        {"author.name": "Pearl Buck", "count()": 1, "max(year)": 1931},
    ]


def test_index_for_paging(library):
    """A later page is read through the page's index."""
    ann, page, sent = Wire(library, "ann"), {"sort": ["year"], "limit": 2}, []
    cursor = ann.value("books_list", page)["nextCursor"]

    with library.app_context():
        engine = library.db.engine

    sa.event.listen(engine, "before_cursor_execute", lambda *e: sent.append(e[2:4]))
    assert ids(ann, "books", page | {"cursor": cursor}) == [1813, 1859]
    sql, parameters = next(each for each in sent if "FROM book" in each[0])

    with engine.connect() as connection:
        plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", parameters).all()

    assert "books_by_year" in str(plan)


@pytest.fixture
def shop(serve):
    app, mcp, db = serve(orders=["create", "update"], lines=["list", "create"])
    labelled = db.Table(
        "labelled",
        db.Column("order_id", db.ForeignKey("order.id")),
        db.Column("label_id", db.ForeignKey("label.id")),
    )

    class Label(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        name = db.Column(db.String(20))

    class Order(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        customer = db.Column(db.String(20))
        labels = db.relationship(Label, secondary=labelled)

    class Line(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        order_id = db.Column(db.ForeignKey("order.id"))
        quantity = db.Column(db.Integer)

    [orders] = fragments("batches.md", "py")
    omitted = 'fields=["id", "customer"], writable=["customer"], access=True,'
    run(orders, omitted, mcp=mcp, Order=Order)
    line = ["order_id", "quantity"]
    mcp.collection("lines", Line, fields=["id", *line], writable=line, access=True)
    mcp.collection("labels", Label, fields=["id"], access={"read": True})
    labels = Label(id=1, name="urgent"), Label(id=2, name="paid")
    create_all(app, Order(id=6), Line(id=30), *labels)
    return app


def test_batch(shop):
    """The page's call gives the page's result, and the line is the new order's."""
    [steps] = map(json.loads, fragments("batches.md", "json"))
    shown = re.search(r'`(\{"results".*?)`', prose_of(ROOT / "docs/batches.md"))[1]
    ann = Wire(shop, "ann")
    assert ann.value("collections_write", steps) == json.loads(shown)
    assert ids(ann, "lines", {"where": {"order_id": 7, "quantity": 2}}) == [31]


def test_linkable(shop):
    """Any label but ``paid`` can be linked."""
    step = {"collection": "orders", "operation": "link", "id": 6, "relation": "labels"}
    ann = Wire(shop, "ann")
    ann.value("collections_write", {"steps": [step | {"ids": [1]}]})
    code, _ = ann.error("collections_write", {"steps": [step | {"ids": [2]}]})
    assert code == "access_denied"

    with shop.app_context():
        links = shop.db.session.execute(sa.text("SELECT * FROM labelled")).all()

    assert links == [(6, 1)]
