"""A route's arguments are validated, and only its view loads them."""

import marshmallow as ma
import pytest
import sqlalchemy as sa
from flask import request
from marshmallow import fields
from marshmallow_oneofschema import OneOfSchema
from marshmallow_sqlalchemy import SQLAlchemyAutoSchema
from marshmallow_sqlalchemy.fields import Nested
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tests.support.apps import make_app
from tests.support.wire import Wire


class Base(DeclarativeBase):
    pass


class Tag(Base):
    __tablename__ = "tag"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sa.String(5))


def tag_schema(**options):
    meta = type("Meta", (), {"model": Tag, "register": False, **options})
    return type("TagSchema", (SQLAlchemyAutoSchema,), {"Meta": meta})


def exposing(rule="/", **schemas):
    app, mcp = make_app(MCP_ROUTES=["echo"])

    @app.post(rule)
    @mcp.expose("echo", access=True, scopes=False, **schemas)
    def echo(**path):
        return {"json": request.json}

    return Wire(app)


@pytest.mark.parametrize("load_instance", [False, True])
@pytest.mark.parametrize(
    ("declare", "wrap", "path"),
    [
        (lambda s: s, lambda tag: tag, "name"),
        (lambda s: s(many=True), lambda tag: {"body": [tag]}, "body.0.name"),
        (lambda s: {"a": fields.Nested(s)}, lambda tag: {"a": tag}, "a.name"),
        (
            lambda s: type("Outer", (s,), {"a": fields.List(Nested(s))}),
            lambda tag: {"name": "a", "a": [tag]},
            "a.0.name",
        ),
    ],
)
def test_auto_schema_without_a_session(declare, wrap, path, load_instance):
    wire = exposing(body=declare(tag_schema(load_instance=load_instance)))
    sent = wrap({"name": "red"})
    assert wire.value("echo", sent)["json"] == sent.get("body", sent)
    assert wire.error("echo", wrap({"name": "crimson"})) == (
        "invalid_input",
        f"{path}: Longer than maximum length 5.",
    )


@pytest.mark.parametrize("validate", [None, lambda tag: tag.name])
def test_stored_rows_are_untouched(validate):
    """'load_instance' changes no row, even to give a validator its object."""
    engine = sa.create_engine(
        "sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False}
    )
    Base.metadata.create_all(engine)

    with Session(engine) as session:
        session.add(stored := Tag(id=1, name="old"))
        session.commit()
        schema = tag_schema(load_instance=True, sqla_session=session)
        wire = exposing(body={"tag": fields.Nested(schema, validate=validate)})
        assert wire.value("echo", {"tag": {"id": 1, "name": "new"}})
        assert stored.name == "old"
        assert not session.new

    engine.dispose()


def test_post_load_never_runs():
    """No hook runs at any depth, and the app's schema still has its own."""
    built = []

    class Node(ma.Schema):
        name = fields.String()
        children = fields.List(
            fields.Nested(lambda: Node()), validate=ma.validate.Length(max=2)
        )
        by_name = fields.Dict(values=fields.Nested(lambda: Node()))

        @ma.post_load
        def build(self, data, **kwargs):
            built.append(data)
            return data

    class Either(OneOfSchema):
        type_schemas = {"node": Node}

    sent = {"children": [{"children": [{}]}], "by_name": {"a": {}}}
    schema = Node()
    assert exposing(body=schema).value("echo", sent)["json"] == sent
    assert exposing(body=Either).value("echo", sent | {"type": "node"})
    assert not built

    schema.load(sent)
    assert len(built) == 4


def test_all_problems_at_once():
    wire = exposing(
        "/<int:id>",
        query={"page": fields.Integer(), "size": fields.Integer()},
        body={"title": fields.String(required=True), "n": fields.Integer()},
    )
    sent = {"id": 1.5, "page": "x", "size": 2.5, "n": 0.5, "titel": "a"}
    assert sorted(wire.error("echo", sent)[1].splitlines()) == [
        "id: Not a valid integer.",
        "n: Not a valid integer.",
        "page: Not a valid integer.",
        "size: Not a valid integer.",
        "titel: Unknown field. Did you mean 'title'?",
        "title: Missing data for required field.",
    ]


def test_values_that_no_path_can_hold_are_reported_with_the_rest():
    wire = exposing(
        "/<user>/<string(length=2):lang>",
        query={"page": fields.Integer()},
        body={"title": fields.String(required=True)},
    )
    sent = {"user": "a/b", "lang": "this", "page": "x"}
    assert wire.error("echo", sent)[1].splitlines() == [
        "user: Not a value that this route takes.",
        "lang: Not a value that this route takes.",
        "page: Not a valid integer.",
        "title: Missing data for required field.",
    ]


def test_default_of_a_shorter_url_need_not_match_the_converter(site):
    @site.app.get("/", defaults={"name": ""})
    @site.app.get("/<path:name>")
    @site.mcp.expose(access=True, rule="/<path:name>")
    def view(name):
        return {"path": request.path}

    assert site.value(name="") == {"path": "/"}


def test_problems_of_a_nested_body():
    """A body's problem is not mistaken for that of a path variable of the same name."""
    wire = exposing("/<int:id>", body={"id": fields.Integer()})
    sent = {"id": 1, "body": {"id": 1.5}}
    assert wire.error("echo", sent)[1] == "body.id: Not a valid integer."
