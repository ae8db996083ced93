"""Apps with ``MCP_VIEWS``. The orders hold the values that are awkward to show."""

from datetime import datetime, timedelta
from decimal import Decimal

from flask_questpie_mcp import authenticated
from tests.support.apps import create_all, make_app

MARKUP = "<img src=x onerror=\"document.title='ran'\"></script><b>bold</b> &amp;"
LONG = "Leave it with the neighbour at number twelve if we are out. " * 12
COUNTRIES = ["Brazil", "Canada", "France", "Germany", "India", "Portugal", None]
#: The first integer that JavaScript would round.
HUGE = 2**53 + 1


def make_shop(**config):
    defaults = {
        "database": "sqlite://",
        "MCP_VIEWS": True,
        "MCP_COLLECTIONS": {"orders": ["list", "get", "count", "aggregate"]},
    }
    app, mcp = make_app(**defaults | config)
    db = app.db

    class Order(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        country = db.Column(db.String(40))
        placed_at = db.Column(db.DateTime)
        total = db.Column(db.Numeric(10, 2))
        paid = db.Column(db.Boolean)
        note = db.Column(db.Text)
        serial = db.Column(db.BigInteger)
        tags = db.Column(db.JSON)

    fields = Order.__table__.columns.keys()
    mcp.collection("orders", Order, fields=fields, access={"read": authenticated})

    with app.app_context():
        db.create_all()

        for n in range(1, 101):
            country = COUNTRIES[n % 7]
            total = Decimal(n * n * 37 % 9001 + n * 500) / 100
            order = Order(
                country=country,
                placed_at=datetime(2025, 1, 1, 9, 30) + timedelta(hours=n * 87),
                total=-round(total / 2, 2) if country == "India" else total,
                paid=n % 4 > 0,
                note={2: MARKUP, 3: LONG, 4: "x" * 300, 5: "Gift"}.get(n),
                serial=HUGE if n == 1 else n,
                tags={"gift": True, "via": ["web", "app"]} if n == 5 else None,
            )
            db.session.add(order)

        db.session.commit()

    return app, mcp


def make_sales(sales, **config):
    """An app with these rows, and the buyers 1 (Ann) and 2 (whose name is markup)."""
    app, mcp = make_app(
        database="sqlite://",
        MCP_VIEWS=True,
        MCP_COLLECTIONS=dict.fromkeys(
            ["sales", "buyers"], ("list", "get", "aggregate")
        ),
        **config,
    )
    db = app.db

    class Buyer(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        name = db.Column(db.Text)
        secret = db.Column(db.Text)
        sales = db.relationship("Sale", back_populates="buyer")

    class Sale(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        shop = db.Column(db.Text)
        item = db.Column(db.Text)
        day = db.Column(db.Date)
        amount = db.Column(db.Numeric(14, 2))
        year = db.Column(db.Integer)
        size = db.Column(db.Enum("small", "medium", "large"))
        buyer_id = db.Column(db.ForeignKey(Buyer.id))
        buyer = db.relationship(Buyer, back_populates="sales")

    mcp.collection(
        "buyers",
        Buyer,
        fields=["id", "name"],
        relations={"sales": "sales"},
        access=True,
    )
    mcp.collection(
        "sales",
        Sale,
        fields=Sale.__table__.columns.keys(),
        relations={"buyer": "buyers"},
        access=True,
    )

    buyers = Buyer(id=1, name="Ann"), Buyer(id=2, name=MARKUP)
    create_all(app, *buyers, *(Sale(**values) for values in sales))
    return app
