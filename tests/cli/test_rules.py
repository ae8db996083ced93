"""``flask mcp rules``, and what ``check`` says of the rows that a caller reaches."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Query, sessionmaker, with_loader_criteria

from tests.collections.blog import Post, open_blog, own, serve_blog
from tests.collections.site import Site

from .running import invoke, only


@pytest.fixture
def blog(tmp_path, dispose_engines):
    return open_blog(Site(f"sqlite:///{tmp_path}/blog.sqlite"))


def run(blog, access, *args):
    serve_blog(blog, posts={"access": access}).user_loader(lambda principal: principal)
    return invoke(blog.app, *args, "--user", "1")


def findings(blog, access, check):
    found = run(blog, access, "check", "--json").json["findings"]
    return [(f["level"], f["message"]) for f in found if f["check"] == check]


def test_each_form_of_rule(database_url):
    access = {
        "read": lambda ctx: own(ctx) | Post.title.like("50%"),
        "create": True,
        "update": lambda ctx: {"author_id": 2, "status": "draft"},
    }
    ran = run(open_blog(Site(database_url)), access, "rules", "posts")
    assert ran.code == 0
    assert ran.rows[::2] == [
        "posts read: 3 of 4 rows",
        "posts create: 4 of 4 rows",
        "posts update: 1 of 4 rows",
        "posts delete: 0 of 4 rows",
    ]
    read, create, update, delete = ran.rows[1::2]
    assert read.endswith("WHERE posts.author_id = 1 OR posts.title LIKE '50%'")
    assert "'draft'" in update
    assert (create, delete) == ("True", "False")


def test_json_covers_every_declaration(blog):
    reports = run(blog, own, "rules", "--json").json
    assert [each["name"] for each in reports[::4]] == ["posts", "users", "tags"]
    assert reports[0] == {
        "kind": "collection",
        "name": "posts",
        "action": "read",
        "result": None,
        "sql": "SELECT posts.id FROM posts WHERE posts.author_id = 1",
        "admitted": 2,
        "total": 4,
        "error": None,
    }


def test_value_with_no_literal_form(blog):
    def rule(ctx):
        return Post.body == sa.literal({"a": 1}, sa.JSON)

    assert "{'a': 1}" in run(blog, rule, "rules", "posts").rows[1]


def test_broken_rules_say_why(blog):
    access = {
        "read": lambda ctx: all([Post.id == 1, own(ctx)]),
        "create": lambda ctx: sa.func.no_such_function() == 1,
        "update": own,
    }
    ran = run(blog, access, "rules", "posts", "--json")
    read, create, update, _ = ran.json
    assert (ran.code, read["admitted"], update["admitted"]) == (1, 0, 2)
    assert "Join SQL conditions with '&'" in read["error"]
    assert "no such function" in create["error"]
    assert len(findings(blog, access, "rule")) == 2


def test_unknown_name(blog):
    ran = run(blog, own, "rules", "post")
    assert ran.code == 2
    assert "'posts'" in ran.err


@pytest.mark.parametrize(
    ("rule", "warns"),
    [
        (lambda ctx: Post.id > 0, True),
        (lambda ctx: {"id": {"gt": 0}}, True),
        (lambda ctx: all(c is not None for c in [Post.body]), True),
        (lambda ctx: Post.body == "Hi", False),
        (lambda ctx: ctx.principal.id == "1" or Post.id == 1, False),
        (own, False),
        (True, False),
    ],
)
def test_check_warns_of_a_rule_that_admits_every_row(blog, rule, warns):
    """A rule that allows everything without looking at a column is deliberate."""
    message = (
        "posts: The rule for read looks at columns, yet admits every row for this"
        " caller."
    )
    assert findings(blog, {"read": rule}, "every-row") == [("warning", message)] * warns


def test_empty_table_is_no_warning(blog):
    blog.sql("DELETE FROM post_tags")
    blog.sql("DELETE FROM posts")
    assert findings(blog, own, "every-row") == []


class FiltersWhenRun(Query):
    def __iter__(self):
        return (row for row in super().__iter__() if row.status != "draft")


class AddsCriteria(Query):
    pass


@sa.event.listens_for(AddsCriteria, "before_compile", retval=True)
def add_criteria(query):
    return query.options(with_loader_criteria(Post, Post.status != "draft"))


@pytest.mark.parametrize("query_class", [FiltersWhenRun, AddsCriteria])
@pytest.mark.parametrize("caller", [[], ["--anonymous"]])
def test_check_reports_a_filter_that_is_not_applied(blog, query_class, caller):
    blog.sessions = sessionmaker(blog.engine, query_cls=query_class)
    blog.collection("posts", Post, fields=["id"], access=True)
    ran = invoke(blog.app, "check", "--json", *caller)
    finding = only(ran.json["findings"], "soft-delete")
    assert (ran.code, finding["level"]) == (1, "error")
    assert "do_orm_execute" in finding["fix"]
