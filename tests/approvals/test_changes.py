"""What a person is shown of a collection's writes, and that only that is stored."""

import json
import random
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from marshmallow import Schema, fields
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from tests.collections.batching import (
    WRITE,
    create,
    delete,
    link,
    open_batches,
    update,
)
from tests.collections.blog import POSTS, Post, User, is_ann
from tests.collections.columns.test_column_table import cases_for, model_of
from tests.signin.flows import Page
from tests.support.wire import Wire

from .office import SIGN_IN, Person, link_of, serve_office


def question(site, name, arguments, token="1"):
    wire = Wire(site.app, token, capabilities={"elicitation": {}})
    result = wire.call(name, arguments)
    assert "inputRequests" in result, result
    return result["inputRequests"]["confirm"]["params"]["message"]


def test_every_step_is_shown(site):
    """Nothing is written to find that out, and no hook runs."""
    hooks = []
    serve_office(
        open_batches(site),
        posts={"confirm": ["delete"], "before_write": lambda *args: hooks.append(args)},
    )
    steps = [
        create(title="a", views="7"),
        update(1, title="b", parent_id={"step": 0}) | {"clear": ["body"]},
        link(2, [1]),
        delete(where={"views": 9}, expected_count=1),
        delete({"step": 0}),
    ]

    with site.statements() as seen:
        asked = question(site, WRITE, {"steps": steps})

    assert asked.splitlines() == [
        "Create 1 record in posts, and update 1 record in posts, and link 1 record to"
        " posts, and delete 2 records in posts?",
        "",
        "Create posts (new record 1)",
        '  title: "a"',
        "  views: 7",
        "",
        'Update posts 1 (status: "published")',
        '  title: "Hello" → "b"',
        '  body: "Hi" → null',
        "  parent_id: null → (new record 1)",
        "",
        'Link posts 2 (title: "Ann\'s draft", body: null, status: "draft")',
        '  tags: "1 · news"',
        "",
        'Delete posts 2 (title: "Ann\'s draft", body: null, status: "draft")',
        "Delete posts (new record 1)",
    ]
    assert not hooks
    assert not [sql for sql in seen if sql.startswith(("INSERT", "UPDATE", "DELETE"))]


@pytest.mark.parametrize(
    ("step", "code"),
    [
        (delete(4), "not_found"),
        (delete(3), "access_denied"),
        (delete({"step": 3}), "invalid_input"),
        (delete(where={"status": "published"}, expected_count=2), "access_denied"),
        (delete(where={"author_id": 1}, expected_count=1), "conflict"),
        (delete(where={"author_id": 1}, expected_count=3), "conflict"),
        (update(1, status="lost"), "invalid_input"),
        (update(1, author_id=2), "invalid_input"),
        (update(1, parent_id=4), "invalid_input"),
        (create(body="No title"), "invalid_input"),
        (create(title="a", parent_id=4), "invalid_input"),
        (link(1, [2]), "not_found"),
        (link(1, [1], "replies"), "invalid_input"),
    ],
)
def test_call_that_would_fail_does_not_ask(office, step, code):
    assert office.wire().error(WRITE, {"steps": [step]})[0] == code


RULES = {
    "filter": lambda ctx: {"author_id": 1, "status": "draft", "views": {"lt": 10}},
    "sql": lambda ctx: (
        (Post.author_id == 1)
        & Post.status.in_(["draft"])
        & ((Post.views < 10) | (Post.title == "Another title"))
        & Post.author.has(name="ann")
    ),
}


def serve_with_rule(site, rule, **options):
    access = POSTS["access"] | {"create": rule, "update": rule}
    serve_office(site, posts={"access": access} | options)


@pytest.mark.parametrize("form", RULES)
def test_values_that_fail_the_rule_do_not_ask(site, form):
    """The error is the one that the write would give, and good values still ask."""
    refused = [
        update(2, status="published"),
        update(2, views=10),
        update(where={"views": 9}, expected_count=1, views=10),
        create(title="a", status="published"),
        create(title="a", views=10),
    ]
    serve_with_rule(open_batches(site), RULES[form], confirm=None)
    errors = [site.wire().error(WRITE, {"steps": [step]}) for step in refused]
    assert all("with these values" in text for _, text in errors)

    serve_with_rule(site, RULES[form])
    assert [site.wire().error(WRITE, {"steps": [step]}) for step in refused] == errors

    for step in (update(2, views=3, status="draft"), create(title="a")):
        assert link_of(site.wire().call(WRITE, {"steps": [step]}))


@pytest.mark.parametrize("by", ["hook", "event", "earlier step"])
def test_values_that_may_yet_pass_the_rule_ask(office, by):
    def lower(row):
        row.views = 0

    def listener(mapper, connection, row):
        lower(row)

    hook = {"before_write": lambda row, *args: lower(row)} if by == "hook" else {}
    serve_with_rule(office, RULES["sql"], **hook)
    steps = [update(2, title="Another title")] * (by == "earlier step")
    call = WRITE, {"steps": [*steps, update(2, views=10)]}

    with ExitStack() as stack:
        if by == "event":
            sa.event.listen(Post, "before_update", listener)
            stack.callback(sa.event.remove, Post, "before_update", listener)

        Person(office.app).decide(link_of(office.wire().call(*call)))
        assert office.wire().value(*call)


def test_rule_compares_new_values_as_their_column_would(site):
    """A call asks exactly if, without ``confirm``, it would have been stored."""
    open_batches(site)
    rules = [
        lambda ctx: Post.author == ctx.db_session.get(User, 1),
        lambda ctx: Post.author == ctx.db_session.get(User, 2),
        lambda ctx: (
            Post.author_id == sa.type_coerce(ctx.principal.id, sa.types.NullType)
        ),
        lambda ctx: Post.title == "TITLE",
        lambda ctx: sa.func.length(Post.title).between(1, 5),
        lambda ctx: {"title": {"contains": "itl"}},
        lambda ctx: {"NOT": {"title": {"in": ["title"]}}},
    ]
    call, rule = ("posts_create", {"data": {"title": "title"}}), None
    serve_with_rule(site, lambda ctx: rule(ctx), confirm=None)
    direct = site.wire()
    serve_with_rule(site, lambda ctx: rule(ctx))

    for rule in rules:  # noqa: B007
        expected = "access_denied" if direct.call(*call).get("isError") else None
        assert site.wire().error(*call)[0] == (expected or "approval_required")


def test_only_what_the_caller_reads(office):
    """A hidden field, or a token that can only write, shows just what was sent."""
    rules = {"body": {"read": is_ann}}
    serve_office(office, posts={"field_access": rules})
    office.sql("UPDATE posts SET body = 'Private'")
    arguments = {"id": 3, "data": {"title": "a", "body": "Sent"}}
    asked = question(office, "posts_update", arguments, "2")
    assert 'body: (hidden) → "Sent"' in asked
    url = link_of(office.wire("2").call("posts_update", arguments))
    page = Person(office.app, "2").read(url)
    assert "50% off" in page and "Private" not in page and "Sent" in page

    # A change to what is hidden doesn't show as a new question.
    office.sql("UPDATE posts SET body = 'Other'")
    assert link_of(office.wire("2").call("posts_update", arguments)) == url

    serve_office(office, release={"posts": ["update"]})
    asked = question(office, "posts_update", {"id": 1, "data": {"title": "a"}})
    assert asked.endswith('Update posts 1\n  title: (hidden) → "a"')


def test_values_stay_text(office, ann):
    title, body = "<i>no value</i>\u202e", "x" * 60_000 + "end"
    office.sql(sa.update(Post).values(body="y" * 100_000))
    arguments = {"id": 1, "data": {"title": title, "body": body}}
    page = ann.get(link_of(office.wire().call("posts_update", arguments))).text
    assert "&lt;i&gt;no value&lt;/i&gt;&lt;U+202E&gt;" in page and "\u202e" not in page
    assert body in page and "y" * 70_000 not in page


@pytest.mark.filterwarnings("ignore:TypeDecorator EncryptedType.. will not produce")
@pytest.mark.filterwarnings("ignore:Type object .*mysql.* OperatorClass")
def test_every_column_type(site):
    """Old and new values are shown as ``get`` gives them, before and after."""
    if site.kind == "postgresql":
        site.sql("CREATE EXTENSION citext; CREATE EXTENSION hstore")
        site.sql(f"ALTER DATABASE {site.engine.url.database} SET timezone = 'UTC'")
        site.engine.dispose()

    cases = cases_for(site, accepted=True)
    (model := model_of(cases)).metadata.create_all(site.engine)
    options = {"fields": ["id", *cases], "writable": [*cases], "confirm": ["update"]}
    wire = site.collection("rows", model, access=True, **options)
    old, new = ({name: cases[name].values[n] for name in cases} for n in (0, 1))
    wire.value("rows_create", {"data": old})
    lines = question(site, "rows_update", {"id": 1, "data": new}).splitlines()[3:]
    pairs = (line.strip().split(": ", 1) for line in lines)
    shown = {name: [*map(json.loads, text.split(" → "))] for name, text in pairs}
    # MySQL is given a SET as text, with commas.
    new |= {name: ",".join(new[name]) for name in cases if name.startswith("set_")}
    assert shown == {name: [old[name], new[name]] for name in cases}


def test_earlier_step_cannot_swap_the_rows(office, ann):
    steps = [
        update(1, views=9),
        update(2, views=0),
        delete(where={"views": 9}, expected_count=1),
    ]
    ann.decide(link_of(office.wire().call(WRITE, {"steps": steps})))
    code, text = office.wire().error(WRITE, {"steps": steps})
    assert code == "conflict" and "other records than the user was shown" in text
    assert len(office.sql(sa.select(Post.id))) == 4


def test_changed_row_asks_again(office, ann):
    call = "posts_update", {"id": 1, "data": {"title": "New"}}
    url = link_of(office.wire().call(*call))
    office.sql("UPDATE posts SET title = 'Edited'")
    assert "have changed since" in ann.read(url)
    ann.decide(url)
    assert "Edited" in ann.read(link_of(office.wire().call(*call)))
    assert "replaced" in ann.read(url)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    lines: Mapped[list["OrderLine"]] = relationship(cascade="all")


class OrderLine(Base):
    __tablename__ = "order_lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(sa.ForeignKey(Order.id))


class Margin(Base):
    __tablename__ = "margins"
    id: Mapped[int] = mapped_column(primary_key=True)
    line_id: Mapped[int] = mapped_column(
        sa.ForeignKey(OrderLine.id, ondelete="CASCADE")
    )


class Shop(Base):
    __tablename__ = "shop"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str | None] = mapped_column(sa.String(20))


def test_cascades_are_named_but_not_counted(lite):
    lite.create(Base, Order(lines=[OrderLine()]))
    mcp = lite.serve(["orders", "order_lines"])
    options = {"fields": ["id"], "access": True}
    relations = {"lines": "order_lines"}
    mcp.collection("orders", Order, confirm=["delete"], relations=relations, **options)
    mcp.collection("order_lines", OrderLine, **options)
    asked = question(lite, "orders_delete", {"id": 1})
    assert asked.endswith("belongs to them in: lines, other records.")


def test_global_with_a_schema(lite):
    """The value is shown as the schema will store it, with or without a row."""

    class Trimmed(fields.String):
        def _deserialize(self, value, *args, **kwargs):
            return value.strip()

    lite.create(Base)
    mcp = lite.serve(
        MCP_GLOBALS={"shop": ["get", "update"]}, SERVER_NAME="127.0.0.1", **SIGN_IN
    )
    mcp.metadata.create_all(lite.engine)
    schema = Schema.from_dict({"name": Trimmed()})
    options = {"writable": ["name"], "confirm": ["update"], "access": True}
    mcp.global_("shop", Shop, schema=schema, **options)
    call = "shop_update", {"data": {"name": " A "}}
    assert question(lite, *call) == 'Update shop?\n\nUpdate shop\n  name: "A"'
    Person(lite.app).decide(link_of(lite.wire().call(*call)))
    assert lite.wire().value(*call)["name"] == "A"
    assert question(lite, *call).endswith('name: "A" → "A"')


def shown_on(html):
    """Return each record's id on a page, with its old and new title if it has them."""
    from selectolax.lexbor import LexborHTMLParser

    return {
        int(record.css_first(".mcp-badge").text()): [
            each.text() for each in record.css("del, ins")
        ]
        for record in LexborHTMLParser(html).css(".mcp-record")
    }


def test_what_is_stored_was_shown(site):
    """Whatever others write before and after the decision, it is that or nothing."""
    serve_office(open_batches(site), MCP_RATE_LIMIT="10000/minute")
    site.sql("UPDATE posts SET parent_id = NULL")
    agent, ann, draw = site.wire(), Person(site.app), random.Random(27)
    outcomes = []

    def titles():
        return dict(site.sql(sa.select(Post.id, Post.title)))

    def interfere():
        some = Post.id == draw.choice([*titles()])

        if statement := draw.choice(
            [
                [sa.update(Post).where(some).values(title=f"t{draw.randrange(99)}")],
                [sa.update(Post).where(some).values(views=draw.randrange(2))],
                [sa.update(Post).where(Post.id > 4).values(views=1 - Post.views)],
                [sa.insert(Post).values(title="late", author_id=1, views=0)],
                *[None] * 6,
            ]
        ):
            site.sql(statement[0])

    for number in range(25):
        site.add(Post(title=f"p{number}", author_id=1, views=0))
        site.add(Post(title=f"Bob's secret {number}", author_id=2, views=0))
        where = {"views": 0, "author_id": 1, "id": {"gt": 4}}
        count = agent.value("posts_count", {"where": where})["count"]
        target = draw.choice(
            [{"id": max(titles()) - 1}, {"where": where, "expected_count": count}]
        )
        step = draw.choice([delete(**target), update(**target, title=f"n{number}")])
        url = link_of(agent.call(WRITE, {"steps": [step]}))
        interfere()
        page = ann.get(url).text
        form = {"csrf_token": Page(page).csrf_token, "decision": "approve"}
        ann.http.post(url, data=form)
        interfere()
        before, result = titles(), agent.call(WRITE, {"steps": [step]})
        after = titles()
        changed = {
            id: [before[id], after[id]] if id in after else []
            for id in before
            if before[id] != after.get(id)
        }
        outcomes.append(bool(result.get("isError")))
        assert changed == ({} if outcomes[-1] else shown_on(page))
        assert "secret" not in page

    assert 3 < sum(outcomes) < 22
