"""A period in a filter means all of it, and a group's key finds its rows."""

import datetime as dt
import enum
import operator
import random
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, column_property, relationship

from tests.collections.site import ids

UTC = dt.timezone.utc
PERIODS = ("year", "quarter", "month", "week", "day")


class Base(DeclarativeBase):
    pass


class Level(enum.Enum):
    low = 1
    high = 2


class Entry(Base):
    __tablename__ = "entries"
    id = sa.Column(sa.Integer, primary_key=True)
    at = sa.Column(sa.DateTime)
    zoned = sa.Column(sa.DateTime(timezone=True))
    universal = sa.Column(sa.DateTime, info={"mcp_utc": True})
    stamp = sa.Column(sa.TIMESTAMP)
    day = sa.Column(sa.Date)
    clock = sa.Column(sa.Time)
    span = sa.Column(sa.Interval)
    text = sa.Column(sa.String(20))
    flag = sa.Column(sa.Boolean)
    big = sa.Column(sa.BigInteger)
    single = sa.Column(sa.Float(24))
    double = sa.Column(sa.Double)
    rate = sa.Column(sa.Numeric(10, 2))
    hours = sa.Column(sa.Numeric(10, 2))
    level = sa.Column(sa.Enum(Level))
    token = sa.Column(sa.Uuid)
    data = sa.Column(sa.LargeBinary)
    parent_id = sa.Column(sa.ForeignKey("entries.id"))
    parent = relationship("Entry", remote_side=id)
    taxed = column_property(rate * Decimal("1.22"))

    @hybrid_property
    def amount(self):
        return self.rate * self.hours


FIELDS = [*(c.name for c in Entry.__table__.c), "taxed", "amount"]
DATED = ("at", "zoned", "universal", "stamp", "day", "parent.zoned")


def serve(site, rows, zone=None):
    site.create(Base, *rows)
    mcp = site.serve({"entries": ["list", "aggregate"]}, MCP_TIMEZONE=zone)
    relations = {"parent": "entries"}
    access = {"read": True}
    mcp.collection("entries", Entry, fields=FIELDS, relations=relations, access=access)
    return site.wire()


def around(first, last):
    """Rows 1 to 5: just before a period, at each end of it, just after, and NULL."""
    second = dt.timedelta(seconds=1)
    start = dt.datetime.fromisoformat(first)
    end = dt.datetime.fromisoformat(last) + dt.timedelta(1)
    times = (start - second, start, end - second, end)
    zone = ZoneInfo("Europe/Rome")
    rows = [
        Entry(at=at, day=at.date(), zoned=at.replace(tzinfo=zone).astimezone(UTC))
        for at in times
    ]
    return [*rows, Entry()]


@pytest.mark.parametrize(
    ("period", "first", "last"),
    [
        ("2025-03-30", "2025-03-30", "2025-03-30"),
        ("2026-W01", "2025-12-29", "2026-01-04"),
        ("2024-02", "2024-02-01", "2024-02-29"),
        ("2025-Q4", "2025-10-01", "2025-12-31"),
        (2025, "2025-01-01", "2025-12-31"),
    ],
)
def test_a_period_means_all_of_it(site, period, first, last):
    wire = serve(site, around(first, last), "Europe/Rome")
    expected = [
        (period, [2, 3]),
        ({"ne": period}, [1, 4, 5]),
        ({"lt": period}, [1]),
        ({"lte": period}, [1, 2, 3]),
        ({"gt": period}, [4]),
        ({"gte": period}, [2, 3, 4]),
        ({"in": [period, "1999-01-01", None]}, [2, 3, 5]),
        ({"notIn": [period, "1999"]}, [1, 4, 5]),
    ]

    def found(where):
        return ids(wire.value("entries_list", {"where": where, "columns": ["id"]}))

    for name in ("at", "zoned", "day"):
        assert [(test, found({name: test})) for test, _ in expected] == expected
        assert found({"NOT": {name: {"lte": period}}}) == [4, 5]


def test_the_last_period_and_the_longest_list(site):
    wire = serve(site, [Entry(at=dt.datetime(9999, 12, 31, 12)), Entry()])
    days = [f"{year}-12-31" for year in range(9900, 10_000)]

    for test, found in (
        ({"lte": "9999"}, [1]),
        ({"gt": "9999"}, []),
        ({"in": days}, [1]),
    ):
        assert ids(wire.value("entries_list", {"where": {"at": test}})) == found


def test_more_periods_than_sqlite_takes(lite):
    wire = serve(lite, [Entry(at=dt.datetime(2001, 1, 1))])
    lists = [range(start, start + 100) for start in range(2000, 3600, 100)]
    where = {"OR": [{"at": {"in": [f"{y}-01" for y in years]}} for years in lists]}
    code, text = wire.error("entries_list", {"where": where})
    assert (code, "Give fewer values" in text) == ("invalid_input", True)


def test_having_compares_whole_periods(site):
    wire = serve(site, around("2025-03-01", "2025-03-31"))

    def arguments(having):
        return {"group_by": ["month(at)"], "having": having}

    def months(having):
        groups = wire.value("entries_aggregate", arguments(having))["groups"]
        return [group["month(at)"] for group in groups]

    assert months({"month(at)": {"gte": "2025-03-01"}}) == ["2025-03", "2025-04"]
    assert months({"month(at)": {"lte": "2025-03-31"}}) == ["2025-02", "2025-03"]
    assert months({"month(at)": {"in": ["2025-Q1"]}}) == ["2025-02", "2025-03"]
    assert months({"month(at)": {"ne": "2025-3"}}) == ["2025-02", "2025-04", None]
    assert months({"month(at)": {"gt": 2024, "endsWith": "04"}}) == ["2025-04"]
    assert months({"max(at)": "2025-03-31"}) == ["2025-03"]

    for test in (
        {"gte": "2025-03-15"},
        "2025-03-01",
        "March",
        {"lt": "2025-03-01T12:00"},
    ):
        code, text = wire.error("entries_aggregate", arguments({"month(at)": test}))
        assert (code, "whole months" in text) == ("invalid_input", True)


def test_a_computed_decimal_keeps_its_places(site):
    rate, hours = Decimal("0.15"), Decimal("0.10")
    wire = serve(site, [Entry(rate=rate, hours=hours) for _ in range(100)])
    measures = ["sum(amount)", "avg(amount)", "max(amount)", "sum(taxed)"]
    (group,) = wire.value("entries_aggregate", {"measures": measures})["groups"]
    assert [*group.values()] == ["1.5000", "0.01500000", "0.0150", "18.3000"]
    (record,) = wire.value("entries_list", {"limit": 1})["docs"]
    assert (record["amount"], record["taxed"]) == ("0.0150", "0.1830")


#: Each zone, with days on which its clocks change. Some do so at midnight.
ZONES = {
    None: ["2025-03-30"],
    "Europe/Rome": ["2025-03-30", "2025-10-26", "1969-06-01", "2061-10-30"],
    "America/Sao_Paulo": ["2018-11-04", "2019-02-17"],
    "Australia/Lord_Howe": ["2025-04-06", "2025-10-05"],
}
CHOICES = {
    "clock": [dt.time(), dt.time(9, 30), dt.time(23, 59, 59)],
    "span": [dt.timedelta(seconds=-90), dt.timedelta(3)],
    "text": ["", "null", "2025", "a", "A", "é", '{"eq": 1}'],
    "flag": [True, False],
    "big": [0, -1, 2**53 + 1],
    "single": [0.1, 1234567.89, 1234568.5, 1e-7],
    "double": [0.1 + 0.2, 0.3, -1e300],
    # SQLite keeps the places that the column has no room for.
    "rate": [Decimal("0.1"), Decimal("0.124"), Decimal("0.12"), Decimal("0.3")],
    "hours": [Decimal(1), Decimal(3), Decimal("0.15")],
    "level": [*Level],
    "token": [uuid.UUID(int=1), uuid.UUID("a0000000-0000-4000-8000-00000000000a")],
    "data": [b"", b"\x00\xff"],
}


def generated_rows(rng, zone):
    """Rows within hours of a midnight that ends a period or changes the clocks."""
    days = [*ZONES[zone], "2025-01-01", "2025-04-01"]

    for id in range(1, 41):
        at = dt.datetime.fromisoformat(rng.choice(days))
        at += dt.timedelta(minutes=30 * rng.randint(-5, 5), seconds=-rng.randint(0, 1))
        utc = at.replace(tzinfo=ZoneInfo(zone or "UTC"), fold=rng.randint(0, 1))
        utc = utc.astimezone(UTC)
        naive = utc.replace(tzinfo=None)
        values = {name: rng.choice(choices) for name, choices in CHOICES.items()}
        values |= {"at": at, "day": at.date(), "zoned": utc, "universal": naive}
        values["stamp"] = naive if 1970 < naive.year < 2038 else None
        values["parent_id"] = rng.randrange(id) or None
        yield Entry(id=id, **{k: v for k, v in values.items() if rng.random() > 0.1})


@pytest.mark.parametrize("zone", ZONES)
def test_filtering_by_a_groups_key_gives_its_rows(site, zone):
    rng = random.Random(str(zone))
    wire = serve(site, generated_rows(rng, zone), zone)
    terms = [(f"{period}({name})", name) for name in DATED for period in PERIODS]
    terms += [(name, name) for name in (DATED if zone else FIELDS[1:])]
    # No two sets of rows are likely to agree in all of these.
    measures = ["count()", "sum(id)", "sum(id * id)"]
    totals = operator.itemgetter(*measures)

    for term, name in terms:
        arguments = {"group_by": [term], "measures": measures}
        groups = wire.value("entries_aggregate", arguments)["groups"]
        assert sum(group["count()"] for group in groups) == 40

        # Days are where a wrong offset would show, so a zone has all of them checked.
        is_whole = term[:3] == "day" if zone else name not in DATED

        for group in groups if is_whole else rng.sample(groups, 1 if zone else 2):
            where = {name: {"eq": group[term]}}
            arguments = {"where": where, "measures": measures}
            (found,) = wire.value("entries_aggregate", arguments)["groups"]
            assert totals(found) == totals(group), (term, where)
