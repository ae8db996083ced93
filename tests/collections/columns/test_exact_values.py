"""A value that its column would round or cut is refused."""

import datetime as dt
from decimal import Decimal

import pytest
import sqlalchemy as sa
from marshmallow import fields
from sqlalchemy.dialects import mysql
from sqlalchemy.dialects import postgresql as pg
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

LITE, PG, MY = "sqlite", "postgresql", "mariadb"
ACCESS = {"read": True, "create": True}


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "rows"
    id: Mapped[int] = mapped_column(primary_key=True)
    price: Mapped[Decimal | None]
    wide = mapped_column(sa.Numeric(30, 2))
    single = mapped_column(sa.Float(24))
    scaled = mapped_column(
        sa.Double().with_variant(mysql.DOUBLE(6, 2, False), MY, "mysql")
    )
    at: Mapped[dt.datetime | None]
    milli = mapped_column(
        sa.DateTime()
        .with_variant(mysql.DATETIME(fsp=3), MY, "mysql")
        .with_variant(pg.TIMESTAMP(precision=3), PG)
    )
    clock: Mapped[dt.time | None]
    span: Mapped[dt.timedelta | None]


NAMES = [column.name for column in Row.__table__.c]
#: A field, a value as results show it, and the databases that can't hold it.
VALUES = [
    ("price", "19.99", [MY]),
    ("price", "20", []),
    ("price", "12345678901", [MY]),
    ("price", "0.00000000001", [LITE, MY]),
    ("wide", "12345678901234567.89", [LITE]),
    ("single", 19.99, []),
    ("single", 12345.67, [MY]),
    ("single", 1234567.89, [PG, MY]),
    ("scaled", 1.005, [MY]),
    ("at", "2025-03-01T23:59:59.500000+00:00", [MY]),
    ("milli", "2025-03-01T23:59:59.123000+00:00", []),
    ("milli", "2025-03-01T23:59:59.999900+00:00", [PG, MY]),
    ("clock", "14:30:00.500000", [MY]),
    ("span", 1.5, [MY]),
]


@pytest.fixture
def rows(site):
    site.create(Base)
    mcp = site.serve(["rows"])
    mcp.collection("rows", Row, fields=NAMES, writable=NAMES[1:], access=ACCESS)
    return site


def test_a_value_is_stored_exactly_or_refused(rows):
    wire = rows.wire()

    for name, value, refusing in VALUES:
        arguments = {"data": {name: value}}

        if rows.kind in refusing:
            code, text = wire.error("rows_create", arguments)
            assert (code, text.split(":")[0]) == ("invalid_input", f"data.{name}")
        else:
            id = wire.value("rows_create", arguments)["id"]
            shown = wire.value("rows_get", {"id": id})[name]
            read = Decimal if name in ("price", "wide") else type(value)
            assert read(shown) == read(value)


def test_the_apps_own_code_may_store_its_clock_and_its_floats(rows):
    with rows.context() as ctx:
        data = {"at": dt.datetime(2025, 3, 1, 9, 0, 0, 1234), "single": 1 / 3}
        record = ctx.collections.rows.create(data)

    assert record["at"].startswith("2025-03-01T09:00:00")


def test_a_schemas_places_round_no_value_and_no_operand(lite):
    lite.create(Base, Row(wide=Decimal(20)))
    schema = {"id": fields.Integer(dump_only=True), "wide": fields.Decimal(places=2)}
    mcp = lite.serve(["rows"])
    mcp.collection("rows", Row, schema=schema, writable=["wide"], access=ACCESS)
    wire = lite.wire()
    assert wire.error("rows_create", {"data": {"wide": "19.999"}})[0] == "invalid_input"
    assert wire.value("rows_count", {"where": {"wide": {"gt": "19.999"}}})["count"] == 1
