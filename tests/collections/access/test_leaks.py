"""Data that a caller can't read has no effect on any reply."""

import random

import marshmallow
import pytest
import sqlalchemy as sa

from flask_questpie_mcp.files import exports
from tests.collections import passes
from tests.collections.blog import (
    Base,
    Post,
    Tag,
    User,
    is_ann,
    open_blog,
    post_tags,
    serve_blog,
)
from tests.collections.documents import Doc, open_documents
from tests.collections.generated_rules import (
    MODELS,
    TO_MANY,
    TO_ONE,
    WORDS,
    load_world,
    random_condition,
    random_filter,
)
from tests.collections.site import ids, walk
from tests.support.wire import Wire, text_of

FIELDS = {
    "posts": ["id", "title", "body", "status", "views", "author_id", "parent_id"],
    "users": ["id", "name", "email", "password", "emial"],
    "tags": ["id", "label"],
}
RELATIONS = {
    "posts": ["author", "parent", "replies", "tags", "tgas"],
    "users": ["posts"],
    "tags": ["posts"],
}


def make_world(site, seed):
    """What Bob may read is the same for every seed. All the rest differs."""
    same, other = random.Random(0), random.Random(seed)
    users = [
        {"id": id, "name": name, "email": other.choice([*WORDS, None])}
        | {"password": other.choice(WORDS)}
        for id, name in [(1, "ann"), (2, "bob")]
    ]
    tags = [{"id": id, "label": WORDS[id // 2 - 1]} for id in (2, 4, 6)]
    tags += [{"id": id, "label": "secret"} for id in other.sample([1, 3, 5, 7], 2)]
    # Post 1 is always there and always hidden, so that readable posts can refer to it.
    hidden = [1, *other.sample(range(3, 30, 2), other.randint(3, 12))]
    posts, links = [], []

    for id in sorted([*range(2, 30, 2), *hidden]):
        rng = other if id in hidden else same
        author = 1 if id in hidden else rng.choice([1, 2])
        posts.append(
            {
                "id": id,
                "title": rng.choice(WORDS),
                "body": rng.choice([*WORDS, None]),
                "status": "draft" if id in hidden or author == 2 else "published",
                "views": other.randrange(4),
                "author_id": author,
                "parent_id": rng.choice([None, 1, 2, 4]) if id > 4 else None,
            }
        )
        links += [(id, tag) for tag in rng.sample([2, 4, 6], rng.randrange(3))]
        links += [(id, tag["id"]) for tag in tags[3:] if other.random() < 0.5]

    site.sql(sa.update(Post).values(parent_id=None))

    for table in reversed(Base.metadata.sorted_tables):
        site.sql(table.delete())

    for model, rows in [(User, users), (Tag, tags), (Post, posts), (post_tags, links)]:
        site.sql(sa.insert(model).values(rows))


def random_where(rng, name, level=1):
    if level < 3 and rng.random() < 0.3:
        inner = [random_where(rng, name, level + 1) for _ in range(2)]
        return rng.choice([{"OR": inner}, {"NOT": inner[0]}])

    field = rng.choice(FIELDS[name])

    if field == "status":
        return {field: rng.choice(["draft", "published"])}

    numeric = field == "views" or field.endswith("id")
    value = rng.randrange(8) if numeric else rng.choice([*WORDS, "secret"])
    how = rng.choice(["eq", "ne", "gt", "lte", "isNull", "contains"])
    return {field: {how: True if how == "isNull" else value}}


def random_call(rng):
    name = rng.choice(["posts", "posts", "posts", "users", "tags"])
    verb = rng.choice(["list", "list", "count", "get"])
    choices = {
        "where": random_where(rng, name),
        "sort": [rng.choice(["", "-"]) + rng.choice(FIELDS[name])],
        "columns": rng.sample(FIELDS[name], 2),
        "with": [rng.choice(RELATIONS[name])],
        "offset": rng.randrange(3),
    }
    takes = {"list": list(choices), "count": ["where"], "get": ["columns", "with"]}
    arguments = {key: choices[key] for key in takes[verb] if rng.random() < 0.5}

    if verb == "get":
        arguments["id"] = rng.randrange(1, 16)

    return f"{name}_{verb}", arguments


def transcript(site):
    """Return every reply that Bob gets, to the same calls each time."""
    rng, wire = random.Random(3), site.wire("2")
    replies = [wire.tools()]
    calls = [random_call(rng) for _ in range(120)]

    # Writes that must fail, which could tell a hidden row from a missing one.
    for id in range(1, 16, 2):
        calls.append(("posts_update", {"id": id, "data": {"title": "x"}}))
        calls.append(("posts_delete", {"id": id}))
        calls.append(("posts_create", {"data": {"title": "x", "parent_id": id}}))

    while calls:
        tool, arguments = calls.pop()
        result = wire.call(tool, arguments)
        replies.append((tool, arguments, bool(result.get("isError")), text_of(result)))

        if cursor := result.get("structuredContent", {}).get("nextCursor"):
            calls.append((tool, arguments | {"cursor": cursor, "offset": None}))

    return replies


def test_worlds_look_alike(site):
    """On data that differs only where the caller can't read, every answer is equal."""
    site.create(Base)
    hide_views = {"field_access": {"views": {"read": is_ann}}}
    serve_blog(site, posts=hide_views, MCP_MAX_PAGE_SIZE=4)
    transcripts, truths = [], []

    for seed in (1, 2):
        make_world(site, seed)
        transcripts.append(transcript(site))
        truths.append(site.wire("1").value("posts_list"))

    assert transcripts[0] == transcripts[1]
    assert truths[0] != truths[1]
    assert sum(not failed for _, _, failed, _ in transcripts[0][1:]) > 100


def exported(site):
    """Return every file or error that Bob gets, to the same exports each time."""
    rng, wire, replies = random.Random(4), site.wire("2"), []

    for _ in range(50):
        name = rng.choice(["posts", "posts", "users", "tags"])
        paths = ["parent.title", "author.name"] * (name == "posts")
        choices = {
            "where": random_where(rng, name),
            "sort": [rng.choice(["", "-"]) + rng.choice(FIELDS[name] + paths)],
            "columns": rng.sample(FIELDS[name] + paths, 2),
            "format": "jsonl",
        }
        arguments = {k: v for k, v in choices.items() if rng.random() < 0.5}
        result = wire.call(f"{name}_export", arguments)

        if result.get("isError"):
            replies.append(text_of(result))
        else:
            url = result["structuredContent"]["url"]
            response = wire.http.get(url, buffered=True)
            replies.append(
                (response.status_code, response.content_length, response.data)
            )

    return replies


def test_exports_look_alike(site, monkeypatch):
    """Hidden data changes no file, nor whether it is over the limit."""
    monkeypatch.setattr(exports, "_PAGE_VALUES", 30)
    site.create(Base)
    mcp = serve_blog(
        site,
        dict.fromkeys(FIELDS, ["list", "export"]),
        posts={"field_access": {"views": {"read": is_ann}}},
        MCP_PUBLIC_URL="http://localhost/mcp",
        MCP_MAX_EXPORT_ROWS=14,
    )
    mcp.metadata.create_all(site.engine)
    transcripts = []

    for seed in (1, 2):
        make_world(site, seed)
        transcripts.append(exported(site))

    assert transcripts[0] == transcripts[1]
    assert sum(reply[0] == 200 for reply in transcripts[0]) > 25


class GeneratedRules:
    """Serves the blog under rules that ``draw`` replaces, beside their oracle."""

    def __init__(self, site, generate, seed):
        self.site, self.generate, self.rng = site, generate, random.Random(seed)
        self.results, self.meanings = {}, {}
        declared = {
            name: {"access": {"read": self._rule(name)}} for name in ("users", "tags")
        }
        write = dict.fromkeys(["update", "delete"], self._rule("write"))
        declared["posts"] = {"access": {"read": self._rule("posts"), **write}}
        serve_blog(site, **declared)
        self.wire, self.world = site.wire("2"), load_world(site)

    def _rule(self, key):
        return lambda ctx: self.results[key]

    def draw(self):
        for key in (*MODELS, "write"):
            name = "posts" if key == "write" else key
            self.results[key], self.meanings[key] = self.generate(self.rng, name)

    def admitted(self, key):
        rows = self.world["posts" if key == "write" else key]
        return [id for id, row in rows.items() if self.meanings[key](row) is True]


def check_reads(rules):
    """Each collection lists the rows that the oracle admits, as does each relation."""
    for name in MODELS:
        admitted = rules.admitted(name)
        relations = TO_ONE[name] | TO_MANY[name]
        relation, far = rules.rng.choice(list(relations.items()))
        page = rules.wire.value(f"{name}_list", {"limit": 100, "with": [relation]})
        assert ids(page) == admitted, rules.results[name]
        readable = set(rules.admitted(far))

        for record in page["docs"]:
            shown = record[relation]
            stored = getattr(rules.world[name][record["id"]], relation)

            if relation in TO_ONE[name]:
                shown, stored = filter(None, [shown]), filter(None, [stored])

            expected = {row.id for row in stored} & readable
            assert {row["id"] for row in shown} == expected, rules.results[far]

    assert rules.wire.value("posts_count") == {"count": len(rules.admitted("posts"))}


def check_one_row(rules):
    """A row is missing, refused or written as the oracle says. Returns which."""
    readable = rules.admitted("posts")
    writable = [id for id in rules.admitted("write") if id in readable]
    pools = [list(rules.world["posts"]), readable, writable]
    id = rules.rng.choice(rules.rng.choice([pool for pool in pools if pool]))
    update = {"id": id, "data": {"title": "x"}}  # No generated rule tests the title.

    if id not in readable:
        code, calls = "not_found", {"get": {"id": id}}
    elif id not in writable:
        code, calls = "access_denied", {}
    else:
        assert rules.wire.value("posts_update", update)["id"] == id
        hidden = min(set(range(1, 99)) - set(readable))
        reference = {"id": id, "data": {"parent_id": hidden}}

        if hidden != rules.world["posts"][id].parent_id:
            assert rules.wire.error("posts_update", reference)[0] == "invalid_input"

        return "written"

    for verb, arguments in (calls | {"update": update, "delete": {"id": id}}).items():
        assert rules.wire.error(f"posts_{verb}", arguments)[0] == code, rules.results

    return code


def check_hidden_changes(rules):
    """Changing hidden posts changes no reply. Returns how many were changed.

    A rule may itself depend on a hidden row, so the oracle must allow each change.
    """
    calls = [random_call(rules.rng) for _ in range(3)]
    before = [text_of(rules.wire.call(*call)) for call in calls]
    admitted = [rules.admitted(name) for name in MODELS]
    changes = []

    for id in sorted(rules.world["posts"].keys() - rules.admitted("posts")):
        row = vars(rules.world["posts"][id])
        old = dict(row)
        new = {"views": rules.rng.randrange(4), "title": rules.rng.choice(WORDS)}
        new["body"] = rules.rng.choice([*WORDS, None])
        row.update(new)

        if admitted == [rules.admitted(name) for name in MODELS]:
            changes.append({"id": id, **new})
        else:
            row.update(old)

    if changes:
        with rules.site.sessions.begin() as session:
            session.execute(sa.update(Post), changes)

    assert [text_of(rules.wire.call(*call)) for call in calls] == before, rules.results
    return len(changes)


@pytest.mark.parametrize("generate", [random_filter, random_condition])
def test_generated_rules(site, generate):
    """A rule admits the rows that plain Python says, and no other row shows through."""
    site.create(Base)
    make_world(site, 1)
    rules = GeneratedRules(site, generate, seed=12)
    outcomes, changed = set(), 0

    for _ in range(15):
        rules.draw()
        check_reads(rules)
        outcomes.add(check_one_row(rules))
        changed += check_hidden_changes(rules)

    assert outcomes == {"not_found", "access_denied", "written"}
    assert changed > 20


def random_pass_call(rng):
    field, number = rng.choice(passes.FIELDS), rng.choice(["left", "note", "age"])
    where = rng.choice(
        [
            None,
            {rng.choice(["mine", "live", "gate.kept"]): True},
            {rng.choice([number, "due"]): {"gt": rng.randrange(3)}},
            {"note": {"isNull": True}},
        ]
    )
    return rng.choice(
        [
            ("passes_list", {"where": where}),
            ("passes_list", {"columns": ["id"], "sort": [number], "limit": 3}),
            ("passes_list", {"columns": [field, "gate.kept"], "with": ["gate"]}),
            ("passes_count", {"where": where}),
            ("passes_get", {"id": rng.randrange(1, 13), "columns": [field]}),
            ("passes_aggregate", {"group_by": [field], "measures": [f"sum({number})"]}),
            ("gates_list", {"with": ["passes"]}),
            ("gates_count", {"where": {"passes": {"every": where or {"live": True}}}}),
        ]
    )


def test_earlier_requests_leave_no_trace(lite, monkeypatch):
    """Callers and the clock alternate, and each reply is that of a fresh app."""
    rng, current = random.Random(5), {}
    app = passes.serve_passes(passes.open_passes(lite), lambda ctx: current["rule"])
    varied = 0

    for step in range(28):
        current["rule"] = [*passes.RULES, True, True, True][step % 10]
        call, replies = random_pass_call(rng), set()

        for user, now in zip("121", rng.sample(range(5), 3), strict=True):
            monkeypatch.setattr(passes.Clock, "now", now)
            fresh = passes.serve_passes(lite, lambda ctx: current["rule"])
            result = Wire(app, user).call(*call)
            assert "internal" not in str(result.get("_meta")), call
            assert text_of(result) == text_of(Wire(fresh, user).call(*call)), call
            replies.add(text_of(result))

        varied += len(replies) > 1

    assert varied > 15


def test_first_request_leaves_no_trace_in_the_catalog(lite):
    """That holds too if the app's own view is the first to need the catalog."""
    passes.serve_passes(passes.open_passes(lite), True)
    expected = lite.wire("2").tools()
    app = passes.serve_passes(lite, True)

    with app.test_request_context(headers={"Authorization": "Bearer 1"}):
        lite.mcp.scopes()

    assert lite.wire("2").tools() == expected
    assert "Hi." in str(expected)


def test_hybrids_are_of_the_caller_and_the_moment(site, monkeypatch):
    passes.serve_passes(passes.open_passes(site), lambda ctx: {"mine": True})

    for user, now, owned, left in [
        ("1", 0, [2, 5, 8, 11], 1),
        ("2", 3, [3, 6, 9, 12], -1),
    ]:
        monkeypatch.setattr(passes.Clock, "now", now)
        page = site.wire(user).value("passes_list")
        assert (ids(page), page["docs"][0]["left"]) == (owned, left)

    assert site.wire("0").value("passes_count") == {"count": 0}


def test_hidden_field_is_unknown(lite):
    """A hidden field gets the very answers that it would if it were not declared."""
    open_blog(lite)
    calls = [
        (tool, arguments)
        for name in ("email", "emial")
        for tool, arguments in [
            ("users_list", {"where": {name: "a"}}),
            ("users_list", {"where": {"NOT": {name: {"oops": 1}}}}),
            ("users_list", {"sort": [f"-{name}"]}),
            ("users_count", {"where": {name: None}}),
            ("users_get", {"id": 1, "columns": [name]}),
            ("users_create", {"data": {"name": "cy", name: "a"}}),
            ("users_update", {"id": 2, "data": {name: None}}),
            ("users_update", {"id": 2, "clear": [name]}),
        ]
    ]

    def answers(**users):
        serve_blog(lite, users=users, MCP_RESOURCES={"collections": ["users"]})
        wire = lite.wire("2")
        schema = wire.result("resources/read", {"uri": "questpie://schema/collections"})
        return [wire.tools(), schema, *(wire.error(*call) for call in calls)]

    assert answers() == answers(
        fields=["id", "name"], writable=["name"], field_access={}
    )


def test_cursor_of_another_caller(lite):
    """A cursor over a field is of no use to a caller who can't read that field."""
    open_blog(lite)
    arguments = {"sort": ["email"], "limit": 1}
    cursor = lite.wire("1").value("users_list", arguments)["nextCursor"]

    for sent in (arguments, {}):
        code, _ = lite.wire("2").error("users_list", {**sent, "cursor": cursor})
        assert code == "invalid_input"


def test_cursor_without_key(blog):
    """Where the key is not released, cursors page without holding it."""
    release = {"posts": {"operations": ["list"], "fields": {"include": ["title"]}}}
    serve_blog(blog, release)
    pages = [blog.wire(who).value("posts_list", {"limit": 2}) for who in "12"]
    assert pages[0]["docs"] != pages[1]["docs"]
    assert pages[0]["nextCursor"] == pages[1]["nextCursor"]
    rest = blog.wire("2").value("posts_list", {"cursor": pages[1]["nextCursor"]})
    assert rest == {"docs": [{"title": "Bob's draft"}], "nextCursor": None}


def test_cursor_with_masked_key(lite):
    """A key that the schema disguises is not in the cursor as it is stored."""

    class Disguised(marshmallow.fields.String):
        def _serialize(self, value, *args, **kwargs):
            return "disguised"

    schema = marshmallow.Schema.from_dict({"id": Disguised()})
    open_documents(lite).collection(
        "docs",
        Doc,
        schema=schema,
        access=lambda ctx: {"id": {"gte": int(ctx.principal.id)}},
    )
    pages = [lite.wire(who).value("docs_list", {"limit": 1}) for who in "12"]
    assert pages[0]["nextCursor"] == pages[1]["nextCursor"] is not None
    assert len(walk(lite.wire(), "docs_list", limit=1)) == 3


def test_positioned_cursor_needs_key(lite):
    """A cursor that holds a key is refused from a caller who can't read keys."""
    cursor = open_blog(lite).wire().value("posts_list", {"limit": 1})["nextCursor"]
    serve_blog(lite, {"posts": {"operations": ["list"], "fields": {"exclude": ["id"]}}})
    assert lite.wire().error("posts_list", {"cursor": cursor})[0] == "invalid_input"


def test_unchanged_hidden_reference(lite):
    """Writing a hidden foreign key doesn't tell whether it had that value already."""
    hidden = {"field_access": {"parent_id": {"read": False}}}
    serve_blog(open_blog(lite), posts=hidden)
    same, other = (
        lite.wire("2").error("posts_update", {"id": 3, "data": {"parent_id": id}})
        for id in (2, 99)
    )
    assert same == other
