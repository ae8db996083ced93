"""An app with ``MCP_VIEWS``, whose orders hold the values that are awkward to show."""

from datetime import datetime, timedelta
from decimal import Decimal

from flask_sqlalchemy import SQLAlchemy

from flask_questpie_mcp import authenticated
from tests.support.apps import make_app

MARKUP = "<img src=x onerror=\"document.title='ran'\"></script><b>bold</b> &amp;"
LONG = "Leave it with the neighbour at number twelve if we are out. " * 12
COUNTRIES = ["Brazil", "Canada", "France", "Germany", "India", "Portugal", None]
#: The first integer that JavaScript would round.
HUGE = 2**53 + 1


def make_shop(**config):
    defaults = {
        "SQLALCHEMY_DATABASE_URI": "sqlite://",
        "MCP_VIEWS": True,
        "MCP_COLLECTIONS": {"orders": ["list", "get", "count", "aggregate"]},
    }
    app, mcp = make_app(**defaults | config)
    db = SQLAlchemy(app)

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
