"""A caller can write a foreign key only into a table that has a collection."""

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, backref, foreign, relationship

from tests.cli.running import invoke


class Base(DeclarativeBase):
    pass


class Project(Base):
    __tablename__ = "project"
    id = sa.Column(sa.Integer, primary_key=True)


class Task(Base):
    __tablename__ = "task"
    id = sa.Column(sa.Integer, primary_key=True)
    title = sa.Column(sa.String(20))
    project_id = sa.Column(sa.ForeignKey("project.id"))

    def __init__(self, title=None):
        self.title = title

        if title == "inbox":
            self.project_id = 1

    @hybrid_property
    def project(self):
        return self.project_id

    @project.setter
    def project(self, value):
        self.project_id = value


class Folder(Base):
    __tablename__ = "folder"
    id = sa.Column(sa.Integer, primary_key=True)
    notes = relationship("Note", primaryjoin="foreign(Note.folder_id) == Folder.id")


class Note(Base):
    __tablename__ = "note"
    id = sa.Column(sa.Integer, primary_key=True)
    folder_id = sa.Column(sa.Integer)


class Comment(Base):
    __tablename__ = "comment"
    id = sa.Column(sa.Integer, primary_key=True)
    kind = sa.Column(sa.String(20))
    on = sa.Column(sa.Integer)


def comments_on(model, **options):
    join = (foreign(Comment.on) == model.id) & (Comment.kind == model.__tablename__)
    return relationship(Comment, primaryjoin=join, overlaps="__*", **options)


Folder.comments = comments_on(Folder, backref=backref("folder", overlaps="__*"))
Note.comments = comments_on(Note)
Project.comments = comments_on(Project)


def serve(site, **options):
    site.create(Base, Project(), Project(), Task("inbox"))
    mcp = site.serve(["tasks"])
    writable = ["title", "project_id", "project"]
    fields = {"fields": ["id", *writable], "writable": writable}
    mcp.collection("tasks", Task, access=True, **fields | options)
    return mcp


def findings(site):
    return str(invoke(site.app, "check", "--json").json["findings"])


@pytest.mark.parametrize("name", ["project_id", "project"])
def test_value_is_refused_without_a_collection(lite, caplog, name):
    """The reply is the same whether or not the row exists."""
    serve(lite)
    errors = {
        lite.wire().error(f"tasks_{verb}", {**key, "data": {name: value}})
        for verb, key in [("create", {}), ("update", {"id": 1})]
        for value in (2, 99)
    }
    assert [code for code, _ in errors] == ["invalid_input"]
    assert lite.sql("SELECT project_id FROM task") == [(1,)]

    for text in (caplog.text, findings(lite)):
        assert "Declare a collection for the table" in text


def test_writes_that_choose_no_row_still_work(lite):
    serve(lite)

    for verb, arguments, stored in [
        ("update", {"id": 1, "data": {"title": "a", "project_id": 1}}, 1),
        ("update", {"id": 1, "clear": ["project_id"]}, None),
        ("create", {"data": {"title": "b"}}, None),
        ("create", {"data": {"title": "inbox"}}, 1),
    ]:
        assert lite.wire().value(f"tasks_{verb}", arguments)["project_id"] == stored


def test_assigned_key_needs_no_collection(lite):
    serve(lite, writable=["title"], assign=lambda ctx: {"project_id": 2})
    assert lite.wire().value("tasks_create", {"data": {"title": "a"}})["project"] == 2
    assert "foreign-key" not in findings(lite)


def test_unreleased_collection_says_which_rows(lite):
    rule = {"read": lambda ctx: {"id": 2}}
    serve(lite).collection("projects", Project, fields=["id"], access=rule)
    wire = lite.wire()
    assert wire.value("tasks_create", {"data": {"project_id": 2}})["project"] == 2
    assert wire.error("tasks_create", {"data": {"project_id": 1}})[0] == "invalid_input"
    assert "project" not in findings(lite)


def test_key_that_only_the_parent_declares(lite):
    """A one-to-many relationship makes a key, with no constraint and no backref."""
    lite.create(Base, Folder(), Folder())
    mcp, names = lite.serve(["notes"]), ["folder_id"]
    mcp.collection("notes", Note, fields=["id", *names], writable=names, access=True)
    mcp.collection("folders", Folder, fields=["id"], access=lambda ctx: {"id": 2})
    wire = lite.wire()
    assert wire.error("notes_create", {"data": {"folder_id": 1}})[0] == "invalid_input"
    wire.value("notes_create", {"data": {"folder_id": 2}})
    assert lite.sql("SELECT folder_id FROM note") == [(2,)]


def test_generic_key_is_checked_in_the_table_that_it_names(lite):
    """Folder 1 and note 2 are readable, and projects have no collection."""
    lite.create(Base, Folder(), Folder(), Note(), Note(), Project())
    mcp, names = lite.serve(["comments"]), ["kind", "on"]
    fields = {"fields": ["id", *names], "writable": names}
    mcp.collection("comments", Comment, access=True, **fields)
    mcp.collection("folders", Folder, fields=["id"], access=lambda ctx: {"id": 1})
    mcp.collection("notes", Note, fields=["id"], access=lambda ctx: {"id": 2})
    wire = lite.wire()

    for kind, on in [("folder", 1), ("note", 2)]:
        wire.value("comments_create", {"data": {"kind": kind, "on": on}})

    for kind, on in [("folder", 2), ("note", 1), ("project", 1), ("NOTE", 1)]:
        data = {"kind": kind, "on": on}
        assert wire.error("comments_create", {"data": data})[0] == "invalid_input"

    moved = wire.error("comments_update", {"id": 1, "data": {"kind": "note"}})
    assert moved[0] == "invalid_input"
    assert lite.sql("SELECT kind FROM comment") == [("folder",), ("note",)]
