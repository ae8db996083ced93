"""The ``questpie://schema/`` resources."""

import json

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from flask_questpie_mcp import authenticated, public_error_code
from tests.support.apps import make_app
from tests.support.wire import Wire

ROOT = "questpie://schema"


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "note"
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str]
    remark: Mapped[str]
    password: Mapped[str]


def is_ann(ctx):
    return authenticated(ctx) and ctx.principal.id == "ann"


@pytest.fixture
def app(tmp_path):
    app, mcp = make_app(
        db_session=sessionmaker(create_engine(f"sqlite:///{tmp_path}/db")),
        MCP_COLLECTIONS={
            "notes": ["list", "delete"],
            "inbox": ["delete"],
            "unlisted": ["list"],
        },
        MCP_GLOBALS={"site": ["get"]},
        MCP_ROUTES=["report"],
        MCP_RESOURCES={
            "collections": ["notes", "inbox", "unreleased"],
            "globals": ["site"],
            "routes": ["report"],
        },
    )

    for name in ("notes", "inbox", "unlisted", "unreleased"):
        mcp.collection(
            name,
            Note,
            fields=["id", "title", "remark"],
            access={"read": authenticated, "delete": is_ann},
            field_access={"remark": {"read": is_ann}},
        )

    mcp.global_("site", Note, fields=["title"], access=is_ann)

    @app.get("/<tenant>/reports/<int:year>")
    @mcp.expose(access=is_ann, path_values=lambda ctx: {"tenant": "acme"})
    def report(tenant, year):
        """Build a report."""

    return app


def read(wire, path):
    [contents] = wire.result("resources/read", {"uri": f"{ROOT}/{path}"})["contents"]
    assert contents["mimeType"] == "application/json"
    return json.loads(contents["text"])


def listed(wire):
    resources = wire.result("resources/list")["resources"]
    return [each["uri"].removeprefix(f"{ROOT}/") for each in resources]


def test_listed(app):
    """A resource needs its name in the release, and a read that the caller may use."""
    notes = ["collections", "collections/notes"]
    rest = ["globals", "globals/site", "routes", "routes/report"]
    assert listed(Wire(app, "ann")) == notes + rest
    assert listed(Wire(app, "bob")) == notes
    assert listed(Wire(app, "ann|collections:read")) == notes
    assert listed(Wire(app, "ann|collections:notes:delete")) == []
    assert listed(Wire(app)) == []


def test_as_the_caller_has_it(app):
    """A caller is shown its own fields and operations, and no others."""
    ann, bob = (read(Wire(app, id), "collections/notes") for id in ("ann", "bob"))
    assert ann["operations"] == {"list": "notes_list", "delete": "notes_delete"}
    assert bob["operations"] == {"list": "notes_list"}
    assert "remark" in str(ann) and "password" not in str(ann)
    assert "title" in str(bob) and "remark" not in str(bob)
    assert read(Wire(app, "bob"), "collections") == {"collections": [bob]}


def test_global_and_route(app):
    """A global shows its fields, and a route the arguments that a model may choose."""
    wire = Wire(app, "ann")
    assert read(wire, "globals/site")["operations"] == {"get": "site_get"}
    report = read(wire, "routes/report")
    assert report["description"] == "Build a report."
    assert report["inputSchema"]["properties"].keys() == {"year"}


def test_reworded_route():
    """A route is described in the words that its tool now has."""
    app, mcp = make_app(
        MCP_ROUTES=["report"],
        MCP_RESOURCES={"routes": ["report"]},
        MCP_STORAGE_URI="memory://",
    )
    app.get("/")(mcp.expose("report", access=True, description="Old.")(lambda: {}))
    assert read(Wire(app), "routes/report")["description"] == "Old."

    with app.app_context():
        mcp.get_tool("report").update(description="New.")

    assert read(Wire(app), "routes/report")["description"] == "New."


@pytest.mark.parametrize(
    "path",
    [
        *(f"collections/{n}" for n in ("inbox", "unlisted", "unreleased", "unknown")),
        "globals",
        "globals/site",
        "routes/report",
    ],
)
def test_hidden_is_unknown(app, path):
    """What a caller can't list reads as what does not exist."""
    reply = Wire(app, "bob").send("resources/read", {"uri": f"{ROOT}/{path}"})
    assert public_error_code(reply) == "not_found"
    assert reply["error"]["message"] == "The resource is unknown, or not open to you."


def test_completion(app):
    """The template suggests only names that the caller could read."""
    params = {
        "ref": {"type": "ref/resource", "uri": ROOT + "/collections/{name}"},
        "argument": {"name": "name", "value": ""},
    }
    result = Wire(app, "ann").result("completion/complete", params)
    assert result["completion"]["values"] == ["notes"]
