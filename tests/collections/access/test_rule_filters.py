"""A rule may return a filter."""

import datetime as dt
import enum
import uuid
from decimal import Decimal
from functools import partial

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.hybrid import Comparator, hybrid_property
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    PropComparator,
    aliased,
    mapped_column,
    relationship,
    synonym,
    with_loader_criteria,
)

from tests.collections.blog import Post, Tag, User, me, open_blog, serve_blog
from tests.collections.site import ids

EVERY_POST = [1, 2, 3, 4]


class Probe:
    """Serves one model, under whichever filter it is called with."""

    def __init__(self, site, model):
        self.site, self.filter = site, None
        mcp = site.serve(["rows"])
        mcp.collection("rows", model, fields=["id"], access=lambda ctx: self.filter)

    def __call__(self, filter):
        """Return the ids that the filter admits, or ``None`` if the rule denies."""
        self.filter = filter
        result = self.site.wire().send("tools/call", {"name": "rows_list"})

        if "error" in result:
            return None

        return ids(result["result"]["structuredContent"])

    def check(self, *cases):
        assert [(filter, self(filter)) for filter, _ in cases] == list(cases)


def test_names(blog):
    """A filter sees attributes and relationships that no collection exposes."""
    Probe(blog, Post).check(
        ({"OR": [{"status": "published"}, {"author_id": 2}]}, [1, 3, 4]),
        ({"views": {"gt": 0, "lt": 9}}, [1]),
        ({"id": {"in": {1, 2}}, "title": {"contains": "DRAFT"}}, [2]),
        ({"author.password": "hunter2"}, [1, 2]),
        ({"parent.author.name": "ann"}, [2, 3, 4]),
        ({"parent.parent.id": 1}, [3]),
        ({"tags": {"some": {"label": "secret"}}}, [3]),
        ({"tags": {"some": {}}}, [1, 3, 4]),
        ({"tags": {"none": {}}}, [2]),
        ({"tags": {"every": {"label": "news"}}}, [1, 2, 4]),
        ({"replies": {"some": {"replies": {"some": {}}}}}, [1]),
        ({"author.posts": {"some": {"views": 9}}}, [1, 2]),
        ({"tags": {"some": {"posts": {"some": {"author_id": 1}}}}}, [1, 4]),
    )


def test_unknown_never_admits(blog):
    """A missing value admits nothing, however it is negated."""
    missing = [
        {"parent_id": None},
        {"parent_id": {"eq": None}},
        {"parent_id": {"ne": None}},
        {"parent_id": {"in": None}},
        {"parent_id": {"in": [None]}},
        {"parent_id": {"notIn": [None]}},
        {"parent_id": {"isNull": None}},
        {"parent.id": None},
        {"parent": None},
        {"title": {"contains": ""}},
        {"title": {"startsWith": ""}},
        {"title": {"endsWith": ""}},
        {"AND": None},
        {"OR": [None]},
        {"OR": [False]},
        {"tags": None},
        {"tags": {"none": None}},
        {"tags": {"none": {"label": None}}},
        {"tags": {"every": {"label": None}}},
        {"tags": {"every": {"label": None, "id": 1}}},
    ]
    Probe(blog, Post).check(
        *((filter, []) for filter in missing),
        *(({"NOT": filter}, []) for filter in missing[:-1]),
        ({"OR": [{"parent_id": None}, None, False, {"id": 2}]}, [2]),
        ({"parent_id": {"in": [2, None]}}, [3]),
        ({"parent_id": {"notIn": [2, None]}}, []),
    )


def test_null_columns(blog):
    """A NULL fails every test but isNull, and so does a path with no row."""
    Probe(blog, Post).check(
        ({"parent_id": {"ne": 1}}, [3]),
        ({"NOT": {"parent_id": 1}}, [3]),
        ({"parent_id": {"isNull": True}}, [1]),
        ({"parent.id": {"ne": 1}}, [3]),
        ({"parent.body": {"isNull": True}}, [1, 3]),
        ({"NOT": {"parent.body": {"isNotNull": True}}}, [1, 3]),
        ({"parent.tags": {"none": {}}}, [3]),
        ({"replies": {"none": {"body": "x"}}}, [3, 4]),
        ({"replies": {"every": {"body": {"ne": "x"}}}}, [3, 4]),
    )


def test_empty_lists(blog):
    Probe(blog, Post).check(
        ({"id": {"in": []}}, []),
        ({"OR": []}, []),
        ({"id": 1, "OR": []}, []),
        ({"id": {"notIn": []}}, EVERY_POST),
        ({"tags": {"every": {"id": {"in": []}}}}, [2]),
    )


def test_no_limits(lite):
    """The limits on a caller's where don't apply."""
    deep = {"id": 2}

    for _ in range(8):
        deep = {"AND": [deep]}

    Probe(open_blog(lite), Post).check(
        (deep, [2]),
        ({"id": {"in": range(3, 500)}}, [3, 4]),
        ({"OR": [{"id": id} for id in range(4, 50)]}, [4]),
        ({"title": {"notLike": "x" * 600}}, EVERY_POST),
        ({"parent." * 6 + "id": {"isNull": True}}, EVERY_POST),
    )


def test_values_are_checked_every_time(lite):
    """A column that a filter has named before is no less strict."""
    Probe(open_blog(lite), Post).check(
        ({"id": 1, "status": "published"}, [1]),
        *(({"id": bad}, None) for bad in ("1", True, 2**70, uuid.UUID(int=1))),
        *(({"status": bad}, None) for bad in (0, False, "a\x00")),
        ({"id": 3, "status": "published"}, [3]),
    )


def test_query_in_place_of_a_filter(lite, caplog):
    """The log names the rule, even behind a partial, and what it may return."""

    def query(model, ctx):
        return sa.select(model)

    site = open_blog(lite)
    rule = partial(query, Post)
    site.collection("rows", Post, fields=["id"], access=rule)
    assert not site.wire().tools()
    assert f"query ({__file__}:" in caplog.text
    assert "Select, not True, False, a filter or a SQL condition" in caplog.text


def test_invalid_filters(lite, caplog):
    """One bad clause denies the whole rule, and the log says where it is."""
    probe = Probe(open_blog(lite), Post)
    endless = {}
    endless["NOT"] = endless
    assert probe({}) is None
    assert "Must not be empty" in caplog.text

    for clause, logged in [
        ({}, "filter.OR: Must not be empty"),
        ({"AND": []}, "filter.OR.1.AND: Must not be empty"),
        ({"NOT": []}, "Must not be empty"),
        ({"NOT": {}}, "Must not be empty"),
        ({"OR": {}}, "Must not be empty"),
        ({"tags": {"every": {}}}, "tags.every: Must not be empty"),
        ({"id": {}}, "Give a value"),
        ({"tags": {}}, "Give some, none or every"),
        ({"tags": {"any": {}}}, "Unknown operator 'any'"),
        ({"autor_id": None}, "Did you mean 'author_id'?"),
        ({"author.nmae": "ann"}, "Did you mean 'name'?"),
        ({"title.length": 1}, "'title' is not a relationship"),
        ({"tags.label": "news"}, "Use some, none or every"),
        ({"author": User(id=1)}, "'author.<field>'"),
        ({"id": {"equals": 1}}, "Unknown operator"),
        ({Post.id: 1}, "A key must be a string"),
        (True, "Must be an object"),
        (Post.id > 0, "A filter can't hold a SQL condition"),
        ('{"id": 1}', "Must be an object"),
        (endless, "nested too deeply"),
        ({"id": "1"}, "Must be int, not str"),
        ({"id": True}, "Must be int, not bool"),
        ({"id": 1.0}, "Must be int, not float"),
        ({"id": 2**70}, "Number too large"),
        ({"id": [1]}, '{"in": [...]}'),
        ({"id": Post.parent_id}, "Must be int"),
        ({"id": {"eq": {"gt": 0}}}, "Must be int, not dict"),
        ({"id": '{"gt": 0}'}, "Must be int, not str"),
        ({"id": {"in": [1, "s3cret"]}}, "Must be int, not str"),
        ({"title": 0}, "Must be str, not int"),
        ({"title": {"notIn": "abc"}}, "Must be a list, not str"),
        ({"title": {"contains": 5}}, "Must be str, not int"),
        ({"status": {"ne": "gone"}}, "Must be one of"),
        ({"body": {"isNull": "false"}}, "Must be bool, not str"),
    ]:
        caplog.clear()
        assert probe({"OR": [{"id": 1}, clause]}) is None, logged
        assert "The read rule of the collection 'rows'" in caplog.text
        assert logged in caplog.text
        assert "s3cret" not in caplog.text


def test_every_operation(blog):
    """Filters govern reads, writes, relations, references and ctx.collections."""

    def own(ctx):
        return {"author.id": me(ctx)}

    access = {
        "read": lambda ctx: {"OR": [{"status": "published"}, own(ctx)]},
        "create": lambda ctx: {"views": 0, **own(ctx)},
        "update": lambda ctx: {"views": {"lt": 50}, **own(ctx)},
        "delete": lambda ctx: {"replies": {"none": {}}, **own(ctx)},
    }
    serve_blog(blog, posts={"access": access})
    bob = blog.wire("2")

    def code(tool, **arguments):
        return bob.error(f"posts_{tool}", arguments)[0]

    assert ids(bob.value("posts_list")) == [1, 3, 4]
    assert bob.value("posts_count") == {"count": 3}
    assert code("get", id=2) == code("delete", id=2) == "not_found"
    assert bob.value("posts_get", {"id": 3, "with": ["parent"]})["parent"] is None
    replies = bob.value("posts_get", {"id": 1, "with": ["replies"]})["replies"]
    assert [reply["id"] for reply in replies] == [4]
    assert code("update", id=1, data={"title": "x"}) == "access_denied"
    assert code("update", id=3, data={"views": 50}) == "access_denied"
    assert code("create", data={"title": "x", "views": 1}) == "access_denied"
    assert code("create", data={"title": "x", "parent_id": 2}) == "invalid_input"
    new = bob.value("posts_create", {"data": {"title": "x", "parent_id": 3}})["id"]
    assert bob.value("posts_update", {"id": new, "data": {"views": 7}})["views"] == 7
    assert code("delete", id=3) == "access_denied"
    assert bob.value("posts_delete", {"id": new})["deleted"]

    with blog.context("1") as ctx:
        assert ids(ctx.collections.posts.list()) == [1, 2, 3]


def test_global(blog):
    mcp = blog.serve(MCP_GLOBALS={"me": ["get", "update"]})
    mcp.global_(
        "me",
        User,
        fields=["name"],
        writable=["name"],
        access=lambda ctx: {"posts": {"some": {"author_id": me(ctx)}}},
    )
    assert blog.wire("2").value("me_update", {"data": {"name": "b"}})["name"] == "b"
    assert blog.wire("1").value("me_get") == {"name": "ann"}
    assert blog.wire("3").error("me_get")[0] == "not_found"


def test_loader_criteria(blog):
    """A related row that the app's own filter hides is absent."""

    @sa.event.listens_for(blog.sessions, "do_orm_execute")
    def hide(state):
        state.statement = state.statement.options(
            with_loader_criteria(User, User.id != 1),
            with_loader_criteria(Tag, Tag.label != "secret"),
            with_loader_criteria(Post, Post.id != 2),
        )

    Probe(blog, Post).check(
        ({"author.id": {"gt": 0}}, [3, 4]),
        ({"author.id": {"isNull": True}}, [1]),
        ({"parent.id": {"gt": 0}}, [4]),
        ({"tags": {"some": {}}}, [1, 4]),
        ({"replies": {"some": {"author_id": 1}}}, []),
    )


class Base(DeclarativeBase):
    pass


class Shelf(Base):
    __tablename__ = "shelves"
    room: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True)
    label: Mapped[str] = mapped_column(sa.String(9))
    above_id: Mapped[int | None]
    above: Mapped["Shelf"] = relationship(
        primaryjoin="and_(remote(Shelf.room) == foreign(Shelf.room),"
        " remote(Shelf.id) == foreign(Shelf.above_id))",
        viewonly=True,
    )
    books: Mapped[list["Book"]] = relationship(viewonly=True)
    maps: Mapped[list["Map"]] = relationship(viewonly=True)

    @hybrid_property
    def is_b(self):
        return Shelf.label == "b"


similar = sa.Table(
    "similar_items",
    Base.metadata,
    sa.Column("a", sa.ForeignKey("items.id")),
    sa.Column("b", sa.ForeignKey("items.id")),
)


class Item(Base):
    __tablename__ = "items"
    __table_args__ = (
        sa.ForeignKeyConstraint(["room", "shelf_id"], ["shelves.room", "shelves.id"]),
    )
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "item"}
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str] = mapped_column(sa.String(9))
    room: Mapped[int]
    shelf_id: Mapped[int]
    shelf: Mapped[Shelf] = relationship(viewonly=True)
    alike: Mapped[list["Item"]] = relationship(
        secondary=similar,
        primaryjoin=lambda: Item.id == similar.c.a,
        secondaryjoin=lambda: Item.id == similar.c.b,
    )


class Map(Item):
    __mapper_args__ = {"polymorphic_identity": "map"}


class Book(Item):
    __tablename__ = "books"
    id: Mapped[int] = mapped_column(sa.ForeignKey("items.id"), primary_key=True)
    pages: Mapped[int]
    sequel_id: Mapped[int | None] = mapped_column(sa.ForeignKey("books.id"))
    sequel: Mapped["Book"] = relationship(foreign_keys=sequel_id, remote_side=id)
    __mapper_args__ = {"polymorphic_identity": "book"}


upstairs = aliased(Shelf, sa.select(Shelf).where(Shelf.room == 2).subquery())
Item.upstairs = relationship(
    upstairs, primaryjoin=sa.orm.foreign(Item.shelf_id) == upstairs.id, viewonly=True
)


def test_uncommon_relationships(site):
    """Composite keys, inheritance, and relationships of a table to itself."""
    site.create(
        Base,
        Shelf(room=1, id=1, label="a"),
        Shelf(room=2, id=1, label="b"),
        Shelf(room=2, id=2, label="c", above_id=1),
        Book(id=1, room=1, shelf_id=1, pages=10),
        Book(id=2, room=2, shelf_id=2, pages=20, sequel_id=1),
        Map(id=3, room=2, shelf_id=1),
    )
    site.sql(similar.insert().values([(1, 3), (2, 1)]))
    Probe(site, Item).check(
        ({"shelf.label": "b"}, [3]),
        ({"shelf.above.label": "b"}, [2]),
        ({"shelf.above.label": "a"}, []),
        ({"shelf.maps": {"some": {}}}, [3]),
        ({"shelf.books": {"none": {"pages": 10}}}, [2, 3]),
        ({"alike": {"some": {"kind": "map"}}}, [1]),
        ({"alike": {"some": {"alike": {"some": {"id": 3}}}}}, [2]),
        ({"upstairs.label": "b"}, [1, 3]),
        ({"upstairs.maps": {"some": {"upstairs.room": 2}}}, [1, 3]),
        ({"shelf.above.is_b": True}, [2]),
    )
    Probe(site, Book).check(
        ({"sequel.pages": 10}, [2]),
        ({"sequel.shelf.label": "a", "room": 2}, [2]),
        ({"shelf.label": {"ne": "c"}}, [1]),
        ({"alike": {"every": {"kind": "book"}}}, [2]),
    )
    Probe(site, Map).check(({"shelf.room": 2}, [3]), ({"alike": {"none": {}}}, [3]))


def test_polymorphic_subquery(lite, caplog):
    """A relationship that can't be followed soundly denies."""

    class Own(DeclarativeBase):
        pass

    table = sa.Table(
        "people",
        Own.metadata,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("boss_id", sa.ForeignKey("people.id")),
    )

    class Person(Own):
        __table__ = table
        __mapper_args__ = {"with_polymorphic": ("*", table.select().subquery())}
        boss = relationship("Person", remote_side=table.c.id)

    lite.create(Own, Person(id=1))
    Probe(lite, Person).check(({"id": 1}, [1]), ({"boss.id": 1}, None))
    assert "'boss' joins a polymorphic subquery" in caplog.text


class Color(enum.Enum):
    RED = "red"


class Word(str, enum.Enum):
    HELLO = "hi"


class Hex(sa.TypeDecorator):
    """Holds a UUID, and doesn't say so."""

    impl = sa.String(32)
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and value.hex

    def process_result_value(self, value, dialect):
        return value and uuid.UUID(value)


class Types(DeclarativeBase):
    pass


class Sample(Types):
    __tablename__ = "samples"
    id = sa.Column(sa.Integer, primary_key=True)
    word = sa.Column("column_name", sa.String(9))
    flag = sa.Column(sa.Boolean)
    price = sa.Column(sa.Numeric(6, 2))
    day = sa.Column(sa.Date)
    moment = sa.Column(sa.DateTime)
    color = sa.Column(sa.Enum(Color))
    token = sa.Column(sa.Uuid)
    owner = sa.Column(Hex)
    text = synonym("word")

    @hybrid_property
    def double(self):
        return self.id * 2


def test_types(site):
    """A value must be of the column's Python type."""
    key, noon = uuid.uuid4(), dt.datetime(2025, 3, 1, 12)
    values = {"word": "hi", "flag": True, "price": Decimal("1.50"), "color": Color.RED}
    values |= {"day": noon.date(), "moment": noon, "token": key, "owner": key}
    site.create(Types, Sample(id=1, **values), Sample(id=2))
    east = dt.timezone(dt.timedelta(hours=2))
    wrong = {"flag": 1, "price": 1.5, "color": "red", "day": noon}
    wrong |= {"moment": noon.isoformat(), "token": str(key), "owner": 7}
    Probe(site, Sample).check(
        *(({name: value}, [1]) for name, value in values.items()),
        *(({name: {"ne": value}}, []) for name, value in values.items()),
        *(({name: {"in": [value]}}, [1]) for name, value in values.items()),
        *(({name: {"ne": value}}, None) for name, value in wrong.items()),
        ({"text": Word.HELLO, "double": 2, "price": {"gt": 1}}, [1]),
        ({"moment": noon.replace(hour=14, tzinfo=east)}, [1]),
        ({"column_name": "hi"}, None),
    )


class Caseless(Comparator):
    def __eq__(self, other):
        return sa.func.lower(self.__clause_element__()) == sa.func.lower(other)


class CaselessSynonym(PropComparator):
    def __clause_element__(self):
        return Member.role.expression

    __eq__ = Caseless.__eq__


class Lowered(Comparator):
    """A value object, which a hybrid returns."""

    def __init__(self, text):
        self.text = sa.func.lower(text, type_=sa.String)

    def __clause_element__(self):
        return self.text

    def operate(self, op, other, **options):
        return op(self.text, Lowered(other).text, **options)


class Joining(Comparator):
    def __eq__(self, other):
        return Sample.word == other


class Members(DeclarativeBase):
    pass


class Member(Members):
    __tablename__ = "members"
    id = sa.Column(sa.Integer, primary_key=True)
    role = sa.Column(sa.String(9))
    boss_id = sa.Column(sa.ForeignKey("members.id"))
    boss = relationship("Member", remote_side=id)
    compared = hybrid_property(
        lambda self: self.role, custom_comparator=lambda cls: Caseless(cls.role)
    )
    joining = hybrid_property(
        lambda self: self.role, custom_comparator=lambda cls: Joining(cls.role)
    )
    lowered = hybrid_property(lambda self: Lowered(self.role))
    nested = hybrid_property(lambda self: self.compared)
    renamed = synonym("compared")
    title = synonym("role", comparator_factory=CaselessSynonym)


@pytest.mark.parametrize("name", ["compared", "lowered", "nested", "renamed", "title"])
def test_comparators(site, name):
    """A filter admits the rows that the same comparison in the app's queries finds."""
    roles = {1: "Admin", 2: "admin", 3: "guest", 4: None}
    bosses = {3: 1, 4: 3}
    site.create(
        Members, *(Member(id=n, role=roles[n], boss_id=bosses.get(n)) for n in roles)
    )
    Probe(site, Member).check(
        ({name: "ADMIN"}, [1, 2]),
        ({name: {"ne": "ADMIN"}}, [3]),
        ({name: {"in": ["ADMIN", "x"]}}, [1, 2]),
        ({name: {"notIn": ["ADMIN", "x"]}}, [3]),
        ({name: {"gt": "b"}}, [3]),
        ({name: {"isNull": True}}, [4]),
        ({f"boss.{name}": {"ne": "ADMIN"}}, [4]),
        ({"joining": {"ne": "x"}}, None),
    )


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_postgresql_types(site):
    """Arrays, and a type that no collection could expose."""

    class Own(DeclarativeBase):
        pass

    class Host(Own):
        __tablename__ = "hosts"
        id = sa.Column(sa.Integer, primary_key=True)
        address = sa.Column(postgresql.INET)
        groups = sa.Column(postgresql.ARRAY(sa.Integer))

    site.create(Own, Host(address="10.0.0.1", groups=[1, 2]), Host(groups=[3]))
    Probe(site, Host).check(
        ({"address": "10.0.0.1"}, [1]),
        ({"address": 5}, None),
        ({"groups": {"arrayOverlaps": {2, 9}}}, [1]),
        ({"groups": {"arrayOverlaps": []}}, []),
        ({"groups": {"arrayContains": []}}, []),
        ({"NOT": {"groups": {"arrayContains": [None]}}}, []),
        ({"groups": {"arrayContains": ["1"]}}, None),
    )
