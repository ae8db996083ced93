"""``search`` finds words, whatever their case and accents."""

import re
from pathlib import Path

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import ConfigurationError
from tests.data.shop import Base, Customer, open_shop, serve_shop
from tests.data.site import ids, walk

PEOPLE = [
    ("Luís", "Gonçalves"),
    ("LUIS", "Rojas"),
    ("Jose\u0301e", "O\u2019Neil"),
    ("Bjørn", "Strauß"),
    ("Łukasz", "Ærø"),
    ("ПЁТР", "Οδυσσέας"),
    ("Nguyễn", "山田太郎"),
    ("İpek", "50%_a.b[c]\\^-"),
    ("한국", "がっこう"),
]
FOUND = {
    "luis goncalves": [1],
    "  GONÇALVES\tLuís ": [1],
    "luis": [1, 2],
    "lui\u0301s roj": [2],
    "luis strauss": [],
    "josée o'neil": [3],
    "bjorn STRAUSS": [4],
    "bjørn strauß": [4],
    "lukasz aero": [5],
    "петр οδυσσεασ": [6],
    "nguyen 田太": [7],
    "ipek 50%_a.b[c]\\^-": [8],
    "한 がっ": [9],
    "하": [],
    50: [8],
    "l_is": [],
    "l.is": [],
    ".*": [],
    "(": [],
    "😀": [],
    " ": list(range(1, 10)),
}


def test_words(site):
    site.create(Base, *(Customer(first=a, last=b, email="") for a, b in PEOPLE))
    wire = serve_shop(site)
    found = {
        text: ids(wire.value("customers_list", {"search": text})) for text in FOUND
    }
    assert found == FOUND
    assert wire.value("customers_count", {"search": "luis"}) == {"count": 2}
    assert len(walk(wire, "customers_list", search="luis", limit=1)) == 2

    with site.context() as ctx:
        customers = ctx.collections.customers
        assert ids(customers.list({"id": {"gt": 1}}, search="luis")) == [2]
        assert customers.count(search="luis") == {"count": 2}
        assert customers.aggregate(search="luis")["groups"] == [{"count()": 2}]


def test_hidden_fields_are_not_searched(lite):
    """With none left, it is as if the collection had no search."""
    open_shop(lite, orders=5)

    def answers(**customers):
        wire = serve_shop(lite, {"customers": customers})
        return wire.tools(), wire.error("customers_list", {"search": "example"})

    hidden = {"email": {"read": lambda ctx: False}}
    assert answers(search=["email"], field_access=hidden) == answers(
        search=(), field_access=hidden
    )


def test_refused(lite):
    wire = serve_shop(open_shop(lite, orders=5))
    cursor = wire.value("customers_list", {"search": "a", "limit": 1})["nextCursor"]

    for arguments, expected in [
        ({"search": "a b c d e f g h i"}, "at most 8 words"),
        ({"search": "a" * 201}, "at most 200 characters"),
        ({"search": "a\x00"}, "NUL"),
        ({"search": {"a": 1}}, "search: Not a valid string"),
        ({"search": "e", "cursor": cursor}, "another listing"),
    ]:
        code, text = wire.error("customers_list", arguments)
        assert (code, expected in text) == ("invalid_input", True), text


@pytest.mark.parametrize(
    ("name", "expected"), [("id", "not stored as"), ("frist", "'first'")]
)
def test_only_text_fields_can_be_declared(lite, name, expected):
    serve_shop(lite, {"customers": {"search": [name]}})

    with pytest.raises(ConfigurationError, match=expected), lite.context() as ctx:
        ctx.collections.customers.count()


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_manuals_index_is_used(site):
    manual = (Path(__file__).parents[3] / "docs/queries.md").read_text("utf-8")
    wire = serve_shop(open_shop(site, orders=5), {"customers": {"search": ["last"]}})
    wire.tools()
    sent = []

    with site.engine.begin() as connection:
        connection.exec_driver_sql(re.search("```sql\n(.*?)```", manual, re.DOTALL)[1])

    sa.event.listen(
        site.engine, "before_cursor_execute", lambda *e: sent.append(e[2:4])
    )
    assert wire.value("customers_count", {"search": "goncalves"}) == {"count": 1}
    sql, parameters = sent[-1]

    with site.engine.begin() as connection:
        connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
        plan = connection.exec_driver_sql(f"EXPLAIN {sql}", parameters).scalars().all()

    assert "Bitmap Index Scan on customers_last_search" in "\n".join(plan)
