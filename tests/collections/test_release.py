"""What is declared, what is released, and how it is described."""

import datetime as dt
import json
import uuid
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from flask_questpie_mcp import ConfigurationError, Grant, Principal, Workload
from tests.cli.running import invoke

from .blog import POSTS, Post, is_ann, open_blog, serve_blog
from .columns.test_types import serve as serve_samples
from .mapping.test_models import Person, Ticket
from .site import ALL
from .writing.test_races import Counter


class Base(DeclarativeBase):
    pass


class Product(Base):
    """Something that the shop sells."""

    __tablename__ = "products"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sa.String(120), comment="Shown in the shop.")
    description: Mapped[str | None] = mapped_column(sa.Text)
    status: Mapped[str] = mapped_column(sa.Enum("draft", "on_sale", "withdrawn"))
    price: Mapped[Decimal] = mapped_column(sa.Numeric(8, 2), comment="In euros.")
    stock: Mapped[int] = mapped_column(default=0, comment="Units in the warehouse.")
    weight: Mapped[float | None] = mapped_column(comment="In kilograms.")
    featured: Mapped[bool] = mapped_column(default=False)
    barcode: Mapped[uuid.UUID | None]
    supplier_id: Mapped[int | None]
    released_on: Mapped[dt.date | None]
    updated_at: Mapped[dt.datetime | None]


def test_catalog_size(lite):
    """The six tools of a 12-column model take at most 5,000 bytes."""
    names = Product.__table__.columns.keys()
    lite.collection("products", Product, fields=names, writable=names[1:], access=True)
    tools = list(lite.wire().tools().values())
    assert (len(names), len(tools)) == (12, 6)
    assert len(json.dumps(tools, separators=(",", ":")).encode()) <= 5000


def portability_findings(app):
    report = invoke(app, "check", "--json").json
    assert report["catalog"]["tools"]
    return [each for each in report["findings"] if each["check"] == "portable"]


def test_portable(lite):
    """Tools over every column type keep to the portable profile."""
    assert serve_samples(lite).tools()
    assert portability_findings(lite.app) == []


def test_wide_model(lite):
    """A wide model with long comments still keeps to what hosts accept."""
    columns = {
        f"column_{n}": mapped_column(sa.Integer, comment="Words. " * 9)
        for n in range(90)
    }
    key = {"__tablename__": "wide", "id": mapped_column(sa.Integer, primary_key=True)}
    model = type("Wide", (Base,), key | columns)
    lite.collection(
        "wide", model, fields=list(columns), writable=list(columns), access=True
    )
    assert lite.wire().tools()
    assert portability_findings(lite.app) == []


def test_descriptions(lite):
    """Tools tell of the docstring, comments, types and enum values, and of effects."""
    tools = open_blog(lite).wire().tools()
    text = tools["posts_list"]["description"]
    assert "An article on the blog." in text and "programmers" not in text
    assert "title (text) The headline; " in text
    assert "status (draft|published)" in text
    data = tools["posts_create"]["inputSchema"]["properties"]["data"]
    assert data["required"] == ["title"]
    assert data["properties"]["title"]["maxLength"] == 30
    hints = {verb: tools[f"posts_{verb}"]["annotations"] for verb in ALL}
    assert [v for v in ALL if hints[v]["readOnlyHint"]] == ["list", "count", "get"]
    assert [v for v in ALL if hints[v].get("destructiveHint")] == ["update", "delete"]
    assert not any("outputSchema" in tool for tool in tools.values())


def test_listing(lite):
    """A caller is shown what is released, within its rules and its scopes."""
    serve_blog(open_blog(lite), {"posts": ["list", "create", "delete"], "tags": ALL})
    reads = ["posts_list", "tags_list", "tags_count", "tags_get"]
    assert list(lite.wire(None).tools()) == reads
    assert list(lite.wire("1|collections:read").tools()) == reads
    assert list(lite.wire("1|collections:write").tools()) == ["posts_create"]
    assert list(lite.wire("1|collections:posts:delete").tools()) == ["posts_delete"]
    assert lite.wire().error("posts_get", {"id": 1})[0] == "access_denied"


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"include": ["id", "name", "password"]}, ["id", "name"]),
        ({"exclude": ["email", "password"]}, ["id", "name"]),
        ({"include": ["name", "email"], "exclude": ["email"]}, ["name"]),
        ({"include": []}, []),
    ],
)
def test_narrowing(lite, fields, shown):
    """``include`` and ``exclude`` only narrow, for reads, queries and writes alike."""
    serve_blog(open_blog(lite), {"users": {"operations": ALL, "fields": fields}})
    wire = lite.wire()
    assert list(wire.value("users_get", {"id": 1})) == shown
    assert list(wire.value("users_list")["docs"][0]) == shown
    assert wire.error("users_count", {"where": {"email": None}})[0] == "invalid_input"
    change = {"id": 1, "data": {"email": "a"}}
    assert wire.error("users_update", change)[0] == "invalid_input"
    assert "email" not in str(wire.tools())


def test_schema_resource(lite):
    """A schema resource has the fields, operators and relations of its reader."""
    serve_blog(
        open_blog(lite),
        users={"access": {"read": True, "update": is_ann}},
        MCP_RESOURCES={"collections": ["users"]},
    )

    def read(token):
        uri = "questpie://schema/collections/users"
        result = lite.wire(token).result("resources/read", {"uri": uri})
        return json.loads(result["contents"][0]["text"])

    ann, bob = read("1"), read("2|collections:users:read")
    assert list(ann["fields"]) == ["id", "name", "email"]
    assert list(bob["fields"]) == ["id", "name"]
    assert [who["fields"]["name"]["writable"] for who in (ann, bob)] == [True, False]
    assert "contains" in bob["fields"]["name"]["operators"]
    assert "contains" not in bob["fields"]["id"]["operators"]
    assert ann["relations"] == {"posts": {"collection": "posts", "many": True}}
    assert bob["relations"] == {}


@pytest.mark.parametrize(
    ("users", "reaches"),
    [
        ({"capabilities": ["blog"]}, True),
        ({"capabilities": ["staff"]}, False),
        (None, False),
    ],
)
def test_workload_reach(lite, users, reaches):
    """A workload follows a relation only with the capabilities of its far end."""
    release = {
        "posts": {"operations": ["get"], "workload": {"capabilities": ["blog"]}},
        "users": {"operations": ["get"], "workload": users},
    }
    workload = Workload(
        envelope="job",
        authorize=lambda request: Grant("blog" in request.tool.capabilities or 1 / 0),
        bind=lambda grant, tool: Principal("1"),
    )
    server = serve_blog(open_blog(lite), release).workload_server(lite.app, workload)
    params = {"name": "posts_get", "arguments": {"id": 1, "with": ["author"]}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    text = server.handle(message)["result"]["content"][0]["text"]
    assert ("ann" if reaches else "Unknown relation") in text


@pytest.mark.parametrize(
    ("model", "options", "fix"),
    [
        (dict, {}, "mapped SQLAlchemy class"),
        (Post, {"fields": None}, "exactly one of 'fields'"),
        (Post, {"fields": "title"}, "list of strings"),
        (Post, {"fields": ["titel"]}, "Did you mean 'title'"),
        (Post, {"fields": ["author"]}, "Put it in 'relations'"),
        (Post, {"access": {"write": True}}, "unknown key 'write'"),
        (Post, {"access": Post.id == 1}, "function of 'ctx'"),
        (Post, {"writable": ["title"]}, "not one of its fields"),
        (Post, {"writable": ["id"]}, "generated"),
        (Ticket, {"writable": ["id"]}, "generated"),
        (Person, {"fields": ["type"], "writable": ["type"]}, "generated"),
        (Counter, {"fields": ["version"], "writable": ["version"]}, "generated"),
        (Counter, {}, "field 'version' from which"),
        (Post, {"field_access": {"titel": {"read": False}}}, "not one of its fields"),
        (Post, {"field_access": {"id": {"raed": False}}}, "Did you mean 'read'"),
        (Post, {"field_access": {"id": {"read": is_ann}}}, "is its key"),
        (Post, {"relations": {"autor": "things"}}, "Did you mean 'author'"),
        (Post, {"relations": {"author": "users"}}, "not a declared collection"),
        (Post, {"relations": {"author": "things"}}, "collection of Post"),
        (Post, {"assign": {"author_id": 1}}, "a function of"),
    ],
)
def test_mistakes(lite, model, options, fix):
    """A mistake in a declaration raises, with a message that leads to the fix."""
    mcp = lite.serve(["things"])

    with pytest.raises(ConfigurationError, match=fix):
        mcp.collection("things", model, **{"fields": ["id"], "access": True} | options)
        mcp.scopes(lite.app)


def test_misspelt_exclude(lite):
    """An ``exclude`` that matches nothing raises, where it would have exposed."""
    mcp = lite.serve({"posts": {"operations": ALL, "fields": {"exclude": ["bdoy"]}}})
    mcp.collection("posts", Post, fields=POSTS["fields"], access=True)

    with pytest.raises(ConfigurationError, match="Did you mean 'body'"):
        mcp.scopes(lite.app)


def test_condition_is_no_field_rule(lite):
    """A field rule that gives a SQL condition hides the field."""
    rules = {"email": {"read": lambda ctx: sa.true()}}
    serve_blog(open_blog(lite), users={"field_access": rules})
    assert "email" not in lite.wire().value("users_get", {"id": 1})


def test_maintenance_keeps_field_rules(lite):
    """It skips the row rules, and still sees no field that a rule hides."""
    serve_blog(open_blog(lite))
    runner = lite.app.test_cli_runner()

    def call(tool, arguments):
        args = ["mcp", "call", tool, arguments, "--trusted-maintenance"]
        return json.loads(runner.invoke(args=args).stdout)

    assert call("posts_count", "{}") == {"count": 4}
    assert call("users_get", '{"id": 1}') == {"id": 1, "name": "ann"}
