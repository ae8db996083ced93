"""Mappings that are less usual, and yet in many apps."""

import datetime as dt
import uuid

import pytest
import sqlalchemy as sa
from flask import g, request
from flask_login import current_user
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    column_property,
    mapped_column,
    relationship,
)

from flask_questpie_mcp import ConfigurationError
from tests.collections.site import walk


class Base(DeclarativeBase):
    pass


class GUID(sa.TypeDecorator):
    """Native on PostgreSQL, and text elsewhere."""

    impl, cache_ok = sa.CHAR, True

    def load_dialect_impl(self, dialect):
        native = dialect.name == "postgresql"
        return dialect.type_descriptor(postgresql.UUID() if native else sa.CHAR(36))

    def process_bind_param(self, value, dialect):
        return value and str(uuid.UUID(str(value)))

    def process_result_value(self, value, dialect):
        return value and uuid.UUID(str(value))


class Animal(Base):
    __tablename__ = "animals"
    __mapper_args__ = {"polymorphic_on": "type", "with_polymorphic": "*"}
    id = mapped_column(GUID, primary_key=True, default=uuid.uuid4)
    type: Mapped[str] = mapped_column(sa.String(5))
    name: Mapped[str] = mapped_column(sa.String(9))
    # No constraint: only the relationship knows that this is a foreign key.
    pen_id: Mapped[int | None]
    pen: Mapped["Pen"] = relationship(primaryjoin="foreign(Animal.pen_id) == Pen.id")


class Dog(Animal):
    __tablename__ = "dogs"
    __mapper_args__ = {"polymorphic_identity": "dog"}
    id = mapped_column(GUID, sa.ForeignKey("animals.id"), primary_key=True)
    tame: Mapped[bool] = mapped_column(default=True)


class Cat(Animal):
    __mapper_args__ = {"polymorphic_identity": "cat"}


def residents(model, **options):
    join = "foreign(Animal.pen_id) == Pen.id"
    return relationship(model, primaryjoin=join, viewonly=True, **options)


class Pen(Base):
    __tablename__ = "pens"
    id: Mapped[int] = mapped_column(primary_key=True)
    label: Mapped[str] = mapped_column(sa.String(9))
    side: Mapped[int] = mapped_column(default=2)
    area: Mapped[int] = mapped_column(sa.Computed("side * side", persisted=True))
    built: Mapped[dt.datetime] = mapped_column(server_default=sa.func.now())
    crowd = column_property(
        sa.select(sa.func.count(Animal.id))
        .where(Animal.pen_id == id)
        .correlate_except(Animal)
        .scalar_subquery()
    )
    dogs = residents(Dog, lazy="dynamic")
    cat = residents(Cat, uselist=False)

    @hybrid_property
    def shouted(self) -> str:
        """The label in capitals."""
        return self.label.upper()

    @shouted.expression
    def shouted(cls):
        return sa.func.upper(cls.label)


def serve(site):
    site.create(
        Base,
        *(Pen(label=label) for label in ("b", "a", "shut")),
        Dog(name="Rex", pen_id=1),
        Dog(name="Fang", pen_id=1, tame=False),
        Cat(name="Tom", pen_id=1),
        Cat(name="Kit"),
    )
    mcp = site.serve(["pens", "animals", "dogs", "cats"])
    mcp.collection(
        "pens",
        Pen,
        fields=["id", "side", "area", "built", "crowd", "shouted"],
        writable=["side"],
        access=lambda ctx: Pen.shouted != "SHUT",
        relations={"dogs": "dogs", "cat": "cats"},
    )
    common = {"fields": ["id", "name", "pen_id"], "writable": ["name", "pen_id"]}
    mcp.collection("animals", Animal, access=True, relations={"pen": "pens"}, **common)
    mcp.collection("dogs", Dog, access=lambda ctx: Dog.tame, **common)
    mcp.collection("cats", Cat, access=True, **common)
    return site.wire()


def test_relations_to_subclasses(site):
    """A relation to a subclass, to many or to one, has its readable rows alone."""
    first, second = serve(site).value("pens_list", {"with": ["dogs", "cat"]})["docs"]
    assert ([dog["name"] for dog in first["dogs"]], first["cat"]["name"]) == (
        ["Rex"],
        "Tom",
    )
    assert (second["dogs"], second["cat"]) == ([], None)


def test_decorated_key(site):
    """A key of the app's own type pages, joins, filters and names rows."""
    wire = serve(site)
    found = walk(wire, "animals_list", limit=1, **{"with": ["pen"]})
    assert len({animal["id"] for animal in found}) == len(found) == 4
    assert sum(animal["pen"] is not None for animal in found) == 3
    id = found[0]["id"]
    assert wire.value("animals_count", {"where": {"id": {"startsWith": id[:8]}}}) == {
        "count": 1
    }
    assert wire.value("animals_update", {"id": id, "data": {"name": "A"}})["id"] == id
    assert wire.error("animals_get", {"id": "no"})[0] == "invalid_input"


def test_key_without_constraint(site):
    """A foreign key that only a relationship declares is checked as well."""
    wire = serve(site)
    assert (
        wire.value("dogs_create", {"data": {"name": "A", "pen_id": 2}})["pen_id"] == 2
    )
    refused = wire.error("dogs_create", {"data": {"name": "A", "pen_id": 3}})
    assert refused[0] == "invalid_input"


def test_derived_fields(site):
    """Computed columns, subqueries, hybrids and server defaults read as any other."""
    wire = serve(site)
    pen = wire.value("pens_update", {"id": 1, "data": {"side": 3}})
    assert (pen["area"], pen["crowd"], pen["shouted"]) == (9, 3, "B")

    for name in ("area", "crowd", "shouted"):
        assert [p["id"] for p in walk(wire, "pens_list", sort=name, limit=1)] == [2, 1]
        assert wire.value("pens_count", {"where": {name: pen[name]}}) == {"count": 1}

    assert pen in walk(wire, "pens_list", where={"built": pen["built"]})


@pytest.mark.parametrize(
    ("sql", "needs_request"),
    [
        (lambda cls: cls.id == g.me, True),
        (lambda cls: cls.id == g.get("user").id, True),
        (lambda cls: cls.id == current_user.id, True),
        (lambda cls: cls.id == request.args["id"], True),
        (lambda cls: cls.id.bit_length(), False),
        (lambda cls: cls.missing, False),
        (lambda cls: len(cls.id), False),
    ],
)
def test_hybrid_that_fails_without_a_request(lite, sql, needs_request):
    """It is refused when the catalog is built only if no request would help."""

    class Own(DeclarativeBase):
        pass

    class Row(Own):
        __tablename__ = "row"
        id = sa.Column(sa.Integer, primary_key=True)

        @hybrid_property
        def value(self) -> bool:
            return sql(self)

    lite.collection("rows", Row, fields=["value"], access=True)

    if needs_request:
        assert "value (boolean)" in lite.wire().tools()["rows_list"]["description"]
    else:
        with pytest.raises(ConfigurationError, match="does not work as SQL"):
            lite.wire().tools()
