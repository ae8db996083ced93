"""Writers that race each other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from flask_questpie_mcp import public_error_code


class Base(DeclarativeBase):
    pass


class Counter(Base):
    __tablename__ = "counters"
    id: Mapped[int] = mapped_column(primary_key=True)
    value: Mapped[int] = mapped_column(default=0)
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}


class Task(Base):
    __tablename__ = "tasks"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[int | None]
    a: Mapped[int] = mapped_column(default=0)
    b: Mapped[int] = mapped_column(default=0)


def together(site, count, work):
    """Run ``work(wire, number)`` as several users, from the same moment."""
    start = threading.Barrier(count)

    def run(number):
        wire = site.wire(str(number))
        start.wait(30)
        return work(wire, number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(1, count + 1)))


def meeting(count):
    """A rule under which each racer takes its snapshot before any of them writes."""
    barrier = threading.Barrier(count)

    def rule(ctx):
        ctx.db_session.scalar(sa.select(Task.id))
        barrier.wait(30)
        return True

    return rule


def serve_counters(site):
    site.create(Base, Counter())
    site.serve(["counters"]).collection(
        "counters",
        Counter,
        fields=["id", "value", "version"],
        writable=["value"],
        access=True,
    )
    return site.wire()


def test_expected_version(site):
    """A versioned record is changed or deleted only by one who knows its version."""
    wire = serve_counters(site)

    for tool, rest in [
        ("counters_update", {"data": {"value": 1}}),
        ("counters_delete", {}),
    ]:
        version = wire.value("counters_get", {"id": 1})["version"]
        assert "expected_version" in wire.tools()[tool]["inputSchema"]["required"]
        assert wire.error(tool, {"id": 1, **rest})[0] == "invalid_input"
        stale = {"id": 1, "expected_version": version - 1, **rest}
        assert wire.error(tool, stale)[0] == "conflict"
        wire.value(tool, {"id": 1, "expected_version": str(version), **rest})

    assert (version, site.sql("SELECT * FROM counters")) == (2, [])


def test_no_lost_update(site):
    """Writers who read, add one and retry on a conflict lose no update."""
    serve_counters(site)

    def add_five(wire, number):
        added = 0

        while added < 5:
            seen = wire.value("counters_get", {"id": 1})
            change = {"data": {"value": seen["value"] + 1}}
            arguments = {"id": 1, "expected_version": seen["version"], **change}
            code = public_error_code(wire.call("counters_update", arguments))
            assert code in (None, "conflict")
            added += code is None

    together(site, 4, add_five)
    assert site.sql("SELECT value, version FROM counters") == [(20, 21)]


def race_on_task(site, count, rule, data):
    """The outcomes of overlapping updates of one task, each with ``data(number)``."""
    site.create(Base, Task())
    site.serve({"tasks": {"operations": {"update": meeting(count)}}}).collection(
        "tasks",
        Task,
        fields=["id", "owner", "a", "b"],
        writable=["owner", "a", "b"],
        access={"read": True, "update": rule},
    )

    def update(wire, number):
        result = wire.call("tasks_update", {"id": 1, "data": data(number)})
        return public_error_code(result) or "done"

    return sorted(together(site, count, update))


def test_one_claim_wins(site):
    """A rule is asked of the row as it is now, so only one racer claims a task."""

    def free_or_mine(ctx):
        return Task.owner.is_(None) | (Task.owner == int(ctx.principal.id))

    outcomes = race_on_task(site, 4, free_or_mine, lambda number: {"owner": number})
    assert outcomes == ["access_denied"] * 3 + ["done"]


def test_no_joint_escape(site):
    """Two writes that each keep to the rule can't together take the row out of it."""
    outcomes = race_on_task(
        site, 2, lambda ctx: Task.a + Task.b <= 1, lambda n: {"ab"[n - 1]: 1}
    )
    assert outcomes == ["access_denied", "done"]
    assert site.sql("SELECT a + b FROM tasks") == [(1,)]


def test_one_global_row(site):
    """However many race to update an empty global, all succeed on one row."""
    site.create(Base)

    # With 'assign' the key is the database's, so it is not what keeps the row single.
    for assign in (None, lambda ctx: {"owner": 7}):
        site.sql("DELETE FROM tasks")
        mcp = site.serve(MCP_GLOBALS={"task": {"operations": {"update": meeting(5)}}})
        mcp.global_(
            "task", Task, fields=["a"], writable=["a"], access=True, assign=assign
        )
        together(site, 5, lambda wire, n: wire.value("task_update", {"data": {"a": n}}))
        assert site.sql("SELECT count(*) FROM tasks") == [(1,)]
