"""Tables of one row."""

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from .blog import is_ann


class Base(DeclarativeBase):
    pass


class Options(Base):
    __tablename__ = "options"
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str] = mapped_column(sa.String(20), default="My site")
    motto: Mapped[str | None] = mapped_column(sa.String(20))
    per_page: Mapped[int] = mapped_column(server_default="10")
    open: Mapped[bool] = mapped_column(server_default=sa.true())
    theme: Mapped[str] = mapped_column(sa.String(9), server_default=sa.text("'dark'"))
    links: Mapped[list[str]] = mapped_column(sa.JSON, default=list)


class Banner(Base):
    __tablename__ = "banner"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(sa.String(20))
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}


DEFAULTS = {
    "title": "My site",
    "motto": None,
    "per_page": 10,
    "open": True,
    "theme": "dark",
    "links": [],
}


def serve(site, access=True):
    site.create(Base)
    mcp = site.serve(
        MCP_GLOBALS=dict.fromkeys(["options", "banner"], ["get", "update"])
    )
    names = list(DEFAULTS)
    mcp.global_("options", Options, fields=names, writable=names, access=access)
    mcp.global_(
        "banner", Banner, fields=["text", "version"], writable=["text"], access=True
    )
    return site.wire()


def test_defaults_then_row(site):
    """With no row, ``get`` gives the defaults and adds none. ``update`` adds one."""
    wire = serve(site)
    assert wire.value("options_get") == DEFAULTS
    assert site.sql("SELECT id FROM options") == []
    wire.value("options_update", {"data": {"motto": "Hi"}})
    wire.value("options_update", {"data": {"per_page": 5}})
    assert wire.value("options_get") == DEFAULTS | {"motto": "Hi", "per_page": 5}
    assert wire.value("options_update", {"clear": ["motto"]})["motto"] is None
    assert site.sql("SELECT id FROM options") == [(1,)]


def test_existing_row(site):
    """A row that is there already is the global, whatever its key."""
    wire = serve(site)
    site.add(Options(id=7, title="Old"))
    assert wire.value("options_get", {"columns": ["title"]}) == {"title": "Old"}
    wire.value("options_update", {"data": {"title": "New"}})
    assert site.sql("SELECT id, title FROM options") == [(7, "New")]


def test_hidden_row(site):
    """A row outside the read rule is not found, and no second one is added."""
    wire = serve(site, {"read": lambda ctx: Options.open, "update": True})
    site.add(Options(open=False))
    assert wire.error("options_get")[0] == "not_found"
    assert wire.error("options_update", {"data": {"open": True}})[0] == "not_found"
    assert site.sql("SELECT count(*) FROM options") == [(1,)]


def test_first_row_meets_rule(site):
    """The row that ``update`` adds must satisfy the rule."""
    wire = serve(site, {"read": True, "update": lambda ctx: Options.per_page < 50})
    assert (
        wire.error("options_update", {"data": {"per_page": 99}})[0] == "access_denied"
    )
    assert site.sql("SELECT id FROM options") == []
    assert wire.value("options_update", {"data": {"per_page": 9}})["per_page"] == 9


def test_version(site):
    """A versioned global is at version 0 until it has a row."""
    wire = serve(site)
    assert wire.value("banner_get") == {"text": None, "version": 0}

    def update(version, **data):
        return "banner_update", {"data": data, "expected_version": version}

    assert wire.error(*update(1, text="a"))[0] == "conflict"
    assert wire.error(*update(0))[1] == "data.text: Missing data for required field."
    assert wire.value(*update(0, text="a"))["version"] == 1
    assert wire.error(*update(0, text="b"))[0] == "conflict"
    assert wire.value(*update(1, text="b"))["version"] == 2


def test_rules_and_scopes(lite):
    """A global's tools answer to its rules and to the scopes of globals."""
    serve(lite, {"read": True, "update": is_ann})
    assert "options_update" not in lite.wire("2").tools()
    assert list(lite.wire("1|globals:read").tools()) == ["options_get", "banner_get"]
    assert list(lite.wire("1|globals:options:write").tools()) == ["options_update"]


def test_context(lite):
    """``ctx.globals`` reads and writes the same row."""
    wire = serve(lite)

    with lite.context() as ctx:
        assert ctx.globals.options.get() == DEFAULTS
        ctx.globals["options"].update({"motto": "Hi"})
        ctx.db_session.commit()

    assert wire.value("options_get")["motto"] == "Hi"
