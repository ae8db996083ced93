"""Writers that race each other."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from flask_questpie_mcp import ToolError, public_error_code
from tests.collections.batching import WRITE


class Base(DeclarativeBase):
    pass


class Counter(Base):
    __tablename__ = "counters"
    id: Mapped[int] = mapped_column(primary_key=True)
    value: Mapped[int] = mapped_column(default=0)
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}


task_labels = sa.Table(
    "task_labels",
    Base.metadata,
    sa.Column("task_id", sa.ForeignKey("tasks.id")),
    sa.Column("label_id", sa.ForeignKey("labels.id")),
)


class Label(Base):
    __tablename__ = "labels"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[int]
    a: Mapped[int] = mapped_column(default=0)
    tasks = relationship("Task", task_labels, back_populates="labels", lazy="dynamic")


class Task(Base):
    __tablename__ = "tasks"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[int | None]
    a: Mapped[int] = mapped_column(default=0)
    b: Mapped[int] = mapped_column(default=0)
    label_id: Mapped[int | None] = mapped_column(sa.ForeignKey("labels.id"))
    labels = relationship(Label, task_labels, back_populates="tasks")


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
    return site.collection(
        "counters",
        Counter,
        fields=["id", "value", "version"],
        writable=["value"],
        access=True,
    )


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


def serve_links(site, hook=None):
    """Tasks and labels, of which the caller sees those that owner 1 has."""
    mcp = site.serve(["tasks", "labels"], MCP_BATCH_WRITES=True)

    for name, model, other in [("tasks", Task, "labels"), ("labels", Label, "tasks")]:
        mcp.collection(
            name,
            model,
            fields=["id", "a", *["label_id"] * (model is Task)],
            writable=["a", *["label_id"] * (model is Task)],
            access=lambda ctx: {"owner": 1},
            relations={other: other},
            linkable={other: True},
            before_write=hook,
        )

    return mcp


def link_step(name, operation="link"):
    other = "labels" if name == "tasks" else "tasks"
    step = {"collection": name, "operation": operation, "relation": other}
    return {"steps": [step | {"id": 1, "ids": [1]}]}


def test_link_from_both_sides(site):
    """The pair is linked once, though the table has no key."""
    site.create(Base, Task(owner=1), Label(owner=1))
    both = threading.Barrier(2)

    def linger(row, operation, ctx):
        with suppress(threading.BrokenBarrierError):
            both.wait(0.5)  # The other can't get here if the pair is locked.

    serve_links(site, linger)
    steps = [link_step("tasks"), link_step("labels")]
    results = together(site, 2, lambda wire, n: wire.call(WRITE, steps[n - 1]))
    assert set(map(public_error_code, results)) <= {None, "conflict"}
    assert site.sql("SELECT * FROM task_labels") == [(1, 1)]


@pytest.mark.parametrize("name", ["tasks", "labels"])
def test_unlink_a_repeated_pair(site, name):
    site.create(Base, Task(owner=1), Label(owner=1), Label(owner=1))
    site.sql(task_labels.insert().values([(1, 1), (1, 1), (1, 2), (1, 2)]))
    serve_links(site)
    site.wire().value(WRITE, link_step(name, "unlink"))
    assert site.sql("SELECT * FROM task_labels") == [(1, 2), (1, 2)]


@pytest.mark.parametrize("name", ["tasks", "labels"])
def test_delete_with_a_repeated_pair(site, name):
    site.create(Base, Task(owner=1), Task(owner=1), Label(owner=1), Label(owner=1))
    site.sql(task_labels.insert().values([(1, 1), (1, 1), (1, 2), (2, 1), (2, 2)]))
    serve_links(site)
    site.wire().value(f"{name}_delete", {"id": 1})
    assert site.sql("SELECT count(*) FROM task_labels") == [(2,)]


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_set_locks_only_its_rows(site):
    """Most of the table is written, so a database would rather scan all of it."""
    owners = [2 if n % 10 == 5 else 1 for n in range(1, 41)]
    site.create(Base, *(Task(owner=n) for n in owners))
    serve_links(site)

    with site.context() as ctx, site.engine.connect() as other:
        ctx.collections.tasks.update(where={"a": 0}, expected_count=36, data={"a": 1})
        free = sa.select(Task.id).order_by(Task.id).with_for_update(skip_locked=True)
        assert other.scalars(free).all() == [5, 15, 25, 35]


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
@pytest.mark.parametrize(
    "write",
    [
        lambda tasks: tasks.update(where={"a": 0}, expected_count=2, data={"a": 1}),
        lambda tasks: tasks.delete(where={"a": 0}, expected_count=2),
        lambda tasks: tasks.update(where={"a": 0}, expected_count=9, data={"a": 1}),
        lambda tasks: tasks.update(
            where={"labels": {"none": {"a": 0}}}, expected_count=2, data={"a": 1}
        ),
        lambda tasks: tasks.update(1, {"label_id": 1}),
        lambda tasks: tasks.update(1, {"label_id": 2}),
        lambda tasks: tasks.update(2, {"a": 1}),
        lambda tasks: tasks.delete(999),
        lambda tasks: tasks.link(1, "labels", [1]),
    ],
    ids="update delete miscount relation key bad-key hidden missing link".split(),
)
def test_hidden_rows_are_not_locked(site, write):
    """Until the write commits, others can still change their own rows, and add more."""
    owners = [1, *[2] * 20, 1]
    site.create(Base, *(model(owner=n) for model in (Task, Label) for n in owners))
    site.sql(task_labels.insert().values([(1, 2)]))
    serve_links(site)

    with site.context() as ctx, site.engine.connect() as other:
        # Once the transaction has begun, InnoDB keeps even the locks of a failed write.
        ctx.collections.tasks.update(22, {"a": 0})

        with suppress(ToolError):
            write(ctx.collections.tasks)

        if site.kind != "postgresql":
            other.exec_driver_sql("SET innodb_lock_wait_timeout = 0")

        for model in (Task, Label):
            for id in range(2, 22):
                one = sa.select(model.id).where(model.id == id)
                assert other.scalar(one.with_for_update(nowait=True)) == id

            other.execute(sa.insert(model).values(owner=2))


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_row_that_has_stopped_matching(site):
    """A write by ``where`` goes by the row as it is, not as the transaction saw it."""
    site.create(Base, Task(owner=1))
    serve_links(site)

    with site.context() as ctx:
        assert ctx.collections.tasks.count() == {"count": 1}
        site.sql("UPDATE tasks SET a = 5")

        with pytest.raises(ToolError) as caught:
            ctx.collections.tasks.delete(where={"a": 0}, expected_count=1)

    assert caught.value.code == "conflict"
