"""Data that a caller can't read has no effect on batches or on descriptions."""

import random
import re

from tests.collections.access.test_leaks import make_world, random_where
from tests.collections.batching import WRITE, delete, link, serve_batches, update
from tests.collections.blog import Base, is_ann
from tests.support.wire import text_of

DESCRIBE = "collections_describe"


def transcript(site):
    """Return Bob's replies. Each write that is refused for its count is corrected."""
    rng, wire, replies = random.Random(5), site.wire("2"), []

    def send(step):
        replies.append(text_of(wire.call(WRITE, {"steps": [step]})))
        return re.search(r"matches (\d+)", replies[-1])

    for _ in range(20):
        step = link(rng.randrange(1, 16), rng.sample(range(1, 9), 1))
        send(step | {"operation": rng.choice(["link", "unlink"])})

    for number in range(24):
        where = {"AND": [random_where(rng, "posts")]}

        if number % 2:
            where["author_id"] = 2

        step = update(where=where, expected_count=1, body="x")
        step = delete(where=where, expected_count=1) if number > 20 else step

        if found := send(step):
            send(step | {"expected_count": found[1]})

    listing = {"collection": "posts", "with": ["tags"]}
    names = {"names": ["posts", "users", "tags"]}
    calls = [("collections_list", listing), (DESCRIBE, {}), (DESCRIBE, names)]
    return replies + [wire.value(*call) for call in calls] + [wire.tools()]


def test_worlds_look_alike(site):
    site.create(Base)
    hide_views = {"field_access": {"views": {"read": is_ann}}}
    serve_batches(site, posts=hide_views, MCP_SHARED_TOOLS=True)
    transcripts = []

    for seed in (1, 2):
        make_world(site, seed)
        transcripts.append(transcript(site))

    assert transcripts[0] == transcripts[1]

    for outcome in (
        '{"id"',
        '{"count"',
        "matches",
        "some of the",
        "in tags",
        "in posts",
    ):
        assert outcome in str(transcripts[0])


def test_hidden_field_is_unknown(lite):
    """A hidden field gets the very answers that it would if it were not declared."""
    steps = [
        update(where={"email": "a"}, expected_count=1, name="a"),
        update(where={"email": {"step": 0}}, expected_count=1, name="a"),
        update(2, email={"step": 0}),
    ]

    def answers(**users):
        serve_batches(lite, users=users, MCP_SHARED_TOOLS=True)
        wire = lite.wire("2")
        return [
            wire.tools(),
            wire.value(DESCRIBE, {"names": ["users", "posts"]}),
            *(
                wire.error(WRITE, {"steps": [s | {"collection": "users"}]})
                for s in steps
            ),
        ]

    undeclared = {"fields": ["id", "name"], "writable": ["name"], "field_access": {}}
    assert answers() == answers(**undeclared)
