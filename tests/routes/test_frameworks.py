"""``infer=True`` reads what a view declares to APIFlask, RESTX or flask-openapi3."""

import datetime as dt
from types import SimpleNamespace

import apiflask
import flask_openapi3
import pydantic
import pytest
from flask import Flask, request
from flask.views import MethodView
from flask_restx import Api, Resource, fields, reqparse
from marshmallow import fields as ma

from flask_questpie_mcp import QuestpieMCP
from tests.schema.probe import Probe
from tests.support.wire import Wire


class Page(pydantic.BaseModel):
    page: int = 1
    tags: list[str] = []


class Pet(pydantic.BaseModel):
    name: str


class PetPath(pydantic.BaseModel):
    id: int


def expose(app, endpoint, **options):
    app.config.update(SECRET_KEY="test", MCP_ALLOW_ANONYMOUS=True, MCP_ROUTES=["view"])
    mcp = QuestpieMCP(app)
    mcp.expose_endpoint(endpoint, "view", access=True, **{"infer": True} | options)
    app.extensions["test client"] = mcp.test_client
    return Wire(app)


def names(wire):
    return set(wire.tools()["view"]["inputSchema"]["properties"])


def echo(*args, **kwargs):
    body = request.get_json(silent=True)
    return {
        "query": request.args.to_dict(),
        "form": request.form.to_dict(),
        "json": body,
    }


def apiflask_app(location="json"):
    app = apiflask.APIFlask(__name__)

    @app.put("/pets/<int:id>")
    @app.input({"token": ma.String()}, location="headers")
    @app.input({"page": ma.Integer()}, location="query")
    @app.input({"name": ma.String(required=True)}, location=location)
    def pet(**kwargs):
        return echo()

    return app


@pytest.mark.parametrize(
    ("location", "part"), [("json", "json"), ("form", "form"), ("json_or_form", "json")]
)
def test_apiflask_inputs_go_where_the_view_reads_them(location, part):
    wire = expose(apiflask_app(location), "pet")
    assert names(wire) == {"id", "page", "name"}
    sent = wire.value("view", {"id": 1, "page": "2", "name": "Rex"})
    assert (sent["query"], sent[part]) == ({"page": "2"}, {"name": "Rex"})


def test_nothing_is_inferred_unless_asked():
    assert names(expose(apiflask_app(), "pet", infer=False)) == {"id"}


def test_check_suggests_infer():
    def check(**options):
        app = apiflask_app()
        expose(app, "pet", **options)
        return app.test_cli_runner().invoke(args=["mcp", "check"]).output

    assert "infer=True" in check(infer=None)
    assert "infer=True" not in check()
    assert "infer=True" not in check(infer=False)
    assert "infer=True" not in check(infer=None, body=Pet)


def test_a_stated_schema_replaces_the_inferred_one():
    wire = expose(apiflask_app("files"), "pet", form={"title": ma.String()})
    assert names(wire) == {"id", "page", "title"}


def test_the_decorators_of_an_apiflask_view_class_are_read():
    app = apiflask.APIFlask(__name__)

    class Pets(MethodView):
        decorators = [app.input(Page, location="query")]

        @app.input(Pet)
        def post(self, query_data, json_data):
            return {"page": query_data.page, "name": json_data.name}

    app.add_url_rule("/pets", view_func=Pets.as_view("pets"))
    arguments = {"page": 2, "name": "Rex"}
    assert expose(app, "pets").value("view", arguments) == arguments


@pytest.mark.parametrize("in_class", [False, True])
def test_openapi3_parameters_are_read(in_class):
    app = flask_openapi3.OpenAPI(__name__)

    if in_class:
        views = flask_openapi3.APIView()

        @views.route("/pets/<int:id>")
        class Pets:
            @views.doc()
            def put(self, path: PetPath, query: Page, form: Pet):
                return dict(path) | dict(query) | dict(form)

        app.register_api_view(views)
    else:

        @app.put("/pets/<int:id>")
        def pet(path: PetPath, query: "Page", body: Pet):
            return dict(path) | dict(query) | dict(body)

    arguments = {"id": 1, "page": 2, "tags": ["a", "b"], "name": "Rex"}
    wire = expose(app, "Pets.put" if in_class else "pet")
    assert wire.value("view", arguments) == arguments


def restx_view(decorate, on_class=lambda api: lambda cls: cls):
    app = Flask(__name__)
    api = Api(app)
    method = decorate(api)(lambda self, id: echo())
    resource = on_class(api)(type("Pets", (Resource,), {"post": method}))
    api.add_resource(resource, "/pets/<int:id>", endpoint="pets")
    return expose(app, "pets")


def pet_model(api):
    return api.model("Pet", {"name": fields.String(required=True)})


def test_restx_arguments_go_to_their_locations():
    parser = reqparse.RequestParser()
    parser.add_argument("page", type=int)
    parser.add_argument("ids", type=int, action="split", location="args")
    parser.add_argument("title", location="form")
    parser.add_argument("photo", location="files")
    parser.add_argument("Authorization", location="headers", required=True)
    wire = restx_view(lambda api: api.expect(parser))

    assert names(wire) == {"id", "page", "ids", "title", "photo"}
    sent = wire.value("view", {"id": 1, "page": 2, "ids": "1,2", "title": "t"})
    assert (sent["query"], sent["form"]) == (
        {"page": "2", "ids": "1,2"},
        {"title": "t"},
    )
    assert wire.error("view", {"id": 1, "ids": "1,x"})[1].startswith("ids: ")


def test_a_restx_parser_converts_before_it_checks_choices():
    parser = reqparse.RequestParser()
    parser.add_argument("size", choices=["S", "M"], case_sensitive=False, dest="s")
    parser.add_argument("code", type=lambda text: text.zfill(3), default="000")
    parser.add_argument("ids", type=lambda ids: sorted(ids), location="json")
    probe = Probe(parser)

    assert probe.loads({"size": "m", "ids": [2, 1]}) == {
        "s": "m",
        "code": "000",
        "ids": [1, 2],
    }
    assert probe.loads({"code": 7})["code"] == "007"
    assert probe.refuses({"size": "XL"}) == "size: Must be one of: s, m."


def test_restx_documentation_of_the_class_and_of_parameters_is_read():
    wire = restx_view(
        lambda api: api.doc(
            params={"id": "Its id.", "page": {"type": int}, "n": "Any."}
        ),
        lambda api: api.doc(post={"expect": [(pet_model(api), "The pet.")]}),
    )
    assert wire.value("view", {"id": 1, "page": "2", "n": 5, "name": "Rex"}) == {
        "query": {"page": "2", "n": "5"},
        "form": {},
        "json": {"name": "Rex"},
    }


def test_a_list_of_models_goes_under_body(site):
    site.route("/pets/<int:id>", "POST", body=list[Pet])(echo)
    restx = restx_view(lambda api: api.expect([pet_model(api)], validate=True))

    for wire in (site.wire, restx):
        sent = wire.value("view", {"id": 1, "body": '[{"name": "Rex"}]'})
        assert sent["json"] == [{"name": "Rex"}]
        assert wire.error("view", {"id": 1, "body": [{}]})[1] == (
            "body.0.name: Missing data for required field."
        )


def test_a_restx_model_dumps_a_result():
    model = Api().model(
        "Pet",
        {
            "name": fields.String(attribute="title", enum=["a"]),
            "price": fields.Fixed(2),
            "born": fields.DateTime,
            "extra": fields.Raw,
        },
    )
    model["parent"] = fields.Nested(Api().model("Parent", {"id": fields.Integer}))
    pet = SimpleNamespace(title="Rex", price=1, born=dt.datetime(2025, 3, 1), extra=[1])
    assert Probe(None, model).dumps(pet) == {
        "name": "Rex",
        "price": "1.00",
        "born": "2025-03-01T00:00:00",
        "extra": [1],
        "parent": {"id": None},
    }


def test_a_restx_model_may_contain_itself():
    model = Api().model("Node", {"n": fields.Integer})
    model["next"] = fields.List(fields.Nested(model))
    assert Probe(model).loads({"next": [{"n": "1"}]}) == {"next": [{"n": 1}]}


def test_a_docstring_is_cut_at_its_yaml(site):
    @site.route("/pets")
    def view():
        """List pets --- all of them.
        ---
        responses: {}
        """

    assert site.wire.tools()["view"]["description"] == "List pets --- all of them."
