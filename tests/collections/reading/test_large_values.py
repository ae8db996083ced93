"""Reading stops at a budget, however large the stored values are."""

import tracemalloc
from contextlib import contextmanager

import pytest
import sqlalchemy as sa
from marshmallow.fields import Integer, String
from sqlalchemy import orm
from sqlalchemy.dialects import mysql

from tests.collections.site import ids, walk

MB = 1_000_000
LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mariadb", "mysql")
LONG_BINARY = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mariadb", "mysql")


class Shouted(sa.TypeDecorator):
    """Like many types for NOT NULL columns, it would fail on ``None``."""

    impl = sa.Text
    cache_ok = True

    def load_dialect_impl(self, dialect):
        return mysql.LONGTEXT() if dialect.name in ("mariadb", "mysql") else sa.Text()

    def process_result_value(self, value, dialect):
        return value.upper()


class Base(orm.DeclarativeBase):
    pass


class Folder(Base):
    __tablename__ = "folder"

    id = orm.mapped_column(sa.Integer, primary_key=True)
    notes = orm.mapped_column(LONG_TEXT)
    files = orm.relationship("File", back_populates="folder")


class File(Base):
    __tablename__ = "file"

    id = orm.mapped_column(sa.Integer, primary_key=True)
    folder_id = orm.mapped_column(sa.ForeignKey("folder.id"), default=1)
    name = orm.mapped_column(sa.String(20), default="")
    text = orm.mapped_column(LONG_TEXT)
    blob = orm.mapped_column(LONG_BINARY)
    json = orm.mapped_column(sa.JSON)
    loud = orm.mapped_column(Shouted, nullable=False, default="")
    folder = orm.relationship(Folder, back_populates="files")

    titled = orm.column_property(name + text)


def serve(site, *files, notes=None):
    site.create(Base, Folder(id=1, notes=notes), *files)
    mcp = site.serve(
        dict.fromkeys(["files", "folders", "titles"], ["list", "get", "aggregate"])
    )
    fields = ["id", "folder_id", "name", "text", "blob", "json", "loud"]
    access = {"read": True}
    mcp.collection(
        "files", File, fields=fields, relations={"folder": "folders"}, access=access
    )
    mcp.collection(
        "folders",
        Folder,
        fields=["id", "notes"],
        relations={"files": "files"},
        access=access,
    )
    mcp.collection("titles", File, fields=["id", "titled"], access=access)

    @mcp.tool(
        access=True, scopes=False, input_schema={"name": String(), "limit": Integer()}
    )
    def count_docs(args, ctx):
        page = ctx.collections[args["name"]].list(limit=args["limit"])
        return {"count": len(page["docs"])}

    wire = site.wire()
    wire.tools()
    return wire


@contextmanager
def allocating_under(limit):
    tracemalloc.start()

    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def test_large_rows_are_not_read(site):
    """Rows over the budget fail the call without leaving the database."""
    values = {"text": "é" * (MB // 2), "blob": b"x" * MB, "json": ["x" * MB]}
    values["loud"] = "x" * MB
    wire = serve(site, *(File(**values) for _ in range(5)), notes="x" * MB)
    calls = [
        *(("files_list", {"columns": [name]}) for name in values),
        ("files_list", {"columns": ["id"], "with": ["folder"]}),
        ("files_list", {"columns": ["folder.notes"]}),
        ("files_aggregate", {"group_by": ["id", "folder.notes"]}),
        ("files_aggregate", {"group_by": ["id"], "measures": ["max(text)"]}),
        ("folders_list", {"columns": ["id"], "with": ["files"]}),
        ("folders_get", {"id": 1, "columns": ["id"], "with": ["files"]}),
    ]

    for tool, arguments in calls:
        wire.call(tool, arguments)  # Loads modules, and compiles the SQL.

        with allocating_under(MB):
            assert wire.error(tool, arguments)[0] == "output_too_large"

    # The app's own code has no limit, in a handler or in a view.
    assert wire.value("count_docs", {"name": "files", "limit": 5}) == {"count": 5}

    with site.context() as ctx:
        assert len(ctx.collections.files.list()["docs"]) == 5


def test_one_large_value_is_not_read(site):
    """``get`` is bounded too, and the row's other fields can still be read."""
    wire = serve(site, File(id=1, name="big", text="x" * 5 * MB))

    with allocating_under(2 * MB):
        assert wire.error("files_get", {"id": 1})[0] == "output_too_large"

    assert wire.value("files_get", {"id": 1, "columns": ["name"]}) == {"name": "big"}


def test_a_computed_value_is_measured(site):
    """An expression has the type of a short column, but not its length."""
    wire = serve(site, *(File(text="x" * 6 * MB) for _ in range(3)))
    wire.call("titles_list")

    with allocating_under(2 * MB):
        assert wire.error("titles_list")[0] == "output_too_large"


def test_uneven_rows_that_fit_are_complete(site):
    """A value above its share of the budget takes a second query, and is not lost."""
    long = "x" * 150_000
    wire = serve(site, File(text="a"), File(text=long, loud=long), File(json={"a": 1}))
    expected = [("a", "", None), (long, long.upper(), None), (None, "", {"a": 1})]
    page = wire.value("files_list")["docs"]
    related = wire.value("folders_get", {"id": 1, "with": ["files"]})["files"]

    for files in (page, related):
        assert [(f["text"], f["loud"], f["json"]) for f in files] == expected


def test_many_related_rows_that_fit_are_complete(lite):
    """Late rows of a relation have the smallest share."""
    texts = [*"a" * 99, "x" * 60_000]
    wire = serve(lite, *(File(text=text) for text in texts))
    related = wire.value("folders_get", {"id": 1, "with": ["files"]})["files"]
    assert [file["text"] for file in related] == texts


def test_small_rows_take_one_query(site):
    wire = serve(site, *(File(text="x" * 2_000, json=[1]) for _ in range(30)))

    with site.statements() as statements:
        assert len(wire.value("files_list", {"limit": 100})["docs"]) == 30
        assert len(wire.value("folders_list", {"with": ["files"]})["docs"]) == 1

    assert len(statements) == 3


def test_the_row_after_a_page_does_not_count(lite):
    """The row that only shows that there are more is neither read nor counted."""
    files = [File(text="a") for _ in range(100)]
    wire = serve(lite, *files, File(text="x" * 5 * MB, loud="x" * 5 * MB))

    with allocating_under(3 * MB):
        page = wire.value("files_list", {"limit": 100})
        folder = wire.value("folders_get", {"id": 1, "with": ["files"]})

    assert page["nextCursor"] and len(page["docs"]) == len(folder["files"]) == 100


@pytest.mark.parametrize("sort", ["text", "-loud"])
def test_large_sort_values_are_not_read(site, sort):
    """A listing can be sorted and paged by a field that is too large to show."""
    texts = ["a", "b" * 3 * MB, "c" * 3 * MB, "d"]
    wire = serve(site, *(File(text=text, loud=text) for text in texts))

    if site.engine.dialect.name == "mysql":  # It sorts whole values, in a small buffer.
        code, text = wire.error("files_list", {"columns": ["id"], "sort": [sort]})
        assert (code, "too large to sort" in text) == ("output_too_large", True)
        return

    with allocating_under(2 * MB):
        files = walk(wire, "files_list", columns=["id"], sort=[sort], limit=1)

    assert ids({"docs": files}) == ([1, 2, 3, 4] if sort == "text" else [4, 3, 2, 1])


def test_sqlite_lengths_are_not_trusted(lite):
    wire = serve(lite, File(name="x" * 5 * MB))

    with allocating_under(2 * MB):
        assert wire.error("files_list")[0] == "output_too_large"
