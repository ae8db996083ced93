"""The README's "Your own app" example, pasted into an app with models and a login."""

import runpy

import pytest

from flask_questpie_mcp import Principal, public_error_code
from tests.support.wire import Wire

from .test_docs import FENCE, ROOT

EXISTING_APP = """
from flask import Flask
from flask_login import LoginManager, UserMixin, current_user, login_required
from flask_sqlalchemy import SQLAlchemy

app = Flask("blog")
app.config.update(SECRET_KEY="test", SQLALCHEMY_DATABASE_URI=DATABASE_URL)
db = SQLAlchemy(app)

class User(UserMixin, db.Model):
    id = db.Column(db.Integer, primary_key=True)

class Post(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    title = db.Column(db.String(80))
    body = db.Column(db.Text)
    status = db.Column(db.String(20))
    author_id = db.Column(db.ForeignKey("user.id"))
    editor_notes = db.Column(db.Text)

LoginManager(app).user_loader(lambda id: db.session.get(User, int(id)))

with app.app_context():
    db.create_all()
    db.session.add_all([User(id=1), User(id=2), Post(title="By two", author_id=2)])
    db.session.commit()
"""
#: The example ends in a view that has only its docstring.
VIEW_BODY = '    return {"year": year, "user": current_user.id}\n'


@pytest.fixture
def example(tmp_path, dispose_engines):
    section = (ROOT / "README.md").read_text("utf-8").partition("## Your own app")[2]
    source = tmp_path / "app.py"
    source.write_text(EXISTING_APP + FENCE.search(section)["code"] + VIEW_BODY, "utf-8")
    return runpy.run_path(str(source), {"DATABASE_URL": f"sqlite:///{tmp_path}/db"})


@pytest.fixture
def client(example):
    return example["mcp"].test_client(example["app"], Principal("1", scopes=False))


def test_only_released_tools_exist(client):
    """The tools are those that the config lists."""
    assert {tool.name for tool in client.list_tools().tools} == {
        *("posts_list", "posts_get", "posts_create", "posts_update"),
        "generate_report",
    }


def test_user_writes_and_reads_own_posts(client):
    """A new post belongs to its caller, and shows only the declared fields."""
    data = {"title": "Mine", "body": "Hello", "status": "draft"}
    post = client.call_tool("posts_create", {"data": data}).structured_content
    assert post == data | {"id": 2, "author_id": 1}

    client.call_tool("posts_update", {"id": 2, "data": {"status": "published"}})
    listed = client.call_tool("posts_list").structured_content["docs"]
    assert listed == [post | {"status": "published"}]


@pytest.mark.parametrize(
    ("tool", "arguments", "code"),
    [
        ("posts_get", {"id": 1}, "not_found"),
        ("posts_update", {"id": 1, "data": {"title": "Taken"}}, "not_found"),
        ("posts_create", {"data": {"author_id": 2}}, "invalid_input"),
    ],
)
def test_other_users_posts_are_out_of_reach(client, tool, arguments, code):
    """A user can't read, change or forge another user's post."""
    assert public_error_code(client.call_tool(tool, arguments)) == code


def test_view_runs_as_the_user(client):
    """The exposed view passes ``login_required``, with the caller logged in."""
    result = client.call_tool("generate_report", {"year": 2025})
    assert result.structured_content == {"year": 2025, "user": 1}


def test_unauthenticated_request(example):
    """A request without a login gets 401."""
    wire = Wire(example["app"])
    wire.send("tools/list")
    assert wire.response.status_code == 401
