"""Models of every build: keys, inheritance, constructors, validators, extensions."""

import uuid

import flask_sqlalchemy
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    MappedAsDataclass,
    mapped_column,
    relationship,
    scoped_session,
    validates,
)

from flask_questpie_mcp import ToolError
from tests.collections.site import ALL, ids, walk
from tests.support.apps import make_app
from tests.support.wire import Wire


class Base(DeclarativeBase):
    pass


class Seat(Base):
    __tablename__ = "seats"
    hall: Mapped[str] = mapped_column(sa.String(5), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str | None] = mapped_column(sa.String(9), server_default="free")
    tickets: Mapped[list["Ticket"]] = relationship(viewonly=True)


class Ticket(Base):
    __tablename__ = "tickets"
    __table_args__ = (
        sa.ForeignKeyConstraint(["hall", "number"], ["seats.hall", "seats.number"]),
    )
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True, default=uuid.uuid4)
    hall: Mapped[str] = mapped_column(sa.String(5), default="b")
    number: Mapped[int]
    seat: Mapped[Seat] = relationship(viewonly=True)

    @hybrid_property
    def place(self):
        return self.number

    @place.setter
    def place(self, value):
        self.number = value


class Person(Base):
    __tablename__ = "people"
    __mapper_args__ = {"polymorphic_on": "type", "polymorphic_identity": "person"}
    id: Mapped[int] = mapped_column(primary_key=True)
    type: Mapped[str] = mapped_column(sa.String(10))
    name: Mapped[str] = mapped_column(sa.String(10))
    boss_id: Mapped[int | None] = mapped_column(sa.ForeignKey("people.id"))
    boss: Mapped["Person | None"] = relationship(remote_side=[id])

    @validates("name")
    def check_name(self, key, name):
        if name == "root":
            raise ValueError("internal detail")

        if name == "admin":
            raise ToolError("That name is reserved.", "invalid_input")

        return name.title()


class Engineer(Person):
    __tablename__ = "engineers"
    __mapper_args__ = {"polymorphic_identity": "engineer"}
    id: Mapped[int] = mapped_column(sa.ForeignKey("people.id"), primary_key=True)
    language: Mapped[str] = mapped_column(sa.String(10))


class Manager(Person):
    __mapper_args__ = {"polymorphic_identity": "manager"}
    budget: Mapped[int | None]


def serve_hall(site, **tickets):
    site.create(Base, *(Seat(hall=hall, number=n) for hall in "ab" for n in (1, 2)))
    mcp = site.serve(["seats", "tickets"])
    mcp.collection(
        "seats",
        Seat,
        fields=["hall", "number", "note"],
        writable=["hall", "number", "note"],
        access=lambda ctx: (Seat.hall != "b") | (Seat.number != 2),
        relations={"tickets": "tickets"},
    )
    mcp.collection(
        "tickets",
        Ticket,
        fields=["id", "hall", "number", "place"],
        access=True,
        relations={"seat": "seats"},
        **{"writable": ["hall", "number"]} | tickets,
    )
    return site.wire()


def test_composite_key(site):
    """A composite key is an object, is written once, and breaks ties in cursors."""
    wire, key = serve_hall(site), {"hall": "c", "number": 1}
    assert wire.value("seats_create", {"data": key}) == key | {"note": "free"}
    assert wire.error("seats_create", {"data": key})[0] == "conflict"
    assert (
        wire.value("seats_get", {"id": '{"hall": "c", "number": "1"}'})["hall"] == "c"
    )
    assert wire.error("seats_get", {"id": {"hall": "c"}})[0] == "invalid_input"
    renumber = {"id": key, "data": {"number": 2}}
    assert wire.error("seats_update", renumber)[0] == "invalid_input"
    found = walk(wire, "seats_list", sort=["note"], limit=1)
    assert [f"{r['hall']}{r['number']}" for r in found] == ["a1", "a2", "b1", "c1"]
    assert wire.value("seats_delete", {"id": key}) == {"deleted": True, "id": key}


def test_composite_reference(site):
    """A composite foreign key is checked as a whole, and joins in both directions."""
    wire, key = serve_hall(site), {"hall": "a", "number": 2}
    id = wire.value("tickets_create", {"data": key})["id"]
    moved = {"id": id, "data": {"hall": "b"}}
    assert wire.error("tickets_update", moved)[0] == "invalid_input"
    assert wire.value("tickets_get", {"id": id, "with": "seat"})["seat"]["number"] == 2
    seats = wire.value("seats_list", {"with": ["tickets"]})["docs"]
    assert [ids({"docs": seat["tickets"]}) for seat in seats] == [[], [id], []]


@pytest.mark.parametrize("name", ["number", "place"])
def test_indirect_reference(site, name):
    """A key is checked too when a default completes it, or a hybrid writes it."""
    wire = serve_hall(site, writable=[name])
    hidden, missing = (
        wire.error("tickets_create", {"data": {name: n}}) for n in (2, 3)
    )
    assert (hidden[0], hidden) == ("invalid_input", missing)
    id = wire.value("tickets_create", {"data": {name: 1}})["id"]
    assert wire.error("tickets_update", {"id": id, "data": {name: 2}}) == hidden


def test_none_beats_default(site):
    """In ``ctx.collections``, ``None`` is NULL even where there is a default."""
    serve_hall(site)

    with site.context() as ctx:
        seat = ctx.collections.seats.create({"hall": "c", "number": 1, "note": None})

    assert seat["note"] is None


def serve_staff(site):
    site.create(Base, Person(name="Pat"))
    mcp = site.serve(["people", "engineers", "managers"])

    for name, model, own in [
        ("people", Person, []),
        ("engineers", Engineer, ["language"]),
        ("managers", Manager, ["budget"]),
    ]:
        mcp.collection(
            name,
            model,
            fields=["id", "type", "name", "boss_id", *own],
            writable=["name", "boss_id", *own],
            access=lambda ctx, model=model: model.name != "Hidden",
            relations={"boss": "people"},
        )

    return site.wire()


def test_inheritance(site):
    """A subclass's collection, joined or in one table, has that class's rows alone."""
    wire = serve_staff(site)
    manager = wire.value("managers_create", {"data": {"name": "Max", "budget": 5}})
    data = {"name": "Eve", "language": "C", "boss_id": 2}
    engineer = wire.value("engineers_create", {"data": data})
    assert (manager["type"], engineer["type"]) == ("manager", "engineer")
    assert ids(wire.value("people_list")) == [1, 2, 3]

    for name, record in [("managers", manager), ("engineers", engineer)]:
        assert wire.value(f"{name}_list", {"columns": ["id"]})["docs"] == [
            {"id": record["id"]}
        ]
        assert wire.value(f"{name}_count") == {"count": 1}
        assert wire.error(f"{name}_get", {"id": 1})[0] == "not_found"
        assert wire.error(f"{name}_delete", {"id": 1})[0] == "not_found"

    assert wire.value("engineers_get", {"id": 3, "with": "boss"})["boss"]["id"] == 2
    change = {"id": 3, "data": {"name": "Eva", "language": "Go"}}
    assert wire.value("engineers_update", change) == engineer | change["data"]
    wire.value("people_delete", {"id": 3})
    assert site.sql("SELECT * FROM engineers") == []


def test_validators(lite):
    """The model's validators run. Their text is shown only from a ``ToolError``."""
    wire = serve_staff(lite)
    assert wire.value("people_create", {"data": {"name": "kim"}})["name"] == "Kim"

    for name, text in [
        ("root", "data.name: The value is not allowed."),
        ("admin", "That name is reserved."),
    ]:
        data = {"data": {"name": name}}
        assert wire.error("people_create", data) == ("invalid_input", text)
        assert wire.error("people_update", {"id": 1, **data}) == ("invalid_input", text)


def test_dataclass(lite):
    """A dataclass is built with its defaults, and its signature is not advertised."""

    class Base(MappedAsDataclass, DeclarativeBase):
        pass

    class Note(Base):
        __tablename__ = "notes"
        id: Mapped[int] = mapped_column(primary_key=True, init=False)
        text: Mapped[str]
        secret: Mapped[str | None]
        late: Mapped[int | None] = mapped_column(init=False)
        pages: Mapped[int] = mapped_column(default_factory=lambda: 3)

    lite.create(Base)
    names = ["text", "late", "pages"]
    lite.collection("notes", Note, fields=names, writable=names, access=True)
    made = lite.wire().value("notes_create", {"data": {"text": "a", "late": 1}})
    assert made == {"id": 1, "text": "a", "late": 1, "pages": 3}
    assert "secret" not in str(lite.wire().tools())


def test_awkward_names(lite):
    """Fields named like parts of a result or of a call are ordinary fields."""

    class Base(DeclarativeBase):
        pass

    names = ["content", "isError", "data", "docs", "where", "self", "c0"]
    columns = {name: mapped_column(sa.Text) for name in names}
    key = {"__tablename__": "rows", "id": mapped_column(sa.Integer, primary_key=True)}
    model = type("Row", (Base,), key | columns)
    lite.create(Base)
    lite.collection(
        "rows",
        model,
        fields=["id", *names],
        writable=names,
        access=True,
        field_access={"docs": {"read": False}},
    )
    data = {name: name for name in names}
    made = lite.wire().value("rows_create", {"data": data})
    del data["docs"]
    assert made == {"id": 1, **data}
    assert walk(lite.wire(), "rows_list", where=data, sort=["c0"]) == [made]


@pytest.mark.parametrize(
    "flavour", ["scoped", "flask", pytest.param("lite", marks=pytest.mark.flask3)]
)
def test_extensions(site, database_url, flavour):
    """Collections work on a scoped session, Flask-SQLAlchemy and its Lite form."""
    app, mcp = make_app(
        db_session=scoped_session(site.sessions) if flavour == "scoped" else None,
        MCP_COLLECTIONS={"notes": ALL},
        SQLALCHEMY_DATABASE_URI=database_url,
        SQLALCHEMY_ENGINES={"default": database_url},
    )
    base = type("Base", (DeclarativeBase,), {})

    if flavour == "flask":
        base = flask_sqlalchemy.SQLAlchemy(app).Model
    elif flavour == "lite":
        import flask_sqlalchemy_lite

        flask_sqlalchemy_lite.SQLAlchemy(app)

    class Note(base):
        __tablename__ = "notes"
        id = sa.Column(sa.Integer, primary_key=True)
        text = sa.Column(sa.String(10))

    site.create(base)
    mcp.collection(
        "notes",
        Note,
        fields=["id", "text"],
        writable=["text"],
        access=lambda ctx: Note.text != "no",
    )
    wire = Wire(app, "1")

    for text in "ab":
        wire.value("notes_create", {"data": {"text": text}})

    assert wire.error("notes_create", {"data": {"text": "no"}})[0] == "access_denied"
    wire.value("notes_update", {"id": 1, "data": {"text": "c"}})
    assert [r["id"] for r in walk(wire, "notes_list", sort="text", limit=1)] == [2, 1]
    wire.value("notes_delete", {"id": 2})
    assert site.sql("SELECT id, text FROM notes") == [(1, "c")]
