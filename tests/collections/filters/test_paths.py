"""Dotted names, and some, none and every."""

import json

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.hybrid import hybrid_property

from tests.collections.batching import WRITE, delete
from tests.collections.blog import Post, User, is_ann, open_blog, serve_blog
from tests.collections.shop import MODELS, serve_shop
from tests.collections.site import ALL, ids, walk

READS = ["list", "count", "get", "aggregate"]


def column(wire, tool, name):
    """The values of a path, which `list`, `aggregate` and `where` must agree on."""
    page = wire.value(f"{tool}_list", {"columns": ["id", name]})["docs"]
    grouped = {"group_by": ["id", name]}
    groups = wire.value(f"{tool}_aggregate", grouped)["groups"]
    assert groups == [record | {"count()": 1} for record in page]

    for value in {record[name] for record in page}:
        found = wire.value(f"{tool}_list", {"where": {name: value}})
        assert ids(found) == [r["id"] for r in page if r[name] == value]

    return [record[name] for record in page]


def serve(site, **changes):
    serve_blog(site, dict.fromkeys(["posts", "users", "tags"], READS), **changes)
    return site.wire("1")


def test_a_hidden_row_is_null(blog):
    serve(blog)
    bob = blog.wire("2")
    assert column(bob, "posts", "parent.title") == [None, None, "Hello"]
    assert column(bob, "posts", "parent.author.name") == [None, None, "ann"]
    record = bob.value("posts_get", {"id": 4, "columns": ["parent.title"]})
    assert record == {"parent.title": "Hello"}
    pages = walk(bob, "posts_list", sort=["author.name desc", "parent.id"], limit=1)
    assert sorted(ids({"docs": pages[:2]})) == [3, 4] and len(pages) == 3


def test_in_a_handler(lite):
    serve(open_blog(lite))

    with lite.context() as ctx:
        posts = ctx.collections.posts
        page = posts.list({"tags": {"none": {}}}, columns=["id", "author.name"])
        groups = posts.aggregate(group_by=["author.name"], measures=["sum(views)"])

    assert page["docs"] == [
        {"id": 2, "author.name": "ann"},
        {"id": 3, "author.name": "bob"},
    ]
    assert [group["sum(views)"] for group in groups["groups"]] == [14, 0]


def hide_by_criteria(site):
    @sa.event.listens_for(site.sessions, "do_orm_execute")
    def hide(state):
        criteria = orm.with_loader_criteria(User, User.name == "ann")
        state.statement = state.statement.options(criteria)


def hide_by_criteria_on_aliases(site):
    @sa.event.listens_for(site.sessions, "do_orm_execute")
    def hide(state):
        state.statement = state.statement.options(
            orm.with_loader_criteria(
                User, lambda u: u.name == "ann", include_aliases=True
            )
        )


def hide_by_query(site):
    class AppQuery(orm.Query):
        pass

    @sa.event.listens_for(AppQuery, "before_compile", retval=True)
    def hide(query):
        is_user = query.column_descriptions[0]["entity"] is User
        return query.filter(User.name == "ann") if is_user else query

    site.sessions = orm.sessionmaker(site.engine, query_cls=AppQuery)


@pytest.mark.parametrize(
    "hide", [hide_by_criteria, hide_by_criteria_on_aliases, hide_by_query]
)
def test_the_apps_filters_apply(blog, hide):
    """They hold for the far rows, even where their rule is ``True``, and for groups."""
    hide(blog)
    wire = serve(blog, users={"access": True})
    assert column(wire, "posts", "author.name") == ["ann", "ann", None]
    assert wire.value("users_aggregate")["groups"] == [{"count()": 1}]


def by_cte(model, *keys):
    mine = sa.select(model.id).where(model.id.in_(keys)).cte("mine")
    return model.id.in_(sa.select(mine.c.id))


def by_recursive_cte(model, *keys):
    mine = sa.select(model.id).where(model.id == 1).cte("mine", recursive=True)
    mine = mine.union_all(sa.select(mine.c.id + 1).where(mine.c.id < max(keys)))
    return model.id.in_(sa.select(mine.c.id))


def by_parameter(model, *keys):
    return model.id <= sa.bindparam("last", max(keys))


def by_text(model, *keys):
    return (model.id > 0) & sa.text(f"{model.__tablename__}.id <= :last").bindparams(
        last=max(keys)
    )


@pytest.mark.parametrize("rule", [by_cte, by_recursive_cte, by_parameter, by_text])
def test_rules_may_define_the_same_names(blog, rule):
    users = [1]
    wire = serve(
        blog,
        posts={"access": lambda ctx: rule(Post, 1, 2, 3)},
        users={"access": lambda ctx: rule(User, *users)},
    )
    assert column(wire, "posts", "author.name") == ["ann", "ann", None]
    assert column(wire, "posts", "parent.parent.id") == [None, None, 1]
    users.append(2)  # The statements are cached by now.
    assert column(wire, "posts", "author.name") == ["ann", "ann", "bob"]


def test_a_rule_keeps_its_meaning_when_nested(blog):
    """``any`` would otherwise take the outer query's post for the one that it joins."""
    other = orm.aliased(Post)
    rule = User.posts.of_type(other).any((other.parent_id == Post.id) & (Post.id == 2))
    wire = serve(blog, users={"access": lambda ctx: rule}, posts={"access": True})
    assert ids(wire.value("users_list")) == [2]
    assert column(wire, "posts", "author.name") == [None, None, "bob", "bob"]


class Shouted(sa.TypeDecorator):
    impl = sa.String(20)
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value.lower()

    def process_result_value(self, value, dialect):
        return value.upper()


class Base(orm.DeclarativeBase):
    pass


class Person(Base):
    __tablename__ = "person"
    id = sa.Column(sa.Integer, primary_key=True)
    kind = sa.Column(sa.String(10))
    name = sa.Column(Shouted, nullable=False)
    __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "person"}

    @hybrid_property
    def double(self) -> int:
        return self.id * 2

    @double.expression
    def double(cls):
        return Person.id * 2


class Driver(Person):
    __tablename__ = "driver"
    id = sa.Column(sa.ForeignKey("person.id"), primary_key=True)
    __mapper_args__ = {"polymorphic_identity": "driver"}


class Car(Base):
    __tablename__ = "car"
    id = sa.Column(sa.Integer, primary_key=True)
    driver_id = sa.Column(sa.ForeignKey("driver.id"))
    driver = orm.relationship(Driver)
    last_trip = orm.relationship(
        "Trip", uselist=False, viewonly=True, order_by="Trip.km.desc()"
    )
    newest_up_to = orm.relationship(
        "Trip",
        primaryjoin="foreign(Car.id) >= remote(Trip.id)",
        order_by="Trip.id.desc()",
        viewonly=True,
    )


class Trip(Base):
    __tablename__ = "trip"
    id = sa.Column(sa.Integer, primary_key=True)
    car_id = sa.Column(sa.ForeignKey("car.id"))
    km = sa.Column(sa.Integer)


def test_uncommon_models(site):
    """A subclass, a hybrid, a type that can't take NULL, and a to-one of many rows."""
    trips = (Trip(car_id=1, km=km) for km in (5, 9, 7))
    site.create(
        Base, Person(name="x"), Driver(name="di"), Car(driver_id=2), Car(), *trips
    )
    mcp = site.serve(
        dict.fromkeys(["cars", "drivers", "trips"], READS), MCP_GLOBALS={"car": ["get"]}
    )
    relations = {"driver": "drivers", "last_trip": "trips"}
    mcp.collection("cars", Car, fields=["id"], relations=relations, access=True)
    mcp.global_("car", Car, fields=["id"], relations=relations, access=True)
    mcp.collection("drivers", Driver, fields=["id", "name", "double"], access=True)
    mcp.collection("trips", Trip, fields=["id", "km"], access=lambda ctx: Trip.km < 9)
    wire = site.wire()
    assert column(wire, "cars", "driver.name") == ["DI", None]
    assert column(wire, "cars", "driver.double") == [4, None]
    assert column(wire, "cars", "last_trip.km") == [7, None]
    assert len(walk(wire, "cars_list", sort=["driver.name"], limit=1)) == 2
    assert wire.value("car_get", {"columns": ["driver.name"]}) == {"driver.name": "DI"}
    empty = {"where": {"id": 0}, "measures": ["max(name)"]}
    assert wire.value("drivers_aggregate", empty)["groups"] == [{"max(name)": None}]


def serve_cars(site, **trips):
    site.create(Base, Car(), Car(), *(Trip(car_id=1, km=km) for km in (5, 9, 7)))
    mcp = site.serve(dict.fromkeys(["cars", "trips"], READS))
    relations = dict.fromkeys(["last_trip", "newest_up_to"], "trips")
    mcp.collection("cars", Car, fields=["id"], relations=relations, access=True)
    mcp.collection("trips", Trip, access=True, **trips)
    return site.wire()


def test_a_join_by_a_range_repeats_no_row(site):
    """It compares the related row's key, and yet can match several rows."""
    wire = serve_cars(site, fields=["id"])
    page = wire.value("cars_list", {"columns": ["newest_up_to.id"]})["docs"]
    assert page == [{"newest_up_to.id": 1}, {"newest_up_to.id": 2}]
    groups = wire.value("cars_aggregate", {"group_by": ["newest_up_to.id"]})["groups"]
    assert [each["count()"] for each in groups] == [1, 1]


def test_an_order_chooses_the_one_row(site):
    """Its columns need not be among the fields, any more than the join's."""
    wire = serve_cars(site, fields=["id"])
    assert column(wire, "cars", "last_trip.id") == [2, None]
    car = wire.value("cars_get", {"id": 1, "with": ["last_trip"]})
    assert car["last_trip"] == {"id": 2}


def test_a_hidden_order_hides_the_one_row(lite):
    """The right row would reveal that field, and any other would be wrong."""
    wire = serve_cars(lite, fields=["id", "km"], field_access={"km": {"read": False}})
    _, text = wire.error("cars_get", {"id": 1, "with": ["last_trip"]})
    assert "Unknown relation 'last_trip'" in text


CALLS = [
    ("posts_list", {"where": {"author.name": "ann"}}),
    ("posts_list", {"where": {"autor.name": "ann"}}),
    ("posts_list", {"where": {"parent.author": None}}),
    ("posts_count", {"where": {"author.posts": {"some": {}}}}),
    ("posts_list", {"sort": ["author.name"]}),
    ("posts_get", {"id": 1, "columns": ["author.name"]}),
    ("posts_list", {"columns": ["nothing"]}),
    ("posts_aggregate", {"group_by": ["AUTHOR.name"]}),
    ("posts_aggregate", {"measures": ["sum(author.id)"]}),
]


@pytest.mark.parametrize(
    "users", [{"access": is_ann}, {"access": lambda ctx: is_ann(ctx) and {"id": 1}}]
)
def test_a_hidden_relation_is_unknown(lite, users):
    """The replies are those of an app that has neither it nor its collection."""
    open_blog(lite)

    def answers():
        wire = lite.wire("2")
        return [wire.tools(), *(wire.error(*call) for call in CALLS)]

    serve(lite, users=users)
    hidden = answers()
    relations = {"parent": "posts", "replies": "posts", "tags": "tags"}
    serve_blog(
        lite, dict.fromkeys(["posts", "tags"], READS), posts={"relations": relations}
    )
    assert hidden == answers()


def test_a_hidden_foreign_key_hides_the_path(lite):
    serve(open_blog(lite), posts={"field_access": {"author_id": {"read": is_ann}}})

    for call in CALLS:
        assert lite.wire("2").error(*call)[0] == "invalid_input"


def test_a_path_needs_list(lite):
    """Filtering by a field could find what ``get`` alone shows only by its key."""
    serve_blog(open_blog(lite), {"posts": ALL, "users": ["get"]})
    wire = lite.wire()
    assert wire.value("posts_get", {"id": 1, "with": ["author"]})["author"]
    assert "can be used only in 'with'" in wire.error(*CALLS[0])[1]


@pytest.mark.parametrize("shared", [False, True])
def test_a_disabled_list_stops_paths_and_aggregates(lite, shared):
    """Either would show what that tool no longer does."""
    release = {"posts": ALL, "users": [*ALL, "aggregate"]}
    config = {"MCP_STORAGE_URI": "memory://", "MCP_SHARED_TOOLS": shared}
    tool = serve_blog(open_blog(lite), release, **config).get_tool("users_list")
    wire = lite.wire()

    def named(collection, verb, **arguments):
        if shared:
            return f"collections_{verb}", {"collection": collection, **arguments}

        return f"{collection}_{verb}", arguments

    path = named("posts", "count", where={"author.name": "ann"})
    groups = named("users", "aggregate", group_by=["name"])
    tool.disable()
    assert "only in 'with'" in wire.error(*path)[1]
    assert wire.error(*groups)[0] == "access_denied"
    assert groups[0] not in wire.tools()
    assert wire.value(*named("posts", "get", id=1, **{"with": ["author"]}))["author"]
    tool.enable()
    assert wire.value(*path) == {"count": 2}
    assert len(wire.value(*groups)["groups"]) == 2


def test_three_relations_to_many(blog):
    """As for "artists with no track sold": only OR, AND and NOT count as levels."""
    tagged = {"tags": {"some": {"OR": [{"label": "news"}, {"id": 0}]}}}
    where = {"posts": {"none": {"replies": {"some": tagged}}}}
    assert ids(serve(blog).value("users_list", {"where": where})) == [1, 2]
    # The one tagged reply, to a post of Ann's, is Bob's draft.
    assert ids(blog.wire("2").value("users_list", {"where": where})) == [2]


def test_count_alone_has_no_paths(lite):
    """Without ``with``, its caller has no other way to learn which rows are related."""
    serve_blog(open_blog(lite), {"posts": ["count"], "users": ALL})
    code, text = lite.wire().error("posts_count", {"where": {"author.name": "ann"}})
    assert (code, "Unknown field 'author.name'" in text) == ("invalid_input", True)


def test_errors(lite):
    wire = serve(open_blog(lite))
    five = "parent." * 5

    for arguments, expected in [
        (
            {"where": {"autor.name": 1}},
            "Unknown relation 'autor'. Did you mean 'author'?",
        ),
        (
            {"where": {"author.nane": 1}},
            "where.author: Unknown field 'nane'. Did you mean",
        ),
        (
            {"sort": ["author.age"]},
            "in 'author.age': Unknown field 'age'. Use one of: id,",
        ),
        ({"sort": ["name"]}, "Or follow a relation: 'author.name'."),
        ({"where": {"year(author.id)": 1}}, "To filter by a period, use gte and lt."),
        ({"with": ["replies.author"]}, "'with' doesn't nest"),
        ({"sort": ["age"]}, "Relations: author, parent, replies, tags."),
        (
            {"where": {"tags.label": "a"}},
            "'tags' has many rows. Use some, none or every",
        ),
        ({"columns": ["tags.label"]}, "Query tags instead"),
        ({"where": {"author": None}}, "as 'author.<field>'"),
        ({"where": {"author": {"name": "ann"}}}, "as 'author.<field>'"),
        ({"where": {"tags": None}}, "Give some, none or every"),
        ({"where": {"tags": {"some": None}}}, "Must be an object"),
        ({"where": {"tags": {"any": {}}}}, "Use one of: some, none, every."),
        ({"where": {"tags": {"every": {}}}}, "Must not be empty"),
        ({"where": {f"{five}id": 1}}, "at most 4 relations"),
        ({"sort": [f"{five}id"]}, "at most 4 relations"),
        (
            {"where": {"replies": {"some": {"parent." * 4 + "tags": {"some": {}}}}}},
            "at most 5 relations in a row",
        ),
        ({"where": {"OR": [{"parent.parent.parent.id": 1}] * 11}}, "at most 32 times"),
    ]:
        code, text = wire.error("posts_list", arguments)
        assert (code, expected in text) == ("invalid_input", True), text


def test_the_deepest_query(blog):
    """What the limits admit runs. Rules may add more than an old SQLite can parse."""
    path = "parent." * 4
    where = {"NOT": {"replies": {"every": {f"{path}title": {"notIn": ["x", None]}}}}}
    listing = {"where": {"replies": {"some": {f"{path}id": 1}}}, "sort": [f"{path}id"]}
    assert serve(blog).value("posts_list", listing)["docs"] == []
    deep = {"OR": [{"id": {"gt": 0}}, {"author.posts": {"some": {"parent.id": 1}}}]}
    wire = serve(blog, posts={"access": lambda ctx: deep})
    result = wire.call("posts_aggregate", {"where": where})

    if result.get("isError"):
        assert blog.kind == "sqlite"
        assert "nested too deeply" in wire.error("posts_aggregate", {"where": where})[1]
    else:
        assert result["structuredContent"]["groups"] == [{"count()": 2}]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize(
    ("arguments", "jit"),
    [
        ({"where": {"parent." * 3 + "id": 1}}, "on"),
        ({"where": {"parent." * 4 + "id": 1}}, "off"),
        ({"where": {"parent.parent.id": 1, "parent.author.id": 1}}, "off"),
        ({"columns": ["parent." * 4 + "id"]}, "off"),
    ],
)
def test_jit_is_off_for_many_relations(blog, arguments, jit):
    """PostgreSQL would compile past any deadline. Later transactions are unchanged."""
    serve(blog)
    show = sa.text("SHOW jit")

    with blog.context() as ctx:
        ctx.db_session.execute(sa.text("SET jit = on"))
        ctx.db_session.commit()
        ctx.collections.posts.list(**arguments)
        assert ctx.db_session.scalar(show) == jit
        ctx.db_session.commit()
        assert ctx.db_session.scalar(show) == "on"


def test_the_deepest_write(lite):
    deep = {"OR": [{"id": {"gt": 0}}, {"author.posts": {"some": {"parent.id": 1}}}]}
    posts = {"access": lambda ctx: deep}
    serve_blog(open_blog(lite), posts=posts, MCP_BATCH_WRITES=True)
    where = {"NOT": {"replies": {"every": {"parent." * 4 + "id": {"notIn": [None]}}}}}
    step = delete(where=where, expected_count=0)
    text = lite.wire().error(WRITE, {"steps": [step]})[1]
    assert "nested too deeply" in text or "'where' matches 2" in text


def test_truncated_relations_are_named(lite):
    wire = serve(open_blog(lite), MCP_MAX_PAGE_SIZE=1)
    ann, bob = (wire.value("users_get", {"id": id, "with": ["posts"]}) for id in (1, 2))
    assert (ann["_truncated"], "_truncated" in bob) == (["posts"], False)


def test_descriptions_name_what_a_key_points_to(lite):
    serve(open_blog(lite), users={"access": is_ann})

    def description(user):
        return lite.wire(user).tools()["posts_list"]["description"]

    assert "author_id (users.id); parent_id (posts.id)." in description("1")
    assert "author_id (integer); parent_id (posts.id)." in description("2")


@pytest.mark.parametrize(
    ("operations", "released"), [(["get"], 3_267), (["list"], 6_771), (ALL, 20_492)]
)
def test_an_existing_catalog_grows_within_bounds(lite, operations, released):
    """``released`` is the size of the same catalog in version 0.1.0."""
    changes = {name: {"search": ()} for name in MODELS}
    wire = serve_shop(lite, changes, dict.fromkeys(MODELS, operations))
    assert len(json.dumps(wire.tools())) <= 1.4 * released


@pytest.mark.parametrize(
    ("operations", "released"),
    [(["get"], 450), (["list"], 984), (["count"], 567), (ALL, 3_025)],
)
def test_every_target_is_named_once(lite, operations, released):
    """``released`` is the size of the same tools in version 0.1.0."""
    base, keys = sa.orm.declarative_base(), [f"b{n}_id" for n in range(6)]

    class B(base):
        __tablename__ = "b"
        id = sa.Column(sa.Integer, primary_key=True)

    columns = {"id": sa.Column(sa.Integer, primary_key=True), "t": sa.Column(sa.Text)}
    columns |= {key: sa.Column(sa.ForeignKey("b.id")) for key in keys}
    model = type("A", (base,), {"__tablename__": "a", **columns})
    mcp = lite.serve({"a": operations, "organisation_memberships": ["get"]})
    mcp.collection("a", model, fields=[*columns], writable=["t", *keys], access=True)
    mcp.collection("organisation_memberships", B, fields=["id"], access=True)

    tools = [tool for name, tool in lite.wire().tools().items() if name[:2] == "a_"]
    size = sum(len(json.dumps(tool, separators=(",", ":"))) for tool in tools)
    assert size <= 1.4 * released
    assert str(tools).count("(organisation_memberships.id)") == len(keys)
