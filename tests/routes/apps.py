"""Apps built on real extensions, whose views know nothing of MCP."""

from functools import wraps

import flask_login
import flask_smorest
import marshmallow as ma
import wtforms
from flask import g, redirect, request, session, url_for
from flask.views import MethodView
from flask_httpauth import HTTPTokenAuth
from flask_wtf import CSRFProtect, FlaskForm
from marshmallow import fields
from webargs.fields import DelimitedList

from flask_questpie_mcp import ToolError, authenticated
from tests.support.apps import User, make_app


def login_app(**config):
    """Flask-Login and Flask-WTF."""
    routes = ["whoami", "sensitive", "rename", "comment", "strict"]
    app, mcp = make_app(
        login=User, MCP_ROUTES=routes, PREFERRED_URL_SCHEME="https", **config
    )
    app.login_manager.login_view = "enter"

    if app.config.get("CSRF_PROTECT", True):
        CSRFProtect(app)

    class CommentForm(FlaskForm):
        text = wtforms.StringField(validators=[wtforms.validators.Length(min=3)])
        notify = wtforms.BooleanField()

    @app.get("/enter")
    def enter():
        flask_login.login_user(User(request.args["as"]))
        return {}

    @app.get("/whoami")
    @mcp.expose(access=True)
    @flask_login.login_required
    def whoami():
        return {"id": flask_login.current_user.id}

    @app.get("/sensitive")
    @mcp.expose(access=True)
    @flask_login.fresh_login_required
    def sensitive():
        return {}

    @app.post("/rename")
    @mcp.expose(access=True, body={"name": fields.String()})
    @flask_login.login_required
    def rename():
        return {flask_login.current_user.id: request.json["name"]}

    def commented(response):
        if response.location:
            return {"at": response.location}

        raise ToolError("The form was refused.", "invalid_input")

    @app.post("/comment")
    @mcp.expose(
        access=True,
        form={"text": fields.String(), "notify": fields.Boolean()},
        result=commented,
    )
    @flask_login.login_required
    def comment():
        form = CommentForm()

        if form.validate_on_submit():
            return redirect(f"/comments/{form.text.data}/{form.notify.data}")

        return "<form></form>"

    @app.post("/strict")
    @mcp.expose(access=True, form={"text": fields.String()})
    def strict():
        return request.form.to_dict()

    return app


def token_app():
    """Flask-HTTPAuth, with tokens that are not the MCP endpoint's."""
    app, mcp = make_app(MCP_ROUTES=["whoami", "admin"])
    auth = HTTPTokenAuth()
    auth.verify_token({"key-of-ann": "ann"}.get)
    auth.get_user_roles(lambda user: ["member"])

    @mcp.before_route
    def present_key(ctx):
        request.environ["HTTP_AUTHORIZATION"] = f"Bearer key-of-{ctx.principal.id}"

    @app.get("/whoami")
    @mcp.expose(access=authenticated)
    @auth.login_required
    def whoami():
        return {"id": auth.current_user()}

    @app.get("/admin")
    @mcp.expose(access=authenticated)
    @auth.login_required(role="admin")
    def admin():
        return {}

    return app


def session_app():
    """A login of the app's own, which keeps ``g.user`` from the session."""
    app, mcp = make_app(MCP_ROUTES=["whoami"])
    app.add_url_rule("/enter", "auth.login", lambda: "<form></form>")

    @mcp.before_route
    def log_in(ctx):
        session["user_id"] = ctx.principal.id

    @app.before_request
    def load_user():
        g.user = {"ann": User("ann")}.get(session.get("user_id"))

    def login_required(view):
        @wraps(view)
        def wrapper():
            return view() if g.user else redirect(url_for("auth.login"))

        return wrapper

    @app.get("/whoami")
    @login_required
    @mcp.expose(access=authenticated)
    def whoami():
        return {"id": g.user.id}

    return app


class Pet(ma.Schema):
    id = fields.Integer(dump_only=True)
    name = fields.String(required=True)
    owner = fields.String(allow_none=True)

    @ma.post_load
    def exclaim(self, data, **kwargs):
        return data | {"name": f"{data.get('name')}!"}


class Changes(Pet):
    pass


class Search(ma.Schema):
    ids = DelimitedList(fields.Integer())
    tags = fields.List(fields.String())


def smorest_app():
    """flask-smorest, with no schema stated twice."""
    app, mcp = make_app(
        MCP_ROUTES=["pets_all_get", "pets_all_post", "pets_one_patch"],
        API_TITLE="Pets",
        API_VERSION="1",
        OPENAPI_VERSION="3.0.3",
    )
    pets = flask_smorest.Blueprint("pets", __name__, url_prefix="/pets")

    @pets.route("/", endpoint="all")
    class Pets(MethodView):
        @mcp.expose(access=True)
        @pets.arguments(Search, location="query")
        @pets.response(200)
        @pets.paginate()
        def get(self, search, pagination_parameters):
            pagination_parameters.item_count = 45
            return search | {"page": pagination_parameters.page}

        @pets.arguments(Pet)
        @pets.response(201, Pet)
        @mcp.expose(access=True)
        def post(self, pet):
            """Add a pet."""
            if pet["name"] == "Rex!":
                flask_smorest.abort(409, message="That name is taken.")

            return pet | {"id": 1}

    @pets.route("/<int:id>", endpoint="one")
    class OnePet(MethodView):
        @pets.arguments(Changes(partial=True))
        @mcp.expose(access=True)
        @pets.response(200, Pet)
        def patch(self, changes, id):
            return changes | {"id": id}

    flask_smorest.Api(app).register_blueprint(pets)
    return app
