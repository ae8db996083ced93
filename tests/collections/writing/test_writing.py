"""Creating, updating and deleting, under rules."""

import sys
from functools import partial

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase

from flask_questpie_mcp import ToolError, authenticated, public_error_code
from tests.collections.blog import (
    Post,
    User,
    is_ann,
    open_blog,
    own,
    serve_blog,
    visible,
)
from tests.collections.site import Site
from tests.support.wire import text_of

POSTS = "SELECT * FROM posts ORDER BY id"
SQLITE_MODES = [{"isolation_level": None}]

if sys.version_info >= (3, 12):
    SQLITE_MODES += [{"autocommit": True}, {"autocommit": False}]


def test_round_trip(blog):
    """A record is created with defaults and assigned values, updated and deleted."""
    wire = blog.wire("2")
    post = wire.value("posts_create", {"data": {"title": "New", "status": None}})
    assert post == {
        "id": 5,
        "title": "New",
        "body": None,
        "status": "draft",
        "views": 0,
        "author_id": 2,
        "parent_id": None,
    }
    changed = wire.value("posts_update", {"id": 5, "data": {"body": "Text"}})
    assert changed == post | {"body": "Text"} == wire.value("posts_get", {"id": 5})
    assert wire.value("posts_delete", {"id": "5"}) == {"deleted": True, "id": 5}
    assert blog.sql("SELECT count(*) FROM posts") == [(4,)]


def test_null_and_clear(blog):
    """A null leaves a field as it is, as does leaving it out. ``clear`` sets NULL."""
    wire = blog.wire()
    before = wire.value("posts_get", {"id": 1})
    result = wire.call("posts_update", {"id": 1, "data": {"body": None, "title": "B"}})
    assert result["structuredContent"] == before | {"title": "B"}
    assert "null changes nothing: body" in text_of(result)
    result = wire.call(
        "posts_update", {"id": 1, "data": {"body": None}, "clear": "body"}
    )
    assert len(result["content"]) == 1
    assert blog.sql("SELECT body FROM posts WHERE id = 1") == [(None,)]


def test_readable_but_not_yours(blog):
    """A readable row outside the operation's rule is denied, and stays as it is."""
    before, wire = blog.sql(POSTS), blog.wire()
    update = {"id": 3, "data": {"title": "Mine"}}
    assert wire.error("posts_update", update)[0] == "access_denied"
    assert wire.error("posts_delete", {"id": 3})[0] == "access_denied"
    assert blog.sql(POSTS) == before


def test_rule_holds_afterwards(blog):
    """No write takes a row out of its operation's rule."""

    def drafts(ctx):
        return own(ctx) & (Post.status == "draft")

    access = {"read": visible, "create": drafts, "update": drafts}
    serve_blog(blog, posts={"access": access})
    before, wire = blog.sql(POSTS), blog.wire()
    data = {"title": "Out", "status": "published"}
    assert wire.error("posts_create", {"data": data})[0] == "access_denied"
    assert wire.error("posts_update", {"id": 2, "data": data})[0] == "access_denied"
    assert blog.sql(POSTS) == before
    assert wire.value("posts_create", {"data": {"title": "In"}})["status"] == "draft"


def test_foreign_key(blog):
    """A written foreign key must name a readable row; hidden and missing are alike."""
    wire = blog.wire()

    for tool, id in [("posts_create", None), ("posts_update", 1)]:
        hidden, missing = (
            wire.error(tool, {"id": id, "data": {"title": "Re", "parent_id": parent}})
            for parent in (4, 99)
        )
        assert hidden == missing
        assert hidden[1] == "data.parent_id: Refers to a record that does not exist."

    data = {"title": "Re", "parent_id": 3}
    assert wire.value("posts_create", {"data": data})["parent_id"] == 3


def test_foreign_key_not_written(lite):
    """A key that is assigned, or sent back unchanged, need not be readable."""
    serve_blog(open_blog(lite), users={"access": False})
    wire = lite.wire("2")
    assert wire.value("posts_create", {"data": {"title": "A"}})["author_id"] == 2
    assert wire.value("posts_update", {"id": 3, "data": {"parent_id": 2}})["id"] == 3


def test_constraint(blog):
    """A broken constraint is a conflict, with no SQL and no values."""
    code, text = blog.wire().error("users_update", {"id": 2, "data": {"name": "ann"}})
    assert (code, text) == (
        "conflict",
        "data.name: A record with this value already exists.",
    )


class Billing(DeclarativeBase):
    pass


class Invoice(Billing):
    __tablename__ = "invoice"
    id = sa.Column(sa.Integer, primary_key=True, autoincrement=False)
    org = sa.Column(sa.Integer, default=1)
    number = sa.Column("no", sa.String(20))
    year = sa.Column(sa.Integer)
    ref = sa.Column(sa.String(20))
    code = sa.Column(sa.String(20), unique=True, index=True)
    secret = sa.Column(sa.String(20), unique=True)
    __table_args__ = (sa.UniqueConstraint("org", "no", "year"),)


@pytest.mark.parametrize(
    ("data", "start"),
    [
        ({"number": "x' for key 'ref", "year": 1}, "data.number, data.year: A record"),
        ({"id": 1}, "data.id: A record with this value"),
        ({"code": "a"}, "data.code: A record with this value"),
        ({"ref": "a"}, "data.ref: A record with this value"),
        ({"ref": "copies the secret"}, "A record with one of these values"),
    ],
)
def test_duplicate_names_its_writable_fields(site, data, start):
    """Whether or not the model declares or names the key, and never a hidden field."""

    def hook(row, operation, ctx):
        row.secret = "a" if row.ref == "copies the secret" else None

    first = Invoice(
        id=1, number="x' for key 'ref", year=1, ref="a", code="a", secret="a"
    )
    site.create(Billing, first)
    site.sql("CREATE UNIQUE INDEX from_a_migration ON invoice (ref)")
    names = ["id", "number", "year", "ref", "code"]
    site.collection(
        "invoices",
        Invoice,
        fields=[*names, "org"],
        writable=names,
        access=True,
        before_write=hook,
    )
    code, text = site.wire().error("invoices_create", {"data": {"id": 2} | data})
    assert code == "conflict" and text.startswith(start)
    assert text.endswith(" already exists.")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"data": {"author_id": 2}}, "data.author_id: This field is read-only."),
        ({"data": {"id": 7}}, "data.id: This field is read-only."),
        (
            {"data": {"titel": "a"}},
            "data: Unknown field 'titel'. Did you mean 'title'?",
        ),
        (
            {"data": {"status": "gone"}},
            "data.status: Must be one of: draft, published.",
        ),
        (
            {"data": {"title": 5, "views": "x"}},
            "data.title: Not a valid string.\ndata.",
        ),
        ({"data": ["title"]}, "data: Must be an object."),
        ({"clear": ["title"]}, "clear: The field 'title' can't be cleared."),
        ({"clear": ["bdoy"]}, "clear: Unknown field 'bdoy'. Did you mean 'body'?"),
        ({"data": {"body": "a"}, "clear": ["body"]}, "clear: The field 'body' has a"),
        ({"title": "a"}, "arguments: Unknown argument 'title'."),
        ({"expected_version": 1}, "arguments: Unknown argument 'expected_version'."),
    ],
)
def test_bad_update(lite, arguments, expected):
    """A bad update is refused with its cause."""
    code, text = open_blog(lite).wire().error("posts_update", {"id": 1, **arguments})
    assert (code, text[: len(expected)]) == ("invalid_input", expected)


def test_missing_field(lite):
    """A create names the required field that it lacks."""
    error = open_blog(lite).wire().error("posts_create", {"data": {"title": None}})
    assert error == ("invalid_input", "data.title: Missing data for required field.")


def test_field_write_rule(lite):
    """A field with a write rule is written only by those whom it allows."""
    serve_blog(open_blog(lite), users={"field_access": {"email": {"write": is_ann}}})
    arguments = {"id": 2, "data": {"email": "new@example.com"}}
    assert lite.wire("2").error("users_update", arguments)[0] == "access_denied"
    assert lite.wire("1").value("users_update", arguments)["email"] == "new@example.com"


@pytest.mark.parametrize(
    ("token", "release", "access"),
    [
        ("1|collections:posts:write", ["get", "create"], authenticated),
        ("1", ["count", "create"], authenticated),
        ("1", {"operations": {"get": lambda ctx: False, "create": True}}, True),
        ("1", ["get", "create"], {"create": True}),
        ("1", ["get", "create"], {"create": True, "read": lambda ctx: Post.id < 5}),
    ],
)
def test_result_is_only_the_key(lite, token, release, access):
    """A caller who could not read the row is given its key alone."""
    serve_blog(open_blog(lite), {"posts": release}, posts={"access": access})
    assert lite.wire(token).value("posts_create", {"data": {"title": "A"}}) == {"id": 5}


def test_hooks(blog):
    """``before_write`` may change the row, and ``after_commit`` sees it stored."""
    events = []

    def before_write(row, operation, ctx):
        row.title = row.title.upper()

    def after_commit(row, operation, ctx):
        stored = blog.sql("SELECT title FROM posts WHERE id = 5")
        events.append((operation, row.title, stored, ctx.principal.id))

    serve_blog(blog, posts={"before_write": before_write, "after_commit": after_commit})
    wire = blog.wire()
    assert wire.value("posts_create", {"data": {"title": "a"}})["title"] == "A"
    wire.value("posts_update", {"id": 5, "data": {"title": "b"}})
    wire.value("posts_delete", {"id": 5})
    assert events == [
        ("create", "A", [("A",)], "1"),
        ("update", "B", [("B",)], "1"),
        ("delete", "B", [], "1"),
    ]


def test_before_write_is_checked(blog):
    """``before_write`` may refuse, and can't take a row out of its rule."""
    committed = []

    def before_write(row, operation, ctx):
        if operation == "delete":
            raise ToolError("Posts are for ever.")

        row.author_id = 2

    hooks = {
        "before_write": before_write,
        "after_commit": lambda *a: committed.append(a),
    }
    serve_blog(blog, posts=hooks)
    before, wire = blog.sql(POSTS), blog.wire()
    assert wire.error("posts_delete", {"id": 2}) == (
        "tool_error",
        "Posts are for ever.",
    )
    assert wire.error("posts_update", {"id": 1, "data": {}})[0] == "access_denied"
    assert (blog.sql(POSTS), committed) == (before, [])


def test_failing_after_commit(lite, caplog):
    """A failure of ``after_commit`` is logged, and the write stands."""
    serve_blog(open_blog(lite), posts={"after_commit": lambda *arguments: 1 / 0})
    assert lite.wire().value("posts_create", {"data": {"title": "A"}})["id"] == 5
    assert "ZeroDivisionError" in caplog.text


def test_assigned_and_writable(lite):
    """An assigned field is never the caller's to write, even if it is ``writable``."""
    serve_blog(
        open_blog(lite), posts={"writable": ["title", "author_id"], "access": True}
    )
    wire, data = lite.wire(), {"title": "A", "author_id": 2}
    refusal = "invalid_input", "data.author_id: This field is read-only. Leave it out."
    assert wire.error("posts_create", {"data": data}) == refusal
    assert wire.error("posts_update", {"id": 1, "data": data}) == refusal
    assert wire.value("posts_create", {"data": {"title": "A"}})["author_id"] == 1


def test_assign_is_for_creating(lite):
    """An update keeps what was assigned, also where ``assign`` would raise."""
    serve_blog(open_blog(lite), posts={"access": True})

    for token in ("2", None):
        changed = lite.wire(token).value(
            "posts_update", {"id": 1, "data": {"views": 1}}
        )
        assert changed["author_id"] == 1


def by_statements(ctx):
    if ctx.principal.id == "9":
        return {}

    return dict(author_id=1) if ctx.principal else None


def by_computed_key(ctx):
    return {"_".join(["author", "id"]): int(ctx.principal.id)}


@pytest.mark.parametrize(
    ("assign", "others"),
    [
        (lambda ctx: {"author_id": int(ctx.principal.id)}, None),
        (lambda ctx: {"author": ctx.principal.id}, None),
        (by_statements, None),
        (by_computed_key, "invalid_input"),
        (lambda ctx: {"status": "draft", **by_statements(ctx)}, "invalid_input"),
        (partial(by_statements), "invalid_input"),
    ],
)
def test_assign_raises_on_update(lite, caplog, assign, others):
    """What it would set stays protected. If that can't be known, all fields do."""
    posts = {"writable": ["title", "author_id"], "access": True, "assign": assign}
    serve_blog(open_blog(lite), posts=posts, users={"access": True})
    wire, before = lite.wire(None), lite.sql(POSTS)
    refused = wire.error("posts_update", {"id": 1, "data": {"author_id": 2}})
    assert (refused[0], lite.sql(POSTS)) == ("invalid_input", before)
    result = wire.call("posts_update", {"id": 1, "data": {"title": "New"}})
    assert public_error_code(result) == others
    assert ("Have it return a dict for this caller" in caplog.text) == bool(others)


def test_assigned_relationship(lite):
    """Its foreign key is assigned too."""
    posts = {"writable": ["title", "author_id"], "access": True}
    posts["assign"] = lambda ctx: {"author": ctx.db_session.get(User, 1)}
    serve_blog(open_blog(lite), posts=posts)
    wire, data = lite.wire(), {"title": "A", "author_id": 2}
    assert wire.error("posts_create", {"data": data})[0] == "invalid_input"
    assert wire.error("posts_update", {"id": 1, "data": data})[0] == "invalid_input"
    assert wire.value("posts_create", {"data": {"title": "A"}})["author_id"] == 1


def test_delete_with_dependants(blog):
    """It is a conflict, though what the database refuses is their keys' being null."""
    code, text = blog.wire().error("users_delete", {"id": 2})
    assert (code, text.split(".")[0]) == (
        "conflict",
        "Other records still refer to this one",
    )


def test_misspelt_assign(lite, caplog):
    """The log names the key, and the nearest attribute."""
    serve_blog(open_blog(lite), posts={"assign": lambda ctx: {"autor_id": 1}})
    assert lite.wire().error("posts_create", {"data": {"title": "a"}})[0] == "internal"
    assert "'autor_id'" in caplog.text and "Did you mean 'author_id'?" in caplog.text


@pytest.mark.parametrize("mode", SQLITE_MODES, ids=str)
def test_sqlite_transaction_modes(lite, mode):
    """A write is stored, whichever way the driver is told to handle transactions."""
    open_blog(lite)
    other = Site(lite.engine.url, connect_args=mode)
    serve_blog(other)
    other.wire().value("posts_update", {"id": 1, "data": {"title": "New"}})
    assert lite.sql("SELECT title FROM posts WHERE id = 1") == [("New",)]


def test_refused_write_on_autocommit(blog):
    """No rollback at the call's end could take it back."""
    other, before = Site(blog.engine.url, isolation_level="AUTOCOMMIT"), blog.sql(POSTS)
    serve_blog(
        other, posts={"access": {"read": True, "update": lambda ctx: {"views": 5}}}
    )
    result = other.wire().call("posts_update", {"id": 1, "data": {"views": 6}})
    other.engine.dispose()
    assert result["isError"] and blog.sql(POSTS) == before


def test_savepoint_only_where_an_error_can_be_caught(blog):
    """A tool's error ends its call, but the app's own code may go on."""
    with blog.statements() as seen:
        blog.wire().value("posts_update", {"id": 1, "data": {"views": 6}})

    assert seen and not any("SAVEPOINT" in each for each in seen)

    with blog.statements() as seen, blog.context() as ctx:
        ctx.collections.posts.update(1, {"views": 7})
        ctx.db_session.commit()

    assert any("SAVEPOINT" in each for each in seen)
