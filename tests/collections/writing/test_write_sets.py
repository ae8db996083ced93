"""Writes that share a flush store and answer what they would one at a time."""

import random
import re
from collections import Counter

import pytest
import sqlalchemy as sa
import sqlalchemy_utils  # noqa: F401 (It adds a listener to every session.)
from sqlalchemy.orm import DeclarativeBase, object_session, relationship, validates

from flask_questpie_mcp import ToolError, public_error_code
from tests.collections.batching import WRITE
from tests.support.wire import text_of

FIELDS = ["id", "name", "size", "box_id", "after_id", "body"]


class Shelf:
    """Items in boxes, of which the caller can read all but the last.

    :param habit: The app's code by which one write may depend on another.
    """

    def __init__(self, site, habit=None, boxes=4):
        self.site, self.habit, self.calls, self.boxes = site, habit, Counter(), boxes
        shelf = self

        def default(context):
            return self.total(context.connection)

        defaults = {"default": {"default": default}, "onupdate": {"onupdate": default}}

        class Base(DeclarativeBase):
            pass

        class Box(Base):
            __tablename__ = "boxes"
            id = sa.Column(sa.Integer, primary_key=True, autoincrement=False)
            used = sa.Column(sa.Integer, default=0)
            items = relationship("Item", viewonly=True)

        class Item(Base):
            __tablename__ = "items"
            id = sa.Column(sa.Integer, primary_key=True, autoincrement=False)
            name = sa.Column(sa.String(9), unique=True)
            size = sa.Column(sa.Integer, sa.CheckConstraint("size != 97"))
            rank = sa.Column(sa.Integer, **defaults.get(habit, {}))
            body = sa.Column(sa.Text)
            box_id = sa.Column(sa.ForeignKey("boxes.id"))
            after_id = sa.Column(sa.ForeignKey("items.id") if habit else sa.Integer)

            @validates("size")
            def check(self, key, size):
                shelf.calls["validator"] += 1
                assert size != 98

                if habit == "validator" and size > 5 and object_session(self):
                    self.rank = shelf.total(object_session(self))

                return size

        def event(mapper, connection, row):
            self.calls["event"] += 1

            if habit == "event" or (habit == "rare event" and row.size == 7):
                row.rank = self.total(connection)

        for name in ("before_insert", "before_update") if "event" in str(habit) else ():
            sa.event.listen(Item, name, event)

        self.Box, self.Item = Box, Item
        site.create(Base)
        mcp = site.serve(
            ["items"],
            MCP_BATCH_WRITES=True,
            MCP_MAX_WRITE_ROWS=2000,
            MCP_MAX_INPUT_BYTES=1 << 20,
            MCP_MAX_VALUE_NODES=100_000,
        )
        readable = {"read": lambda ctx: {"id": {"ne": boxes}}}
        mcp.collection("boxes", Box, fields=["id"], access=readable)
        mcp.collection(
            "items",
            Item,
            fields=FIELDS,
            writable=FIELDS,
            assign=self.assign,
            access=dict.fromkeys(["create", "update", "delete"], self.rule)
            | {"read": lambda ctx: {"size": {"ne": 9}}},
            before_write=self.hook,
            after_commit=lambda *_: self.calls.update(["after_commit"]),
        )

        for change in ("INSERT", "UPDATE") if habit == "trigger" else ():
            self.add_trigger(change, "UPDATE boxes SET used = used + 1 WHERE id = 1;")

    def add_trigger(self, change, body):
        action = f"BEGIN {body} END"

        if self.site.kind == "postgresql":
            action = f"EXECUTE FUNCTION on_{change}()"
            self.site.sql(
                f"CREATE FUNCTION on_{change}() RETURNS trigger LANGUAGE plpgsql"
                f" AS 'BEGIN {body} RETURN NEW; END'"
            )

        when = f"AFTER {change} ON items FOR EACH ROW"
        self.site.sql(f"CREATE TRIGGER on_{change} {when} {action}")

    def reset(self, items=8):
        self.calls.clear()
        rows = [
            {"id": n, "name": f"n{n}", "size": n % 8, "box_id": 1}
            for n in range(1, items + 1)
        ]

        with self.site.engine.begin() as connection:
            connection.execute(sa.update(self.Item).values(after_id=None))
            connection.execute(sa.delete(self.Item))
            connection.execute(sa.delete(self.Box))
            boxes = [{"id": n + 1} for n in range(self.boxes)]
            connection.execute(sa.insert(self.Box), boxes)
            connection.execute(sa.insert(self.Item), rows)

    def stored(self):
        models = self.Item, self.Box
        return [
            self.site.sql(each.__table__.select().order_by("id")) for each in models
        ]

    def total(self, session):
        return session.scalar(sa.select(sa.func.sum(self.Item.size)))

    def box(self, ctx):
        """It stays in the session, as the current user does."""
        return ctx.db_session.info.setdefault("box", ctx.db_session.get(self.Box, 1))

    def rule(self, ctx):
        Item, other = self.Item, sa.orm.aliased(self.Item)

        if self.habit == "quota" and self.total(ctx.db_session) > 48:
            return {"size": -1}

        if self.habit == "memory" and self.calls["hook"] > 5:
            return {"size": {"lt": 7}}

        if self.habit == "subquery":
            return (Item.size < 7) | sa.exists().where(other.size > Item.size)

        return {"size": {"ne": 99}}

    def assign(self, ctx):
        if self.habit == "loaded":
            return {"rank": len(self.box(ctx).items)}

        return {"rank": self.box(ctx).used} if self.habit == "trigger" else {}

    def hook(self, row, operation, ctx):
        self.calls["hook"] += 1
        session, is_rare = ctx.db_session, row.size > 5

        if row.size == 96:
            raise ToolError("Too large.")

        if self.habit == "user":
            row.rank = self.box(ctx).used
        elif self.habit == "hook" and is_rare:
            row.rank = self.total(session)
        elif self.habit == "default" and not is_rare:
            row.rank = 0
        elif self.habit == "expression" and is_rare:
            others = sa.select(self.Item.size).subquery()
            row.rank = sa.select(sa.func.sum(others.c.size)).scalar_subquery()
        elif self.habit == "counter" and is_rare:
            box = self.box(ctx)
            box.used = row.rank = box.used + 1
        elif self.habit == "commit" and is_rare:
            session.commit()
            session.execute(sa.text("UPDATE items SET size = 9 WHERE size = 3"))

    def outcome(self, steps):
        result = self.site.wire().call(WRITE, {"steps": steps})
        return public_error_code(result), text_of(result), self.stored()


def step(operation, id=None, **data):
    given = {"data": data | {"id": id}} if operation == "create" else {"id": id}
    given |= {"data": data} if operation == "update" else {}
    return {"collection": "items", "operation": operation, **given}


def by_where(operation, count, **data):
    where = {"where": {"id": {"lte": count}}, "expected_count": count}
    return step(operation, **data) | where


def random_steps(rng, faults):
    """Runs of one operation. ``faults`` is the chance that a value is a bad one."""
    steps, ids, created = [], list(range(1, 9)), []

    def rarely(usual, *others):
        return rng.choice(others) if rng.random() < faults else usual

    if rng.random() < 0.3:
        steps.append(by_where("update", 8, size=rarely(rng.randrange(8), 97, 99)))

    for operation in rng.choices(["create", "update", "delete"], [3, 3, 1], k=2):
        for _ in range(rng.randrange(3, 7)):
            data = {"size": rarely(rng.randrange(8), 9, 96, 97, 98, 99)}
            data["box_id"] = rarely(rng.randrange(1, 4), 4, 5, "x")
            unreferred = [id for id in ids if 1 < id < 9] or [1]
            id = rarely(rng.choice(unreferred if operation == "delete" else ids), 1, 77)

            if rng.random() < 0.1:
                data["name"] = rarely(f"m{len(steps)}", "n1", "n2", "m3")

            if rng.random() < 0.1:
                later = 39 - len(steps)
                data["after_id"] = rarely(rng.choice([1, *created]), later)

            if operation == "create":
                ids.append(id := rarely(40 - len(steps), 1))
                created.append({"step": len(steps)})
            elif operation == "delete" and id in ids:
                ids.remove(id)

            steps.append(step(operation, id, **data))

    return steps


def one_at_a_time(shelf, steps):
    """The outcome of a call for each step, and for each row of a ``where``."""
    wire, before, results = shelf.site.wire(), shelf.stored(), []

    for index, each in enumerate(steps):
        text = re.sub(
            r"{'step': (\d+)}", lambda m: str(results[int(m[1])]["id"]), repr(each)
        )
        each = eval(text)

        for id in range(1, 9) if "where" in each else [each.get("id")]:
            arguments = {"id": id, "data": each.get("data")}
            result = wire.call(f"items_{each['operation']}", arguments)

            if code := public_error_code(result):
                return code, (index, text_of(result)), before

        key = {"id": result["structuredContent"]["id"]}
        results.append({"count": 8} if "where" in each else key)

    return None, results, shelf.stored()


HABITS = [
    *("plain", "user", "quota", "memory", "subquery", "loaded", "validator"),
    *("hook", "counter", "commit", "trigger", "default", "expression"),
    *("event", "rare event", "quiet event"),
]


@pytest.mark.filterwarnings("ignore:New instance .* conflicts with persistent")
@pytest.mark.parametrize("habit", HABITS)
def test_same_as_one_at_a_time(site, habit):
    """A batch has the results, the first error and the rows of separate calls."""
    shelf, rng, codes = Shelf(site, habit), random.Random(habit), set()

    for number in range(6):
        steps = random_steps(rng, 0.06 * (number % 3 == 2))

        # A 'where' runs its rule once, and checks all of its rows before any changes.
        if habit in ("quota", "memory", "subquery", "commit") and "where" in steps[0]:
            steps[0] = step("update", 1, size=1)

        shelf.reset()
        code, reply, stored = one_at_a_time(shelf, steps)
        calls = shelf.calls.copy()
        shelf.reset()
        result = site.wire().call(WRITE, {"steps": steps})
        assert (public_error_code(result), shelf.stored()) == (code, stored), steps
        codes.add(code)

        if code is None:
            assert result["structuredContent"]["results"] == reply
            assert shelf.calls == calls
        else:
            assert f"steps[{reply[0]}]" in text_of(result), steps
            assert reply[1] in text_of(result) and not shelf.calls["after_commit"]

    assert None in codes


JOBS = {
    "create": lambda n: [
        step("create", 5000 + i, size=1, box_id=1 + i % 40) for i in range(n)
    ],
    "update": lambda n: [
        step("update", n - i, size=20 + i % 7, box_id=2 + i % 40) for i in range(n)
    ],
    "delete": lambda n: [step("delete", n - i) for i in range(n)],
    "update where": lambda n: [by_where("update", n, size=20, box_id=2)],
    "delete where": lambda n: [by_where("delete", n)],
}


@pytest.mark.parametrize("job", JOBS)
def test_statements(site, job):
    """Beside the ORM's inserts, there are at most 20, and the app's code runs once."""
    shelf = Shelf(site, boxes=50)
    shelf.habit, rows = "user", 1000 if "where" in job else 120
    shelf.reset(rows)
    site.wire().tools()

    with site.statements() as seen:
        site.wire().value(WRITE, {"steps": JOBS[job](rows)})

    assert len(seen) <= 22, seen
    assert shelf.calls["hook"] == shelf.calls["after_commit"] == rows
    assert shelf.calls["validator"] == rows * ("del" not in job)


@pytest.mark.parametrize("job", ["create", "update", "update where"])
def test_statements_with_events(site, job):
    """A row that an event listens to takes its own flush and check, and no more."""
    shelf, rows = Shelf(site, "quiet event", boxes=50), 30
    shelf.reset(rows)
    site.wire().tools()

    with site.statements() as seen:
        site.wire().value(WRITE, {"steps": JOBS[job](rows)})

    assert len(seen) <= 22 + 2 * rows, seen
    assert shelf.calls["event"] == rows


@pytest.mark.parametrize(
    "name", ["before_insert", "after_insert", "before_flush", "after_flush"]
)
def test_event_that_seldom_runs_sql(lite, name):
    """What it notes outside the database, as for mail, is noted once for each row."""
    shelf, noted = Shelf(lite), []
    shelf.reset()

    def note(connection, rows):
        for row in rows:
            noted.append(row.id)

            if row.size == 7:
                shelf.total(connection)

    if "flush" in name:
        sa.event.listen(lite.sessions, name, lambda s, *_: note(s.connection(), s.new))
    else:
        sa.event.listen(shelf.Item, name, lambda _, c, row: note(c, [row]))

    steps = [step("create", 20 + n, size=size) for n, size in enumerate([1, 1, 7, 1])]
    assert shelf.outcome(steps)[0] is None
    assert noted == [20, 21, 22, 23]


@pytest.mark.parametrize("habit", ["default", "expression"])
def test_sql_in_a_later_flush(site, habit):
    """It sees the earlier rows, though the first write's flush ran none."""
    shelf = Shelf(site, habit)
    shelf.reset()
    sizes = [1, 1, 7, 7, 1]
    steps = [step("create", 20 + n, size=size) for n, size in enumerate(sizes)]
    assert shelf.outcome(steps)[0] is None
    assert site.sql("SELECT items.rank FROM items WHERE id = 23") == [(37,)]
    assert shelf.calls["hook"] == 5


def test_first_update_changes_nothing(lite):
    """So only the second shows that a flush runs SQL."""
    shelf = Shelf(lite, "onupdate")
    shelf.reset(3)
    assert shelf.outcome([by_where("update", 3, size=1)])[0] is None
    assert lite.sql("SELECT rank FROM items ORDER BY id") == [(None,), (6,), (5,)]


def test_second_try_stores_nothing(lite):
    """Its hooks have run twice. Only the database knows that these need an order."""
    shelf = Shelf(lite)
    shelf.reset(4)
    lite.sql("CREATE UNIQUE INDEX sizes ON items (size)")
    before = shelf.stored()
    steps = [step("update", id, size=size) for id, size in [(1, 5), (3, 6), (2, 3)]]
    code, text, stored = shelf.outcome(steps)
    assert (code, stored) == ("conflict", before) and "separate calls" in text
    assert not shelf.calls["after_commit"]


@pytest.mark.parametrize(
    ("ids", "names", "code"),
    [([3, 2], ["n2", "free"], "conflict"), ([3, 2], ["free", "n3"], None)],
)
def test_unique_values_move_in_order(site, ids, names, code):
    """A flush would sort these updates by key."""
    shelf = Shelf(site)
    shelf.reset()
    steps = [step("update", id, name=name) for id, name in zip(ids, names, strict=True)]
    assert shelf.outcome([step("update", 1, size=2), *steps])[0] == code
    assert shelf.calls["hook"] == 2 + (code is None)


def test_rule_met_only_by_a_later_step(site):
    shelf = Shelf(site)
    shelf.habit = "subquery"
    shelf.reset()
    steps = [step("create", 20 + n, size=size) for n, size in enumerate([1, 7, 8, 1])]
    code, text, _ = shelf.outcome([*steps[:3], step("update", 22, size=1)])
    assert code == "access_denied" and "steps[1]" in text


def test_each_step_has_its_own_result_of_the_rule(lite):
    """The rule turns stricter after six steps, which were right under the old one."""
    shelf = Shelf(lite, "memory")
    shelf.reset()
    steps = [step("create", 20 + n, size=7 if n < 6 else 1) for n in range(8)]
    assert shelf.outcome(steps)[0] is None
    assert shelf.calls["hook"] == 8


def test_hook_hides_a_later_row(site):
    """It was locked and loaded ahead, when it could still be read."""
    shelf = Shelf(site, "commit")
    shelf.reset()
    steps = [step("update", id, size=size) for id, size in [(1, 1), (2, 6), (3, 1)]]
    code, text, _ = shelf.outcome(steps)
    assert code == "not_found" and "steps[2]" in text


def test_large_rows_are_loaded_in_their_turn(lite):
    shelf, loaded = Shelf(lite), []
    shelf.reset(20)
    lite.sql(sa.update(shelf.Item).values(body="x" * (1 << 20)))
    sa.event.listen(shelf.Item, "load", lambda *_: loaded.append(shelf.calls["hook"]))
    lite.wire().value(WRITE, {"steps": [by_where("update", 20, size=20)]})
    assert loaded == list(range(20))
