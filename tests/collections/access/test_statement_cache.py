"""Statements are kept by the shape of their filters. Values and decisions are not."""

import gc
import random
import tracemalloc

import pytest
import sqlalchemy as sa

from flask_questpie_mcp.collections.entities import StatementCache
from tests.collections.blog import Post, Tag, me, open_blog
from tests.collections.site import Site, ids


def serve(site, rule):
    mcp = site.serve({"posts": ["list", "count", "get"], "tags": ["list"]})
    mcp.collection(
        "posts",
        Post,
        fields=["id", "title", "views"],
        relations={"tags": "tags"},
        access={"read": rule},
    )
    mcp.collection(
        "tags",
        Tag,
        fields=["id", "label"],
        access={"read": lambda ctx: {"id": {"in": [me(ctx)]}}},
    )


def own(ctx):
    return {"author_id": me(ctx)}


@pytest.fixture
def executed(lite):
    """The statement objects that reach the engine."""
    open_blog(lite)
    seen = []

    @sa.event.listens_for(lite.engine, "before_execute")
    def note(connection, statement, *rest):
        seen.append(statement)

    return seen


def test_each_caller_gets_its_own_values(blog):
    serve(blog, own)

    for _ in range(2):
        for user, low, posts, tags in [
            ("1", 0, [1, 2], [[1], []]),
            ("2", 0, [3, 4], [[2], []]),
            ("1", 6, [2], [[]]),
        ]:
            wire, where = blog.wire(user), {"views": {"gte": low}}
            page = wire.value("posts_list", {"where": where, "with": ["tags"]})
            assert ids(page) == posts
            assert [[tag["id"] for tag in doc["tags"]] for doc in page["docs"]] == tags
            assert wire.value("posts_count", {"where": where})["count"] == len(posts)


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("posts_list", lambda n: {"where": {"id": {"in": [*range(n * 2)]}}}),
        ("posts_list", lambda n: {"with": ["tags"], "limit": n}),
        ("posts_count", lambda n: {"where": {"NOT": {"views": n}}}),
        ("posts_get", lambda n: {"id": n * 2}),
    ],
)
def test_one_statement_for_a_shape(lite, executed, tool, arguments):
    """Two callers share a statement, which holds a value of neither."""
    serve(lite, lambda ctx: {"author.id": me(ctx)})

    for user in (1, 2):
        lite.wire(str(user)).value(tool, arguments(user))

    half = len(executed) // 2
    assert half and executed[:half] == executed[half:]

    for statement in executed:
        parameters = statement.compile().binds
        values = [p.value for name, p in parameters.items() if "param_q" in name]
        assert values and set(values) == {None}


def test_a_changed_rule_applies_at_once(lite, executed):
    results = iter([{"id": 1}, {"id": 3}, {"id": None}, {"id": {"ne": 1}}])
    serve(lite, lambda ctx: next(results))
    pages = [ids(lite.wire().value("posts_list")) for _ in range(4)]
    assert pages == [[1], [3], [], [2, 3, 4]]


def test_listeners_see_the_values(lite, executed):
    """A listener that caches results by the statement must tell two callers apart."""
    serve(lite, own)
    lite.wire("1").value("posts_count")
    seen = []

    @sa.event.listens_for(lite.sessions, "do_orm_execute")
    def note(state):
        seen.append([*state.statement.compile().params.values()])

    for user in "12":
        lite.wire(user).value("posts_count")

    # Each comes after the plain query of the model, with its limit of 0.
    assert seen == [[0], [1], [0], [2]]


def test_the_cache_is_bounded(lite, executed, monkeypatch):
    """Enough other shapes push a statement out, and a large filter is never kept."""
    monkeypatch.setattr(StatementCache, "MAX_BYTES", 4 << 20)
    current = {}
    serve(lite, lambda ctx: current)

    def count(equal, greater=0):
        current["OR"] = [{"id": 1}] * equal + [{"id": {"gt": 9}}] * greater
        assert lite.wire().value("posts_count") == {"count": 1}
        return executed[-1]

    first = count(1)
    assert count(1) is first
    assert count(100) is not count(100)

    for number in range(130):
        count(2 + number // 12, number % 12)

    assert count(1) is not first


@pytest.mark.parametrize(("size", "calls"), [(3, 60), (16, 4)])
def test_filters_that_all_differ_take_bounded_memory(lite, monkeypatch, size, calls):
    """Nor do they push the app's own statements out of the engine's cache."""
    monkeypatch.setattr(StatementCache, "MAX_BYTES", 1 << 20)
    serve(open_blog(lite), True)
    rng, wire = random.Random(1), lite.wire()

    def clause():
        return {rng.choice(["id", "views"]): {rng.choice(["gt", "lt", "ne"]): 1}}

    def call(verb):
        groups = [{"AND": [clause() for _ in range(size)]} for _ in range(size)]
        wire.value(f"posts_{verb}", {"where": {"OR": groups}})

    call("list")
    call("count")
    own = len(lite.engine._compiled_cache)
    tracemalloc.start()

    try:
        for number in range(calls):
            call("list" if number % 2 else "count")

        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert kept < 1.25 * StatementCache.MAX_BYTES
    assert len(lite.engine._compiled_cache) == own


@pytest.mark.parametrize("size", [500, 0])
def test_a_statement_is_compiled_once_unless_the_cache_is_off(
    tmp_path, dispose_engines, size
):
    site = open_blog(Site(f"sqlite:///{tmp_path}/test.sqlite", query_cache_size=size))
    compiled = []

    @sa.event.listens_for(site.engine, "before_cursor_execute")
    def note(connection, cursor, sql, values, context, many):
        compiled.append(context.compiled)

    for user in "12":
        site.wire(user).value("posts_count")

    assert (compiled[0] is compiled[1]) is bool(size)


def test_a_listing_opens_no_session(lite, executed, monkeypatch):
    serve(lite, lambda ctx: {"OR": [own(ctx), {"tags": {"some": {"label": "news"}}}]})
    lite.wire().value("posts_count")
    opened = []
    monkeypatch.setattr(
        lite.sessions.class_, "__init__", lambda *args, **options: opened.append(args)
    )
    listed = lite.wire().send("tools/list")["result"]["tools"]
    assert "posts_list" in [tool["name"] for tool in listed]
    assert not opened
