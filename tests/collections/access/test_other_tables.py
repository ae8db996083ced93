"""SQL that names another table would join it to every row, so it is never run."""

import pytest
import sqlalchemy as sa
from flask import request
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, relationship, with_loader_criteria

from flask_questpie_mcp import ConfigurationError, ToolError
from tests.collections.site import ids


class Base(DeclarativeBase):
    pass


class Project(Base):
    __tablename__ = "project"
    id = sa.Column(sa.Integer, primary_key=True)
    tenant = sa.Column(sa.Integer)


class Task(Base):
    __tablename__ = "task"
    id = sa.Column(sa.Integer, primary_key=True)
    project_id = sa.Column(sa.ForeignKey("project.id"))
    project = relationship(Project)

    @hybrid_property
    def tenant(cls):
        """SQLAlchemy's recipe for a hybrid whose query must make the join."""
        return Project.tenant

    @hybrid_property
    def is_own(cls):
        return Project.tenant == int(request.authorization.token)

    @hybrid_property
    def has_project(cls):
        return cls.project.has()


class TaskView(Base):
    __table__ = sa.select(Task.id, Task.project_id).subquery()


@pytest.fixture
def tasks(lite):
    rows = [*(Project(tenant=n) for n in (1, 2)), *(Task(project_id=n) for n in (1, 2))]
    lite.create(Base, *rows)
    return lite


@pytest.mark.parametrize(
    ("model", "rule"),
    [(Task, lambda ctx: {"tenant": 1}), (TaskView, lambda ctx: Task.project_id == 1)],
)
def test_rule_denies(tasks, caplog, model, rule):
    """So it is for a filter's hybrid, and for the table under a mapped query."""
    tasks.collection("tasks", model, fields=["id"], access=rule)

    with tasks.context() as ctx, pytest.raises(ToolError) as caught:
        ctx.collections.tasks.list()

    assert caught.value.code == "access_denied"
    assert "names another table outside a subquery" in caplog.text


def test_rule_on_a_mapped_query(tasks):
    """The query's own columns are not another table's."""
    wire = tasks.collection(
        "tasks",
        TaskView,
        fields=["id"],
        access=lambda ctx: TaskView.project_id.in_([1]),
    )
    assert ids(wire.value("tasks_list")) == [1]


def test_field_is_refused(tasks):
    """It would show each row with the values of all of the other table's."""
    tasks.collection("tasks", Task, fields=["id", "tenant"], access=True)

    with pytest.raises(ConfigurationError, match="'tenant' of Task names another"):
        with tasks.context() as ctx:
            ctx.collections.tasks.list()


def test_field_that_needs_a_request_fails(tasks, caplog):
    """Its SQL is known only in a call, so that is when it is refused."""
    wire = tasks.collection("tasks", Task, fields=["id", "is_own"], access=True)
    assert wire.error("tasks_list")[0] == "internal"
    assert "'is_own' of Task names another table" in caplog.text


def test_loader_criteria_apply_in_a_filters_hybrid(tasks):
    """A row that the app hides grants nothing through a hybrid's subquery."""

    @sa.event.listens_for(tasks.sessions, "do_orm_execute")
    def hide(state):
        criteria = with_loader_criteria(Project, Project.tenant == 1)
        state.statement = state.statement.options(criteria)

    wire = tasks.collection(
        "tasks", Task, fields=["id"], access=lambda ctx: {"has_project": True}
    )
    assert ids(wire.value("tasks_list")) == [1]
