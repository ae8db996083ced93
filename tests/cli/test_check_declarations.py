"""Slips in a declaration that would otherwise show only in a call."""

import pytest
import sqlalchemy as sa
from flask import abort, g
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from flask_questpie_mcp import authenticated
from tests.support.apps import make_app

from .running import invoke, only


class Base(DeclarativeBase):
    pass


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    body: Mapped[str]
    user_id: Mapped[int]
    language: Mapped[str | None]
    likes: Mapped[int] = mapped_column(default=0)


def posts(release=("list", "create"), **options):
    app, mcp = make_app(MCP_COLLECTIONS={"posts": release})
    usual = {"fields": ["id", "body"], "writable": ["body"], "access": authenticated}
    mcp.collection("posts", Post, **usual | options)
    return app, mcp


def messages(app, check, *flags):
    found = invoke(app, "check", "--json", *flags).json["findings"]
    return [each["message"] for each in found if each["check"] == check]


def typo(ctx):
    return Post.owner_id == ctx.principal.id


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({}, ["user_id"]),
        (
            {"release": {"operations": ["create"], "fields": {"exclude": ["body"]}}},
            ["body", "user_id"],
        ),
        ({"release": ["list", "update"]}, []),
        ({"assign": lambda ctx: {"user_id": 1}}, []),
        ({"before_write": lambda row, operation, ctx: None}, []),
        ({"fields": ["body", "user_id"], "writable": ["body", "user_id"]}, []),
    ],
)
def test_column_that_nothing_fills(options, columns):
    """A released create is warned of for each needed column that has no source."""
    assert messages(posts(**options)[0], "create") == [
        f"'posts' releases create, but its column {column!r} needs a value and is not"
        " writable."
        for column in columns
    ]


def test_rules_run_only_for_a_caller(make_notes):
    """With a caller named, a rule that raises is one error, with what it raised."""
    app, _ = make_notes({"access": typo})
    assert invoke(app, "check", "--strict").code == 0
    ran = invoke(app, "check", "--json", "--user", "ann")
    message = only(ran.json["findings"], "rule")["message"]
    assert (ran.code, ran.err) == (1, "")
    assert message.startswith(f"notes: The rule typo ({__file__}:")
    assert message.endswith(
        "raised, so it denies. AttributeError: type object 'Post' has no attribute"
        " 'owner_id'"
    )


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"access": {"read": lambda ctx: ctx.principal}}, "returned Principal"),
        ({"access": {"read": lambda ctx: Post.user_id}}, "is a value, not a condition"),
        ({"access": {"delete": typo}}, "raised"),
        ({"field_access": {"body": {"write": lambda ctx: None}}}, "returned NoneType"),
        ({"release": {"operations": {"list": lambda ctx: 1}}}, "returned int"),
    ],
)
def test_rule_that_denies_by_mistake(options, fault):
    """Row, field and release rules are all run, released or not."""
    (message,) = messages(posts(**options)[0], "rule", "--user", "ann")
    assert fault in message


@pytest.mark.parametrize(
    ("options", "places"),
    [
        ({"field_access": {"body": {"read": typo}}}, ["posts.body"]),
        ({"field_access": {"body": {"write": typo}}}, ["posts.body"]),
        ({"release": {"operations": {"list": typo}}}, ["posts_list"]),
        ({"access": typo}, []),
    ],
)
def test_rules_under_maintenance(options, places):
    """As in a call, maintenance runs field and release rules, and skips ``access``."""
    found = messages(posts(**options)[0], "rule", "--trusted-maintenance")
    assert [message.partition(":")[0] for message in found] == places


def test_rules_of_other_things():
    """Tools, prompts and resources have their rules run too."""
    app, mcp = make_app()
    mcp.tool("t", access=lambda ctx: 1, scopes=False)(lambda args, ctx: "")
    mcp.prompt("p", access=lambda ctx: 1, scopes=False)(lambda args, ctx: "")
    mcp.resource("a://b", name="r", access=lambda ctx: 1, scopes=False)(
        lambda args, ctx: ""
    )
    found = messages(app, "rule", "--anonymous")
    assert [message.partition(":")[0] for message in found] == ["t", "p", "r"]


@pytest.mark.parametrize("caller", [["--user", "ann"], ["--anonymous"]], ids=" ".join)
def test_sound_rules(make_notes, caller):
    """A rule that allows some rows, or plainly denies, is no finding."""
    assert invoke(make_notes()[0], "check", "--strict", *caller).code == 0


def test_hook_in_the_way_of_the_rules():
    """Rules that could not be run are not taken to be sound."""
    app, _ = posts()
    app.before_request(lambda: abort(403))
    (message,) = messages(app, "rule", "--user", "ann")
    assert message.startswith("No rule could be run. A request hook")


def test_type_that_holds_something_unknown():
    """A type is reported if it says nothing, and trying it shows nothing."""

    class Sealed(sa.TypeDecorator):
        impl, cache_ok = sa.Text, True

        def process_result_value(self, value, dialect):
            return g.vault.open(value)

    class Letter(Base):
        __tablename__ = "letters"
        id: Mapped[int] = mapped_column(primary_key=True)
        unknown = mapped_column(Sealed)
        annotated: Mapped[str] = mapped_column(Sealed)

    app, mcp = make_app(MCP_COLLECTIONS={"letters": ["list"]})
    mcp.collection("letters", Letter, fields=["unknown", "annotated"], access=True)
    [message] = messages(app, "type")
    assert "'unknown'" in message and "Sealed" in message


def test_says_when_the_rules_were_not_run(make_notes):
    """It is a plain line, which fails no strict check and is not in the JSON."""
    app, _ = make_notes()
    ran = invoke(app, "check", "--strict")
    assert ran.code == 0
    assert "The rules were not run. Pass --user ID" in ran.rows[-3]
    assert "not run" not in invoke(app, "check", "--user", "ann").out
    assert invoke(app, "check", "--json").json["findings"] == []


@pytest.mark.parametrize(
    ("rule", "fix"),
    [
        (lambda ctx: {"usr_id": 1}, "Correct that part of the filter."),
        (lambda ctx: Post.user_id, "Correct the SQL condition"),
        (typo, "Correct the rule."),
        (lambda ctx: None, "Return True or False"),
    ],
)
def test_one_error_and_fix_for_each_cause(rule, fix):
    """A rule that four actions share is reported once."""
    ran = invoke(posts(access=rule)[0], "check", "--json", "--user", "ann")
    assert only(ran.json["findings"], "rule")["fix"].startswith(fix)


def test_tenant_compared_with_an_integer():
    """A tenant is a string, so the fix shows how to compare it with an integer key."""
    app, _ = posts(access=lambda ctx: {"user_id": ctx.tenant})
    ran = invoke(app, "check", "--json", "--user", "ann", "--tenant", "7")
    assert "int(ctx.tenant)" in only(ran.json["findings"], "rule")["fix"]


def test_two_invalid_filters_are_two_errors():
    access = {"read": lambda ctx: {"usr_id": 1}, "create": lambda ctx: {"bdy": ""}}
    read, create = messages(posts(access=access)[0], "rule", "--user", "ann")
    assert "'usr_id'" in read and "'bdy'" in create


def test_aggregate_without_list():
    found = invoke(posts(["aggregate"])[0], "check", "--json").json["findings"]
    assert only(found, "release")["fix"] == "Add 'list' to its operations."
