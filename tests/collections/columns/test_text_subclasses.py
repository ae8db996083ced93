"""A column type may give its text as a subclass of ``str``, even in a key."""

import pytest
import sqlalchemy as sa
from markupsafe import Markup
from sqlalchemy import orm

from tests.collections.site import ALL, ids, walk


class Decorated(sa.TypeDecorator):
    impl, cache_ok = sa.String, True

    def process_result_value(self, value, dialect):
        return value and Markup(value)


class Subclassed(sa.types.UserDefinedType):
    cache_ok, python_type = True, str

    def __init__(self, length):
        self.length = length

    def get_col_spec(self):
        return f"VARCHAR({self.length})"

    def result_processor(self, dialect, coltype):
        return lambda value: value and Markup(value)


class Inherited(sa.String):
    result_processor = Subclassed.result_processor


@pytest.mark.parametrize("kind", [Decorated, Subclassed, Inherited])
def test_markup_as_a_key(site, kind):
    class Base(orm.DeclarativeBase):
        pass

    class Tag(Base):
        __tablename__ = "tag"

        id = orm.mapped_column(kind(20), primary_key=True)
        parent_id = orm.mapped_column(sa.ForeignKey("tag.id"))
        children = orm.relationship("Tag")

    site.create(Base, Tag(id="a<b"), Tag(id="c&d", parent_id="a<b"))
    names = ["id", "parent_id"]
    mcp = site.serve({"tags": [*ALL, "aggregate"]}, MCP_AUDIT=True)
    mcp.metadata.create_all(site.engine)
    relations = {"children": "tags"}
    mcp.collection(
        "tags", Tag, fields=names, writable=names, relations=relations, access=True
    )
    wire = site.wire()

    made = {"id": "<e>", "parent_id": "a<b"}
    assert wire.value("tags_create", {"data": made}) == made
    changes = {"id": "<e>", "data": {"parent_id": "c&d"}}
    assert wire.value("tags_update", changes) == made | changes["data"]
    listed = walk(wire, "tags_list", limit=1)
    assert sorted(each["id"] for each in listed) == ["<e>", "a<b", "c&d"]
    parent = wire.value("tags_get", {"id": "c&d", "with": ["children"]})
    assert ids({"docs": parent["children"]}) == ["<e>"]
    query = {"group_by": ["id"], "where": {"id": "<e>"}}
    assert wire.value("tags_aggregate", query)["groups"] == [
        {"id": "<e>", "count()": 1}
    ]
    assert wire.value("tags_delete", {"id": "<e>"}) == {"deleted": True, "id": "<e>"}
