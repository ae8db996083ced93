"""Every ordinary column type, both ways."""

import datetime as dt
import enum
import json
import uuid
from decimal import Decimal

import jsonschema
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tests.collections.site import ids, walk


class Base(DeclarativeBase):
    pass


class Priority(enum.Enum):
    low = 1
    high = 2


class Cents(sa.TypeDecorator):
    impl, cache_ok = sa.Integer, True

    def process_bind_param(self, value, dialect):
        return None if value is None else int(value * 100)

    def process_result_value(self, value, dialect):
        return None if value is None else Decimal(value).scaleb(-2)


class Aware(sa.TypeDecorator):
    impl, cache_ok = sa.DateTime, True

    def process_bind_param(self, value, dialect):
        assert value is None or value.tzinfo is not None
        return value and value.astimezone(dt.timezone.utc).replace(tzinfo=None)

    def process_result_value(self, value, dialect):
        return value and value.replace(tzinfo=dt.timezone.utc)


class Encoded(sa.TypeDecorator):
    impl, cache_ok, python_type = sa.Text, True, dict

    def process_bind_param(self, value, dialect):
        return value and json.dumps(value)

    def process_result_value(self, value, dialect):
        return value and json.loads(value)


class Sample(Base):
    __tablename__ = "samples"
    id: Mapped[int] = mapped_column(primary_key=True)
    small = mapped_column(sa.SmallInteger)
    whole = mapped_column("Whole Number", sa.Integer)
    big = mapped_column(sa.BigInteger)
    single = mapped_column(sa.Float)
    double = mapped_column(sa.Double)
    price = mapped_column(sa.Numeric(8, 2))
    flag = mapped_column(sa.Boolean)
    short = mapped_column(sa.String(5))
    long = mapped_column(sa.Text)
    naive = mapped_column(sa.DateTime)
    zoned = mapped_column(sa.DateTime(timezone=True))
    day = mapped_column(sa.Date)
    clock = mapped_column(sa.Time)
    span = mapped_column(sa.Interval)
    token = mapped_column(sa.Uuid)
    token_text = mapped_column(sa.Uuid(as_uuid=False))
    blob = mapped_column(sa.LargeBinary)
    priority = mapped_column(sa.Enum(Priority))
    colour = mapped_column(sa.Enum("red", "blue", native_enum=False))
    anything = mapped_column(sa.JSON)
    mapping: Mapped[dict[str, int] | None] = mapped_column(sa.JSON)
    cents: Mapped[Decimal | None] = mapped_column(Cents)
    aware = mapped_column(Aware)
    encoded = mapped_column(Encoded)
    from_zero = mapped_column(sa.Integer)

    @hybrid_property
    def from_one(self):
        return self.from_zero + 1

    @from_one.setter
    def from_one(self, value):
        self.from_zero = value and value - 1


ONE, TWO = (f"{n}0000000-0000-4000-8000-00000000000{n}" for n in (1, 2))
MOMENTS = ["2026-03-01T08:00:00+00:00", "2026-03-01T09:00:00+00:00"]
#: Two values of each field, the lesser first.
VALUES = {
    "small": [-32768, 32767],
    "whole": [-(2**31), 2**31 - 1],
    "big": [2**53, str(2**63 - 1)],
    "single": [0.1, 1.7],
    "double": [0.1 + 0.2, 1e300],
    "price": ["-0.10", "999999.99"],
    "flag": [False, True],
    "short": ["123", "é😀ß"],
    "long": ['{"eq": 1}', "{null\n'; --"],
    "naive": MOMENTS,
    "zoned": MOMENTS,
    "day": ["1999-12-31", "2026-03-01"],
    "clock": ["08:30:00", "23:59:59"],
    "span": [-90.0, 86400.0 * 400],
    "token": [ONE, TWO],
    "token_text": [ONE, TWO],
    "blob": ["AP8=", "aGk="],
    "priority": [1, 2],
    "colour": ["red", "blue"],
    "anything": ["text", {"docs": [1, None], "isError": True}],
    "mapping": [{}, {"a": 1}],
    "cents": ["0.10", "12.34"],
    "aware": MOMENTS,
    "encoded": [{"a": 1}, {"b": [2]}],
    "from_one": [5, 6],
}
NO_OPERANDS = {"anything", "mapping", "encoded"}


def serve(site):
    site.create(Base)
    return site.collection(
        "samples", Sample, fields=["id", *VALUES], writable=list(VALUES), access=True
    )


def test_both_ways(site):
    """What is written fits the schema, comes back, is found, sorts and is cleared."""
    wire = serve(site)
    schema = wire.tools()["samples_create"]["inputSchema"]

    for name, (less, more) in VALUES.items():
        site.sql(sa.delete(Sample))
        made = []

        for value in (more, less, more):
            jsonschema.validate({"data": {name: value}}, schema)
            record = wire.value("samples_create", {"data": {name: value}})
            assert record[name] == value, name
            made.append(record["id"])

        if name not in NO_OPERANDS:
            where = {name: {"eq": less, "in": [less]}}
            assert ids(wire.value("samples_list", {"where": where})) == [made[1]], name

        if name not in NO_OPERANDS | {"blob"}:
            found = walk(wire, "samples_list", sort=[name], columns=[name], limit=1)
            assert [record[name] for record in found] == [less, more, more], name

        wire.value("samples_update", {"id": made[0], "clear": [name]})
        assert ids(wire.value("samples_list", {"where": {name: None}})) == [made[0]]


def test_spellings(site):
    """A value as models send it is stored as the clean value is."""
    wire = serve(site)

    for name, sent, stored in [
        ("whole", "8", 8),
        ("whole", 2.0, 2),
        ("big", 2**60, str(2**60)),
        ("price", 1.5, "1.50"),
        ("flag", "true", True),
        ("short", "null", "null"),
        ("naive", "2026-03-01T10:00:00+02:00", MOMENTS[0]),
        ("naive", "2026-03-01 08:00", MOMENTS[0]),
        ("zoned", "2026-03-01T10:00:00+02:00", MOMENTS[0]),
        ("zoned", "2026-03-01T08:00:00", MOMENTS[0]),
        ("aware", "2026-03-01T08:00:00Z", MOMENTS[0]),
        ("clock", "08:30", "08:30:00"),
        ("blob", "-_8=", "+/8="),
        ("blob", "data:text/plain;base64,aGk=", "aGk="),
        ("priority", "high", 2),
        ("mapping", '{"a": 1}', {"a": 1}),
        ("anything", '{"a": 1}', {"a": 1}),
        ("anything", " [1]", [1]),
        ("anything", "plain words", "plain words"),
        ("anything", "12", "12"),
    ]:
        record = wire.value("samples_create", {"data": {name: sent}})
        assert record[name] == stored, (name, sent)


def test_limits(site):
    """What a column can't hold is refused on every database, and breaks no filter."""
    wire = serve(site)

    for name, value in [
        ("small", 32768),
        ("whole", 2**31),
        ("whole", 1.9),
        ("whole", True),
        ("big", 2**63),
        ("double", "nan"),
        ("price", "0.001"),
        ("price", "1000000"),
        ("price", "1e900"),
        ("price", "NaN"),
        ("short", "sixsix"),
        ("long", "a\x00b"),
        ("naive", "0001-01-01T00:00:00+02:00"),
        ("day", "tomorrow"),
        ("clock", "08:30:00+02:00"),
        ("span", 1e20),
        ("token", "12"),
        ("blob", "not base64!"),
        ("blob", "hello world"),
        ("priority", 3),
        ("colour", "green"),
        ("anything", {"a": "\x00"}),
        ("mapping", [1]),
    ]:
        code, text = wire.error("samples_create", {"data": {name: value}})
        assert (code, text.split(":")[0]) == ("invalid_input", f"data.{name}")
        result = wire.call("samples_count", {"where": {name: value}})

        if result.get("isError"):
            assert result["_meta"]["questpie/error"]["code"] == "invalid_input"

    assert site.sql("SELECT count(*) FROM samples") == [(0,)]
    assert wire.error("samples_get", {"id": 2**40})[0] == "not_found"
    assert wire.error("samples_get", {"id": 2**70})[0] == "invalid_input"


def test_python_values(site):
    """``ctx.collections`` takes Python's own values, and gives the same JSON."""
    serve(site)
    data = {
        "price": Decimal("-0.1"),
        "naive": dt.datetime(2026, 3, 1, 8),
        "day": dt.date(1999, 12, 31),
        "clock": dt.time(8, 30),
        "span": dt.timedelta(seconds=-90),
        "token": uuid.UUID(ONE),
        "blob": b"\x00\xff",
        "priority": Priority.low,
    }

    with site.context() as ctx:
        record = ctx.collections.samples.create(data)
        assert ctx.collections.samples.list(data)["docs"] == [record]

    assert {name: record[name] for name in data} == {n: VALUES[n][0] for n in data}


def test_json_null(site):
    """Clearing JSON stores SQL's NULL, and ``isNull`` finds JSON's null as well."""
    wire = serve(site)
    site.add(Sample(anything=None), Sample(anything=[1]), Sample(anything="null"))
    wire.value("samples_update", {"id": 2, "clear": ["anything"]})
    assert site.sql("SELECT id FROM samples WHERE anything IS NULL") == [(2,)]
    assert ids(wire.value("samples_list", {"where": {"anything": None}})) == [1, 2]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_not_a_number(site):
    """A stored NaN is null, and cursors still get past it."""
    wire = serve(site)
    site.add(*(Sample(double=float(text)) for text in ("nan", "1", "inf", "nan")))
    found = walk(wire, "samples_list", sort=["double"], limit=1)
    expected = [(2, 1), (3, None), (1, None), (4, None)]
    assert [(record["id"], record["double"]) for record in found] == expected


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_arrays(site):
    """PostgreSQL's arrays go both ways, and have their three operators."""

    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "rows"
        id: Mapped[int] = mapped_column(primary_key=True)
        words = mapped_column(sa.ARRAY(sa.String(3)))
        days = mapped_column(postgresql.ARRAY(sa.Date, dimensions=2))
        levels = mapped_column(sa.ARRAY(sa.Enum(Priority)))
        extra = mapped_column(postgresql.JSONB)

    names = ["words", "days", "levels", "extra"]
    site.create(Base)
    wire = site.collection(
        "rows", Row, fields=["id", *names], writable=names, access=True
    )
    data = dict(zip(names, [["a", "b"], [["2026-03-01"]], [2], {"a": 1}], strict=True))
    assert wire.value("rows_create", {"data": data}) == {"id": 1, **data}
    wire.value("rows_create", {"data": {"words": '["b"]'}})

    for where, expected in [
        ({"words": {"arrayContains": ["a", "b"]}}, [1]),
        ({"words": {"arrayContained": ["b", "c"]}}, [2]),
        ({"words": {"arrayOverlaps": ["b", "too long"]}}, [1, 2]),
        ({"words": {"arrayOverlaps": []}}, []),
        ({"words": ["b"]}, [2]),
        ({"levels": {"arrayContains": ["high"]}}, [1]),
        ({"extra": None}, [2]),
    ]:
        assert ids(wire.value("rows_list", {"where": where})) == expected

    assert (
        wire.error("rows_create", {"data": {"words": ["four"]}})[0] == "invalid_input"
    )
    assert "arrayOverlaps" in str(wire.tools()["rows_list"])


@pytest.mark.parametrize("database_url", ["mariadb"], indirect=True)
def test_filters_on_a_set(site):
    """An operand is a list of members or their text."""

    class Own(DeclarativeBase):
        pass

    class Shirt(Own):
        __tablename__ = "shirt"
        id = mapped_column(sa.Integer, primary_key=True)
        sizes = mapped_column(mysql.SET("s", "m", "l"))

    site.create(Own, *(Shirt(sizes=set(each)) for each in ("sm", "l", "m")))
    site.collection("shirts", Shirt, fields=["id", "sizes"], access=True)

    for test, expected in [
        ({"in": ["s,m", "l"]}, [1, 2]),
        ({"in": [["m", "s"]]}, [1]),
        ({"notIn": ["l"]}, [1, 3]),
        (["m", "s"], [1]),
    ]:
        page = site.wire().value("shirts_list", {"where": {"sizes": test}})
        assert ids(page) == expected


def test_json_value_in_where(lite):
    """An object that a result showed is not reported as a misspelt operator."""

    class Own(DeclarativeBase):
        pass

    class Event(Own):
        __tablename__ = "event"
        id = sa.Column(sa.Integer, primary_key=True)
        extra = sa.Column(sa.JSON)

    lite.create(Own)
    mcp = lite.serve(["events"])
    mcp.collection("events", Event, fields=["id", "extra"], access=True)
    error = lite.wire().error("events_list", {"where": {"extra": {"size": 1}}})
    assert error[1] == "where.extra: This field takes only: isNull, isNotNull."
