"""Each app is a process of its own, since models are found among all loaded classes."""

import re
from textwrap import indent

import pytest

from .running import forked

FLASK_SQLALCHEMY = """
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

print("starting")
site = Flask("not a module")
site.config.update(SECRET_KEY="test", SQLALCHEMY_DATABASE_URI="sqlite:///site.db")
db = SQLAlchemy(site)

class User(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.String)
    password_hash = db.Column(db.String)
    code = db.Column("api_key", db.String)
    prefs = db.Column(db.PickleType)

class BlogPost(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    keywords = db.Column(db.String)

class Draft(BlogPost):
    pass

with site.app_context():
    db.create_all()
    db.session.merge(User(id=1, name="ann", password_hash="x", code="y"))
    db.session.commit()
"""
MODELS = """
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

class Base(DeclarativeBase):
    pass

class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
"""
ENGINE = """
from sqlalchemy import create_engine, orm
from .models import Base

engine = create_engine("sqlite:///shop.db")
Base.metadata.create_all(engine)
"""
PLAIN = """
from flask import Flask, request
from . import database

app = Flask(__name__)
"""
LITE = """
from flask import Flask
from flask_sqlalchemy_lite import SQLAlchemy

db = SQLAlchemy()

def create_app():
    app = Flask(__name__)
    app.config["SQLALCHEMY_ENGINES"] = {"default": "sqlite:///shop.db"}
    db.init_app(app)
    from . import models

    with app.app_context():
        models.Base.metadata.create_all(db.engine)

# PASTE
    return app
"""
NO_MODELS = """
import flask

def create_app():
    app = flask.Flask(__name__)
    app.secret_key = "test"
    app.add_url_rule("/login", "login", lambda: "")
    app.add_url_rule("/me", "me", lambda: dict(flask.session), methods=["GET", "POST"])
    app.add_url_rule("/pages", "page", lambda number=1: {})
    app.add_url_rule("/pages/<int:number>", "page")

# PASTE
    return app
"""
VIEWS = """
from flask import Flask, redirect, request, send_file
from flask.views import MethodView
from . import forms, models
from .forms import item_schema, ReplySchema

app = Flask(__name__)
app.secret_key = "test"

def make_form():
    return forms.NoteForm()

@app.route("/notes", methods=["GET", "POST"])
def add_note():
    return redirect("/") if make_form().validate_on_submit() else ""

@app.post("/odd")
def odd():
    from .forms import OddForm
    return OddForm().data

@app.get("/export")
def export():
    return send_file("notes.csv")

class Items(MethodView):
    def get(self):
        return ReplySchema().dump({})

    def put(self):
        return ReplySchema().dump(item_schema.load(request.json))

    def post(self):
        return forms.NoteForm().data

app.add_url_rule("/items", view_func=Items.as_view("items"))
"""
FORMS = """
import marshmallow as ma, wtforms
from flask_wtf import FlaskForm

class NoteForm(FlaskForm):
    text = wtforms.StringField()

class OddForm(FlaskForm):
    odd = wtforms.Field()

class ReplySchema(ma.Schema):
    n = ma.fields.String()

item_schema = ma.Schema.from_dict({"n": ma.fields.Integer()})()
"""


def package(directory, **modules):
    (directory / "app").mkdir()

    for name, source in ({"models": MODELS} | modules).items():
        (directory / "app" / f"{name}.py").write_text(source)


def scaffold(directory, *names):
    ran = forked(directory, "mcp", "scaffold", *names)
    assert ran.code == 0, ran.err
    return ran.out


def opened(code):
    return code.replace("access=False,", "access=True,")


def listed(directory, tool):
    ran = forked(directory, "mcp", "call", tool, "--anonymous")
    assert ran.code == 0, ran.err
    return ran.json["docs"]


def test_pasted_output_opens_nothing(tmp_path):
    """It writes no file, and as pasted it releases only reads, and denies them."""
    (tmp_path / "app.py").write_text(FLASK_SQLALCHEMY)
    code = scaffold(tmp_path)
    assert [path.name for path in tmp_path.glob("*.*")] == ["app.py"]
    (tmp_path / "app.py").write_text(FLASK_SQLALCHEMY + code)
    rows = forked(
        tmp_path, *"mcp tools --all --json --trusted-maintenance".split()
    ).json
    assert {r["name"]: r["hidden"] for r in rows if r["scopes"]} == {
        f"{name}_{verb}": "its access is False"
        for name in ("blog_post", "draft", "user")
        for verb in ("list", "count", "get")
    }


def test_secrets_are_left_out(tmp_path):
    """Secret-looking and unusable columns are named in a comment, and not served."""
    (tmp_path / "app.py").write_text(FLASK_SQLALCHEMY)
    code = scaffold(tmp_path, "user")
    assert "# Left out because they look secret: password_hash, code\n" in code
    assert "# Left out because they have no JSON form: prefs\n" in code
    assert "BlogPost" not in code and "from app import" not in code
    (tmp_path / "app.py").write_text(FLASK_SQLALCHEMY + opened(code))
    assert listed(tmp_path, "user_list") == [{"id": 1, "name": "ann"}]


@pytest.mark.parametrize(
    ("session", "argument"),
    [
        ("", "sessionmaker(engine)"),
        (
            "Maker = orm.sessionmaker(engine)\nscoped = orm.scoped_session(Maker)",
            "scoped",
        ),
    ],
)
def test_plain_declarative(tmp_path, session, argument):
    """Without a Flask extension for it, the app's own session is found and imported."""
    package(tmp_path, __init__=PLAIN, database=ENGINE + session)
    code = scaffold(tmp_path)
    assert f"QuestpieMCP(app, db_session={argument})" in code
    (tmp_path / "app/__init__.py").write_text(PLAIN + opened(code))
    assert listed(tmp_path, "items_list") == []


@pytest.mark.parametrize(
    "other",
    [
        "",
        "session = orm.Session(engine)\nCache = orm.sessionmaker(cache)",
        "Maker = orm.sessionmaker(engine)\n"
        "scoped = orm.scoped_session(orm.sessionmaker(cache))",
    ],
)
def test_several_databases(tmp_path, other):
    """No session is chosen, since it could be for another database than the models'."""
    database = f'{ENGINE}cache = create_engine("sqlite:///cache.db")\n{other}'
    package(tmp_path, __init__=PLAIN, database=database)
    ran = forked(tmp_path, "mcp", "scaffold")
    assert "mcp = QuestpieMCP(app)\n" in ran.out
    assert "Found several databases. Add db_session=" in ran.err


@pytest.mark.flask3
def test_lite_in_a_factory(tmp_path):
    """The output runs inside a factory, where it says that it belongs."""
    package(tmp_path, __init__=LITE)
    code = scaffold(tmp_path)
    assert "before 'return app'" in code.splitlines()[0]
    pasted = LITE.replace("# PASTE", indent(opened(code), "    "))
    (tmp_path / "app/__init__.py").write_text(pasted)
    assert listed(tmp_path, "items_list") == []


def test_app_that_has_the_extension(tmp_path):
    """Only new models are added, under the app's own names, keeping its release."""
    release = 'site.config["MCP_COLLECTIONS"] = {"user": ["list"]}\n'
    extension = """
from flask_questpie_mcp import QuestpieMCP
agents = QuestpieMCP(site)
agents.collection("user", BlogPost, fields=["id"], access=True)
"""
    (tmp_path / "app.py").write_text(FLASK_SQLALCHEMY + release + extension)
    divider = "# Put the rest after it, above any app.run()."
    before, _, after = opened(scaffold(tmp_path)).partition(divider)
    source = FLASK_SQLALCHEMY + release + before + extension + after
    (tmp_path / "app.py").write_text(source)
    rows = forked(tmp_path, "mcp", "tools", "--json", "--anonymous").json
    lists = {row["name"] for row in rows if row["name"].endswith("_list")}
    assert lists == {"user_list", "user_2_list", "draft_list"}


def test_models_that_share_a_name(tmp_path):
    """Two classes of one name, on tables with awkward names, each get a collection."""
    other = MODELS.replace('"items"', '"2024 Old-Items"')
    source = PLAIN + "from . import archive\n"
    package(tmp_path, __init__=source, database=ENGINE, archive=other)
    (tmp_path / "app/__init__.py").write_text(source + opened(scaffold(tmp_path)))
    assert listed(tmp_path, "items_list") == []
    assert "old_items_list" in forked(tmp_path, "mcp", "tools", "--anonymous").out


def test_unknown_model(tmp_path):
    """A misspelt model is an error with the nearest match."""
    (tmp_path / "app.py").write_text(FLASK_SQLALCHEMY)
    ran = forked(tmp_path, "mcp", "scaffold", "Usr")
    assert (ran.code, ran.out) == (1, "")
    assert "Did you mean 'User'?" in ran.err


def test_no_models(tmp_path):
    """To name a model in an app without any is an error that says so."""
    (tmp_path / "app.py").write_text("import flask\napp = flask.Flask(__name__)")
    ran = forked(tmp_path, "mcp", "scaffold", "Post")
    assert (ran.code, ran.out) == (1, "")
    assert "no SQLAlchemy model" in ran.err


def test_skeleton(tmp_path):
    """Without models, what is pasted opens nothing, and its comments work as code."""
    source = tmp_path / "app.py"
    source.write_text(NO_MODELS)
    code = scaffold(tmp_path)
    assert re.findall(r'expose_endpoint\("(\w+)"', code) == ["me", "page", "login"]

    source.write_text(NO_MODELS.replace("# PASTE", indent(code, "    ")))
    rows = forked(
        tmp_path, *"mcp tools --all --json --trusted-maintenance".split()
    ).json
    assert {r["name"]: r["hidden"] for r in rows} == {
        "example_tool": "its access is False"
    }

    code = re.sub(r"^# (from |@|def |    |mcp\.)", r"\1", opened(code), flags=re.M)
    code = code.replace("= []", '= ["me", "page", "login"]')
    source.write_text(NO_MODELS.replace("# PASTE", indent(code, "    ")))
    assert forked(tmp_path, *"mcp call me --user 7".split()).json == {"user_id": "7"}


BY_HAND = """
from flask import Flask, redirect, render_template, request

app = Flask(__name__)
app.secret_key = "test"

@app.get("/notes/<int:id>/edit")
def edit(id):
    return render_template("edit.html", id=id)

@app.post("/notes/<int:id>")
def update(id):
    form = request.form
    hours, owner = float(form["hours"]), form.get("owner", type=int)
    tags, due, version = form.getlist("tags"), form.get("due"), form["version"]
    return {"title": form["title"], "public": "public" in request.form, "due": due}

@app.post("/import")
def load():
    return {"names": [each.filename for each in request.files.getlist("sheets")]}
"""
EDIT_PAGE = """
<form action="{{ url_for('edit', id=id) }}"><input name=q></form>
<form method=post action="{{ url_for('update', id=id) }}">
  <input type=hidden name=version value=1><input name=title value="{{ 'Milk' }}">
  <input name=hours value=1><input type=date name=due><input name=owner>
  <input type=checkbox name=public {% if id > 0 %}checked{% endif %}>
  <input type=checkbox name=tags value=a><button name=save></button>
  <input type=number name=day><input type=number name=rate step=0.01>
  <input type=file name=photo><input type=file name=scans multiple>
</form>
"""


def test_fields_of_a_form_written_by_hand_are_drafted(tmp_path):
    """The names come from the view and the types from its page, which is found."""
    package(tmp_path, __init__=BY_HAND)
    (tmp_path / "app/templates").mkdir()
    (tmp_path / "app/templates/edit.html").write_text(EDIT_PAGE)
    code = scaffold(tmp_path)
    assert dict(re.findall(r'"(\w+)": fields\.(.*),', code)) == {
        "hours": "Float()",
        "owner": "Integer()",
        "tags": "List(fields.String())",
        "due": "Date()",
        "title": "String()",
        "public": "Boolean()",
        "day": "Integer()",
        "rate": "Decimal()",
        "photo": 'Raw(metadata={"type": "file"})',
        "scans": 'List(fields.Raw(metadata={"type": "file"}))',
        "sheets": 'List(fields.Raw(metadata={"type": "file"}))',
    }

    release = 'app.config["MCP_ROUTES"] = ["update", "load"]\n'
    pasted = opened(code).replace('app.config["MCP_ROUTES"] = []\n', release)
    (tmp_path / "app/__init__.py").write_text(BY_HAND + pasted)
    call = ["mcp", "call", "update", '{"id": 1, "due": "2025-03-01"}', "--user", "7"]
    result = forked(tmp_path, *call).json
    assert result == {"title": "Milk", "public": True, "due": "2025-03-01"}

    sheets = '{"sheets": [{"filename": "a.csv", "text": "1"}]}'
    result = forked(tmp_path, "mcp", "call", "load", sheets, "--user", "7").json
    assert result == {"names": ["a.csv"]}


def test_views_are_drafted(tmp_path):
    """Each names the form or schema that it reads, and none is released."""
    package(tmp_path, __init__=VIEWS, forms=FORMS)
    code, source = scaffold(tmp_path), tmp_path / "app/__init__.py"
    drafts = re.sub(r"\n +", " ", code)
    assert 'method="POST", form=NoteForm' in drafts
    assert "form=NoteForm, prefill=False" in drafts
    assert 'method="PUT", body=item_schema' in drafts
    assert (
        '# mcp.expose_endpoint("items", "items_get", access=False, method="GET")'
        in code
    )
    assert 'result="file"' in code
    assert "'odd', a Field, which can't be described" in code
    assert "expose_endpoint" not in scaffold(tmp_path, "Item")

    source.write_text(VIEWS + code)
    rows = forked(tmp_path, *"mcp tools --all --json --anonymous".split()).json
    assert {r["name"] for r in rows if r["hidden"] == "not released in MCP_ROUTES"} == {
        "add_note",
        "items_post",
        "items_put",
    }
    assert "NoteForm" not in scaffold(tmp_path)

    release = 'app.config["MCP_ROUTES"] = ["add_note", "items_put"]\n'
    source.write_text(VIEWS + release + opened(code))
    assert (
        forked(tmp_path, *"mcp call add_note --anonymous".split()).json["redirect"]
        == "/"
    )


def test_declared_arguments_are_inferred(tmp_path):
    (tmp_path / "app.py").write_text("""
import apiflask
app = apiflask.APIFlask(__name__)

@app.post("/pets")
@app.input({"name": apiflask.fields.String()})
def add(json_data): ...
""")
    draft = 'mcp.expose_endpoint("add", "add", access=False, method="POST", infer=True)'
    lines = scaffold(tmp_path).splitlines()
    assert [line for line in lines if "expose_endpoint" in line] == [draft]


def test_what_looks_secret(tmp_path):
    """A secret is recognised by a whole word of its name, in any naming style."""
    secret = """password hashed_password PasswordHash pwhash passwd api_key APIKey
        apikey reset_token authtoken client_secret salt totp key password2
        fs_uniquifier""".split()
    plain = "keywords monkey hashtag secretary passenger compass keyboard_layout"
    columns = [f"    {name}: Mapped[str]\n" for name in [*secret, *plain.split()]]
    package(tmp_path, __init__=PLAIN, database="from . import models")
    (tmp_path / "app/models.py").write_text(MODELS + "".join(columns))
    code = scaffold(tmp_path)
    assert f"# Left out because they look secret: {', '.join(secret)}\n" in code
    fields = re.search(r"fields=\[(.*?)\]", code, re.S)[1]
    assert re.findall(r"\w+", fields) == ["id", *plain.split()]


RELATED = """
labels = db.Table(
    "labels",
    db.Column("note_id", db.ForeignKey("note.id")),
    db.Column("tag_id", db.ForeignKey("tag.id")),
)

class Tag(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    text = db.Column(db.String)

class Note(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    title = db.Column(db.String)
    state = db.Column(db.String)
    user_id = db.Column(db.ForeignKey("user.id"))
    user = db.relationship(User)
    tags = db.relationship(Tag, secondary=labels)
    seen = db.relationship(Tag, secondary=labels, viewonly=True)

with site.app_context():
    db.create_all()
    db.session.merge(Note(id=1, title="Café", user_id=1))
    db.session.commit()
"""


def test_relations_and_search(tmp_path):
    """Relations lead only to drafted models, and nothing can be linked as pasted."""
    (tmp_path / "app.py").write_text(source := FLASK_SQLALCHEMY + RELATED, "utf-8")
    assert 'relations={"user": "user"},\n    access' in scaffold(
        tmp_path, "note", "user"
    )
    code = scaffold(tmp_path)
    assert 'search=["title"]' in code and 'search=["text"]' in code
    assert 'linkable={"tags": False},' in code
    (tmp_path / "app.py").write_text(source + opened(code), "utf-8")
    arguments = '{"search": "cafe", "columns": ["user.name"], "with": ["tags"]}'
    ran = forked(tmp_path, "mcp", "call", "note_list", arguments, "--anonymous")
    assert ran.json["docs"] == [{"user.name": "ann", "tags": []}]
