"""Reads of a model whose key is not unique in its table, as a view's may be."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, backref, relationship


class Base(DeclarativeBase):
    pass


class Shelf(Base):
    __tablename__ = "shelf"
    id = sa.Column(sa.Integer, primary_key=True, autoincrement=False)


class Copy(Base):
    __tablename__ = "copy"
    id = sa.Column(sa.Integer)
    owner = sa.Column(sa.Integer)
    shelf_id = sa.Column(sa.ForeignKey("shelf.id"))
    notes = sa.Column(sa.JSON)
    shelf = relationship(Shelf, backref=backref("first", uselist=False, viewonly=True))
    loans = relationship(
        "Loan", primaryjoin="foreign(Loan.copy_id) == Copy.id", backref="copy"
    )
    __mapper_args__ = {"primary_key": [id]}


class Loan(Base):
    __tablename__ = "loan"
    id = sa.Column(sa.Integer, primary_key=True, autoincrement=False)
    copy_id = sa.Column(sa.Integer)


@pytest.fixture
def wire(site):
    """Each key has a hidden row, and key 3 has two readable ones as well."""
    site.create(Base, Shelf(id=1), Shelf(id=2), Shelf(id=3), Loan(id=1, copy_id=1))
    hidden = [(1, 2, 1), (2, 2, 1), (3, 2, 1)]
    readable = [(1, 1, 2), (2, 1, None), (3, 1, 2), (3, 1, 3)]
    rows = [(*row, {"a": 1}) for row in hidden + readable]
    site.sql(Copy.__table__.insert().values(rows))
    mcp = site.serve(dict.fromkeys(["copies", "shelves", "loans"], ["list", "get"]))
    mcp.collection(
        "copies",
        Copy,
        fields=["id", "shelf_id"],
        access=lambda ctx: {"owner": 1},
        relations={"shelf": "shelves", "loans": "loans"},
    )
    mcp.collection(
        "shelves", Shelf, fields=["id"], access=True, relations={"first": "copies"}
    )
    mcp.collection(
        "loans", Loan, fields=["id"], access=True, relations={"copy": "copies"}
    )
    return site.wire()


def test_each_record_has_its_own_related_row(wire):
    page = wire.value("copies_list", {"with": ["shelf", "loans"]})["docs"]
    shelves = [record["shelf"] and record["shelf"]["id"] for record in page]
    assert shelves == [record["shelf_id"] for record in page]
    assert len(page) == 4
    assert wire.value("copies_get", {"id": 2, "with": ["shelf"]})["shelf"] is None


def test_related_rows_are_not_repeated_for_a_hidden_row(wire):
    record = wire.value("copies_get", {"id": 1, "with": ["loans"]})
    assert record["loans"] == [{"id": 1}]


def test_hidden_row_is_not_a_related_row(wire):
    record = wire.value("loans_get", {"id": 1, "with": ["copy"]})
    assert record["copy"] == {"id": 1, "shelf_id": 2}


def test_path_does_not_reach_a_hidden_row(wire):
    page = wire.value("loans_list", {"columns": ["copy.shelf_id"]})
    assert page["docs"] == [{"copy.shelf_id": 2}]

    page = wire.value("shelves_list", {"columns": ["id", "first.shelf_id"]})
    assert [tuple(each.values()) for each in page["docs"]] == [
        (1, None),
        (2, 2),
        (3, 3),
    ]


@pytest.mark.parametrize("name", ["copy.shelf_id", "copy.shelf.id"])
def test_where_does_not_reach_a_hidden_row(wire, name):
    assert wire.value("loans_list", {"where": {name: 1}})["docs"] == []
    assert wire.value("loans_list", {"where": {name: 2}})["docs"] == [{"id": 1}]
