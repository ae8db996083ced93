"""Groups and measures. ``test_generated_queries`` compares them with plain Python."""

import datetime as dt
import random
from decimal import Decimal

import marshmallow as ma
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from flask_questpie_mcp import Grant, Principal, ToolError, Workload
from tests.collections.filters.test_generated_queries import PERIODS
from tests.collections.shop import open_shop, serve_shop
from tests.support.apps import make_app


class Cents(sa.TypeDecorator):
    impl = sa.Integer
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and int(value * 100)

    def process_result_value(self, value, dialect):
        return value and Decimal(value).scaleb(-2)


class Base(orm.DeclarativeBase):
    pass


class Sale(Base):
    __tablename__ = "sale"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    day = orm.mapped_column(sa.Date)
    at = orm.mapped_column(sa.DateTime(timezone=True))
    stamp = orm.mapped_column(sa.TIMESTAMP, nullable=True)
    price = orm.mapped_column(sa.Numeric(14, 2))
    rate = orm.mapped_column(sa.Numeric(6, 4))
    units = orm.mapped_column(sa.Integer)
    big = orm.mapped_column(sa.BigInteger)
    ratio = orm.mapped_column(sa.Double)
    fee: orm.Mapped[Decimal | None] = orm.mapped_column(Cents)
    size = orm.mapped_column(sa.Enum("small", "large", name="size"))
    note = orm.mapped_column(sa.String(20))
    essay = orm.mapped_column(sa.Text)
    extra = orm.mapped_column(sa.JSON)


def serve(site, *rows, **options):
    site.create(Base, *rows)
    options = options or {"fields": [column.key for column in Sale.__table__.columns]}
    mcp = site.serve({"sales": ["list", "aggregate"]}, MCP_MAX_PAGE_SIZE=50)
    mcp.collection("sales", Sale, access=True, **options)
    return site.wire()


def table(wire, **arguments):
    groups = wire.value("sales_aggregate", arguments)["groups"]
    return [tuple(group.values()) for group in groups]


def test_periods(site):
    """They are in UTC, whatever the session's zone, also around each new year."""
    moments = [
        dt.datetime(year, 12, 28, hour, 59, 59) + dt.timedelta(days)
        for year, hour in [(2020, 23), (2022, 0), (2024, 23), (2026, 0)]
        for days in (*range(9), 93, 185)
    ]
    utc = dt.timezone.utc
    rows = (Sale(day=m.date(), at=m.replace(tzinfo=utc)) for m in moments)
    wire = serve(site, *rows)
    zones = {
        "postgresql": "SET TIME ZONE 'Asia/Tokyo'",
        "mariadb": "SET time_zone = '+09:00'",
    }

    with site.engine.begin() as connection:
        if site.kind == "mariadb":
            connection.exec_driver_sql("SET time_zone = '+00:00'")

        moment = "at AT TIME ZONE 'UTC'" if site.kind == "postgresql" else "at"
        connection.exec_driver_sql(f"UPDATE sale SET stamp = {moment}")

    if site.kind in zones:
        sa.event.listen(
            site.engine, "begin", lambda c: c.exec_driver_sql(zones[site.kind])
        )
    else:
        site.sql("UPDATE sale SET at = replace(at, '.000000', '.999999')")

    expected = [(*(name(m) for name in PERIODS.values()), 1) for m in moments]

    for field in ("day", "at", "stamp"):
        groups = [f"{period}({field})" for period in PERIODS]
        assert table(wire, group_by=groups, sort=groups[-1:], limit=50) == expected


def test_numbers(site):
    values = {"rate": Decimal("0.1234"), "units": 2**31 - 1, "big": 2**60, "ratio": 0.5}
    prices = [Decimal("0.10"), Decimal("0.20"), Decimal("12345678.91")]
    wire = serve(site, *(Sale(price=p, fee=p % 1, **values) for p in prices), Sale())
    expected = {
        "sum(price)": "12345679.21",
        "sum(price * rate)": "1523456.814514",
        "sum(price - rate)": "12345678.8398",
        "avg(price)": "4115226.403333",
        "min(price + units)": "2147483647.10",
        "max(fee)": "0.91",
        "max(units * units)": str((2**31 - 1) ** 2),
        "sum(big + id)": str(3 * 2**60 + 6),
        "avg(id)": 2.5,
        "sum(ratio * id)": 3.0,
        "sum(ratio * rate)": pytest.approx(0.1851),
        "count(price)": 3,
        "count(extra)": 0,
        "count_distinct(rate)": 1,
    }
    assert wire.value("sales_aggregate", {"measures": list(expected)}) == {
        "groups": [expected],
        "more": False,
    }
    small = {"where": {"id": {"lt": 3}}, "having": {"sum(price)": "0.30"}}
    assert table(wire, **small) == [(2,)]
    nothing = {"where": {"id": 0}, "measures": ["count()", "sum(price)", "avg(price)"]}
    assert table(wire, **nothing) == [(0, None, None)]


def test_beyond_64_bits(site):
    wire = serve(site, Sale(big=2**62), Sale(big=2**62))

    for term, value in [("sum(big)", 2**63), ("max(big * big)", 2**124)]:
        if site.kind == "sqlite":
            assert "64-bit" in wire.error("sales_aggregate", {"measures": [term]})[1]
        else:
            assert table(wire, measures=[term]) == [(str(value),)]


def test_order_and_limit(site):
    """NULL is last on every database, and the groups break ties."""
    sizes = [(None, 5), ("large", None), ("small", 5), ("small", None)]
    wire = serve(site, *(Sale(size=size, units=n, note=size) for size, n in sizes))
    small, large, null = ("small", 2), ("large", 1), (None, 1)
    assert table(wire, group_by=["size"]) == [small, large, null]
    assert table(wire, group_by=["size"], sort=["-size"]) == [large, small, null]
    assert table(wire, group_by=["size"], sort=["-max(units)"]) == [small, null, large]
    having = {"OR": [{"note": {"startsWith": "L"}}, {"count()": {"gt": 1}}]}
    assert table(wire, group_by=["note"], having=having) == [large, small]
    assert table(wire, group_by=["size"], having={"size": None}) == [null]

    for limit, more in [(2, True), (3, False), (10**6, False)]:
        result = wire.value("sales_aggregate", {"group_by": ["size"], "limit": limit})
        assert (len(result["groups"]), result["more"]) == (min(limit, 3), more)


def test_pages(site):
    """By default a page is full, and pages hold each group once, however many tie."""
    notes = [None, *(f"note {n:02}" for n in range(59))]
    keys = [(note, size) for note in notes for size in ("small", None)]
    shuffled = random.Random(0).sample(keys, len(keys))
    wire = serve(site, *(Sale(note=note, size=size) for note, size in shuffled))
    terms = {"group_by": ["note", "size"], "sort": ["-count()"]}
    pages = [wire.value("sales_aggregate", terms | {"offset": n}) for n in (0, 50, 100)]
    assert [page["more"] for page in pages] == [True, True, False]
    found = [(g["note"], g["size"]) for page in pages for g in page["groups"]]
    assert found == [*keys[2:], *keys[:2]]
    assert table(wire, **terms, limit=1, offset="2") == [("note 01", "small", 1)]
    assert table(wire, **terms, offset=120) == table(wire, offset=1) == []

    for offset in (-1, 10_001):
        error = wire.error("sales_aggregate", terms | {"offset": offset})
        assert "offset: Must be from 0 to 10000" in error[1]


def test_pages_of_long_texts(site):
    """MariaDB sorts text by its start alone, so these keys tie there."""
    essays = [f"{'a' * 2000}{n}" for n in range(30)]
    wire = serve(site, *(Sale(essay=essay) for essay in essays))
    terms = {"group_by": ["essay"], "sort": ["-count()"], "limit": 4}
    pages = [table(wire, **terms, offset=n) for n in range(0, 30, 4)]
    assert sorted(key for page in pages for key, _ in page) == sorted(essays)


def test_spellings(lite):
    """Keys are the terms as sent, which other arguments may spell differently."""
    wire = serve(lite, Sale(price=2, units=3, day=dt.date(2025, 3, 1)))
    arguments = {
        "group_by": "Month ( DAY )",
        "measures": '["SUM( Price*UNITS )", "count(*)", "COUNT(DISTINCT units)"]',
        "having": '{"sum(price * units)": {"gt": 5}, "month(day)": "2025-03"}',
        "sort": ["sum(price *units) DESC"],
    }
    assert table(wire, group_by=["year(day)"], having={"year(day)": 2025}) == [
        ("2025", 1)
    ]
    assert wire.value("sales_aggregate", arguments)["groups"] == [
        {
            "Month ( DAY )": "2025-03",
            "SUM( Price*UNITS )": "6.00",
            "count(*)": 1,
            "COUNT(DISTINCT units)": 1,
        }
    ]


def test_errors(lite):
    """Each names the term, and what is allowed."""
    wire = serve(lite)

    for argument, term, expected in [
        ("measures", "median(price)", "Unknown function. A measure is count()"),
        ("measures", "summ(price)", "Did you mean 'sum'?"),
        ("measures", "sum(prise)", "Did you mean 'price'?"),
        ("measures", "sum(price / units)", "no division"),
        ("measures", "sum(price) / count()", "no division"),
        ("measures", "sum(price * 2)", "two numeric fields"),
        ("measures", "sum(price * units * rate)", "two numeric fields"),
        ("measures", "sum(price) as total", "A measure is"),
        ("measures", "sum(max(price))", "A measure is"),
        ("measures", "sum()", "A measure is"),
        ("measures", "count", "A measure is"),
        ("measures", "month(day)", "Put it in 'group_by'"),
        ("measures", "sum(note)", "'note' is not stored as a plain number"),
        ("measures", "sum(fee)", "'fee' is not stored as a plain number"),
        ("measures", "max(size)", "'size' is not a number"),
        ("measures", "count_distinct(extra)", "can't be compared"),
        ("group_by", "extra", "can't be compared"),
        ("group_by", "hour(at)", "A group is a field, or year(f)"),
        ("group_by", "year(note)", "not stored as a date"),
        ("group_by", "count()", "Put it in 'measures'"),
        ("sort", "revenue", "Write out a measure"),
        ("sort", "price", "a term of 'group_by'"),
    ]:
        code, text = wire.error("sales_aggregate", {argument: [term]})
        assert code == "invalid_input"
        assert text.startswith(argument) and repr(term) in text and expected in text


def test_a_masked_field_is_unknown(lite):
    class Masked(ma.fields.Integer):
        def _serialize(self, value, *args, **kwargs):
            return 0

    def answers(**fields):
        schema = ma.Schema.from_dict({"id": ma.fields.Integer(), **fields})
        wire = serve(lite, schema=schema)
        return [
            wire.error("sales_aggregate", arguments)
            for name in ("units", "unit")
            for arguments in (
                {"group_by": [name]},
                {"measures": [f"count({name})"]},
                {"having": {f"sum({name})": 1}},
                {"sort": [f"max({name})"]},
            )
        ]

    assert answers(units=Masked()) == answers()


@pytest.mark.parametrize(
    "entry",
    [
        ["aggregate", "count", "get"],
        {"operations": {"aggregate": True, "list": lambda ctx: False}},
        {"operations": ["aggregate", "list"], "scopes": {"list": "admin"}},
    ],
)
def test_needs_list(lite, entry):
    serve_shop(lite, release={"orders": entry})
    scopes = ["collections:orders:read", "collections:lines:read"]
    client = lite.mcp.test_client(lite.app, Principal("1", scopes=scopes))
    names = [tool.name for tool in client.list_tools().tools]
    assert ("lines_aggregate" in names, "orders_aggregate" in names) == (True, False)


@pytest.mark.parametrize(("listing", "runs"), [("shop", True), ("admin", False)])
def test_a_workload_needs_the_capabilities_of_list(lite, listing, runs):
    policies = {
        "aggregate": {"capabilities": ["shop"]},
        "list": {"capabilities": [listing]},
    }
    entry = {"operations": list(policies), "workload": policies}
    serve_shop(open_shop(lite, orders=5), release={"orders": entry})
    workload = Workload(
        envelope="job",
        authorize=lambda request: Grant("job"),
        bind=lambda grant, tool: Principal("1"),
    )
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    message["params"] = {"name": "orders_aggregate"}
    reply = lite.mcp.workload_server(lite.app, workload).handle(message)
    assert ("groups" in reply.get("result", {}).get("structuredContent", {})) is runs


def test_another_bind(dispose_engines):
    """The model is only in the subquery, and still chooses the database."""
    app, mcp = make_app(database="sqlite://", SQLALCHEMY_BINDS={"logs": "sqlite://"})
    db = app.db

    class Visit(db.Model):
        __bind_key__ = "logs"
        id = db.Column(db.Integer, primary_key=True)

    mcp.collection("visits", Visit, fields=["id"], access=True)

    with app.test_request_context():
        db.create_all()
        db.session.add(Visit(id=7))

        for term, value in [("count()", 1), ("sum(id)", 7)]:
            result = mcp.context().collections.visits.aggregate(measures=[term])
            assert result["groups"] == [{term: value}]

        assert mcp.context().collections.visits.aggregate(offset=1)["groups"] == []


PIECES = [
    *(
        "sum",
        "avg",
        "min",
        "max",
        "count",
        "count_distinct",
        "month",
        "week",
        "distinct",
    ),
    *("price", "quantity", "order", "placed", "product", "name", "lines", "id", "."),
    *"()()*+-/, \t\n'\"`;%:?\\\x00\u0130",
    *("--", "/*", "MARKER", "MARKER()", "1", "select MARKER", "\ud83d", "(" * 400),
]
TERMS = [
    ["sum", "(", "price", "*", "quantity", ")"],
    ["month", "(", "order", ".", "placed", ")"],
    ["max", "(", "product", ".", "name", ")"],
    ["product", ".", "price"],
    ["count", "(", ")"],
]


def test_fuzzed_terms(lite):
    """A term is refused or runs, and none of its text is in the SQL."""
    serve_shop(open_shop(lite, orders=3))
    rng, accepted = random.Random(5), 0

    with lite.context() as ctx, lite.statements() as statements:
        for _ in range(3_000):
            pieces = list(rng.choice(TERMS))

            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(pieces) + 1)
                pieces[at : at + rng.randrange(2)] = rng.sample(
                    PIECES, rng.randrange(2)
                )

            term = "".join(pieces)
            name = rng.choice(["group_by", "measures", "sort", "having"])
            given = {term: {"isNull": False}} if name == "having" else [term]

            try:
                ctx.collections.lines.aggregate(**{name: given})
                accepted += 1
            except ToolError as e:
                assert e.code == "invalid_input", term
                assert e.message.startswith(name) and len(e.message) < 700, term

    assert 200 < accepted < 1_500
    assert not any(part in "".join(statements) for part in ("MARKER", "--", "/*", ";"))
