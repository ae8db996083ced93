"""File arguments, in each kind of form, API framework and custom tool."""

from typing import Annotated

import apiflask
import flask_openapi3
import flask_restx
import flask_smorest
import pydantic
import pytest
from apiflask.validators import FileType
from flask import Flask, request
from flask_smorest.fields import Upload
from flask_wtf import FlaskForm
from flask_wtf.file import FileField, FileRequired
from marshmallow import Schema, fields
from werkzeug.datastructures import FileStorage
from wtforms import IntegerField

from flask_questpie_mcp import ConfigurationError, QuestpieMCP
from tests.support.apps import OPEN, load_token, make_app
from tests.support.wire import Wire

FILE = fields.Raw(required=True, metadata={"type": "file"})
PAGE = """<form method=post enctype=multipart/form-data>
<input name=year value=2020><input type=file name=file></form>"""


def seen(file, year):
    content = file.read().decode("latin-1")
    return {"file": [file.filename, file.mimetype, content], "year": int(year)}


def posted(*args, **kwargs):
    if request.method == "GET":
        return PAGE

    return seen(request.files["file"], request.form["year"])


def wtforms():
    class Form(FlaskForm):
        year = IntegerField()
        file = FileField(validators=[FileRequired()])

    app = Flask(__name__)
    app.add_url_rule("/", "view", posted, methods=["POST"])
    return app, {"form": Form}


def by_hand(*methods):
    app = Flask(__name__)
    app.add_url_rule("/", "view", posted, methods=["POST", *methods])
    return app, {"form": {"year": fields.Integer(), "file": FILE}, "method": "POST"}


def with_a_page():
    app, options = by_hand("GET")
    return app, options | {"result": lambda response: response.json}


def smorest(field):
    app, blueprint = Flask(__name__), flask_smorest.Blueprint("api", __name__)

    @app.post("/")
    @blueprint.arguments(Schema.from_dict({"year": fields.Integer()}), location="form")
    @blueprint.arguments(Schema.from_dict({"file": field}), location="files")
    def view(form, files):
        return seen(files["file"], form["year"])

    return app, {}


def apiflask_schema():
    app = apiflask.APIFlask(__name__)
    file = apiflask.fields.File(required=True, validate=FileType([".csv"]))

    @app.post("/")
    @app.input({"year": fields.Integer(), "file": file}, location="form_and_files")
    def view(form_and_files_data):
        return seen(**form_and_files_data)

    return app, {"infer": True}


class Report(pydantic.BaseModel):
    year: int
    file: flask_openapi3.FileStorage


def openapi3():
    app = flask_openapi3.OpenAPI(__name__)

    @app.post("/")
    def view(form: Report):
        return seen(form.file, form.year)

    return app, {"infer": True}


def restx():
    app, parser = Flask(__name__), flask_restx.reqparse.RequestParser()
    parser.add_argument("year", type=int, location="form")
    parser.add_argument("file", type=FileStorage, location="files", required=True)
    api = flask_restx.Api(app)

    @api.route("/reports", endpoint="view")
    class Reports(flask_restx.Resource):
        @api.expect(parser)
        def post(self):
            return seen(**parser.parse_args())

    return app, {"infer": True}


def typed(file: Annotated[FileStorage, "The report."], year: int):
    return seen(file, year)


KINDS = {
    "wtforms": wtforms,
    "by hand": by_hand,
    "by hand, with a page": with_a_page,
    "smorest": lambda: smorest(Upload(required=True)),
    "smorest, raw": lambda: smorest(fields.Raw(required=True)),
    "apiflask": apiflask_schema,
    "openapi3": openapi3,
    "restx": restx,
    "signature": None,
    "schema": None,
}


def serve(kind, instance_path=None, **config):
    """An app whose tool ``view`` takes ``file`` and ``year``, and tells what it got."""
    app, options = KINDS[kind]() if KINDS[kind] else (Flask(__name__), {})
    app.config.update(SECRET_KEY="test", **config)
    app.config["MCP_ROUTES"] = ["view"] if KINDS[kind] else []
    app.instance_path = instance_path or app.instance_path
    mcp = QuestpieMCP(app)
    mcp.token_loader(load_token)

    if kind == "signature":
        mcp.tool("view", **OPEN)(typed)
    elif kind == "schema":
        schema = {"year": fields.Integer(), "file": FILE}
        mcp.tool("view", input_schema=schema, **OPEN)(lambda args, ctx: seen(**args))
    else:
        mcp.expose_endpoint("view", "view", **OPEN, **options)

    return app


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_reaches_the_app(kind):
    """The app gets the file's name, type and bytes, and a bad one is refused."""
    wire = Wire(serve(kind), "ann")
    file = {"filename": "a.csv", "base64": "/wANCg=="}
    assert "base64" in str(wire.tools()["view"]["inputSchema"]["properties"]["file"])
    assert wire.value("view", {"file": file, "year": "2024"}) == {
        "file": ["a.csv", "text/csv", "\xff\x00\r\n"],
        "year": 2024,
    }
    assert wire.error("view", {"file": {"filename": "a.csv"}, "year": 1}) == (
        "invalid_input",
        "file: Give either 'text' or 'base64'.",
    )
    assert wire.error("view", {"year": 1})[1].startswith("file: Missing")


def test_a_schemas_validators_get_the_file():
    """A validator of a file field runs before the view does."""
    file = {"filename": "a.exe", "text": ""}
    code, text = Wire(serve("apiflask"), "ann").error("view", {"file": file})
    assert (code, ".csv" in text) == ("invalid_input", True)


def test_files_in_a_list_or_left_out():
    """``FileStorage`` composes with other annotations, which keep their meaning."""
    app, mcp = make_app()

    @mcp.tool(**OPEN)
    def attach(files: list[FileStorage], key: bytes, cover: FileStorage | None = None):
        return {"read": [f.read().decode() for f in files], "rest": [key.hex(), cover]}

    files = [{"filename": "a", "text": "1"}, '{"filename": "b", "text": "2"}']
    assert Wire(app).value("attach", {"files": files, "key": "/w=="}) == {
        "read": ["1", "2"],
        "rest": ["ff", None],
    }


def test_json_cannot_carry_a_file():
    """A file in ``body`` is a mistake that names its fix."""
    app, mcp = make_app(MCP_ROUTES=["posted"])
    app.post("/")(mcp.expose(body={"file": FILE}, **OPEN)(posted))

    with pytest.raises(ConfigurationError, match="only a form can carry"):
        mcp.scopes(app)


class Signed(pydantic.BaseModel):
    file: pydantic.InstanceOf[FileStorage]
    signature: bytes


def test_bytes_beside_a_file():
    """A model's bytes are decoded from base64, whether or not it has a file too."""
    app, mcp = make_app()

    @mcp.tool(input_schema=Signed, **OPEN)
    def sign(args, ctx):
        return {"read": [args.file.read().decode(), args.signature.decode()]}

    given = {"file": {"filename": "a.txt", "text": "Hello"}, "signature": "QW5u"}
    assert Wire(app, "ann").value("sign", given) == {"read": ["Hello", "Ann"]}
