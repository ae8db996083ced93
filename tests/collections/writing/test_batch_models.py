"""Batches on composite keys, versions, cascades and each kind of relationship."""

import json

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import (
    DeclarativeBase,
    attribute_keyed_dict,
    relationship,
    validates,
)

from tests.collections.batching import WRITE, create, delete, link, update


def serve(site, *, audit=False, **relationship_options):
    class Base(DeclarativeBase):
        pass

    class Seat(Base):
        __tablename__ = "seats"
        aisle = sa.Column(sa.String(2), primary_key=True)
        number = sa.Column(sa.Integer, primary_key=True, autoincrement=False)
        version = sa.Column(sa.Integer, nullable=False)
        __mapper_args__ = {"version_id_col": version}  # noqa: RUF012

    held = sa.Table(
        "held",
        Base.metadata,
        sa.Column("booking_id", sa.ForeignKey("bookings.id")),
        sa.Column("aisle", sa.String(2)),
        sa.Column("number", sa.Integer),
        sa.ForeignKeyConstraint(["aisle", "number"], [Seat.aisle, Seat.number]),
    )

    class Booking(Base):
        __tablename__ = "bookings"
        id = sa.Column(sa.Integer, primary_key=True)
        notes = sa.Column(sa.JSON)
        parent_id = sa.Column(sa.ForeignKey("bookings.id"))
        children = relationship("Booking", cascade="all")
        seats = relationship(Seat, secondary=held, **relationship_options)

        @validates("seats")
        def check_seat(self, key, seat):
            assert seat.number != 13
            return seat

    site.create(Base)
    mcp = site.serve(["seats", "bookings"], MCP_BATCH_WRITES=True, MCP_AUDIT=audit)
    key, columns = ["aisle", "number"], ["notes", "parent_id"]
    mcp.collection("seats", Seat, fields=[*key, "version"], writable=key, access=True)
    mcp.collection(
        "bookings",
        Booking,
        fields=["id", *columns],
        writable=columns,
        access=True,
        relations={"seats": "seats"},
        linkable={"seats": True},
    )
    mcp.metadata.create_all(site.engine)
    return site.wire()


def of_bookings(*steps):
    return [step | {"collection": "bookings"} for step in steps]


@pytest.mark.parametrize(
    "options",
    [
        {"collection_class": set},
        {"collection_class": attribute_keyed_dict("number")},
        {"lazy": "dynamic"},
        {"lazy": "write_only"},
        {"lazy": "raise"},
    ],
    ids=["set", "dict", "dynamic", "write_only", "raise"],
)
def test_link_to_composite_keys(site, options):
    wire = serve(site, **options)
    seats = [create("seats", aisle="A", number=number) for number in (1, 2, 13)]
    booking, both = {"step": 3}, [{"step": 0}, {"aisle": "A", "number": 2}]
    links = [link(booking, ids, "seats") for ids in (both, both, both[:1])]
    links[-1]["operation"] = "unlink"
    results = wire.value(WRITE, {"steps": seats + of_bookings(create(), *links)})
    assert results["results"][0] == {"id": {"aisle": "A", "number": 1}}
    assert site.sql("SELECT * FROM held") == [(1, "A", 2)]
    unlucky = link(1, [{"aisle": "A", "number": 13}], "seats")

    for step in (unlucky, link(1, [], "seats")):
        assert wire.error(WRITE, {"steps": of_bookings(step)})[0] == "invalid_input"


def test_versions(lite):
    wire = serve(lite)
    seat = create("seats", aisle="A", number=1)

    def attempt(step):
        return wire.error(WRITE, {"steps": [seat, step | {"collection": "seats"}]})

    assert "expected_version: Missing" in attempt(delete({"step": 0}))[1]
    assert attempt(delete({"step": 0}) | {"expected_version": 2})[0] == "conflict"
    by_where = delete(where={"number": 1}, expected_count=1)
    assert "have versions" in attempt(by_where)[1]
    assert "have versions" in attempt(by_where | {"expected_version": 1})[1]


def test_cascade_and_json(site):
    """A JSON column keeps ``{"step": 0}``, and a cascade may reach a matching row."""
    wire, first = serve(site), {"step": 0}
    steps = of_bookings(create(), create(parent_id=first), update(first, notes=first))
    wire.value(WRITE, {"steps": steps})
    assert wire.value("bookings_get", {"id": 1})["notes"] == first
    steps = of_bookings(delete(where={"id": {"gt": 0}}, expected_count=2))
    assert wire.value(WRITE, {"steps": steps}) == {"results": [{"count": 2}]}
    assert site.sql("SELECT * FROM bookings") == []


def test_audit_of_a_cascade(lite):
    """A delete by ``where`` records a match that another one's cascade took first."""
    wire = serve(lite, audit=True)
    lite.sql("INSERT INTO bookings (id, parent_id) VALUES (1, NULL), (2, 1), (3, 2)")
    steps = of_bookings(delete(where={"id": {"lt": 3}}, expected_count=2))
    wire.value(WRITE, {"steps": steps})
    [(writes,)] = lite.sql("SELECT writes FROM mcp_audit")
    assert json.loads(writes) == {"bookings": [1, 2]}
